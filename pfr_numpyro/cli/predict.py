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
from pfr_numpyro.cli.samples import indicators, log_gaps, read_covariates
from pfr_numpyro.cli.stray_rows import refuse_stray_rows
from pfr_numpyro.cli.tables import LabelledTable, read_file
from pfr_numpyro.estimators.inputs import name_some
from pfr_numpyro.estimators.loading import load

log = logging.getLogger(__name__)

# The attribute of a saved model in which `pfr run` records how it read its table.
TABLE_ATTRIBUTE = "table"


def predict(model_file: Path, table_file: Path, overrides: dict[str, Any]) -> pd.DataFrame:
    try:
        estimator = load(model_file)
    except FileNotFoundError as error:
        raise ValueError(str(error)) from error
    saved = json.loads(estimator.idata_.attrs.get(TABLE_ATTRIBUTE, '{"layout": {}, "levels": {}}'))
    fitted_id = saved["layout"].pop("id", None)
    if overrides.get("data.samples") == "rows":
        saved["layout"].pop("feature_names", None)
    settings = {"data": saved["layout"]}
    apply_overrides(settings, overrides)
    options = validate(Prediction, settings, "--set")
    layout, fitted = options.data, estimator._columns
    labels = [] if fitted is None else [clean_label(str(label)) for label in fitted]

    named = [*labels, *saved["levels"], layout.id or fitted_id or ""]
    table = read_file(table_file, layout, named, drops_unnamed=fitted is not None).respelled(named)
    if layout.id is None and not table.first_is_id and fitted_id in table.labels:
        layout = layout.model_copy(update={"id": fitted_id})
    table, ids = identify(table, layout, {*labels, *saved["levels"]})
    if fitted is None:
        X = _by_position(table, ids.name, layout)
    else:
        X = _by_label(table, labels, saved["levels"], ids.name, layout).set_axis(fitted, axis=1)
    refuse_stray_rows(X.to_numpy(), ids, table.places, layout, axes=False)
    log_gaps(X)
    found = model_of(estimator, options.report).description(estimator, X.set_axis(output_index(ids, layout)))
    if "outlier" in found and (unlike := found["outlier"]).any():
        log.warning(
            "%d of %d rows are unlike the training rows (%s), so their predictions may be far off.%s",
            *(unlike.sum(), len(found), name_some(found.index[unlike])),
            " Check the table's units and preprocessing." * bool(unlike.mean() > 0.5),
        )
    return found


def _by_label(
    table: LabelledTable, labels: list[str], levels: dict[str, list[str]], id_label: Any, layout: TableFormat
) -> pd.DataFrame:
    coded = {name for label in levels for name, _ in indicators(label, levels[label])}
    plain = [label for label in labels if label not in coded]
    position = {label: at for at, label in enumerate(table.labels)}
    if absent := [label for label in (*plain, *levels) if label not in position]:
        raise ValueError(
            f"The table lacks columns that the model uses: {name_some(absent)}. Its header has "
            f"{name_some(table.labels)}. For another layout, use --set data.samples=... or data.skip_rows=..."
        )
    table.refuse_repeats(plain)
    used = {*plain, *levels, id_label}
    if unused := [label for label in table.labels if label not in used]:
        log.info("The model does not use %s.", name_some(unused))
    values = pd.DataFrame(read_numbers(table, [position[label] for label in plain], layout), columns=plain)
    return pd.concat([values, read_covariates(table, list(levels), levels, layout)], axis=1)[labels]


def _by_position(table: LabelledTable, id_label: Any, layout: TableFormat) -> pd.DataFrame:
    """For a model that was fitted to a bare array."""
    columns = [at for at, label in enumerate(table.labels) if label != id_label]
    log.info("The model has no column names, so the table's %d columns are taken in order.", len(columns))
    return pd.DataFrame(read_numbers(table, columns, layout))
