"""What a sweep offers to the code that drives it."""

from typing import Any, NamedTuple, Protocol

from jax import Array
from jaxtyping import Bool, Int, PRNGKeyArray


class Clock(NamedTuple):
    """Where a chain stands. Tuning must stop with warm-up, or the sampler is not exact."""

    sweep: Int[Array, ""]
    num_warmup: Int[Array, ""]

    @property
    def warming_up(self) -> Bool[Array, ""]:
        return self.sweep < self.num_warmup


class Sampler(Protocol):
    """A hashable description of a sweep. Equal samplers share their compiled programs.

    Anything that varies between fits of one shape belongs in ``data``, a pytree of arrays.
    """

    def __hash__(self) -> int: ...

    def sweep(self, key: PRNGKeyArray, state: Any, data: Any, clock: Clock) -> Any:
        """One Markov transition that leaves the posterior unchanged."""

    def record(self, state: Any, data: Any) -> dict[str, Array]:
        """What every draw keeps."""

    def snapshot(self, state: Any, data: Any) -> dict[str, Array]:
        """The large arrays, which only some draws keep."""
