"""The chain runner: one compiled program per shape, run in chunks, on every core."""

import itertools
import math
import operator
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Int
from joblib import cpu_count
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from pfr_numpyro.core.random import fast_key
from pfr_numpyro.core.sampler import Clock, Sampler
from pfr_numpyro.errors import SamplingError
from pfr_numpyro.run.mesh import Layout, fetch, from_first_process
from pfr_numpyro.run.programs import make_room
from pfr_numpyro.run.schedule import CHUNK_DRAWS, Chunk, Schedule
from pfr_numpyro.run.stores import Job, Store, store_factory
from pfr_numpyro.run.watch import Watch


class Run(NamedTuple):
    """Draws as (chain, draw, ...), snapshots as (chain, snapshot, ...), and each chain's last state.

    ``seconds`` is about how long the draws took, without the warm-up.
    """

    draws: dict[str, np.ndarray]
    snapshots: dict[str, np.ndarray]
    snapshot_draws: Int[np.ndarray, " _"]
    states: list[Any]
    seconds: float

    @property
    def num_draws(self) -> int:
        return next(iter(self.draws.values())).shape[1]


class Ending(NamedTuple):
    """A group's last states, the draws that each chain made, and how long each of their sweeps took."""

    states: list[Any]
    num_draws: int
    seconds_a_sweep: float


@contextmanager
def numerics(dtype: str) -> Iterator[None]:
    """Compute in ``dtype`` with full-precision products, in this thread and block only."""
    with jax.enable_x64(dtype == "float64"), full_precision():
        yield


@contextmanager
def full_precision() -> Iterator[None]:
    """Keep every digit of matrix products, within a block or a decorated function."""
    # Only an accelerator's float32 products lose digits. On a CPU, asking for more precision gains
    # none, and makes matrix-vector products ten times slower.
    reduced = jnp.result_type(float) == jnp.float32 and jax.default_backend() != "cpu"
    with jax.default_matmul_precision("highest" if reduced else None):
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
        # Other sweeps write zeros, which the next kept one replaces. Warm-up records each chunk's last.
        due = (index + 1 == num_sweeps) | (~clock.warming_up & ((index + 1) % thinning == 0))
        draw = lax.cond(due, sampler.record, lambda *_: jax.tree.map(jnp.zeros_like, shapes), state, data)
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


def make_job(
    sampler: Sampler,
    data: Any,
    states: Sequence[Any],
    seed: np.random.SeedSequence,
    schedule: Schedule,
    *,
    vectorize: bool | None = None,
    layout: Layout | None = None,
) -> Job:
    """One chain from each of ``states``, in the precision of the surrounding ``numerics`` block.

    On a CPU the chains run on a thread each, as far as there are cores; on an accelerator they are
    vectorised. With a ``layout`` the data and states are split over its mesh, and groups of chains take
    turns, so that all devices meet the collectives in one order.
    """
    data = jax.tree.map(jnp.asarray, data) if layout is None else layout.place_data(data)
    device = jax.device_put(np.int32(0)).device
    if vectorize is None:
        vectorize = device.platform != "cpu"
    chains = range(len(states))
    groups = [chains] if vectorize else [chains[chain : chain + 1] for chain in chains]
    kept = {
        (part, name): jax.ShapeDtypeStruct((len(chains), 0, *like.shape), like.dtype)
        for part, keep in (("draws", sampler.record), ("snapshots", sampler.snapshot))
        for name, like in jax.eval_shape(keep, states[0], data).items()
    }
    dtype, no_keys = jnp.result_type(float).name, np.zeros((len(chains), 2), np.uint32)
    job = Job(sampler, data, states, no_keys, schedule, groups, layout, kept, dtype, device)
    return continued(job, states, seed, schedule)


def continued(job: Job, states: Sequence[Any], seed: np.random.SeedSequence, schedule: Schedule) -> Job:
    """The same chains on the same data, from other states."""
    counts = {"draws": schedule.num_samples, "snapshots": len(schedule.snapshot_draws)}
    kept = {
        key: jax.ShapeDtypeStruct((len(states), counts[key[0]], *like.shape[2:]), like.dtype)
        for key, like in job.kept.items()
    }
    keys = seed.generate_state(2 * len(states)).reshape(-1, 2)
    return job._replace(states=states, keys=keys, schedule=schedule, kept=kept)


def run_chains(job: Job, watch: Watch | None = None) -> Run:
    """Every process gets the whole run. At the ``watch``'s deadline it ends with what all chains have.

    Within a ``checkpoints`` block the run resumes from disk, and its arrays are read-only maps of files.
    """
    with numerics(job.dtype):
        make_room(advance, job.sampler, (job.data, job.states[0], job.keys[: len(job.groups[0])]))
    watch = watch or Watch(progress_bar=False)
    with closing(store_factory.get()(job)) as store:
        workers = count_workers(job, timed=watch.deadline < math.inf)
        endings = _run_groups(job, store, watch, workers)
        arrays = store.arrays()
    count = min(ending.num_draws for ending in endings)
    places = np.array([draw for draw in job.schedule.snapshot_draws if draw < count], int)
    draws = {name: array[:, :count] for (part, name), array in arrays.items() if part == "draws"}
    snapshots = {
        name: array[:, : len(places)] for (part, name), array in arrays.items() if part == "snapshots"
    }
    seconds = sum(ending.seconds_a_sweep for ending in endings) * count * job.schedule.thinning / workers
    return Run(draws, snapshots, places, [state for ending in endings for state in ending.states], seconds)


