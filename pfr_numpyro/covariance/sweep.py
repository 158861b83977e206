"""The Gibbs sweep of the MGPS factor model (Bhattacharya and Dunson 2011), written for one shard among many.

The means are the loadings of a factor 0 whose scores are all one. The local precisions φ, each factor's
mixture component, and the missing values are drawn afresh in each sweep and then forgotten.
"""

import math
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh
from jaxtyping import Bool, Float, PRNGKeyArray

from pfr_numpyro.core import group_moves
from pfr_numpyro.core.loadings import draw_normal, scan_factors
from pfr_numpyro.core.random import try_gamma
from pfr_numpyro.core.sampler import Clock
from pfr_numpyro.core.stream import Stream
from pfr_numpyro.covariance import shrinkage
from pfr_numpyro.covariance.links import draw_links, score_root
from pfr_numpyro.covariance.prior import CovariancePrior
from pfr_numpyro.covariance.scores import draw_rows
from pfr_numpyro.covariance.shards import Shard, over_shards
from pfr_numpyro.covariance.state import CovarianceState, Local, ShardData, Shared
from pfr_numpyro.covariance.tails import Tails, variance_multiple

SMALL_DRAW = 2**16
SHEARS = 3
ROTATION_ROUNDS = 8
# No link changes in the first third of warm-up.
UNLINKED_PART = 3
ADAPTATION_PROBABILITY = math.exp(-1)

type PriorPrecision = Float[Array, "k+1 width"]


