"""What the kernel needs from each family of models."""

from collections.abc import Collection
from typing import Any, ClassVar, Protocol, runtime_checkable

import numpy as np
from jax import Array
from jaxtyping import Float, PRNGKeyArray

from pfr_numpyro.core.sampler import Clock
from pfr_numpyro.core.stream import Stream
from pfr_numpyro.kernel.blocks import Block
from pfr_numpyro.kernel.tracing import Values


class Adapter(Protocol):
    """Joins one block to its family's sweep. It names sites by role, and holds no arrays.

    ``held`` sites must keep their values, because they are fixed or a user's term depends on them.
    ``unused`` ones are latent data that nothing depends on.
    """

    # The data sites that the sweep can integrate out when they are unused.
    optional: ClassVar[frozenset[str]]
    # The latent sites that the sweep samples. It may move others, but never a held one.
    swept: frozenset[str]

    def __init__(self, block: Block, held: Collection[str], unused: Collection[str]) -> None: ...

    def start(
        self, inputs: dict[str, np.ndarray], rng: np.random.Generator, fixed: Collection[str]
    ) -> dict[str, np.ndarray]:
        """A dispersed starting point, computed on the host, that suits any values of the ``fixed`` roles."""

    def untuned(self) -> Any:
        """Whatever the sweep tunes in warm-up."""

    def sweep(self, key: PRNGKeyArray, block: Block, tuning: Any, clock: Clock) -> tuple[Values, Any]:
        """The values of the sites that moved, and the new tuning."""


class Collapsed(Protocol):
    """A block's response with its coefficients integrated out. Its methods take the block at new values."""

    @property
    def log_precision(self) -> Float[Array, ""]: ...

    def log_density(self, block: Block) -> Float[Array, ""]: ...

    def draw_coefficients(self, stream: Stream, block: Block) -> Values: ...


@runtime_checkable
class Collapsible(Protocol):
    """An adapter that can integrate its coefficients out while NUTS moves its response or offset."""

    def collapsible(self, moving: Collection[str]) -> bool:
        """Whether that is valid while these of the block's sites and inputs change."""

    def collapse(self, key: PRNGKeyArray, block: Block) -> Collapsed:
        """The density of "y" without the coefficients."""
