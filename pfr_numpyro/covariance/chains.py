"""Running the covariance sampler: warm-up, the choice of truncation, and a limit on the draws kept."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from pfr_numpyro.covariance.checks import independence_p_value
from pfr_numpyro.covariance.prior import CovariancePrior, random_shards
from pfr_numpyro.covariance.shards import SHARED, SPLIT, Partition
from pfr_numpyro.covariance.start import (
    fit_with_room,
    noise_rate_floor,
    scatter_sites,
    starting_sites,
)
from pfr_numpyro.covariance.state import (
    CovarianceState,
    enlarge,
    gap_capacity,
    split_columns,
    state_from_sites,
)
from pfr_numpyro.covariance.sweep import CovarianceSampler, rho_mode
from pfr_numpyro.run.memory import require_memory
from pfr_numpyro.run.mesh import Layout, from_first_process, require_same_input, shard_mesh
from pfr_numpyro.run.runner import Run, make_job, run_chains
from pfr_numpyro.run.schedule import Schedule
from pfr_numpyro.spectral.factor_analysis import spectral_fit
from pfr_numpyro.spectral.rank import SPARE_FACTORS, count_factors

BUFFER_GROWTH = 1.6
ADAPTATION_PHASE = 50


class ShardDraws(NamedTuple):
    """A run's kept draws as (chain, draw, ...). The shard axis follows ``partition``."""

    partition: Partition
    loadings: Float[np.ndarray, "chain draw shard k width"]
    mean: Float[np.ndarray, "chain draw shard width"]
    noise_variance: Float[np.ndarray, "chain draw shard width"]
    rho: Float[np.ndarray, "chain draw"]
    prior: CovariancePrior


@dataclass(frozen=True)
class CovarianceJob:
    """One fit's settings. ``n_factors=None`` lets the data choose."""

    prior: CovariancePrior
    n_factors: int | None
    n_shards: int
    rho: float | str
    num_chains: int
    num_warmup: int
    num_samples: int
    max_draw_bytes: float
    dtype: str
    progress_bar: bool | None


def buffer_size(truncation: int, limit: int, p: int) -> int:
    """Room for ``truncation`` factors, in coarse steps, so that refits reuse the compiled program.

    With few variables, unused room costs less than another compilation.
    """
    size = 20 if p <= 2000 else 12
    while size < truncation:
        size = 4 * math.ceil(size * BUFFER_GROWTH / 4)
    return min(size, limit)


