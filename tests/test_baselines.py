import numpy as np
import pytest
from sklearn.cross_decomposition import PLSRegression
from sklearn.linear_model import LassoCV, Ridge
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


@pytest.mark.parametrize("groups", [None, np.arange(30) // 6])
@pytest.mark.parametrize("width", [8, 40])
def test_the_lasso_matches_coordinate_descent(width, groups):
    X, y = scale(DATA.X[:, :width]), DATA.y
    splits = baselines.shuffled_folds(y, groups, 10 if groups is None else 5, stratify=False)
    expected = LassoCV(cv=splits, tol=1e-9, max_iter=10**6).fit(X, y)
    found = baselines.fit_lasso(DATA.X[:, :width], y, groups)
    assert found[-1].alpha == pytest.approx(expected.alpha_)
    np.testing.assert_allclose(found.predict(DATA.X[:, :width]), expected.predict(X), atol=1e-4)


def smooth_spectra(rng):
    bands = np.exp(-(((np.linspace(0, 1, 3000) - rng.random((12, 1))) / 0.1) ** 2))
    return rng.random((40, 12)) @ bands + rng.normal(scale=1e-5, size=(40, 3000))


def tied_markers(rng):
    return np.tile(rng.random((40, 150)) < 0.1, 3).astype(float)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("unit", [1e-9, 1e9])
@pytest.mark.parametrize("make", [smooth_spectra, tied_markers])
def test_the_lasso_is_silent_and_optimal_on_collinear_columns_in_any_unit(make, unit):
    rng = np.random.default_rng(0)
    X = make(rng)
    y = unit * (X[:, ::50].sum(axis=1) + rng.normal(scale=0.01, size=40))
    fitted = baselines.fit_lasso(X, y)
    lasso, slopes = fitted[-1], (y - fitted.predict(X)) @ scale(X) / 40
    kept = lasso.coef_ != 0
    assert kept.sum() > 2 and np.abs(slopes).max() < 1.01 * lasso.alpha
    np.testing.assert_allclose(slopes[kept], lasso.alpha * np.sign(lasso.coef_[kept]), rtol=0.01)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("X", "y"), [(DATA.X, np.full(30, 2.0)), (DATA.X, np.full(30, 0.1)), (np.ones((30, 3)), DATA.y)]
)
def test_the_lasso_predicts_the_mean_when_x_or_y_is_constant(X, y):
    np.testing.assert_allclose(baselines.fit_lasso(X, y).predict(X), y.mean())


def test_gaps_and_text_labels_are_handled():
    X = np.where(np.random.default_rng(0).random(DATA.X.shape) < 0.05, np.nan, DATA.X)
    labels = np.where(DATA.y > 0, "up", "down")
    assert baselines.fit_logistic_ridge(X, labels).score(X, labels) > 0.8
    assert baselines.fit_lasso(X, DATA.y).score(X, DATA.y) > 0.5
