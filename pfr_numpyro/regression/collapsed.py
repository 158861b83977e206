"""y's regression with its coefficients integrated out: the one n × n system that all terms share.

Each row is multiplied by the root of its weight. The response less its offset is then N(Cα, M), where
M = σ²I + Σ s² K over the terms' scales and Gram matrices, and α has a wide normal prior. Several responses
that are independent and share M lie along a leading axis, ``target``.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Float

from pfr_numpyro.core.low_rank import cholesky
from pfr_numpyro.core.scales import ScalePrior, log_scale_density
from pfr_numpyro.core.stream import Stream

EXCHANGE_STEP = 0.8


def is_tall(n_rows: int, n_columns: int) -> bool:
    """Whether the rows outnumber the columns enough that compressing them pays."""
    return n_rows > 2 * (n_columns + 2)


class WeightedDesign(NamedTuple):
    """The regression's weighted rows. ``n_observed`` had a response, however many stand for them here.

    ``features`` has about as many columns as rows, so a design that has any is never tall.
    """

    predictors: Float[Array, "row p"]
    scores: Float[Array, "row k"]
    covariates: Float[Array, "row c"]
    groups: Float[Array, "row g"]
    response: Float[Array, "*target row"]
    offset: Float[Array, " row"]
    n_observed: Float[Array, ""]
    features: dict[int, Float[Array, "row basis"]] = {}  # noqa: RUF012

    @property
    def regressors(self) -> list[Array]:
        return [self.predictors, self.scores, self.covariates, self.groups]

    @property
    def tall(self) -> bool:
        n_columns = sum(block.shape[1] for block in self.regressors)
        return is_tall(len(self.offset), n_columns) and not self.features

    def compressed(self) -> "WeightedDesign":
        """The same inner products between all columns, in no more rows than there are columns."""
        # The predictors stay apart, so that the compiler can take their product out of the loop over sweeps.
        others = jnp.vstack([self.scores.T, self.covariates.T, self.groups.T, self.response, self.offset])
        X, cross = self.predictors, others @ self.predictors
        values, vectors = jnp.linalg.eigh(jnp.block([[X.T @ X, cross.T], [cross, others @ others.T]]))
        rows = jnp.sqrt(jnp.maximum(values, 0))[:, None] * vectors.T
        ends = np.cumsum([block.shape[1] for block in self.regressors])
        *regressors, rest = jnp.hsplit(rows, ends)
        response = rest[:, :-1].T.reshape(*self.response.shape[:-1], -1)
        return WeightedDesign._make([*regressors, response, rest[:, -1], self.n_observed, {}])


class Factorization(NamedTuple):
    """M's Cholesky factor, that of α's precision, and α's linear term whitened by the latter."""

    log_likelihood: Float[Array, ""]
    root: Float[Array, "row row"]
    covariate_root: Float[Array, "c c"]
    covariate_whitened: Float[Array, "*target c"]

    def draw_alpha(self, stream: Stream) -> Float[Array, "*target c"]:
        """From its normal conditional, with the other coefficients integrated out."""
        whitened = self.covariate_whitened + stream.normal(*self.covariate_whitened.shape)
        return solve_triangular(self.covariate_root, whitened.T, lower=True, trans=1).T

    def precision(self, covariates: Float[Array, "row c"]) -> tuple[Float[Array, "row row"], Array]:
        """The response's, with α integrated out, and the map from the response to ``covariate_whitened``."""
        inverse = cho_solve((self.root, True), jnp.eye(len(self.root)))
        to_alpha = solve_triangular(self.covariate_root, covariates.T @ inverse, lower=True)
        return inverse - to_alpha.T @ to_alpha, to_alpha


class Residual(NamedTuple):
    """What α leaves of the response. It is N(0, ``covariance``), whose Cholesky factor is ``root``."""

    target: Float[Array, "*target row"]
    sigma: Float[Array, ""]
    covariance: Float[Array, "row row"]
    root: Float[Array, "row row"]


