"""A fit's start and data, where each process holds only its own columns."""

from collections.abc import Callable

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Float, Int

from pfr_numpyro.covariance.shards import SPLIT, Partition, random_shards
from pfr_numpyro.covariance.state import ShardData, gap_capacity, split_data
from pfr_numpyro.run.hosts import Hosts
from pfr_numpyro.spectral.factor_analysis import MIN_NOISE_SHARE, Spectral
from pfr_numpyro.spectral.rank import SPARE_FACTORS
from pfr_numpyro.spectral.screening import BLOCK, FALSE_PAIR_RATE, critical_square, unit_columns

# The start is found on this many evenly spaced columns, and at most as many more that are in pairs.
SAMPLE_COLUMNS = 5000

type Table = Float[np.ndarray, "n width"]
type FirstFit = Callable[[np.ndarray], tuple[Spectral, int]]


def shard_own_columns(
    X: Table, n_shards: int, mesh: Mesh, hosts: Hosts, rng: np.random.Generator
) -> tuple[Partition, ShardData, int]:
    """Each process's columns at random among its devices' shards, the placed data, and its gaps' bound."""
    owners = np.repeat([device.process_index for device in mesh.devices], n_shards // mesh.size)
    shards, own = np.flatnonzero(owners == hosts.place), hosts.own(X.shape[1])
    with hosts.failing_together():
        if X.shape[1] < len(shards):
            raise ValueError(f"{X.shape[1]} varying columns are too few for {len(shards)} shards.")
    partition = Partition.from_labels(hosts.join(shards[random_shards(X.shape[1], len(shards), rng)]))
    part = Partition(np.maximum(partition.columns[shards] - own.start, -1))
    capacity = int(max(hosts.gather(gap_capacity(np.isnan(X), part))))
    data = split_data(X, part, capacity > 0)
    return partition, jax.make_array_from_process_local_data(NamedSharding(mesh, SPLIT), data), capacity


def fit_through_a_sample(X: Table, hosts: Hosts, first_fit: FirstFit) -> tuple[Spectral, int]:
    """``first_fit`` of some columns from every process, extended to all by regression on its scores."""
    width, p = X.shape[1], int(sum(hosts.gather(X.shape[1])))
    if p <= SAMPLE_COLUMNS:
        return first_fit(hosts.join(X))

    def fit(columns: Int[np.ndarray, " m"]) -> tuple[Spectral, int]:
        """Process 0's, since unlike processors could differ on the rank."""
        spectral, limit = first_fit(hosts.join(X[:, columns]))
        kept = spectral.rank + SPARE_FACTORS
        spectral = spectral._replace(loadings=spectral.loadings[:kept], scores=spectral.scores[:, :kept])
        *fields, agreed = (hosts.gather(value)[0] for value in (*spectral, limit))
        return Spectral._make(field if field.ndim else field.item() for field in fields), int(agreed)

    count = SAMPLE_COLUMNS * width // p
    spaced = np.arange(count) * width // max(count, 1)
    spectral, _ = fit(spaced)
    strength = _best_partners(unit_columns(_regress(X, spectral)[1]).astype(np.float32), hosts)
    dof = (~np.isnan(X)).sum(axis=0) - 1 - spectral.rank
    strength *= strength > critical_square(dof, FALSE_PAIR_RATE / (p * (p - 1) / 2))
    paired = strength > np.sort(hosts.join(strength))[-SAMPLE_COLUMNS - 1]
    sample = np.union1d(spaced, np.flatnonzero(paired))
    spectral, limit = fit(sample)
    return _extend(X, spectral, sample, hosts), limit


def _regress(X: Table, spectral: Spectral) -> tuple[Float[np.ndarray, "k width"], Table]:
    """Each column's mean and loadings, and its residuals over the rows' sizes."""
    row_sd = np.sqrt(spectral.row_variance)[:, None]
    design = np.column_stack([np.ones(len(X)), spectral.scores[:, : spectral.rank]]) / row_sd
    rows = np.nan_to_num(X) / row_sd
    coefficients = np.linalg.pinv(design) @ rows
    return coefficients, np.where(np.isnan(X), 0, rows - design @ coefficients)


def _best_partners(unit: Table, hosts: Hosts) -> Float[np.ndarray, " width"]:
    """Each column's largest squared correlation with any other. The processes pass blocks round in turn."""
    strength = np.zeros(unit.shape[1])
    for first in range(0, int(max(hosts.gather(unit.shape[1]))), BLOCK):
        for place, block in enumerate(hosts.gather(unit[:, first : first + BLOCK])):
            for start in range(0, unit.shape[1], BLOCK):
                rows = slice(start, start + BLOCK)
                squares = (unit[:, rows].T @ block) ** 2
                if (place, first) == (hosts.place, start):
                    np.fill_diagonal(squares, 0)
                strength[rows] = np.maximum(strength[rows], squares.max(axis=1, initial=0))
    return strength


def _extend(X: Table, spectral: Spectral, sample: Int[np.ndarray, " m"], hosts: Hosts) -> Spectral:
    """The sampled columns keep their fit. The others join a small group only if they clearly belong."""
    (coefficients, residuals), rank = _regress(X, spectral), spectral.rank
    dof = np.maximum((~np.isnan(X)).sum(axis=0) - 1 - rank, 1)
    noise = np.maximum((residuals**2).sum(axis=0) / dof, MIN_NOISE_SHARE * np.nanvar(X, axis=0))
    mean, loadings = coefficients[0], np.pad(coefficients[1:], ((0, len(spectral.loadings) - rank), (0, 0)))
    is_group = (spectral.loadings == 0).any(axis=1, keepdims=True)
    loadings[is_group & (dof * loadings**2 < 2 * np.log(X.size) * noise)] = 0
    own, found = hosts.own(len(sample)), {"loadings": loadings, "noise_variance": noise, "mean": mean}
    for name, values in found.items():
        values[..., sample] = getattr(spectral, name)[..., own]
    return spectral._replace(**{name: hosts.join(values) for name, values in found.items()})  # type: ignore[arg-type]
