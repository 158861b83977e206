"""A likelihood: a distribution of y whose noise is normal given its latent variables.

Those are either a latent response, of which y shows only part, or a precision for each row. Neither is a
site: NumPyro's statement integrates them out, and the kernel draws them afresh before each sweep.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from pfr_numpyro.core.scales import STRAWDERMAN_BERGER, ScalePrior
from pfr_numpyro.core.stream import Stream
from pfr_numpyro.regression.collapsed import Factorization, System
from pfr_numpyro.regression.error_prior import ErrorPrior
from pfr_numpyro.regression.mixture import NormalMixture
from pfr_numpyro.regression.prior import RegressionPrior

type ResponseKind = Literal["continuous", "binary"]


@dataclass(frozen=True)
class Likelihood:
    """The defaults suit a continuous response that is observed as it is."""

    name: ClassVar[str]
    kind: ClassVar[ResponseKind] = "continuous"
    # Which latent variables it has, and so which of the two draws below it needs.
    has_latent_y: ClassVar[bool] = False
    has_precisions: ClassVar[bool] = False
    # Whether some responses are wrong. That takes a latent response, and the methods on errors below.
    has_errors: ClassVar[bool] = False
    # The measures of noise that the data identify, and that a fit therefore reports.
    noise_sites: ClassVar[tuple[str, ...]] = ("sigma", "residual_sd")

    def distribution(self, mean: Array, sd: Array) -> Any:
        """The NumPyro statement of a right y. Import NumPyro inside it: the estimators run without."""
        raise NotImplementedError

    def log_density(self, y: Array, mean: Array, variance: Array) -> Array:
        """That of each encoded response, given its precision but not its latent response."""
        return normal_log_density(y - mean, variance)

    def draw_latent_y(self, uniform: Array, y: Array, mean: Array, sd: Array) -> Array:
        """From N(mean, sd²), given what a right y shows of it."""
        return y

    def draw_precisions(self, stream: Stream, errors: Float[Array, " n"]) -> Float[Array, " n"]:
        """Each row's precision, given an error that is N(0, 1 / precision)."""
        raise NotImplementedError

    def log_error_density(self, y: Array) -> Array:
        """That of each encoded response, if it is wrong."""
        raise NotImplementedError

    def error_prior(self, X: Float[np.ndarray, "n p"], y: Float[np.ndarray, " n"]) -> ErrorPrior:
        """As read from the data. y may be encoded or not, and has NaN for a row without a response."""
        return ErrorPrior.even(len(y))

    def distribution_with_errors(self, mean: Array, sd: Array, rate: Array) -> Any:
        """The NumPyro statement of y as it was recorded, where each row is wrong at its ``rate``."""
        raise NotImplementedError

    def is_mistaken(self, y: Array, latent_y: Array) -> Array:
        """Whether each response that is flagged as wrong does differ from the right one."""
        return jnp.ones_like(y, bool)

    def predictive_sd(self, posterior: Any) -> Float[np.ndarray, "chain draw"]:
        """Given X, a new response is an equal mixture of normals, with one of these for each draw."""
        return np.asarray(posterior["residual_sd"])

    def log_class_probabilities(self, latent: NormalMixture) -> Float[np.ndarray, "row 2"]:
        """For a binary response: those of new rows, from that mixture."""
        raise NotImplementedError

    def check(self, y: Float[np.ndarray, " n"]) -> None:
        """Raise ``ValueError`` if the NumPyro model's y holds a value that cannot be."""

    def encode(self, y: Any) -> Any:
        """The NumPyro model's y as the sweep takes it."""
        return y

    def unit(self, residual_sd: Array) -> Array | float:
        """The unit in which coefficients are reported."""
        return 1.0

    def noise_prior(self, prior: RegressionPrior) -> ScalePrior:
        # σ has a higher floor than ψ, below which a float32 cannot resolve a large effect.
        return ScalePrior(STRAWDERMAN_BERGER, 3 * prior.min_noise)

    def max_effect(self, prior: RegressionPrior) -> float:
        return math.inf

    def location_scale(self, prior: RegressionPrior) -> float:
        return prior.location_scale

    def joint_moves(self, n_scales: int) -> Float[np.ndarray, "move size"]:
        """Further moves for ``collapsed.update_global_scales``, besides one for each scale."""
        return np.zeros((0, n_scales + 1))

    def move_collapsed(
        self, stream: Stream, system: System, factorization: Factorization, y: Float[Array, " row"]
    ) -> tuple[Float[Array, " row"], Factorization]:
        """Any move of the weighted latent response, with all coefficients integrated out."""
        return system.design.response, factorization


def normal_log_density(errors: Array, variance: Array) -> Array:
    return -(jnp.log(2 * jnp.pi * variance) + errors**2 / variance) / 2
