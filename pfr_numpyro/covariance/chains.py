"""Running the covariance sampler: warm-up, the choice of truncation, and a limit on the draws kept."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from pfr_numpyro.covariance import start
from pfr_numpyro.covariance.own_columns import fit_through_a_sample, shard_own_columns
from pfr_numpyro.covariance.prior import CovariancePrior
from pfr_numpyro.covariance.shards import SHARED, SPLIT, Partition, random_shards
from pfr_numpyro.covariance.state import (
    CovarianceState,
    ShardData,
    enlarge,
    gap_capacity,
    split_data,
    state_from_sites,
)
from pfr_numpyro.covariance.sweep import CovarianceSampler, independent_loadings
from pfr_numpyro.covariance.tails import measures_rows_first
from pfr_numpyro.run.hosts import Hosts
from pfr_numpyro.run.memory import require_memory
from pfr_numpyro.run.mesh import Layout, from_first_process, require_same_input, shard_mesh
from pfr_numpyro.run.runner import Run, make_job, run_chains
from pfr_numpyro.run.schedule import Schedule
from pfr_numpyro.run.stores import Job
from pfr_numpyro.run.watch import Watch
from pfr_numpyro.spectral.factor_analysis import Spectral, spectral_fit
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
    tail_dof: Float[np.ndarray, "chain draw"] | None = None


class RunSettings(NamedTuple):
    """One fit's settings. ``n_factors=None`` lets the data choose."""

    prior: CovariancePrior
    robust: bool
    n_factors: int | None
    n_shards: int
    rho: float | str
    num_chains: int
    num_warmup: int
    num_samples: int
    max_draws_gib: float
    dtype: str


def buffer_size(truncation: int, limit: int, p: int) -> int:
    """A buffer for ``truncation`` factors, in coarse steps, so that refits reuse the compiled program.

    With few variables, unused places cost less than another compilation.
    """
    size = 20 if p <= 2000 else 12
    while size < truncation:
        size = 4 * math.ceil(size * BUFFER_GROWTH / 4)
    return min(size, limit)


