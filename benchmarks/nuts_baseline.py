"""The paper's posterior as one would write it for NUTS: non-centred, with the scores integrated out."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

from pfr_numpyro.models import StrawdermanBerger
from pfr_numpyro.regression.prior import RegressionPrior


def marginal_model(X, y, n_factors):
    p, k = X.shape[1], n_factors

    def sample(name, distribution, *shape):
        return numpyro.sample(name, distribution.expand(shape).to_event())

    def horseshoe(name, scale, *shape):
        return (
            scale * sample(f"{name}_local", dist.HalfCauchy(), *shape) * sample(name, dist.Normal(), *shape)
        )

    # The means are written in units of their posterior's width, so that NUTS need not learn it.
    width = len(X) ** -0.5
    wide = dist.Normal(0, RegressionPrior().location_scale / width)
    tau, omega = sample("tau", dist.HalfCauchy()), sample("omega", dist.HalfCauchy())
    psi, sigma = sample("psi", StrawdermanBerger(), p), sample("sigma", StrawdermanBerger())
    loadings, theta = horseshoe("loadings", tau, p, k), horseshoe("theta", tau, k)
    gamma = horseshoe("direct", omega, p) / psi
    x_mean, level = width * sample("x_mean", wide, p), width * sample("level", wide)
    numpyro.sample("X", dist.LowRankMultivariateNormal(x_mean, loadings, psi**2), obs=X)

    weights = loadings / psi[:, None] ** 2
    theta_star = theta - gamma @ loadings
    solved = jnp.linalg.solve(jnp.eye(k) + loadings.T @ weights, theta_star)
    beta = numpyro.deterministic("beta", gamma + weights @ solved)
    intercept = numpyro.deterministic("intercept", level - (beta - gamma) @ x_mean)
    residual_sd = numpyro.deterministic("residual_sd", jnp.sqrt(sigma**2 + theta_star @ solved))
    numpyro.sample("y", dist.Normal(intercept + X @ beta, residual_sd), obs=y)


def run_nuts(X, y, n_factors, num_warmup, num_samples, seed=0, **settings):
    """One chain. Returns its draws, the seconds it took in all, and its number of divergences."""
    with jax.enable_x64(True):
        start = time.perf_counter()
        mcmc = MCMC(
            NUTS(marginal_model, **settings),
            num_warmup=num_warmup,
            num_samples=num_samples,
            progress_bar=False,
        )
        mcmc.run(jax.random.key(seed), X, y, n_factors)
        draws = {name: np.asarray(values) for name, values in mcmc.get_samples(group_by_chain=True).items()}
        return draws, time.perf_counter() - start, int(mcmc.get_extra_fields()["diverging"].sum())
