"""Random numbers for a whole sweep, handed out piece by piece from one call of the generator.

XLA compiles a copy of the generator for each call and each key split, which would be most of a
sweep's compilation. So updates take a ``Stream`` where they would take a key.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Concatenate

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import get_opaque_trace_state
from jaxtyping import Bool, Float, PRNGKeyArray

from pfr_numpyro.core.random import open_uniform


class Stream:
    """A cursor over pools of random numbers, which moves while a function is traced.

    Without pools it hands out zeros, and only counts.
    """

    def __init__(self, pools: dict[str, Array] | None = None) -> None:
        self._pools, self._trace = pools, get_opaque_trace_state()
        self.used = {"normal": 0, "uniform": 0}

    def normal(self, *shape: int) -> Float[Array, "..."]:
        return self._take("normal", shape)

    def uniform(self, *shape: int) -> Float[Array, "..."]:
        """Uniforms strictly inside (0, 1)."""
        return self._take("uniform", shape)

    def cond[Result](
        self, chosen: Bool[Array, ""], update: Callable[[], Result], unchanged: Result
    ) -> Result:
        """``update()`` if ``chosen``. A branch runs at most once, so it may take from this stream."""
        self._require_own_trace()

        def branch() -> Result:
            outer, self._trace = self._trace, get_opaque_trace_state()
            result, self._trace = update(), outer
            return result

        return lax.cond(chosen, branch, lambda: unchanged)

    def repeat[Carry](self, count: int, update: Callable[["Stream", Carry], Carry], carry: Carry) -> Carry:
        """``update`` ``count`` times over, in one loop, each time with a stream of fresh numbers."""
        pools, _ = self._split(count, lambda stream: update(stream, carry))
        if self._pools is None:
            return carry
        return lax.scan(lambda carry, pools: (update(Stream(pools), carry), None), carry, pools)[0]

    def map(self, update: Callable[["Stream", Any], Any], stacked: Any, *, vectorize: bool = False) -> Any:
        """``update`` of each slice along the leading axis, with a stream of its own, stacked again."""
        count = len(jax.tree.leaves(stacked)[0])
        pools, like = self._split(count, lambda stream: update(stream, jax.tree.map(lambda x: x[0], stacked)))
        if self._pools is None:
            return jax.tree.map(lambda each: jnp.zeros((count, *each.shape), each.dtype), like)

        def one(pair: tuple[dict[str, Array], Any]) -> Any:
            return update(Stream(pair[0]), pair[1])

        return jax.vmap(one)((pools, stacked)) if vectorize else lax.map(one, (pools, stacked))

    def _split(self, count: int, update: Callable[["Stream"], Any]) -> tuple[dict[str, Array], Any]:
        """The pools for ``count`` calls of ``update``, and the shapes of its result."""
        counters: list[Stream] = []

        def dry_run() -> Any:
            counters.append(Stream())
            return update(counters[0])

        like = jax.eval_shape(dry_run)
        return {kind: self._take(kind, (count, used)) for kind, used in counters[0].used.items()}, like

    def _take(self, kind: str, shape: tuple[int, ...]) -> Float[Array, "..."]:
        self._require_own_trace()
        start = self.used[kind]
        self.used[kind] += math.prod(shape)
        if self._pools is None:
            return jnp.zeros(shape)
        return self._pools[kind][start : self.used[kind]].reshape(shape)

    def _require_own_trace(self) -> None:
        if get_opaque_trace_state() != self._trace:
            raise RuntimeError(
                "A Stream was used inside a loop, vmap or jit, whose body is traced once, so every pass "
                "would get the same numbers. Take them all beforehand, and index them in the body."
            )


def with_stream[Result](
    update: Callable[Concatenate[Stream, ...], Result], key: PRNGKeyArray, *arguments: Any
) -> Result:
    """Call ``update(stream, *arguments)``."""
    return with_streams(lambda stream: update(stream, *arguments), [key])


def with_streams[Result](update: Callable[..., Result], keys: Sequence[PRNGKeyArray]) -> Result:
    """Call ``update`` with a stream for each key, after a dry run that counts the numbers it takes."""
    counters: list[Stream] = []

    def count() -> Result:
        counters.extend(Stream() for _ in keys)
        return update(*counters)

    jax.eval_shape(count)
    return update(*(Stream(_draw(key, **each.used)) for key, each in zip(keys, counters, strict=True)))


def _draw(key: PRNGKeyArray, normal: int, uniform: int) -> dict[str, Array]:
    """The Box–Muller transform makes the normals in under half the time of ``jax.random.normal``."""
    pairs = -(-normal // 2)
    raw = lax.optimization_barrier(open_uniform(key, (2 * pairs + uniform,)))
    radius, angle = jnp.sqrt(-2 * jnp.log(raw[:pairs])), 2 * jnp.pi * raw[pairs : 2 * pairs]
    normals = lax.optimization_barrier(jnp.concatenate([radius * jnp.cos(angle), radius * jnp.sin(angle)]))
    return {"normal": normals, "uniform": raw[2 * pairs :]}
