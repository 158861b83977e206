"""The verdict on a fit's chains, longer runs for those that have not converged, and the warning."""

import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import pandas as pd

from pfr_numpyro.errors import ConvergenceWarning
from pfr_numpyro.run.diagnostics import MIN_DRAWS

MAX_R_HAT = 1.05
MIN_ESS = 100
# With fewer draws than this in all, it is their number that falls short, and thinning cannot help.
FEWEST_DRAWS_TO_EXTEND = 10 * MIN_ESS


class Attempt[Draws](NamedTuple):
    """One run of the chains, which kept (chain, draw) ``shape``. ``mixing`` has ``r_hat`` and ``ess``.

    ``divided`` says that the chains disagree on something that those do not measure.
    """

    draws: Draws
    shape: tuple[int, ...]
    thinning: int
    mixing: pd.DataFrame
    divided: bool = False


def shortfalls(mixing: pd.DataFrame) -> pd.DataFrame:
    """The rows of the quantities that have not converged."""
    return mixing[(mixing.r_hat > MAX_R_HAT) | (mixing.ess < MIN_ESS)]


def sample_until_converged[Draws](
    sample: Callable[[int], Attempt[Draws]],
    thinning: int,
    most_thinning: int,
    least_growth: int,
    agreed: Callable[[Any], Any] = lambda value: value,
) -> Attempt[Draws]:
    """Sample. While the diagnostics are bad, count that as warm-up, and go on with more thinning.

    ``sample(thinning)`` goes on from where the chains stand. ``agreed`` makes all hosts decide alike.
    """
    while True:
        attempt = sample(thinning)
        if thinning >= most_thinning or math.prod(attempt.shape) < FEWEST_DRAWS_TO_EXTEND:
            return attempt
        converged = shortfalls(attempt.mixing).empty and not attempt.divided
        growth = int(agreed(0 if converged else math.ceil(2 * MIN_ESS / attempt.mixing.ess.min())))
        if not growth:
            return attempt
        thinning = min(max(growth, least_growth) * thinning, most_thinning)
        del attempt  # Two runs' draws need not fit in memory together.


def longer_run(num_warmup: int, num_samples: int, thinning: int) -> str:
    """The advice for chains that these settings left unconverged."""
    return (
        f"Fit again with num_warmup={max(4 * num_warmup, 500)}, num_samples={num_samples} and "
        f"thinning={4 * thinning}."
    )


def warn_if_unconverged(attempt: Attempt[Any], remedy: str) -> None:
    """Call it from ``fit``, once the estimator is fitted, so that a warning made an error loses nothing."""
    found = [
        f"{name}: R-hat {row.r_hat:.2f}, ESS {row.ess:.0f}"
        for name, row in shortfalls(attempt.mixing).iterrows()
    ]
    if attempt.shape[1] < MIN_DRAWS:
        found = ["too few draws to tell"]
    if found:
        warnings.warn(
            f"The chains have not converged ({'; '.join(found)}; wanted: R-hat at most {MAX_R_HAT}, ESS at "
            f"least {MIN_ESS}). {remedy}",
            ConvergenceWarning,
            stacklevel=3,
        )
