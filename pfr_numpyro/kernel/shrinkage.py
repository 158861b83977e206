"""Shrinkage priors on a user's own coefficients."""

from typing import Any

import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from pfr_numpyro.core.scales import ScalePrior
from pfr_numpyro.kernel.arguments import is_traced
from pfr_numpyro.kernel.blocks import Block


def horseshoe(
    name: str, shape: int | tuple[int, ...], scale: ArrayLike | None = None, *, centered: bool = True
) -> Float[Array, "*shape"]:
    """Normal values whose standard deviation is ``scale`` times a half-Cauchy scale of their own.

    The sites are ``name``, ``{name}_local_scale`` and, without ``scale``, a half-Cauchy ``{name}_scale``.
    ``centered=False`` is the form for plain NUTS and SVI, in which ``{name}_unit`` is the sample site.
    """
    block = Block(centered=centered)
    dims = name_dimensions(block, name, shape)
    spread = _scale(block, name, scale) * block.scale(local := f"{name}_local_scale", ScalePrior(), *dims)
    return block.shrunk(name, spread, *dims, local_scale=local)


def point_mass(
    name: str, shape: int | tuple[int, ...], rate: ArrayLike | None = None, scale: ArrayLike | None = None
) -> Float[Array, "*shape"]:
    """Values that are normal with standard deviation ``scale`` with probability ``rate``, and otherwise zero.

    The deterministic site ``name`` is ``{name}_included`` times ``{name}_slab``. Without ``scale`` there is
    a half-Cauchy ``{name}_scale``. Without ``rate`` there is a ``{name}_rate``, which is Beta(1, size) and
    so expects about one value that is not zero.
    """
    block = Block()
    dims = name_dimensions(block, name, shape)
    if rate is None:
        rate = block.sample(f"{name}_rate", dist.Beta(1.0, float(np.prod(shape))))
    elif not is_traced(rate) and not np.all((np.asarray(rate) > 0) & (np.asarray(rate) < 1)):
        raise ValueError(f"rate must lie strictly between 0 and 1, not {rate!r}.")
    return block.record(name, block.point_mass(name, rate, _scale(block, name, scale), *dims), *dims)


def name_dimensions(block: Block, name: str, shape: int | tuple[int, ...]) -> list[str]:
    """Axes named as ArviZ would name them."""
    sizes = np.atleast_1d(shape)
    if sizes.size and not (sizes.dtype.kind == "i" and sizes.min() > 0):
        raise ValueError(f"The shape of {name!r} must be made of positive integers, not {shape!r}.")
    dims = {f"{name}_dim_{axis}": size for axis, size in enumerate(sizes.tolist())}
    block.dimensions(**dims)
    return list(dims)


def _scale(block: Block, name: str, scale: Any) -> Any:
    if scale is None:
        return block.sample(f"{name}_scale", dist.HalfCauchy())
    if not is_traced(scale) and not np.all(np.asarray(scale) > 0):
        raise ValueError(f"The scale of {name!r} must be positive, not {scale!r}.")
    return scale
