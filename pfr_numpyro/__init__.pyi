from . import datasets as datasets
from . import models as models
from .errors import ConvergenceWarning as ConvergenceWarning
from .errors import SamplingError as SamplingError
from .estimators.classifier import PartialFactorClassifier as PartialFactorClassifier
from .estimators.loading import load as load
from .estimators.regressor import PartialFactorRegressor as PartialFactorRegressor
from .priors.regression import RegressionPrior as RegressionPrior
