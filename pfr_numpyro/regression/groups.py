"""The update of many small groups' effects in a tall table, given the other coefficients.

Integrating g effects out with those would make a sweep cost ng², where this costs n.
"""

import jax
import jax.numpy as jnp
from jax import Array

from pfr_numpyro.core.loadings import draw_normal
from pfr_numpyro.core.scales import update_scale_on_grid
from pfr_numpyro.core.stream import Stream
from pfr_numpyro.regression.collapsed import is_tall, log_bayes_factor
from pfr_numpyro.regression.specification import Specification
from pfr_numpyro.regression.state import Data, State, factor_target

MOST_COLLAPSED = 150


def collapsing_pays(n_rows: int, n_columns: int, n_groups: int) -> bool:
    """It mixes better, and costs little more unless the table is tall and the groups are many."""
    return n_groups <= max(MOST_COLLAPSED, n_columns) or not is_tall(n_rows, n_columns)


def update_group_effects(spec: Specification, stream: Stream, state: State, data: Data) -> State:
    """Targets their scale and then the intercept, with the effects integrated out, and last the effects."""
    (factors, response), (theta_star, gamma), codes = state, spec.effects(state), data.response.groups
    term, effects, intercept = spec.terms[-1], response.terms[-1], response.alpha[0]
    assert codes is not None and term.scale_prior is not None
    target = factor_target(state, data, gamma) - theta_star @ factors.scores + effects.coefficients[codes]
    weights = response.row_weights(data.response) / response.sigma**2
    precision, linear = (jax.ops.segment_sum(x, codes, term.size) for x in (weights, weights * target))

    def log_likelihood(variance: Array) -> Array:
        return log_bayes_factor(precision, linear, variance).sum()

    scale = update_scale_on_grid(stream, effects.scale, log_likelihood, term.size, term.scale_prior)
    kept, prior = 1 / (1 + scale**2 * precision), spec.location_scale**-2
    shift = draw_normal(kept @ precision + prior, kept @ linear - prior * intercept, stream.normal())
    values = draw_normal(precision + scale**-2, linear - shift * precision, stream.normal(term.size))
    terms = *response.terms[:-1], effects._replace(coefficients=values, scale=scale)
    return State(factors, response._replace(terms=terms, alpha=jnp.asarray(response.alpha).at[0].add(shift)))
