"""The multiplicative gamma process shrinkage (MGPS) prior of Bhattacharya and Dunson (2011)."""

import math
from dataclasses import dataclass, fields
from numbers import Real
from typing import Self

# A factor's loadings are Student t with 3 degrees of freedom and squared scale 1/τ, or else Cauchy or
# normal with these multiples of it. One τ then suits two components, so a factor can switch.
CAUCHY_SCALE2 = 0.55
NORMAL_SCALE2 = 1.6
# The shape of the gamma prior, of rate 1, on a learned rate of δ.
DELTA_RATE_SHAPE = 0.5


@dataclass(frozen=True)
class CovariancePrior:
    """The prior of ``FactorCovariance``, ``models.mgps`` and ``models.divide_and_conquer``.

    Factor h's loadings have precision proportional to τ_h = δ_1 ⋯ δ_h. Gammas take a rate.

    Parameters
    ----------
    first_shape, later_shape
        The shapes of the gamma priors on δ_1 and on every later δ_h.
    delta_rate
        The rate of those priors. None learns each under Gamma(1/2, 1).
    noise_rate
        The rate of the exponential prior on the noise precisions. None learns it, under a unit
        exponential that starts at ``min_noise_rate``.
    min_noise_rate, relative_noise_rate
        A floor keeps the posterior proper when columns repeat. ``FactorCovariance`` raises it to
        ``relative_noise_rate`` times the median noise variance of a quick first fit.
    cauchy_probability, normal_probability
        The probabilities that a factor's loadings are Cauchy, as suits one that touches few variables, or
        normal, as suits one that touches all. Otherwise they are Student t with 3 degrees of freedom.
    mean_scale
        The standard deviation of the normal prior on the means.
    redundancy_threshold
        With ``n_factors="auto"``, None counts the factors that stand above the noise. A number selects
        the published rule, which counts a factor unless all its loadings are smaller than that.
    """

    first_shape: float = 2.1
    later_shape: float = 3.1
    delta_rate: float | None = None
    noise_rate: float | None = None
    min_noise_rate: float = 1e-6
    relative_noise_rate: float = 0.1
    cauchy_probability: float = 1 / 3
    normal_probability: float = 1 / 3
    mean_scale: float = 1e3
    redundancy_threshold: float | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if value is None and field.default is None:
                continue
            if isinstance(value, bool) or not isinstance(value, Real):
                raise TypeError(f"{field.name} must be a number, not {value!r}.")
            if field.name.endswith("probability") or field.name == "relative_noise_rate":
                valid, wanted = 0 <= float(value) <= 1, "from 0 to 1"
            elif field.name.endswith("shape"):
                valid, wanted = 1 <= float(value) < math.inf, "finite and at least 1"
            else:
                valid, wanted = 0 < float(value) < math.inf, "finite and positive"
            if not valid:
                raise ValueError(f"{field.name} must be {wanted}, not {value!r}.")
            object.__setattr__(self, field.name, float(value))
        if self.cauchy_probability + self.normal_probability > 1:
            raise ValueError("cauchy_probability and normal_probability must add up to at most 1.")

    @property
    def mixture_weights(self) -> tuple[float, float, float]:
        """The probabilities of Cauchy, Student t and normal loadings."""
        cauchy, normal = self.cauchy_probability, self.normal_probability
        return cauchy, max(1 - cauchy - normal, 0.0), normal

    @property
    def sparse(self) -> bool:
        """Whether factors can settle on sparse axes, and surplus ones fade.

        The scores along such axes need not be independent, so ``FactorCovariance`` then lets them correlate.
        """
        return self.normal_probability < 1 and self.redundancy_threshold is None

    @classmethod
    def resolve(cls, prior: "str | Self") -> Self:
        """The prior that ``"default"``, ``"paper"`` or an instance stands for."""
        if isinstance(prior, cls):
            return prior
        if prior == "default":
            return cls()
        if prior == "paper":
            return cls(
                delta_rate=1.0,
                noise_rate=0.3,
                cauchy_probability=0.0,
                normal_probability=0.0,
                redundancy_threshold=1e-4,
            )
        raise ValueError(f'prior must be "default", "paper" or a CovariancePrior, not {prior!r}.')

    def shapes(self, n_factors: int) -> list[float]:
        """The shape of each δ_h."""
        return [self.later_shape if factor else self.first_shape for factor in range(n_factors)]
