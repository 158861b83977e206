"""A term of y's regression: coefficients u ~ N(0, s² diag(sd²)) on a linear map of X's columns.

With u integrated out, the term adds s² times its Gram matrix to y's covariance.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from pfr_numpyro.core.scales import ScalePrior, slice_local_scales
from pfr_numpyro.core.stream import Stream
from pfr_numpyro.regression.factors import FactorState

if TYPE_CHECKING:
    from pfr_numpyro.kernel.blocks import Block


type Sites = dict[str, Any]


class TermState(NamedTuple):
    """A scale that has no prior stays at one. A joint fit stacks the states of its latent responses."""

    coefficients: Any
    scale: Float[Array, "*stacked"]
    local_scale: Any


@dataclass(frozen=True)
class Term:
    """A regression on ``n_columns`` of X, with a global scale s and, given a ``local_prior``, local scales.

    Its sites are ``name``, ``{name}_scale`` and ``{name}_local_scale``. ``max_effect`` is about the largest
    standard deviation that the likelihood lets one term give y.
    """

    name: ClassVar[str]
    # The columns that it is a regression on. The factor effects alone may take the scores, since the moves
    # of the factors must carry them along. Features are given columns, which stay out of the factor model.
    source: ClassVar[Literal["predictors", "scores", "groups", "features"]] = "predictors"
    # Without a ``local_prior``, the local scales are ones, or else what this method reads from X.
    read_local_scales: ClassVar[Callable[[Any, np.ndarray], np.ndarray] | None] = None

    update_given_units = staticmethod(slice_local_scales)

    n_columns: int
    max_effect: float

    @property
    def scale_prior(self) -> ScalePrior | None:
        raise NotImplementedError

    @property
    def typical_scale(self) -> float:
        """Chains start around this."""
        raise NotImplementedError

    @property
    def local_prior(self) -> ScalePrior | None:
        """A half-Cauchy, which may have an upper bound."""
        return None

    def transform(self, rows: Float[Any, "*row column"]) -> Float[Any, "*row size"]:
        """The term's columns, as a linear map of rows of X. It takes NumPy and JAX arrays alike."""
        return rows

    # A subclass seldom needs to change the rest.

    @cached_property
    def size(self) -> int:
        """The number of coefficients."""
        return len(self.transform(np.zeros(self.n_columns)))

    @property
    def fixed_gram(self) -> bool:
        """Whether ``cache`` depends on the data alone, so that it can be computed once."""
        return self.local_prior is None and self.source != "scores"

    @property
    def dim(self) -> str:
        if self.size != self.n_columns:
            return f"{self.name}_column"
        return {"predictors": "feature", "scores": "factor", "groups": "group", "features": "basis"}[
            self.source
        ]

    def unit_sd(self, local_scale: Any, factors: FactorState) -> Any:
        """The coefficients' prior standard deviations over s."""
        return local_scale

    def prior_sd(self, state: TermState, factors: FactorState) -> Float[Array, " size"]:
        """``unit_sd`` at the chain's state."""
        return self.unit_sd(state.local_scale, factors)

    def gram(self, columns: Float[Array, "row size"], sd: Float[Array, " size"]) -> Float[Array, "row row"]:
        scaled = columns * sd
        return scaled @ scaled.T

    def columns(self, rows: Float[Any, "*row column"], local_scale: Any) -> Float[Any, "*row size"]:
        """``transform``, for a term whose map also has constants that the state carries."""
        return self.transform(rows)

    def cache(self, columns: Float[Any, "row size"], local_scale: Any) -> Any:
        """What ``cached_gram`` needs of the columns."""
        return self.gram(columns, local_scale)

    def cached_gram(self, cache: Any, local_scale: Any) -> Float[Array, "row row"]:
        return cache

    def effect(self, state: TermState) -> Float[Array, " column"]:
        """The term's share of γ or θ*, by the transpose of ``columns``."""
        if self.source != "predictors":
            return state.coefficients
        row = jax.ShapeDtypeStruct((self.n_columns,), jnp.result_type(float))
        transpose = jax.linear_transpose(lambda row: self.columns(row, state.local_scale), row)
        return transpose(jnp.asarray(state.coefficients, float))[0]

    def move_gram(
        self, stream: Stream, state: TermState, gram: Callable, given: Any, scale_is_free: Any
    ) -> tuple[TermState, Any]:
        """Any move of the Gram matrix's own parameters. ``gram`` gives that matrix at a state."""
        return state, given

    def move_collapsed(
        self, stream: Stream, state: TermState, columns: Array, given: Any
    ) -> tuple[TermState, Any]:
        """Any further move with all coefficients integrated out, given a ``collapsed.Residual``."""
        return state, given

    def update_local_scales(self, stream: Stream, state: TermState, factors: FactorState) -> Array:
        """Targets each local scale given its coefficient."""
        if self.local_prior is None:
            return state.local_scale
        units = state.coefficients / (state.scale * self.unit_sd(1.0, factors))
        return self.update_given_units(stream, state.local_scale, units, self.local_prior.high)

    def start(self, X: Float[np.ndarray, "n p"], rng: np.random.Generator) -> TermState:
        """In NumPy: zero coefficients, and a random scale within its bounds."""
        scale = 1.0 if self.scale_prior is None else self.scale_prior.start_near(self.typical_scale, rng)
        local = np.ones(self.size) if self.read_local_scales is None else self.read_local_scales(X)
        return TermState._make([np.zeros(self.size), np.float64(scale), local])

    def with_spectrum(self, state: TermState, scales: Any) -> TermState:
        """The state with any constants that it takes from the data's ``SpectrumScales``."""
        return state

    def fixed_local_scale(self, statistics: Sites, scales: Any) -> Any:
        """What ``cache`` needs of the local scales, from a block's statistics and ``SpectrumScales``."""
        return statistics.get(self.local_site, np.ones(self.size))

    def sample(self, block: "Block", scale: Any, factors: FactorState) -> TermState:
        """The NumPyro statement of the rest of the state, given the global scale."""
        if self.dim not in block.plates:
            block.dimensions(**{self.dim: self.size})
        if self.read_local_scales is not None:
            local = block.statistic(self.local_site, self.read_local_scales, (self.size,))
            return TermState._make([block.shrunk(self.name, scale, self.dim, unit=local), scale, local])
        local = block.scale(self.local_site, self.local_prior, self.dim)
        sd = scale * self.unit_sd(local, factors)
        return TermState._make(
            [block.shrunk(self.name, sd, self.dim, local_scale=self.local_site), scale, local]
        )

    @property
    def coefficient_site(self) -> str:
        return self.name

    @property
    def scale_site(self) -> str:
        return f"{self.name}_scale"

    @property
    def local_site(self) -> str:
        return f"{self.name}_local_scale"

    @property
    def local_sites(self) -> tuple[str, ...]:
        return (self.local_site,)

    def to_sites(self, state: TermState) -> Sites:
        """The state by site name, which includes scales that have no prior, and so are no sites."""
        return dict(zip((self.name, self.scale_site, self.local_site), state, strict=True))

    def starting_sites(self, state: TermState, factors: FactorState, rng: np.random.Generator) -> Sites:
        """For the kernel, whose slice step would shrink the local scale of an exact zero without end."""
        sd = state.scale * self.unit_sd(state.local_scale, factors)
        return {self.name: 0.1 * sd * rng.standard_normal(self.size)}

    def draw_sites(self, stream: Stream, state: TermState, factors: FactorState) -> Sites:
        """The sites that the state integrates out, drawn from their conditionals."""
        return {}

    def from_sites(self, sites: Sites) -> TermState:
        defaults = self.to_sites(TermState(jnp.zeros(self.size), jnp.ones(()), jnp.ones(self.size)))
        return TermState._make(sites.get(name, default) for name, default in defaults.items())
