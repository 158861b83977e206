"""Variables split into shards, and one shard's program run over all shards and devices."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Bool, Float, Int, PRNGKeyArray, Shaped

from pfr_numpyro.core.stream import Stream, with_streams
from pfr_numpyro.run.mesh import DEVICE_AXIS

SHARD_AXIS = "shard"
SHARED = PartitionSpec()
SPLIT = PartitionSpec(DEVICE_AXIS)


class Partition(NamedTuple):
    """Which column stands in each place of each shard. Places that only pad a shard hold -1."""

    columns: Int[np.ndarray, "shard width"]

    @classmethod
    def from_labels(cls, shard: Int[np.ndarray, " p"], multiple: int = 1) -> Self:
        """Group columns by label. Empty shards make the number of shards a multiple of ``multiple``."""
        sizes = np.bincount(shard)
        sizes = np.pad(sizes, (0, -len(sizes) % multiple))
        columns = np.full((len(sizes), sizes.max()), -1)
        columns[np.arange(sizes.max()) < sizes[:, None]] = np.argsort(shard, kind="stable")
        return cls(columns)

    @property
    def mask(self) -> Bool[np.ndarray, "shard width"]:
        """Which places hold a column."""
        return self.columns >= 0

    def split(self, array: Shaped[Any, "*batch p"], fill: float = 0.0) -> Shaped[Any, "shard *batch width"]:
        """Cut the last axis of a NumPy or JAX array into shards."""
        xp = array.__array_namespace__()
        return xp.moveaxis(xp.where(self.mask, xp.take(array, self.columns, axis=-1), fill), -2, 0)

    def merge(self, array: Shaped[Any, "shard *batch width"]) -> Shaped[Any, "*batch p"]:
        """Undo ``split``."""
        xp = array.__array_namespace__()
        flat = xp.moveaxis(array, 0, -2).reshape(*array.shape[1:-1], self.columns.size)
        return xp.take(flat, np.argsort(self.columns, axis=None)[(~self.mask).sum() :], axis=-1)


def random_shards(p: int, n_shards: int, rng: np.random.Generator) -> np.ndarray:
    """Each column's shard. Sizes differ by at most one."""
    return rng.permutation(p) % n_shards


def expand_shards(loadings: Float[np.ndarray, "k p"], shard: Int[np.ndarray, " p"], rho: float) -> np.ndarray:
    """Rows of loadings on the shared scores and then on each shard's own, all of them independent."""
    if rho == 1:
        return loadings
    members = shard == np.arange(shard.max() + 1)[:, None]
    weights = np.vstack([np.full(len(shard), np.sqrt(rho)), np.sqrt(1 - rho) * members])
    return (weights[:, None] * loadings).reshape(-1, len(shard))


class Shard(NamedTuple):
    """One shard's place among all: the axes that join them, random numbers that all share, and its own."""

    axes: tuple[str, ...]
    shared_stream: Stream
    local_stream: Stream

    def total[Tree](self, tree: Tree) -> Tree:
        """Sum over all shards, on all devices."""
        for axis in self.axes:
            tree = lax.psum(tree, axis)
        return tree


def over_shards(
    program: Callable[[Shard, Any, Any], Any], key: PRNGKeyArray, shared: Any, local: Any, mesh: Mesh | None
) -> tuple[Any, Any]:
    """Run ``program(shard, shared, one shard of local)``, which returns a shared and a local result.

    A device's shards are vectorised by ``vmap``, and devices are joined by ``shard_map``.
    """
    devices = () if mesh is None else (DEVICE_AXIS,)

    def on_shard(axes: tuple[str, ...], key: PRNGKeyArray, shared: Any, local: Any) -> tuple[Any, Any]:
        # A shard's number, and so its stream, does not depend on how shards are spread over devices.
        # A lone shard takes all its numbers from one stream, which compiles faster than two.
        numbers = (0, 1 + lax.axis_index(axes[::-1])) if axes else ()
        keys = [jax.random.fold_in(key, number) for number in numbers] or [key]
        return tuple(with_streams(lambda *each: program(Shard(axes, each[0], each[-1]), shared, local), keys))

    def on_device(key: PRNGKeyArray, shared: Any, local: Any) -> tuple[Any, Any]:
        if len(jax.tree.leaves(local)[0]) > 1:
            each_shard = partial(on_shard, (SHARD_AXIS, *devices), key, shared)
            return jax.vmap(each_shard, out_axes=(None, 0), axis_name=SHARD_AXIS)(local)
        shared, local = on_shard(devices, key, shared, jax.tree.map(lambda leaf: leaf[0], local))
        return shared, jax.tree.map(lambda leaf: leaf[None], local)

    if mesh is None:
        return on_device(key, shared, local)
    in_specs, out_specs = (SHARED, SHARED, SPLIT), (SHARED, SPLIT)
    mapped = jax.shard_map(on_device, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
    return mapped(key, shared, local)
