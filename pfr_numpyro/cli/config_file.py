"""A config from its file and the command line, with errors that name the key."""

import dataclasses
import difflib
import tomllib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from pfr_numpyro.cli.config import Config, CovarianceConfig, RegressionConfig

PATH_KEYS = ("output", "data.path", "compute.cache")
SYNONYMS = {
    "seed": "estimator.random_state",
    "bands": "report.band_effects",
    "precision": "estimator.dtype",
    "target": "data.response",
    "delimiter": "data.separator",
    "transpose": "data.samples",
    "id_column": "data.id",
}


def nearest(word: str, choices: Iterable[str]) -> str | None:
    """The choice most like ``word``, whatever its letter case, if any is like it at all."""
    folded = {choice.casefold(): choice for choice in choices}
    matches = difflib.get_close_matches(word.casefold(), folded, n=1, cutoff=0.5)
    return folded[matches[0]] if matches else None


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Read ``KEY=VALUE`` texts. A value is TOML, or else plain text."""
    overrides = {}
    for assignment in assignments:
        key, equals, text = (part.strip(" ") for part in assignment.partition("="))
        if not equals:
            raise ValueError(f"--set takes KEY=VALUE, as in estimator.num_samples=500, not {assignment!r}.")
        try:
            overrides[key] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            overrides[key] = text
    return overrides


def load_config(path: Path, overrides: dict[str, Any]) -> Config:
    """Paths in the file are relative to it, and those in ``overrides`` to the current folder."""
    try:
        settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ValueError(f"Cannot read {path} as a TOML config: {error}") from error
    in_file = _lookup(settings, "data.response")
    apply_overrides(settings, overrides)
    for key in PATH_KEYS:
        if isinstance(value := _lookup(settings, key), str):
            base = Path() if key in overrides else path.parent
            apply_overrides(settings, {key: str((base / Path(value).expanduser()).resolve())})
    schema = CovarianceConfig if settings.get("model") == "factor_covariance" else RegressionConfig
    config = validate(schema, settings, str(path))
    if in_file is not None and in_file != _lookup(settings, "data.response"):
        # A job array that picks one response must not turn the file's others into predictors.
        others = in_file if isinstance(in_file, list) else [in_file]
        apply_overrides(settings, {"data.drop": [*config.data.drop, *others]})
        config = validate(schema, settings, str(path))
    if isinstance(config.estimator.prior, dict):
        _check_prior(config.estimator.prior_type, config.estimator.prior)
    return config


def _check_prior(prior_type: type, values: dict[str, Any]) -> None:
    keys = [f"estimator.prior.{field.name}" for field in dataclasses.fields(prior_type)]
    for key in (f"estimator.prior.{name}" for name in values):
        if key not in keys:
            raise ValueError(f"{key}: unknown key. {_suggestion(key, keys)}")
    try:
        prior_type(**values)
    except (TypeError, ValueError) as error:
        raise ValueError(f"estimator.prior: {error}") from error


def apply_overrides(settings: dict[str, Any], overrides: dict[str, Any]) -> None:
    """Set each dotted key in the nested ``settings``."""
    for key, value in overrides.items():
        *sections, name = key.split(".")
        table = settings
        for section in sections:
            table = table.setdefault(section, {})
            if not isinstance(table, dict):
                raise ValueError(f"Cannot set {key}: {section} is a value, not a table of keys.")
        table[name] = value


def validate[Schema: BaseModel](schema: type[Schema], settings: dict[str, Any], source: str) -> Schema:
    try:
        return schema.model_validate(settings)
    except ValidationError as error:
        problems = "".join(f"\n  {problem}" for problem in _problems(error, list(_keys(schema))))
        raise ValueError(f"{source} has settings that cannot be used:{problems}") from None


def _lookup(settings: Any, key: str) -> Any:
    for part in key.split("."):
        settings = settings.get(part) if isinstance(settings, dict) else None
    return settings


def _keys(schema: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in schema.model_fields.items():
        yield prefix + name
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                yield from _keys(kind, f"{prefix}{name}.")


def _problems(error: ValidationError, keys: list[str]) -> Iterator[str]:
    """A line for each key at fault. A key that takes several types reports once for them all."""
    expected: dict[str, tuple[Any, list[str]]] = {}
    for problem in error.errors():
        parts = [str(part) for part in problem["loc"]]
        key = ".".join(parts)
        if problem["type"] == "extra_forbidden":
            yield f"{key}: unknown key. {_suggestion(key, keys)}"
        elif problem["type"] == "missing":
            yield f"{key}: this key is required."
        elif problem["type"] == "value_error":
            yield f"{key or 'config'}: {str(problem['ctx']['error']).removesuffix('.')}."
        else:
            key = ".".join(parts[:2]) if ".".join(parts[:2]) in keys else parts[0]
            wanted = problem["msg"].removeprefix("Input should be ")
            expected.setdefault(key, (problem["input"], []))[1].append(wanted)
    for key, (given, alternatives) in expected.items():
        yield f"{key}: {given!r} should be {', or '.join(dict.fromkeys(alternatives))}."


def _suggestion(unknown: str, keys: list[str]) -> str:
    section, _, name = unknown.rpartition(".")
    anywhere = {key.rpartition(".")[2]: key for key in reversed(keys)}
    anywhere |= {word: key for word, key in SYNONYMS.items() if key in keys}
    beside = {key.rpartition(".")[2]: key for key in keys if key.rpartition(".")[0] == section}
    if name not in anywhere and unknown in {*_keys(RegressionConfig), *_keys(CovarianceConfig)}:
        return "It does not apply to this model or command."
    match = nearest(name, anywhere)
    if match is None:
        return f"The keys here are {', '.join(beside)}."
    return f"Did you mean {(anywhere | beside)[match]}?"
