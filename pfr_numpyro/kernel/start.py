"""A chain's first values: our blocks start near the data, and other sites follow the given strategy."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, PRNGKeyArray

from pfr_numpyro.kernel.blocks import Block
from pfr_numpyro.kernel.graph import quoted
from pfr_numpyro.kernel.plan import Plan, Sweep
from pfr_numpyro.kernel.tracing import Message, Program, Trace, Values

MOST_ATTEMPTS = 100


class Start(NamedTuple):
    """The values, whether each term's density is finite at them, and what each block read from X."""

    z: Values
    finite: dict[str, Bool[Array, ""]]
    statistics: list[Values]


def find_start(key: PRNGKeyArray, program: Program, plan: Plan, strategy: Callable, given: Values) -> Start:
    """Try again while some density is not finite, as NumPyro's own kernels do."""

    def attempt(number: Array | int) -> Start:
        return _attempt(key, number, program, plan, strategy, given)

    if not (plan.nuts or plan.flips):
        return attempt(0)

    def failed(carry: tuple[Array, Start]) -> Array:
        return (carry[0] < MOST_ATTEMPTS) & ~jnp.stack(list(carry[1].finite.values())).all()

    attempt = jax.jit(attempt)
    zero = jnp.zeros((), jnp.int32)
    unset = jax.tree.map(jnp.zeros_like, jax.eval_shape(attempt, zero))
    return lax.while_loop(failed, lambda carry: (carry[0] + 1, attempt(carry[0])), (zero, unset))[1]


def require_finite(finite: Mapping[str, Any]) -> None:
    if bad := [name for name, flags in finite.items() if not np.all(flags)]:
        raise ValueError(
            f"The density of {quoted(bad)} is not finite at the starting point. Check the data "
            "for NaN, which is a missing value only in X and y as they are passed to the model, or give "
            "init_params or another init_strategy."
        )


def _attempt(
    key: PRNGKeyArray, number: Array | int, program: Program, plan: Plan, strategy: Callable, given: Values
) -> Start:
    sweeps = {sweep.block: sweep for sweep in plan.sweeps}
    starts: dict[int, Values] = {}

    def choose(trace: Trace, msg: Message) -> Array | None:
        site = trace.site(msg)
        index = -1 if site is None else trace.blocks.index(site.block)
        if site is None or index not in sweeps or site.role in ("X", "y") or "X" not in site.block.inputs:
            return strategy(msg)
        if index not in starts:
            seed = jnp.append(jax.random.key_data(key), jnp.array([number, index], jnp.uint32))
            starts[index] = _start_on_host(seed, site.block, sweeps[index], plan)
        return starts[index][site.role]

    trace = program.run(given, jax.random.fold_in(key, number), choose=choose)
    z = {name: jnp.asarray(trace.samples[name]["value"], like.dtype) for name, like in plan.latent.items()}
    # The densities take a while to compile, so they are left out where they have nothing to find.
    terms = [] if plan.checked and not given else [name for name in trace.samples if name not in plan.forward]
    statistics = [jax.tree.map(lambda x: jnp.asarray(x, float), block.statistics) for block in trace.blocks]
    return Start(z, {name: jnp.isfinite(trace.log_probability(name)) for name in terms}, statistics)


def _start_on_host(seed: Array, block: Block, sweep: Sweep, plan: Plan) -> Values:
    """Callbacks run outside any ``jax.enable_x64`` block, so only single precision can cross."""
    likes = {
        role: plan.latent[name]
        for role, name in sweep.names.items()
        if name in plan.latent and role not in ("X", "y")
    }

    def start(seed: Array, inputs: Values) -> dict[str, np.ndarray]:
        arrays = {name: np.asarray(value, float) for name, value in inputs.items()}
        sites = sweep.adapter.start(
            arrays, np.random.default_rng(np.asarray(seed)), set(sweep.names) - set(likes)
        )
        return {role: np.asarray(sites[role], np.float32).reshape(like.shape) for role, like in likes.items()}

    values = jax.pure_callback(
        start,
        {role: jax.ShapeDtypeStruct(like.shape, jnp.float32) for role, like in likes.items()},
        seed,
        {name: jnp.asarray(value, jnp.float32) for name, value in block.inputs.items()},
        vmap_method="sequential",
    )
    return {role: values[role].astype(like.dtype) for role, like in likes.items()}
