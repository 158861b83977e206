"""A regression's data in the sweep's form, and dispersed starting points: in NumPy, so nothing compiles."""

import numpy as np
from jaxtyping import Float

from pfr_numpyro.regression.coefficients import is_tall, untuned_steps
from pfr_numpyro.regression.prior import RegressionPrior
from pfr_numpyro.regression.state import RegressionData, RegressionState
from pfr_numpyro.spectral.rank import centered, noise_floor, principal_scores, residual_scale


def prepare_data(
    X: Float[np.ndarray, "n p"],
    y: Float[np.ndarray, " n"],
    covariates: Float[np.ndarray, "n c"],
    n_factors: int,
    capacity: int,
    prior: RegressionPrior,
) -> RegressionData:
    """NaN marks a gap in X or y. The state will have room for ``capacity`` factors."""
    X_gaps, y_gaps = np.isnan(X), np.isnan(y)
    covariates = np.column_stack([np.ones(len(y)), covariates])
    gram = None
    if capacity and not (prior.is_paper or X_gaps.any() or is_tall(X.shape, capacity + covariates.shape[1])):
        gram = X @ X.T * np.outer(~y_gaps, ~y_gaps)
    return RegressionData._make(
        [
            np.nan_to_num(X),
            np.nan_to_num(y),
            covariates,
            np.zeros(len(y)),
            np.float64(noise_floor(X, n_factors, prior.noise_floor, prior.min_noise)),
            np.int32(n_factors),
            X_gaps if X_gaps.any() else None,
            y_gaps if y_gaps.any() else None,
            gram,
        ]
    )


def with_gaps(data: RegressionData) -> Float[np.ndarray, "n p"]:
    """X with NaN in its gaps again."""
    X = np.asarray(data.X, float)
    return X if data.X_gaps is None else np.where(data.X_gaps, np.nan, X)


def starting_states(
    data: RegressionData,
    capacity: int,
    prior: RegressionPrior,
    binary: bool,
    count: int,
    rng: np.random.Generator,
    known_scores: Float[np.ndarray, "n r"] | None = None,
) -> list[RegressionState]:
    """Start the factor model near the principal components, and y's regression at random scales.

    Any ``known_scores`` come first.
    """
    X = with_gaps(data)
    (n, p), k = X.shape, int(data.n_factors)
    deviations = centered(X)
    x_mean = np.nansum(X - deviations, axis=0) / np.maximum((~np.isnan(X)).sum(axis=0), 1)
    basis = np.zeros((n, capacity))
    if known_scores is not None:
        leading = np.linalg.qr(centered(known_scores))[0]
        vectors = np.hstack([leading, principal_scores(deviations - leading @ (leading.T @ deviations))[0]])
    else:
        vectors = principal_scores(deviations)[0]
    vectors = vectors[:, :k]
    basis[:, : vectors.shape[1]] = vectors
    loadings = basis.T @ deviations / np.sqrt(n)
    least_noise = max(1.05 * float(data.noise_floor), 1e-6)
    psi = residual_scale(deviations, vectors)
    loading_scale = np.maximum(np.sqrt((loadings**2).sum(axis=1) / max(p, 1)), 1e-3)
    if prior.is_paper:
        loading_scale[:] = np.median(loading_scale[:k]) if k else 1
    scale_priors = prior.global_scales(p, capacity, binary)
    typical = {
        "sigma": 0.5,
        "direct_scale": 0.3 / max(p, 1),
        "theta_scale": 0.3,
        "ridge_scale": 0.1 / max(p, 1) ** 0.5,
    }

    def start() -> RegressionState:
        scales = {
            name: np.clip(typical[name] * rng.lognormal(), 1.1 * bounds.low, 0.9 * bounds.high)
            for name, bounds in scale_priors.items()
        }
        local = np.minimum(np.abs(rng.standard_cauchy(p)), min(p, 0.9 * prior.local_scale(p, binary).high))
        fields = {
            "scores": np.sqrt(n) * basis.T + 0.1 * rng.standard_normal((capacity, n)),
            "loadings": loadings,
            "loading_scale": loading_scale,
            "loading_local_scale": np.ones((capacity, p)) if prior.is_paper and capacity else None,
            "x_mean": x_mean,
            "psi": np.maximum(psi * rng.lognormal(0, 0.3, p), least_noise),
            "theta": np.zeros(capacity),
            "theta_local_scale": np.full(capacity, 0.9),
            "direct": np.zeros(p),
            "direct_local_scale": local,
            "ridge": np.zeros(p) if "ridge_scale" in scales else None,
            "alpha": np.zeros(data.covariates.shape[1]),
            "scales": scales,
            "filled_X": None if data.X_gaps is None else deviations + x_mean,
            "latent_y": np.asarray(data.y, float) if binary or data.y_gaps is not None else None,
            "log_steps": untuned_steps(len(scales), binary),
        }
        return RegressionState._make(fields[name] for name in RegressionState._fields)

    return [start() for _ in range(count)]
