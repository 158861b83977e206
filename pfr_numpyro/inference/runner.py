"""The chain runner: one compiled program per shape, run in chunks, on every core."""

import math
import operator
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Int
from joblib import cpu_count
from threadpoolctl import threadpool_limits
from tqdm.auto import tqdm

from pfr_numpyro.errors import SamplingError
from pfr_numpyro.inference.memory import require_memory
from pfr_numpyro.inference.mesh import Layout, fetch
from pfr_numpyro.sweeps.protocol import Clock, Sampler
from pfr_numpyro.updates.random import fast_key

CHUNK_DRAWS = 25


@dataclass(frozen=True)
class Schedule:
    """How long each chain runs, and what is kept.

    A chain makes ``num_warmup`` sweeps, then ``num_samples`` draws that are ``thinning`` sweeps apart.
    About ``num_snapshots`` evenly spaced draws also keep the sampler's large arrays.
    """

    num_warmup: int
    num_samples: int
    thinning: int = 1
    num_snapshots: int = 0

    @property
    def snapshot_draws(self) -> range:
        """The draws that have a snapshot."""
        if not (self.num_snapshots and self.num_samples):
            return range(0)
        spacing = -(-self.num_samples // self.num_snapshots)
        return range(spacing - 1, self.num_samples, spacing)

    def chunks(self) -> Iterator["Chunk"]:
        """The run in order, cut so that each snapshot falls on the end of a chunk."""
        for start in range(0, self.num_warmup, CHUNK_DRAWS):
            yield Chunk(start, min(CHUNK_DRAWS, self.num_warmup - start), range(0))
        start = 0
        for stop in range(1, self.num_samples + 1):
            if stop - start == CHUNK_DRAWS or stop - 1 in self.snapshot_draws or stop == self.num_samples:
                first_sweep = self.num_warmup + start * self.thinning
                yield Chunk(first_sweep, (stop - start) * self.thinning, range(start, stop))
                start = stop


class Chunk(NamedTuple):
    """One call of the compiled program, and the draws that it yields."""

    first_sweep: int
    num_sweeps: int
    draws: range


class Run(NamedTuple):
    """Draws as (chain, draw, ...), snapshots as (chain, snapshot, ...), and each chain's last state."""

    draws: dict[str, np.ndarray]
    snapshots: dict[str, np.ndarray]
    states: list[Any]


@contextmanager
def numerics(dtype: str) -> Iterator[None]:
    """Compute in ``dtype`` with full-precision products, in this thread and block only."""
    with jax.enable_x64(dtype == "float64"), jax.default_matmul_precision("highest"):
        yield


def _advance(
    sampler: Sampler, key_data: Array, state: Any, data: Any, counts: Int[Array, "4"]
) -> tuple[Any, dict[str, Array], dict[str, Array]]:
    """Run one chunk. A sweep's key depends on its index alone, so chunking never changes a draw."""
    first_sweep, num_sweeps, thinning, num_warmup = counts
    key = fast_key(key_data)

    def step(index: Array, carry: tuple[Any, dict[str, Array]]) -> tuple[Any, dict[str, Array]]:
        state, kept = carry
        clock = Clock(first_sweep + index, num_warmup)
        state = sampler.sweep(jax.random.fold_in(key, clock.sweep), state, data, clock)
        draw = sampler.record(state, data)
        return state, {name: kept[name].at[index // thinning].set(draw[name]) for name in kept}

    shapes = jax.eval_shape(sampler.record, state, data)
    empty = {name: jnp.zeros((CHUNK_DRAWS, *like.shape), like.dtype) for name, like in shapes.items()}
    state, kept = lax.fori_loop(0, num_sweeps, step, (state, empty))
    return state, kept, sampler.snapshot(state, data)


@partial(jax.jit, static_argnums=0)
def advance(sampler: Sampler, keys: Array, states: Any, data: Any, counts: Int[Array, "4"]) -> Any:
    """Run one chunk of a group of chains, which is vectorised if it has more than one."""
    if len(keys) > 1:
        return jax.vmap(partial(_advance, sampler), (0, 0, None, None))(keys, states, data, counts)
    result = _advance(sampler, keys[0], jax.tree.map(lambda leaf: leaf[0], states), data, counts)
    return jax.tree.map(lambda leaf: leaf[None], result)


def run_chains(
    sampler: Sampler,
    data: Any,
    states: Sequence[Any],
    seed: np.random.SeedSequence,
    schedule: Schedule,
    *,
    progress_bar: bool | None = None,
    vectorize: bool | None = None,
    layout: Layout | None = None,
) -> Run:
    """Run one chain from each of ``states``, in the precision of the surrounding ``numerics`` block.

    On a CPU the chains run on a thread each, as far as there are cores; on an accelerator they are
    vectorised. ``progress_bar=None`` shows a bar in terminals and notebooks only.

    With a ``layout`` the data and states are split over its mesh, and groups of chains take turns, so
    that all devices meet the collectives in one order. Every process then gets the whole run.
    """
    data = jax.tree.map(jnp.asarray, data) if layout is None else layout.place_data(data)
    dtype = jnp.result_type(float).name
    if vectorize is None:
        vectorize = jnp.zeros(()).device.platform != "cpu"
    chains = range(len(states))
    groups = [chains] if vectorize else [chains[chain : chain + 1] for chain in chains]
    keys = seed.generate_state(2 * len(chains)).reshape(-1, 2)
    run = _allocate(sampler, data, states, schedule)
    cancelled = threading.Event()

    def run_group(group: range) -> None:
        rows = slice(group.start, group.stop)
        state = jax.tree.map(lambda *leaves: np.stack(leaves), *states[rows])
        with numerics(dtype):
            if layout is not None:
                state = layout.place_states(state)
            for chunk in schedule.chunks():
                if cancelled.is_set():
                    return
                counts = [chunk.first_sweep, chunk.num_sweeps, schedule.thinning, schedule.num_warmup]
                state, kept, snapshot = advance(sampler, keys[rows], state, data, np.int32(counts))
                _store(run, rows, chunk, schedule, fetch(kept), snapshot)
                bar.update(chunk.num_sweeps * len(group))
            state = fetch(state)
        run.states[rows] = [jax.tree.map(operator.itemgetter(row), state) for row in range(len(group))]

    total = len(chains) * (schedule.num_warmup + schedule.num_samples * schedule.thinning)
    workers = min(len(groups), cpu_count()) if layout is None else 1
    with (
        tqdm(total=total, unit="sweep", disable=None if progress_bar is None else not progress_bar) as bar,
        threadpool_limits(max(1, cpu_count() // workers), "blas"),
        ThreadPoolExecutor(workers) as pool,
    ):
        try:
            for finished in as_completed([pool.submit(run_group, group) for group in groups]):
                finished.result()
        finally:
            cancelled.set()
    return run


def _allocate(sampler: Sampler, data: Any, states: Sequence[Any], schedule: Schedule) -> Run:
    """Make room for the whole run, or refuse it."""
    counts = ((sampler.record, schedule.num_samples), (sampler.snapshot, len(schedule.snapshot_draws)))
    layouts = [
        {
            name: ((len(states), count, *like.shape), like.dtype)
            for name, like in jax.eval_shape(keep, states[0], data).items()
        }
        for keep, count in counts
    ]
    size = sum(math.prod(shape) * dtype.itemsize for layout in layouts for shape, dtype in layout.values())
    require_memory(size, "Keeping these draws", "Lower num_samples or num_chains, and raise thinning.")
    draws, snapshots = ({name: np.empty(*spec) for name, spec in layout.items()} for layout in layouts)
    return Run(draws, snapshots, list(states))


def _store(
    run: Run,
    rows: slice,
    chunk: Chunk,
    schedule: Schedule,
    kept: dict[str, np.ndarray],
    snapshot: dict[str, Array],
) -> None:
    """Check a chunk's output, and copy what the schedule keeps into the run."""
    for name, values in kept.items():
        if not np.isfinite(values).all():
            raise SamplingError(
                f"A chain reached a non-finite {name} by sweep {chunk.first_sweep + chunk.num_sweeps}. "
                'Use dtype="float64" and prior="default", and look for columns that nearly repeat.'
            )
        run.draws[name][rows, chunk.draws.start : chunk.draws.stop] = values[:, : len(chunk.draws)]
    if chunk.draws and chunk.draws[-1] in schedule.snapshot_draws:
        for name, values in fetch(snapshot).items():
            run.snapshots[name][rows, schedule.snapshot_draws.index(chunk.draws[-1])] = values
