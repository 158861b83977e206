"""A sweep's random numbers from one call of the generator, since each call is slow to compile."""

import math
from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PRNGKeyArray

from pfr_numpyro.core.random import open_uniform

type Shapes = Mapping[str, tuple[int, ...]]


def draw_pool(
    key: PRNGKeyArray, normal: Shapes, uniform: Shapes
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Independent standard normals and open uniforms of the given shapes, by name.

    The Box–Muller transform makes the normals in under half the time of ``jax.random.normal``.
    """
    pairs = -(-_size(normal) // 2)
    raw = lax.optimization_barrier(open_uniform(key, (2 * pairs + _size(uniform),)))
    radius, angle = jnp.sqrt(-2 * jnp.log(raw[:pairs])), 2 * jnp.pi * raw[pairs : 2 * pairs]
    normals = lax.optimization_barrier(jnp.concatenate([radius * jnp.cos(angle), radius * jnp.sin(angle)]))
    return _cut(normals, normal), _cut(raw[2 * pairs :], uniform)


def _size(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))


def _cut(values: Array, shapes: Shapes) -> dict[str, Array]:
    stops = np.cumsum([math.prod(shape) for shape in shapes.values()], dtype=int)
    return {
        name: values[stop - math.prod(shape) : stop].reshape(shape)
        for (name, shape), stop in zip(shapes.items(), stops, strict=True)
    }
