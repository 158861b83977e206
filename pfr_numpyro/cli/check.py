"""``pfr check``: everything that a run would refuse, and what it would need, without sampling."""

from functools import partial

from pfr_numpyro.cli.compute import logged_warnings, start_jax
from pfr_numpyro.cli.config import Config
from pfr_numpyro.cli.folder import OutputFolder
from pfr_numpyro.cli.plan import Plan, make_plan
from pfr_numpyro.cli.samples import Samples
from pfr_numpyro.estimators.inputs import name_some
from pfr_numpyro.run.memory import available_memory, require_memory
from pfr_numpyro.run.runner import working_memory
from pfr_numpyro.run.stores import Job, first_job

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
    status = folder.status(identity, plan.result_names(), overwrite)
    if getattr(plan.estimator, "method", None) == "map":
        # A search for the mode cannot be stopped at its start, so the sampler stands in for it.
        plan.estimator._check_settings()
        plan.estimator.set_params(method="gibbs")
    with logged_warnings():
        for target in plan.targets:
            job = first_job(partial(plan.estimator.fit, samples.X, target.y))
    lines = {
        "model": config.model,
        "samples": f"{len(samples.X)}: {name_some(samples.X.index, 3)}",
        "features": f"{samples.X.shape[1]}: {name_some(samples.X.columns, 3)}",
        "responses": name_some(config.data.responses),
        "covariates": name_some(samples.covariates),
        "fits": sum(1 + len(target.splits) for target in plan.targets),
        "device": device.device_kind,
        **_needs(plan, job),
        "output": f"{config.output} ({status})",
    }
    report = [f"{name:<12}{value}" for name, value in lines.items() if value]
    return "\n".join([*report, "The config is ready to run."])


def _needs(plan: Plan, job: Job) -> dict[str, str]:
    sweeps = working_memory(job)
    draws, draws_in_memory = plan.model.draw_bytes(plan.estimator, job)
    on_cpu = job.device.platform == "cpu"
    memory = TABLE_COPIES * plan.samples.X.size * 8 + on_cpu * sweeps + draws_in_memory
    require_memory(memory, "This run", "Lower num_chains or n_factors, or use a larger machine.")
    needs = {
        "memory": f"about {_gib(BASE_BYTES + memory)}, and {_gib(available_memory())} is free",
        "disk": f"about {_gib((1 + len(plan.targets)) * draws)}",
    }
    if not on_cpu:
        limit = job.device.memory_stats()["bytes_limit"]
        if sweeps > limit:
            raise MemoryError(f"This run needs about {_gib(sweeps)} on the GPU, which has {_gib(limit)}.")
        needs["GPU memory"] = f"about {_gib(sweeps)} of {_gib(limit)}"
    return needs


def _gib(size: float) -> str:
    return f"{size / 2**30:.2f} GiB"
