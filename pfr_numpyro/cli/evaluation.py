"""Held-out samples: the splits, and the predictions of fits to the other samples."""

import logging
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from sklearn.base import clone
from sklearn.model_selection import GroupShuffleSplit, ShuffleSplit, StratifiedShuffleSplit

from pfr_numpyro.cli.config import Evaluation
from pfr_numpyro.cli.models import Model
from pfr_numpyro.cli.samples import Samples
from pfr_numpyro.cli.time_order import ordered_splits, past_rows
from pfr_numpyro.estimators.baselines import shuffled_folds
from pfr_numpyro.estimators.inputs import name_some
from pfr_numpyro.spectral.repeats import find_repeats

log = logging.getLogger(__name__)

type Responses = pd.Series | pd.DataFrame | None
# A regression's, after any preprocessing.
type Predictors = Float[np.ndarray, "n p"] | None


class Split(NamedTuple):
    """Rows to fit and rows to test, and the group of every row."""

    train: Int[np.ndarray, " _train"]
    test: Int[np.ndarray, " _test"]
    groups: Int[np.ndarray, " n"] | None


def make_splits(
    settings: Evaluation, samples: Samples, y: Responses, predictors: Predictors, stratify: bool
) -> list[Split]:
    """Only samples with a response are tested. The rest always train, unless their group is under test."""
    labelled = rows = np.arange(len(samples.X))
    if y is not None:
        table = pd.DataFrame(y)
        labelled, y = rows[table.notna().any(axis=1)], table[table.nunique().idxmax()]
    groups = _groups(samples, y, predictors, stratify)
    labels = labelled if y is None else pd.factorize(y.iloc[labelled])[0]
    labelled_groups = None if groups is None else groups[labelled]
    try:
        if settings.ordered:
            pairs = ordered_splits(settings, labelled)
        elif settings.folds is not None:
            pairs = shuffled_folds(
                labels, labelled_groups, settings.folds, stratify=stratify, random_state=settings.random_state
            )
        else:
            ungrouped = StratifiedShuffleSplit if stratify else ShuffleSplit
            splitter = ungrouped if groups is None else GroupShuffleSplit
            once = splitter(1, test_size=settings.test_fraction, random_state=settings.random_state)
            pairs = list(once.split(labels, labels, labelled_groups))
    except ValueError as error:
        raise ValueError(f"[evaluation] cannot split these samples: {error}") from error
    group_of_row = rows if groups is None else groups
    tests = [np.sort(labelled[test]) for _, test in pairs if len(test)]
    splits = [Split(rows[~np.isin(group_of_row, group_of_row[test])], test, groups) for test in tests]
    if settings.ordered:
        splits = [split._replace(train=past_rows(split.train, split.test, settings)) for split in splits]
    if stratify and y is not None and any(y.iloc[split.train].nunique() < y.nunique() for split in splits):
        raise ValueError(f"[evaluation] leaves a training set without every class of {y.name!r}.")
    return splits


def _groups(
    samples: Samples, y: pd.Series | None, predictors: Predictors, nominal: bool
) -> Int[np.ndarray, " n"] | None:
    """A repeat of a test row among the training rows would flatter every method."""
    if y is None or predictors is None or samples.named_groups is not None:
        return samples.named_groups
    levels = pd.factorize(y)[0]
    numbers = y.to_numpy() if y.dtype.kind == "f" else np.where(levels < 0, np.nan, levels)
    found = find_repeats(predictors, numbers, np.zeros(len(y), int), nominal)
    if len(np.unique(found)) == len(y):
        return None
    log.info("Rows that repeat each other stay together in the evaluation.")
    return found


def fit_rows(estimator: Any, samples: Samples, y: Responses, rows: Any = slice(None)) -> Any:
    """A copy of the estimator, fitted to these rows. A regression is told their groups."""
    if y is None:
        weights = None if samples.weights is None else samples.weights[rows]
        return clone(estimator).fit(samples.X.iloc[rows], None, weights, own_columns=bool(samples.shares))
    groups = samples.named_groups
    return clone(estimator).fit(samples.X.iloc[rows], y.iloc[rows], None if groups is None else groups[rows])


def each_response(estimator: Any, y: Responses) -> list[tuple[Any, pd.Series | None]]:
    """Each response of a fit, with the model of it alone."""
    if isinstance(y, pd.DataFrame):
        return [(estimator.for_response(name), y[name]) for name in y]
    return [(estimator, y)]


def predict_held_out(
    model: Model, estimator: Any, samples: Samples, y: Responses, split: Split, with_baselines: bool
) -> list[dict[str, Any]]:
    """For each response, the model's and the baselines' predictions for the test rows, as lists by column."""
    parts = each_response(fit_rows(estimator, samples, y, split.train), y)
    X = _with_seen_levels(samples.X, split.train)
    return [_predict_one(model, fitted, X, own, split, with_baselines) for fitted, own in parts]


def _with_seen_levels(X: pd.DataFrame, train: Int[np.ndarray, " _"]) -> pd.DataFrame:
    """A fit knows nothing of a level that only held-out rows have, and they must still be scored."""
    X = X.copy(deep=False)
    for label, column in X.select_dtypes("category").items():
        if (unseen := ~column.isin(column.iloc[train]).to_numpy()).any():
            X[label] = column.mask(unseen, commonest := column.iloc[train].mode()[0])
            log.warning(
                "No training row has %s as its %r, so those held-out rows are predicted as %r.",
                *(name_some(column[unseen].unique()), label, commonest),
            )
    return X


def _predict_one(
    model: Model, fitted: Any, X: pd.DataFrame, y: pd.Series | None, split: Split, with_baselines: bool
) -> dict[str, Any]:
    result = {"answers": model.answers(fitted, X.iloc[split.test]).to_dict("list"), "baselines": {}}
    if with_baselines:
        X = X if y is None else fitted.preprocessed(X)
        rows = split.train if y is None else split.train[y.iloc[split.train].notna()]
        others = model.baselines(
            X.iloc[rows].to_numpy(),
            None if y is None else y.iloc[rows].to_numpy(),
            None if split.groups is None else split.groups[rows],
            X.iloc[split.test].to_numpy(),
        )
        result["baselines"] = {name: values.tolist() for name, values in others.items()}
    return result


def score_held_out(
    model: Model, X: pd.DataFrame, y: pd.Series | None, splits: list[Split], results: list[dict[str, Any]]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The held-out predictions in the table's order, and the scores of each method over them all."""
    held_out = pd.concat(
        pd.DataFrame({"fold": fold, **result["answers"], **result["baselines"]}, split.test)
        for fold, (split, result) in enumerate(zip(splits, results, strict=True), 1)
    ).sort_index()
    if y is not None:
        held_out.insert(1, "observed", y.iloc[held_out.index].to_numpy())
        held_out = held_out.dropna(subset="observed")
    names = list(dict.fromkeys(name for result in results for name in result["baselines"]))
    scores = model.scores(held_out, names).rename_axis("method")
    return held_out.set_axis(X.index[held_out.index]), scores
