"""Variables split into shards, and one shard's program run over all shards and devices."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Bool, Float, Int, Shaped

DEVICE_AXIS = "device"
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
    def real(self) -> Bool[np.ndarray, "shard width"]:
        return self.columns >= 0

    def split(self, array: Shaped[Any, "*batch p"], fill: float = 0.0) -> Shaped[Any, "shard *batch width"]:
        """Cut the last axis of a NumPy or JAX array into shards."""
        xp = array.__array_namespace__()
        return xp.moveaxis(xp.where(self.real, xp.take(array, self.columns, axis=-1), fill), -2, 0)

    def merge(self, array: Shaped[Any, "shard *batch width"]) -> Shaped[Any, "*batch p"]:
        """Undo ``split``."""
        xp = array.__array_namespace__()
        flat = xp.moveaxis(array, 0, -2).reshape(*array.shape[1:-1], self.columns.size)
        return xp.take(flat, np.argsort(self.columns, axis=None)[(~self.real).sum() :], axis=-1)


def expand_shards(loadings: Float[np.ndarray, "k p"], shard: Int[np.ndarray, " p"], rho: float) -> np.ndarray:
    """Rows of loadings on the shared scores and then on each shard's own, all of them independent."""
    if rho == 1:
        return loadings
    members = shard == np.arange(shard.max() + 1)[:, None]
    weights = np.vstack([np.full(len(shard), np.sqrt(rho)), np.sqrt(1 - rho) * members])
    return (weights[:, None] * loadings).reshape(-1, len(shard))


@dataclass(frozen=True)
class Peers:
    """One shard's view of all the shards."""

    axes: tuple[str, ...]

    def total[Tree](self, tree: Tree) -> Tree:
        """Sum over all shards, on all devices."""
        for axis in self.axes:
            tree = lax.psum(tree, axis)
        return tree

    @property
    def index(self) -> Int[Array, ""] | int:
        """This shard's number, which does not depend on how shards are spread over devices."""
        index: Any = 0
        for axis in reversed(self.axes):
            index = index * lax.axis_size(axis) + lax.axis_index(axis)
        return index


def over_shards(
    program: Callable[[Peers, Any, Any], tuple[Any, Any]], shared: Any, local: Any, mesh: Mesh | None
) -> tuple[Any, Any]:
    """Run ``program(peers, shared, one shard of local)``, which returns a shared and a local result.

    A device's shards are vectorised by ``vmap``, and devices are joined by ``shard_map``.
    """
    devices = () if mesh is None else (DEVICE_AXIS,)

    def on_device(shared: Any, local: Any) -> tuple[Any, Any]:
        if len(jax.tree.leaves(local)[0]) > 1:
            peers = Peers((SHARD_AXIS, *devices))
            vectorized = jax.vmap(
                lambda shard: program(peers, shared, shard), out_axes=(None, 0), axis_name=SHARD_AXIS
            )
            return vectorized(local)
        shared, local = program(Peers(devices), shared, jax.tree.map(lambda leaf: leaf[0], local))
        return shared, jax.tree.map(lambda leaf: leaf[None], local)

    if mesh is None:
        return on_device(shared, local)
    specs = (SHARED, SPLIT)
    return jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=specs, check_vma=False)(
        shared, local
    )
