"""What a joint fit adds to a regression's tree, and one response's part of that tree."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pfr_numpyro.estimators.labels import coordinate, decode_labels, encode_labels
from pfr_numpyro.estimators.regression_training import Training
from pfr_numpyro.estimators.regression_tree import DRAW
from pfr_numpyro.run.runner import Run

PAIR = ("response", "other_response")


def add_responses(groups: dict[str, xr.Dataset], run: Run, training: Training) -> dict[str, xr.Dataset]:
    """Label the ``response`` dimension, and add the covariances along it. Classes are put in sorted order."""
    response, draws, labels = training.response, run.draws, training.response.labels
    assert labels is not None
    units = np.outer(*[np.broadcast_to(response.scale, len(labels))] * 2)
    added: dict[str, Any] = {"residual_covariance": ((*DRAW, *PAIR), units * draws["residual_covariance"])}
    if "kernel_covariance" in draws:
        added["kernel_covariance"] = (*DRAW, "kernel", *PAIR), units * draws["kernel_covariance"]
    added |= {name: (DRAW, draws[name]) for name in ["sigma" if response.numbers_classes else "coupling"]}
    coef = draws["beta"].mean(axis=(0, 1), dtype=float)
    scans = training.samples.scan_covariance(training.table.values, coef)
    order = np.arange(len(labels))
    if response.numbers_classes:
        order, observed = (
            labels.get_indexer(decode_labels(response.attrs["classes"])),
            groups["observed_data"],
        )
        numbers = np.argsort(order)[observed["y"].values.astype(int)]
        groups = groups | {"observed_data": observed.assign(y=("observation", numbers))}
    groups = groups | {
        "posterior": groups["posterior"].assign(added),
        "responses": xr.Dataset(
            {"scan_covariance": (PAIR, scans), "sampled_as": ("response", np.arange(len(labels)))},
            attrs={"labels": encode_labels(labels[order])},
        ),
    }

    def labelled(group: xr.Dataset) -> xr.Dataset:
        dims = [dim for dim in PAIR if dim in group.dims]
        group = group.assign_coords(dict.fromkeys(dims, coordinate(labels)))
        return group.isel(dict.fromkeys(dims, order)) if (np.diff(order) < 0).any() else group

    return {name: labelled(group) for name, group in groups.items()}


def response_labels(idata: xr.DataTree) -> pd.Index | None:
    """Those of the responses or classes of a joint fit."""
    return decode_labels(idata["responses"].attrs["labels"]) if "responses" in idata.children else None


def by_response(idata: xr.DataTree, name: str, table: Callable[[np.ndarray], pd.DataFrame]) -> pd.DataFrame:
    """A table of a posterior variable's draws. Those of a joint fit are stacked under their responses."""
    draws, labels = idata["posterior"].dataset[name].values, response_labels(idata)
    if labels is None:
        return table(draws)
    tables = [table(draws[:, :, index]) for index in range(len(labels))]
    rows, first = np.repeat(np.arange(len(labels)), len(tables[0])), tables[0].index
    levels = [np.tile(first.get_level_values(level), len(labels)) for level in range(first.nlevels)]
    names = ["response", *(name or "feature" for name in first.names)]
    return pd.concat(tables).set_axis(pd.MultiIndex.from_arrays([labels[rows], *levels], names=names))


def marginal_posteriors(idata: xr.DataTree) -> list[xr.Dataset]:
    """Each response's draws, as a single regression keeps them. They are views."""
    posterior = idata["posterior"].to_dataset()
    if "responses" not in idata.children:
        return [posterior]
    posterior = posterior.drop_dims("other_response").drop_vars("coupling", errors="ignore")
    scans = np.diag(idata["responses"].dataset["scan_covariance"].values)
    return [
        posterior.isel(response=index, drop=True).assign_attrs(scan_variance=float(variance))
        for index, variance in enumerate(scans)
    ]


def one_response(idata: xr.DataTree, index: int) -> xr.DataTree:
    """The tree of a single regression, with the same draws. It lacks the rows' joint log likelihood."""
    groups = {
        node.path: node.to_dataset().isel(response=index, drop=True, missing_dims="ignore")
        for node in idata.subtree
        if node.name not in ("posterior", "responses", "log_likelihood")
    }
    groups["/observed_data"] = groups["/observed_data"].dropna("observation")
    return xr.DataTree.from_dict(groups | {"/posterior": marginal_posteriors(idata)[index]})
