"""How long a regression runs: its rounds, their joined draws, the time limit, and the programs it keeps."""

import itertools
import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pfr_numpyro import ConvergenceWarning, PartialFactorRegressor
from pfr_numpyro.estimators import regression_sampling
from pfr_numpyro.estimators.regression_sampling import sample_regression, unreliable_parts
from pfr_numpyro.regression.padding import padded_size
from pfr_numpyro.run import programs, runner, watch
from pfr_numpyro.run.checkpoints import checkpoints
from pfr_numpyro.run.convergence import Attempt, longer_run, needed_growth
from pfr_numpyro.run.joining import halve, join
from pfr_numpyro.run.runner import Run, Schedule, make_job, numerics
from pfr_numpyro.run.watch import Watch
from tests.regression_support import problem, short_fit
from tests.test_checkpoints import break_after, walk_job

FIRST = Schedule(50, 200, 1, 25)


@dataclass(frozen=True)
class Autoregression:
    """Its data are each coordinate's memory. The first two are coefficients, and the state counts sweeps."""

    def sweep(self, key, state, data, clock):
        moved = data * state["x"] + jnp.sqrt(1 - data**2) * jax.random.normal(key, data.shape)
        return {"x": moved, "sweep": state["sweep"] + 1}

    def record(self, state, data):
        return {"beta": state["x"][:2], "fitted": state["x"][2:3], "sigma": state["x"][3], **state}

    def snapshot(self, state, data):
        return state


def first_job(memories):
    states = [{"x": np.full(4, chain - 1.5), "sweep": np.float64(0)} for chain in range(4)]
    seed = np.random.SeedSequence(0)
    with numerics("float64"):
        return make_job(Autoregression(), np.array(memories), states, seed.spawn(1)[0], FIRST), seed


def run_on(memories, most_sweeps=20_000):
    job, seed = first_job(memories)
    return sample_regression(job, ["sigma"], seed, most_sweeps, Watch(False))


def test_an_easy_fit_stops_after_its_first_run_whatever_sigma_does():
    attempt, _ = run_on([0.0, 0.0, 0.0, 0.999])
    assert attempt.converged and attempt.shape == (4, FIRST.num_samples)


def test_a_slow_coefficient_makes_the_run_go_on_and_every_draw_is_kept():
    attempt, lagging = run_on([0.0, 0.95, 0.0, 0.0])
    assert attempt.converged and not lagging.any()
    # Its autocorrelation time is 39, so four chains need about 1,000 sweeps each.
    assert 500 < attempt.shape[1] < 2500
    run = attempt.draws
    assert (run.draws["sweep"] == FIRST.num_warmup + 1 + np.arange(run.num_draws)).all()
    np.testing.assert_array_equal(run.snapshots["x"], run.draws["x"][:, run.snapshot_draws])


def test_a_long_run_is_thinned_evenly_and_gives_up_at_its_limit(monkeypatch):
    monkeypatch.setattr(regression_sampling, "MOST_DRAWS", 400)
    attempt, lagging = run_on([0.0, 0.9999, 0.0, 0.0], most_sweeps=1600)
    assert not attempt.converged and lagging.tolist() == [False, True]
    assert (attempt.shape[1], attempt.thinning) == (400, 4)
    sweeps = attempt.draws.draws["sweep"][0]
    assert np.abs(sweeps - FIRST.num_warmup - 4 * np.arange(1, 401)).max() < 4
    assert "Predictions and their intervals are fine" in unreliable_parts(attempt, pd.Index(["x1"]))


@pytest.mark.parametrize("growth", [1.0, 2.0])
def test_the_largest_footprint_covers_a_run_that_never_converges(growth, tmp_path, monkeypatch):
    monkeypatch.setattr(regression_sampling, "MOST_DRAWS", 400)
    monkeypatch.setattr(regression_sampling, "needed_growth", lambda _: growth)
    with checkpoints(tmp_path, 30):
        run = run_on([0.0, 0.9999, 0.0, 0.0], most_sweeps=1600)[0].draws
    bound = regression_sampling.largest_footprint(first_job([0.0] * 4)[0], 1600)
    held = sum(array.nbytes for array in (*run.draws.values(), *run.snapshots.values()))
    written = sum(path.stat().st_size for path in tmp_path.rglob("*.bin"))
    assert 0.9 * bound.saved < held <= bound.saved and 0.6 * bound.checkpoints < written <= bound.checkpoints


def test_slow_predictions_are_called_unreliable():
    attempt, _ = run_on([0.0, 0.0, 0.9999, 0.0], most_sweeps=0)
    assert unreliable_parts(attempt, pd.Index([])) == "These are unreliable: the predictions."


def test_a_run_broken_in_a_later_round_resumes_to_the_same_draws(tmp_path, monkeypatch):
    memories = [0.0, 0.95, 0.0, 0.0]
    first_round = 4 * len(list(FIRST.chunks()))
    with monkeypatch.context() as patch, checkpoints(tmp_path, 0), pytest.raises(KeyboardInterrupt):
        break_after(patch, runner, "advance", first_round + 10, KeyboardInterrupt())
        run_on(memories)
    with checkpoints(tmp_path, 0):
        resumed = run_on(memories)[0].draws
    np.testing.assert_array_equal(resumed.draws["x"], run_on(memories)[0].draws.draws["x"])


