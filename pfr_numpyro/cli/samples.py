"""A table's columns in the roles that a config gives them."""

import hashlib
import json
import logging
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from pfr_numpyro.cli.config import Config, TableFormat
from pfr_numpyro.cli.gap_codes import refuse_gap_codes
from pfr_numpyro.cli.grids import frame_grid
from pfr_numpyro.cli.identifiers import identify, output_index, suspect_ids
from pfr_numpyro.cli.numbers import decimal_mark, is_text, read_numbers
from pfr_numpyro.cli.packaged import packaged_table
from pfr_numpyro.cli.stray_rows import refuse_stray_rows, refuse_summary_features
from pfr_numpyro.cli.tables import LabelledTable, label_grid, read_file
from pfr_numpyro.cli.time_order import require_rising_dates
from pfr_numpyro.estimators.covariates import holds_levels
from pfr_numpyro.estimators.inputs import name_some

log = logging.getLogger(__name__)

LOGGED_CLASSES = 50


class Samples(NamedTuple):
    """What a fit is given. ``X`` ends with ``covariates``, which are categorical if they were text.

    Where ``X`` is one process's columns, ``shares`` has every process's digest and number of columns.
    """

    X: pd.DataFrame
    responses: dict[str, pd.Series]
    covariates: list[str]
    groups: pd.Series | None
    id_label: str | None
    weights: Float[np.ndarray, " n"] | None = None
    shares: tuple[tuple[str, int], ...] = ()

    @property
    def named_groups(self) -> Int[np.ndarray, " n"] | None:
        """A number for each row's group, if a column names the groups or ids repeat."""
        if self.groups is None and not self.X.index.has_duplicates:
            return None
        return pd.factorize(self.X.index if self.groups is None else self.groups)[0]

    def digest(self) -> str:
        """A hash of the values and labels, which saving the same table another way leaves unchanged."""
        if self.shares:
            return hashlib.sha256(json.dumps(self.shares).encode()).hexdigest()
        others = {name: column.tolist() for name, column in self.responses.items()}
        others |= {} if self.weights is None else {"": self.weights.tolist()}
        others |= self.X.select_dtypes("category").to_dict("list")
        groups = None if self.groups is None else self.groups.tolist()
        digest = hashlib.sha256(json.dumps([[*self.X.index], [*self.X.columns], others, groups]).encode())
        for row in self.X.select_dtypes("number").to_numpy():
            # Give every NaN one bit pattern, and turn -0.0 into 0.0.
            digest.update(np.where(np.isnan(row), np.nan, row + 0.0))
        return digest.hexdigest()


def read_samples(config: Config, table: LabelledTable | None = None) -> Samples:
    """From the config's table, or from a ``table`` that is read already."""
    data = config.data
    roles = _roles(config)
    unused: list[str] = []
    named = [*roles, data.id or "", config.groups or ""]
    if table is None and data.path is not None:
        table = read_file(data.path, data, named, "" in (*data.drop, *data.drop_samples))
    elif table is None:
        frame, unused = packaged_table(str(data.dataset))
        table = label_grid(frame_grid(frame), data, header=True)
    matches = matching(table, data.drop, "data.drop"), matching(table, data.keep, "data.keep")
    table = table.respelled(named)
    dropped, kept = ({table.labels[at] for at in found} for found in matches)
    positions = {label: table.position(label, key) for label, key in roles.items()}
    # A pattern in keep, such as "*", does not claim the id.
    in_full = set(map(str.casefold, data.keep))
    claimed = {label for label in kept if label.casefold() in in_full}
    table, ids = identify(table, data, {*roles, *claimed})
    if config.groups is not None:
        positions[config.groups] = table.position(
            config.groups, "data.groups" if data.groups else "evaluation.groups"
        )
    has_role = {*positions, ids.name}
    if table.first_is_id and table.labels[0] not in claimed:
        dropped.add(table.labels[0])
    if left_out := [label for label in table.labels if label in dropped and label not in has_role]:
        log.info("Dropping %s.", name_some(left_out))
    excluded = {*has_role, *dropped, *unused}
    predictors = [at for at, label in enumerate(table.labels) if label not in excluded]

    text = [label for label in data.covariates if _is_categorical(table, positions[label], data)]
    classifies = config.model == "partial_factor_classifier"
    categorical = {*text, *(data.responses if classifies else ())}
    # One column alone may not show whether its marks set off decimals or thousands.
    numeric = [*predictors, *(positions[label] for label in roles if label not in categorical)]
    data = data.model_copy(update={"decimal": decimal_mark(table, numeric, data)})

    X = _predictors(table, predictors, kept, data)
    refuse_stray_rows(X.to_numpy(), ids, table.places, data, axes=True)
    if data.samples == "columns":
        refuse_summary_features(X, kept)
    covariates = [
        (_categories if label in text else _quantities)(table, positions[label], data)
        for label in data.covariates
    ]
    id_label, ids = ids.name, output_index(ids, data)
    responses = {}
    for name in data.responses:
        y = (_classes if classifies else _quantities)(table, positions[name], data)
        if n_missing := y.isna().sum():
            log.info("%r is missing in %d samples, which inform only the factors.", name, n_missing)
        responses[name] = y.set_axis(ids)
    groups = None if config.groups is None else _complete_words(table, positions[config.groups], data)
    X = pd.concat([X, *covariates], axis=1).set_axis(ids)
    measured = (X if classifies else pd.concat([X, *responses.values()], axis=1)).drop(columns=text)
    refuse_gap_codes(measured.to_numpy(), list(measured.columns), kept)
    log.info("Read %d samples of %d features.", *X.shape)
    log_gaps(X)
    if groups is None and ids.has_duplicates:
        log.info("Rows that share an id form a group.")
    if getattr(config.estimator, "half_life", None) or (config.evaluation and config.evaluation.ordered):
        require_rising_dates(ids)
    weights = [_quantities(table, positions[label], data).to_numpy() for label in data.weight_columns]
    return Samples(X, responses, data.covariates, groups, id_label or None, *weights)


