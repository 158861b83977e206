"""Tiny joint fits drawn from their NumPyro statements, for the invariance test."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers

from pfr_numpyro import models
from pfr_numpyro.core.sampler import Clock
from pfr_numpyro.regression.coefficients import with_fixed_grams
from pfr_numpyro.regression.error_prior import ErrorPrior
from pfr_numpyro.regression.factors import FactorData, FactorState
from pfr_numpyro.regression.joint.cells import LEAST_DOUBT, Cells
from pfr_numpyro.regression.joint.classes import ClassesSampler
from pfr_numpyro.regression.joint.responses import ResponsesSampler, Unmixed
from pfr_numpyro.regression.joint.state import JointData, JointState
from pfr_numpyro.regression.state import Data, Errors, ResponseData, ResponseState
from tests.regression_problems import JUNK, LARGEST_DATUM, Problem

RATE = 0.2


@dataclass(frozen=True)
class JointProblem(Problem):
    """``size`` responses, or with ``kind="binary"`` classes. Row 1 has none, and the last row is padding.

    Responses always have gaps, and one of them is beyond doubt in one row.
    """

    size: int = 3
    wrong: bool = False

    @property
    def weights(self):
        x_weights = super().weights[0]
        return x_weights, x_weights * (np.arange(self.n) != 1)

    @property
    def row_doubt(self):
        return np.resize([RATE, RATE / 2], self.n)

    @property
    def joint(self):
        return (ClassesSampler if self.kind == "binary" else ResponsesSampler)(
            self.sampler(self.k), self.size
        )

    def simulate(self, key):
        model_key, y_key = jax.random.split(key)
        n, p, m, single, (x_weights, y_weights) = (
            self.n,
            self.p,
            self.size,
            self.sampler(self.k),
            self.weights,
        )
        covariates, groups = np.random.default_rng(0).normal(size=(n, 1)), None
        if self.n_groups:
            groups = np.arange(n) % self.n_groups
        missing = np.eye(n, m, dtype=bool) | np.eye(n, m, -2, dtype=bool) | (y_weights == 0)[:, None]
        doubt = (
            np.where(missing, 0, np.resize([RATE, 0.4, 0.1, LEAST_DOUBT / 2], (n, m))) if self.wrong else None
        )
        if self.kind == "binary":
            rate = RATE if self.wrong else None
            model = partial(models.multinomial_partial_factor, n_classes=m, expected_error_rate=rate)
        else:
            model = partial(models.joint_partial_factor, n_responses=m, doubt=doubt, row_doubt=self.row_doubt)
        settings = {
            "prior": self.prior,
            "noise_floor": self.floor,
            "covariates": covariates,
            "groups": groups,
        }
        settings |= {"weights": np.where(x_weights > 0, x_weights, 1), **self.added}
        model = partial(model, self.template, None, self.k, **settings)
        with handlers.trace() as trace:
            handlers.uncondition(handlers.seed(model, model_key))()
        sites = {name: site["value"] for name, site in trace.items() if site["type"] == "sample"}
        sites["X"] = jnp.where(x_weights[:, None] > 0, sites["X"], JUNK)
        # y is drawn again, since the model's first run took X's template for its mean.
        with handlers.trace() as trace:
            mean = handlers.substitute(model, sites)().mean

        gaps = (np.eye(n, p, dtype=bool) | np.eye(n, p, 1, dtype=bool)) & self.gaps
        x_data = FactorData(
            jnp.where(gaps, 0, sites["X"]), x_weights, gaps if self.gaps else None, self.floor, self.k
        )
        features = self.added["kernels"].expand(self.template).features if self.nonlinear else ()
        errors = ErrorPrior(jnp.array(RATE * self.wrong), np.zeros(n))
        design, scales = (
            np.column_stack([np.ones(n), covariates]),
            self.added["spectrum"].scales if self.stretches else None,
        )
        features = dict(zip(single.kernel_places, features, strict=True))
        y_data = ResponseData(
            np.zeros(n), y_weights, design, groups, np.zeros(n), errors, {}, features, scales
        )
        shared = jax.tree.map(jnp.asarray, Data(x_data, y_data))

        factors = FactorState(
            jnp.zeros((0, n)), jnp.zeros((0, p)), jnp.ones(0), sites["x_mean"], sites["psi"]
        )
        factors = single.read_factors(sites, factors) if self.k else factors
        factors = factors._replace(filled_X=sites["X"] if self.gaps else None)
        latents = [self._latent(sites, index, scales) for index in range(m - (self.kind == "binary"))]
        shared = with_fixed_grams(single, shared, [term.local_scale for term in latents[0].terms])
        if self.kind == "binary":
            latent_y, link, observed = self._labels(y_key, sites, mean)
        else:
            latent_y, link, observed = self._cells(y_key, sites, trace["y"]["fn"], missing, doubt)
        latents = jax.tree.map(lambda *each: jnp.stack(each).astype(float), *latents)._replace(
            latent_y=latent_y
        )
        shares = jnp.zeros((m, len(single.explaining_terms)))
        return JointState(factors, latents, link, shares), JointData(
            shared, jax.tree.map(jnp.asarray, observed)
        )

    def _latent(self, sites, index, scales):
        """Classes take the scales of their first contrast."""
        single, own = self.sampler(self.k), {}
        for prefix in ("latent0.", f"latent{index}."):
            own |= {
                name.removeprefix(prefix): value for name, value in sites.items() if name.startswith(prefix)
            }
        own |= {
            term.local_site: term.read_local_scales(self.template)
            for term in single.terms
            if term.read_local_scales
        }
        terms = tuple(term.with_spectrum(term.from_sites(own), scales) for term in single.terms)
        return ResponseState(terms, own["alpha"], own["sigma"], single.untuned_steps)

    def _cells(self, key, sites, fn, missing, doubt):
        m, labelled = self.size, self.weights[1][:, None] > 0
        # The same key gives the same true values, with and without the wrong ones in their place.
        shown, values = (
            fn.sample(key),
            type(fn)(fn.mean_, fn.covariance, jnp.zeros_like(fn.wrong)).sample(key),
        )
        unmixing = jnp.eye(m).at[np.nonzero(1 - np.eye(m))].set(sites["unmixing"])
        link = Unmixed(values * labelled, fn.wrong, unmixing, sites["coupling"])
        return (
            unmixing @ link.values.T,
            link,
            Cells(jnp.where(missing, 0, shown), missing, doubt, self.row_doubt),
        )

    def _labels(self, key, sites, mean):
        keys, weights = jax.random.split(key, 3), self.weights[1]
        utilities, rate = (
            mean + jax.random.normal(keys[0], mean.shape),
            sites.get("error_rate", jnp.zeros(())),
        )
        flags = jax.random.bernoulli(keys[1], rate, (self.n,)) & (weights > 0)
        labels = jnp.where(flags, jax.random.randint(keys[2], (self.n,), 0, self.size), utilities.argmax(1))
        sd = sites["latent0.sigma"] * (weights > 0) / np.sqrt(weights + (weights == 0))
        observed = (labels[:, None] == np.arange(self.size)) & (weights > 0)[:, None]
        return self.joint.contrasts @ utilities.T * sd, Errors(flags, rate, jnp.array(False)), observed

    def sweep(self, key, state, data):
        moved = self.joint.sweep(key, state, data, Clock(0, 0))
        shown = [data.shared.factors.X, *([] if self.kind == "binary" else [data.observed.y])]
        workable = jnp.stack([abs(each).max() for each in shown]).max() < LARGEST_DATUM
        return jax.tree.map(lambda new, old: jnp.where(workable, new, old), moved, state)

    def statistics(self, state, data):
        """Those of one regression, for the first and the last latent response, and those that tie them."""
        result, link, roots = {}, state.link, np.sqrt(self.weights[1])
        for index in (0, -1):
            own = state._replace(
                latents=jax.tree.map(lambda leaf, index=index: leaf[index][None], state.latents)
            )
            result |= {
                f"{name} {index}": value for name, value in super().statistics(own.first, data.shared).items()
            }
        errors = (
            (state.latents.latent_y - self.joint.means(state, data.shared))
            * roots
            / state.latents.sigma[:, None]
        )
        result["error products"] = errors[0] * errors[-1]
        if self.kind == "binary":
            utilities = state.latents.latent_y.T @ self.joint.contrasts / state.latents.sigma[0]
            result["label's utility"] = (utilities * data.observed).sum(1)
            result["label's error"] = (errors.T @ self.joint.contrasts * data.observed).sum(1)
            if self.wrong:
                result |= {
                    "error_rate": jnp.log(link.rate),
                    "flags by rate": link.flags.sum() * jnp.log(link.rate),
                }
        else:
            entries = link.unmixing[np.nonzero(1 - np.eye(self.size))]
            result |= {
                "coupling": jnp.log(link.coupling),
                "unmixing": entries,
                "unit unmixing": entries / link.coupling,
                "determinant": jnp.linalg.det(link.unmixing) - 1,
                "unmixing by products": entries
                * (link.values.T @ link.values)[np.nonzero(1 - np.eye(self.size))],
                "gaps": link.values * data.observed.gaps,
            }
            if self.wrong:
                result["flags together"] = (link.flags.sum(1, dtype=float) / self.size) ** 2
        if self.wrong:
            result["flags"] = link.flags.ravel() * np.linspace(0.5, 2, link.flags.size)
        return result
