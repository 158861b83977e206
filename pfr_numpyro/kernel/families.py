"""Each family's adapter, by the name that its model functions give their blocks."""

from pfr_numpyro.covariance.adapter import CovarianceAdapter
from pfr_numpyro.kernel.adapter import Adapter
from pfr_numpyro.regression.adapter import RegressionAdapter
from pfr_numpyro.regression.sparse.adapter import SparseAdapter

FAMILIES: dict[str, type[Adapter]] = {
    "regression": RegressionAdapter,
    "covariance": CovarianceAdapter,
    "sparse regression": SparseAdapter,
}
