"""The Gibbs sweep of the MGPS factor model, written for one shard among many.

The means are the loadings of a factor 0 whose scores are all one. The local precisions φ, each factor's
kind of tails, and the missing values are drawn afresh in each sweep and then forgotten.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh
from jaxtyping import Bool, Float, PRNGKeyArray

from pfr_numpyro.core import group_moves
from pfr_numpyro.core.loadings import draw_normal, scan_factors
from pfr_numpyro.core.low_rank import solve_scores
from pfr_numpyro.core.pool import draw_pool
from pfr_numpyro.core.random import draw_category, try_gamma
from pfr_numpyro.core.sampler import Clock
from pfr_numpyro.covariance import coupling, shrinkage
from pfr_numpyro.covariance.prior import CovariancePrior
from pfr_numpyro.covariance.shards import Peers, over_shards
from pfr_numpyro.covariance.state import Columns, CovarianceState, Local, Shared

SMALL_DRAW = 2**16
SHEARS = 3
ROTATION_ROUNDS = 8
ADAPTATION_PROBABILITY = math.exp(-1)

type RhoMode = Literal["one", "fixed", "learn"]


class Noise(NamedTuple):
    """A sweep's standard normals and uniforms, by use."""

    normal: dict[str, Array]
    uniform: dict[str, Array]


def rho_mode(rho: float | str) -> RhoMode:
    return "learn" if isinstance(rho, str) else "one" if rho == 1 else "fixed"


