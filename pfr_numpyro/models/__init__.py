"""NumPyro model functions: the one statement of each prior and likelihood."""

from pfr_numpyro.models.distributions import StrawdermanBerger as StrawdermanBerger
from pfr_numpyro.models.regression import partial_factor as partial_factor
