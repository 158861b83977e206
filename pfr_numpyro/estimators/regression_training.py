"""A regression's training set as its sampler sees it: scaled samples, and a prior on errors."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from pfr_numpyro.estimators.features import Features, Preprocessed
from pfr_numpyro.estimators.inputs import Table, name_some
from pfr_numpyro.estimators.regression_design import (
    LARGEST,
    MIN_ROWS,
    Design,
    Response,
    SeparateFits,
    has_response,
    plan_design,
)
from pfr_numpyro.estimators.regression_samples import Codes, Samples, gather_samples
from pfr_numpyro.estimators.scaling import fit_scaling
from pfr_numpyro.regression.error_prior import ErrorPrior
from pfr_numpyro.regression.likelihoods import ResponseKind, likelihoods_for
from pfr_numpyro.regression.start import prepare_data
from pfr_numpyro.regression.state import Data
from pfr_numpyro.spectral.outliers import gross_responses, unexplained
from pfr_numpyro.spectral.spectrum import Spectrum


class Training(NamedTuple):
    """``error_priors`` has one for each column of y, or None for a plain likelihood, even if ``robust``."""

    table: Table
    samples: Samples
    design: Design
    response: Response
    predictors: Float[np.ndarray, "sample predictor"]
    covariates: Float[np.ndarray, "sample covariate"]
    error_priors: list[ErrorPrior | None]
    robust: bool
    features: Features

    @property
    def ordinary(self) -> Float[np.ndarray, "ordinary predictor"]:
        """The predictors without the wild rows."""
        return self.predictors[self.samples.ordinary]

    @property
    def n_groups(self) -> int:
        return 0 if self.samples.groups is None else int(self.samples.groups.max()) + 1

    @property
    def error_prior(self) -> ErrorPrior | None:
        """That of a single regression. A joint fit's latent responses have no errors of their own."""
        return self.error_priors[0] if self.response.labels is None else None

    def data(self, n_factors: int, noise_floor: float, spectrum: Spectrum | None) -> Data:
        """For a joint fit, y only shows which rows have a response."""
        y = self.response.standardized
        y = y if self.response.labels is None else np.where(has_response(y), 0, np.nan)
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
    samples = gather_samples(
        table.values, response.values, groups, screened, robust, nonlinear, response.numbers_classes
    )
    samples = samples._replace(gross_cells=samples.gross_cells | rows.wild)
    y, labelled = samples.y, has_response(samples.y)
    if (fewest := np.min((~np.isnan(y)).sum(axis=0))) < MIN_ROWS:
        raise ValueError(
            f"The rows with a response are repeats of {fewest} sample(s), and a fit needs "
            f"{MIN_ROWS}. If they are separate samples, pass robust=False and no groups."
        )
    design = plan_design(samples.values, is_covariate, standardize, labelled, samples.ordinary)
    predictors = np.clip(design.predictors(samples.values), -LARGEST, LARGEST)
    covariates = design.standardized(samples.values, design.is_covariate)
    columns = [
        _read_column(each, kind, predictors, covariates, samples.ordinary, robust)
        for each in y.reshape(len(y), -1).T
    ]
    values, center, scale, error_priors = zip(*columns, strict=True)
    if y.ndim == 1:
        response = response._replace(values=values[0], center=center[0], scale=scale[0])
    else:
        response = response._replace(
            values=np.column_stack(values), center=np.array(center), scale=np.array(scale)
        )
        _refuse_unseen_effects(covariates, response)
    return Training(
        table, samples, design, response, predictors, covariates, [*error_priors], robust, features
    )


def _read_column(
    y: Float[np.ndarray, " n"],
    kind: ResponseKind,
    predictors: Float[np.ndarray, "n p"],
    covariates: Float[np.ndarray, "n c"],
    ordinary: Bool[np.ndarray, " n"],
    robust: bool,
) -> tuple[Float[np.ndarray, " n"], float, float, ErrorPrior | None]:
    """The values that the fit takes, their centre and divisor, and any prior on their errors."""
    center, scale, gross = 0.0, 1.0, np.zeros(len(y), bool)
    if kind == "continuous":
        gross = robust & gross_responses(y)
        scaling = fit_scaling(np.where(ordinary & ~gross, y, np.nan)[:, None])
        (center,), (scale,), _ = scaling if scaling.varies[0] else fit_scaling(y[:, None])
    if robust and (read := likelihoods_for(kind)[-1].error_prior(predictors, y)).rate:
        return y, center, scale, read.doubting(~ordinary).trusting_pivots(covariates, y)
    # No likelihood can tell errors from this y's own tail, so only values far beyond it are left out.
    return np.where(unexplained(gross, predictors, y), np.nan, y), center, scale, None


def _refuse_unseen_effects(covariates: Float[np.ndarray, "n c"], response: Response) -> None:
    """A covariate's effect on a response that is missing wherever it varies would be left to a wide prior."""
    design, y = np.column_stack([np.ones(len(covariates)), covariates]), response.values
    whole, *ranks = (np.linalg.matrix_rank(design[rows]) for rows in (has_response(y), *~np.isnan(y.T)))
    if (blind := np.less(ranks, whole)).any():
        assert response.labels is not None
        raise SeparateFits(
            f"The rows that have {name_some(response.labels[blind])} do not show the effect of every "
            "covariate: a level or a batch may have no value. Fit that response alone, or drop the covariate."
        )
