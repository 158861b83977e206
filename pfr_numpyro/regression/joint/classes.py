"""The sweep for several classes: a multinomial probit whose utilities share every scale.

The latent responses are orthonormal contrasts of the utilities. Their prior is the same under any rotation,
so the model is symmetric in the classes, and one n × n system serves them all.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import log_ndtr, ndtr
from jaxtyping import Bool, Float
from scipy.linalg import helmert

from pfr_numpyro.core.sampler import Clock
from pfr_numpyro.core.scales import HALF_CAUCHY, update_scale_on_grid, update_scales
from pfr_numpyro.core.stream import Stream
from pfr_numpyro.regression import coefficients, wrong_responses
from pfr_numpyro.regression.collapsed import Factorization, Residual, WeightedDesign, integrate_alpha
from pfr_numpyro.regression.factors import variances
from pfr_numpyro.regression.joint import utilities as updates
from pfr_numpyro.regression.joint.state import JointData, JointState
from pfr_numpyro.regression.joint.sweep import JointSampler
from pfr_numpyro.regression.joint.utilities import ELLIPSES, Redraw, class_probabilities
from pfr_numpyro.regression.state import Errors, State


class ClassesSampler(JointSampler):
    """The ``Sampler`` for ``models.multinomial_partial_factor``.

    It observes a row of indicators for each label. Its link is ``Errors``, with rate zero unless robust.
    """

    @property
    def contrasts(self) -> Float[np.ndarray, "latent k"]:
        return helmert(self.size)

    def observe(self, y: Float[np.ndarray, " n"]) -> Bool[np.ndarray, "n k"]:
        """From class numbers, with NaN for a row without one."""
        return y[:, None] == np.arange(self.size)

    def start(self, state: State, data: JointData) -> JointState:
        flags = np.zeros(len(data.observed), bool)
        errors = Errors._make([flags, data.shared.response.error_prior.rate, np.True_])
        return self._start(state, self.contrasts @ data.observed.T, errors)

    def mixing(self, state: JointState) -> Float[Array, "response latent"]:
        return jnp.asarray(self.contrasts.T)

    def update_latents(self, stream: Stream, state: JointState, data: JointData, clock: Clock) -> JointState:
        """Scales and utilities with all coefficients integrated out, then those and the local scales."""
        single, shared, own = self.single, data.shared, state.first
        design = self.design(state, shared, state.latents.latent_y)
        system = coefficients.build_system(single, own, shared, design)
        latent, stretch, found = coefficients.update_scales(single, stream, own.response, system, clock)
        latent_y, targets, errors = stretch * state.latents.latent_y, stretch * design.response, state.link
        if len(design.offset) == len(data.observed):  # Compressed rows no longer stand for single labels.
            targets, errors = self._move_utilities(stream, targets, errors, data, design, found)
            latent_y = targets * jnp.sqrt(variances(shared.response.weights))
            found = integrate_alpha(found.root, design.covariates, targets, single.location_scale)

        alpha = found.draw_alpha(stream)
        targets -= alpha @ design.covariates.T
        residual = Residual(targets, latent.sigma, system.covariance(latent.scales), found.root)
        fits = jnp.tensordot(
            self.mixing(state), coefficients.term_fits(single, system, latent.scales, residual), 1
        )
        own, residual = coefficients.move_terms(
            single, stream, own._replace(response=latent), shared, design, residual
        )
        latents, roots = self._for_each((own.response, residual.root))
        latents = latents._replace(alpha=alpha, latent_y=latent_y)
        state = JointState(state.factors, latents, errors, coefficients.shares_of(fits))
        return self._update_local_scales(
            stream, self.draw_coefficients(stream, state, shared, design, targets, roots)
        )

    def _for_each[Tree](self, tree: Tree) -> Tree:
        return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (self.size - 1, *jnp.shape(leaf))), tree)

    def _redraw(self, stream: Stream, errors: Errors, data: JointData) -> Redraw:
        rates = data.shared.response.error_prior.probabilities(errors.rate)
        return Redraw.draw(stream, data.observed, jnp.where(errors.frozen, 0, rates))

    def _move_utilities(
        self,
        stream: Stream,
        targets: Float[Array, "latent n"],
        errors: Errors,
        data: JointData,
        design: WeightedDesign,
        found: Factorization,
    ) -> tuple[Float[Array, "latent n"], Errors]:
        """Targets the weighted utilities within their labels' cones: along ellipses, then row by row."""
        (n, c), labels, count = design.covariates.shape, data.observed, self.size - 1
        alphas = self.single.location_scale * stream.normal(ELLIPSES, count, c)
        draws = stream.normal(ELLIPSES, count, n) @ found.root.T + alphas @ design.covariates.T
        draws = draws.mT @ self.contrasts * labels.any(-1, keepdims=True)
        right = labels & ~errors.flags[:, None]
        utilities = updates.move_along_ellipses(stream, targets.T @ self.contrasts, draws, right)
        precision, _ = found.precision(design.covariates)
        utilities, flags = updates.scan_collapsed(self._redraw(stream, errors, data), utilities, precision)
        return self.contrasts @ utilities.T, errors._replace(flags=flags)

    def _update_local_scales(self, stream: Stream, state: JointState) -> JointState:
        """Each given its coefficients in all classes. The step is reversible, so a bound may reject it."""
        scales = []
        for term, (values, scale, local) in zip(self.single.terms, state.latents.terms, strict=True):
            if term.local_prior is not None:
                squares = ((values / (scale[0] * term.unit_sd(1.0, state.factors))) ** 2).sum(0)
                # A factor that is not in use has no effects, and its scale stays where it is.
                moved = update_scales(stream, local[0], self.size - 1, squares, HALF_CAUCHY)
                local = self._for_each(
                    jnp.where((moved < term.local_prior.high) & (squares > 0), moved, local[0])
                )
            scales.append(local)
        return state._replace(latents=state.latents.with_each("local_scale", scales))

    def update_link(self, stream: Stream, state: JointState, data: JointData, clock: Clock) -> JointState:
        """Each label's utility, then σ with its error held and the others integrated out, then those."""
        given, labels, sigma = data.shared.response, data.observed, state.latents.sigma[0]
        roots, labelled = jnp.sqrt(given.weights)[:, None], labels.any(-1)
        means = roots * (self.means(state, data.shared).T @ self.contrasts)
        errors = roots * (state.latents.latent_y.T @ self.contrasts) - means
        redraw = self._redraw(stream, state.link, data)
        flags, error = redraw.lead(errors / sigma, means / sigma)
        limited = (labelled & ~flags)[:, None] & ~labels

        def log_likelihood(variance: Array) -> Array:
            return log_ndtr(redraw.margins(error, means / jnp.sqrt(variance))).sum(where=limited)

        sigma = update_scale_on_grid(stream, sigma, log_likelihood, labelled.sum(), self.single.noise_prior)
        utilities = (means + sigma * redraw.follow(flags, error, means / sigma)) * labelled[:, None]
        latent_y = self.contrasts @ utilities.T * jnp.sqrt(variances(given.weights))
        link = wrong_responses.update_rate(stream, state.link._replace(flags=flags & labelled), given, clock)
        link = link._replace(rate=jnp.where(given.error_prior.rate > 0, link.rate, 0))
        return state._replace(link=link).with_latents(latent_y=latent_y, sigma=self._for_each(sigma))

    def finish(self, draw: dict[str, Array], state: JointState, data: JointData) -> dict[str, Array]:
        """The unit is the utilities' mean deviation given X. A row's log likelihood is given its scores."""
        given, labels, errors, count = data.shared.response, data.observed, state.link, self.size - 1
        groups, scores = jnp.trace(draw.pop("group_covariance")) / count, draw.pop("score_covariance")
        own = jnp.trace(draw.pop("noise_covariance")) / count + groups
        unit = jnp.sqrt(own + jnp.trace(scores) / count)
        draw |= {"sigma": jnp.sqrt(own), "residual_covariance": scores + own * jnp.eye(self.size)}
        if self.single.n_groups:
            draw["group_sd"] = jnp.sqrt(groups)
        draw = {name: value / unit ** (1 + name.endswith("covariance")) for name, value in draw.items()}

        means = self.means(state, data.shared) * jnp.sqrt(given.weights) / state.latents.sigma[0]
        right = class_probabilities(means.T @ self.contrasts, ndtr).sum(-1, where=labels) + ~labels.any(-1)
        rates, utilities = (
            given.error_prior.probabilities(errors.rate),
            state.latents.latent_y.T @ self.contrasts,
        )
        draw["log_likelihood"] = jnp.log((1 - rates) * right + rates / self.size)
        wrong = errors.flags & (utilities.sum(-1, where=labels) < utilities.max(-1))
        return draw | {"wrong": wrong, "error_rate": errors.rate}
