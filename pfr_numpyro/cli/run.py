"""``pfr run``: each fit of a plan in turn, skipping those that an interrupted run finished."""

import json
import logging
import secrets
import time
from collections.abc import Callable
from contextlib import ExitStack
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

from pfr_numpyro.cli.compute import logged_warnings, start_jax
from pfr_numpyro.cli.config import Config
from pfr_numpyro.cli.evaluation import each_response, fit_rows, predict_held_out, score_held_out
from pfr_numpyro.cli.folder import RECORD, OutputFolder, remove_checkpoints
from pfr_numpyro.cli.followers import Followers, Word, broadcast, wait_for_results
from pfr_numpyro.cli.models import json_lists, residual_correlations, with_training_outliers
from pfr_numpyro.cli.outputs import plain_rows, read_record, write_record, write_table
from pfr_numpyro.cli.own_columns import read_own_samples
from pfr_numpyro.cli.plan import Plan, Target, make_plan, versions
from pfr_numpyro.cli.predict import TABLE_ATTRIBUTE
from pfr_numpyro.cli.samples import Samples
from pfr_numpyro.cli.signals import stopping_on_sigterm
from pfr_numpyro.cli.summary import summary
from pfr_numpyro.estimators.covariance_training import count_left_out
from pfr_numpyro.estimators.display import is_nonlinear
from pfr_numpyro.estimators.inputs import name_some
from pfr_numpyro.estimators.regression_outliers import count_findings
from pfr_numpyro.run.checkpoints import checkpoints

log = logging.getLogger(__name__)

# What the responses of a joint fit share in the record.
COSTS = ("seconds", "warnings")


def run(config: Config, samples: Samples | None, overwrite: bool) -> str:
    """Fit, write the results, and return their summary. Without ``samples``, read this process's own."""
    device = start_jax(config.compute, getattr(config, "distributed", None))
    plan = make_plan(config, read_own_samples(config) if samples is None else samples)
    folder = OutputFolder(config.output)
    # This must follow start_jax, since joining other hosts installs a handler that ignores the signal.
    with stopping_on_sigterm():
        return _lead(plan, folder, device, overwrite) if jax.process_index() == 0 else _follow(plan, folder)


def _lead(plan: Plan, folder: OutputFolder, device: Any, overwrite: bool) -> str:
    with Followers() as followers, ExitStack() as stack:
        identity = plan.identity(device)
        try:
            stack.enter_context(folder.locked())
            status = folder.status(identity, plan.result_names(), overwrite)
            job = None if status == "finished" else _open_job(plan, folder, identity, status == "new")
        except ValueError:
            broadcast(Word.REFUSED)
            raise
        complete = job is None or (folder.staged / RECORD).exists()
        sampled = complete or any(folder.work.glob("*/fit/done.json"))
        broadcast(Word.WRITING if sampled else Word.SAMPLE)
        if sampled:
            followers.hold()
        if job is None:
            log.info("This run is already finished. To repeat it, pass --overwrite.")
        else:
            if not complete:
                folder.stage_record(_fit_and_stage(plan, folder, job, device, followers))
            folder.publish()
        folder.clear()
        return summary(read_record(folder.path / RECORD), folder.path)


def _follow(plan: Plan, folder: OutputFolder) -> str:
    decision = broadcast()
    if decision == Word.REFUSED:
        raise ValueError("Process 0 refused the output folder, and its log says why.")
    if decision == Word.SAMPLE:
        with checkpoints(folder.work, plan.config.compute.checkpoint_seconds), logged_warnings():
            fit_rows(plan.estimator, plan.samples, None)
    wait_for_results()
    return ""


def _open_job(plan: Plan, folder: OutputFolder, identity: dict[str, Any], new: bool) -> dict[str, Any]:
    """What lasts from one attempt to the next. A seed that the config leaves open is drawn once."""
    if new:
        seed = plan.config.estimator.random_state
        seed = secrets.randbits(32) if seed is None else seed
        folder.begin({"identity": identity, "seed": seed, "started": _now(), "attempts": 0})
    else:
        log.info("Resuming the run in %s.", folder.path)
        folder.remove_scratch_files()
    job = folder.job()
    job["attempts"] += 1
    write_record(job, folder.job_file)
    return job


def _fit_and_stage(
    plan: Plan, folder: OutputFolder, job: dict[str, Any], device: Any, followers: Followers
) -> dict[str, Any]:
    """Stage every result, and return the run's record."""
    start = time.perf_counter()
    plan.estimator.set_params(random_state=job["seed"])
    results = [
        result
        for number, target in enumerate(plan.targets)
        for result in _fit_target(plan, target, folder.work / f"response-{number}", folder.staged, followers)
    ]
    n, p = plan.samples.X.shape
    return {
        **job,
        "finished": _now(),
        "seconds_of_last_attempt": round(time.perf_counter() - start, 3),
        "config": plan.resolved_config(),
        "versions": versions(),
        "device": {
            "platform": device.platform,
            "kind": device.device_kind,
            "count": jax.device_count(),
            "processes": jax.process_count(),
        },
        "n_samples": n,
        "n_features": sum(width for _, width in plan.samples.shares) or p,
        "joint": plan.joint,
        "results": results,
    }


