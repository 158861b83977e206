"""Whether a regression's chains have converged, and longer runs for those that have not."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from pfr_numpyro.errors import ConvergenceWarning
from pfr_numpyro.inference.runner import Run, Schedule
from pfr_numpyro.posterior.diagnostics import FEWEST_DRAWS_TO_EXTEND, MAX_R_HAT, MIN_DRAWS, MIN_ESS, mixing

MOST_THINNING = 48
# The multiply-adds of Gram matrices that an automatic run may spend on one draw.
WORK_PER_DRAW = 2e8


def diagnose(run: Run, binary: bool) -> pd.DataFrame:
    """The worst R-hat and the least and median ESS of each identified quantity."""
    quantities = {"beta": run.draws["beta"], "predictions": run.draws["fitted"]}
    if not binary:
        quantities |= {name: run.draws[name][..., None] for name in ("sigma", "residual_sd")}
    rows = []
    for draws in quantities.values():
        r_hat, ess = (pd.Series(values).dropna() for values in mixing(draws))
        rows.append({"r_hat": r_hat.max(), "ess": ess.min(), "median_ess": ess.median()})
    return pd.DataFrame(rows, index=pd.Index(list(quantities), name="quantity", dtype=object))


def shortfalls(table: pd.DataFrame) -> pd.DataFrame:
    return table[(table.r_hat > MAX_R_HAT) | (table.ess < MIN_ESS)]


def affordable_thinning(n: int, p: int) -> int:
    """The most that ``thinning="auto"`` comes to. It depends on the shape alone, so fits are repeatable."""
    return int(min(MOST_THINNING, max(WORK_PER_DRAW // max(n * p * max(min(n, p), 50), 1), 1)))


def sample_until_converged(
    sample: Callable[[Sequence[Any], Schedule], Run],
    states: Sequence[Any],
    schedule: Schedule,
    most_thinning: int,
    binary: bool,
) -> tuple[Run, Schedule, pd.DataFrame]:
    """Sample. While the diagnostics are bad, count that as warm-up, and go on with more thinning."""
    while True:
        run = sample(states, schedule)
        table = diagnose(run, binary)
        enough_draws = len(states) * schedule.num_samples >= FEWEST_DRAWS_TO_EXTEND
        if shortfalls(table).empty or schedule.thinning >= most_thinning or not enough_draws:
            return run, schedule, table
        growth = max(math.ceil(2 * MIN_ESS / table.ess.min()), 3)
        states = run.states
        schedule = replace(schedule, num_warmup=0, thinning=min(growth * schedule.thinning, most_thinning))
        del run


def warn_if_unconverged(table: pd.DataFrame, schedule: Schedule, num_warmup: int) -> None:
    found = [
        f"{name}: R-hat {row.r_hat:.2f}, ESS {row.ess:.0f}" for name, row in shortfalls(table).iterrows()
    ]
    if schedule.num_samples < MIN_DRAWS:
        found = ["too few draws to tell"]
    if found:
        warnings.warn(
            f"The chains have not converged ({'; '.join(found)}; wanted: R-hat at most {MAX_R_HAT}, ESS at "
            f"least {MIN_ESS}). Fit again with num_warmup={4 * max(num_warmup, 125)}, "
            f"num_samples={max(schedule.num_samples, 1000)} and thinning={4 * schedule.thinning}.",
            ConvergenceWarning,
            stacklevel=3,
        )