@dataclass(frozen=True)
class CovarianceSampler:
    """The sampler of ``models.mgps`` and ``models.divide_and_conquer``.

    Parameters
    ----------
    learn_rho
        Whether ρ is drawn, or stays at the state's value. A state without shards' own scores has ρ = 1.
    gap_capacity
        An upper bound on the number of gaps in any shard.
    adapt_truncation
        Whether to add and drop factors during warm-up, by the prior's ``redundancy_threshold``.
    hold_rows
        Whether the precisions of Student t rows stay at the state's values.
    """

    prior: CovariancePrior
    learn_rho: bool = False
    gap_capacity: int = 0
    adapt_truncation: bool = False
    mesh: Mesh | None = None
    hold_rows: bool = False

    def sweep(
        self, key: PRNGKeyArray, state: CovarianceState, data: ShardData, clock: Clock
    ) -> CovarianceState:
        def program(shard: Shard, common: tuple, own: tuple[Local, ShardData]) -> CovarianceState:
            (shared, clock), (local, data) = common, own
            state = self._sweep_shard(shard, CovarianceState(shared, local), data, clock)
            return self._adapt(shard, state, clock) if self.adapt_truncation else state

        return CovarianceState(
            *over_shards(program, key, (state.shared, clock), (state.local, data), self.mesh)
        )

    def records_whole_draws(self, state: CovarianceState) -> bool:
        """Small draws are collected inside the compiled loop. Large ones leave it as snapshots."""
        return self.mesh is None and state.local.coefficients.size <= SMALL_DRAW

    def record(self, state: CovarianceState, data: ShardData) -> dict[str, Array]:
        # A non-finite value anywhere reaches the scores within a sweep, and the runner then stops.
        scalars = {"rho": state.shared.rho, "score_power": (state.shared.scores**2).sum()}
        if state.shared.tails is not None:
            scalars["tail_dof"] = state.shared.tails.dof
        return scalars | (_kept(state, data) if self.records_whole_draws(state) else {})

    def snapshot(self, state: CovarianceState, data: ShardData) -> dict[str, Array]:
        return {} if self.records_whole_draws(state) else _kept(state, data)

    def _sweep_shard(
        self, shard: Shard, state: CovarianceState, data: ShardData, clock: Clock
    ) -> CovarianceState:
        row_counts, column_counts = _counts(state.shared, data)
        data = _fill_gaps(shard.local_stream, state, data, self.gap_capacity)
        state = draw_rows(shard, state, data, row_counts, self.prior, self.learn_rho, self.hold_rows)
        is_normal, precision = self._draw_prior_precision(shard, state, data)
        shared, local = state.shared, _draw_columns(shard.local_stream, state, data, precision, column_counts)
        if self.prior.noise_rate is None:
            sums = shard.total((data.mask.sum(), data.mask @ local.noise_precision))
            rate = shrinkage.draw_noise_rate(
                shard.shared_stream, shared.noise_rate, shared.min_noise_rate, *sums
            )
            shared = shared._replace(noise_rate=rate)
        state = CovarianceState(shared, local)
        if not len(shared.log_tau):
            return state
        state = self._move_factors(shard, state, data, is_normal, precision)
        if shared.links is None:
            return state
        # Links would stop the rotations that a dense start needs, and then make up for their absence.
        early = clock.sweep < clock.num_warmup // UNLINKED_PART
        links = jax.tree.map(partial(jnp.where, early), shared.links, state.shared.links)
        return state._replace(shared=state.shared._replace(links=links))

    def _draw_prior_precision(
        self, shard: Shard, state: CovarianceState, data: ShardData
    ) -> tuple[Bool[Array, " k"], PriorPrecision]:
        """Which factors have normal loadings, and then every coefficient's prior precision, φ_jh τ_h."""
        tau = jnp.exp(state.shared.log_tau)[:, None]
        squares = tau * state.local.coefficients[1:] ** 2
        component = jnp.full(len(tau), shrinkage.STUDENT)
        if self.prior.mixture_weights[shrinkage.STUDENT] < 1:
            component = shrinkage.draw_components(
                shard, squares, data.mask, jnp.array(self.prior.mixture_weights)
            )
        precision = tau * shrinkage.draw_local_precisions(shard.local_stream, squares, component)
        return component == shrinkage.NORMAL, _with_row_zero(precision, self.prior.mean_scale**-2)

    def _move_factors(
        self,
        shard: Shard,
        state: CovarianceState,
        data: ShardData,
        is_normal: Array,
        precision: PriorPrecision,
    ) -> CovarianceState:
        """Shear, draw τ, rotate, rescale, and draw the links and δ's rates.

        The moves keep the product of scores and loadings, so each targets their priors alone (Liu and
        Sabatti 2000). ``score_map`` collects them, and is applied to the shared and own scores at the end.
        """
        (shared, local), stream, (k, n) = state, shard.shared_stream, state.shared.scores.shape
        # Shares of factor 0 that add up to a score of one in every shard.
        scores = _with_row_zero(shared.scores, jnp.sqrt(shared.rho))
        gram, score_count = scores * shared.row_precision @ scores.T, jnp.asarray(float(n))
        if local.scores is not None:
            own, in_use = _with_row_zero(local.scores, jnp.sqrt(1 - shared.rho)), data.mask.max()
            own_gram, n_shards = shard.total((in_use * own * shared.row_precision @ own.T, in_use))
            gram, score_count = gram + own_gram, n * (1 + n_shards)

        first_source, first_round = (stream.uniform(2) * shared.truncation).astype(jnp.int32)
        sources = 1 + (first_source + jnp.arange(min(SHEARS, k))) % shared.truncation
        noise = stream.normal(len(sources), k + 1)
        links, score_precision = shared.links, None
        if links is not None:
            score_precision = jnp.pad(links.whitener.T @ links.whitener, (1, 0))
        coefficients, sheared = group_moves.shear_factors(
            local.coefficients,
            precision,
            gram,
            sources,
            noise,
            shared.truncation + 1,
            shard.total,
            score_precision,
        )
        score_map = sheared[1:]
        gram = score_map @ gram @ score_map.T

        p, squares = shard.total((data.mask.sum(), (precision * coefficients**2).sum(1)[1:]))
        log_ratio = shrinkage.draw_log_ratios(stream, p, squares, shared, self.prior)
        shared = shared._replace(log_tau=shared.log_tau + log_ratio)

        if self.prior.normal_probability and k > 1:
            partners = group_moves.round_robin(first_round, min(ROTATION_ROUNDS, k), shared.truncation, k)
            uniforms = stream.uniform(len(partners), 2, k)
            eligible = is_normal if links is None else is_normal & ~links.linked
            loading_map, rotated = group_moves.rotate_factors(
                shared.log_tau, gram, eligible, partners, uniforms
            )
            coefficients = jnp.pad(loading_map, (1, 0)).at[0, 0].set(1) @ coefficients
            gram, score_map = rotated @ gram @ rotated.T, rotated @ score_map

        squares = jnp.diagonal(gram if links is None else links.whitener @ gram @ links.whitener.T)
        log_ratio = shrinkage.draw_log_ratios(stream, score_count, squares, shared, self.prior, links)
        stretch = jnp.exp(log_ratio / 2)[:, None]
        coefficients, score_map = coefficients / _with_row_zero(stretch, 1.0), stretch * score_map
        # The cap keeps τ finite. It binds only on factors whose loadings are already lost in rounding.
        log_tau = jnp.minimum(shared.log_tau + log_ratio, math.log(jnp.finfo(log_ratio.dtype).max) / 2)
        if links is not None:
            links = draw_links(
                stream, links.stretched(log_ratio), stretch * gram * stretch.T, shared.truncation
            )
        shared = shared._replace(scores=score_map @ scores, log_tau=log_tau, links=links)

        if self.prior.delta_rate is None:
            shared = shared._replace(delta_rate=shrinkage.draw_delta_rates(stream, shared, self.prior))
        own_scores = None if local.scores is None else score_map @ own
        return CovarianceState(shared, Local(coefficients, local.noise_precision, own_scores))

    def _adapt(self, shard: Shard, state: CovarianceState, clock: Clock) -> CovarianceState:
        """The published rule: now and then in warm-up, drop the redundant factors or, if none is, add one."""
        (shared, local), stream, k = state, shard.shared_stream, len(state.shared.log_tau)
        large = abs(local.coefficients[1:]) >= (self.prior.redundancy_threshold or 0.0)
        needed = shard.total(large.sum(1)) > 0
        now = clock.warming_up & (stream.uniform() < ADAPTATION_PROBABILITY)
        needed = jnp.where(now, needed.at[0].set(needed[0] | ~needed.any()), shared.active)
        kept, order = needed.sum(dtype=jnp.int32), jnp.argsort(~needed, stable=True)
        # A new factor's δ is drawn from its prior.
        trial, success = try_gamma(self.prior.later_shape, stream.normal(), stream.uniform())
        adding = now & success & (kept == shared.truncation) & (kept < k)
        log_tau, rates = shared.log_tau[order], shared.delta_rate[order]
        is_new = adding & (jnp.arange(k) == kept)
        log_tau = jnp.where(is_new, log_tau[kept - 1] + jnp.log(trial / rates), log_tau)
        shared = shared._replace(scores=shared.scores[order], log_tau=log_tau, delta_rate=rates)
        coefficients = local.coefficients.at[1:].set((local.coefficients[1:] * needed[:, None])[order])
        local = Local(
            coefficients, local.noise_precision, None if local.scores is None else local.scores[order]
        )
        return CovarianceState(shared._replace(truncation=kept + adding), local)


