"""``GibbsWithinHMC`` keeps the contract of ``numpyro.infer.MCMC``."""

import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.infer import MCMC, Predictive
from numpyro.infer.util import log_density

from pfr_numpyro import GibbsWithinHMC, models
from tests.kernel_support import factor_data, quick_compilation, run, with_gaps  # noqa: F401

X, y = factor_data()
BATCH = np.arange(len(y)) % 2
GAPPED = with_gaps(X, (0, 1), (3, 4)), with_gaps(y + 3 * BATCH, 2)


def shifted(X, y=None):
    shift = numpyro.sample("shift", dist.Normal(0, 10))
    with handlers.scope(prefix="spectra", divider="."):
        models.partial_factor(X, y, offset=shift * BATCH)


@pytest.fixture(scope="module")
def vectorized():
    """In float32, with gaps, a NUTS step and thinning."""
    mcmc = MCMC(
        GibbsWithinHMC(shifted),
        num_warmup=100,
        num_samples=400,
        thinning=2,
        num_chains=2,
        chain_method="vectorized",
        progress_bar=False,
    )
    mcmc.run(jax.random.key(0), *GAPPED, extra_fields=("potential_energy",))
    return mcmc


def test_vectorized_chains_differ_and_recover_the_truth(vectorized):
    draws = vectorized.get_samples(group_by_chain=True)
    assert draws["spectra.beta"].shape == (2, 200, X.shape[1])
    assert draws["spectra.beta"].dtype == np.float32
    assert not np.allclose(*draws["shift"])
    assert np.all(abs(draws["shift"].mean(1) - 3) < 3 * draws["shift"].std(1))
    assert draws["shift"].std() < 0.5
    gaps = draws["spectra.X_missing"].reshape(-1, 2)
    assert np.all(abs(gaps.mean(0) - X[[0, 3], [1, 4]]) < 3 * gaps.std(0))


def test_nuts_adapts_and_counts_divergences(vectorized):
    assert np.all(vectorized.last_state.hmc_state.adapt_state.step_size != 1)
    assert vectorized.get_extra_fields()["diverging"].mean() < 0.02
    observed = handlers.condition(partial(models.horseshoe, "b", 3), {"b": np.ones(3)})
    wild = GibbsWithinHMC(observed, step_size=1e4, adapt_step_size=False)
    assert run(wild, warmup=0, draws=20).get_extra_fields()["diverging"].all()


def test_the_potential_energy_is_the_negative_log_joint_density(vectorized):
    last = {name: draws[-1] for name, draws in vectorized.get_samples().items()}
    density = jax.jit(lambda values: log_density(shifted, GAPPED, {}, values)[0])(last)
    assert vectorized.get_extra_fields()["potential_energy"][-1] == pytest.approx(-float(density), abs=0.01)


def test_arviz_reads_the_result(vectorized):
    import arviz as az

    idata = az.from_numpyro(vectorized, log_likelihood=True)
    assert idata.posterior["spectra.beta"].dims == ("chain", "draw", "spectra.feature")
    assert idata.posterior["spectra.scores"].dims[2:] == ("spectra.row", "spectra.factor")
    assert idata.sample_stats["diverging"].shape == (2, 200)
    assert idata.log_likelihood["spectra.y"].shape == (2, 200, len(y))
    assert np.isfinite(idata.log_likelihood["spectra.y"]).all()


def test_a_pickled_run_resumes_where_it_stopped_and_follows_its_key():
    with jax.enable_x64(True):
        model = partial(models.mgps, n_factors=2)
        whole = run(model, X, warmup=10, draws=20).get_samples()["loadings"]
        first = pickle.loads(pickle.dumps(run(model, X, warmup=10, draws=10)))
        first.post_warmup_state = first.last_state
        first.run(first.last_state.rng_key, X)
        assert whole.dtype == np.float64
        np.testing.assert_allclose(first.get_samples()["loadings"], whole[10:], rtol=1e-9)
        first.run(jax.random.key(1), X)
        assert not np.allclose(first.get_samples()["loadings"], whole[10:])
        with pytest.raises(ValueError, match="other shapes"):
            first.run(jax.random.key(1), X[1:])


def test_a_program_compiled_for_one_table_serves_another(monkeypatch):
    """With ``jit_model_args`` and the progress bar, the second run reuses the first one's program."""
    for name in ("CI", "PYTEST_XDIST_WORKER"):
        monkeypatch.delenv(name, raising=False)
    kernel = GibbsWithinHMC(models.partial_factor)
    mcmc = MCMC(
        kernel, num_warmup=50, num_samples=50, num_chains=2, chain_method="sequential", jit_model_args=True
    )
    mcmc.run(jax.random.key(0), with_gaps(X, (0, 1)), y)
    # Its noise floor is lower than any ψ of the first table, and its gap lies elsewhere.
    mcmc.run(jax.random.key(0), with_gaps(X / 10, (5, 2)), -y)
    draws = mcmc.get_samples()
    assert draws["psi"].max() < 0.15
    assert abs(draws["X_missing"].mean() - X[5, 2] / 10) < 3 * draws["X_missing"].std()
    predicted = Predictive(models.partial_factor, draws)(jax.random.key(0), X / 10)["y"].mean(0)
    assert np.corrcoef(predicted, -y)[0, 1] > 0.8


def test_a_state_does_not_pass_for_one_of_data_with_other_gaps():
    """No site of this model shows the gaps, so only the state's type can keep a stale program from use."""
    kernel, tables = GibbsWithinHMC(partial(models.mgps, n_factors=1)), (X, with_gaps(X, (0, 1)))
    states = [jax.eval_shape(partial(kernel.init, jax.random.key(0), 0, None, (table,))) for table in tables]
    assert jax.tree.structure(states[0]) != jax.tree.structure(states[1])
    with pytest.raises(ValueError, match="other shapes or gaps"):
        jax.eval_shape(partial(kernel.sample, model_args=tables[1:]), states[0])


PARALLEL = """
import jax, numpyro
numpyro.set_host_device_count(2)
numpyro.enable_x64()
from numpyro.infer import MCMC
from pfr_numpyro import GibbsWithinHMC, models
from tests.kernel_support import factor_data
jax.config.update("jax_disable_most_optimizations", True)
X, y = factor_data()
mcmc = MCMC(GibbsWithinHMC(models.partial_factor), num_warmup=100, num_samples=100, num_chains=2)
mcmc.run(jax.random.key(0), X, y > 0, binary=True)
draws = jax.device_get(mcmc.get_samples(group_by_chain=True))
assert mcmc.chain_method == "parallel" and draws["beta"].dtype == "float64"
assert (draws["beta"][0] != draws["beta"][1]).all()
assert ((draws["intercept"].mean() + X @ draws["beta"].mean((0, 1)) > 0) == (y > 0)).mean() > 0.8
"""


@pytest.mark.slow
def test_parallel_chains_of_a_probit():
    root = Path(__file__).parent.parent
    result = subprocess.run(
        [sys.executable, "-c", PARALLEL], cwd=root, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stderr


def test_init_params_set_sites_as_the_model_sees_them():
    kernel, key = GibbsWithinHMC(partial(models.partial_factor, n_factors=1)), jax.random.key(0)
    assert kernel.init(key, 0, {"sigma": 0.25}, (X, y)).z["sigma"] == 0.25
    with pytest.raises(ValueError, match="'beta', which is no latent site"):
        kernel.init(key, 0, {"beta": X[0]}, (X, y))
    with pytest.raises(ValueError, match=r"'psi'.*shape \(12,\)"):
        kernel.init(key, 0, {"psi": np.ones(3)}, (X, y))
