"""A regression's chains, run until they have converged, and what they are judged on."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import pandas as pd
from jaxtyping import Bool

from pfr_numpyro.estimators.inputs import name_some
from pfr_numpyro.regression.sparse.selection import INDICATORS, chains_disagree
from pfr_numpyro.run.convergence import Attempt, falls_short, needed_growth, progress_text, shortfalls
from pfr_numpyro.run.diagnostics import mixing
from pfr_numpyro.run.joining import halve, join
from pfr_numpyro.run.runner import Run, continued, run_chains
from pfr_numpyro.run.stores import Footprint, Job, size_in_bytes
from pfr_numpyro.run.watch import Watch

# An automatic run grows by a factor within these bounds, which is this many times what it seems to need.
LEAST_GROWTH, MOST_GROWTH, MARGIN = 1.3, 2.0, 1.15
# A chain gives up after this many multiply-adds of Gram matrices, within these bounds on its sweeps.
FEWEST_SWEEPS, MOST_SWEEPS, MOST_WORK = 1000, 25_000, 2e11
# A sweep takes at least the time of this many for each cell of X.
CELL_WORK, SPARSE_CELL_WORK = 50, 250
# Past these, the draws are thinned evenly.
MOST_DRAWS, MOST_BYTES = 2500, 2**29


def affordable_sweeps(n: int, p: int, sparse: bool = False) -> int:
    """It depends on the shape alone, so fits are repeatable."""
    work = n * p * max(min(n, p), SPARSE_CELL_WORK if sparse else CELL_WORK)
    return int(np.clip(MOST_WORK // max(work, 1), FEWEST_SWEEPS, MOST_SWEEPS))


def _bytes_each(job: Job, part: str) -> float:
    """What one of the "draws" or "snapshots" takes, in all chains together."""
    kept = [like for key, like in job.kept.items() if key[0] == part]
    return sum(size_in_bytes(like) / max(like.shape[1], 1) for like in kept)


def _most_draws(job: Job) -> int:
    return min(MOST_DRAWS, max(int(MOST_BYTES / _bytes_each(job, "draws")), 2 * job.schedule.num_samples))


def largest_footprint(job: Job, most_sweeps: int) -> Footprint:
    """That of ``sample_regression`` under checkpoints, if the chains never converge."""
    first, states = job.schedule.num_samples, size_in_bytes(jax.tree.map(np.asarray, job.states))
    if most_sweeps <= first:
        return Footprint(size_in_bytes(job.kept), size_in_bytes(job.kept) + states, 0)
    held = min(_most_draws(job), most_sweeps)
    draws = held * _bytes_each(job, "draws")
    snapshots = (job.schedule.num_snapshots + 1) * _bytes_each(job, "snapshots")
    # Every run keeps its files, and so do the draws that each halving discards.
    runs = 1 + math.ceil(math.log(most_sweeps / first, LEAST_GROWTH))
    halvings = math.ceil(math.log2(most_sweeps / held))
    files = (1 + halvings / 2) * draws + runs * (snapshots + states)
    # Joining copies both runs, and then chooses among their snapshots.
    return Footprint(draws + snapshots, files, 2 * draws + 4 * snapshots)


def sample_regression(
    job: Job, noise_sites: Sequence[str], seed: np.random.SeedSequence, most_sweeps: int, watch: Watch
) -> tuple[Attempt[Run], Bool[np.ndarray, " feature"]]:
    """Run ``job``, and go on while unconverged, up to ``most_sweeps``. Also gives the coefficients that lag.

    Between runs only the lagging coefficients are diagnosed, until those pass.
    """
    run, thinning = run_chains(job, watch), job.schedule.thinning
    most_draws = _most_draws(job)
    lagging = np.zeros(run.draws["beta"].shape[-1], bool)
    while True:
        made = run.num_draws * thinning
        last = made >= most_sweeps or watch.expired
        attempt = _judge(run, thinning, noise_sites, lagging)[0] if lagging.any() and not last else None
        if attempt is None or attempt.converged:
            attempt, lagging = _judge(run, thinning, noise_sites, slice(None))
        watch.report(progress_text(attempt.mixing))
        if last or attempt.converged:
            return attempt, lagging

        growth = MOST_GROWTH if attempt.divided else MARGIN * needed_growth(attempt.mixing)
        total = min(made * float(np.clip(growth, LEAST_GROWTH, MOST_GROWTH)), most_sweeps)
        del attempt  # It holds the draws, which joining replaces.
        while total / thinning > most_draws:
            run, thinning = halve(run), 2 * thinning
        count = max(math.ceil(total / thinning) - run.num_draws, 1)
        schedule = replace(job.schedule, num_warmup=0, num_samples=count, thinning=thinning)
        later = run_chains(continued(job, run.states, seed.spawn(1)[0], schedule), watch)
        run = join(run, later, job.schedule.num_snapshots)


def unreliable_parts(attempt: Attempt[Run], lagging: pd.Index) -> str:
    """What a user may not trust, given the labels of the coefficients that have not converged."""
    short = shortfalls(attempt.mixing).index
    if short.tolist() == ["beta"]:
        return (
            f"Predictions and their intervals are fine. The estimates of {len(lagging)} coefficient(s) are "
            f"not ({name_some(lagging)}): see summary()."
        )
    parts = {
        "predictions": "the predictions",
        "residual_sd": "the widths of intervals",
        "beta": f"{len(lagging)} coefficient(s)",
    }
    listed = [text for name, text in parts.items() if name in short]
    return f"These are unreliable: {', '.join(listed)}." if listed else ""


def _judge(
    run: Run, thinning: int, noise_sites: Sequence[str], columns: Any
) -> tuple[Attempt[Run], Bool[np.ndarray, " _"]]:
    """The worst R-hat and the least and median ESS of each quantity, and which of β's ``columns`` lag."""
    quantities = {"beta": run.draws["beta"][..., columns], "predictions": run.draws["fitted"]}
    quantities |= {name: run.draws[name] for name in noise_sites}
    found = {name: mixing(draws.reshape(*draws.shape[:2], -1)) for name, draws in quantities.items()}
    table = pd.DataFrame(
        [each.overall() for each in found.values()], pd.Index(list(found), object, name="quantity")
    )
    divided = any(chains_disagree(run.draws[name]).any() for name in INDICATORS if name in run.draws)
    attempt = Attempt(run, (len(run.states), run.num_draws), thinning, table, run.seconds, divided)
    lagging = falls_short(*found["beta"]).reshape(quantities["beta"].shape[2:])
    return attempt, np.atleast_2d(lagging).any(axis=0)
