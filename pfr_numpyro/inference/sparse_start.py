"""Dispersed starting points for the sparse sweep, in NumPy."""

from typing import Any

import numpy as np
from jaxtyping import Float

from pfr_numpyro.inference.spectral import varimax
from pfr_numpyro.priors import sparse
from pfr_numpyro.priors.sparse import SparsePrior
from pfr_numpyro.sweeps.regression_start import starting_states
from pfr_numpyro.sweeps.regression_state import RegressionData, RegressionState
from pfr_numpyro.sweeps.sparse_state import Grouping, SparseState


def sparse_starting_states(
    data: RegressionData, prior: SparsePrior, binary: bool, count: int, rng: np.random.Generator
) -> list[SparseState]:
    """Turn the dense starts towards the zeros that the prior favours. No effect on y is included yet."""
    k = int(data.n_factors)
    states = []
    for dense in starting_states(data, k, prior, binary, count, rng):
        dense = _with(dense, direct_local_scale=np.ones_like(dense.psi), theta_local_scale=np.ones(k))
        if k and prior.is_paper:
            turned = _rotate(dense, np.linalg.qr(dense.loadings[:, :k], mode="complete")[0].T)
            states.append(SparseState(_with(turned, loadings=np.triu(turned.loadings))))
        else:
            states.append(_grouped_start(dense, rng) if k else SparseState(dense))
    return states


def _with(state: RegressionState, **fields: Any) -> RegressionState:
    """A start holds NumPy arrays where a running chain holds JAX's."""
    return state._replace(**fields)


def _rotate(state: RegressionState, rotation: Float[np.ndarray, "k k"]) -> RegressionState:
    return state._replace(scores=rotation @ state.scores, loadings=rotation @ state.loadings)


def _grouped_start(dense: RegressionState, rng: np.random.Generator) -> SparseState:
    """All factors start, in one cluster, with their clear loadings.

    Surplus factors die far sooner than missing ones are born, and clusters split sooner than they merge.
    """
    (k, p), n = dense.loadings.shape, dense.scores.shape[1]
    random_rotation = np.linalg.qr(rng.standard_normal((k, k)))[0]
    size = np.sqrt((dense.loadings**2).sum(0) + dense.psi**2)
    turned = _rotate(dense, varimax(random_rotation @ np.asarray(dense.loadings / size)) @ random_rotation)
    units = np.asarray(turned.loadings / turned.psi)
    units = np.where(n * units**2 > 2 * np.log(p + 20), units, 0)
    members = units != 0
    scale = np.sqrt((units**2).sum(1) / np.maximum(members.sum(1), 1))
    fields = {
        "loadings": units * turned.psi,
        "loading_scale": np.maximum(scale, 2 * sparse.LOADING_SCALE.low),
    }
    counts = np.append(members.sum(1), p - members.any(0).sum()) + 0.5
    weights = sum(SparsePrior.weight_concentration(k)) * counts / counts.sum()
    scales = rng.uniform(0.5, 2, 2) + np.array([sparse.OVERLAP_SCALE.low, sparse.LOADING_SPREAD.low])
    return SparseState(
        _with(turned, **fields), Grouping._make([np.zeros(k, np.int32), np.log(weights), *scales])
    )
