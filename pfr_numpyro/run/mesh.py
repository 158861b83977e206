"""Placing a sampler's arrays on several devices or hosts, and bringing results back."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

DEVICE_AXIS = "device"


class Layout(NamedTuple):
    """How a sampler's data and one chain's state are split over a mesh: pytree prefixes of specs."""

    mesh: Mesh
    data: Any
    state: Any

    def place_data(self, data: Any) -> Any:
        """Data that span hosts are in place already."""
        placed = not getattr(jax.tree.leaves(data)[0], "is_fully_addressable", True)
        return data if placed else self._place(data, self.data, ())

    def place_states(self, states: Any) -> Any:
        """Place states that are stacked along a leading chain axis."""
        return self._place(states, self.state, (None,))

    def _place(self, tree: Any, specs: Any, leading: tuple[None, ...]) -> Any:
        """Copy to each of this process's devices its own part, and nothing else."""

        def place(spec: PartitionSpec, subtree: Any) -> Any:
            sharding = NamedSharding(self.mesh, PartitionSpec(*leading, *spec))
            return jax.tree.map(
                lambda leaf: jax.make_array_from_callback(leaf.shape, sharding, leaf.__getitem__),
                jax.tree.map(np.asarray, subtree),
            )

        return jax.tree.map(place, specs, tree)


def shard_mesh(n_shards: int) -> Mesh | None:
    """The devices that share ``n_shards`` shards, or None where one device does all the work.

    Across hosts every device takes part, since all processes must run the same program.
    """
    devices = jax.devices()
    if n_shards == 1 or len(devices) == 1:
        return None
    if jax.process_count() == 1:
        shards_each = -(-n_shards // len(devices))
        devices = devices[: -(-n_shards // shards_each)]
    return Mesh(np.array(devices), (DEVICE_AXIS,))


def fetch(tree: Any) -> Any:
    """Whole arrays in this process's main memory. Across hosts, all processes must call it together."""

    def whole(array: Any) -> np.ndarray:
        if not isinstance(array, jax.Array) or array.is_fully_addressable:
            return np.asarray(array)
        return multihost_utils.process_allgather(array, tiled=True)

    return jax.tree.map(whole, tree)


def from_first_process(tree: Any, mesh: Mesh | None) -> Any:
    """Process 0's arrays, where the mesh spans hosts: each must act on exactly the same numbers."""
    if mesh is None or jax.process_count() == 1:
        return tree
    return jax.tree.map(np.asarray, multihost_utils.broadcast_one_to_all(tree))


def require_same_input(arrays: Sequence[np.ndarray], settings: str, mesh: Mesh | None) -> None:
    """Raise in every process unless all were given the same data and settings."""
    if mesh is None or jax.process_count() == 1:
        return
    # Half precision forgives the last-digit differences that unlike processors leave in scaled data.
    digest = hashlib.sha256(settings.encode())
    for array in arrays:
        digest.update(repr(array.shape).encode() + array.astype(np.float16).tobytes())
    digests = multihost_utils.process_allgather(np.frombuffer(digest.digest(), np.uint32))
    if (digests != digests[0]).any():
        raise ValueError(
            "Every process must call fit with the same settings and weights, and the same whole X or, with "
            "own_columns=True, its own columns."
        )
