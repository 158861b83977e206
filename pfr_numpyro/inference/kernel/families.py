"""Each family's adapter, by the name that its model functions give their blocks."""

from pfr_numpyro.inference.kernel.adapter import Adapter
from pfr_numpyro.inference.kernel.covariance import CovarianceAdapter
from pfr_numpyro.inference.kernel.regression import RegressionAdapter
from pfr_numpyro.inference.kernel.sparse import SparseAdapter

FAMILIES: dict[str, type[Adapter]] = {
    "regression": RegressionAdapter,
    "covariance": CovarianceAdapter,
    "sparse regression": SparseAdapter,
}
