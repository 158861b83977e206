"""The terms of y's regression. ``docs/architecture.md`` shows how to add one."""

from pfr_numpyro.regression.terms.base import Term
from pfr_numpyro.regression.terms.ridge import NoiseRidge, Ridge

# What the default dense prior adds to the direct effects and the factor effects, if it has factors.
ADDED_TERMS: list[type[Term]] = [Ridge, NoiseRidge]
