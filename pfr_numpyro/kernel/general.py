"""The steps that need only the joint density: flips of discrete sites, NUTS and slices for local scales."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Float, PRNGKeyArray
from numpyro.distributions import biject_to
from numpyro.distributions.transforms import AffineTransform, Transform
from numpyro.infer import NUTS
from numpyro.infer.hmc import HMCState
from numpyro.infer.util import ParamInfo, potential_energy

from pfr_numpyro.core.random import open_uniform
from pfr_numpyro.core.sampler import Clock
from pfr_numpyro.core.scales import slice_local_scales
from pfr_numpyro.core.stream import Stream, with_stream
from pfr_numpyro.kernel.adapter import Collapsible
from pfr_numpyro.kernel.blocks import TAG, Site
from pfr_numpyro.kernel.plan import Plan
from pfr_numpyro.kernel.tracing import Message, Program, Trace, Values, in_control_flow, unwrapped
from pfr_numpyro.kernel.whitening import learn_information, unit_length

# Each flip evaluates the density, so a site with more entries than this gets a random share of them.
MOST_FLIPS = 512
PRECISION_MEMORY = 100


class Adaptation(NamedTuple):
    """NUTS's state, the information on each whitened value, and each collapsed response's precision."""

    hmc_state: HMCState | None
    information: Values
    usual_log_precision: Float[Array, " collapsed"]


def slice_scales(stream: Stream, program: Program, plan: Plan, z: Values) -> Values:
    """Local scales given the values that they scale, which complements NUTS's whitened moves."""
    trace, new = program.run(z), {}
    for local, name in plan.slices.items():
        site, high = _site(trace, name), unwrapped(trace.samples[local]["fn"]).high
        unit = site.value * z[local] / site.spread
        new[local] = slice_local_scales(stream, z[local], unit, high)
    return new


class Conditional:
    """The density of the sites of NUTS and of the flips, in NUTS's coordinates, given all the others."""

    def __init__(
        self, key: PRNGKeyArray, program: Program, plan: Plan, z: Values, information: Values
    ) -> None:
        self.program, self.plan, self.information = program, plan, information
        self.given = {name: value for name, value in z.items() if name not in plan.nuts}
        trace = program.run(z)
        self.position = {name: self._unconstrain(trace.samples[name]) for name in plan.nuts}
        self.looped = [name for name in plan.nuts if in_control_flow(trace.samples[name])]
        self.collapsed = [
            (sweep, sweep.adapter.collapse(jax.random.fold_in(key, sweep.block), trace.blocks[sweep.block]))
            for sweep in plan.sweeps
            if sweep.collapsed and isinstance(sweep.adapter, Collapsible)
        ]

    def evaluate(self, position: Values, flipped: Values) -> tuple[Array, Trace]:
        """The potential energy, and the run that gave it."""
        traces, log_jacobians = [], []
        direct = {name: value for name, value in position.items() if name not in self.looped}

        # NumPyro would send each Jacobian through the model's own handlers, which could hide or reweight it.
        def constrain(_: Trace, msg: Message) -> Array | None:
            if (name := msg["name"]) not in direct:
                return None
            transform = self._transform(msg)
            value = transform(direct[name])
            log_jacobians.append(transform.log_abs_det_jacobian(direct[name], value).sum())
            return value

        def model() -> None:
            traces.append(self.program.run(self.given | flipped, choose=constrain, dropped=self.plan.dropped))

        energy = potential_energy(model, (), {}, {name: position[name] for name in self.looped})
        energy -= sum(log_jacobians)
        for sweep, response in self.collapsed:
            energy -= response.log_density(traces[0].blocks[sweep.block])
        return jnp.asarray(energy), traces[0]

    def finish(self, key: PRNGKeyArray, trace: Trace) -> Values:
        """The sites' values in that run, and a fresh draw of whatever was integrated out."""
        new = {name: trace.samples[name]["value"] for name in (*self.plan.nuts, *self.plan.flips)}
        for sweep, response in self.collapsed:
            draw_key = jax.random.fold_in(key, sweep.block)
            drawn = with_stream(response.draw_coefficients, draw_key, trace.blocks[sweep.block])
            new |= {sweep.names[role]: value for role, value in drawn.items()}
        return new

    def _transform(self, msg: Message) -> Transform:
        if msg["name"] in self.information:
            return AffineTransform(0.0, unit_length(msg["infer"][TAG], self.information[msg["name"]]))
        return biject_to(msg["fn"].support)

    def _unconstrain(self, msg: Message) -> Array:
        """A value that has rounded onto its bound comes back from just inside it."""
        edge = -jnp.log(jnp.finfo(jnp.result_type(float)).eps)
        return jnp.nan_to_num(self._transform(msg).inv(msg["value"]), nan=jnp.nan, neginf=-edge, posinf=edge)


