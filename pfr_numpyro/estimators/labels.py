"""Users' column and class labels, of any type, as text that restores them exactly."""

import datetime
import json
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import pandas as pd


def to_plain(label: Any) -> Any:
    """A JSON value for a label. Types that JSON lacks become one-key objects."""
    if isinstance(label, np.datetime64 | datetime.datetime):
        moment = pd.Timestamp(label)
        return {"timestamp": [moment.isoformat(), getattr(moment.tz, "key", None)]}
    if isinstance(label, np.generic):
        label = label.item()
    match label:
        case None | bool() | int() | float() | str():
            return label
        case tuple():
            return {"tuple": [to_plain(part) for part in label]}
        case datetime.date():
            return {"date": label.isoformat()}
        case datetime.timedelta():
            return {"timedelta": pd.Timedelta(label).isoformat()}
        case pd.Period():
            return {"period": [str(label), label.freqstr]}
        case pd.Interval():
            return {"interval": [to_plain(label.left), to_plain(label.right), label.closed]}
    raise TypeError(f"The label {label!r}, a {type(label).__name__}, cannot be saved. Rename it as text.")


def from_plain(value: Any) -> Any:
    """The label that ``to_plain`` turned into ``value``."""
    match value:
        case {"tuple": parts}:
            return tuple(from_plain(part) for part in parts)
        case {"timestamp": [text, zone]}:
            return pd.Timestamp(text).tz_convert(zone) if zone else pd.Timestamp(text)
        case {"date": text}:
            return datetime.date.fromisoformat(text)
        case {"timedelta": text}:
            return pd.Timedelta(text)
        case {"period": [text, frequency]}:
            return pd.Period(text, frequency)
        case {"interval": [left, right, closed]}:
            return pd.Interval(from_plain(left), from_plain(right), closed)
    return value


def encode_labels(labels: Iterable[Hashable]) -> str:
    return json.dumps([to_plain(label) for label in labels])


def decode_labels(text: str) -> pd.Index:
    """The labels, in an index of their own type wherever pandas can make one without changing them."""
    labels = [from_plain(value) for value in json.loads(text)]
    typed = pd.Index(labels)
    return typed if encode_labels(typed) == text else pd.Index(labels, dtype=object, tupleize_cols=False)


def coordinate(labels: pd.Index) -> np.ndarray:
    """Labels as a netCDF coordinate: numbers stay numbers, and anything else becomes text."""
    if isinstance(labels.dtype, np.dtype) and labels.dtype.kind in "iuf":
        return labels.to_numpy()
    return np.array([str(label) for label in labels], dtype=object)
