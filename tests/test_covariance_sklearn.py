import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

from pfr_numpyro import FactorCovariance


@pytest.mark.filterwarnings("ignore::pfr_numpyro.ConvergenceWarning")
@parametrize_with_checks([FactorCovariance(num_warmup=10, num_samples=10, num_chains=1)])
def test_scikit_learn_accepts_the_estimator(estimator, check):
    check(estimator)
