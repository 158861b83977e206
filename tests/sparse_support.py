"""Small sparse fits beside the independent calculations."""

from functools import partial

import jax
import numpy as np

from pfr_numpyro import PartialFactorRegressor, RegressionPrior
from pfr_numpyro.regression.factors import FactorState
from pfr_numpyro.regression.state import ResponseState, State
from pfr_numpyro.regression.terms.base import TermState
from pfr_numpyro.regression.variants import sampler_type
from pfr_numpyro.run.diagnostics import mixing
from tests import sparse_oracles

RUN = {"sparse": True, "num_chains": 2, "thinning": 2, "num_samples": 4000, "random_state": 0}


@partial(jax.jit, static_argnums=0)
def nonzero_beta(family, loadings, theta, direct):
    """What the sweep records for a state that has only these."""
    prior, terms = RegressionPrior(family), [TermState(values, None, None) for values in (direct, theta)]
    state = State(FactorState(None, loadings, *[None] * 3), ResponseState(tuple(terms), *[None] * 3))
    return (
        sampler_type(prior, sparse=True)
        .build(prior, "continuous", len(direct), len(theta))
        .nonzero_beta(state)
    )


def _means_and_errors(draws):
    return draws.mean(axis=(0, 1)), draws.std(axis=(0, 1)) / np.sqrt(mixing(1.0 * draws).ess)


def against_enumeration():
    """The sampler's inclusion probabilities for correlated predictors, the exact ones, and the errors."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(12, 5)) + 1.5 * rng.normal(size=(12, 1))
    y = X[:, 0] - 0.5 * X[:, 1] + rng.normal(size=12)
    model = PartialFactorRegressor(0, **RUN).fit(X, y)
    ours, errors = _means_and_errors(model.idata_["selection"]["direct_included"].values)
    return ours, sparse_oracles.by_enumeration(X, y), errors


def against_importance_sampling():
    """The same with one factor, for β and then λ."""
    correlations = [[1, 0.7, 0.1, 0.7], [0.7, 1, 0, 0.7], [0.1, 0, 1, 0.3], [0.7, 0.7, 0.3, 1]]
    noise = np.random.default_rng(0).normal(size=(8, 4))
    table = np.linalg.qr(noise - noise.mean(0))[0] @ np.linalg.cholesky(correlations).T
    prior = RegressionPrior(noise_floor=0.0)
    selection = (
        PartialFactorRegressor(1, prior=prior, **RUN).fit(table[:, :3], table[:, 3]).idata_["selection"]
    )
    ours, errors = _means_and_errors(np.dstack([selection["included"], selection["direct_included"]]))
    theirs, their_errors = sparse_oracles.by_importance_sampling(table[:, :3], table[:, 3])
    return ours, theirs, np.hypot(errors, their_errors)