def count_workers(job: Job, timed: bool = False) -> int:
    """How many groups of chains run at once. Against a deadline all do, so that they get equally far."""
    return min(len(job.groups), len(job.groups) if timed else cpu_count()) if job.layout is None else 1


def chunk_arguments(job: Job, group: range, state: Any, chunk: Chunk) -> tuple[Any, ...]:
    """The arguments of ``advance``."""
    counts = [chunk.first_sweep, chunk.num_sweeps, job.schedule.thinning, job.schedule.num_warmup]
    return job.sampler, job.keys[group.start : group.stop], state, job.data, np.array(counts, np.int32)


def first_state(job: Job, group: range) -> Any:
    """The group's starting states, stacked."""
    return jax.tree.map(lambda *leaves: np.stack(leaves), *job.states[group.start : group.stop])


def working_memory(job: Job) -> int:
    """Bytes that the sweeps take on a device, by the compiler's count. Kept draws come on top."""
    with numerics(job.dtype), jax.default_device(job.device):
        state = _place(job, first_state(job, job.groups[0]))
        arguments = chunk_arguments(job, job.groups[0], state, next(job.schedule.chunks()))
        sizes: Any = advance.lower(*arguments).compile().memory_analysis()
    each = sizes.temp_size_in_bytes + 2 * sizes.output_size_in_bytes
    return sizes.argument_size_in_bytes + count_workers(job) * each


def _run_groups(job: Job, store: Store, watch: Watch, workers: int) -> list[Ending]:
    """If one group fails or the caller is interrupted, all stop after a chunk."""
    progress = watch.plan(len(job.states) * job.schedule.num_sweeps)
    cancelled, stopped = threading.Event(), threading.Event()

    def run_group(number: int, group: range) -> Ending | None:
        if stopped.is_set():
            return None
        # Groups that take turns share the time that is left.
        turns, now = math.ceil((len(job.groups) - number) / workers), time.monotonic()
        try:
            # A new thread starts with none of JAX's scoped settings.
            with numerics(job.dtype), jax.default_device(job.device):
                return _run_group(
                    job, group, store, progress, cancelled, now + (watch.deadline - now) / turns
                )
        except BaseException:
            stopped.set()
            raise

    with threadpool_limits(max(1, cpu_count() // workers), "blas"), ThreadPoolExecutor(workers) as pool:
        try:
            futures = [pool.submit(run_group, *numbered) for numbered in enumerate(job.groups)]
            for finished in as_completed(futures):
                finished.result()
        finally:
            cancelled.set()
    return [ending for future in futures if (ending := future.result())]


def _run_group(
    job: Job, group: range, store: Store, progress: tqdm, cancelled: threading.Event, deadline: float
) -> Ending:
    """Warm-up gets at most half of the time that its first chunk, which compiles, leaves."""
    done, state = store.resume(group, first_state(job, group))
    state, schedule, count = _place(job, state), job.schedule, job.schedule.num_samples
    chunks, halfway, pace = schedule.chunks(), math.inf, []

    def past(moment: float) -> bool:
        mesh = job.layout and job.layout.mesh
        return deadline < math.inf and bool(from_first_process(np.bool_(time.monotonic() >= moment), mesh))

    progress.update(sum(chunk.num_sweeps for chunk in itertools.islice(chunks, done)) * len(group))
    for number, chunk in enumerate(chunks, done + 1):
        if not chunk.draws and past(halfway):
            continue
        if chunk.draws.start and past(deadline):
            count = chunk.draws.start
            break
        start = time.monotonic()
        state, kept, snapshot = advance(*chunk_arguments(job, group, state, chunk))
        _keep(store, group, chunk, schedule, fetch(kept), snapshot)
        pace.append((time.monotonic() - start) / chunk.num_sweeps)
        halfway = min(halfway, (time.monotonic() + deadline) / 2)
        progress.update(chunk.num_sweeps * len(group))
        last = chunk.first_sweep + chunk.num_sweeps == schedule.num_sweeps
        if store.after_chunk(group, number, state, last=last, stop=cancelled.is_set()):
            raise InterruptedError("The run was stopped before its end.")
    state = fetch(state)
    states = [jax.tree.map(operator.itemgetter(row), state) for row in range(len(group))]
    return Ending(states, count, float(np.median(pace[1:] or pace or [0])))


def _place(job: Job, state: Any) -> Any:
    return state if job.layout is None else job.layout.place_states(state)


def _keep(store: Store, group: range, chunk: Chunk, schedule: Schedule, kept: dict, snapshot: dict) -> None:
    """Check a chunk's output, and store what the schedule keeps."""
    for name, values in kept.items():
        if not np.isfinite(values[:, : len(chunk.draws) or None]).all():
            raise SamplingError(
                f"A chain reached a non-finite {name} by sweep {chunk.first_sweep + chunk.num_sweeps}. "
                'Use dtype="float64" and prior="default", and look for columns that nearly repeat.'
            )
        if chunk.draws:
            store.write(("draws", name), group, chunk.draws.start, values[:, : len(chunk.draws)])
    if chunk.draws and chunk.draws[-1] in schedule.snapshot_draws:
        position = schedule.snapshot_draws.index(chunk.draws[-1])
        for name, values in fetch(snapshot).items():
            store.write(("snapshots", name), group, position, values[:, None])
