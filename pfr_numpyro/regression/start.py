"""A regression's data in the sweep's form, and dispersed starting points: in NumPy, so nothing compiles."""

import numpy as np
from jaxtyping import Float, Int

from pfr_numpyro.regression.error_prior import ErrorPrior
from pfr_numpyro.regression.factors import FactorData, FactorState
from pfr_numpyro.regression.specification import Specification
from pfr_numpyro.regression.state import Data, Errors, ResponseData, ResponseState
from pfr_numpyro.spectral.rank import centered, principal_scores, residual_scale
from pfr_numpyro.spectral.spectrum import SpectrumScales

TYPICAL_SIGMA = 0.5


def prepare_data(
    X: Float[np.ndarray, "n p"],
    y: Float[np.ndarray, " n"],
    covariates: Float[np.ndarray, "n c"],
    n_factors: int,
    noise_floor: float,
    weights: Float[np.ndarray, " n"] | None = None,
    groups: Int[np.ndarray, " n"] | None = None,
    error_prior: ErrorPrior | None = None,
    spectrum: SpectrumScales | None = None,
) -> Data:
    """NaN marks a gap in X, or a row without a response, which gets weight zero in y's half."""
    n, gaps = len(y), np.isnan(X)
    weights = np.ones(n) if weights is None else weights
    floor, count = np.float64(noise_floor), np.int32(n_factors)
    factors = np.nan_to_num(X), weights, gaps if gaps.any() else None, floor, count, None, None
    design = np.column_stack([np.ones(n), covariates])
    response = np.nan_to_num(y), weights * ~np.isnan(y), design, groups, np.zeros(n)
    error_prior = error_prior or ErrorPrior.even(n)
    return Data(FactorData._make(factors), ResponseData._make([*response, error_prior, {}, {}, spectrum, {}]))


def with_gaps(data: FactorData) -> Float[np.ndarray, "n p"]:
    """X with NaN in its gaps and in the rows that are left out, and the others scaled by their weights."""
    X, weights = np.asarray(data.X, float), np.asarray(data.weights, float)[:, None]
    unseen = weights == 0 if data.gaps is None else (weights == 0) | np.asarray(data.gaps)
    return np.where(unseen, np.nan, X * np.sqrt(weights)) if unseen.any() or (weights != 1).any() else X


def leading_basis(
    deviations: Float[np.ndarray, "n p"], known_scores: Float[np.ndarray, "n r"] | None
) -> Float[np.ndarray, "n _"]:
    """Orthonormal scores: any that are known, and then the principal components of what those leave."""
    known = np.zeros((len(deviations), 0)) if known_scores is None else known_scores
    leading = np.linalg.qr(centered(known))[0]
    remainder = deviations - leading @ (leading.T @ deviations) if leading.size else deviations
    return np.hstack([leading, principal_scores(remainder)[0]])


def start_factors(
    data: FactorData,
    capacity: int,
    count: int,
    rng: np.random.Generator,
    known_scores: Float[np.ndarray, "n r"] | None = None,
) -> list[FactorState]:
    """``count`` states near the principal components, after any ``known_scores``."""
    X = with_gaps(data)
    (n, p), deviations = X.shape, centered(X)
    x_mean = np.nansum(X - deviations, axis=0) / np.maximum((~np.isnan(X)).sum(axis=0), 1)
    vectors = leading_basis(deviations, known_scores)[:, : int(data.n_factors)]
    basis = np.pad(vectors, ((0, 0), (0, capacity - vectors.shape[1])))
    loadings, psi = basis.T @ deviations / np.sqrt(n), residual_scale(deviations, vectors)
    loading_scale = np.maximum(np.sqrt((loadings**2).sum(axis=1) / max(p, 1)), 1e-3)
    least_noise = max(1.05 * float(data.noise_floor), 1e-6)
    filled = None if data.gaps is None else np.where(data.gaps, x_mean, data.X)
    row_sd = np.where(np.asarray(data.weights) > 0, data.weights, 1) ** -0.5

    def start() -> FactorState:
        scores = row_sd * (np.sqrt(n) * basis.T + 0.1 * rng.standard_normal((capacity, n)))
        noise = np.maximum(psi * rng.lognormal(0, 0.3, p), least_noise)
        return FactorState._make([scores, loadings, loading_scale, x_mean, noise, filled, None])

    return [start() for _ in range(count)]


def start_response(spec: Specification, data: Data, rng: np.random.Generator) -> ResponseState:
    """No effects yet, and random scales."""
    X, y = with_gaps(data.factors), np.asarray(data.response.y, float)
    sigma = spec.noise_prior.start_near(TYPICAL_SIGMA, rng)
    terms = tuple(term.with_spectrum(term.start(X, rng), data.response.spectrum) for term in spec.terms)
    alpha = np.zeros(data.response.covariates.shape[1])
    latent_y, errors = y if spec.likelihood.has_latent_y else None, None
    if spec.likelihood.has_errors:
        # Wild responses that started as right would inflate σ or draw in a spiky column, and so stay hidden.
        prior = data.response.error_prior
        flags = (np.asarray(prior.suspicion) > prior.rate) & (np.asarray(data.response.weights) >= 1)
        latent_y, errors = y * ~flags, Errors._make([flags, prior.rate, np.True_])
    precisions = np.ones(len(y)) if spec.likelihood.has_precisions else None
    shares = np.zeros(len(spec.explaining_terms))
    return ResponseState._make(
        [terms, alpha, sigma, spec.untuned_steps, latent_y, precisions, errors, shares]
    )
