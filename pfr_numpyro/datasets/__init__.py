"""Real spectra, and simulators whose truth is known."""

from pfr_numpyro.datasets.covariance import CovarianceSimulation as CovarianceSimulation
from pfr_numpyro.datasets.covariance import make_dense_covariance as make_dense_covariance
from pfr_numpyro.datasets.covariance import make_grouped_covariance as make_grouped_covariance
from pfr_numpyro.datasets.covariance import make_returns as make_returns
from pfr_numpyro.datasets.covariance import make_sparse_covariance as make_sparse_covariance
from pfr_numpyro.datasets.pectin import Pectin as Pectin
from pfr_numpyro.datasets.pectin import load_pectin as load_pectin
from pfr_numpyro.datasets.regression import RegressionSimulation as RegressionSimulation
from pfr_numpyro.datasets.regression import make_factor_regression as make_factor_regression
from pfr_numpyro.datasets.regression import make_grouped_regression as make_grouped_regression
from pfr_numpyro.datasets.regression import make_selection_study as make_selection_study
from pfr_numpyro.datasets.regression import make_sensitivity_study as make_sensitivity_study
from pfr_numpyro.datasets.regression import make_sparse_regression as make_sparse_regression
