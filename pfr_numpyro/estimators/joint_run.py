"""From one regression's sampler, data and starts to those of several responses or classes."""

from collections.abc import Sequence

import numpy as np

from pfr_numpyro.estimators.regression_design import Response
from pfr_numpyro.regression.error_prior import ErrorPrior
from pfr_numpyro.regression.joint.classes import ClassesSampler
from pfr_numpyro.regression.joint.responses import ResponsesSampler
from pfr_numpyro.regression.joint.state import JointData, JointState
from pfr_numpyro.regression.joint.sweep import JointSampler
from pfr_numpyro.regression.padding import grow
from pfr_numpyro.regression.state import Data, State
from pfr_numpyro.regression.sweep import RegressionSampler


def make_joint(
    single: RegressionSampler,
    data: Data,
    states: Sequence[State],
    response: Response,
    error_priors: Sequence[ErrorPrior | None],
    robust: bool,
) -> tuple[JointSampler, JointData, list[JointState]]:
    """``data`` and ``states`` are padded. Every latent response starts at its chain's state."""
    assert response.labels is not None
    size, count, n = len(data.response.y), len(response.labels), len(response.values)
    y = grow(response.standardized, size, fill=np.nan)
    priors = [each or ErrorPrior.even(n, np.float64(0)) for each in error_priors]
    sampler: ClassesSampler | ResponsesSampler
    if response.numbers_classes:
        sampler = ClassesSampler(single, count)
        prior = priors[0]._replace(suspicion=grow(priors[0].suspicion, size))
        joint = JointData(
            data._replace(response=data.response._replace(error_prior=prior)), sampler.observe(y)
        )
    else:
        sampler = ResponsesSampler(single, count)
        doubt = np.column_stack([each.probabilities(each.rate) for each in priors])
        joint = JointData(data, sampler.observe(y, grow(doubt, size) if robust else None))
    return sampler, joint, [sampler.start(state, joint) for state in states]
