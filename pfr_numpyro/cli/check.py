"""``pfr check``: everything that a run would refuse, and what it would need, without sampling."""

from typing import Any

from pfr_numpyro.cli.compute import logged_warnings, start_jax
from pfr_numpyro.cli.config import Config
from pfr_numpyro.cli.folder import OutputFolder
from pfr_numpyro.cli.plan import Plan, make_plan
from pfr_numpyro.cli.samples import Samples
from pfr_numpyro.estimators.inputs import name_some
from pfr_numpyro.run.memory import available_memory, require_memory
from pfr_numpyro.run.runner import working_memory
from pfr_numpyro.run.stores import Footprint

# The interpreter, the libraries and the compiler.
BASE_BYTES = 2**30 * 0.6
# The table as read, checked, scaled and decomposed.
TABLE_COPIES = 8


def check(config: Config, samples: Samples, overwrite: bool) -> str:
    """Return a report. A config for several hosts is checked as if this host ran it alone."""
    device = start_jax(config.compute)
    plan = make_plan(config, samples)
    identity = plan.identity(device)
    folder = OutputFolder(config.output)
    if getattr(config, "distributed", None) and folder.job_file.exists():
        identity["software.devices"] = folder.job()["identity"]["software.devices"]
        if config.reads_own_columns:  # That digest is of each process's share.
            identity["data"] = folder.job()["identity"]["data"]
    status = folder.status(identity, plan.result_names(), overwrite)
    with logged_warnings():
        for target in plan.targets:
            supervision = (None, samples.weights) if target.y is None else (target.y, samples.named_groups)
            prepared = plan.estimator._prepare(samples.X, *supervision)
    lines = {
        "model": config.model,
        "samples": f"{len(samples.X)}: {name_some(samples.X.index, 3)}",
        "features": f"{samples.X.shape[1]}: {name_some(samples.X.columns, 3)}",
        "responses": name_some(config.data.responses),
        "covariates": name_some(samples.covariates),
        "fits": sum(1 + len(target.splits) for target in plan.targets),
        "device": device.device_kind,
        **_needs(plan, prepared, device),
        "output": f"{config.output} ({status})",
    }
    report = [f"{name:<12}{value}" for name, value in lines.items() if value]
    return "\n".join([*report, "The config is ready to run."])


def _needs(plan: Plan, prepared: Any, device: Any) -> dict[str, str]:
    """A search for the mode runs no job, and keeps no draws worth counting."""
    job, on_cpu = prepared.job, device.platform == "cpu"
    working = prepared.method.working_bytes if job is None else working_memory(job)
    draws = Footprint(0, 0, 0) if job is None else plan.model.footprint(plan.estimator, prepared)
    memory = TABLE_COPIES * plan.samples.X.size * 8 + on_cpu * working + draws.memory
    remedy = "Set num_samples, lower num_chains or n_factors, or use a larger machine."
    require_memory(memory, "This run, at its longest,", remedy)
    needs = {
        "memory": f"up to about {_gib(BASE_BYTES + memory)}, and {_gib(available_memory())} is free",
        "disk": f"up to about {_gib(draws.checkpoints + (len(plan.targets) + plan.joint) * draws.saved)}",
    }
    if not on_cpu:
        needs["GPU memory"] = f"about {_gib(working)}"
    # Not every allocator keeps statistics.
    if not on_cpu and (limit := (device.memory_stats() or {}).get("bytes_limit")):
        if working > limit:
            raise MemoryError(f"This run needs about {_gib(working)} on the GPU, which has {_gib(limit)}.")
        needs["GPU memory"] += f" of {_gib(limit)}"
    return needs


def _gib(size: float) -> str:
    return f"{size / 2**30:.2f} GiB"
