"""The NumPyro kernel."""

import textwrap
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int, PRNGKeyArray
from numpyro.distributions import biject_to
from numpyro.infer import init_to_uniform
from numpyro.infer.hmc import HMCState
from numpyro.infer.mcmc import MCMCKernel
from numpyro.util import is_prng_key

from pfr_numpyro.core.random import fast_key
from pfr_numpyro.core.sampler import Clock
from pfr_numpyro.core.stream import with_stream
from pfr_numpyro.kernel import general
from pfr_numpyro.kernel.arguments import is_traced
from pfr_numpyro.kernel.plan import Layout, Plan, make_plan
from pfr_numpyro.kernel.start import find_start, require_finite
from pfr_numpyro.kernel.tracing import Program, Values
from pfr_numpyro.run.runner import numerics


class GibbsWithinHMCState(NamedTuple):
    """``z`` holds every latent site's value, as the model sees it. Without a NUTS step ``hmc_state`` is None.

    ``statistics`` are what was read from the data when the chain started, such as the noise floors.
    ``potential_energy`` is the model's negative log joint density at ``z``, from the first iteration on.
    """

    i: Int[Array, "*chain"]
    z: Values
    diverging: Bool[Array, "*chain"]
    num_steps: Int[Array, "*chain"]
    accept_prob: Float[Array, "*chain"]
    potential_energy: Float[Array, "*chain"]
    hmc_state: HMCState | None
    information: Values
    usual_log_precision: Float[Array, "*chain collapsed"]
    tuning: list[Any]
    statistics: list[Values]
    layout: Layout
    rng_key: PRNGKeyArray


