"""The tests run with the package's shape annotations checked."""

import jax.numpy as jnp
import pytest
from jaxtyping import TypeCheckError

from pfr_numpyro.core.low_rank import score_posterior
from pfr_numpyro.regression.factors import FactorData, FactorState, score_statistics


def test_arguments_that_disagree_are_refused_although_they_would_broadcast():
    with pytest.raises(TypeCheckError, match="score_posterior"):
        score_posterior(jnp.ones((2, 3)), jnp.ones(1))


def test_the_fields_of_states_are_checked_against_each_other():
    state = FactorState(jnp.ones((2, 4)), jnp.ones((2, 3)), jnp.ones(2), jnp.ones(3), jnp.ones(3))
    data = FactorData(jnp.ones((4, 3)), jnp.ones(4), None, 0.1, 2)
    assert score_statistics(state, data)[1].shape == (2, 3)
    with pytest.raises(TypeCheckError, match="score_statistics"):
        score_statistics(state, data._replace(weights=jnp.ones(1)))
