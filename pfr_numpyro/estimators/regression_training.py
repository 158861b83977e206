"""A regression's training set as its sampler sees it: scaled samples, and a prior on errors."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from pfr_numpyro.estimators.features import Features, Preprocessed
from pfr_numpyro.estimators.inputs import Table
from pfr_numpyro.estimators.regression_design import MIN_ROWS, Design, Response, plan_design
from pfr_numpyro.estimators.regression_samples import Codes, Samples, gather_samples
from pfr_numpyro.estimators.scaling import fit_scaling
from pfr_numpyro.regression.error_prior import ErrorPrior
from pfr_numpyro.regression.likelihoods import ResponseKind, likelihoods_for
from pfr_numpyro.regression.start import prepare_data
from pfr_numpyro.regression.state import Data
from pfr_numpyro.spectral.outliers import gross_responses, unexplained
from pfr_numpyro.spectral.spectrum import Spectrum

# A standardised value is cut here, where it is wrong beyond doubt and a float32 can still square it.
LARGEST = 1e8


class Training(NamedTuple):
    """``error_prior`` is None for the plain likelihood, which a ``robust`` fit may have too."""

    table: Table
    samples: Samples
    design: Design
    response: Response
    predictors: Float[np.ndarray, "sample predictor"]
    covariates: Float[np.ndarray, "sample c"]
    error_prior: ErrorPrior | None
    robust: bool
    features: Features

    @property
    def ordinary(self) -> Float[np.ndarray, "ordinary predictor"]:
        """The predictors without the wild rows."""
        return self.predictors[self.samples.ordinary]

    @property
    def n_groups(self) -> int:
        return 0 if self.samples.groups is None else int(self.samples.groups.max()) + 1

    def data(self, n_factors: int, noise_floor: float, spectrum: Spectrum | None) -> Data:
        y = np.clip((self.response.values - self.response.center) / self.response.scale, -LARGEST, LARGEST)
        by_row = self.samples.weights, self.samples.groups, self.error_prior
        return prepare_data(
            self.predictors,
            y,
            self.covariates,
            n_factors,
            noise_floor,
            *by_row,
            spectrum.scales if spectrum else None,
        )


def prepare_training(
    features: Features,
    rows: Preprocessed,
    response: Response,
    kind: ResponseKind,
    groups: Codes | None,
    is_covariate: Bool[np.ndarray, " p"],
    *,
    standardize: bool,
    robust: bool,
    nonlinear: bool = False,
) -> Training:
    table = rows.table
    screened = fit_scaling(table.values).varies & ~is_covariate
    samples = gather_samples(table.values, response.values, groups, screened, robust, nonlinear)
    samples = samples._replace(gross_cells=samples.gross_cells | rows.wild)
    y, labelled = samples.y, ~np.isnan(samples.y)
    if labelled.sum() < MIN_ROWS:
        raise ValueError(
            f"The rows with a response are repeats of {labelled.sum()} sample(s), and a fit needs "
            f"{MIN_ROWS}. If they are separate samples, pass robust=False and no groups."
        )
    design = plan_design(samples.values, is_covariate, standardize, labelled, samples.ordinary)
    predictors = np.clip(design.predictors(samples.values), -LARGEST, LARGEST)
    covariates, gross = design.standardized(samples.values, design.is_covariate), robust & gross_responses(y)
    if kind == "continuous":
        scaling = fit_scaling(np.where(samples.ordinary & ~gross, y, np.nan)[:, None])
        center, scale, _ = scaling if scaling.varies[0] else fit_scaling(y[:, None])
        response = response._replace(center=center[0], scale=scale[0])

    error_prior = None
    if robust and (read := likelihoods_for(kind)[-1].error_prior(predictors, y)).rate:
        error_prior = read.doubting(~samples.ordinary).trusting_pivots(covariates, y)
    elif robust:
        # No likelihood can tell errors from this y's own tail, so only values far beyond it are left out.
        y = np.where(unexplained(gross, predictors, y), np.nan, y)
    response = response._replace(values=y)
    return Training(table, samples, design, response, predictors, covariates, error_prior, robust, features)
