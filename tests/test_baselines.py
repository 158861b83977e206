import numpy as np
import pytest
from sklearn.cross_decomposition import PLSRegression
from sklearn.linear_model import Ridge
from sklearn.model_selection import cross_val_predict
from sklearn.preprocessing import scale

from pfr_numpyro import datasets
from pfr_numpyro.estimators import baselines

DATA = datasets.make_factor_regression(2, n_samples=30, n_features=40, n_factors=4, random_state=0)


@pytest.mark.parametrize("groups", [None, np.arange(30) // 6])
@pytest.mark.parametrize("fit", [baselines.fit_ridge, baselines.fit_pls])
def test_tuning_matches_a_plain_search_on_the_original_columns(fit, groups):
    X, y = scale(DATA.X), DATA.y
    if fit is baselines.fit_ridge:
        candidates = [Ridge(alpha) for alpha in X.size * np.logspace(-9, 2, 56)]
    else:
        candidates = [PLSRegression(count, scale=False) for count in range(1, 21)]
    splits = baselines.shuffled_folds(y, groups, 10 if groups is None else 5, stratify=False)
    best = min(candidates, key=lambda model: np.mean((cross_val_predict(model, X, y, cv=splits) - y) ** 2))
    np.testing.assert_allclose(fit(DATA.X, y, groups).predict(DATA.X), best.fit(X, y).predict(X), atol=1e-7)


def test_gaps_and_text_labels_are_handled():
    X = np.where(np.random.default_rng(0).random(DATA.X.shape) < 0.05, np.nan, DATA.X)
    labels = np.where(DATA.y > 0, "up", "down")
    assert baselines.fit_logistic_ridge(X, labels).score(X, labels) > 0.8
    assert baselines.fit_lasso(X, DATA.y).score(X, DATA.y) > 0.5
