"""The NumPyro model functions. Each is stated in its family's folder."""

from pfr_numpyro.covariance.model import divide_and_conquer as divide_and_conquer
from pfr_numpyro.covariance.model import mgps as mgps
from pfr_numpyro.covariance.model import mgps_loadings as mgps_loadings
from pfr_numpyro.kernel.distributions import StrawdermanBerger as StrawdermanBerger
from pfr_numpyro.kernel.shrinkage import horseshoe as horseshoe
from pfr_numpyro.kernel.shrinkage import point_mass as point_mass
from pfr_numpyro.regression.joint.model import joint_partial_factor as joint_partial_factor
from pfr_numpyro.regression.joint.model import multinomial_partial_factor as multinomial_partial_factor
from pfr_numpyro.regression.model import partial_factor as partial_factor
from pfr_numpyro.regression.model import sparse_partial_factor as sparse_partial_factor
from pfr_numpyro.spectral.kernels import read_kernels as read_kernels
from pfr_numpyro.spectral.rank import choose_n_factors as choose_n_factors
from pfr_numpyro.spectral.spectrum import read_spectrum as read_spectrum
