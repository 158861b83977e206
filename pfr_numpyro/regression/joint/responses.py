"""The sweep for several responses: each latent response has its own scales, and W mixes them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular
from jaxtyping import Bool, Float

from pfr_numpyro.core.sampler import Clock
from pfr_numpyro.core.stream import Stream
from pfr_numpyro.regression import coefficients
from pfr_numpyro.regression.collapsed import Factorization, Residual, WeightedDesign, integrate_alpha
from pfr_numpyro.regression.error_prior import USUAL_RATE
from pfr_numpyro.regression.factors import variances
from pfr_numpyro.regression.joint.cells import (
    Cells,
    RowMove,
    condition,
    draw_gaps,
    row_doubts,
    scan_collapsed,
)
from pfr_numpyro.regression.joint.state import JointData, JointState, Latents
from pfr_numpyro.regression.joint.sweep import JointSampler
from pfr_numpyro.regression.joint.unmixing import update_unmixing
from pfr_numpyro.regression.likelihoods.base import normal_log_density
from pfr_numpyro.regression.rows import update_sigma
from pfr_numpyro.regression.state import State
from pfr_numpyro.regression.wrong_responses import flags_frozen

FIRST_COUPLING = 0.3


class Unmixed(NamedTuple):
    """The responses' true values, which of those shown are wrong, W, and its prior's scale ρ."""

    values: Float[Array, "n m"]
    flags: Bool[Array, "n m"]
    unmixing: Float[Array, "m m"]
    coupling: Float[Array, ""]


class ResponsesSampler(JointSampler):
    """The ``Sampler`` for ``models.joint_partial_factor``. What it observes are ``Cells``."""

    def observe(self, y: Float[np.ndarray, "n m"], doubt: Float[np.ndarray, "n m"] | None) -> Cells:
        """From standardised responses with NaN in their gaps."""
        gaps = np.isnan(y)
        partial = (gaps & ~gaps.all(axis=1, keepdims=True)).any()
        doubt = None if doubt is None else doubt * ~gaps
        rows = None if doubt is None else row_doubts(doubt)
        return Cells._make([np.nan_to_num(y), gaps if partial else None, doubt, rows])

    def start(self, state: State, data: JointData) -> JointState:
        """Separate fits. Wild responses that started as right would inflate σ, and so stay hidden."""
        cells, ordinary = data.observed, np.asarray(data.shared.response.weights)[:, None] >= 1
        flags = (
            np.zeros(cells.y.shape, bool) if cells.doubt is None else (cells.doubt > USUAL_RATE) & ordinary
        )
        link = Unmixed._make([cells.y * ~flags, flags, np.eye(self.size), np.float64(FIRST_COUPLING)])
        return self._start(state, link.values.T, link)

    def mixing(self, state: JointState) -> Float[Array, "response latent"]:
        return jnp.linalg.inv(state.link.unmixing)

    def update_latents(self, stream: Stream, state: JointState, data: JointData, clock: Clock) -> JointState:
        """The scales, W and the unknown cells with all coefficients integrated out, and then those."""
        single, shared, link = self.single, data.shared, state.link
        design = self.design(state, shared, link.values.T)

        def collapse(stream: Stream, each: tuple[Latents, Array]) -> tuple[Latents, Array, Array]:
            own, rows = State(state.factors, each[0]), design._replace(response=each[1] @ design.response)
            system = coefficients.build_system(single, own, shared, rows)
            latent, _, factorization = coefficients.update_scales(single, stream, own.response, system, clock)
            target = rows.response - rows.covariates @ factorization.draw_alpha(stream)
            residual = Residual(target, latent.sigma, system.covariance(latent.scales), factorization.root)
            fits = coefficients.term_fits(single, system, latent.scales, residual)
            own = own._replace(response=latent)
            own, residual = coefficients.move_terms(single, stream, own, shared, rows, residual)
            return own.response, residual.root, fits

        latents, roots, fits = stream.map(collapse, (state.latents, link.unmixing))
        shares = coefficients.shares_of(jnp.tensordot(self.mixing(state), fits, 1))

        def factorize(root: Array, target: Array) -> Factorization:
            return integrate_alpha(root, design.covariates, target, single.location_scale)

        found = jax.vmap(factorize, (0, None))(roots, design.response)
        forms = jax.vmap(_quadratic_form, (0, None))(found, design.response)
        unmixing, coupling = update_unmixing(stream, link.unmixing, link.coupling, forms, design.n_observed)
        link, targets = link._replace(unmixing=unmixing, coupling=coupling), design.response
        if len(design.offset) == len(link.values):  # Compressed rows no longer stand for single responses.
            link = self._move_cells(stream, link, data, design, found, clock)
            targets = link.values.T * jnp.sqrt(shared.response.weights)

        targets = unmixing @ targets
        alpha = stream.map(
            lambda stream, each: factorize(*each).draw_alpha(stream), (roots, targets), vectorize=True
        )
        latents = latents._replace(alpha=alpha, latent_y=unmixing @ link.values.T)
        state = JointState(state.factors, latents, link, shares)
        state = self.draw_coefficients(
            stream, state, shared, design, targets - alpha @ design.covariates.T, roots
        )

        def shrink(stream: Stream, latent: Latents) -> Latents:
            local = [
                term.update_local_scales(stream, u, state.factors) for term, u in single.each_term(latent)
            ]
            return latent.with_each("local_scale", local)

        return state._replace(latents=stream.map(shrink, state.latents, vectorize=True))

    def _move_cells(
        self, stream: Stream, link: Unmixed, data: JointData, design: WeightedDesign, found: Any, clock: Clock
    ) -> Unmixed:
        """With p > n the coefficients absorb any cell, so only its prediction from other rows can move it."""
        cells, weights = data.observed, data.shared.response.weights
        if cells.gaps is None and cells.doubt is None:
            return link
        precisions, to_alpha = jax.vmap(lambda each: each.precision(design.covariates))(found)
        # A row with a covariate to itself has no prediction, and its precision is only rounding.
        rounding = (to_alpha**2).sum(1) * jnp.finfo(weights.dtype).eps ** 0.5
        movable = (weights > 0) & (jnp.diagonal(precisions, axis1=1, axis2=2) > rounding).all(0)
        precisions *= jnp.sqrt(jnp.outer(weights, weights))
        flags, values = link.flags, link.values
        if cells.doubt is not None:
            arguments = cells, values, flags, flags_frozen(clock), link.unmixing, precisions, movable
            flags, values = scan_collapsed(stream, *arguments)
        if cells.gaps is not None:
            values = draw_gaps(stream, values, cells.gaps & movable[:, None], link.unmixing, precisions)
        return link._replace(values=values, flags=flags)

    def update_link(self, stream: Stream, state: JointState, data: JointData, clock: Clock) -> JointState:
        cells, link, weights, mixing = (
            data.observed,
            state.link,
            data.shared.response.weights,
            self.mixing(state),
        )
        if cells.gaps is None and cells.doubt is None:
            return state
        sd = jnp.outer(jnp.sqrt(variances(weights)), state.latents.sigma)
        move = RowMove.draw(stream, cells, link.flags, flags_frozen(clock), mixing, sd)
        flags, values = move.at((mixing @ self.means(state, data.shared)).T)
        link = link._replace(
            flags=flags & (weights > 0)[:, None], values=jnp.where(weights[:, None] > 0, values, 0)
        )
        return state._replace(link=link).with_latents(latent_y=link.unmixing @ link.values.T)

    def update_sigma(
        self, stream: Stream, sigma: Array, other: Array, errors: Array, weights: Array
    ) -> Float[Array, " latent"]:
        """That of one latent response at random, given the others' errors."""
        j = (stream.uniform() * self.size).astype(int)
        # Without its own σ, so that nothing is subtracted from the variance that the others leave it.
        covariance, known = other + jnp.diag(sigma.at[j].set(0) ** 2), jnp.arange(self.size) != j
        left = condition(covariance, jnp.vstack([covariance[j], errors.T]), known)[1][:, j]
        shared = jnp.maximum(left[0], 0) * variances(weights)
        moved = update_sigma(
            self.single,
            stream,
            sigma[j],
            weights,
            shared,
            lambda variance: normal_log_density(left[1:], variance),
        )
        return sigma.at[j].set(moved)

    def finish(self, draw: dict[str, Array], state: JointState, data: JointData) -> dict[str, Array]:
        """A row's log likelihood is that of all its responses together, given its flags."""
        cells, link, weights = data.observed, state.link, data.shared.response.weights
        noise, groups = draw.pop("noise_covariance"), draw.pop("group_covariance")
        given_x = noise + draw.pop("score_covariance")
        rows, errors = given_x * variances(weights)[:, None, None], cells.y - draw["fitted"].T
        draw["log_likelihood"] = condition(rows, errors, cells.known(link.flags))[0] + cells.log_shown(
            link.flags
        )
        draw |= {"residual_covariance": given_x + groups, "residual_sd": jnp.sqrt(jnp.diag(given_x + groups))}
        draw |= {"sigma": jnp.sqrt(jnp.diag(noise)), "coupling": link.coupling}
        if self.single.n_groups:
            draw["group_sd"] = jnp.sqrt(jnp.diag(groups))
        return draw if cells.doubt is None else draw | {"wrong": link.flags}


def _quadratic_form(found: Factorization, y: Float[Array, "m row"]) -> Float[Array, "m m"]:
    """YᵀQY, where Q is a latent response's precision with α integrated out."""
    whitened = solve_triangular(found.root, y.T, lower=True)
    return whitened.T @ whitened - found.covariate_whitened @ found.covariate_whitened.T
