"""Pictures of fitted estimators. Each function returns its figure, and draws on ``ax`` if given one."""

from pfr_numpyro.plots.chains import ranks, trace
from pfr_numpyro.plots.factors import correlations, loadings, n_factors, variance_explained
from pfr_numpyro.plots.regression import coefficients, inclusion, predictions
from pfr_numpyro.plots.rows import outliers, scores, training_outliers

__all__ = [
    "coefficients",
    "correlations",
    "inclusion",
    "loadings",
    "n_factors",
    "outliers",
    "predictions",
    "ranks",
    "scores",
    "trace",
    "training_outliers",
    "variance_explained",
]
