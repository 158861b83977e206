import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

from pfr_numpyro import PartialFactorClassifier, PartialFactorRegressor

SHORT = {"num_warmup": 30, "num_samples": 30, "num_chains": 1}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pfr_numpyro.ConvergenceWarning")
@parametrize_with_checks([PartialFactorRegressor(**SHORT), PartialFactorClassifier(**SHORT)])
def test_scikit_learn_accepts_the_estimator(estimator, check, monkeypatch):
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")  # Without it, the array API check skips itself.
    check(estimator)
