"""A regression's chains, run for as long as ``thinning`` asks, and what they are judged on."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from pfr_numpyro.regression.sparse.selection import INDICATORS, chains_disagree
from pfr_numpyro.run.convergence import Attempt, sample_until_converged
from pfr_numpyro.run.diagnostics import mixing
from pfr_numpyro.run.runner import Run, make_job, numerics, run_chains
from pfr_numpyro.run.stores import Job

MOST_THINNING = 48
LEAST_GROWTH = 3
# The multiply-adds of Gram matrices that an automatic run may spend on one draw.
WORK_PER_DRAW = 2e8


def affordable_thinning(n: int, p: int) -> int:
    """The most that ``thinning="auto"`` comes to. It depends on the shape alone, so fits are repeatable."""
    return int(min(MOST_THINNING, max(WORK_PER_DRAW // max(n * p * max(min(n, p), 50), 1), 1)))


def sample_regression(
    job: Job, noise_sites: Sequence[str], seed: np.random.SeedSequence, most_thinning: int, bar: bool | None
) -> Attempt[Run]:
    """The last run, starting with ``job``. Only the first has a warm-up."""
    states: list[Any] = []

    def sample(thinning: int) -> Attempt[Run]:
        nonlocal job, states
        if states:
            schedule = replace(job.schedule, num_warmup=0, thinning=thinning)
            with numerics(job.dtype):
                job = make_job(job.sampler, job.data, states, seed.spawn(1)[0], schedule)
        run = run_chains(job, bar)
        states, table = run.states, _diagnose(run, noise_sites)
        divided = any(chains_disagree(run.draws[name]).any() for name in INDICATORS if name in run.draws)
        return Attempt(run, (len(states), job.schedule.num_samples), thinning, table, divided)

    return sample_until_converged(sample, job.schedule.thinning, most_thinning, LEAST_GROWTH)


def _diagnose(run: Run, noise_sites: Sequence[str]) -> pd.DataFrame:
    """The worst R-hat and the least and median ESS of each identified quantity."""
    quantities = {"beta": run.draws["beta"], "predictions": run.draws["fitted"]}
    quantities |= {name: run.draws[name][..., None] for name in noise_sites}
    rows = [mixing(draws).overall() for draws in quantities.values()]
    return pd.DataFrame(rows, index=pd.Index(list(quantities), name="quantity", dtype=object))
