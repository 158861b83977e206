"""CPU seconds of each kind of fit to simulated spectra, through each interface, compilation included.

python -m benchmarks.features [--fits NAME ...]

Every fit is four chains of 200 + 200 sweeps, in a new process. Pin it to one core, as with ``taskset -c 0``.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.timing import seconds

SIZES = {"usual": (60, 400), "tenfold": (60, 4000)}
RUN = {"num_warmup": 200, "num_samples": 200, "num_chains": 4}
# The responses, and the estimator's settings.
FITS = {
    "spectrum": (["y0"], {}),
    "preprocess": (["y0"], {"preprocess": ["snv", "savgol"]}),
    "nonlinear": (["y0"], {"nonlinear": True}),
    "three responses": (["y0", "y1", "y2"], {}),
    "three classes": (["label"], {}),
    "covariance": ([], {}),
}
UNDER_THE_KERNEL = ["spectrum", "nonlinear"]


def simulate(n, p):
    """Mixtures of eight bands, with the amounts of three of them, and which of those is greatest."""
    rng, axis = np.random.default_rng(0), np.linspace(0, 1, p)
    amounts, bands = rng.uniform(size=(n, 8)), np.exp(-(((axis - rng.uniform(size=(8, 1))) / 0.1) ** 2))
    X = pd.DataFrame(amounts @ bands + 0.002 * rng.normal(size=(n, p))).add_prefix("x")
    responses = pd.DataFrame(amounts[:, :3] + 0.03 * rng.normal(size=(n, 3))).add_prefix("y")
    return X, responses.assign(label=responses.idxmax(axis=1))


def fit_estimator(name, X, y):
    import pfr_numpyro

    kinds = {"three classes": "PartialFactorClassifier", "covariance": "FactorCovariance"}
    estimator = getattr(pfr_numpyro, kinds.get(name, "PartialFactorRegressor"))
    estimator(**RUN, thinning=1, random_state=0, **FITS[name][1]).fit(X, y.squeeze(axis=1))


def fit_kernel(name, X, y):
    import jax
    from numpyro.infer import MCMC

    from pfr_numpyro import GibbsWithinHMC, models

    center, scale, y = X.mean().to_numpy(), X.std().to_numpy(), y.to_numpy().ravel()
    X = (X.to_numpy() - center) / scale
    terms = {"spectrum": models.read_spectrum(X, center, scale)}
    if name == "nonlinear":
        terms["kernels"] = models.read_kernels(X, terms["spectrum"])
    kernel = GibbsWithinHMC(partial(models.partial_factor, **terms))
    with jax.enable_x64(True):
        mcmc = MCMC(kernel, **RUN, chain_method="vectorized", progress_bar=False)
        mcmc.run(jax.random.key(0), X, (y - y.mean()) / y.std())
        jax.block_until_ready(mcmc.get_samples())


def write_run(name, X, y, folder):
    X.join(y).to_csv(folder / "data.csv", index=False)
    models = {"three classes": "partial_factor_classifier", "covariance": "factor_covariance"}
    keys = {"model": models.get(name, "partial_factor"), "output": "out", "data.path": "data.csv"}
    keys |= {"data.response": [*y]} if y.size else {}
    keys |= {f"estimator.{key}": value for key, value in (RUN | {"thinning": 1} | FITS[name][1]).items()}
    lines = [f"{key} = {json.dumps(value)}\n" for key, value in (keys | {"compute.cache": "cache"}).items()]
    (folder / "config.toml").write_text("".join(lines))
    return ["pfr_numpyro.cli", "run", str(folder / "config.toml")]


def problem(name, size):
    X, responses = simulate(*SIZES[size])
    return X, responses[FITS[name][0]]


def measure(name, size):
    with tempfile.TemporaryDirectory() as folder:
        child = ["benchmarks.features", "--child"]
        commands = {"estimator": [*child, "estimator", name, size]}
        commands["pfr run"] = write_run(name, *problem(name, size), Path(folder))
        if name in UNDER_THE_KERNEL:
            commands["NumPyro"] = [*child, "kernel", name, size]
        run = partial(subprocess.run, check=True, capture_output=True)
        return {
            title: seconds(partial(run, [sys.executable, "-m", *each])) for title, each in commands.items()
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--fits", nargs="+", choices=FITS, default=[*FITS], metavar="NAME")
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.child:
        interface, name, size = options.child
        {"estimator": fit_estimator, "kernel": fit_kernel}[interface](name, *problem(name, size))
    else:
        for name in options.fits:
            for size in SIZES:
                print(
                    name, size, {key: round(value) for key, value in measure(name, size).items()}, flush=True
                )
