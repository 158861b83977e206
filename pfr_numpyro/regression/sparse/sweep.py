"""The sweep of sparse partial factor regression, for a continuous or a binary response."""

from dataclasses import dataclass

from jax import Array
from jaxtyping import PRNGKeyArray

from pfr_numpyro.core.sampler import Clock
from pfr_numpyro.core.stream import Stream, with_stream
from pfr_numpyro.regression.factors import update_means_and_noise
from pfr_numpyro.regression.rows import update_rows
from pfr_numpyro.regression.sparse.coefficients import update_sparse_coefficients
from pfr_numpyro.regression.sparse.factors import update_grouped_factors
from pfr_numpyro.regression.sparse.paper import update_paper_noise, update_triangular_loadings
from pfr_numpyro.regression.sparse.prior import SparsePrior
from pfr_numpyro.regression.sparse.state import SparseState, nonzero_beta
from pfr_numpyro.regression.state import RegressionData
from pfr_numpyro.regression.sweep import RegressionSampler


@dataclass(frozen=True)
class SparseSampler:
    """The ``Sampler`` for ``models.sparse_partial_factor``. All the state's factors are in use."""

    prior: SparsePrior
    binary: bool = False

    def sweep(self, key: PRNGKeyArray, state: SparseState, data: RegressionData, clock: Clock) -> SparseState:
        return with_stream(self.update, key, state, data, clock)

    def update(self, stream: Stream, state: SparseState, data: RegressionData, clock: Clock) -> SparseState:
        prior, (inner, grouping) = self.prior, state
        k, p = inner.loadings.shape

        if prior.is_paper:
            if k:
                inner = update_triangular_loadings(stream, inner, data, prior)
            inner = update_paper_noise(stream, inner, data, prior)
        elif grouping is not None:
            inner, grouping = update_grouped_factors(stream, inner, grouping, data, prior)
        else:
            inner = update_means_and_noise(stream, inner, data, prior)

        inner = update_sparse_coefficients(
            stream, SparseState(inner, grouping), data, clock, prior, self.binary
        )
        sigma_prior = prior.global_scales(p, k, self.binary)["sigma"]
        return SparseState(update_rows(stream, inner, data, prior, sigma_prior, self.binary), grouping)

    def record(self, state: SparseState, data: RegressionData) -> dict[str, Array]:
        """The dense sampler's draw, and where β and λ are not zero."""
        inner = state.regression
        draw = RegressionSampler(self.prior, self.binary).record(inner, data)
        return draw | {"included": nonzero_beta(inner, self.prior), "direct_included": inner.direct != 0}

    def snapshot(self, state: SparseState, data: RegressionData) -> dict[str, Array]:
        """A probit's θ is in residual standard deviations, as its β is."""
        inner, dense = state.regression, RegressionSampler(self.prior)
        unit = dense.record(inner, data)["residual_sd"] if self.binary else 1.0
        return dense.snapshot(inner, data) | {"theta": inner.theta / unit}
