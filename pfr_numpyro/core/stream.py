"""Random numbers for a whole sweep, handed out piece by piece from one call of the generator.

XLA compiles a copy of the generator for each call and each key split, which would be most of a
sweep's compilation. So updates take a ``Stream`` where they would take a key.
"""

import math
from collections.abc import Callable
from typing import Any, Concatenate

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, PRNGKeyArray

from pfr_numpyro.core.pool import draw_pool


class Stream:
    """A cursor that moves while a function is traced. A loop's body is traced once: draw outside it."""

    def __init__(self, pools: dict[str, Array] | None = None) -> None:
        self._pools = pools
        self.used = {"normal": 0, "uniform": 0}

    def normal(self, *shape: int) -> Float[Array, "..."]:
        return self._take("normal", shape)

    def uniform(self, *shape: int) -> Float[Array, "..."]:
        """Uniforms strictly inside (0, 1)."""
        return self._take("uniform", shape)

    def _take(self, kind: str, shape: tuple[int, ...]) -> Float[Array, "..."]:
        start = self.used[kind]
        self.used[kind] += math.prod(shape)
        if self._pools is None:
            return jnp.zeros(shape)
        return self._pools[kind][start : self.used[kind]].reshape(shape)


def with_stream[Result](
    update: Callable[Concatenate[Stream, ...], Result], key: PRNGKeyArray, *arguments: Any
) -> Result:
    """Call ``update(stream, *arguments)``, after a dry run that counts the numbers it takes."""
    counter = Stream()
    jax.eval_shape(lambda: update(counter, *arguments))
    normals, uniforms = draw_pool(key, *({kind: (size,)} for kind, size in counter.used.items()))
    return update(Stream(normals | uniforms), *arguments)