class CovarianceRunner:
    """The chains of one fit. Use it inside ``numerics``: ``warm_up``, then ``sample`` as often as needed.

    Making one samples nothing. ``job`` is then the run with which warm-up begins.
    X has this process's share of the columns that ``hosts`` hold between them.
    """

    def __init__(
        self,
        X: Float[np.ndarray, "n p"],
        weights: Float[np.ndarray, " n"],
        settings: RunSettings,
        seed: np.random.SeedSequence,
        watch: Watch,
        hosts: Hosts,
    ) -> None:
        self.watch, self.seconds, self.weights = watch, 0.0, weights
        self.settings, (self.n, self.width), prior = settings, X.shape, settings.prior
        self.p = int(sum(hosts.gather(self.width)))
        self.states: list[CovarianceState] = []
        self.n_shards = min(settings.n_shards, self.p)
        self.mesh = mesh = shard_mesh(self.n_shards)
        self.layout = None if mesh is None else Layout(mesh, SPLIT, CovarianceState._make((SHARED, SPLIT)))
        require_same_input([weights] if hosts.size > 1 else [X, weights], repr(settings), mesh)
        self.seed = np.random.SeedSequence(self.agreed(seed.generate_state(4)))
        self._require_memory(settings.n_factors or 0)
        self.spectral, limit = (
            self._first_fit(X) if hosts.size == 1 else fit_through_a_sample(X, hosts, self._first_fit)
        )
        self.limit = int(self.agreed(limit))
        self.partition, self.data, capacity = self._shard(X.astype(settings.dtype, copy=False), hosts)
        adapt = settings.n_factors is None and prior.redundancy_threshold is not None and self.limit > 0
        hold_rows = settings.robust and measures_rows_first(len(X), self.p)
        self.sampler = CovarianceSampler(prior, settings.rho == "learn", capacity, adapt, mesh, hold_rows)
        self.prior = replace(prior, min_noise_rate=start.noise_rate_floor(prior, self.spectral))
        self.job = self._first_job(self._first_truncation())

    def warm_up(self) -> None:
        """Settle the truncation, which is then fixed."""
        self._run()
        if self.sampler.adapt_truncation:
            self._finish_adaptation()
        else:
            self._grow_while_saturated()

    def sample(self, thinning: int) -> ShardDraws:
        """Go on from where the chains stand."""
        settings, state = self.settings, self.states[0]
        draw_bytes = 4 * self.partition.columns.size * (len(state.shared.log_tau) + 2)
        most_draws = max(1, int(settings.max_draws_gib * 2**30 / (draw_bytes * settings.num_chains)))
        schedule = Schedule(0, settings.num_samples, thinning, most_draws)
        draws, whole = schedule.snapshot_draws, self.sampler.records_whole_draws(state)
        self.job = self._job(
            self.states, Schedule(0, len(draws), thinning * draws.step) if whole else schedule
        )
        run = self._run()
        kept = run.draws
        if not whole:
            kept = run.snapshots | {name: draws[:, run.snapshot_draws] for name, draws in kept.items()}
        loadings = kept["loadings"][..., : self._truncation(), :]
        return ShardDraws(
            self.partition,
            loadings,
            kept["mean"],
            kept["noise_variance"],
            kept["rho"],
            self.prior,
            kept.get("tail_dof"),
        )

    def agreed(self, tree: Any) -> Any:
        """The same values in every process."""
        return from_first_process(tree, self.mesh)

    def _first_fit(self, X: Float[np.ndarray, "n m"]) -> tuple[Spectral, int]:
        """The start, and the most factors that the truncation may come to."""
        k = self.settings.n_factors
        return (
            start.fit_and_truncation_limit(X, self.settings.prior) if k is None else (spectral_fit(X, k), k)
        )

    def _shard(self, X: Float[np.ndarray, "n m"], hosts: Hosts) -> tuple[Partition, ShardData, int]:
        """The shards, their data, and a bound on their gaps."""
        rng, mesh = np.random.default_rng(self.seed.spawn(1)[0]), self.mesh
        if hosts.size > 1:
            if mesh is None or self.settings.n_shards % mesh.size:
                raise ValueError(f"With own columns, n_shards must be a multiple of {jax.device_count()}.")
            return shard_own_columns(X, self.settings.n_shards, mesh, hosts, rng)
        partition = Partition.from_labels(random_shards(self.p, self.n_shards, rng), mesh.size if mesh else 1)
        capacity = gap_capacity(np.isnan(X), partition)
        return partition, split_data(X, partition, capacity > 0), capacity

    def _grow_while_saturated(self) -> None:
        """Warm up again with more factors, for as long as the chains use all that they have."""
        while (truncation := self._truncation()) < self.limit:
            if self.agreed(np.median([self._count_factors(state) for state in self.states])) < truncation:
                return
            self.job = self._first_job(min(truncation + max(SPARE_FACTORS, truncation // 2), self.limit))
            self._run()

    def _finish_adaptation(self) -> None:
        """Let the sweep add and drop factors, and enlarge the buffer whenever a chain nears its end."""
        for done in range(ADAPTATION_PHASE, self.settings.num_warmup, ADAPTATION_PHASE):
            size = buffer_size(self._truncation() + SPARE_FACTORS, self.limit, self.p)
            states = [enlarge(state, max(size, len(state.shared.log_tau))) for state in self.states]
            self.job = self._job(states, Schedule(min(ADAPTATION_PHASE, self.settings.num_warmup - done), 0))
            self._run()

    def _truncation(self) -> int:
        return max(int(state.shared.truncation) for state in self.states)

    def _count_factors(self, state: CovarianceState) -> int:
        whitened = np.asarray(independent_loadings(state)) * np.sqrt(state.local.noise_precision)[:, None]
        blocks = [self.partition.merge(whitened)] if self.settings.rho == 1 else whitened
        noisiest_row = (self.weights * (1 if self.settings.robust else self.spectral.row_variance)).max()
        return max(count_factors(block, self.n, block.shape[1], noisiest_row) for block in blocks)

    def _first_truncation(self) -> int:
        if self.settings.n_factors is not None:
            return self.limit
        rank = int(self.agreed(self.spectral.rank))
        if self.sampler.adapt_truncation:
            return min(max(int(3 * math.log(self.p)), rank), self.limit)
        return min(rank + SPARE_FACTORS, self.limit)

    def _first_job(self, truncation: int) -> Job:
        """A warm-up, or its first phase, from new states with ``truncation`` factors."""
        settings, prior, adapt = self.settings, self.prior, self.sampler.adapt_truncation
        size = buffer_size(truncation + SPARE_FACTORS * adapt, self.limit, self.p)
        self._require_memory(size)
        rng, states = np.random.default_rng(self.seed.spawn(1)[0]), []
        center = start.starting_sites(self.spectral, truncation, rng, sparse=prior.normal_probability < 1)
        for _ in range(settings.num_chains):
            sites = start.scatter_sites(center, prior, settings.rho, self.n_shards, rng)
            sites["weights"] = self.weights
            if settings.robust:
                sites |= start.tail_sites(self.spectral, rng)
            if prior.sparse and size > 1:
                sites |= start.link_sites(truncation)
            state = enlarge(state_from_sites(sites, self.partition, prior, settings.rho), size)
            states.append(
                jax.tree.map(lambda x: x.astype(settings.dtype) if x.dtype.kind == "f" else x, state)
            )
        sweeps = min(ADAPTATION_PHASE, settings.num_warmup) if adapt else settings.num_warmup
        return self._job(self.agreed(states), Schedule(sweeps, 0))

    def _require_memory(self, size: int) -> None:
        """A running chain holds about fifteen arrays as large as its loadings, and three as large as X."""
        per_chain = 15 * size * (self.p + size + self.n * self.n_shards) + 3 * self.n * self.width
        remedy = "Lower n_factors or num_chains, or fit fewer columns."
        require_memory(8 * per_chain * min(self.settings.num_chains, 2), f"Fitting {size} factors", remedy)

    def _job(self, states: list[CovarianceState], schedule: Schedule) -> Job:
        return make_job(self.sampler, self.data, states, self.seed.spawn(1)[0], schedule, layout=self.layout)

    def _run(self) -> Run:
        run = run_chains(self.job, self.watch)
        self.states, self.seconds = run.states, run.seconds
        del self.job  # It holds the device's copy of X.
        return run
