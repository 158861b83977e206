"""``pfr run``: each fit of a plan in turn, skipping those that an interrupted run finished."""

import json
import logging
import secrets
import shutil
import time
from collections.abc import Callable
from contextlib import ExitStack
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import jax
import pandas as pd
from jax.experimental import multihost_utils

from pfr_numpyro.cli.compute import logged_warnings, start_jax
from pfr_numpyro.cli.config import Config
from pfr_numpyro.cli.evaluation import fit_rows, predict_held_out, score_held_out
from pfr_numpyro.cli.folder import RECORD, OutputFolder
from pfr_numpyro.cli.models import with_training_outliers
from pfr_numpyro.cli.outputs import plain_rows, read_record, write_record, write_table
from pfr_numpyro.cli.plan import Plan, Target, make_plan, versions
from pfr_numpyro.cli.predict import TABLE_ATTRIBUTE
from pfr_numpyro.cli.samples import Samples
from pfr_numpyro.cli.signals import stopping_on_sigterm
from pfr_numpyro.cli.summary import summary
from pfr_numpyro.estimators.display import is_nonlinear
from pfr_numpyro.estimators.regression_outliers import count_findings
from pfr_numpyro.run.checkpoints import checkpoints

log = logging.getLogger(__name__)

SAMPLE, NOTHING_TO_DO, REFUSED = range(3)


def run(config: Config, samples: Samples, overwrite: bool) -> str:
    """Fit, write the results, and return their summary."""
    device = start_jax(config.compute, getattr(config, "distributed", None))
    plan = make_plan(config, samples)
    folder = OutputFolder(config.output)
    # This must follow start_jax, since joining other hosts installs a handler that ignores the signal.
    with stopping_on_sigterm():
        return _lead(plan, folder, device, overwrite) if jax.process_index() == 0 else _follow(plan, folder)


def _lead(plan: Plan, folder: OutputFolder, device: Any, overwrite: bool) -> str:
    with ExitStack() as stack:
        identity = plan.identity(device)
        try:
            stack.enter_context(folder.locked())
            status = folder.status(identity, plan.result_names(), overwrite)
            job = None if status == "finished" else _open_job(plan, folder, identity, status == "new")
        except ValueError:
            _broadcast(REFUSED)
            raise
        complete = job is None or (folder.staged / RECORD).exists()
        sampled = complete or any(folder.work.glob("*/fit/done.json"))
        _broadcast(NOTHING_TO_DO if sampled else SAMPLE)
        if job is None:
            log.info("This run is already finished. To repeat it, pass --overwrite.")
        else:
            if not complete:
                folder.stage_record(_fit_and_stage(plan, folder, job, device))
            folder.publish()
        folder.clear()
        return summary(read_record(folder.path / RECORD), folder.path)


def _broadcast(decision: int) -> int:
    """Process 0's decision, in every process. Only process 0 reads and writes the output folder."""
    return int(multihost_utils.broadcast_one_to_all(decision)) if jax.process_count() > 1 else decision


def _follow(plan: Plan, folder: OutputFolder) -> str:
    decision = _broadcast(REFUSED)
    if decision == REFUSED:
        raise ValueError("Process 0 refused the output folder, and its log says why.")
    if decision == SAMPLE:
        with checkpoints(folder.work, plan.config.compute.checkpoint_seconds), logged_warnings():
            plan.estimator.fit(plan.samples.X)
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


def _fit_and_stage(plan: Plan, folder: OutputFolder, job: dict[str, Any], device: Any) -> dict[str, Any]:
    """Stage every result, and return the run's record."""
    start = time.perf_counter()
    plan.estimator.set_params(random_state=job["seed"])
    results = [
        _fit_target(plan, target, folder.work / f"response-{number}", folder.staged / target.folder)
        for number, target in enumerate(plan.targets)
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
        "n_features": p,
        "results": results,
    }


def _fit_target(plan: Plan, target: Target, work: Path, out: Path) -> dict[str, Any]:
    X, y = plan.samples.X, target.y
    of = "" if y is None else f" of {y.name!r}"
    out.mkdir(exist_ok=True)
    fit = _fit_once(plan, work / "fit", f"Fit{of} on all samples", partial(_fit_all, plan, y, out))
    result = {"response": None if y is None else y.name, "folder": str(target.folder), **fit}
    if settings := plan.config.evaluation:
        folds = [
            _fit_once(
                plan,
                work / f"fold-{number}",
                f"Held-out fit {number}/{len(target.splits)}{of}",
                partial(
                    predict_held_out, plan.model, plan.estimator, plan.samples, y, split, settings.baselines
                ),
            )
            for number, split in enumerate(target.splits, 1)
        ]
        held_out, scores = score_held_out(plan.model, X, y, target.splits, folds)
        write_table(held_out, out / "held_out.csv")
        write_table(scores, out / "evaluation.csv")
        result["evaluation"] = {
            "n_samples": len(held_out),
            "scores": plain_rows(scores),
            "folds": [{key: fold[key] for key in ("seconds", "warnings")} for fold in folds],
        }
    return result


def _fit_once(plan: Plan, work: Path, title: str, action: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """The outcome of one fit: kept from an earlier attempt, or else made under checkpoints and kept."""
    done = work / "done.json"
    if not done.exists():
        log.info("%s.", title)
        start = time.perf_counter()
        work.mkdir(parents=True, exist_ok=True)
        with checkpoints(work / "chains", plan.config.compute.checkpoint_seconds), logged_warnings() as texts:
            outcome = action()
        write_record({**outcome, "seconds": round(time.perf_counter() - start, 3), "warnings": texts}, done)
    shutil.rmtree(work / "chains", ignore_errors=True)
    return read_record(done)


def _fit_all(plan: Plan, y: pd.Series | None, out: Path) -> dict[str, Any]:
    X, data = plan.samples.X, plan.config.data
    estimator = fit_rows(plan.estimator, plan.samples, y)
    layout = data.model_dump(include={"samples", "missing", "feature_names"}) | {"id": plan.samples.id_label}
    estimator.idata_.attrs[TABLE_ATTRIBUTE] = json.dumps({"layout": layout, "levels": plan.samples.levels})
    estimator.save(out / "model.nc")
    described = plan.model.description(estimator, X)
    facts: dict[str, Any] = {"n_factors": int(estimator.n_factors_)}
    if y is not None:
        described.insert(0, "observed", y.to_numpy())
        described = with_training_outliers(described, found := estimator.training_outliers())
        facts |= {"intercept": float(estimator.intercept_), "training_rows": count_findings(found)}
    tables = {**plan.model.tables(estimator), "samples.csv": described}
    for name, table in tables.items():
        write_table(table, out / name)
    if y is not None:
        facts["terms"], facts["nonlinear"] = plain_rows(tables["terms.csv"]), is_nonlinear(estimator)
        facts["spectrum"] = [[str(label) for label in ends] for ends in estimator.spectrum_]
    return facts | {"diagnostics": plain_rows(tables["diagnostics.csv"])}


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