def numbered(start, count, snapshots):
    places, draws = np.array(Schedule(0, count, 1, snapshots).snapshot_draws), start + np.arange(count)[None]
    return Run({"x": draws}, {"x": draws[:, places]}, places, [], 1.0)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(first=st.integers(1, 300), second=st.integers(1, 300), snapshots=st.integers(1, 30))
def test_joined_and_halved_snapshots_stay_with_their_draws(first, second, snapshots):
    joined = join(numbered(0, first, snapshots), numbered(first, second, snapshots), snapshots)
    assert joined.draws["x"][0].tolist() == list(range(first + second))
    halved = halve(joined)
    assert (halved.draws["x"][0] // 2).tolist() == list(range(math.ceil((first + second) / 2)))
    for run in (joined, halved):
        assert 0 < len(run.snapshot_draws) <= snapshots
        np.testing.assert_array_equal(run.snapshots["x"], run.draws["x"][:, run.snapshot_draws])


@pytest.mark.parametrize(("r_hat", "ess", "growth"), [(1.0, 500, 1), (1.0, 20, 5), (1.2, 90, 0.44 / 0.1025)])
def test_the_needed_growth_follows_the_worse_diagnostic(r_hat, ess, growth):
    assert needed_growth(pd.DataFrame({"r_hat": [r_hat], "ess": [ess]})) == pytest.approx(growth)


def test_the_remedy_says_how_long_it_takes():
    attempt = Attempt(None, (4, 1000), 1, pd.DataFrame({"r_hat": [1.0], "ess": [20]}), seconds=4.0)
    expected = "num_warmup=2500, num_samples=1000 and thinning=10. That takes about 50 s."
    assert longer_run(attempt, 200, timed_out=False) == f"Fit again with {expected}"
    assert longer_run(attempt, 200, timed_out=True) == f"Fit again with no max_seconds, {expected}"


def test_a_deadline_cuts_a_run_short_and_leaves_its_first_draws(monkeypatch):
    """The clock ticks once a chunk, and the one group of chains has ten ticks."""
    job = walk_job(Schedule(50, 1000, 1, 0), vectorize=True)
    whole, chunks = runner.run_chains(job), break_after(monkeypatch, runner, "advance", 1000, None)
    clock = type("Clock", (), {"monotonic": staticmethod(lambda: float(len(chunks)))})
    for module in (runner, watch):
        monkeypatch.setattr(module, "time", clock)
    cut = runner.run_chains(job, Watch(False, max_seconds=10))
    assert cut.num_draws == 8 * runner.CHUNK_DRAWS
    np.testing.assert_array_equal(cut.draws["x"], whole.draws["x"][:, : cut.num_draws])


def test_a_fit_out_of_time_warns_and_still_predicts():
    X, y, X_new, y_new = problem()
    model = PartialFactorRegressor(max_seconds=1e-3, random_state=0)
    with pytest.warns(ConvergenceWarning, match="no max_seconds"):
        model.fit(X, y)
    assert model.idata_["posterior"].sizes["draw"] <= runner.CHUNK_DRAWS
    assert model.score(X_new, y_new) > 0.3
    assert np.isfinite(model.predict_interval(X_new[:3].assign(x0=np.nan))).all()


@pytest.mark.parametrize("seconds", [0, -1, "60", True, math.nan])
def test_a_bad_time_limit_is_refused(seconds):
    with pytest.raises(ValueError, match="max_seconds"):
        PartialFactorRegressor(max_seconds=seconds).fit(*problem()[:2])


def test_expanding_windows_take_few_sizes_and_waste_little():
    assert len({padded_size(n) for n in range(60, 261)}) <= 8
    assert all(n <= padded_size(n) <= (4 / 3 if n <= 320 else 17 / 16) * n for n in range(32, 5000))


def test_padded_rows_share_a_program_and_leave_no_trace():
    X, y, *_ = problem()
    short_fit(X, y, n_factors=2)
    compiled = runner.advance._cache_size()
    model = short_fit(X[:35], y[:35], n_factors=2)
    assert runner.advance._cache_size() == compiled
    assert model.idata_["log_likelihood"]["y"].shape[2] == len(model.training_outliers()) == 35


def test_a_process_keeps_a_bounded_number_of_programs(monkeypatch):
    monkeypatch.setattr(programs, "MOST_PROGRAMS", 3)
    double, kept = jax.jit(lambda x: 2 * x), []
    for size in itertools.chain([1, 2, 3, 1, 2], range(4, 8)):
        programs.make_room(double, None, np.ones(size))
        double(np.ones(size))
        kept.append(double._cache_size())
    assert kept == [1, 2, 3, 3, 3, 1, 2, 3, 1]
