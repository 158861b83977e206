"""A regression's chains, run for as long as ``thinning`` asks, and what they are judged on."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from pfr_numpyro.regression.sparse.selection import INDICATORS, chains_disagree
from pfr_numpyro.run.convergence import Attempt, sample_until_converged
from pfr_numpyro.run.diagnostics import mixing
from pfr_numpyro.run.runner import Run
from pfr_numpyro.run.schedule import Schedule

MOST_THINNING = 48
LEAST_GROWTH = 3
# The multiply-adds of Gram matrices that an automatic run may spend on one draw.
WORK_PER_DRAW = 2e8


def affordable_thinning(n: int, p: int) -> int:
    """The most that ``thinning="auto"`` comes to. It depends on the shape alone, so fits are repeatable."""
    return int(min(MOST_THINNING, max(WORK_PER_DRAW // max(n * p * max(min(n, p), 50), 1), 1)))


def sample_regression(
    run_from: Callable[[Sequence[Any], Schedule], Run],
    states: Sequence[Any],
    schedule: Schedule,
    most_thinning: int,
    binary: bool,
) -> Attempt[Run]:
    """The last run, starting with ``schedule``. Only the first has a warm-up."""

    def sample(thinning: int) -> Attempt[Run]:
        nonlocal states, schedule
        run = run_from(states, replace(schedule, thinning=thinning))
        states, schedule = run.states, replace(schedule, num_warmup=0)
        divided = any(chains_disagree(run.draws[name]).any() for name in INDICATORS if name in run.draws)
        return Attempt(run, (len(states), schedule.num_samples), thinning, _diagnose(run, binary), divided)

    return sample_until_converged(sample, schedule.thinning, most_thinning, LEAST_GROWTH)


def _diagnose(run: Run, binary: bool) -> pd.DataFrame:
    """The worst R-hat and the least and median ESS of each identified quantity."""
    quantities = {"beta": run.draws["beta"], "predictions": run.draws["fitted"]}
    if not binary:
        quantities |= {name: run.draws[name][..., None] for name in ("sigma", "residual_sd")}
    rows = [mixing(draws).overall() for draws in quantities.values()]
    return pd.DataFrame(rows, index=pd.Index(list(quantities), name="quantity", dtype=object))
