"""The distributions of y about its mean. ``docs/architecture.md`` shows how to add one."""

from pfr_numpyro.regression.likelihoods.base import Likelihood, ResponseKind
from pfr_numpyro.regression.likelihoods.contaminated import ContaminatedNormal, ContaminatedProbit
from pfr_numpyro.regression.likelihoods.normal import Normal
from pfr_numpyro.regression.likelihoods.probit import Probit

# For each kind of response, the first is the plain model, and the last is the robust one.
LIKELIHOODS: list[Likelihood] = [Normal(), Probit(), ContaminatedNormal(), ContaminatedProbit()]


def likelihoods_for(kind: ResponseKind) -> list[Likelihood]:
    return [likelihood for likelihood in LIKELIHOODS if likelihood.kind == kind]
