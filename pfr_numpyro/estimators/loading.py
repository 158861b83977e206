"""Saved files back into estimators."""

import pfr_numpyro
from pfr_numpyro.estimators.base import BayesianEstimator
from pfr_numpyro.estimators.storage import read_tree
from pfr_numpyro.files import PathLike

SAVED_ESTIMATORS = ("PartialFactorRegressor", "PartialFactorClassifier", "FactorCovariance")


def load(path: PathLike) -> BayesianEstimator:
    """Return the fitted estimator that ``save`` wrote to ``path``."""
    tree = read_tree(path)
    name = tree.attrs.pop("estimator")
    if name not in SAVED_ESTIMATORS:
        raise ValueError(f"{path} holds a {name}, which is not one of {', '.join(SAVED_ESTIMATORS)}.")
    return getattr(pfr_numpyro, name)._from_saved(tree)
