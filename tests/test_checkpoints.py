import errno
import json
import os
import subprocess
import sys
import tempfile
import tracemalloc
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pfr_numpyro.errors import SamplingError
from pfr_numpyro.run import checkpoints as disk
from pfr_numpyro.run import runner
from pfr_numpyro.run.checkpoints import checkpoints
from pfr_numpyro.run.runner import Schedule, make_job, numerics, run_chains

SCHEDULE = Schedule(num_warmup=60, num_samples=70, thinning=2, num_snapshots=4)


@dataclass(frozen=True)
class Walk:
    """A random walk, whose step is tuned in warm-up. It never forgets, so any slip shows in later draws."""

    def sweep(self, key, state, data, clock):
        step = jnp.where(clock.warming_up, 1.01 * state["step"], state["step"])
        return {"x": state["x"] + step * data * jax.random.normal(key, data.shape), "step": step}

    def record(self, state, data):
        return {"x": state["x"], "positive": state["x"][0] > 0, "nothing": jnp.zeros(0)}

    def snapshot(self, state, data):
        return {"square": state["x"] ** 2}


def walk_job(schedule=SCHEDULE, seed=0, data=(1.0, 2.0), **options):
    states = [{"x": np.full(len(data), float(chain)), "step": np.float64(1)} for chain in range(3)]
    with numerics("float64"):
        return make_job(Walk(), np.array(data), states, np.random.SeedSequence(seed), schedule, **options)


def walk(*arguments, **options):
    with numerics("float64"):
        return run_chains(walk_job(*arguments, **options))


def assert_same(*both):
    """Each is a run or a list of runs. Only their times may differ."""
    untimed = jax.tree.map(
        lambda run: run._replace(seconds=0), both, is_leaf=lambda node: isinstance(node, runner.Run)
    )
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), *untimed)


def break_after(patch, owner, name, calls, error):
    """Make a function raise from its call number ``calls`` on, and return the list of its calls."""
    original, seen = getattr(owner, name), []

    def failing(*args, **kwargs):
        seen.append(args)
        if len(seen) > calls:
            raise error
        return original(*args, **kwargs)

    patch.setattr(owner, name, failing)
    return seen


@settings(derandomize=True, deadline=None, max_examples=25)
@given(
    fault=st.sampled_from([(runner, "advance"), (disk.ArrayFile, "write"), (os, "fsync")]),
    calls=st.lists(st.integers(0, 12), min_size=1, max_size=3),
    seconds=st.sampled_from([0, 1e9]),
    vectorize=st.booleans(),
)
def test_a_run_broken_anywhere_resumes_to_the_same_draws(fault, calls, seconds, vectorize):
    with tempfile.TemporaryDirectory() as folder:
        for count in calls:
            with pytest.MonkeyPatch.context() as patch, checkpoints(Path(folder), seconds):
                break_after(patch, *fault, count, OSError(errno.ENOSPC, "No space left on device"))
                try:
                    walk(vectorize=vectorize)
                except OSError as error:
                    assert error.errno == errno.ENOSPC
        with checkpoints(Path(folder), seconds):
            resumed = walk(vectorize=vectorize)
        assert_same(resumed, walk(vectorize=vectorize))


def test_warm_up_is_not_repeated_and_each_run_has_its_own_checkpoint(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, checkpoints(tmp_path, 0), pytest.raises(KeyboardInterrupt):
        walk(seed=1, vectorize=True)
        break_after(patch, runner, "advance", 2, KeyboardInterrupt())
        walk(seed=2, vectorize=True)
    expected = [walk(seed=seed, vectorize=True) for seed in (1, 2)]
    calls = break_after(monkeypatch, runner, "advance", 1000, None)
    with checkpoints(tmp_path, 0):
        assert_same([walk(seed=seed, vectorize=True) for seed in (1, 2)], expected)
    assert [counts[0] for *_, counts in calls] == [chunk.first_sweep for chunk in SCHEDULE.chunks()][2:]


@pytest.mark.parametrize("change", [{"seed": 1}, {"schedule": Schedule(61, 70, 2, 4)}, {"data": (1.0,)}])
def test_another_run_s_checkpoint_is_refused(tmp_path, change):
    with checkpoints(tmp_path, 0):
        walk()
    with checkpoints(tmp_path, 0), pytest.raises(ValueError, match="other settings"):
        walk(**change)


@pytest.mark.parametrize("name", ["state-0.npz", "draws.x.bin"])
def test_a_damaged_checkpoint_is_refused(tmp_path, name):
    with checkpoints(tmp_path, 0):
        walk()
    os.truncate(tmp_path / "run-0" / name, 100)
    with checkpoints(tmp_path, 0), pytest.raises(ValueError, match=f"{name} is missing or damaged"):
        walk()


def test_streamed_draws_take_no_memory(tmp_path):
    data, schedule = np.ones(1000), Schedule(0, 1000)
    walk(Schedule(0, 1), data=data)
    tracemalloc.start()
    with checkpoints(tmp_path, 30):
        run = walk(schedule, data=data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < run.draws["x"].nbytes / 10


def test_a_run_too_large_for_memory_or_disk_is_refused_at_once(tmp_path):
    data, endless = np.ones(10_000), Schedule(0, 2**30)
    with pytest.raises(MemoryError, match="Lower num_samples"):
        walk(endless, data=data)
    with checkpoints(tmp_path, 30), pytest.raises(OSError, match="GiB is needed"):
        walk(endless, data=data)


def test_a_non_finite_chain_raises():
    with pytest.raises(SamplingError, match="non-finite x by sweep 25"):
        walk(data=(1.0, np.inf))


def test_vectorised_chains_match_threaded_ones():
    np.testing.assert_allclose(walk(vectorize=True).draws["x"], walk(vectorize=False).draws["x"], atol=1e-10)


def test_a_job_describes_a_run_without_sampling(monkeypatch):
    with monkeypatch.context() as patch:
        break_after(patch, runner, "advance", 0, AssertionError("sampled"))
        job = walk_job()
    assert job.kept["draws", "x"].shape == (3, 70, 2)
    assert runner.working_memory(job) > runner.CHUNK_DRAWS * 2 * 8


def test_chains_run_on_the_caller_s_default_device():
    script = """
import jax
jax.config.update("jax_num_cpu_devices", 2)
from pfr_numpyro.run import runner
from tests.test_checkpoints import walk
advance, used = runner.advance, set()
def watch(*arguments):
    result = advance(*arguments)
    used.add(result[0]["x"].device.id)
    return result
runner.advance = watch
with jax.default_device(jax.devices("cpu")[1]):
    walk(data=(1.0,))
print(list(used))
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parent.parent)
    assert json.loads(output) == [1]
