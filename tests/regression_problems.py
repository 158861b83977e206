"""Tiny regressions drawn from the NumPyro model, for the invariance test."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers

from pfr_numpyro import models
from pfr_numpyro.core.random import open_uniform
from pfr_numpyro.core.sampler import Clock
from pfr_numpyro.regression.marginal import integrate_scores
from pfr_numpyro.regression.prior import RegressionPrior
from pfr_numpyro.regression.probit import signed_normal
from pfr_numpyro.regression.sites import state_from_sites
from pfr_numpyro.regression.state import RegressionData, effects, factor_target, predictors, response
from pfr_numpyro.regression.sweep import RegressionSampler
from tests.invariance import PROBLEMS, measure_drift

# Products of untruncated Cauchy scales reach 1e15 among this many problems, where no float64 sampler
# can work. Those few problems are left unmoved, which the data alone decide, so invariance holds.
LARGEST_DATUM = 1e5


@dataclass(frozen=True)
class Problem:
    family: str = "default"
    n: int = 4
    p: int = 3
    k: int = 2
    spare_factors: int = 0
    floor: float = 0.0
    binary: bool = False
    gaps: bool = False

    @property
    def prior(self):
        return replace(RegressionPrior.resolve(self.family, binary=self.binary), location_scale=1.5)

    def sample_sites(self, key, model, **settings):
        """The sites of ``model``, with a probit's latent response as "y", and what is observed of them."""
        model_key, latent_key = jax.random.split(key)
        n, p, rng = self.n, self.p, np.random.default_rng(0)
        covariates, offset = rng.normal(size=(n, 1)), rng.normal(size=n)
        model = handlers.uncondition(handlers.seed(model, model_key))
        settings |= {"prior": self.prior, "noise_floor": self.floor, "binary": self.binary}
        with handlers.trace() as trace:
            result = model(np.zeros((n, p)), None, self.k, offset, covariates=covariates, **settings)
        sites = {name: site["value"] for name, site in trace.items()}
        y = 2.0 * sites["y"] - 1 if self.binary else sites["y"]
        X_gaps = np.eye(n, p, dtype=bool) | np.eye(n, p, 1, dtype=bool)
        X_gaps, y_gaps = X_gaps & self.gaps, (np.arange(n) == 1) & self.gaps
        data = RegressionData(
            jnp.where(X_gaps, 0, sites["X"]),
            jnp.where(y_gaps, 0, y),
            jnp.column_stack([np.ones(n), covariates]),
            jnp.asarray(offset),
            jnp.asarray(self.floor),
            jnp.asarray(self.k),
            *((jnp.asarray(X_gaps), jnp.asarray(y_gaps)) if self.gaps else ()),
        )
        if self.binary:
            sites["y"] = signed_normal(open_uniform(latent_key, (n,)), result.mean, sites["sigma"], y)
        return sites, data

    def simulate(self, key):
        sites, data = self.sample_sites(key, models.partial_factor)
        state = state_from_sites(sites, data, self.prior, self.binary)
        if self.binary:
            state = state._replace(latent_y=sites["y"])
        return self._pad(state), data

    def _pad(self, state):
        """Room for factors that are not in use, as the estimator leaves it."""
        fills = {
            "scores": 1.0,
            "loadings": 0.0,
            "theta": 0.0,
            "theta_local_scale": 0.9,
            "loading_local_scale": 1.0,
        }
        fills["loading_scale"] = state.loading_scale[:1]
        for name, fill in fills.items():
            if self.spare_factors and (value := getattr(state, name)) is not None:
                spare = jnp.full((self.spare_factors, *value.shape[1:]), fill)
                state = state._replace(**{name: jnp.concatenate([value, spare])})
        return state

    def sweep(self, key, state, data):
        moved = RegressionSampler(self.prior, self.binary).sweep(key, state, data, Clock(0, 0))
        workable = jnp.maximum(abs(data.X).max(), abs(data.y).max()) < LARGEST_DATUM
        return jax.tree.map(lambda new, old: jnp.where(workable, new, old), moved, state)

    def statistics(self, state, data):
        theta_star, gamma = effects(state, self.prior)
        marginal = integrate_scores(state.loadings, state.psi, state.x_mean, theta_star, gamma)
        X, k, sigma = predictors(state, data), self.k, state.scales["sigma"]
        y_residuals = (factor_target(state, data, gamma) - theta_star @ state.scores) / sigma
        x_residuals = (X - state.x_mean - state.scores.T @ state.loadings) / state.psi
        result = {
            **{name: jnp.log(scale) for name, scale in state.scales.items()},
            "psi": jnp.log(state.psi),
            "direct_local_scale": jnp.log(state.direct_local_scale),
            "direct": state.direct,
            "unit_direct": state.direct / state.direct_local_scale / state.scales["direct_scale"],
            "local_scale_by_column_size": jnp.log(state.direct_local_scale) * jnp.log(X.std(0)),
            "x_mean": state.x_mean,
            "alpha": state.alpha,
            "beta": marginal.beta,
            "y_residuals": y_residuals,
            "x_residuals": x_residuals,
            "residual_products": x_residuals @ jnp.sign(gamma) * y_residuals,
            "residuals_by_response": y_residuals * jnp.sign(response(state, data)),
        }
        if state.ridge is not None:
            result["unit_ridge"] = state.ridge / state.scales["ridge_scale"]
        if state.latent_y is not None:
            result["latent_y"] = state.latent_y
        if k:
            scale = state.loading_scale[:k]
            local = 1 if state.loading_local_scale is None else state.loading_local_scale[:k]
            result |= {
                "scores": state.scores[:k],
                "score_means": state.scores[:k].mean(1),
                "score_products": state.scores[0] @ state.scores[k - 1],
                "loadings": state.loadings[:k],
                "loading_scale": jnp.log(scale),
                "unit_loadings": state.loadings[:k] / scale[:, None] / local,
                "theta": state.theta[:k],
                "theta_local_scale": jnp.log(state.theta_local_scale[:k]),
                "unit_theta": (state.theta / state.theta_local_scale)[:k]
                / scale
                / state.scales.get("theta_scale", 1),
            }
        return result

    def drift(self, problems=PROBLEMS):
        return measure_drift(self.simulate, self.sweep, self.statistics, problems=problems)


PROBLEM_KINDS = {
    "default": Problem(floor=0.8, spare_factors=1),
    "paper": Problem("paper"),
    "horseshoe, tall, with gaps": Problem(n=14, p=2, k=0, gaps=True),
    "default probit with gaps": Problem(binary=True, gaps=True, floor=0.3),
    "paper probit, tall, with gaps": Problem(
        "paper", n=18, p=2, k=1, spare_factors=1, binary=True, gaps=True, floor=0.8
    ),
}
