"""Effective draws a second through ``MCMC(GibbsWithinHMC(...))``, beside the estimators and plain NUTS.

Everything runs in float64, and is charged for its warm-up. Each rate is given with compilation and without.
"""

import time
from collections import Counter
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

from benchmarks.real_data import folder_parser, read_dataset
from pfr_numpyro import FactorCovariance, GibbsWithinHMC, PartialFactorRegressor, datasets, models
from pfr_numpyro.run.diagnostics import mixing

CHAINS = 4
BATCHES = 6
SECONDS = Counter()


class Result(NamedTuple):
    ess: float
    seconds: float
    compiling: float

    @property
    def rates(self):
        return self.ess / np.array([self.seconds, self.seconds - self.compiling])


def report(name, result, baseline=None, note=""):
    line = (
        f"{name:<34} ESS {result.ess:6.0f} in {result.seconds:5.1f} s ({result.compiling:4.1f} s compiling)"
    )
    if baseline:
        line += "  ratio {:.2f}, without compilation {:.2f}".format(*result.rates / baseline.rates)
    print(line, note, flush=True)
    return result


def median_ess(draws):
    return np.nanmedian(mixing(np.asarray(draws, float)).ess)


def time_estimator(estimator, data, quantity):
    """A refit compiles nothing, so the difference is the first fit's compilation."""
    times = [time.perf_counter()]
    for _ in range(2):
        estimator.fit(*data)
        times.append(time.perf_counter())
    first, second = np.diff(times)
    return Result(median_ess(quantity(estimator)), first, first - second)


def time_mcmc(kernel, data, quantity, warmup, draws, progress_bar=False, **settings):
    mcmc = MCMC(kernel, num_warmup=warmup, num_samples=draws, progress_bar=progress_bar, **settings)
    SECONDS.clear()
    start = time.perf_counter()
    mcmc.run(jax.random.key(0), *data)
    samples = jax.device_get(mcmc.get_samples(group_by_chain=True))
    seconds, compiling = time.perf_counter() - start, SECONDS.total()
    note = f"{int(mcmc.get_extra_fields()['diverging'].sum())} divergences"
    if "effects" in samples:
        note += f", ESS of the batch effects {median_ess(samples['effects']):.0f}"
    return Result(median_ess(quantity(samples)), seconds, compiling), note


def standardized(values):
    values = np.asarray(values)
    return (values - values.mean(0)) / values.std(0, ddof=1)


def own_models(folder, methods):
    """Both interfaces make the same sweeps."""
    gasoline = [standardized(part) for part in read_dataset(folder, "gasoline")]
    genes = [standardized(part) for part in datasets.make_sparse_regression(random_state=0)[:2]]
    table = standardized(datasets.make_sparse_covariance(random_state=0).X)
    rows, columns = np.unravel_index(np.argsort(-abs(np.triu(table.T @ table, 1)), None)[:300], (1000, 1000))
    settings = {"num_warmup": 500, "num_samples": 1000, "random_state": 0, "progress_bar": False}
    beta = lambda fit: fit.idata_["posterior"]["beta"], lambda draws: draws["beta"]
    covariances = (
        lambda fit: fit.covariance_draws(rows, columns),
        lambda draws: (draws["loadings"][..., rows] * draws["loadings"][..., columns]).sum(-2),
    )
    cases = {
        "partial_factor": (PartialFactorRegressor(thinning=1, **settings), gasoline, *beta),
        "sparse_partial_factor": (PartialFactorRegressor(sparse=True, thinning=1, **settings), genes, *beta),
        "mgps": (FactorCovariance(17, thinning=2, **settings | {"num_samples": 250}), [table], *covariances),
    }
    for name, (estimator, data, of_fit, of_draws) in cases.items():
        baseline = report(f"{name}: estimator", time_estimator(estimator, data, of_fit))
        kernel = GibbsWithinHMC(partial(getattr(models, name), n_factors=estimator.n_factors))
        for method in methods:
            lengths = estimator.num_warmup, estimator.num_samples * estimator.thinning
            chains = {"num_chains": CHAINS, "chain_method": method, "thinning": estimator.thinning}
            # Without its progress bar, NumPyro compiles each sequential chain anew.
            result, _ = time_mcmc(
                kernel, data, of_draws, *lengths, progress_bar=method == "sequential", **chains
            )
            report(f"{name}: {method}", result, baseline)


def batch_effects(X, y, **settings):
    spread = numpyro.sample("spread", dist.HalfNormal())
    with numpyro.plate("batch", BATCHES):
        effects = numpyro.sample("effects", dist.Normal(0, spread))
    models.partial_factor(X, y, offset=effects[np.arange(len(y)) % BATCHES], **settings)


def counts_on_a_latent_response(X, counts, **settings):
    numpyro.sample("counts", dist.Poisson(jnp.exp(models.partial_factor(X, **settings).y)), obs=counts)


def counts_on_the_mean(X, counts, **settings):
    fit = models.partial_factor(X, **settings)
    numpyro.sample("counts", dist.Poisson(jnp.exp(fit.mean)), obs=counts)


def beside_nuts(model, data, nuts_draws, draws, marginal):
    """One chain each. NUTS gets the model's form without scores wherever that is the same model."""
    model = partial(model, n_factors=3)
    time_beta = partial(time_mcmc, data=data, quantity=lambda draws: draws["beta"])
    baseline, note = time_beta(NUTS(partial(model, marginal=marginal)), warmup=nuts_draws, draws=nuts_draws)
    report("NUTS", baseline, note=note)
    result, note = time_beta(GibbsWithinHMC(model), warmup=500, draws=draws)
    report("GibbsWithinHMC", result, baseline, note)


if __name__ == "__main__":
    parser = folder_parser(__doc__)
    parser.add_argument("part", choices=["own", "batch", "latent-counts", "direct-counts"])
    parser.add_argument("--methods", nargs="+", default=["parallel", "vectorized", "sequential"])
    parser.add_argument("--nuts-draws", type=int, default=250, help="and as many warm-up iterations")
    parser.add_argument("--draws", type=int, default=4000, help="of the kernel, beside NUTS")
    options = parser.parse_args()
    numpyro.set_host_device_count(CHAINS)
    numpyro.enable_x64()
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, seconds, **_: SECONDS.update({event: seconds * ("/compile/" in event)})
    )

    rng = np.random.default_rng(0)
    X, y = (standardized(part) for part in read_dataset(options.folder, "gasoline"))
    X, counts = X[:, :400], rng.poisson(np.exp(1.5 + 0.7 * y))
    compare = partial(beside_nuts, nuts_draws=options.nuts_draws, draws=options.draws)
    if options.part == "own":
        own_models(options.folder, options.methods)
    elif options.part == "batch":
        compare(
            batch_effects, (X, y + rng.normal(0, 0.5, BATCHES)[np.arange(len(y)) % BATCHES]), marginal=True
        )
    elif options.part == "latent-counts":
        compare(counts_on_a_latent_response, (X, counts), marginal=True)
    else:
        compare(counts_on_the_mean, (X, counts), marginal=False)
