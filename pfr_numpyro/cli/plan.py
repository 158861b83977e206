"""A config and its data as a list of fits, checked before anything is sampled or written."""

import json
import platform
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import jax
import pandas as pd

from pfr_numpyro.cli.config import Config
from pfr_numpyro.cli.evaluation import Split, make_splits
from pfr_numpyro.cli.folder import Identity
from pfr_numpyro.cli.models import Model, make_estimator
from pfr_numpyro.cli.samples import Samples
from pfr_numpyro.version import __version__

# A run resumes only under the same versions of these, since they determine the draws.
NUMERICAL_PACKAGES = ("jax", "jaxlib", "numpy")
OTHER_PACKAGES = ("numpyro", "scipy", "pandas", "scikit-learn", "xarray")


class Target(NamedTuple):
    """One response (None for a covariance), its evaluation, and its folder within the output."""

    y: pd.Series | None
    splits: list[Split]
    folder: Path


class Plan(NamedTuple):
    config: Config
    samples: Samples
    model: Model
    estimator: Any
    targets: list[Target]

    def resolved_config(self) -> dict[str, Any]:
        """The config as JSON values, with the estimator's own defaults filled in."""
        settings = json.loads(self.config.model_dump_json())
        defaults = self.estimator.get_params()
        settings["estimator"] = {
            name: defaults.get(name) if value is None else value
            for name, value in settings["estimator"].items()
        }
        return settings

    def identity(self, device: Any) -> Identity:
        """All that determines the results, which the table's path and file format do not."""
        settings = self.resolved_config()
        settings["estimator"] |= {"random_state": self.config.estimator.random_state, "progress_bar": None}
        settings["software"] = _versions_of(NUMERICAL_PACKAGES)
        settings["software"] |= {"device": device.device_kind, "devices": jax.device_count()}
        sections = ("estimator", "evaluation", "report", "software")
        return {
            "model": settings["model"],
            "data": self.samples.digest(),
            "data.response": settings["data"]["response"],
            "data.covariates": self.samples.covariates,
            **{
                f"{section}.{key}": value
                for section in sections
                for key, value in (settings[section] or {}).items()
            },
        }

    def result_names(self) -> list[str]:
        """Every file that the run may write, apart from its record."""
        names = ["model.nc", *self.model.files, "samples.csv", "held_out.csv", "evaluation.csv"]
        return [str(target.folder / name) for target in self.targets for name in names]


def make_plan(config: Config, samples: Samples) -> Plan:
    model, estimator = make_estimator(config, samples.covariates, config.estimator.random_state)
    responses = list(samples.responses.values()) or [None]
    folders = _folders(config.data.responses) if isinstance(config.data.response, list) else [Path()]
    targets = []
    for y, folder in zip(responses, folders, strict=True):
        splits = make_splits(config.evaluation, samples, y, model.stratify) if config.evaluation else []
        targets.append(Target(y, splits, folder))
    plan = Plan(config, samples, model, estimator, targets)
    if config.data.path in [config.output / name for name in plan.result_names()]:
        raise ValueError(f"The results would replace the data, {config.data.path}. Choose another output.")
    return plan


def _folders(responses: list[str]) -> list[Path]:
    """A folder name for each response, safe on any file system, and numbered if two would clash."""
    names = [re.sub(r"[^\w-]", "_", response)[:60] or "_" for response in responses]
    distinct = {name.casefold() for name in names} - {"pfr-checkpoints"}
    if len(distinct) < len(names):
        names = [f"{number}-{name}" for number, name in enumerate(names, 1)]
    return [Path(name) for name in names]


def versions() -> dict[str, str]:
    return {"python": platform.python_version(), **_versions_of((*NUMERICAL_PACKAGES, *OTHER_PACKAGES))}


def _versions_of(packages: tuple[str, ...]) -> dict[str, str]:
    return {"pfr_numpyro": __version__} | {name: version(name) for name in packages}
