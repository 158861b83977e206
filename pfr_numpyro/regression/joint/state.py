"""The data and state of a joint fit.

Each latent response is a regression as ``regression.state`` defines it, without an offset. Given the scores
they are independent. In y's half a row has the weight that it has in X's, or zero if it has no response.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array
from jaxtyping import Float

from pfr_numpyro.regression.factors import FactorState
from pfr_numpyro.regression.state import Data, State

# A ``ResponseState`` whose arrays have a leading axis, over the latent responses.
type Latents = Any


class JointData(NamedTuple):
    """What all latent responses share, whose y is unused, and what was ``observed`` of them."""

    shared: Data
    observed: Any


class JointState(NamedTuple):
    """``link`` has whatever ties the latent responses to the observations."""

    factors: FactorState
    latents: Latents
    link: Any
    shares: Float[Array, "response term"]

    @property
    def first(self) -> State:
        """The first latent response's regression."""
        return State(self.factors, jax.tree.map(lambda leaf: leaf[0], self.latents))

    def each(self, function: Callable[[State], Any]) -> Any:
        """A function of each latent response's regression, stacked."""
        return jax.vmap(lambda latent: function(State(self.factors, latent)))(self.latents)

    def with_latents(self, **fields: Any) -> "JointState":
        return self._replace(latents=self.latents._replace(**fields))
