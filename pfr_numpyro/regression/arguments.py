"""The data arguments of the regressions' NumPyro functions: checked, and read for what they leave open."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pfr_numpyro.kernel.arguments import is_traced, read_array, read_table
from pfr_numpyro.kernel.blocks import Block
from pfr_numpyro.regression.error_prior import ErrorPrior
from pfr_numpyro.regression.likelihoods import Likelihood
from pfr_numpyro.regression.sweep import RegressionSampler
from pfr_numpyro.spectral import rank
from pfr_numpyro.spectral.kernels import Kernels
from pfr_numpyro.spectral.spectrum import Spectrum

# As a model's arguments they pass through jax.jit whole, like the settings that they are.
jax.tree_util.register_static(Spectrum)
jax.tree_util.register_static(Kernels)


def read_data(block: Block, X: Any, y: Any, offset: Any, covariates: Any) -> Block:
    """Check the data, keep it as the block's inputs, and name its axes."""
    n, p = read_table(block, X, None, None).shape
    design = np.ones((n, 1))
    if covariates is not None:
        covariates = read_array("covariates", covariates, n, None)
        design = (jnp if is_traced(covariates) else np).column_stack([design, covariates])
    block.inputs |= {"design": design, "offset": read_array("offset", offset, *[n][: np.ndim(offset)])}
    if y is not None:
        block.inputs["y"] = read_array("y", y, n, gaps=True)
    block.dimensions(row=n, feature=p, covariate=design.shape[1])
    return block


def read_rows(block: Block, groups: Any, weights: Any) -> None:
    """Check the rows' groups and weights, and keep them as the block's inputs."""
    n = len(block.inputs["X"])
    if weights is not None:
        weights = block.inputs["weights"] = read_array("weights", weights, n)
        if not is_traced(weights) and (weights <= 0).any():
            raise ValueError("weights must be positive.")
        if block.predicting or not block.centered:
            raise ValueError("weights go with neither marginal=True nor Predictive.")
    if groups is not None:
        codes = block.inputs["groups"] = read_array("groups", groups, n)

        def count() -> int:
            if is_traced(codes) or (codes < 0).any() or (codes % 1).any():
                raise ValueError("groups must be whole numbers from 0, and known outside jax.jit.")
            return int(codes.max()) + 1

        block.fact("n_groups", count)


def read_added_terms(block: Block, spectrum: Any, kernels: Any) -> None:
    """Check what was read from the training rows, and keep what the terms need as the block's inputs."""
    X = block.inputs["X"]
    if spectrum is not None:
        if not isinstance(spectrum, Spectrum) or len(spectrum.level) != X.shape[1]:
            raise ValueError("spectrum must be what models.read_spectrum gave for these columns.")
        block.inputs["spectrum_units"], block.inputs["spectrum_power"] = spectrum.scales
    if kernels is not None:
        if not isinstance(kernels, Kernels) or kernels.rows.shape[1] != X.shape[1]:
            raise ValueError("kernels must be what models.read_kernels gave for these columns.")
        shape = len(kernels.names), len(X), len(kernels.rows) + 1
        both = block.statistic("kernels", lambda X: np.dstack(kernels.expand(X)), shape)
        block.inputs["kernel_features"], block.inputs["kernel_leftover"] = both[..., :-1], both[..., -1]


def read_noise_floor(block: Block, spec: RegressionSampler, given: Any) -> Any:
    """The least ψ: as given, or else from X's residuals about its principal components."""
    if given is not None:
        if not is_traced(given) and not (np.ndim(given) == 0 and 0 <= given < np.inf):
            raise ValueError(f"noise_floor must be a finite number of at least 0, not {given!r}.")
        return given
    if not spec.prior.noise_floor:
        return spec.prior.min_noise
    bounds = spec.prior.noise_floor, spec.prior.min_noise
    return block.statistic("noise_floor", lambda X: rank.noise_floor(X, spec.n_factors, *bounds), ())


def read_error_prior(block: Block, likelihood: Likelihood, rate: Any, suspicion: Any) -> ErrorPrior:
    """As given, or else as read from y, unless its values are hidden."""
    if not (rate is None or is_traced(rate) or (np.ndim(rate) == 0 and 0 < rate <= 0.5)):
        raise ValueError(f"expected_error_rate must lie in (0, 0.5], not {rate!r}.")
    X, y = block.inputs["X"], block.inputs.get("y")
    if suspicion is not None:
        suspicion = read_array("suspicion", suspicion, len(X))
        if not is_traced(suspicion) and ((suspicion < 0) | (suspicion >= 1)).any():
            raise ValueError("suspicion must lie in [0, 1).")
        return ErrorPrior.even(len(X), rate)._replace(suspicion=suspicion)
    if rate is not None or y is None or not likelihood.has_errors:
        return ErrorPrior.even(len(X), rate)

    def read() -> np.ndarray:
        known_X = np.zeros((len(X), 0)) if is_traced(X) else X
        prior = ErrorPrior.even(len(X)) if is_traced(y) else likelihood.error_prior(known_X, y)
        if not prior.rate:
            raise ValueError(
                "y is too short, or too nearly constant, to tell errors in it. Use robust=False."
            )
        if not (is_traced(y) or is_traced(design := block.inputs["design"])):
            prior = prior.trusting_pivots(design[:, 1:], y)
        return np.append(*prior)

    values = block.fact("error_prior", read)
    return ErrorPrior._make([values[0], values[1:]])
