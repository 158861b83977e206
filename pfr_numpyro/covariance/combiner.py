"""Shards' draws as ArviZ trees, and their combination into one posterior."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Float, Int

from pfr_numpyro.covariance.posterior import CovariancePosterior

DRAW_DIMS = {
    "scaled_loadings": ("chain", "draw", "factor", "feature"),
    "scaled_mean": ("chain", "draw", "feature"),
    "scaled_noise_variance": ("chain", "draw", "feature"),
}
COLUMN_FIELDS = ("position", "shard", "center", "scale", "complete")


def posterior_tree(
    loadings: Float[np.ndarray, "chain draw k width"],
    mean: Float[np.ndarray, "chain draw width"],
    noise_variance: Float[np.ndarray, "chain draw width"],
    rho: Float[np.ndarray, "chain draw"],
    columns: dict[str, np.ndarray],
) -> xr.DataTree:
    """A tree of draws for the variables (x - center) / scale.

    ``columns`` holds each variable's ``position`` among all variables, ``shard``, ``center``, ``scale``,
    ``feature`` (its label) and ``complete`` (whether it had no gaps). Constant variables belong to
    shard -1, and have draws of zero.
    """
    arrays = zip(DRAW_DIMS.items(), (loadings, mean, noise_variance), strict=True)
    variables: dict[str, Any] = {name: (dims, array) for (name, dims), array in arrays}
    coords = dict(zip(("chain", "draw", "factor"), map(np.arange, loadings.shape), strict=False))
    labels = {"feature": columns["feature"]}
    posterior = xr.Dataset(variables | {"rho": (("chain", "draw"), rho)}, coords | labels)
    constant = xr.Dataset({name: ("feature", columns[name]) for name in COLUMN_FIELDS}, labels)
    return xr.DataTree.from_dict({"posterior": posterior, "constant_data": constant})


def split_shards(tree: xr.DataTree) -> list[xr.DataTree]:
    """A fit's ``idata_`` as one tree for each shard."""
    shard = tree["constant_data"].dataset["shard"].values
    groups = {name: tree[name].to_dataset() for name in ("posterior", "constant_data")}
    return [
        xr.DataTree.from_dict({name: group.isel(feature=shard == label) for name, group in groups.items()})
        for label in np.unique(shard)
    ]


def combine_shards(trees: Sequence[xr.DataTree]) -> CovariancePosterior:
    """Join the trees of one run's shards, given in any order, into the posterior of the whole Σ."""
    if not len(trees):
        raise ValueError("There are no shards to combine.")
    draws = [tree["posterior"].dataset for tree in trees]
    rho, k = draws[0]["rho"].values, draws[0].sizes["factor"]
    if any(not np.array_equal(part["rho"], rho) or part.sizes["factor"] != k for part in draws):
        raise ValueError(
            "These shards differ in their draws of rho or factors, so they are not from one run."
        )
    if len({part.attrs.get("run") for part in draws}) > 1:
        raise ValueError("These shards come from different runs, so their factors do not correspond.")
    positions = [tree["constant_data"].dataset["position"].values for tree in trees]
    every = np.sort(np.concatenate(positions))
    if not np.array_equal(every, np.arange(draws[0].attrs.get("n_features", len(every)))):
        raise ValueError("The shards must hold every variable once: a shard is missing or repeated.")

    def join(group: str, name: str) -> np.ndarray:
        return interleave([tree[group].dataset[name].values for tree in trees], positions)

    columns = {name: join("constant_data", name) for name in (*COLUMN_FIELDS, "feature")}
    loadings, mean, noise_variance = (join("posterior", name) for name in DRAW_DIMS)
    combined = posterior_tree(loadings, mean, noise_variance, rho, columns)
    combined["posterior"].attrs = dict(draws[0].attrs)
    return CovariancePosterior(combined)


def interleave(parts: list[np.ndarray], positions: list[Int[np.ndarray, " _"]]) -> np.ndarray:
    """Put the parts' last axes in order, a leading row at a time, so that no second copy is made."""
    order = np.argsort(np.concatenate(positions))
    if len(parts) == 1 and (np.diff(order) > 0).all():
        return parts[0]
    whole = np.empty((*parts[0].shape[:-1], len(order)), np.result_type(*parts))
    for index in np.ndindex(whole.shape[:-1][:2]):
        np.concatenate([part[index] for part in parts], axis=-1).take(order, axis=-1, out=whole[index])
    return whole
