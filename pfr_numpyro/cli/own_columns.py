"""Across hosts, each process's share of a Parquet or .npy table."""

import numpy as np
import pandas as pd

from pfr_numpyro.cli import grids
from pfr_numpyro.cli.config import Config, Data, clean_label
from pfr_numpyro.cli.samples import Samples, matching, read_samples
from pfr_numpyro.cli.tables import ID_LABEL, LabelledTable, naming_unreadable, read_file
from pfr_numpyro.run.hosts import Hosts


def read_own_samples(config: Config) -> Samples:
    """Consecutive features for each process, in the processes' order."""
    hosts = Hosts.every_process()
    with hosts.failing_together():
        table, data = _own_table(config, hosts)
        samples = read_samples(config.model_copy(update={"data": data}), table)
    digests, widths = hosts.gather(samples.digest()), hosts.gather(samples.X.shape[1])
    return samples._replace(shares=tuple(zip(map(str, digests), map(int, widths), strict=True)))


def _own_table(config: Config, hosts: Hosts) -> tuple[LabelledTable, Data]:
    """Its features, with any column that may name or weight the rows, and the roles that those have."""
    data, path = config.data, config.data.path
    assert path is not None
    with naming_unreadable(path):
        if path.suffix.lower() == ".npy":
            width = grids.open_array(path).shape[data.samples == "rows"]
            names, is_float, index = [*map(str, range(width))], [True] * width, list[str]()
        else:
            names, is_float, index = grids.parquet_columns(path)
    labels = [*map(clean_label, names)]
    header = LabelledTable(
        [*labels, *index], grids.frame_grid(pd.DataFrame(columns=[*labels, *index])), [], False
    )
    found = {
        key: {entry: matching(header, [entry], f"data.{key}") for entry in getattr(data, key)}
        for key in ("drop", "keep")
    }
    named = {label.casefold() for label in (data.id, config.groups, data.sample_weight) if label}
    common = {
        at
        for at, label in enumerate(labels)
        if label.casefold() in named or (not is_float[at] and (at == 0 or ID_LABEL.fullmatch(label)))
    }
    dropped = {at for places in found["drop"].values() for at in places}
    features = [at for at in range(len(labels)) if at not in dropped]
    own = set(np.array_split(features, hosts.size)[hosts.place].tolist())
    read = own | common
    table = read_file(path, data, [], False, {at: names[at] for at in sorted(read)})
    visible = read | set(range(len(labels), len(header.labels)))
    roles = {
        key: [entry for entry, places in entries.items() if visible & set(places)]
        for key, entries in found.items()
    }
    roles["drop"] += [labels[at] for at in common - own]
    return table, data.model_copy(update=roles)
