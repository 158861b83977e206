"""NumPyro model functions: the one statement of each prior and likelihood."""

from pfr_numpyro.models.covariance import divide_and_conquer as divide_and_conquer
from pfr_numpyro.models.covariance import mgps as mgps
from pfr_numpyro.models.covariance import mgps_loadings as mgps_loadings
from pfr_numpyro.models.distributions import StrawdermanBerger as StrawdermanBerger
from pfr_numpyro.models.regression import partial_factor as partial_factor
from pfr_numpyro.models.shrinkage import horseshoe as horseshoe
from pfr_numpyro.models.shrinkage import point_mass as point_mass
from pfr_numpyro.models.sparse import sparse_partial_factor as sparse_partial_factor
from pfr_numpyro.priors.spectrum import choose_n_factors as choose_n_factors