@dataclass(frozen=True)
class CovarianceSampler:
    """The sampler of ``models.mgps`` and ``models.divide_and_conquer``.

    Parameters
    ----------
    rho_mode
        Whether ρ is one, is fixed at the state's value, or is learned.
    gap_capacity
        An upper bound on the number of gaps in any shard.
    adapt_truncation
        Whether to add and drop factors during warm-up, by the prior's ``redundancy_threshold``.
    """

    prior: CovariancePrior
    rho_mode: RhoMode = "one"
    gap_capacity: int = 0
    adapt_truncation: bool = False
    mesh: Mesh | None = None

    def sweep(
        self, key: PRNGKeyArray, state: CovarianceState, data: Columns, clock: Clock
    ) -> CovarianceState:
        def program(peers: Peers, common: tuple, own: tuple[Local, Columns]) -> tuple[Shared, Local]:
            (key, shared, clock), (local, columns) = common, own
            k, n = shared.scores.shape
            noise = self._draw_noise(key, peers, k, n, len(columns.real))
            shared, local = self._sweep_shard(peers, noise, shared, local, columns)
            if self.adapt_truncation:
                return self._adapt(peers, noise, shared, local, clock)
            return shared, local

        return CovarianceState(
            *over_shards(program, (key, state.shared, clock), (state.local, data), self.mesh)
        )

    def records_whole_draws(self, state: CovarianceState) -> bool:
        """Small draws are collected inside the compiled loop. Large ones leave it as snapshots."""
        return self.mesh is None and state.local.coefficients.size <= SMALL_DRAW

    def record(self, state: CovarianceState, data: Columns) -> dict[str, Array]:
        # A non-finite value anywhere reaches the scores within a sweep, and the runner then stops.
        scalars = {"rho": state.shared.rho, "score_power": (state.shared.scores**2).sum()}
        return scalars | (_kept(state.local) if self.records_whole_draws(state) else {})

    def snapshot(self, state: CovarianceState, data: Columns) -> dict[str, Array]:
        return {} if self.records_whole_draws(state) else _kept(state.local)

    def _draw_noise(self, key: PRNGKeyArray, peers: Peers, k: int, n: int, width: int) -> Noise:
        """Every shard draws the same shared numbers, and its own local ones."""
        shared_normal = {
            "scores": (k, n),
            "tau": (k,),
            "rescale": (k,),
            "shear": (SHEARS, k + 1),
            "rho": (2,),
        }
        shared_normal |= {"delta_rate": (k,), "noise_rate": (), "new_factor": ()}
        shared_uniform = {"kind": (3, k), "tau": (2, k), "rescale": (2, k), "delta_rate": (k,), "rho": ()}
        shared_uniform |= {
            "noise_rate": (2,),
            "order": (2,),
            "rotate": (ROTATION_ROUNDS, 2, k),
            "adapt": (2,),
        }
        normal = {"loadings": (k + 1, width), "noise": (width,), "gaps": (self.gap_capacity,)}
        uniform = {"phi": (2, k, width), "noise": (width,)}
        if self.rho_mode != "one":
            normal["own_scores"] = (k, n)
        if not peers.axes:
            return Noise(*draw_pool(key, normal | shared_normal, uniform | shared_uniform))
        local = draw_pool(jax.random.fold_in(key, peers.index + 1), normal, uniform)
        shared = draw_pool(jax.random.fold_in(key, 0), shared_normal, shared_uniform)
        return Noise(local[0] | shared[0], local[1] | shared[1])

    def _sweep_shard(
        self, peers: Peers, noise: Noise, shared: Shared, local: Local, columns: Columns
    ) -> tuple[Shared, Local]:
        columns = _fill_gaps(noise, shared, local, columns)
        has_factors = len(shared.log_tau) > 0
        if has_factors:
            shared, local = self._draw_scores(peers, noise, shared, local, columns)
        normal, precision = self._draw_prior_precision(peers, noise, shared, local, columns)
        local = _draw_columns(noise, shared, local, columns, precision)
        if self.prior.noise_rate is None:
            count, total = peers.total((columns.real.sum(), columns.real @ local.noise_precision))
            randomness = noise.normal["noise_rate"], noise.uniform["noise_rate"]
            rate = shrinkage.draw_noise_rate(
                shared.noise_rate, count, total, shared.min_noise_rate, *randomness
            )
            shared = shared._replace(noise_rate=rate)
        if has_factors:
            return self._move_factors(peers, noise, shared, local, columns, normal, precision)
        return shared, local

    def _draw_scores(
        self, peers: Peers, noise: Noise, shared: Shared, local: Local, columns: Columns
    ) -> tuple[Shared, Local]:
        """ρ, the shared scores and the shard's own, in that order and with nothing between."""
        weighted = local.coefficients[1:] * local.noise_precision
        products = local.coefficients @ weighted.T
        information, linear = products[1:], (columns.values @ weighted.T - products[0]).T
        if self.rho_mode == "one":
            information, linear = peers.total((information, linear))
            scores = solve_scores(jnp.eye(len(linear)) + information, linear, noise.normal["scores"])
            return shared._replace(scores=scores), local
        rho = shared.rho
        if self.rho_mode == "learn":
            # Steps of many sizes, around the spread that this many scores leave to logit ρ.
            size, direction = noise.normal["rho"]
            step = 4 * jnp.exp(size) * direction / math.sqrt(linear.size)
            rho, given = coupling.draw_rho(rho, information, linear, peers.total, step, noise.uniform["rho"])
        else:
            given = coupling.shared_conditional(rho, information, linear, peers.total)
        scores = solve_scores(given.precision, given.linear, noise.normal["scores"])
        own = coupling.draw_own_scores(rho, information, linear, scores, noise.normal["own_scores"])
        return shared._replace(scores=scores, rho=rho), local._replace(scores=own)

    def _draw_prior_precision(
        self, peers: Peers, noise: Noise, shared: Shared, local: Local, columns: Columns
    ) -> tuple[Bool[Array, " k"], Float[Array, "k+1 width"]]:
        """Which factors are normal, and then the prior precision of every coefficient."""
        tau = jnp.exp(shared.log_tau)[:, None]
        squares = tau * local.coefficients[1:] ** 2
        kind = jnp.full(len(tau), shrinkage.STUDENT)
        if self.prior.kind_probabilities[shrinkage.STUDENT] < 1:
            log_prior = jnp.log(shared.kind_probabilities)[:, None]
            log_likelihood = peers.total(shrinkage.kind_log_likelihoods(squares, columns.real))
            kind = draw_category(log_prior + log_likelihood, noise.uniform["kind"])
        precision = tau * shrinkage.draw_local_precisions(squares, kind, noise.uniform["phi"])
        with_mean = jnp.pad(precision, ((1, 0), (0, 0)), constant_values=self.prior.mean_scale**-2)
        return kind == shrinkage.NORMAL, with_mean

    def _move_factors(
        self,
        peers: Peers,
        noise: Noise,
        shared: Shared,
        local: Local,
        columns: Columns,
        normal: Bool[Array, " k"],
        precision: Float[Array, "k+1 width"],
    ) -> tuple[Shared, Local]:
        """Shear, draw τ, rotate, rescale, and draw the rates. The moves act on all scores together."""
        k, n = shared.scores.shape
        active, shapes = jnp.arange(k) < shared.truncation, jnp.array(self.prior.shapes(k))
        # Shares of factor 0 that add up to a score of one in every shard.
        scores = _with_constant(shared.scores, jnp.sqrt(shared.rho))
        gram, score_count = scores @ scores.T, jnp.asarray(float(n))
        if local.scores is not None:
            own, in_use = _with_constant(local.scores, jnp.sqrt(1 - shared.rho)), columns.real.max()
            own_gram, shards = peers.total((in_use * own @ own.T, in_use))
            gram, score_count = gram + own_gram, n * (1 + shards)

        first_source, first_round = (noise.uniform["order"] * shared.truncation).astype(jnp.int32)
        sources = 1 + (first_source + jnp.arange(min(SHEARS, k))) % shared.truncation
        coefficients, sheared = group_moves.shear_factors(
            local.coefficients,
            precision,
            gram,
            sources,
            noise.normal["shear"],
            shared.truncation + 1,
            peers.total,
        )
        score_map = sheared[1:]
        gram = score_map @ gram @ score_map.T

        def draw_log_ratios(use: str, count: Array, squares: Array, log_tau: Array) -> Array:
            randomness = noise.normal[use], noise.uniform[use]
            return shrinkage.draw_log_ratios(
                count, squares, log_tau, shapes, shared.delta_rate, active, *randomness
            )

        count, squares = peers.total((columns.real.sum(), (precision * coefficients**2).sum(1)[1:]))
        log_tau = shared.log_tau + draw_log_ratios("tau", count, squares, shared.log_tau)

        if self.prior.normal_probability and k > 1:
            rounds = min(ROTATION_ROUNDS, k)
            partners = group_moves.round_robin(first_round, rounds, shared.truncation, k)
            loading_map, rotated = group_moves.rotate_factors(
                log_tau, gram, normal, partners, noise.uniform["rotate"][:rounds]
            )
            coefficients = jnp.pad(loading_map, (1, 0)).at[0, 0].set(1) @ coefficients
            gram, score_map = rotated @ gram @ rotated.T, rotated @ score_map

        log_ratio = draw_log_ratios("rescale", score_count, jnp.diagonal(gram), log_tau)
        stretch = jnp.exp(log_ratio / 2)[:, None]
        coefficients = coefficients / jnp.pad(stretch, ((1, 0), (0, 0)), constant_values=1)
        score_map = stretch * score_map
        # The cap keeps τ finite. It binds only on factors whose loadings are already lost in rounding.
        log_tau = jnp.minimum(log_tau + log_ratio, math.log(jnp.finfo(log_tau.dtype).max) / 2)

        rates = shared.delta_rate
        if self.prior.delta_rate is None:
            randomness = noise.normal["delta_rate"], noise.uniform["delta_rate"]
            rates = jnp.where(active, shrinkage.draw_delta_rates(rates, log_tau, shapes, *randomness), rates)
        return (
            shared._replace(scores=score_map @ scores, log_tau=log_tau, delta_rate=rates),
            Local(coefficients, local.noise_precision, None if local.scores is None else score_map @ own),
        )

    def _adapt(
        self, peers: Peers, noise: Noise, shared: Shared, local: Local, clock: Clock
    ) -> tuple[Shared, Local]:
        """The published rule: now and then drop the redundant factors or, if there are none, add one."""
        k, threshold = len(shared.log_tau), self.prior.redundancy_threshold or 0.0
        needed = peers.total((abs(local.coefficients[1:]) >= threshold).sum(1)) > 0
        chance, uniform = noise.uniform["adapt"]
        now = clock.warming_up & (chance < ADAPTATION_PROBABILITY)
        needed = jnp.where(
            now, needed.at[0].set(needed[0] | ~needed.any()), jnp.arange(k) < shared.truncation
        )
        kept, order = needed.sum(dtype=jnp.int32), jnp.argsort(~needed, stable=True)
        trial, success = try_gamma(self.prior.later_shape, noise.normal["new_factor"], uniform)
        adding = now & success & (kept == shared.truncation) & (kept < k)
        log_tau, rates = shared.log_tau[order], shared.delta_rate[order]
        log_tau = jnp.where(
            adding & (jnp.arange(k) == kept), log_tau[kept - 1] + jnp.log(trial / rates), log_tau
        )
        loadings = (local.coefficients[1:] * needed[:, None])[order]
        return (
            shared._replace(
                scores=shared.scores[order], log_tau=log_tau, delta_rate=rates, truncation=kept + adding
            ),
            Local(
                local.coefficients.at[1:].set(loadings),
                local.noise_precision,
                None if local.scores is None else local.scores[order],
            ),
        )


