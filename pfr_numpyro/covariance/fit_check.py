"""Whether correlations remain that the factors do not explain."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from pfr_numpyro.core.factor_model import FactorModel
from pfr_numpyro.covariance.posterior import CovariancePosterior

DRAWS = 2
# A table that was simulated from the same seed would share the check's random numbers, and fail it.
SEED = 0x5EED_F17_C4EC
# The model fails if what remains is both beyond chance and large enough to matter.
MOST_Z, MOST_REMAINING = 5.0, 0.1


class FitCheck(NamedTuple):
    """``remaining`` estimates a column's squared residual correlations with all the others, added up.

    ``z`` is that over its standard error, were there none.
    """

    remaining: float
    z: float

    @property
    def passed(self) -> bool:
        return not (self.z > MOST_Z and self.remaining > MOST_REMAINING)

    @property
    def verdict(self) -> str:
        if self.passed:
            return "No correlations of note remain beyond the factors"
        return (
            f"Correlations remain that no factor explains (their squares add up to {self.remaining:.2f} for "
            f"a column, z = {self.z:.0f}), so the intervals are too narrow"
        )


def check_fit(posterior: CovariancePosterior, X: Float[np.ndarray, "n p"]) -> FitCheck:
    """Under the model, a posterior draw of the training rows' noise is as independent as a prior draw."""
    rng, deviations = np.random.default_rng(SEED), posterior.deviations(X)
    indices = np.unique(np.linspace(0, len(posterior.rho) - 1, DRAWS).astype(int))
    noise = (_draw_noise(posterior.draw(index), deviations, rng)[:, posterior.varies] for index in indices)
    return FitCheck(*np.mean([remaining_correlation(each) for each in noise], axis=0).tolist())


def remaining_correlation(residuals: Float[np.ndarray, "n p"]) -> FitCheck:
    """A U-statistic, from the smaller Gram matrix: e_ij e_il e_kj e_kl over rows i ≠ k and columns j ≠ l.

    Its mean is zero for uncorrelated columns, whatever their tails and the sizes of the rows.
    """
    n, p = residuals.shape
    gram, squares = residuals @ residuals.T if n < p else residuals.T @ residuals, residuals**2
    rows, columns = squares.sum(axis=1), squares.sum(axis=0)
    products = (gram**2).sum() - rows @ rows - columns @ columns + (squares**2).sum()
    # Gaps hold zero, so a pair of columns counts by the rows that both have.
    seen = 1.0 * (residuals != 0)
    overlap = seen @ seen.T if n < p else seen.T @ seen
    terms = (overlap**2).sum() - (seen.sum(1) ** 2).sum() - (seen.sum(0) ** 2).sum() + seen.sum()
    if terms <= 0:
        return FitCheck(0.0, 0.0)
    mean_product = products / terms / (squares.sum() / seen.sum()) ** 2
    return FitCheck(float((p - 1) * mean_product), float(mean_product * np.sqrt(terms) / 2))


def _draw_noise(
    model: FactorModel, deviations: Float[np.ndarray, "n p"], rng: np.random.Generator
) -> Float[np.ndarray, "n p"]:
    """In units of each column's and each row's own noise, and zero for a gap."""
    (n, p), noise_sd = deviations.shape, np.sqrt(model.noise_variance)
    seen = ~np.isnan(deviations) & (noise_sd > 0)
    # A narrow row tells little of its size, so it is judged as if it had a few more ordinary values.
    sizes = (model.mahalanobis(deviations)[0] + 5) / (seen.sum(axis=1) + 5)
    # A prior draw, plus the conditional mean given what it leaves of the row, is a posterior draw.
    noise = noise_sd * rng.standard_normal((n, p))
    simulated = rng.standard_normal((n, len(model.loadings))) @ model.loadings + noise
    left = model.condition_by_pattern(deviations / np.sqrt(sizes)[:, None] - simulated)[0]
    noise += left - model.scores(left) @ model.loadings
    noise = np.divide(noise, noise_sd, out=np.zeros((n, p)), where=seen)
    # The location was fitted to these rows, so each column's part along a change in it is drawn afresh.
    shift = seen / np.sqrt(sizes)[:, None]
    shift /= np.maximum(np.linalg.norm(shift, axis=0), np.finfo(float).tiny)
    return noise + shift * (rng.standard_normal(p) - (shift * noise).sum(axis=0))
