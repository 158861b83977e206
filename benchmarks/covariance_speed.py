"""Effective draws a second on the truly non-zero entries, against the textbook Gibbs sampler in JAX.

Both run one chain from the same kind of start. The textbook sampler has the published prior, 20 factors,
a Cholesky factorisation for each variable, and no group moves. Much shorter runs overstate its ESS.
"""

import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

from benchmarks.covariance_common import DESIGNS, nonzero_entries, read_seeds, timed_fit
from pfr_numpyro import CovariancePrior
from pfr_numpyro.core.low_rank import solve_scores
from pfr_numpyro.covariance.start import starting_sites
from pfr_numpyro.run.diagnostics import mixing
from pfr_numpyro.run.runner import numerics
from pfr_numpyro.spectral.factor_analysis import spectral_fit

K, WARMUP, DRAWS = 20, 250, 5000
PRIOR = CovariancePrior.resolve("paper")


def textbook_sweep(X, state, key):
    (n, p), (loadings, noise_precision, delta), keys = X.shape, state, jax.random.split(key, 5)
    weighted = loadings.T * noise_precision
    scores = solve_scores(
        jnp.eye(K) + weighted @ loadings, weighted @ X.T, jax.random.normal(keys[0], (K, len(X)))
    ).T
    phi = jax.random.gamma(keys[1], 2.0, (p, K)) / ((3 + jnp.cumprod(delta) * loadings**2) / 2)
    precisions = noise_precision[:, None, None] * (scores.T @ scores) + (phi * jnp.cumprod(delta))[
        ..., None
    ] * jnp.eye(K)
    roots, linear = jnp.linalg.cholesky(precisions), noise_precision[:, None] * (X.T @ scores)
    whitened = solve_triangular(roots, linear[..., None], lower=True) + jax.random.normal(keys[2], (p, K, 1))
    loadings = solve_triangular(roots, whitened, lower=True, trans=1)[..., 0]
    residuals = ((X - scores @ loadings.T) ** 2).sum(0)
    noise_precision = jax.random.gamma(keys[3], 1 + n / 2, (p,)) / (PRIOR.noise_rate + residuals / 2)
    squares = (phi * loadings**2).sum(0)
    gammas = jax.random.gamma(keys[4], jnp.array(PRIOR.shapes(K)) + p * (K - jnp.arange(K)) / 2)

    def draw_delta(h, delta):
        tail = jnp.where(jnp.arange(K) >= h, jnp.cumprod(delta) * squares, 0).sum() / delta[h]
        return delta.at[h].set(gammas[h] / (PRIOR.delta_rate + tail / 2))

    return loadings, noise_precision, jax.lax.fori_loop(0, K, draw_delta, delta)


@jax.jit
def textbook_chain(X, state, keys, rows, cols):
    def step(state, key):
        state = textbook_sweep(X, state, key)
        return state, (state[0][rows] * state[0][cols]).sum(1)

    return jax.lax.scan(step, state, keys)[1][WARMUP:]


def run_textbook(X, entries):
    """The draws, the processor seconds in all, and those without compiling."""
    start, X = time.process_time(), (X - X.mean(0)) / X.std(0)
    sites = starting_sites(spectral_fit(X, K), K, np.random.default_rng(0))
    state = sites["loadings"].T, sites["noise_precision"], sites["delta"]
    with numerics("float64"):
        arguments = X, state, jax.random.split(jax.random.key(0), WARMUP + DRAWS), *entries
        chain = textbook_chain.lower(*arguments).compile()
        compiled = time.process_time()
        draws = np.asarray(chain(*arguments))
    return draws[None], time.process_time() - start, time.process_time() - compiled


def run_ours(X, entries):
    """Whole calls of ``fit``: the first compiles, and the second does not."""
    seconds = []
    for _ in range(2):
        start = time.process_time()
        model, _ = timed_fit(X, num_warmup=WARMUP, num_samples=DRAWS, num_chains=1, thinning=1)
        seconds.append(time.process_time() - start)
    return model.covariance_draws(*entries), *seconds


def measure(run, simulation):
    jax.clear_caches()
    draws, *seconds = run(simulation.X, nonzero_entries(simulation.covariance, 500))
    return np.median(mixing(draws).ess), *seconds


if __name__ == "__main__":
    for seed in read_seeds(__doc__, 1):
        for design, make in DESIGNS.items():
            ess, cold, warm = np.transpose(
                [measure(run, make(random_state=seed)) for run in (run_ours, run_textbook)]
            )
            print(
                f"{design}, seed {seed}: ESS {ess[0]:.0f} in {cold[0]:.1f} s against {ess[1]:.1f} in "
                f"{cold[1]:.1f} s. Ratio {np.divide(*(ess / cold)):.0f}, "
                f"or {np.divide(*(ess / warm)):.0f} without compiling.",
                flush=True,
            )
