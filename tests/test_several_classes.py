"""The multinomial probit, as its users see it."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import ndtr

from pfr_numpyro import PartialFactorClassifier, load, plots
from pfr_numpyro.regression.joint.utilities import class_probabilities
from tests.regression_support import N, P, short_fit

SETTINGS = {"n_factors": 2, "num_warmup": 150, "num_samples": 200}
NAMES = np.array(["Spain", "Greece", "Italy"])


def three_clusters():
    rng, numbers = np.random.default_rng(0), np.arange(N + 150) % 3
    X = rng.normal(size=(len(numbers), P)) + 0.8 * rng.normal(size=(3, P))[numbers]
    return X[:N], NAMES[numbers[:N]], X[N:], NAMES[numbers[N:]]


X, y, X_new, y_new = three_clusters()


@pytest.fixture(scope="module")
def model():
    return short_fit(X, y, PartialFactorClassifier, **SETTINGS)


def test_clusters_are_told_apart_with_probabilities_that_sum_to_one(model):
    probabilities = model.predict_proba(X_new)
    assert model.classes_.tolist() == sorted(NAMES) == model.summary().index.unique("response").tolist()
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    assert -np.log(probabilities[y_new[:, None] == model.classes_]).mean() < 0.2
    assert model.score(X_new, y_new) > 0.95
    np.testing.assert_allclose(model.coef_.sum(axis=0), 0, atol=1e-12)
    assert (model.classes_[(X_new @ model.coef_.T + model.intercept_).argmax(axis=1)] == y_new).mean() > 0.95


def test_the_classes_names_change_no_probability(model):
    renamed = short_fit(
        X, pd.Series(y).map({"Greece": 30, "Italy": 10, "Spain": 20}), PartialFactorClassifier, **SETTINGS
    )
    np.testing.assert_allclose(renamed.predict_proba(X_new)[:, [2, 0, 1]], model.predict_proba(X_new), 1e-5)


def test_the_probabilities_are_those_of_simulated_utilities(model):
    rows = (X_new[:4] + X_new[1:5]) / 2
    posterior, rng = (
        model.idata_.posterior.to_dataset().stack(each=("chain", "draw")),
        np.random.default_rng(0),
    )
    beta, intercept, covariance = (
        posterior[name].transpose("each", ...).values for name in ("beta", "intercept", "residual_covariance")
    )
    noise = np.matvec(np.linalg.cholesky(covariance)[:, None], rng.normal(size=(100, len(beta), 4, 3)))
    winners = (rows @ beta.mT + intercept[:, None] + noise).argmax(axis=-1)
    # The model draws the scores' part of the noise once for each draw.
    error = 4 * 0.5 / len(beta) ** 0.5
    np.testing.assert_allclose(
        model.predict_proba(rows), np.eye(3)[winners].mean(axis=(0, 1)), atol=error / 2
    )


def test_a_rows_answer_does_not_depend_on_the_others_and_survives_saving(model, tmp_path):
    rows = X_new[:6].copy()
    rows[::2, :10] = np.nan
    model.save(tmp_path / "model.nc")
    loaded = load(tmp_path / "model.nc")
    one_by_one = np.vstack([loaded.predict_proba(row[None]) for row in rows])
    np.testing.assert_allclose(one_by_one, model.predict_proba(rows))
    np.testing.assert_allclose(model.predict_proba(np.full((1, P), np.nan)), 1 / 3, atol=0.12)


def test_a_wrong_label_is_named_and_a_missing_one_is_not():
    labels = pd.Series(y).where(np.arange(N) != 4)
    labels[0] = "Italy"
    found = short_fit(X, labels, PartialFactorClassifier, **SETTINGS).training_outliers()
    assert found["wrong_probability"].idxmax() == 0 and np.isnan(found.loc[4, "wrong_probability"])


def test_random_labels_get_even_probabilities():
    shuffled = short_fit(X, np.random.default_rng(0).permutation(y), PartialFactorClassifier, **SETTINGS)
    assert np.abs(shuffled.predict_proba(X_new) - 1 / 3).mean() < 0.12


@pytest.mark.parametrize("seed", range(4))
def test_the_quadrature_gives_the_normal_orthant_probabilities(seed):
    means = np.random.default_rng(seed).normal(size=2 + seed) * (1 + seed)
    others = np.eye(len(means) - 1) + 1
    expected = [
        stats.multivariate_normal(cov=others, seed=0).cdf(mean - np.delete(means, at))
        for at, mean in enumerate(means)
    ]
    np.testing.assert_allclose(class_probabilities(means, ndtr), expected, atol=5e-5)


@pytest.mark.parametrize(
    ("labels", "settings", "message"),
    [
        (y, {"sparse": True}, "OneVsRestClassifier"),
        (y, {"prior": "paper"}, "OneVsRestClassifier"),
        (np.arange(N) % 25, {}, "25 classes in 40 rows.*PartialFactorRegressor"),
    ],
)
def test_what_cannot_be_fitted_is_refused_with_a_remedy(labels, settings, message):
    with pytest.raises(ValueError, match=message):
        PartialFactorClassifier(**settings).fit(X, labels)


def test_plots_and_the_display_cover_every_class(model):
    (ax,) = plots.predictions(model, X_new, y_new).axes
    observed = model.predict_proba(X_new)[y_new[:, None] == model.classes_]
    np.testing.assert_allclose(ax.collections[0].get_offsets()[:, 1], observed)
    assert [ax.get_title().split(":")[0] for ax in plots.coefficients(model).axes] == sorted(NAMES)
    assert "One fit of 3 classes" in model._repr_mimebundle_()["text/html"]
    plt.close("all")