class System(NamedTuple):
    """What the global scales' likelihood depends on. The scales are σ and then the terms'."""

    design: WeightedDesign
    grams: list[Float[Array, "row row"]]
    location_scale: float

    def covariance(self, scales: Float[Array, " scale"]) -> Float[Array, "row row"]:
        noise = scales[0] ** 2 * jnp.eye(len(self.design.offset))
        return sum((scale**2 * gram for scale, gram in zip(scales[1:], self.grams, strict=True)), noise)

    def factorize(self, scales: Float[Array, " scale"], log_stretch: Array | float = 0.0) -> Factorization:
        """The likelihood, with α integrated out and the response multiplied by exp(``log_stretch``)."""
        design = self.design
        target = jnp.exp(log_stretch) * design.response - design.offset
        found = integrate_alpha(
            cholesky(self.covariance(scales)), design.covariates, target, self.location_scale
        )
        # The determinant has a σ for each row here, and should have one for each observation.
        each = design.n_observed * log_stretch - (design.n_observed - len(design.offset)) * jnp.log(scales[0])
        return found._replace(log_likelihood=found.log_likelihood + count_targets(target) * each)


def count_targets(target: Float[Array, "*target row"]) -> int:
    return math.prod(target.shape[:-1])


def integrate_alpha(
    root: Float[Array, "row row"],
    covariates: Float[Array, "row c"],
    target: Float[Array, "*target row"],
    location_scale: float,
) -> Factorization:
    """That of a target which is N(Cα, M), given M's Cholesky factor."""
    c, count = covariates.shape[1], count_targets(target)
    whitened = solve_triangular(root, jnp.column_stack([covariates, target.T]), lower=True)
    # The squares in the last block of this bordered factor sum to 1 plus the quadratic form of each target.
    border = cholesky(whitened.T @ whitened + jnp.diag(jnp.array([location_scale**-2] * c + [1.0] * count)))
    log_determinant = jnp.log(jnp.concatenate([jnp.diag(root), jnp.diag(border)[:c]])).sum()
    log_likelihood = -count * log_determinant - (border[c:, c:] ** 2).sum() / 2
    return Factorization(log_likelihood, root, border[:c, :c], border[c:, :c].reshape(*target.shape[:-1], c))


