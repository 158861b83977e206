"""The verdict on a fit's chains, how much longer they need, and the warning."""

import math
import warnings
from typing import NamedTuple

import pandas as pd

from pfr_numpyro.errors import ConvergenceWarning
from pfr_numpyro.run.diagnostics import MIN_DRAWS

MAX_R_HAT = 1.05
MIN_ESS = 100
# It is not identified apart from the terms, so ``residual_sd`` is judged in its place.
UNJUDGED = ["sigma"]
# The remedy asks for this many times the length that the diagnostics suggest, as those are noisy.
MARGIN = 2
REMEDY_DRAWS = 1000


class Attempt[Draws](NamedTuple):
    """Chains that kept (chain, draw) ``shape`` in ``seconds``. ``mixing`` has ``r_hat`` and ``ess``.

    ``divided`` says that the chains disagree on something that those do not measure.
    """

    draws: Draws
    shape: tuple[int, ...]
    thinning: int
    mixing: pd.DataFrame
    seconds: float
    divided: bool = False

    @property
    def converged(self) -> bool:
        return self.shape[1] >= MIN_DRAWS and shortfalls(self.mixing).empty and not self.divided


def falls_short[Values](r_hat: Values, ess: Values) -> Values:
    return (r_hat > MAX_R_HAT) | (ess < MIN_ESS)  # type: ignore[operator, return-value]


def judged(mixing: pd.DataFrame) -> pd.DataFrame:
    return mixing.drop(index=UNJUDGED, errors="ignore")


def shortfalls(mixing: pd.DataFrame) -> pd.DataFrame:
    """The rows of the quantities that have not converged."""
    mixing = judged(mixing)
    return mixing[falls_short(mixing.r_hat, mixing.ess)]


def needed_growth(mixing: pd.DataFrame) -> float:
    """How many times longer the chains must be. ESS grows with their length, and R-hat² − 1 falls with it."""
    short = shortfalls(mixing)
    growths = [*MIN_ESS / short.ess, *(short.r_hat**2 - 1) / (MAX_R_HAT**2 - 1)]
    return max([1.0, *filter(math.isfinite, growths)])


def progress_text(mixing: pd.DataFrame) -> str:
    rows = judged(mixing)
    return f"R-hat {rows.r_hat.max():.2f} (wanted {MAX_R_HAT}), ESS {rows.ess.min():.0f} (wanted {MIN_ESS})"


def longer_run(attempt: Attempt, num_warmup: int, timed_out: bool) -> str:
    """The advice for chains that these settings left unconverged."""
    made = attempt.shape[1] * attempt.thinning
    thinning = math.ceil(
        MARGIN * max(needed_growth(attempt.mixing), 1 + attempt.divided) * made / REMEDY_DRAWS
    )
    warmup = max(2 * num_warmup, REMEDY_DRAWS * thinning // 4)
    seconds = attempt.seconds * (warmup + REMEDY_DRAWS * thinning) / made
    length = f"{math.ceil(seconds)} s" if seconds < 100 else f"{seconds / 60:.0f} minutes"
    settings = f"num_warmup={warmup}, num_samples={REMEDY_DRAWS} and thinning={thinning}"
    return f"Fit again with {'no max_seconds, ' * timed_out}{settings}. That takes about {length}."


def warn_if_unconverged(attempt: Attempt, remedy: str, unreliable: str = "") -> None:
    """Call it from ``fit``, once the estimator is fitted, so that a warning made an error loses nothing."""
    found = [
        f"{name}: R-hat {row.r_hat:.2f}, ESS {row.ess:.0f}"
        for name, row in shortfalls(attempt.mixing).iterrows()
    ]
    if attempt.shape[1] < MIN_DRAWS:
        found = ["too few draws to tell"]
    if found:
        verdict = (
            f"The chains have not converged ({'; '.join(found)}; wanted: R-hat at most {MAX_R_HAT}, ESS at "
            f"least {MIN_ESS})."
        )
        warnings.warn(" ".join(filter(None, [verdict, unreliable, remedy])), ConvergenceWarning, stacklevel=3)