def flip_sites(key: PRNGKeyArray, conditional: Conditional) -> Values:
    """A Metropolis step to another value for each discrete entry in turn, from a random first one."""
    flips, given = conditional.plan.flips, conditional.given
    flat, unflatten = ravel_pytree({name: given[name] for name in flips})
    levels = ravel_pytree({name: jnp.full_like(given[name], count) for name, count in flips.items()})[0]
    heights, sizes = open_uniform(key, (2, min(flat.size, MOST_FLIPS) + 1))
    places = ((sizes[0] * flat.size).astype(int) + jnp.arange(len(sizes))) % flat.size
    # The first pass flips nothing, and so evaluates the current point without more code to compile.
    shifts = jnp.ceil(sizes * (levels[places] - 1)).astype(flat.dtype).at[0].set(0)

    def metropolis(current: tuple[Array, Array], move: tuple[Array, ...]) -> tuple[tuple[Array, Array], None]:
        (values, energy), (place, shift, height) = current, move
        proposal = values.at[place].set((values[place] + shift) % levels[place])
        new_energy = conditional.evaluate(conditional.position, unflatten(proposal))[0]
        # Barker's rule, since a flip that is always accepted would make the chain periodic.
        accept = jnp.log(height / (1 - height)) < energy - new_energy
        return (jnp.where(accept, proposal, values), jnp.where(accept, new_energy, energy)), None

    start = flat, jnp.array(jnp.inf, float)
    return unflatten(lax.scan(metropolis, start, (places, shifts, heights))[0][0])


def start_adaptation(plan: Plan, num_warmup: int, options: Mapping[str, Any], position: Values) -> Adaptation:
    """``position`` gives only the shapes, since each iteration computes its own position and energy."""
    information = {name: jnp.zeros(plan.latent[name].shape) for name in plan.whitened}
    hmc_state = None
    if plan.nuts:
        hmc_state = _without_keys(_nuts(lambda _: jnp.zeros(()), position, num_warmup, options)[1])
    return Adaptation(hmc_state, information, jnp.zeros(sum(sweep.collapsed for sweep in plan.sweeps)))


def general_step(
    key: PRNGKeyArray,
    program: Program,
    plan: Plan,
    z: Values,
    adaptation: Adaptation,
    clock: Clock,
    options: Mapping[str, Any],
) -> tuple[Values, Adaptation]:
    """Flips, then one NUTS transition. ``clock.num_warmup`` must be a plain integer."""
    collapse_key, flip_key, nuts_key, finish_key = jax.random.split(key, 4)
    hmc_state, information, usual = adaptation
    conditional = Conditional(collapse_key, program, plan, z, information)
    flipped = flip_sites(flip_key, conditional) if plan.flips else {}
    if hmc_state is None:
        return conditional.finish(finish_key, conditional.evaluate({}, flipped)[1]), adaptation

    # A sweep that lowers σ narrows NUTS's target, so its step shrinks to match. That is exact, since
    # the precision depends on no site that NUTS moves.
    excess = jnp.array([response.log_precision for _, response in conditional.collapsed]) - usual
    usual += jnp.where(clock.warming_up, excess / jnp.minimum(clock.sweep + 1, PRECISION_MEMORY), 0)
    potential = jax.jit(lambda position: conditional.evaluate(position, flipped)[0])
    start = hmc_state._replace(z=conditional.position, rng_key=nuts_key)
    end = _transition(start, potential, jnp.exp(-excess.max(initial=0) / 2), clock, options)

    trace = conditional.evaluate(end.z, flipped)[1]
    information = {
        name: learn_information(_site(trace, name), each, end.z[name], end.z_grad[name], clock)
        for name, each in information.items()
    }
    return conditional.finish(finish_key, trace), Adaptation(end, information, usual)


def _transition(
    state: HMCState, potential: Callable, shrink: Array, clock: Clock, options: Mapping[str, Any]
) -> HMCState:
    """NUTS from a fresh energy and gradient, with its step multiplied by ``shrink`` for this once."""
    energy, gradient = jax.value_and_grad(potential)(state.z)
    size = state.adapt_state.step_size
    adapt_state = state.adapt_state._replace(step_size=shrink * size)
    state = state._replace(potential_energy=energy, z_grad=gradient, adapt_state=adapt_state)
    state = _nuts(potential, state.z, int(clock.num_warmup), options)[0].sample(state, (), {})
    size = jnp.where(clock.warming_up & options["adapt_step_size"], state.adapt_state.step_size, size)
    return _without_keys(state._replace(adapt_state=state.adapt_state._replace(step_size=size)))


def _nuts(
    potential: Callable, like: Values, num_warmup: int, options: Mapping[str, Any]
) -> tuple[NUTS, HMCState]:
    kernel, zeros = NUTS(potential_fn=potential, **options), jax.tree.map(jnp.zeros_like, like)
    return kernel, kernel.init(jax.random.key(0), num_warmup, ParamInfo(zeros, jnp.zeros(()), zeros))


def _without_keys(state: HMCState) -> HMCState:
    """NUTS gets a fresh key at each iteration, so the kernel's own is the only one to keep."""
    return state._replace(
        rng_key=None,
        energy=jnp.asarray(state.energy, float),
        adapt_state=state.adapt_state._replace(rng_key=None),
    )


def _site(trace: Trace, name: str) -> Site:
    site = trace.site(trace.samples[name])
    assert site is not None
    return site
