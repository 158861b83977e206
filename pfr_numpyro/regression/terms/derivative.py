"""A ridge regression on a smoothed derivative of the spectrum, whose order and smoothing are learned."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import jax.scipy.fft
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Float

from pfr_numpyro.core.low_rank import cholesky
from pfr_numpyro.core.scales import ScalePrior, log_scale_density
from pfr_numpyro.core.stream import Stream
from pfr_numpyro.regression.collapsed import Residual, count_targets
from pfr_numpyro.regression.factors import FactorState
from pfr_numpyro.regression.terms.base import Sites, Term, TermState
from pfr_numpyro.spectral.spectrum import BANDS, FREQUENCIES, Stretches, bands, cosine_transform

if TYPE_CHECKING:
    from pfr_numpyro.kernel.blocks import Block

# The priors are uniform in the order, and in the logarithm of the Gaussian's width in channels.
ORDERS, WIDTHS = (0.0, 3.0), (0.5, 32.0)
# The analyte may be a tiny part of the spectrum's variance, so the scale must reach the hundreds.
HEAVY_TAIL, LARGEST_SCALE = 0.125, 1e3
LEAST_LOG_GAIN = -14.0
SMOOTHING_STEPS = 2


class Smoothing(NamedTuple):
    """What the term has in place of local scales. The last two are a ``SpectrumScales``."""

    order: Any
    width: Any
    units: Any
    power: Any

    def gains(self) -> Float[Array, " band"]:
        """Each band's prior standard deviation, such that the term's mean variance over the rows is one."""
        # JAX remembers a NumPy array's first precision for as long as that array lives, so it gets a copy.
        frequencies = FREQUENCIES.copy()
        logs = self.order * np.log(2 * np.sin(frequencies / 2)) - (self.width * frequencies) ** 2 / 2
        gains = jnp.exp(jnp.maximum(logs - logs.max(), LEAST_LOG_GAIN))
        return gains * lax.rsqrt(gains**2 @ self.power)


@dataclass(frozen=True)
class Derivative(Term):
    """Its coefficients are those of the cosines, and it has the further sites ``_order`` and ``_width``."""

    name = "derivative"
    typical_scale = 0.5

    stretches: Stretches

    @property
    def scale_prior(self) -> ScalePrior:
        return ScalePrior(high=min(self.max_effect, LARGEST_SCALE), tail=HEAVY_TAIL)

    @property
    def dim(self) -> str:
        return "cosine"

    @property
    def local_sites(self) -> tuple[str, ...]:
        return f"{self.name}_order", f"{self.name}_width"

    def transform(self, rows: Float[Any, "*row column"]) -> Float[Any, "*row size"]:
        if isinstance(rows, np.ndarray):
            return cosine_transform(rows, self.stretches)
        return cosine_transform(rows, self.stretches, jax.scipy.fft.dct)

    def columns(self, rows: Float[Any, "*row column"], local_scale: Any) -> Float[Any, "*row size"]:
        return self.transform(rows * local_scale.units)

    def unit_sd(self, local_scale: Any, factors: FactorState) -> Any:
        return local_scale.gains()[bands(self.stretches)]

    def cache(self, columns: Float[Any, "row size"], local_scale: Any) -> Any:
        """A Gram matrix for each band."""
        parts = (columns[:, bands(self.stretches) == band] for band in range(BANDS))
        return columns.__array_namespace__().stack([part @ part.T for part in parts])

    def cached_gram(self, cache: Any, local_scale: Any) -> Float[Array, "row row"]:
        return jnp.tensordot(local_scale.gains() ** 2, cache, 1)

    def move_gram(
        self, stream: Stream, state: TermState, gram: Callable, given: Residual, scale_is_free: Any
    ) -> tuple[TermState, Residual]:
        """Targets the order and the width, by Metropolis steps with all coefficients integrated out.

        The data fix the term's size in the bands where the analyte shows, not overall. So the scale moves
        too, to keep Σ gain² power^a, for a random a from 0 to 1. Reversing the step reverses that.
        """
        low, high = np.array([ORDERS, np.log(WIDTHS)]).T
        (length, exponent, height), direction = (
            stream.uniform(3, SMOOTHING_STEPS),
            stream.normal(SMOOTHING_STEPS, 2),
        )
        steps = direction * (high - low) * 0.5 * 0.15 ** length[:, None]

        def log_density(root: Array, scale: Array) -> Array:
            whitened = solve_triangular(root, given.target.T, lower=True)
            prior = log_scale_density(jnp.log(scale), self.scale_prior)
            return (
                prior - count_targets(given.target) * jnp.log(jnp.diag(root)).sum() - (whitened**2).sum() / 2
            )

        def metropolis(current: tuple, move: tuple[Array, Array, Array]) -> tuple[tuple, None]:
            (old_density, old, _, _), (step, exponent, uniform) = current, move
            # A step past a bound is reflected, which keeps the proposal symmetric.
            point = jnp.stack([old.local_scale.order, jnp.log(old.local_scale.width)]) + step
            point = high - jnp.abs((point - low) % (2 * (high - low)) - (high - low))
            local = old.local_scale._replace(order=point[0], width=jnp.exp(point[1]))
            sizes = [each.gains() ** 2 @ each.power**exponent for each in (old.local_scale, local)]
            scale = old.scale * jnp.where(scale_is_free, jnp.sqrt(sizes[0] / sizes[1]), 1)
            new = old._replace(scale=scale, local_scale=local)
            part = scale**2 * gram(new)
            root = cholesky(rest + part)
            density = log_density(root, scale)
            accept = jnp.log(uniform) < density - old_density
            proposal = density, new, part, root
            return jax.tree.map(lambda *pair: jnp.where(accept, *pair), proposal, current), None

        part = state.scale**2 * gram(state)
        rest, start = given.covariance - part, (log_density(given.root, state.scale), state, part, given.root)
        (_, state, part, root), _ = lax.scan(metropolis, start, (steps, exponent, height))
        return state, given._replace(covariance=rest + part, root=root)

    def start(self, X: Float[np.ndarray, "n p"], rng: np.random.Generator) -> TermState:
        smoothing = Smoothing(np.float64(rng.uniform(1, 2)), np.float64(rng.uniform(2, 8)), None, None)
        return super().start(X, rng)._replace(local_scale=smoothing)

    def with_spectrum(self, state: TermState, scales: Any) -> TermState:
        return state._replace(local_scale=Smoothing(*state.local_scale[:2], *scales))

    def fixed_local_scale(self, statistics: Sites, scales: Any) -> Any:
        return Smoothing(None, None, *scales)

    def sample(self, block: "Block", scale: Any, factors: FactorState) -> TermState:
        import numpyro.distributions as dist

        block.dimensions(cosine=self.size)
        order = block.sample(self.local_sites[0], dist.Uniform(*ORDERS))
        width = block.sample(self.local_sites[1], dist.LogUniform(*WIDTHS))
        local = Smoothing(order, width, block.inputs["spectrum_units"], block.inputs["spectrum_power"])
        return TermState._make(
            [block.shrunk(self.name, scale * self.unit_sd(local, factors), self.dim), scale, local]
        )

    def starting_sites(self, state: TermState, factors: FactorState, rng: np.random.Generator) -> Sites:
        """It has no local scales that zeros could trap, and JAX may not run where the kernel starts."""
        return {}

    def to_sites(self, state: TermState) -> Sites:
        values = state.coefficients, state.scale, *state.local_scale[:2]
        return dict(zip((self.name, self.scale_site, *self.local_sites), values, strict=True))

    def from_sites(self, sites: Sites) -> TermState:
        order, width = (sites[name] for name in self.local_sites)
        return TermState._make(
            [sites[self.name], sites[self.scale_site], Smoothing(order, width, None, None)]
        )