def independent_loadings(state: CovarianceState) -> Float[Array, "shard k width"]:
    """The loadings of independent factors that give the same scatter."""
    loadings, links = state.local.coefficients[:, 1:], state.shared.links
    return loadings if links is None else score_root(links.slopes).T @ loadings


def _kept(state: CovarianceState, data: ShardData) -> dict[str, Array]:
    """A draw of the covariance. Single precision is far finer than the Monte Carlo error."""
    (shared, local), noise = state, 1 / state.local.noise_precision
    if shared.tails is not None:
        by_factor, by_column = jax.vmap(partial(_variance_multiples, shared, shared.tails))(local, data)
        # Rows of large u would let repeated columns slip under the scatter's floor.
        floor = 2 * shared.min_noise_rate / (len(shared.row_weights) + 2)
        noise = jnp.maximum(by_column * noise, floor)
        local = local._replace(coefficients=local.coefficients.at[:, 1:].mul(jnp.sqrt(by_factor)[..., None]))
    loadings = independent_loadings(CovarianceState(shared, local))
    kept = {"loadings": loadings, "mean": local.coefficients[:, 0], "noise_variance": noise}
    return {name: values.astype(jnp.float32) for name, values in kept.items()}


def _variance_multiples(shared: Shared, tails: Tails, local: Local, data: ShardData) -> tuple[Array, Array]:
    """Of one shard's factors, and of its columns' noise. A gap has the noise that its row would expect."""
    design = _design(CovarianceState(shared, local)).T
    squares = (data.values - design @ local.coefficients) ** 2
    if data.gap is not None:
        squares = jnp.where(data.gap < 0, squares, 1 / (tails.row_precision[:, None] * local.noise_precision))
    return variance_multiple(tails, design[:, 1:] ** 2), variance_multiple(tails, squares)


