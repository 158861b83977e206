"""The models' data arguments: checked, and read for the number of factors, the noise floor and the gaps.

Data may be traced, as under ``jax.jit`` or when the enclosing model computes it. Its values are then unknown.
"""

from collections.abc import Callable
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pfr_numpyro.kernel.blocks import Block
from pfr_numpyro.regression.prior import RegressionPrior
from pfr_numpyro.spectral import rank as spectrum


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def read_array(name: str, value: Any, *shape: int | None, gaps: bool = False) -> Any:
    """A float array of ``shape``, in which None stands for any length. With ``gaps`` it may hold NaN."""
    array = value.astype(float) if is_traced(value) else _floats(name, value)
    if array.ndim != len(shape) or not all(
        actual == wanted or (wanted is None and actual)
        for actual, wanted in zip(array.shape, shape, strict=True)
    ):
        expected = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} must be a non-empty array of shape ({expected}), not {array.shape}.")
    if not is_traced(array):
        bad = np.isinf(array) if gaps else ~np.isfinite(array)
        if bad.any():
            place = np.argwhere(bad)[0].tolist()
            raise ValueError(f"{name}{place} is {array[tuple(place)]}, and must be finite{' or NaN' * gaps}.")
    return array


def read_table(block: Block, X: Any, *shape: int | None) -> Any:
    """X, kept as the block's input."""
    X = read_array("X", X, *shape, gaps=True)
    if is_traced(X) and (count := block.facts.get("X_gaps")):
        # A program compiled for one number of gaps cannot raise, so it gives NaN draws for any other.
        X = jnp.where(jnp.isnan(X).sum() == count, X, jnp.inf)
    block.inputs["X"] = X
    return X


def _floats(name: str, value: Any) -> np.ndarray:
    try:
        # A new view, since JAX remembers by identity the precision in which it last saw a NumPy array.
        return np.asarray(np.ma.filled(np.asanyarray(value, float), np.nan)).view()
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold numbers only: {error}") from None


def read_n_factors(block: Block, n_factors: Any, X: Any, choose: Callable = spectrum.choose_n_factors) -> int:
    """Under ``Predictive`` an automatic number is provisional, since posterior draws bring their own."""

    def read() -> int:
        if (is_traced(X) and isinstance(n_factors, str)) or is_traced(n_factors):
            raise ValueError(
                "n_factors must be a plain integer when X is computed inside the model or passed through "
                "jax.jit: fix it with functools.partial. pfr_numpyro.models.choose_n_factors(X) suggests one."
            )
        if isinstance(n_factors, str) and n_factors == "auto":
            return max(choose(X), int(block.predicting and X.shape[1] > 1))
        count = n_factors.item() if getattr(n_factors, "shape", None) == () else n_factors
        if isinstance(count, bool) or not isinstance(count, Integral) or int(count) < 0:
            raise ValueError(f'n_factors must be "auto" or an integer of at least 0, not {n_factors!r}.')
        return int(count)

    return block.fact("n_factors", read)


def read_noise_floor(block: Block, given: Any, X: Any, n_factors: int, prior: RegressionPrior) -> Any:
    """The least ψ: as given, or else from X's residuals about its principal components."""
    if given is not None:
        if not is_traced(given) and not (np.ndim(given) == 0 and 0 <= given < np.inf):
            raise ValueError(f"noise_floor must be a finite number of at least 0, not {given!r}.")
        return given
    if not prior.noise_floor:
        return prior.min_noise
    bounds = prior.noise_floor, prior.min_noise

    def on_host(values: np.ndarray) -> np.float32:
        return np.float32(spectrum.noise_floor(np.asarray(values, float), n_factors, *bounds))

    def read() -> Any:
        if not is_traced(X):
            return spectrum.noise_floor(X, n_factors, *bounds)
        # Callbacks run outside any jax.enable_x64 block, so only single precision can cross.
        values, like = jax.lax.stop_gradient(X).astype(jnp.float32), jax.ShapeDtypeStruct((), jnp.float32)
        return jax.pure_callback(on_host, like, values, vmap_method="sequential").astype(float)

    return block.fact("noise_floor", read)


def count_gaps(block: Block, name: str, values: Any) -> int:
    """Traced values are taken to have none, unless the kernel saw them before they were traced."""
    return block.fact(f"{name}_gaps", lambda: 0 if is_traced(values) else int(np.isnan(values).sum()))


def is_gap(values: Any) -> Any:
    return jnp.isnan(values) if is_traced(values) else np.isnan(values)


def gap_positions(values: Any, count: int) -> tuple[Any, ...]:
    """The gaps' indices, row by row."""
    return jnp.nonzero(is_gap(values), size=count) if is_traced(values) else np.nonzero(is_gap(values))