def update_global_scales(
    stream: Stream,
    system: System,
    scales: Float[Array, " scale"],
    priors: Sequence[ScalePrior],
    moves: Float[Array, "move scale+1"],
    pairs: Float[Array, "pair scale"],
) -> tuple[Float[Array, " scale"], Float[Array, ""], Factorization, Float[Array, " move"]]:
    """Targets the scales with all coefficients integrated out, by a Metropolis step along each move.

    A move is a step in the scales' logarithms. Its last entry stretches the response, which is valid only
    where that is latent and known by its signs alone (Liu and Sabatti 2000). Each of ``pairs``
    marks two scales by 1 and −1. They then exchange variance and keep its sum, since either of two like terms
    can do the other's work. Returns the scales, the stretch, their factorisation and each move's acceptance
    probability.
    """
    prior = ScalePrior._make(jnp.array(field) for field in zip(*priors, strict=True))
    sizes = jnp.stack([len(system.design.offset), *map(jnp.trace, system.grams)])
    log_sizes = jnp.log(jnp.maximum(sizes, jnp.finfo(scales.dtype).tiny))
    exchanges = jnp.pad(pairs, ((0, 0), (0, 1)))
    direction, height, length = stream.uniform(3, 1 + len(moves) + len(pairs))
    # The first pass stays in place, and so evaluates the current point without more code to compile.
    # It is always accepted, even where rounding has put a scale just past its bound.
    # Steps keep away from zero, where they would cost a factorisation and move nothing.
    steps = jnp.pad(jnp.vstack([moves, EXCHANGE_STEP * exchanges]), ((1, 0), (0, 0)))
    steps *= (jnp.sign(direction - 0.5) * (0.5 + length))[:, None]
    exchanging = jnp.pad(exchanges != 0, ((1 + len(moves), 0), (0, 0)))

    def log_sum(point: Array, pair: Array) -> Array:
        return jax.nn.logsumexp(2 * point[:-1] + log_sizes, where=pair[:-1]) / 2

    def metropolis(current: tuple, move: tuple[Array, Array, Array]) -> tuple[tuple, Array]:
        (old_density, old_point, _), (step, pair, uniform) = current, move
        point = old_point + step
        # In the logarithms of the pair's ratio and sum, a map of unit Jacobian, only the ratio moves.
        point += jnp.where(pair, log_sum(old_point, pair) - log_sum(point, pair), 0)
        factorization = system.factorize(jnp.exp(point[:-1]), point[-1])
        density = factorization.log_likelihood + log_scale_density(point[:-1], prior).sum()
        density = jnp.where(jnp.isnan(density), -jnp.inf, density)
        chance = jnp.nan_to_num(jnp.exp(jnp.minimum(density - old_density, 0)))
        proposal = density, point, factorization
        return jax.tree.map(lambda new, old: jnp.where(uniform < chance, new, old), proposal, current), chance

    shapes = jax.eval_shape(lambda: system.factorize(scales))
    unset = jax.tree.map(lambda like: jnp.full(like.shape, jnp.nan), shapes)
    start = -jnp.inf, jnp.append(jnp.log(scales), 0), unset
    (_, point, factorization), chances = lax.scan(
        metropolis, start, (steps, exchanging, height.at[0].set(-1))
    )
    return jnp.exp(point[:-1]), jnp.exp(point[-1]), factorization, chances[1 : 1 + len(moves)]


def inverse_root(root: Float[Array, "row row"]) -> Float[Array, "row row"]:
    return solve_triangular(root, jnp.eye(len(root)), lower=True)


def log_bayes_factor(precision: Array, linear: Array, variance: Array) -> Array:
    """For a coefficient that is N(0, variance) against one that is zero, given its likelihood's terms."""
    inflation = 1 + variance * precision
    return (variance * linear**2 / inflation - jnp.log(inflation)) / 2


class Probe(NamedTuple):
    """For one column d: Wd, M⁻¹d, the latter's product with every column, and its product with the target."""

    whitened: Float[Array, " row"]
    direction: Float[Array, " row"]
    overlap: Float[Array, " column"]
    linear: Float[Array, "*target"]


class ColumnEvidence(NamedTuple):
    """W, where M⁻¹ = WᵀW, and each column's dᵀM⁻¹d and dᵀM⁻¹ target, which give its Bayes factor."""

    whitener: Float[Array, "row row"]
    precision: Float[Array, " column"]
    linear: Float[Array, "*target column"]

    def probe(
        self, column: Float[Array, " row"], blocks: Sequence[Array], target: Float[Array, "*target row"]
    ) -> Probe:
        """``blocks`` hold all the columns, which so need never be copied side by side."""
        whitened = self.whitener @ column
        direction = whitened @ self.whitener
        overlap = jnp.concatenate([direction @ block for block in blocks])
        return Probe(whitened, direction, overlap, target @ direction)

    def changed(self, probe: Probe, change: Array, inflation: Array | None = None) -> "ColumnEvidence":
        """The evidence after M gains ``change`` ddᵀ, in O(np). ``inflation`` is 1 + ``change`` dᵀM⁻¹d.

        Potter's update of W loses half as many digits as that of Sherman and Morrison would.
        """
        inflation = 1 + change * (probe.whitened @ probe.whitened) if inflation is None else inflation
        gain, root_gain = change / inflation, change / (inflation + jnp.sqrt(inflation))
        return ColumnEvidence(
            self.whitener - root_gain * jnp.outer(probe.whitened, probe.direction),
            self.precision - gain * probe.overlap**2,
            self.linear - (gain * probe.linear)[..., None] * probe.overlap,
        )