class GibbsWithinHMC(MCMCKernel):
    """Gibbs, slice and point-mass steps on the sites of ``pfr_numpyro.models``, and NUTS on the rest.

    A Gibbs step is used only where it is exact for the whole model. A site on which a user's own term
    depends goes to NUTS instead, and one that no step can sample is refused at ``init``.

    Parameters
    ----------
    model
        A NumPyro model: one of ``pfr_numpyro.models``, or a function that calls them.
    step_size, target_accept_prob, max_tree_depth, dense_mass, adapt_step_size, adapt_mass_matrix
        As in ``numpyro.infer.NUTS``.
    init_strategy
        How the user's own sites start. The model functions' sites start near the data, and
        ``MCMC.run(init_params=...)`` sets any site to a value as the model sees it.
    """

    sample_field = "z"
    default_fields = ("z", "diverging")

    def __init__(
        self,
        model: Callable,
        *,
        step_size: float = 1.0,
        target_accept_prob: float = 0.8,
        max_tree_depth: int | tuple[int, int] = 10,
        dense_mass: bool | list[tuple[str, ...]] = False,
        adapt_step_size: bool = True,
        adapt_mass_matrix: bool = True,
        init_strategy: Callable = init_to_uniform,
    ) -> None:
        if not callable(model):
            raise TypeError(f"model must be a NumPyro model function, not {type(model).__name__}.")
        self.model, self._init_strategy, self._max_tree_depth = model, init_strategy, max_tree_depth
        self._options = {
            "step_size": step_size,
            "target_accept_prob": target_accept_prob,
            "max_tree_depth": max_tree_depth,
            "dense_mass": dense_mass,
            "adapt_step_size": adapt_step_size,
            "adapt_mass_matrix": adapt_mass_matrix,
        }
        self._plan: Plan | None = None
        self._num_warmup = 0

    def steps(self, *args: Any, **kwargs: Any) -> dict[str, list[str]]:
        """The latent sites that each kind of step would sample, for these arguments of the model."""
        return make_plan(Program(self.model, args, kwargs)).steps

    def print_steps(self, *args: Any, **kwargs: Any) -> None:
        """Print ``steps``, and why any of our sites has no Gibbs step."""
        plan = make_plan(Program(self.model, args, kwargs))
        for step, names in plan.steps.items():
            print(
                textwrap.fill(", ".join(names), 100, initial_indent=f"{step:<12}", subsequent_indent=" " * 12)
            )
        for note in plan.notes:
            print(textwrap.fill(note, 100))

    def init(
        self,
        rng_key: PRNGKeyArray,
        num_warmup: int,
        init_params: Mapping[str, Any] | None = None,
        model_args: tuple = (),
        model_kwargs: Mapping[str, Any] | None = None,
    ) -> GibbsWithinHMCState:
        plan = make_plan(Program(self.model, model_args, model_kwargs or {}))
        self._plan, self._num_warmup = plan, num_warmup
        program = Program(self.model, model_args, model_kwargs or {}, plan.facts)
        chains = () if is_prng_key(rng_key) else (len(rng_key),)
        given = _checked_values(init_params or {}, plan, chains)
        start = partial(self._start, program, plan)
        state, finite = jax.jit(jax.vmap(start) if chains else start)(rng_key, given)
        if finite and is_traced(state.i):
            jax.debug.callback(require_finite, finite)
        else:
            require_finite(finite)
        return state

    def sample(
        self,
        state: GibbsWithinHMCState,
        model_args: tuple = (),
        model_kwargs: Mapping[str, Any] | None = None,
    ) -> GibbsWithinHMCState:
        step = partial(self._step, model_args, model_kwargs or {})
        with numerics(jnp.result_type(float).name):
            return jax.vmap(step)(state) if jnp.ndim(state.i) else step(state)

    def postprocess_fn(
        self, model_args: tuple, model_kwargs: Mapping[str, Any] | None
    ) -> Callable[[Values], Values]:
        """Adds the deterministic sites."""
        plan = self._planned()
        program = Program(self.model, model_args, model_kwargs or {}, plan.facts)

        @jax.jit
        def deterministic(z: Values) -> Values:
            _require_fit(_shapes(z) == _shapes(plan.latent))
            with numerics(jnp.result_type(float).name):
                trace = program.run(z)
            _require_fit(set(trace.samples) - trace.fixed == set(z))
            return trace.deterministic

        return lambda z: z | deterministic(z)

    def get_diagnostics_str(self, state: GibbsWithinHMCState) -> str:
        if state.hmc_state is None:
            return ""
        size, acceptance = state.hmc_state.adapt_state.step_size, state.hmc_state.mean_accept_prob
        return f"{state.num_steps} steps of size {size:.2e}. acc. prob={acceptance:.2f}"

    def _planned(self) -> Plan:
        if self._plan is None:
            raise RuntimeError("Call init first, or run the kernel through numpyro.infer.MCMC.")
        return self._plan

    def _start(
        self, program: Program, plan: Plan, key: PRNGKeyArray, given: Values
    ) -> tuple[GibbsWithinHMCState, Values]:
        z, finite, statistics = find_start(key, program, plan, self._init_strategy, given)
        samples = program.run(z).samples if plan.nuts else {}
        position = {name: biject_to(samples[name]["fn"].support).inv(z[name]) for name in plan.nuts}
        adaptation = general.start_adaptation(plan, self._num_warmup, self._options, position)
        tuning = [sweep.adapter.untuned() for sweep in plan.sweeps]
        zero = jnp.zeros((), jnp.int32)
        state = GibbsWithinHMCState(
            zero,
            z,
            jnp.zeros((), bool),
            zero,
            jnp.ones(()),
            jnp.zeros(()),
            *adaptation,
            tuning,
            statistics,
            plan.layout,
            key,
        )
        return state, finite

    def _step(
        self, args: tuple, kwargs: Mapping[str, Any], state: GibbsWithinHMCState
    ) -> GibbsWithinHMCState:
        plan = self._planned()
        _require_fit(_shapes(state.z) == _shapes(plan.latent) and state.layout == plan.layout)
        facts = [facts | statistics for facts, statistics in zip(plan.facts, state.statistics, strict=True)]
        program, z = Program(self.model, args, kwargs, facts), dict(state.z)
        clock = Clock(state.i, self._num_warmup)  # type: ignore[arg-type]
        # The key stays as it is, and each iteration derives its own from its number.
        slice_key, general_key, forward_key, *sweep_keys = jax.random.split(
            jax.random.fold_in(fast_key(state.rng_key), state.i), 3 + len(plan.sweeps)
        )

        def update(new: Values) -> None:
            z.update({name: jnp.asarray(value, z[name].dtype) for name, value in new.items()})

        tuning = []
        for sweep, key, tuned in zip(plan.sweeps, sweep_keys, state.tuning, strict=True):
            moved, tuned = sweep.adapter.sweep(key, program.run(z).blocks[sweep.block], tuned, clock)
            update({sweep.names[role]: value for role, value in moved.items() if role in sweep.names})
            tuning.append(tuned)
        if plan.slices:
            update(with_stream(general.slice_scales, slice_key, program, plan, z))
        adaptation = general.Adaptation(state.hmc_state, state.information, state.usual_log_precision)
        if plan.nuts or plan.flips:
            moved, adaptation = general.general_step(
                general_key, program, plan, z, adaptation, clock, self._options
            )
            update(moved)
        if plan.forward:
            # Some of JAX's samplers, such as the Poisson, take only this generator.
            key = jax.random.wrap_key_data(jax.random.key_data(forward_key), impl="threefry2x32")
            drawn = program.run({name: z[name] for name in z if name not in plan.forward}, key).samples
            update({name: drawn[name]["value"] for name in plan.forward})

        trace = program.run(z)
        energy = -sum(map(trace.log_probability, trace.samples), jnp.zeros_like(state.potential_energy))
        state = state._replace(
            i=state.i + 1, z=z, potential_energy=energy, tuning=tuning, **adaptation._asdict()
        )
        if (hmc := adaptation.hmc_state) is None:
            return state
        return state._replace(
            diverging=hmc.diverging, num_steps=hmc.num_steps.astype(jnp.int32), accept_prob=hmc.accept_prob
        )


def _shapes(arrays: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in arrays.items()}


def _require_fit(fits: bool) -> None:
    if not fits:
        raise ValueError("This state belongs to another model, or to data with other shapes or gaps.")


def _checked_values(values: Mapping[str, Any], plan: Plan, chains: tuple[int, ...]) -> Values:
    for name, value in values.items():
        if name not in plan.latent:
            raise ValueError(
                f"init_params names {name!r}, which is no latent site. They are {list(plan.latent)}."
            )
        if np.shape(value) != (wanted := chains + plan.latent[name].shape):
            raise ValueError(f"init_params[{name!r}] must have shape {wanted}, not {np.shape(value)}.")
    return {name: jnp.asarray(value, plan.latent[name].dtype) for name, value in values.items()}