def _counts(shared: Shared, data: ShardData) -> tuple[Float[Array, " n"], Float[Array, " width"]]:
    """How many values each row and column counts for. A cell has its row's weight, and a filled gap one."""
    weights = shared.row_weights
    rows, columns = weights * data.mask.sum(), jnp.full_like(data.mask, weights.sum())
    if data.gap is None:
        return rows, columns
    extra = (data.gap >= 0) * (1 - weights[:, None])
    return rows + extra.sum(1), columns + extra.sum(0)


def _with_row_zero(rows: Float[Array, "k m"], constant: Array | float) -> Float[Array, "k+1 m"]:
    return jnp.pad(rows, ((1, 0), (0, 0)), constant_values=constant)


def _design(state: CovarianceState) -> Float[Array, "k+1 n"]:
    """The scores that multiply this shard's coefficients."""
    scores, rho, own = state.shared.scores, state.shared.rho, state.local.scores
    return _with_row_zero(scores if own is None else jnp.sqrt(rho) * scores + jnp.sqrt(1 - rho) * own, 1.0)


def _fill_gaps(stream: Stream, state: CovarianceState, data: ShardData, capacity: int) -> ShardData:
    """Each missing x_ij from its likelihood, N(μ_j + Λ_j f_i, Ω_jj over the row's precision)."""
    if data.gap is None:
        return data
    noise_sd = lax.rsqrt(state.shared.row_precision)[:, None] * lax.rsqrt(state.local.noise_precision)
    errors = stream.normal(capacity)[jnp.maximum(data.gap, 0)] * noise_sd
    values = jnp.where(data.gap < 0, data.values, _design(state).T @ state.local.coefficients + errors)
    return ShardData(values, data.mask, None)


def _draw_columns(
    stream: Stream, state: CovarianceState, data: ShardData, prior_precision: PriorPrecision, counts: Array
) -> Local:
    """Each column's coefficients, and then its noise precision, from one pass over the data.

    Both are conjugate. Given the other factors, Λ_jh is normal with precision φ_jh τ_h + Σ_i f_ih² / Ω_jj,
    and 1/Ω_jj ~ Gamma(1 + n/2, ``noise_rate`` + half the residual sum of squares). Each row's precision
    multiplies its terms in both sums.
    """
    (shared, local), design, width = state, _design(state), len(counts)
    weighted, squares = design * shared.row_precision, shared.row_precision @ data.values**2
    gram, cross, noise = weighted @ design.T, weighted @ data.values, stream.normal(len(design), width)

    def redraw(factor: Array, current: Array, precision: Array, linear: Array, _: None) -> tuple[Array, None]:
        return draw_normal(precision + prior_precision[factor], linear, noise[factor]) * data.mask, None

    coefficients, _ = scan_factors(
        redraw, local.coefficients, gram, cross, local.noise_precision, None, shared.truncation + 1
    )
    residual = jnp.maximum(squares + (coefficients * (gram @ coefficients - 2 * cross)).sum(0), 0)
    trial, success = try_gamma(1 + counts / 2, stream.normal(width), stream.uniform(width))
    precision = jnp.where(success, trial / (shared.noise_rate + residual / 2), local.noise_precision)
    return local._replace(coefficients=coefficients, noise_precision=precision)
