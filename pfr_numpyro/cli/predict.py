"""``pfr predict``: a saved model on a new table, whose columns are found by label."""

import json
import logging
from pathlib import Path
from typing import Any

import pandas as pd

from pfr_numpyro.cli.config import Prediction, TableFormat, clean_label
from pfr_numpyro.cli.config_file import apply_overrides, validate
from pfr_numpyro.cli.identifiers import identify, output_index
from pfr_numpyro.cli.models import model_of
from pfr_numpyro.cli.numbers import read_numbers
from pfr_numpyro.cli.samples import log_gaps
from pfr_numpyro.cli.stray_rows import refuse_stray_rows
from pfr_numpyro.cli.tables import LabelledTable, read_file
from pfr_numpyro.estimators.covariates import indicator_names, indicators, level_numbers
from pfr_numpyro.estimators.feature_mixin import FeatureMixin
from pfr_numpyro.estimators.inputs import name_some
from pfr_numpyro.estimators.loading import load

log = logging.getLogger(__name__)

# The attribute of a saved model in which `pfr run` records how it read its table.
TABLE_ATTRIBUTE = "table"


def predict(model_file: Path, table_file: Path, overrides: dict[str, Any], scores: bool) -> pd.DataFrame:
    try:
        estimator = load(model_file)
    except FileNotFoundError as error:
        raise ValueError(str(error)) from error
    saved = json.loads(estimator.idata_.attrs.get(TABLE_ATTRIBUTE, '{"layout": {}}'))
    # Before format 3, `pfr run` coded text covariates itself, and the model's columns are their indicators.
    coded = saved.get("levels", {})
    levels = estimator._features.levels if isinstance(estimator, FeatureMixin) else {}
    fitted_id = saved["layout"].pop("id", None)
    if overrides.get("data.samples") == "rows":
        saved["layout"].pop("feature_names", None)
    settings = {"data": saved["layout"]}
    apply_overrides(settings, overrides)
    options = validate(Prediction, settings, "--set")
    layout, fitted = options.data, estimator._columns
    labels = [] if fitted is None else [clean_label(str(label)) for label in fitted]

    named = [*labels, *coded, layout.id or fitted_id or ""]
    table = read_file(table_file, layout, named, drops_unnamed=fitted is not None).respelled(named)
    if layout.id is None and not table.first_is_id and fitted_id in table.labels:
        layout = layout.model_copy(update={"id": fitted_id})
    table, ids = identify(table, layout, {*labels, *coded})
    if fitted is None:
        X = _by_position(table, levels, ids.name, layout)
    else:
        X = _by_label(table, labels, levels, coded, ids.name, layout).set_axis(fitted, axis=1)
    refuse_stray_rows(
        (numbers := X.select_dtypes("number")).to_numpy(), ids, table.places, layout, axes=False
    )
    log_gaps(numbers)
    found = model_of(estimator, options.report).description(estimator, X.set_axis(output_index(ids, layout)))
    if "outlier" in found and (unlike := found["outlier"]).any():
        log.warning(
            "%d of %d rows are unlike the training rows (%s), so their predictions may be far off.%s",
            *(unlike.sum(), len(found), name_some(found.index[unlike])),
            " Check the table's units and preprocessing." * bool(unlike.mean() > 0.5),
        )
    return _answers_first(found if scores else found.drop(columns=estimator.get_feature_names_out()))


def _answers_first(described: pd.DataFrame) -> pd.DataFrame:
    """The prediction, its interval and the outlier flag, and then the details."""
    if "score_distance" not in described:
        return described
    answers = described.columns[: described.columns.get_loc("score_distance")]
    first = [*(name for name in answers if name.partition("_")[0] != "sd"), "outlier"]
    return described[[*first, *described.columns.drop(first)]]


def _by_label(
    table: LabelledTable,
    labels: list[str],
    levels: dict[int, list[Any]],
    coded: dict[str, list[str]],
    id_label: Any,
    layout: TableFormat,
) -> pd.DataFrame:
    made = {name for label in coded for name in indicator_names(label, coded[label])}
    plain = [label for label in labels if label not in made]
    position = {label: at for at, label in enumerate(table.labels)}
    if absent := [label for label in (*plain, *coded) if label not in position]:
        raise ValueError(
            f"The table lacks columns that the model uses: {name_some(absent)}. Its header has "
            f"{name_some(table.labels)}. For another layout, use --set data.samples=... or data.skip_rows=..."
        )
    table.refuse_repeats([*plain, *coded])
    used = {*plain, *coded, id_label}
    if unused := [label for label in table.labels if label not in used]:
        log.info("The model does not use %s.", name_some(unused))
    X = _read_columns(table, [position[label] for label in plain], levels, layout).set_axis(plain, axis=1)
    for label, known in coded.items():
        numbers = level_numbers(_as_levels(table, position[label], known, layout), known)
        X = X.join(pd.DataFrame(indicators(numbers, known), columns=indicator_names(label, known)))
    return X[labels]


def _by_position(
    table: LabelledTable, levels: dict[int, list[Any]], id_label: Any, layout: TableFormat
) -> pd.DataFrame:
    """For a model that was fitted to a bare array."""
    columns = [at for at, label in enumerate(table.labels) if label != id_label]
    log.info("The model has no column names, so the table's %d columns are taken in order.", len(columns))
    return _read_columns(table, columns, levels, layout)


def _read_columns(
    table: LabelledTable, columns: list[int], levels: dict[int, list[Any]], layout: TableFormat
) -> pd.DataFrame:
    """The table's ``columns``, numbered from 0. Those whose number is in ``levels`` are not quantities."""
    numeric = {place: column for place, column in enumerate(columns) if place not in levels}
    numbers = pd.DataFrame(read_numbers(table, [*numeric.values()], layout), columns=[*numeric])
    text = [
        _as_levels(table, column, levels[place], layout).rename(place)
        for place, column in enumerate(columns)
        if place in levels
    ]
    return pd.concat([numbers, *text], axis=1).sort_index(axis=1)


def _as_levels(table: LabelledTable, column: int, levels: list[Any], layout: TableFormat) -> pd.Series:
    """The level that each cell spells. Any other cell is left for the model to refuse."""
    if all(isinstance(level, int | float) for level in levels):
        cells, spellings = read_numbers(table, [column], layout)[:, 0].tolist(), levels
    else:
        cells, spellings = table.column(column), [*map(clean_label, pd.Index(levels).astype(str))]
    spelled = dict.fromkeys(["", *layout.missing]) | dict(zip(spellings, levels, strict=True))
    return pd.Series([spelled.get(cell, cell) for cell in cells], dtype=object, name=table.labels[column])
