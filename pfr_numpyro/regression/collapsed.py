"""A normal linear regression with its coefficients integrated out, in the space of its rows.

The target is N(Cα, M), with M = Σ_g scale_g² gram_g and a wide normal prior on α. The first Gram
matrix is the identity, so the first scale is σ. One Cholesky factor of M serves the scales' Metropolis
steps, and then gives all the coefficients in O(n²p) (Bhattacharya, Chakraborty and Mallick 2016).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Float

from pfr_numpyro.core.scales import log_scale_density
from pfr_numpyro.core.stream import Stream
from pfr_numpyro.regression.prior import ScalePrior


class Collapsed(NamedTuple):
    """The regression's fixed parts. There were ``observed`` rows, however many stand for them here."""

    grams: list[Float[Array, "n n"]]
    covariates: Float[Array, "n c"]
    response: Float[Array, " n"]
    offset: Float[Array, " n"]
    observed: Float[Array, ""]
    location_scale: float


class Factorization(NamedTuple):
    """M's Cholesky factor, that of α's precision, and α's linear term whitened by it."""

    log_likelihood: Float[Array, ""]
    root: Float[Array, "n n"]
    covariate_root: Float[Array, "c c"]
    covariate_whitened: Float[Array, " c"]


def cholesky(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    return lax.linalg.cholesky(matrix, symmetrize_input=False)


def compress_rows(*blocks: Float[Array, "n _"]) -> list[Float[Array, "m _"]]:
    """Blocks with the same inner products between all their columns, and no more rows than columns."""
    joined = jnp.concatenate(blocks, axis=1)
    values, vectors = jnp.linalg.eigh(joined.T @ joined)
    rows = jnp.sqrt(jnp.maximum(values, 0))[:, None] * vectors.T
    return jnp.split(rows, [sum(b.shape[1] for b in blocks[:stop]) for stop in range(1, len(blocks))], axis=1)


def marginal_covariance(grams: list[Float[Array, "n n"]], scales: Float[Array, " g"]) -> Float[Array, "n n"]:
    return sum((scale**2 * gram for scale, gram in zip(scales, grams, strict=True)), jnp.zeros(()))


def factorize(system: Collapsed, log_scales: Float[Array, " g"], log_stretch: Array) -> Factorization:
    """The likelihood of the scales, with the response multiplied by exp(``log_stretch``)."""
    n, c = system.covariates.shape
    root = cholesky(marginal_covariance(system.grams, jnp.exp(log_scales)))
    target = jnp.exp(log_stretch) * system.response - system.offset
    whitened = solve_triangular(root, jnp.column_stack([system.covariates, target]), lower=True)
    # The last pivot of this bordered matrix is 1 plus the target's quadratic form.
    border = cholesky(whitened.T @ whitened + jnp.diag(jnp.array([system.location_scale**-2] * c + [1.0])))
    log_determinant = jnp.log(jnp.concatenate([jnp.diag(root), jnp.diag(border)[:c]])).sum()
    log_likelihood = (
        (n - system.observed) * log_scales[0]
        + system.observed * log_stretch
        - log_determinant
        - border[c, c] ** 2 / 2
    )
    return Factorization(log_likelihood, root, border[:c, :c], border[c, :c])


def update_global_scales(
    stream: Stream,
    system: Collapsed,
    scales: Float[Array, " g"],
    priors: list[ScalePrior],
    moves: Float[Array, "m g+1"],
) -> tuple[Float[Array, " g"], Float[Array, ""], Factorization, Float[Array, " m"]]:
    """A random-walk Metropolis step along each row of ``moves``, which holds its step size.

    The first ``len(priors)`` columns are logarithms of scales. The last stretches the response, which
    is valid only where that is latent and known by its signs alone. Returns the scales, the stretch,
    their factorization and each move's acceptance probability.
    """
    prior = ScalePrior(*(jnp.array(field) for field in zip(*priors, strict=True)))  # type: ignore[arg-type]
    direction, height, length = stream.uniform(3, len(moves) + 1)
    # The first pass stays in place, and so evaluates the current point without more code to compile.
    # It is always accepted, even where rounding has put a scale just past its bound.
    # Steps keep away from zero, where they would cost a factorization and move nothing.
    steps = jnp.pad(moves, ((1, 0), (0, 0))) * (jnp.sign(direction - 0.5) * (0.5 + length))[:, None]

    def metropolis(current: tuple, move: tuple[Array, Array]) -> tuple[tuple, Array]:
        point = current[1] + move[0]
        factors = factorize(system, point[:-1], point[-1])
        density = factors.log_likelihood + log_scale_density(point[: len(priors)], prior).sum()
        density = jnp.where(jnp.isnan(density), -jnp.inf, density)
        chance = jnp.nan_to_num(jnp.exp(jnp.minimum(density - current[0], 0)))
        accept = move[1] < chance
        return jax.tree.map(
            lambda new, old: jnp.where(accept, new, old), (density, point, factors), current
        ), chance

    start = jnp.append(jnp.log(scales), 0)
    shapes = jax.eval_shape(factorize, system, start[:-1], start[-1])
    unset = jax.tree.map(lambda like: jnp.full(like.shape, jnp.nan), shapes)
    (_, point, factors), chances = lax.scan(
        metropolis, (-jnp.inf, start, unset), (steps, height.at[0].set(-1))
    )
    return jnp.exp(point[:-1]), jnp.exp(point[-1]), factors, chances[1:]


def draw_covariate_effects(noise: Float[Array, " c"], factors: Factorization) -> Float[Array, " c"]:
    """α, with the other coefficients integrated out."""
    return solve_triangular(factors.covariate_root, factors.covariate_whitened + noise, lower=True, trans=1)


def draw_coefficients(
    stream: Stream,
    root: Float[Array, "n n"],
    target: Float[Array, " n"],
    sigma: Float[Array, ""],
    terms: list[tuple[Float[Array, "n _"], Float[Array, "parts _"]]],
) -> list[Float[Array, "parts _"]]:
    """All coefficients jointly. A term is a design, and the prior sds of its coefficients' summands."""
    prior_draws = [scale * stream.normal(*scale.shape) for _, scale in terms]
    simulated = sum(design @ draw.sum(0) for (design, _), draw in zip(terms, prior_draws, strict=True))
    weights = cho_solve((root, True), target - simulated - sigma * stream.normal(len(target)))
    return [
        draw + scale**2 * (weights @ design) for (design, scale), draw in zip(terms, prior_draws, strict=True)
    ]
