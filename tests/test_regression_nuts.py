from functools import partial

import jax
import numpy as np
import pytest
from numpyro.infer import MCMC, NUTS

from pfr_numpyro import PartialFactorRegressor, datasets, models
from tests.regression_support import z_scores


@pytest.mark.slow
def test_means_and_spreads_agree_with_nuts():
    """Those of β, the intercept and the noise, under the paper's prior."""
    truth = datasets.make_sparse_regression(
        n_samples=30, n_features=5, n_factors=1, n_informative=2, random_state=0
    )
    X, y = ((values - values.mean(0)) / values.std(0, ddof=1) for values in (truth.X, truth.y))
    ours = PartialFactorRegressor(1, prior="paper", num_samples=2500, thinning=2, random_state=0).fit(X, y)
    kernel = NUTS(
        partial(models.partial_factor, n_factors=1, prior="paper", marginal=True), target_accept_prob=0.95
    )
    mcmc = MCMC(kernel, num_warmup=500, num_samples=4000, progress_bar=False)
    with jax.enable_x64(True):
        theirs = jax.device_get(
            jax.jit(lambda key: mcmc.run(key, X, y) or mcmc.get_samples(True))(jax.random.key(0))
        )
    runs = [
        np.dstack([np.asarray(draws[name]) for name in ("beta", "intercept", "residual_sd")])
        for draws in (ours.idata_.posterior, theirs)
    ]
    center = runs[0].mean(axis=(0, 1))
    means, variances = np.abs([z_scores(*runs), z_scores(*((run - center) ** 2 for run in runs))]).max(1)
    print(f"largest |z| {means:.1f} for means, {variances:.1f} for variances")
    assert max(means, variances) < 4
