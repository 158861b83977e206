"""From the columns of X to a regression's features: rows are preprocessed, and text covariates coded."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Bool, Int

from pfr_numpyro.estimators.axis import find_bands, run_starts
from pfr_numpyro.estimators.covariates import indicator_names, indicators, level_numbers, read_levels
from pfr_numpyro.estimators.inputs import Table, name_some, read_table
from pfr_numpyro.estimators.labels import decode_labels, encode_labels
from pfr_numpyro.estimators.preprocessing import FittedStep, fit_steps
from pfr_numpyro.estimators.regression_design import MIN_ROWS, covariate_mask, listed_columns
from pfr_numpyro.estimators.steps import Step

GROUP = "preprocessing"


class Preprocessed(NamedTuple):
    """A table of features, and the cells that a step made gaps because they were wild."""

    table: Table
    wild: Bool[np.ndarray, "n feature"]


@dataclass(frozen=True, eq=False)
class Features:
    """``columns`` has X's labels, if it had any. ``levels`` has each coded covariate's, by position."""

    columns: pd.Index | None
    kept: Bool[np.ndarray, " input"]
    levels: dict[int, list[Any]]
    steps: list[FittedStep]

    @cached_property
    def sources(self) -> Int[np.ndarray, " feature"]:
        """The position in X of the column that each feature comes from."""
        counts = self.kept.astype(int)
        counts[[*self.levels]] = [len(levels) - 1 for levels in self.levels.values()]
        return np.repeat(np.arange(len(counts)), counts)

    @property
    def input_labels(self) -> pd.Index:
        return pd.RangeIndex(len(self.kept)) if self.columns is None else self.columns

    @cached_property
    def labels(self) -> pd.Index:
        given = self.input_labels
        if not self.levels:
            return given if self.kept.all() else given[self.kept]
        labels = given.to_flat_index().astype(object).to_numpy()[self.sources]
        for position, levels in self.levels.items():
            labels[self.sources == position] = indicator_names(given[position], levels)
        found = pd.Index(labels.tolist(), name=given.name, tupleize_cols=False)
        if (clashes := found.duplicated(keep=False) & np.isin(self.sources, [*self.levels])).any():
            raise ValueError(
                f"The covariates' indicators would repeat the names {name_some(found[clashes])}."
            )
        return found

    def find_bands(self, bands: list[Any], chosen: Bool[np.ndarray, " feature"]) -> list[np.ndarray]:
        """The ``chosen`` features in each band, whose ends are read as those of a step are."""
        eligible = np.isin(np.arange(len(self.kept)), self.sources[chosen])
        return [
            np.searchsorted(self.sources, each) for each in find_bands(bands, self.input_labels, eligible)
        ]

    def runs(self, chosen: Bool[np.ndarray, " feature"]) -> list[np.ndarray]:
        """The ``chosen`` features, cut where their labels break or a range left columns out."""
        if not len(places := np.flatnonzero(chosen)):
            return []
        consecutive = np.arange(len(places)) + np.cumsum(~self.kept)[self.sources[places]]
        return np.split(places, run_starts(self.labels[places], consecutive)[1:])

    def number_levels(self, frame: pd.DataFrame) -> pd.DataFrame:
        """The frame with a number for each level. One of the wrong width is left for its reader to refuse."""
        return _numbered(frame, self.levels) if frame.shape[1] == len(self.kept) else frame

    def apply(self, table: Table) -> Preprocessed:
        """The features of rows that were read through ``number_levels``."""
        wild = np.zeros(table.values.shape, bool)
        if self.steps:
            table, gaps = table._replace(values=table.values.copy()), np.isnan(table.values)
            for step in self.steps:
                wild |= step.apply(table, gaps)
        if self.kept.all() and not self.levels:
            return Preprocessed(table, wild)
        values = table.values.take(self.sources, axis=1)
        for position, levels in self.levels.items():
            values[:, self.sources == position] = indicators(table.values[:, position], levels)
        return Preprocessed(Table(values, self.labels, table.rows), wild[:, self.sources])

    def describe(self) -> str:
        """A sentence on what is done to X, or nothing."""
        done = [" then ".join(step.step.name for step in self.steps)] * bool(self.steps)
        done += [f"{self.kept.sum():,} columns kept"] * (not self.kept.all())
        done += [f"{self.input_labels[at]} coded against {levels[0]}" for at, levels in self.levels.items()]
        return f"Preprocessing: {'; '.join(done)}" * bool(done)

    def groups(self) -> dict[str, xr.Dataset]:
        """The tree's groups. There are none if the features are X's own columns."""
        if self.kept.all() and not (self.levels or self.steps):
            return {}
        levels = {f"levels_{position}": encode_labels(each) for position, each in self.levels.items()}
        steps = {f"{GROUP}/step_{index}": step.to_dataset() for index, step in enumerate(self.steps)}
        return {GROUP: xr.Dataset({"kept": ("input", self.kept)}, attrs=levels), **steps}

    @classmethod
    def stored(cls, idata: xr.DataTree, columns: pd.Index | None) -> "Features":
        """The inverse of ``groups``."""
        if (group := idata.children.get(GROUP)) is None:
            return cls(columns, np.ones(idata["constant_data"].sizes["feature"], bool), {}, [])
        levels = {
            int(str(name).removeprefix("levels_")): decode_labels(text).tolist()
            for name, text in group.attrs.items()
        }
        steps = [group.children[f"step_{index}"].to_dataset() for index in range(len(group.children))]
        return cls(columns, group.dataset["kept"].values, levels, [*map(FittedStep.from_dataset, steps)])


def fit_features(
    X: Any, covariates: Any, steps: list[Step], robust: bool
) -> tuple[Features, Preprocessed, Bool[np.ndarray, " feature"]]:
    """What the training rows fix about the features, those rows' own, and which of them are covariates."""
    levels: dict[int, list[Any]] = {}

    def number_levels(frame: pd.DataFrame) -> pd.DataFrame:
        for position in sorted(set(listed_columns(covariates, frame.columns))):
            if found := read_levels(frame.iloc[:, position]):
                levels[position] = found
        return _numbered(frame, levels)

    table = read_table(X, min_rows=MIN_ROWS, recode=None if covariates is None else number_levels)
    named = covariate_mask(table, covariates)
    fitted, kept = fit_steps(steps, table, named, robust) if steps else ([], np.ones(len(named), bool))
    features = Features(table.columns, kept, levels, fitted)
    if not len(features.sources):
        raise ValueError("X holds only covariates that have one level, so there is nothing to regress on.")
    return features, features.apply(table), named[features.sources]


def _numbered(frame: pd.DataFrame, levels: dict[int, list[Any]]) -> pd.DataFrame:
    frame = frame.copy(deep=False)
    for position, each in levels.items():
        frame.isetitem(position, level_numbers(frame.iloc[:, position], each))
    return frame
