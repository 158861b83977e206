"""What the joint samplers share: X's half, the rows, the coefficients, and what a draw records."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import cho_solve
from jaxtyping import Float, PRNGKeyArray

from pfr_numpyro.core.low_rank import cholesky, score_posterior, solve_scores
from pfr_numpyro.core.sampler import Clock
from pfr_numpyro.core.stream import Stream, with_stream
from pfr_numpyro.regression import coefficients
from pfr_numpyro.regression import factors as x_updates
from pfr_numpyro.regression.collapsed import WeightedDesign
from pfr_numpyro.regression.factors import variances
from pfr_numpyro.regression.joint.state import JointData, JointState, Latents
from pfr_numpyro.regression.state import Data, State, integrate_scores, known_mean
from pfr_numpyro.regression.sweep import RegressionSampler


@dataclass(frozen=True)
class JointSampler:
    """``single`` is the regression of one latent response. ``size`` counts the responses or classes."""

    single: RegressionSampler
    size: int

    def mixing(self, state: JointState) -> Float[Array, "response latent"]:
        """The map from the latent responses to those that are reported."""
        raise NotImplementedError

    def update_latents(self, stream: Stream, state: JointState, data: JointData, clock: Clock) -> JointState:
        """Targets the latent regressions and their link, given X's half."""
        raise NotImplementedError

    def update_link(self, stream: Stream, state: JointState, data: JointData, clock: Clock) -> JointState:
        """Targets what belongs to each row of the link, given the scores and the coefficients."""
        raise NotImplementedError

    def update_sigma(
        self, stream: Stream, sigma: Array, other: Array, errors: Array, weights: Array
    ) -> Float[Array, " latent"]:
        """Any update of σ, where each row's ``errors`` have the covariance (diag σ² + ``other``) / weight."""
        return sigma

    def finish(self, draw: dict[str, Array], state: JointState, data: JointData) -> dict[str, Array]:
        """A draw in its unit, with the log likelihood and any flags."""
        raise NotImplementedError

    def sweep(self, key: PRNGKeyArray, state: JointState, data: JointData, clock: Clock) -> JointState:
        return with_stream(self._sweep, key, state, data, clock)

    def _sweep(self, stream: Stream, state: JointState, data: JointData, clock: Clock) -> JointState:
        shared, gapped = data.shared, data.shared.factors.gaps is not None
        state = self.update_factors(stream, state, shared)
        if gapped:  # The latent responses share the Gram matrices of the filled X.
            data = data._replace(shared=coefficients.with_filled_grams(self.single, state.first, shared))
        moved = self.update_latents(stream, state, data, clock)
        state = self.update_link(stream, _undo_if_singular(moved, state), data, clock)
        state = self.update_scores(stream, state, shared) if self.single.n_factors else state
        return self.update_gaps(stream, state, shared) if gapped else state

    def update_factors(self, stream: Stream, state: JointState, data: Data) -> JointState:
        """X's half, as for one response. Each θ and intercept moves as one more variable's parameters."""
        single, factors, latents, theta = self.single, state.factors, state.latents, state.latents.terms[1]
        units = theta.scale[:, None] * theta.local_scale
        if single.n_factors:
            others = (theta.coefficients / units).T
            factors = x_updates.update_normal_loadings(stream, factors, data.factors, others)
        factors = x_updates.update_means_and_noise(stream, factors, data.factors, single.location_scale)
        if not single.n_factors:
            return state._replace(factors=factors)
        prior_sd = jnp.hstack([single.loading_sd(factors), (units * factors.loading_scale).T])
        factors, effects = x_updates.shear(stream, factors, data.factors, theta.coefficients.T, prior_sd)
        factors, intercepts = x_updates.shift(
            stream, factors, data.factors, effects, latents.alpha[:, 0], single.location_scale
        )
        factors, effects = x_updates.stretch(stream, factors, data.factors, effects)
        latents = latents.with_effects(theta=effects.T)._replace(alpha=latents.alpha.at[:, 0].set(intercepts))
        return state._replace(factors=factors, latents=latents)

    def design(self, state: JointState, data: Data, targets: Float[Array, "target n"]) -> WeightedDesign:
        """The weighted rows, with all the ``targets`` as their response. Tall ones are compressed."""
        design = coefficients.weighted_design(self.single, state.first, data)
        design = design._replace(response=targets * jnp.sqrt(data.response.weights))
        return design.compressed() if design.tall else design

    def draw_coefficients(
        self,
        stream: Stream,
        state: JointState,
        data: Data,
        design: WeightedDesign,
        targets: Float[Array, "latent row"],
        roots: Float[Array, "latent row row"],
    ) -> JointState:
        """Each latent response's, given what α leaves of it and the Cholesky factor of its covariance."""

        def draw(stream: Stream, each: tuple[Latents, Array, Array]) -> Latents:
            own = State(state.factors, each[0])
            latent = coefficients.draw_coefficients(self.single, stream, own, design, *each[1:])
            in_use = state.factors.in_use(data.factors)
            return latent.with_effects(theta=jnp.where(in_use, latent.theta.coefficients, 0))

        return state._replace(latents=stream.map(draw, (state.latents, targets, roots), vectorize=True))

    def known_means(self, state: JointState, data: Data) -> Float[Array, "latent n"]:
        """All of each latent response's mean but the scores' part."""
        return state.each(lambda own: known_mean(own, data, self.single.effects(own).gamma))

    def means(self, state: JointState, data: Data) -> Float[Array, "latent n"]:
        return self.known_means(state, data) + state.latents.theta.coefficients @ state.factors.scores

    def update_scores(self, stream: Stream, state: JointState, data: Data) -> JointState:
        """σ given X alone, then the scores: a draw given X, corrected by what it leaves of the responses."""
        factors, theta, weights = state.factors, state.latents.theta.coefficients, data.response.weights
        posterior = score_posterior(factors.loadings, factors.psi**-2)
        linear = posterior.projection @ (factors.predictors(data.factors) - factors.x_mean).T
        covariance = cho_solve((cholesky(posterior.precision), True), theta.T)
        target, shared = state.latents.latent_y - self.known_means(state, data), theta @ covariance
        sigma = self.update_sigma(
            stream, state.latents.sigma, shared, target - covariance.T @ linear, weights
        )

        row_sd = jnp.sqrt(variances(data.factors.weights))
        scores = solve_scores(posterior.precision, linear, stream.normal(*linear.shape) * row_sd)
        left = target - theta @ scores - jnp.outer(sigma, row_sd) * stream.normal(*target.shape)
        solved = cho_solve((cholesky(shared + jnp.diag(sigma**2)), True), jnp.where(weights > 0, left, 0))
        factors = factors._replace(scores=scores + covariance @ solved)
        return state._replace(factors=factors).with_latents(sigma=sigma)

    def update_gaps(self, stream: Stream, state: JointState, data: Data) -> JointState:
        """X's gaps from their normal conditional, by the same correction."""
        factors, sigma, gaps = state.factors, state.latents.sigma, data.factors.gaps
        assert gaps is not None
        gamma, row_sd = state.each(self.single.effects).gamma, jnp.sqrt(variances(data.factors.weights))
        noise = jnp.outer(row_sd, factors.psi) * data.factors.gap_noise(stream)
        drawn = jnp.where(gaps, factors.x_mean + factors.scores.T @ factors.loadings + noise, data.factors.X)
        state = state._replace(factors=factors._replace(filled_X=drawn))
        left = state.latents.latent_y - self.means(state, data)
        left = jnp.where(
            data.response.weights > 0, left - jnp.outer(sigma, row_sd) * stream.normal(*left.shape), 0
        )
        gap_variance = gaps * factors.psi**2
        covariances = jnp.einsum("np,abp->nab", gap_variance, gamma[:, None] * gamma) + jnp.diag(sigma**2)
        solved = jnp.linalg.solve(covariances, left.T[..., None])[..., 0]
        return state._replace(factors=factors._replace(filled_X=drawn + gap_variance * (solved @ gamma)))

    def record(self, state: JointState, data: JointData) -> dict[str, Array]:
        """The regression of each reported response on X alone, and their covariances about it."""
        single, shared, mixing = self.single, data.shared, self.mixing(state)
        factors, latents, theta = state.factors, state.latents, state.latents.theta.coefficients

        def given_x(own: State) -> tuple[Array, Array, Array]:
            beta, shift, _ = integrate_scores(
                factors.loadings, factors.psi, factors.x_mean, single.effects(own)
            )
            fitted = jnp.where(shared.factors.weights > 0, known_mean(own, shared, beta) + shift, 0)
            return beta, own.response.alpha.at[0].add(shift), fitted

        def mixed(scales: Float[Array, " latent"]) -> Float[Array, "response response"]:
            return mixing * scales**2 @ mixing.T

        names = "beta", "alpha", "fitted"
        draw = {name: mixing @ value for name, value in zip(names, state.each(given_x), strict=True)}
        precision = score_posterior(factors.loadings, factors.psi**-2).precision
        exposure = mixing @ theta
        draw["score_covariance"] = exposure @ cho_solve((cholesky(precision), True), exposure.T)
        draw["noise_covariance"] = mixed(latents.sigma)
        draw["group_covariance"] = mixed(latents.terms[-1].scale * bool(single.n_groups))
        if kernels := [latents.terms[index] for index in single.kernel_places]:
            draw["kernel_coefficients"] = jnp.stack([mixing @ each.coefficients for each in kernels], axis=1)
            draw["kernel_covariance"] = jnp.stack([mixed(each.scale) for each in kernels])
            draw["kernel_scale"] = jnp.sqrt(jnp.diagonal(draw["kernel_covariance"], axis1=1, axis2=2)).T
        return self.finish(draw, state, data) | {"share": state.shares}

    def snapshot(self, state: JointState, data: JointData) -> dict[str, Array]:
        return self.single.snapshot(state.first, data.shared)

    def _start(self, state: State, latent_y: Float[Any, "latent n"], link: Any) -> JointState:
        """In NumPy: every latent response starts as the one regression of ``state``."""
        response = state.response._replace(latent_y=None, errors=None, shares=None)
        latents = jax.tree.map(lambda leaf: np.stack([leaf] * len(latent_y)), response)
        shares = np.zeros((self.size, len(self.single.explaining_terms)))
        return JointState._make([state.factors, latents._replace(latent_y=latent_y), link, shares])


def _undo_if_singular(moved: JointState, before: JointState) -> JointState:
    """As ``coefficients.undo_if_singular``: in float32, a rare excursion of a scale skips the block."""
    if moved.latents.sigma.dtype != jnp.float32:
        return moved
    usable = jnp.isfinite(moved.latents.direct.coefficients).all()
    return jax.tree.map(lambda new, old: old if new is old else jnp.where(usable, new, old), moved, before)