def _kept(local: Local) -> dict[str, Array]:
    """Single precision is far finer than the Monte Carlo error, and halves the largest array."""
    coefficients, noise_variance = local.coefficients.astype(jnp.float32), 1 / local.noise_precision
    return {
        "loadings": coefficients[:, 1:],
        "mean": coefficients[:, 0],
        "noise_variance": noise_variance.astype(jnp.float32),
    }


def _with_constant(scores: Float[Array, "k n"], constant: Array | float) -> Float[Array, "k+1 n"]:
    return jnp.pad(scores, ((1, 0), (0, 0)), constant_values=constant)


def _design(shared: Shared, local: Local) -> Float[Array, "k+1 n"]:
    """The scores that multiply this shard's coefficients."""
    if local.scores is None:
        return _with_constant(shared.scores, 1.0)
    return _with_constant(jnp.sqrt(shared.rho) * shared.scores + jnp.sqrt(1 - shared.rho) * local.scores, 1.0)


def _fill_gaps(noise: Noise, shared: Shared, local: Local, columns: Columns) -> Columns:
    if columns.gap is None:
        return columns
    errors = noise.normal["gaps"][jnp.maximum(columns.gap, 0)] * jax.lax.rsqrt(local.noise_precision)
    values = jnp.where(
        columns.gap < 0, columns.values, _design(shared, local).T @ local.coefficients + errors
    )
    return Columns(values, (values**2).sum(0), columns.real, None)


def _draw_columns(
    noise: Noise, shared: Shared, local: Local, columns: Columns, prior_precision: Float[Array, "k+1 width"]
) -> Local:
    """Each column's coefficients, and then its noise precision, from one pass over the data."""
    design = _design(shared, local)
    gram, cross = design @ design.T, design @ columns.values

    def redraw(factor: Array, current: Array, precision: Array, linear: Array, _: None) -> tuple[Array, None]:
        new = draw_normal(precision + prior_precision[factor], linear, noise.normal["loadings"][factor])
        return new * columns.real, None

    coefficients, _ = scan_factors(
        redraw, local.coefficients, gram, cross, local.noise_precision, None, shared.truncation + 1
    )
    residual = jnp.maximum(columns.squares + (coefficients * (gram @ coefficients - 2 * cross)).sum(0), 0)
    trial, success = try_gamma(1 + design.shape[1] / 2, noise.normal["noise"], noise.uniform["noise"])
    precision = jnp.where(success, trial / (shared.noise_rate + residual / 2), local.noise_precision)
    return local._replace(coefficients=coefficients, noise_precision=precision)