def _roles(config: Config) -> dict[str, str]:
    """The key that names each response and covariate, and the weights."""
    data = config.data
    roles: dict[str, str] = {}
    for key, labels in (
        ("data.response", data.responses),
        ("data.covariates", data.covariates),
        ("data.sample_weight", data.weight_columns),
    ):
        for label in labels:
            if label in roles or label == data.id:
                raise ValueError(f"{label!r} is named twice: in {roles.get(label, 'data.id')} and in {key}.")
            roles[label] = key
    return roles


def matching(table: LabelledTable, patterns: list[str], key: str) -> list[int]:
    """Where the labels stand that are listed, or fit a listed pattern with * or ?. Each entry must match."""
    labels, found = set(table.labels), set()
    for pattern in patterns:
        matches = [pattern] if pattern in labels else [each for each in labels if fnmatchcase(each, pattern)]
        if not matches and {"*", "?"} & set(pattern):
            matches = [each for each in labels if fnmatchcase(each.casefold(), pattern.casefold())]
        found.update(matches or [table.labels[table.position(pattern, key)]])
    return [at for at, label in enumerate(table.labels) if label in found]


def _predictors(
    table: LabelledTable, columns: list[int], kept: set[str], layout: TableFormat
) -> pd.DataFrame:
    labels = [table.labels[column] for column in columns]
    if not labels or not table.places:
        raise ValueError(f"No predictor or no sample is left. The header has {name_some(table.labels)}.")
    if "" in labels:
        raise ValueError('A column of the table has no name. Name it, or set data.drop = [""].')
    table.refuse_repeats(labels)
    values = read_numbers(table, columns, layout)
    suspects = suspect_ids(values, table.cells.text[:50, columns], labels, table.labels[0])
    if suspects := [label for label in suspects if label not in kept]:
        raise ValueError(
            f"The column {name_some(suspects)} looks like an id, and would be a predictor. Name it in "
            "data.id or data.drop or, if it is a predictor, in data.keep."
        )
    return pd.DataFrame(values, columns=labels, copy=False)


def log_gaps(X: pd.DataFrame) -> None:
    gaps = X.isna().to_numpy()
    if gaps.any():
        log.info(
            "Missing values: %d of %d, in %s.", gaps.sum(), gaps.size, name_some(X.columns[gaps.any(axis=0)])
        )


def _words(table: LabelledTable, position: int, layout: TableFormat) -> pd.Series:
    words = pd.Series(table.column(position), dtype=object, name=table.labels[position])
    return words.mask(words.isin(["", *layout.missing]), None)


def _complete_words(table: LabelledTable, position: int, layout: TableFormat) -> pd.Series:
    words = _words(table, position, layout)
    for row in np.flatnonzero(words.isna())[:1]:
        raise ValueError(
            f"{words.name!r} is missing in {table.places[row]}, and must be known. Fill it in, list the "
            "sample in data.drop_samples or, if its text is a real value, take that out of data.missing."
        )
    return words


def _is_categorical(table: LabelledTable, position: int, layout: TableFormat) -> bool:
    words = _words(table, position, layout).dropna()
    is_word = [is_text(np.array([word], table.cells.text.dtype), layout) for word in words]
    return holds_levels(words, np.array(is_word, bool))


def _categories(table: LabelledTable, position: int, layout: TableFormat) -> pd.Series:
    return _complete_words(table, position, layout).astype("category")


def _quantities(table: LabelledTable, position: int, layout: TableFormat) -> pd.Series:
    return pd.Series(read_numbers(table, [position], layout)[:, 0], name=table.labels[position])


def _classes(table: LabelledTable, position: int, layout: TableFormat) -> pd.Series:
    """Labels: whole numbers where they are written so, and otherwise text."""
    words = _words(table, position, layout)
    if words.dropna().str.fullmatch(r"[-+]?\d{1,15}([.,]0*)?").all():
        whole = [None if pd.isna(word) else int(word.replace(",", ".").partition(".")[0]) for word in words]
        words = pd.Series(whole, dtype=object if None in whole else int, name=words.name)
    counts = words.value_counts()
    if len(counts) < 2:
        raise ValueError(f"The classifier needs two classes, and {words.name!r} has {len(counts)}.")
    if len(counts) > 2:
        if (alike := counts.index.astype(str).str.casefold().duplicated(keep=False)).any():
            raise ValueError(
                f"{words.name!r} has classes that differ only in letter case: "
                f"{name_some(counts.index[alike])}. Spell each class in one way. "
                "If they are different classes, as genotypes are, rename them."
            )
        sizes = ", ".join(f"{label!r} ({count})" for label, count in counts.iloc[:LOGGED_CLASSES].items())
        log.info("%r has %d classes: %s.", words.name, len(counts), sizes)
    return words