def _fit_target(
    plan: Plan, target: Target, work: Path, out: Path, followers: Followers
) -> list[dict[str, Any]]:
    """Stage the results of each of its responses, and return their records."""
    table, settings = pd.DataFrame(target.y), plan.config.evaluation
    of = "" if target.y is None else f" of {name_some(table.columns)}"
    fit = _fit_once(
        plan, work / "fit", f"Fit{of} on all samples", partial(_fit_all, plan, target, out, followers)
    )
    held_out_fit = partial(predict_held_out, plan.model, plan.estimator, plan.samples, target.y)
    folds = [
        _fit_once(
            plan,
            work / f"fold-{number}",
            f"Held-out fit {number}/{len(target.splits)}{of}",
            partial(held_out_fit, split, bool(settings and settings.baselines)),
        )
        for number, split in enumerate(target.splits, 1)
    ]
    results = []
    for index, folder in enumerate(target.folders):
        y = None if target.y is None else table.iloc[:, index]
        result = {"response": None if y is None else y.name, "folder": str(folder)}
        result |= fit["responses"][index] | {key: fit[key] for key in COSTS}
        if folds:
            answers = [fold["responses"][index] for fold in folds]
            held_out, scores = score_held_out(plan.model, plan.samples.X, y, target.splits, answers)
            write_table(held_out, out / folder / "held_out.csv")
            write_table(scores, out / folder / "evaluation.csv")
            result["evaluation"] = {
                "n_samples": len(held_out),
                "scores": plain_rows(scores),
                "folds": [{key: fold[key] for key in COSTS} for fold in folds],
            }
        results.append(result)
    return results


def _fit_once(plan: Plan, work: Path, title: str, action: Callable[[], list[Any]]) -> dict[str, Any]:
    """The outcome of one fit: kept from an earlier attempt, or else made under checkpoints and kept."""
    done = work / "done.json"
    if not done.exists():
        log.info("%s.", title)
        start = time.perf_counter()
        work.mkdir(parents=True, exist_ok=True)
        with checkpoints(work / "chains", plan.config.compute.checkpoint_seconds), logged_warnings() as texts:
            outcome = {"responses": action()}
        write_record({**outcome, "seconds": round(time.perf_counter() - start, 3), "warnings": texts}, done)
    remove_checkpoints(work / "chains")
    return read_record(done)


def _fit_all(plan: Plan, target: Target, out: Path, followers: Followers) -> list[dict[str, Any]]:
    data, estimator = plan.config.data, fit_rows(plan.estimator, plan.samples, target.y)
    followers.hold()
    layout = data.model_dump(include={"samples", "missing", "feature_names"}) | {"id": plan.samples.id_label}
    estimator.idata_.attrs[TABLE_ATTRIBUTE] = json.dumps({"layout": layout})
    if plan.joint:
        estimator.save(out / "model.nc")
        write_table(residual_correlations(estimator), out / "residual_correlations.csv")
    parts = zip(each_response(estimator, target.y), target.folders, strict=True)
    return [_stage_response(plan, fitted, y, out / folder) for (fitted, y), folder in parts]


def _stage_response(plan: Plan, estimator: Any, y: pd.Series | None, out: Path) -> dict[str, Any]:
    out.mkdir(exist_ok=True)
    estimator.save(out / "model.nc")
    X = plan.samples.X
    # A row's density and scores take all its columns.
    described = X.iloc[:, :0] if plan.samples.shares else plan.model.description(estimator, X)
    facts: dict[str, Any] = {"n_factors": int(estimator.n_factors_)}
    if y is None:
        found = estimator.training_outliers()
        described = pd.concat(
            [described, found.assign(wild_columns=json_lists(found["wild_columns"]))], axis=1
        )
        facts["training_rows"] = count_left_out(estimator.idata_["training"].dataset)
    else:
        described.insert(0, "observed", y.to_numpy())
        described = with_training_outliers(described, found := estimator.training_outliers())
        facts |= {
            "intercept": np.asarray(estimator.intercept_, float).tolist(),
            "training_rows": count_findings(found),
        }
    tables = {**plan.model.tables(estimator), "samples.csv": described}
    for name, table in tables.items():
        write_table(table, out / name)
    if y is not None:
        facts["terms"], facts["nonlinear"] = plain_rows(tables["terms.csv"]), is_nonlinear(estimator)
        facts["preprocessing"] = estimator._features.describe()
        facts["spectrum"] = [[str(label) for label in ends] for ends in estimator.spectrum_]
    return facts | {"diagnostics": plain_rows(tables["diagnostics.csv"])}


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
