"""From standardised data to a regression's draws, in the user's units and column order."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int, PRNGKeyArray
from joblib import cpu_count

from pfr_numpyro.core.sampler import Clock
from pfr_numpyro.estimators.regression_design import Design, Response
from pfr_numpyro.regression.collapsed import is_tall
from pfr_numpyro.regression.joint.sweep import JointSampler
from pfr_numpyro.regression.padding import grow
from pfr_numpyro.regression.sweep import RegressionSampler
from pfr_numpyro.run.memory import require_memory


class Units(NamedTuple):
    """For each of the user's columns: its place among (β, α, 0), and its coefficient's multiplier."""

    source: Int[Array, " feature"]
    multiplier: Float[Array, "*response feature"]
    log_y_scale: Float[Array, "*row"]

    @classmethod
    def of(cls, design: Design, response: Response, padded_rows: int) -> "Units":
        p, c = design.is_predictor.sum(), design.is_covariate.sum()
        source = np.full(len(design.scale), p + c + 1, np.int32)
        source[design.is_predictor] = np.arange(p)
        source[design.is_covariate] = p + 1 + np.arange(c)
        log_scale = np.log(response.scale)
        if np.ndim(log_scale):
            log_scale = grow(~np.isnan(response.values) @ log_scale, padded_rows)
        return cls._make([source, np.divide.outer(response.scale, design.scale), log_scale])


@dataclass(frozen=True)
class InUserUnits:
    """A sampler whose data is (the inner sampler's, ``Units``), so that large draws need no second copy."""

    inner: RegressionSampler | JointSampler

    def sweep(self, key: PRNGKeyArray, state: Any, data: tuple[Any, Units], clock: Clock) -> Any:
        return self.inner.sweep(key, state, data[0], clock)

    def record(self, state: Any, data: tuple[Any, Units]) -> dict[str, Array]:
        draw, units = self.inner.record(state, data[0]), data[1]
        alpha, log_likelihood = draw.pop("alpha"), draw["log_likelihood"] - units.log_y_scale
        beta = jnp.concatenate([draw["beta"], alpha, jnp.zeros_like(alpha[..., :1])], axis=-1)
        beta = beta[..., units.source] * units.multiplier
        if "kernel_coefficients" in draw:
            draw["kernel_coefficients"] /= draw["kernel_scale"][..., None]
        return {**draw, "beta": beta, "level": alpha[..., 0], "log_likelihood": log_likelihood}

    def snapshot(self, state: Any, data: tuple[Any, Units]) -> dict[str, Array]:
        arrays = self.inner.snapshot(state, data[0])
        return {**arrays, "loadings": arrays["loadings"].T.astype(jnp.float32)}


def require_room(n: int, p: int, num_chains: int, n_factors: int | str, caches: int = 0) -> None:
    """Refuse a table whose working arrays cannot fit. ``caches`` counts further Gram matrices.

    The runner accounts for the draws.
    """
    k = 24 if isinstance(n_factors, str) else min(n_factors, n, p)
    rows = p + k if is_tall(n, p + k + 1) else n
    per_chain = 6 * n * p + 12 * rows**2 + 8 * k * (n + p)
    size = 8 * (min(num_chains, cpu_count()) * per_chain + 6 * n * p + 2 * caches * rows**2)
    require_memory(size, f"Fitting {n} rows of {p} columns", "Use fewer rows, columns or chains.")
