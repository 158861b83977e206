"""From standardised data to a regression's draws, in the user's units and column order."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import log_ndtr
from jax.scipy.stats import norm
from jaxtyping import Float, Int, PRNGKeyArray
from joblib import cpu_count

from pfr_numpyro.core.sampler import Clock, Sampler
from pfr_numpyro.estimators.regression_design import Design
from pfr_numpyro.regression.coefficients import is_tall
from pfr_numpyro.regression.prior import RegressionPrior
from pfr_numpyro.regression.sparse import prior as sparse
from pfr_numpyro.regression.sparse.prior import SparsePrior
from pfr_numpyro.regression.sparse.start import sparse_starting_states
from pfr_numpyro.regression.sparse.sweep import SparseSampler
from pfr_numpyro.regression.start import starting_states
from pfr_numpyro.regression.state import RegressionData
from pfr_numpyro.regression.sweep import RegressionSampler
from pfr_numpyro.run.memory import require_memory
from pfr_numpyro.spectral import rank as spectrum

SMALL_TABLE = 100_000


class Units(NamedTuple):
    """For each of the user's columns: its place among (β, α, 0), and its coefficient's multiplier."""

    source: Int[Array, " feature"]
    multiplier: Float[Array, " feature"]
    log_y_scale: Float[Array, ""]

    @classmethod
    def of(cls, design: Design, y_scale: float) -> "Units":
        p, c = design.is_predictor.sum(), design.is_covariate.sum()
        source = np.full(len(design.scale), p + c + 1, np.int32)
        source[design.is_predictor] = np.arange(p)
        source[design.is_covariate] = p + 1 + np.arange(c)
        return cls._make([source, y_scale / design.scale, np.log(y_scale)])


@dataclass(frozen=True)
class InUserUnits:
    """A sampler whose data is (the inner sampler's, ``Units``), so that large draws need no second copy."""

    inner: Sampler
    binary: bool

    def sweep(self, key: PRNGKeyArray, state: Any, data: tuple[Any, Units], clock: Clock) -> Any:
        return self.inner.sweep(key, state, data[0], clock)

    def record(self, state: Any, data: tuple[Any, Units]) -> dict[str, Array]:
        draw, y, units = self.inner.record(state, data[0]), data[0].y, data[1]
        alpha = draw.pop("alpha")
        if self.binary:
            log_likelihood = log_ndtr(y * draw["fitted"])
        else:
            log_likelihood = norm.logpdf(y, draw["fitted"], draw["residual_sd"]) - units.log_y_scale
        beta = jnp.concatenate([draw["beta"], alpha, jnp.zeros(1)])[units.source] * units.multiplier
        return {**draw, "beta": beta, "level": alpha[0], "log_likelihood": log_likelihood}

    def snapshot(self, state: Any, data: tuple[Any, Units]) -> dict[str, Array]:
        arrays = self.inner.snapshot(state, data[0])
        return {**arrays, "loadings": arrays["loadings"].T.astype(jnp.float32)}


def start_chains(
    data: RegressionData,
    capacity: int,
    prior: RegressionPrior,
    binary: bool,
    count: int,
    seed: np.random.SeedSequence,
) -> tuple[InUserUnits, list[Any]]:
    """The sampler for this kind of prior, and ``count`` starting states."""
    rng = np.random.default_rng(seed)
    if isinstance(prior, SparsePrior):
        return InUserUnits(SparseSampler(prior, binary), binary), sparse_starting_states(
            data, prior, binary, count, rng
        )
    states = starting_states(data, capacity, prior, binary, count, rng)
    return InUserUnits(RegressionSampler(prior, binary), binary), states


def plan_factors(
    X: Float[np.ndarray, "n p"], n_factors: int | str, prior: RegressionPrior
) -> tuple[int, int]:
    """The number of factors, and the number that the compiled program has room for.

    An automatic number gets room that depends on it only coarsely, so that other data of the same
    shape, such as the next fold, reuses the program.
    """
    if not isinstance(n_factors, str):
        count = min(n_factors, spectrum.most_factors(*X.shape))
        return count, count
    if isinstance(prior, SparsePrior):
        count = sparse.choose_n_factors(X, prior)
        return count, count
    count = spectrum.choose_n_factors(X)
    step = 24 if X.size <= SMALL_TABLE else 8
    return count, min(-(-count // step) * step, spectrum.most_automatic_factors(*X.shape))


def require_room(n: int, p: int, num_chains: int, n_factors: int | str) -> None:
    """Refuse a table whose working arrays cannot fit. The runner accounts for the draws."""
    k = 24 if isinstance(n_factors, str) else min(n_factors, n, p)
    rows = p + k if is_tall((n, p), k + 1) else n
    per_chain = 6 * n * p + 12 * rows**2 + 8 * k * (n + p)
    size = 8 * (min(num_chains, cpu_count()) * per_chain + 6 * n * p)
    require_memory(size, f"Fitting {n} rows of {p} columns", "Use fewer rows, columns or chains.")
