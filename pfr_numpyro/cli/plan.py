"""A config and its data as a list of fits, checked before anything is sampled or written."""

import json
import logging
import platform
import re
import warnings
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from pfr_numpyro.cli.config import Config
from pfr_numpyro.cli.evaluation import Predictors, Responses, Split, make_splits
from pfr_numpyro.cli.folder import Identity
from pfr_numpyro.cli.models import JOINT_FILES, Model, make_estimator
from pfr_numpyro.cli.samples import Samples
from pfr_numpyro.estimators.features import fit_features
from pfr_numpyro.estimators.regression_design import SeparateFits
from pfr_numpyro.estimators.scaling import fit_scaling
from pfr_numpyro.estimators.steps import read_steps
from pfr_numpyro.version import __version__

log = logging.getLogger(__name__)

# A run resumes only under the same versions of these, since they determine the draws.
NUMERICAL_PACKAGES = ("jax", "jaxlib", "numpy")
OTHER_PACKAGES = ("numpyro", "scipy", "pandas", "scikit-learn", "xarray")


class Target(NamedTuple):
    """What one fit predicts, its evaluation, and each response's folder within the output.

    ``y`` is a data frame for a joint fit, and None for a covariance.
    """

    y: Responses
    splits: list[Split]
    folders: list[Path]


class Plan(NamedTuple):
    config: Config
    samples: Samples
    model: Model
    estimator: Any
    targets: list[Target]

    @property
    def joint(self) -> bool:
        return isinstance(self.targets[0].y, pd.DataFrame)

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
            **({"data.joint": True} if self.joint else {}),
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
        own = [str(folder / name) for target in self.targets for folder in target.folders for name in names]
        return [*own, *JOINT_FILES] if self.joint else own


def make_plan(config: Config, samples: Samples) -> Plan:
    model, estimator = make_estimator(config, samples.covariates, config.estimator.random_state)
    responses = list(samples.responses.values()) or [None]
    folders = _folders(config.data.responses) if isinstance(config.data.response, list) else [Path()]
    predictors = _read_predictors(config, samples, estimator) if samples.responses else None

    def target(y: Responses, own: list[Path]) -> Target:
        settings = config.evaluation
        return Target(
            y, make_splits(settings, samples, y, predictors, model.stratify) if settings else [], own
        )

    targets = []
    if len(responses) > 1 and config.data.joint and config.model == "partial_factor":
        together = target(
            pd.DataFrame({name: y.to_numpy() for name, y in samples.responses.items()}, samples.X.index),
            folders,
        )
        if obstacle := _obstacle(estimator, samples, together):
            log.info("Each response gets a fit of its own, as one fit of them all is refused. %s", obstacle)
        else:
            targets = [together]
    targets = targets or [target(y, [folder]) for y, folder in zip(responses, folders, strict=True)]
    plan = Plan(config, samples, model, estimator, targets)
    if config.data.path in [config.output / name for name in plan.result_names()]:
        raise ValueError(f"The results would replace the data, {config.data.path}. Choose another output.")
    return plan


def _read_predictors(config: Config, samples: Samples, estimator: Any) -> Predictors:
    """The predictors as a regression will see them. Steps and bands that do not suit them are refused."""
    steps = read_steps(estimator.preprocess)
    features, rows, is_covariate = fit_features(samples.X, estimator.covariates, steps, estimator.robust)
    if bands := config.report.band_effects:
        features.find_bands(bands, fit_scaling(rows.table.values).varies & ~is_covariate)
    return rows.table.values[:, ~is_covariate]


def _obstacle(estimator: Any, samples: Samples, together: Target) -> str:
    """Why the responses cannot be fitted and scored together, if they cannot."""
    y, groups = pd.DataFrame(together.y), samples.named_groups
    if (
        together.splits
        and y.iloc[np.concatenate([split.test for split in together.splits])].count().min() < 2
    ):
        return "The held-out samples have too few values of one."
    try:
        for rows in (np.arange(len(y)), *(split.train for split in together.splits)):
            supervision = y.iloc[rows], None if groups is None else groups[rows]
            with warnings.catch_warnings(action="ignore"):
                estimator._read_training(samples.X.iloc[rows], *supervision, bool(estimator.robust))
    except SeparateFits as error:
        return str(error)
    return ""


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
