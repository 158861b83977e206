"""Standard linear methods, each tuned by cross-validation, to set results beside.

Every function takes training data and returns a fitted pipeline, which fills gaps with column means
and standardises the columns. Rows that share a value of ``groups`` stay in one fold while tuning.
"""

import warnings
from collections.abc import Callable
from typing import Any, Literal, Self

import numpy as np
from jaxtyping import Float, Int, Shaped
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.cross_decomposition import PLSRegression
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge, lars_path
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, StratifiedGroupKFold, StratifiedKFold
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

MAX_FOLDS = 10
MAX_COMPONENTS = 20

type Predictors = Float[np.ndarray, "n p"]
type Response = Shaped[np.ndarray, " n"]
type Rows = Int[np.ndarray, " _"]
type Splits = list[tuple[Rows, Rows]]
type Coefficients = Float[np.ndarray, "p candidate"]


def fit_ridge(X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Pipeline:
    """Ridge regression, with the penalty of least cross-validated squared error."""

    def tune(X: Predictors, y: Response, splits: Splits) -> Ridge:
        penalties = np.sum(X**2) * np.logspace(-9, 2, 56)

        def path(train: Rows) -> Coefficients:
            targets = np.repeat(y[train, None], len(penalties), axis=1)
            return Ridge(penalties, solver="svd").fit(X[train], targets).coef_.T

        return Ridge(penalties[_best_on_path(X, y, splits, path)], solver="svd")

    return _fit(X, y, groups, tune)


def fit_pls(X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Pipeline:
    """Partial least squares, with the number of components of least cross-validated squared error."""

    def tune(X: Predictors, y: Response, splits: Splits) -> PLSRegression:
        ranks = (np.linalg.matrix_rank(X[train] - X[train].mean(axis=0)) for train, _ in splits)
        most = max(1, min(MAX_COMPONENTS, *ranks))

        def path(train: Rows) -> Coefficients:
            # The models are nested, so one fit gives them all.
            model = PLSRegression(most, scale=False).fit(X[train], y[train])
            return np.cumsum(model.x_rotations_ * model.y_loadings_, axis=1)

        return PLSRegression(1 + _best_on_path(X, y, splits, path), scale=False)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "y residual is constant")
        return _fit(X, y, groups, tune)


def fit_lasso(X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Pipeline:
    """The lasso, with the penalty of least cross-validated squared error."""

    def tune(X: Predictors, y: Response, splits: Splits) -> _Lasso:
        penalties = _emptying_penalty(X, y) * np.logspace(0, -3, 100)
        best = _best_on_path(X, y, splits, lambda train: _lasso_path(X[train], y[train], penalties))
        return _Lasso(penalties[best])

    return _fit(X, y, groups, tune, rotate=False)


def fit_logistic_ridge(
    X: ArrayLike,
    y: ArrayLike,
    groups: ArrayLike | None = None,
    *,
    scoring: Literal["neg_brier_score", "neg_log_loss"] = "neg_brier_score",
    decades: int = 7,
) -> Pipeline:
    """Logistic regression on any classes, with the ridge penalty of best cross-validated ``scoring``.

    The penalties tried fall over ``decades`` powers of ten, from one that leaves nearly the intercept alone.
    """

    def score(model: LogisticRegression, X: Predictors, y: Response) -> float:
        """scikit-learn's own scorers fail on a fold that lacks a class."""
        probabilities, is_class = model.predict_proba(X), y[:, None] == model.classes_
        if scoring == "neg_log_loss":
            return np.log(np.maximum((probabilities * is_class).sum(axis=1), np.finfo(float).eps)).mean()
        return -((probabilities - is_class) ** 2).sum(axis=1).mean()

    def tune(X: Predictors, y: Response, splits: Splits) -> LogisticRegression:
        model = LogisticRegression(solver="newton-cholesky" if len(np.unique(y)) == 2 else "newton-cg")
        penalties = np.sum(X**2) * np.logspace(1, 1 - decades, 2 * decades + 1)
        # scikit-learn 1.10 replaced C by its inverse.
        grid = {"alpha": penalties} if "alpha" in model.get_params() else {"C": 1 / penalties}
        search = GridSearchCV(model, grid, cv=splits, scoring=score, refit=False)
        return model.set_params(**search.fit(X, y).best_params_)

    return _fit(X, y, groups, tune, stratify=True)


def shuffled_folds(
    y: Response, groups: ArrayLike | None, folds: int, *, stratify: bool, random_state: int = 0
) -> Splits:
    """Training and test rows of each fold, with groups kept whole and, if asked, classes in proportion."""
    if groups is None:
        splitter = StratifiedKFold if stratify else KFold
    else:
        splitter = StratifiedGroupKFold if stratify else GroupKFold
    return list(splitter(folds, shuffle=True, random_state=random_state).split(y, y, groups))


def _fit(
    X: ArrayLike,
    y: ArrayLike,
    groups: ArrayLike | None,
    tune: Callable[[Predictors, Response, Splits], Any],
    *,
    rotate: bool = True,
    stratify: bool = False,
) -> Pipeline:
    """``rotate`` works on all the principal components, which is the same model in at most n columns."""
    rotation = [PCA(svd_solver="full")] if rotate else []
    steps = [SimpleImputer(keep_empty_features=True), StandardScaler(), *rotation]
    prepared = make_pipeline(*steps).fit_transform(X)
    y = np.asarray(y, None if stratify else float)
    folds = min(MAX_FOLDS, np.unique(y, return_counts=True)[1].min() if stratify else len(y))
    if groups is not None:
        n_groups = len(np.unique(groups))
        groups, folds = (groups, min(folds, n_groups)) if n_groups > 1 else (None, folds)
    model = tune(prepared, y, shuffled_folds(y, groups, max(2, int(folds)), stratify=stratify))
    return make_pipeline(*steps, model.fit(prepared, y))


def _best_on_path(X: Predictors, y: Response, splits: Splits, path: Callable[[Rows], Coefficients]) -> int:
    """Which column of ``path(train)``, a matrix of coefficients, predicts held-out rows best."""
    errors = []
    for train, test in splits:
        predicted = y[train].mean() + (X[test] - X[train].mean(axis=0)) @ path(train)
        errors.append((predicted - y[test, None]) ** 2)
    return int(np.concatenate(errors).mean(axis=0).argmin())


class _Lasso(RegressorMixin, BaseEstimator):
    """The model of scikit-learn's ``Lasso(alpha)``, solved by ``_lasso_path``."""

    def __init__(self, alpha: float) -> None:
        self.alpha = alpha

    def fit(self, X: Predictors, y: Response) -> Self:
        self.coef_ = _lasso_path(X, y, np.array([self.alpha]))[:, 0]
        self.intercept_ = y.mean() - X.mean(axis=0) @ self.coef_
        return self

    def predict(self, X: Predictors) -> Response:
        return self.intercept_ + X @ self.coef_


def _emptying_penalty(X: Predictors, y: Response) -> float:
    """The least penalty at which the lasso keeps no column."""
    return float(np.abs((y - y.mean()) @ X).max() / len(y))


def _lasso_path(X: Predictors, y: Response, penalties: Float[np.ndarray, " candidate"]) -> Coefficients:
    """By least angle regression, as coordinate descent is slow to converge on collinear columns."""
    # The solver's tolerances are absolute, so y is put in units of the least penalty.
    unit = penalties.min()
    if unit == 0:
        return np.zeros((X.shape[1], len(penalties)))
    # Columns that tie exactly, as binary markers do, would end the path early. They have unit variance.
    X = X + np.random.default_rng(0).normal(scale=1e-6, size=X.shape)
    X, y = X - X.mean(axis=0), (y - y.mean()) / unit
    # On smooth spectra a kept column slides along its neighbours, which takes a step for each.
    steps = 5000 + 2 * min(X.shape)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        knots, _, path = lars_path(X, y, Gram="auto", method="lasso", alpha_min=1, max_iter=steps)
    # The path is linear between its knots.
    position = np.interp(-penalties / unit, -knots, np.arange(len(knots)))
    weights = np.maximum(0, 1 - np.abs(np.arange(len(knots))[:, None] - position))
    return unit * path @ weights
