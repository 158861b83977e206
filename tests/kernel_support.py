"""Small data and helpers for the tests of the NumPyro models and their kernel."""

from functools import partial

import jax
import numpy as np
import pytest
from numpyro.infer import MCMC

from pfr_numpyro import GibbsWithinHMC, models


def factor_data(n=20, p=12, seed=0):
    """Two factors, and a response that follows the first."""
    rng = np.random.default_rng(seed)
    scores = rng.normal(size=(n, 2))
    X = scores @ rng.normal(0, 0.7, (2, p)) + 0.4 * rng.normal(size=(n, p))
    return X, scores[:, 0] + 0.3 * rng.normal(size=n)


def with_gaps(values, *places):
    values = np.array(values, float)
    for place in places:
        values[place] = np.nan
    return values


_X, _y = factor_data(8, 4)
_X = with_gaps(_X, (0, 1))
MODELS = {
    "partial_factor": partial(models.partial_factor, _X, _y, 2),
    "partial_factor, paper, probit": partial(
        models.partial_factor, _X, _y > 0, 2, prior="paper", binary=True
    ),
    "sparse_partial_factor": partial(models.sparse_partial_factor, _X, _y, 2),
    "sparse_partial_factor, paper": partial(models.sparse_partial_factor, _X, _y, 2, prior="paper"),
    "mgps": partial(models.mgps, _X, 2),
    "divide_and_conquer": partial(models.divide_and_conquer, _X, 2, 2, "learn", prior="paper"),
}


def run(model, *args, seed=0, warmup=100, draws=100, init_params=None, **settings):
    kernel = model if isinstance(model, GibbsWithinHMC) else GibbsWithinHMC(model)
    mcmc = MCMC(kernel, num_warmup=warmup, num_samples=draws, progress_bar=False, **settings)
    mcmc.run(jax.random.key(seed), *args, init_params=init_params)
    return mcmc


@pytest.fixture(autouse=True, scope="module")
def quick_compilation():
    """These programs are tiny, so optimising them costs more than it saves."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
