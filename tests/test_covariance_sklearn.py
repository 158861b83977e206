import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

from pfr_numpyro import FactorCovariance


@pytest.fixture(autouse=True)
def array_api(monkeypatch):
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")  # Without it, the array API check skips itself.


@parametrize_with_checks([FactorCovariance(method="map")])
def test_scikit_learn_accepts_the_mode(estimator, check):
    check(estimator)


@pytest.mark.slow  # Each of the checks' dozen shapes compiles a sweep.
@pytest.mark.filterwarnings("ignore::pfr_numpyro.ConvergenceWarning")
@parametrize_with_checks(
    [FactorCovariance(num_warmup=10, num_samples=10, num_chains=1)],
    expected_failed_checks=lambda _: {
        "check_sample_weight_equivalence_on_dense_data": "Weights are not counts, and the draws are random."
    },
)
def test_scikit_learn_accepts_the_estimator(estimator, check):
    check(estimator)
