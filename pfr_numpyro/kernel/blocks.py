"""One call of a model function: its sites, its plates, and what ``GibbsWithinHMC`` needs to know of it."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.primitives import Messenger, apply_stack

from pfr_numpyro.core.scales import ScalePrior
from pfr_numpyro.kernel.distributions import BetaPrimeScale

ANNOUNCEMENT = "pfr_block"
ZERO_MEAN_NORMAL = partial(dist.Normal, 0.0)
TAG = "pfr_site"
# NumPyro's NUTS and automatic guides refuse a discrete site with this mark, and quote it.
NEEDS_OUR_KERNEL = "a point mass: use MCMC(pfr_numpyro.GibbsWithinHMC(model))"


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


@dataclass(eq=False)
class Site:
    """A sample statement as the model function made it, before any handler changed it.

    A shrunk site also has its scale ``spread``, the role of the half-Cauchy
    ``local_scale`` in proportion to that, and which entries are ``included`` beside a point mass.
    """

    block: "Block"
    role: str
    fn: dist.Distribution
    spread: Any = None
    local_scale: str | None = None
    included: Any = 1
    value: Any = None


@dataclass(eq=False)
class Block:
    """Makes the sites of one call. A site's role is its name without any scope.

    ``adapter`` is the class that joins the block to its sweep, from ``settings`` and ``inputs``. ``facts``
    were read from the data's values. The kernel fills them in when the block announces itself.
    """

    adapter: Any = None
    centered: bool = True
    settings: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, Any] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)
    sites: dict[str, Site] = field(default_factory=dict)
    plates: dict[str, numpyro.plate] = field(default_factory=dict)
    scoped_names: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        apply_stack({"type": ANNOUNCEMENT, "value": self})
        # Predictive is known by the mask that it puts on the whole model.
        self.predicting = numpyro.get_mask() is False

    @property
    def values(self) -> dict[str, Any]:
        return {role: site.value for role, site in self.sites.items()}

    @property
    def statistics(self) -> dict[str, Any]:
        """The facts that are real numbers. The others are integers, which shape the model."""
        return {name: fact for name, fact in self.facts.items() if not isinstance(fact, Integral | np.bool_)}

    def with_arrays(
        self, values: dict[str, Any], inputs: dict[str, Any], statistics: dict[str, Any]
    ) -> "Block":
        block = copy.copy(self)
        block.sites = {role: replace(site, value=values[role]) for role, site in self.sites.items()}
        block.inputs, block.facts = inputs, self.facts | statistics
        return block

    def fact(self, name: str, read: Callable[[], Any]) -> Any:
        """Something read from the data's values, which the kernel reads once and then remembers."""
        if name not in self.facts:
            self.facts[name] = read()
        return self.facts[name]

    def statistic(self, name: str, compute: Callable[[np.ndarray], Any], shape: tuple[int, ...]) -> Any:
        """A fact that NumPy computes from X, even if X is traced.

        Where X is known, an array is not taken from the kernel's state, which is traced. So what follows
        from the array can be computed once, outside the loop.
        """
        X = self.inputs["X"]
        if shape and not is_traced(X) and is_traced(self.facts.get(name)):
            del self.facts[name]

        def on_host(values: np.ndarray) -> np.ndarray:
            return np.asarray(compute(np.asarray(values, float)), np.float32)

        def read() -> Any:
            if not is_traced(X):
                return np.asarray(compute(X), float)
            # Callbacks run outside any jax.enable_x64 block, so only single precision can cross.
            values = jax.lax.stop_gradient(X).astype(jnp.float32)
            like = jax.ShapeDtypeStruct(shape, jnp.float32)
            return jax.pure_callback(on_host, like, values, vmap_method="sequential").astype(float)

        return self.fact(name, read)

    def dimensions(self, **sizes: int) -> None:
        """Name the axes that later sites use."""
        for name, size in sizes.items():
            with _LastMessage() as last:
                self.plates[name] = numpyro.plate(name, size)
            self.scoped_names[name] = last.message["name"]
            if outer := [frame.name for frame in last.message["cond_indep_stack"]]:
                raise ValueError(
                    f"pfr_numpyro's model functions make their own plates, so they cannot run inside the "
                    f"plate {outer[0]!r}. For several copies, call one in a loop under handlers.scope."
                )

    def follow_draws(self, **sizes: int) -> None:
        """Under ``Predictive``, take the sizes that the posterior draws turn out to have."""
        if self.predicting:
            self.dimensions(**sizes)

    def sample(self, role: str, fn: dist.Distribution, *dims: str, obs: Any = None, **notes: Any) -> Any:
        """The first of ``dims`` is a plate, unless ``fn`` ties its entries. The rest are event axes."""
        shape, batch_rank = tuple(self.plates[name].size for name in dims), max(len(dims) - fn.event_dim, 0)
        plated = min(batch_rank, 1)
        fn = fn.expand(shape[:batch_rank]).to_event(batch_rank - plated)
        site = self.sites[role] = Site(self, role, fn, **notes)
        infer: dict[str, Any] = {TAG: site, "event_dims": [self.scoped_names[name] for name in dims[plated:]]}
        if fn.support.is_discrete and obs is None:
            infer["enumerate"] = NEEDS_OUR_KERNEL
        with self._plate(dims[:plated]):
            site.value = numpyro.sample(role, fn, obs=obs, infer=infer)
        if obs is None and not fn.support.is_discrete and jnp.result_type(site.value).kind in "iu":
            site.value = jnp.asarray(site.value, float)  # A handler fixed it at whole numbers.
        if shape and not jnp.ndim(site.value):
            return jnp.broadcast_to(site.value, shape)
        return site.value

    def scale(self, role: str, prior: ScalePrior | None, *dims: str) -> Any:
        """A scale, which is one and no site if it has no prior."""
        return 1.0 if prior is None else self.sample(role, BetaPrimeScale(*prior), *dims)

    def shrunk(
        self,
        role: str,
        spread: Any,
        *dims: str,
        law: Callable = ZERO_MEAN_NORMAL,
        unit: Any = 1.0,
        **notes: Any,
    ) -> Any:
        """Values from ``law(spread * unit)``, a scale family about zero. ``spread`` is itself unknown.

        ``unit`` stays inside the non-centred site too, so that ``Predictive`` on new rows does not need it.
        """
        if not self.centered:
            return self.record(role, spread * self.sample(f"{role}_unit", law(unit), *dims), *dims)
        return self.sample(role, law(spread * unit), *dims, spread=spread * unit, **notes)

    def point_mass(self, role: str, rate: Any, spread: Any, *dims: str, **notes: Any) -> Any:
        """A normal slab times an indicator, which has the probability or the distribution ``rate``."""
        fn = rate if isinstance(rate, dist.Distribution) else dist.Bernoulli(rate)
        included = self.sample(f"{role}_included", fn, *dims)
        return included * self.shrunk(f"{role}_slab", spread, *dims, included=included, **notes)

    def record(self, role: str, value: Any, *dims: str) -> Any:
        """A deterministic site."""
        with _EventDimensions([self.scoped_names[name] for name in dims[1:]]), self._plate(dims):
            return numpyro.deterministic(role, value)

    def _plate(self, dims: tuple[str, ...]) -> AbstractContextManager:
        return self.plates[dims[0]] if dims else nullcontext()


class _LastMessage(Messenger):
    def __enter__(self) -> "_LastMessage":
        super().__enter__()
        return self

    def postprocess_message(self, msg: dict[str, Any]) -> None:
        self.message = msg


class _EventDimensions(Messenger):
    """Names a deterministic site's trailing axes for ArviZ."""

    def __init__(self, names: list[str]) -> None:
        super().__init__()
        self.names = names

    def process_message(self, msg: dict[str, Any]) -> None:
        msg["infer"] = {"event_dims": self.names}