class CovarianceRunner:
    """The chains of one fit. Use it inside ``numerics``: ``warm_up``, then ``sample`` as often as needed."""

    def __init__(self, X: Float[np.ndarray, "n p"], job: CovarianceJob, seed: np.random.SeedSequence) -> None:
        self.job, (self.n, self.p) = job, X.shape
        self.states: list[CovarianceState] = []
        self.n_shards = min(job.n_shards, self.p)
        self.mesh = mesh = shard_mesh(self.n_shards)
        self.layout = None if mesh is None else Layout(mesh, SPLIT, CovarianceState._make((SHARED, SPLIT)))
        require_same_input(X, repr(dataclasses.replace(job, progress_bar=None)), mesh)
        self.seed = np.random.SeedSequence(self.agreed(seed.generate_state(4)))
        shard = random_shards(self.p, self.n_shards, np.random.default_rng(self.seed.spawn(1)[0]))
        self.partition = Partition.from_labels(shard, 1 if mesh is None else mesh.size)
        self._require_room(job.n_factors or 0)
        if job.n_factors is None:
            self.spectral, limit = fit_with_room(X, job.prior)
            self.limit = int(self.agreed(limit))
        else:
            self.spectral, self.limit = spectral_fit(X, job.n_factors), job.n_factors
        capacity = gap_capacity(np.isnan(X), self.partition)
        adapt = job.n_factors is None and job.prior.redundancy_threshold is not None and self.limit > 0
        self.sampler = CovarianceSampler(job.prior, rho_mode(job.rho), capacity, adapt, mesh)
        self.prior = dataclasses.replace(job.prior, min_noise_rate=noise_rate_floor(job.prior, self.spectral))
        self.data = split_columns(X.astype(job.dtype, copy=False), self.partition, capacity > 0)

    def warm_up(self) -> None:
        """Settle the truncation and the kinds of loadings, which are then fixed."""
        if self.job.n_factors is not None or not self.limit:
            self.states = self._advance(self._start(self.limit, self.limit), self.job.num_warmup)
        elif self.sampler.adapt_truncation:
            self.states = self._warm_up_by_published_rule()
        else:
            self.states = self._warm_up_with_spare_factors()
        self._restart_if_misfit()

    def _restart_if_misfit(self) -> bool:
        """Under the model, a posterior draw of the scores is as independent as a draw from their prior."""
        p_values = [
            independence_p_value(np.asarray(shared.scores[: shared.truncation])) for shared, _ in self.states
        ]
        misfit = min(np.median(p_values), min(p_values) * len(p_values)) < self.prior.misfit_level
        if not self.agreed(misfit and not self.spectral.mostly_groups):
            return False
        self.prior = self.prior.with_normal_loadings()
        self.warm_up()
        return True

    def sample(self, thinning: int) -> ShardDraws:
        """Go on from where the chains stand."""
        states = self.states
        truncation = max(int(state.shared.truncation) for state in states)
        draw_bytes = 4 * self.partition.columns.size * (len(states[0].shared.log_tau) + 2)
        room = max(1, int(self.job.max_draw_bytes / (draw_bytes * self.job.num_chains)))
        schedule = Schedule(0, self.job.num_samples, thinning, room)
        draws = schedule.snapshot_draws
        if self.sampler.records_whole_draws(states[0]):
            run = self._run(states, Schedule(0, len(draws), thinning * draws.step))
            kept = run.draws
        else:
            run = self._run(states, schedule)
            kept = {**run.snapshots, "rho": run.draws["rho"][:, draws]}
        self.states = run.states
        if self._restart_if_misfit():
            del run, kept
            return self.sample(thinning)
        return ShardDraws(
            self.partition,
            kept["loadings"][..., :truncation, :],
            kept["mean"],
            kept["noise_variance"],
            kept["rho"],
            self.prior,
        )

    def _warm_up_with_spare_factors(self) -> list[CovarianceState]:
        """Warm up with a few factors to spare, and start again with more if the chains use them all."""
        truncation = min(int(self.agreed(self.spectral.rank)) + SPARE_FACTORS, self.limit)
        while True:
            start = self._start(truncation, buffer_size(truncation, self.limit, self.p))
            states = self._advance(start, self.job.num_warmup)
            used = self.agreed(np.median([self._count(state) for state in states]))
            if used < truncation or truncation == self.limit:
                return states
            truncation = min(truncation + max(SPARE_FACTORS, truncation // 2), self.limit)

    def _warm_up_by_published_rule(self) -> list[CovarianceState]:
        """Let the sweep add and drop factors, and enlarge the buffer whenever a chain nears its end."""
        guess = max(int(3 * math.log(self.p)), int(self.agreed(self.spectral.rank)))
        truncation = min(guess, self.limit)
        states = self._start(truncation, truncation)
        for first in range(0, self.job.num_warmup, ADAPTATION_PHASE):
            truncation = max(int(state.shared.truncation) for state in states)
            size = max(
                buffer_size(truncation + SPARE_FACTORS, self.limit, self.p), len(states[0].shared.log_tau)
            )
            states = [enlarge(state, size) for state in states]
            states = self._advance(states, min(ADAPTATION_PHASE, self.job.num_warmup - first))
        return states

    def _count(self, state: CovarianceState) -> int:
        loadings, precision = state.local.coefficients[:, 1:], state.local.noise_precision
        whitened = loadings * np.sqrt(precision)[:, None]
        blocks = [self.partition.merge(whitened)] if self.job.rho == 1 else whitened
        wildest = self.spectral.row_variance.max()
        return max(count_factors(block, self.n, block.shape[1], wildest) for block in blocks)

    def _start(self, truncation: int, size: int) -> list[CovarianceState]:
        """One state for each chain, with ``truncation`` factors in a buffer of ``size``."""
        self._require_room(size)
        job, rng = self.job, np.random.default_rng(self.seed.spawn(1)[0])
        centre = starting_sites(self.spectral, truncation, rng, sparse=self.prior.normal_probability < 1)
        states = []
        for _ in range(job.num_chains):
            sites = scatter_sites(centre, self.prior, job.rho, self.n_shards, rng)
            state = enlarge(state_from_sites(sites, self.partition, self.prior, job.rho), size)
            states.append(jax.tree.map(lambda x: x.astype(job.dtype) if x.dtype.kind == "f" else x, state))
        return self.agreed(states)

    def _require_room(self, size: int) -> None:
        """A running chain holds about fifteen arrays as large as its loadings, and three as large as X."""
        per_chain = 15 * size * (self.p + size + self.n * self.n_shards) + 3 * self.n * self.p
        remedy = "Lower n_factors or num_chains, or fit fewer columns."
        require_memory(8 * per_chain * min(self.job.num_chains, 2), f"Fitting {size} factors", remedy)

    def agreed(self, tree: Any) -> Any:
        """The same values in every process."""
        return from_first_process(tree, self.mesh)

    def _advance(self, states: list[CovarianceState], sweeps: int) -> list[CovarianceState]:
        return self._run(states, Schedule(sweeps, 0)).states

    def _run(self, states: list[CovarianceState], schedule: Schedule) -> Run:
        seed, bar = self.seed.spawn(1)[0], self.job.progress_bar
        return run_chains(make_job(self.sampler, self.data, states, seed, schedule, layout=self.layout), bar)
