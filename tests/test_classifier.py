import numpy as np
import pandas as pd
import pytest
from scipy import stats

from pfr_numpyro import PartialFactorClassifier
from tests.regression_support import N, problem, short_fit

X, y, X_new, y_new = problem()


def test_separable_classes_converge_and_predict():
    model = PartialFactorClassifier(random_state=0).fit(X, np.where(X["x0"] > 0, "case", "control"))
    assert (model.diagnostics().r_hat < 1.05).all()
    assert model.score(X_new, np.where(X_new["x0"] > 0, "case", "control")) > 0.85
    assert model.coef_.argmin() == 0

    posterior = model.idata_.posterior
    latent = posterior["beta"].values @ X_new.to_numpy().T + posterior["intercept"].values[..., None]
    np.testing.assert_allclose(model.predict_proba(X_new)[:, 1], stats.norm.cdf(latent).mean(axis=(0, 1)))


def test_random_labels_get_probabilities_near_a_half():
    labels = np.random.default_rng(0).permutation(N) % 2
    model = short_fit(X, labels, PartialFactorClassifier, num_samples=300)
    assert np.abs(model.predict_proba(X_new) - 0.5).mean() < 0.15


def test_unlabelled_rows_and_gaps_are_modelled():
    labels = pd.Series(np.where(y > 0, "up", "down")).where(np.arange(N) >= 5)
    gapped = X.mask(np.random.default_rng(0).random(X.shape) < 0.1)
    model = short_fit(gapped, labels, PartialFactorClassifier, num_samples=300)
    assert list(model.classes_) == ["down", "up"]
    assert model.score(X_new, np.where(y_new > 0, "up", "down")) > 0.65
    assert model.predict_proba(X_new[:1] * np.nan)[0, 1] == pytest.approx(np.mean(y[5:] > 0), abs=0.1)


@pytest.mark.parametrize(
    ("labels", "message"),
    [(np.ones(N), "one class"), (y, "PartialFactorRegressor")],
)
def test_other_responses_are_refused_with_a_remedy(labels, message):
    with pytest.raises(ValueError, match=message):
        PartialFactorClassifier().fit(X, labels)
