"""Tiny regressions drawn from the NumPyro model, for the invariance test."""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers

from pfr_numpyro import RegressionPrior, models
from pfr_numpyro.core.sampler import Clock
from pfr_numpyro.core.stream import with_stream
from pfr_numpyro.regression.coefficients import with_fixed_grams
from pfr_numpyro.regression.error_prior import ErrorPrior
from pfr_numpyro.regression.factors import FactorData
from pfr_numpyro.regression.state import Data, ResponseData, factor_target, integrate_scores
from pfr_numpyro.regression.variants import sampler_type
from pfr_numpyro.spectral.spectrum import Spectrum
from tests.invariance import Invariance

# Products of untruncated Cauchy scales reach 1e15 among this many problems, where no float64 sampler
# can work. Those few problems are left unmoved, which the data alone decide, so invariance holds.
LARGEST_DATUM = 1e5
# What stands in a row of weight zero, where no sweep may notice it.
JUNK = 40.0


def wrap(owner, name, faulty):
    """A fault that calls ``faulty(flag, original, *arguments)`` in place of a function."""
    original = getattr(owner, name)
    return lambda on: mock.patch.object(owner, name, lambda *args: faulty(on, original, *args))


@dataclass(frozen=True)
class Problem:
    """With ``weighted``, row 1 has no response, the last row is padding, and no two weights are alike.

    With ``robust``, errors are common, and the first row has a suspicion of its own. The spectrum on
    ``stretches``, and a ``nonlinear`` problem's kernel columns, are constants read from the template.
    """

    family: str = "default"
    n: int = 5
    p: int = 3
    k: int = 2
    spare_factors: int = 0
    floor: float = 0.0
    kind: str = "continuous"
    gaps: bool = False
    lists_gaps: bool = False
    weighted: bool = True
    robust: bool = False
    n_groups: int = 0
    collapses_groups: bool = True
    stretches: tuple = ()
    nonlinear: bool = False
    faults: dict = field(default_factory=dict)

    sparse = False

    @property
    def prior(self):
        return replace(RegressionPrior.resolve(self.family), location_scale=1.5)

    @property
    def template(self):
        """The X from which a term reads its fixed scales."""
        return np.random.default_rng(0).normal(size=(self.n, self.p)) * np.geomspace(0.5, 2, self.p)

    @cached_property
    def added(self):
        """The model's arguments for the derivative term and the kernel terms."""
        added = {}
        if self.stretches:
            added["spectrum"] = Spectrum.of(
                self.template, self.stretches, 1.0, np.resize([3, 0.4, 1], self.p)
            )
        if self.nonlinear:
            added["kernels"] = models.read_kernels(self.template, added.get("spectrum"))
        return added

    @cached_property
    def invariance(self):
        return Invariance(self.simulate, self.sweep, self.statistics, self.faults)

    def sampler(self, k, **options):
        options |= {
            "robust": self.robust,
            "n_groups": self.n_groups,
            "collapses_groups": self.collapses_groups,
            **self.added,
        }
        return sampler_type(self.prior, self.sparse).build(self.prior, self.kind, self.p, k, **options)

    @property
    def weights(self):
        rows = np.arange(self.n)
        if not self.weighted:
            return np.ones(self.n), 1.0 * (rows != 1)
        x_weights = np.resize([0.25, 1.0, 4.0, 0.5], self.n) * (rows < self.n - 1)
        return x_weights, np.resize([3.0, 0.0, 0.3, 1.0], self.n) * (x_weights > 0)

    def sample_sites(self, key, model, **settings):
        """The model's sites, y's mean, and what is observed. y is drawn here, with weights of its own."""
        model_key, y_key = jax.random.split(key)
        n, p, rng = self.n, self.p, np.random.default_rng(0)
        covariates, offset = rng.normal(size=(n, 1)), rng.normal(size=n)
        settings |= {"prior": self.prior, "noise_floor": self.floor, "binary": self.kind == "binary"}
        x_weights, y_weights = self.weights
        groups, errors = (
            np.arange(n) % max(self.n_groups, 1),
            ErrorPrior(jnp.array(0.25), 0.5 * jnp.eye(n)[0]),
        )
        settings |= {
            "robust": self.robust,
            "expected_error_rate": 0.25,
            "groups": groups if self.n_groups else None,
        }
        settings |= {"weights": np.where(x_weights > 0, x_weights, 1), **self.added}
        model = partial(model, self.template, None, self.k, offset, covariates=covariates, **settings)
        with handlers.trace() as trace:
            handlers.uncondition(handlers.seed(model, model_key))()
        sites = {name: site["value"] for name, site in trace.items() if site["type"] == "sample"}

        sites["X"] = jnp.where(x_weights[:, None] > 0, sites["X"], JUNK)
        mean, likelihood = handlers.substitute(model, sites)().mean, self.sampler(self.k).likelihood
        sd = sites["sigma"] * np.where(y_weights > 0, y_weights, 1) ** -0.5
        if likelihood.has_errors:
            y = likelihood.distribution_with_errors(
                mean, sd, errors.probabilities(sites["error_rate"])
            ).sample(y_key)
        else:
            y = likelihood.distribution(mean, sd).sample(y_key)
        y = likelihood.encode(y)

        gaps = (np.eye(n, p, dtype=bool) | np.eye(n, p, 1, dtype=bool)) & self.gaps
        factors = FactorData(
            jnp.where(gaps, 0, sites["X"]), x_weights, gaps if self.gaps else None, self.floor, self.k
        )
        if self.lists_gaps:
            factors = factors._replace(gap_places=np.append(np.flatnonzero(gaps), gaps.size))
        y = jnp.where(y_weights > 0, y, JUNK if self.kind == "continuous" else 1)
        features = self.added["kernels"].expand(self.template).features if self.nonlinear else ()
        response = ResponseData(
            y,
            y_weights,
            np.column_stack([np.ones(n), covariates]),
            groups if self.n_groups else None,
            offset,
            errors,
            {},
            dict(zip(self.sampler(self.k).kernel_places, features, strict=True)),
            self.added["spectrum"].scales if self.stretches else None,
        )
        return sites, mean, jax.tree.map(jnp.asarray, Data(factors, response))

    def simulate(self, key):
        site_key, latent_key = jax.random.split(key)
        (sites, mean, data), sampler = (
            self.sample_sites(site_key, models.partial_factor),
            self.sampler(self.k),
        )
        for term in sampler.terms:
            if term.read_local_scales is not None:
                sites[term.local_site] = jnp.asarray(term.read_local_scales(self.template))
        state = with_stream(sampler.from_sites, latent_key, sites, data, mean)
        data = with_fixed_grams(sampler, data, [term.local_scale for term in state.response.terms])
        return self._pad(state), data

    def _pad(self, state):
        """Room for factors that are not in use, as the estimator leaves it."""

        def pad(values, fill):
            if values is None or not (self.spare_factors and values.ndim):
                return values
            return jnp.concatenate([values, jnp.full((self.spare_factors, *values.shape[1:]), fill)])

        (factors, response), fills = (
            state,
            {"scores": 1.0, "loadings": 0.0, "loading_scale": 0.5, "loading_prior": 1.0},
        )
        factors = factors._replace(
            **{name: pad(getattr(factors, name), fill) for name, fill in fills.items()}
        )
        direct, (theta, scale, local), *others = response.terms
        theta = direct._make([pad(theta, 0.0), scale, pad(local, 0.9)])
        return state._replace(factors=factors, response=response._replace(terms=(direct, theta, *others)))

    def unless_extreme(self, moved, state, data):
        workable = jnp.maximum(abs(data.factors.X).max(), abs(data.response.y).max()) < LARGEST_DATUM
        return jax.tree.map(lambda new, old: jnp.where(workable, new, old), moved, state)

    def sweep(self, key, state, data):
        moved = self.sampler(self.k + self.spare_factors).sweep(key, state, data, Clock(0, 0))
        return self.unless_extreme(moved, state, data)

    def statistics(self, state, data):
        (factors, response), k, sampler = state, self.k, self.sampler(self.k + self.spare_factors)
        theta_star, gamma = effects = sampler.effects(state)
        x_roots, y_roots = np.sqrt(self.weights)
        X, y, scores = (
            factors.predictors(data.factors),
            response.working_y(data.response),
            factors.scores * x_roots,
        )
        y_residuals = (
            (factor_target(state, data, gamma) - theta_star @ factors.scores) * y_roots / response.sigma
        )
        x_residuals = (
            (X - factors.x_mean - factors.scores.T @ factors.loadings) * x_roots[:, None] / factors.psi
        )
        result = {
            "sigma": jnp.log(response.sigma),
            "psi": jnp.log(factors.psi),
            "x_mean": factors.x_mean,
            "alpha": response.alpha,
            "beta": integrate_scores(factors.loadings, factors.psi, factors.x_mean, effects).beta,
            "y_residuals": y_residuals,
            "x_residuals": x_residuals,
            "residual_products": x_residuals @ jnp.sign(gamma) * y_residuals,
            "residuals_by_response": y_residuals * jnp.sign(y),
            # Errors that a heavy row and a light one would make in opposite directions must not cancel.
            "first y_residual": y_residuals[0],
            "first x_residuals": x_residuals[0],
        }
        for term, (values, scale, local) in zip(sampler.terms, response.terms, strict=True):
            used = slice(k if term.source == "scores" else None)
            if term.scale_prior is not None:
                result[term.scale_site] = jnp.log(scale)
            if values[used].size:
                result[term.name] = values[used]
                result[f"unit {term.name}"] = (values / scale / term.unit_sd(local, factors))[used]
                if term.local_prior is not None:
                    result[term.local_site] = jnp.log(local[used])
            if term.name == "derivative":
                # Both are centred, where the bounded statistics are most sensitive.
                order, width = local.order - 1.5, jnp.log(local.width / 4)
                result |= {
                    "order": order,
                    "width": width,
                    "order by width": order * width,
                    "order by scale": order * jnp.log(scale),
                    "width by scale": width * jnp.log(scale),
                }
        if "direct_local_scale" in result:
            result["local scale by column size"] = result["direct_local_scale"] * jnp.log(X[:-1].std(0))
        if response.latent_y is not None:
            result["latent_y"] = response.latent_y * y_roots
        if response.errors is not None:
            flags = response.errors.flags
            result |= {
                "error_rate": jnp.log(response.errors.rate),
                "flags": flags * np.arange(1, self.n + 1) / self.n,
                "flags by rate": flags.sum() * jnp.log(response.errors.rate),
                "flags by residual": (flags - 0.5) * y_residuals**2,
            }
        if response.precisions is not None:
            result["precisions"] = jnp.log(response.precisions) * (y_roots > 0)
        if k:
            result |= {
                "scores": scores[:k],
                "first scores": scores[:k, 0],
                "score_means": scores[:k] @ x_roots / self.n,
                "score_products": scores[0] @ scores[k - 1],
                "loadings": factors.loadings[:k],
                "loading_scale": jnp.log(jnp.atleast_1d(factors.loading_scale)[:k]),
                "unit_loadings": (factors.loadings / sampler.loading_sd(factors))[:k],
            }
        return result
