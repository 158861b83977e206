"""The probit: the class is the sign of a normal latent response. The sweep takes the classes as ±1."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import log_ndtr, ndtr, ndtri
from jaxtyping import Float

from pfr_numpyro.core.scales import STRAWDERMAN_BERGER, ScalePrior
from pfr_numpyro.core.stream import Stream
from pfr_numpyro.regression.collapsed import Factorization, System
from pfr_numpyro.regression.likelihoods.base import Likelihood
from pfr_numpyro.regression.mixture import NormalMixture
from pfr_numpyro.regression.prior import RegressionPrior

MIN_NOISE = 0.3
MAX_LOCATION_SCALE = 5.0
ELLIPSES, ROW_SCANS = 32, 8


class Probit(Likelihood):
    """Separable classes put no limit on the coefficients, so the prior bounds every scale."""

    name = "probit"
    kind = "binary"
    has_latent_y = True
    noise_sites = ()

    def distribution(self, mean: Array, sd: Array) -> Any:
        import numpyro.distributions as dist

        return dist.Bernoulli(logits=log_ndtr(mean / sd) - log_ndtr(-mean / sd))

    def log_density(self, y: Array, mean: Array, variance: Array) -> Array:
        return log_ndtr(y * mean / jnp.sqrt(variance))

    def draw_latent_y(self, uniform: Array, y: Array, mean: Array, sd: Array) -> Array:
        """From N(mean, sd²) on its class's side of zero (Albert and Chib 1993)."""
        return signed_normal(uniform, mean, sd, y)

    def predictive_sd(self, posterior: Any) -> Float[np.ndarray, "chain draw"]:
        return np.ones(posterior["intercept"].shape)

    def log_class_probabilities(self, latent: NormalMixture) -> Float[np.ndarray, "row 2"]:
        return latent.log_sign_probabilities()

    def check(self, y: Float[np.ndarray, " n"]) -> None:
        if not np.isin(y[~np.isnan(y)], (0, 1)).all():
            raise ValueError("With binary=True, y must hold only 0, 1 and NaN.")

    def encode(self, y: Any) -> Any:
        return 2.0 * y - 1

    def unit(self, residual_sd: Array) -> Array:
        """The latent response's scale is arbitrary."""
        return residual_sd

    def noise_prior(self, prior: RegressionPrior) -> ScalePrior:
        return ScalePrior(STRAWDERMAN_BERGER, MIN_NOISE, prior.max_effect)

    def max_effect(self, prior: RegressionPrior) -> float:
        return prior.max_effect

    def location_scale(self, prior: RegressionPrior) -> float:
        return min(prior.location_scale, MAX_LOCATION_SCALE)

    def joint_moves(self, n_scales: int) -> Float[np.ndarray, "move size"]:
        """Stretch the latent response together with σ, and together with all the scales."""
        return np.vstack([np.eye(n_scales + 1)[[0, -1]].sum(0), np.ones(n_scales + 1)])

    def move_collapsed(
        self, stream: Stream, system: System, factorization: Factorization, y: Float[Array, " row"]
    ) -> tuple[Float[Array, " row"], Factorization]:
        """Targets N(offset, M + α's part) within the classes' orthant: along ellipses, then row by row."""
        design, n = system.design, len(y)
        (precision, to_alpha), uniforms = (
            factorization.precision(design.covariates),
            stream.uniform(ROW_SCANS * n),
        )

        def update(step: Array, latent: Array) -> Array:
            row = step % n
            variance = 1 / precision[row, row]
            mean = latent[row] - variance * precision[row] @ (latent - design.offset)
            return latent.at[row].set(signed_normal(uniforms[step], mean, jnp.sqrt(variance), y[row]))

        # On an accelerator each row is a launch of its own, so one scan has to do.
        steps = lax.platform_dependent(cpu=lambda: len(uniforms), default=lambda: n)
        latent = lax.fori_loop(0, steps, update, move_along_ellipses(stream, system, factorization.root, y))
        return latent, factorization._replace(covariate_whitened=to_alpha @ (latent - design.offset))


def signed_normal(uniform: Array, mean: Array, scale: Array, sign: Array) -> Array:
    """N(mean, scale²) restricted to the given sign, by inverting its tail probability. Sign 0 gives 0."""
    bound = -sign * mean / scale
    tail = uniform * ndtr(-bound)
    # Where the tail probability underflows, the tail is Rayleigh to within 1/bound².
    far = tail < jnp.finfo(tail.dtype).tiny
    z = jnp.where(far, jnp.sqrt(bound**2 - 2 * jnp.log(uniform)), -ndtri(tail))
    return sign * scale * jnp.maximum(z - bound, jnp.finfo(tail.dtype).eps)


def move_along_ellipses(
    stream: Stream, system: System, root: Float[Array, "row row"], signs: Float[Array, " row"]
) -> Float[Array, " row"]:
    """Elliptical slice steps, each uniform on the arc that keeps every sign (Gessner et al. 2020).

    Where a few directions dwarf the noise, these go much further than updates of one response at a time.
    """
    design, (n, c) = system.design, system.design.covariates.shape
    alphas = system.location_scale * stream.normal(ELLIPSES, c)
    draws = stream.normal(ELLIPSES, n) @ root.T + alphas @ design.covariates.T

    def step(centered: Array, inputs: tuple[Array, Array]) -> tuple[Array, None]:
        draw, uniform = inputs
        middle = jnp.arctan2(signs * draw, signs * centered)
        cosine = -signs * design.offset / jnp.hypot(centered, draw)
        half_width = jnp.where((signs != 0) & (cosine > -1), jnp.arccos(jnp.clip(cosine, -1, 1)), jnp.inf)
        low, high = (middle - half_width).max(), (middle + half_width).min()
        angle = jnp.where(jnp.isfinite(low), low + uniform * (high - low), 2 * jnp.pi * uniform)
        return centered * jnp.cos(angle) + draw * jnp.sin(angle), None

    inputs = (draws * jnp.abs(signs), stream.uniform(ELLIPSES))
    return design.offset + lax.scan(step, design.response - design.offset, inputs)[0]
