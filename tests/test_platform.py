"""What the package asks of the system: memory, caches, locks, encodings, modes and signals."""

import errno
import io
import os
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import psutil
import pytest

from pfr_numpyro import cli
from pfr_numpyro.cli import check, compute, folder
from pfr_numpyro.cli.compute import _use_cache
from pfr_numpyro.run import memory
from tests.test_cli_run import TABLE, configure, pfr, project  # noqa: F401

GROUPS = {
    "version 2": ("0::/job/step", "job/memory.max", "job/step/memory.max", "max"),
    "version 1": (
        "5:cpu,cpuacct:/other\n4:memory:/job/step\n0::/",
        "memory/job/memory.limit_in_bytes",
        "memory/job/step/memory.limit_in_bytes",
        "9223372036854771712",
    ),
    "a container of version 1": (
        "4:memory:/docker/abc",
        "memory/memory.limit_in_bytes",
        "memory/other/memory.limit_in_bytes",
        "1",
    ),
}


@pytest.mark.parametrize("name", GROUPS)
def test_a_control_group_s_limit_bounds_the_free_memory(name, monkeypatch):
    own, limited, other, its_limit = GROUPS[name]
    limit = psutil.Process().memory_info().rss + 2**26
    for path, text in (("own", own), (limited, limit), (other, its_limit)):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(f"{text}\n")
    monkeypatch.setattr(memory, "OWN_CGROUPS", Path("own"))
    monkeypatch.setattr(memory, "CGROUP_ROOT", Path())
    assert memory.available_memory() == pytest.approx(2**26, rel=0.5)


def test_only_a_cache_folder_of_our_own_is_capped(monkeypatch, tmp_path):
    settings = {}
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    assert jax.config.jax_compilation_cache_dir  # The suite sets it, as a user would.
    _use_cache(True)
    assert not settings
    _use_cache(tmp_path)
    assert settings["jax_compilation_cache_dir"] == str(tmp_path / "pfr_numpyro")
    assert settings["jax_compilation_cache_max_size"] == compute.CACHE_BYTES


def test_a_label_outside_the_output_s_code_page_is_escaped(monkeypatch):
    TABLE.rename(columns={"y": "β-carotène"}).to_csv("data.csv")
    configure(data={"response": "β-carotène"})
    monkeypatch.setattr(sys, "argv", ["pfr", "run", "config.toml"])
    monkeypatch.setattr(sys, "stdout", output := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    with pytest.raises(SystemExit, match="0"):
        cli.main()
    assert b"\\u03b2-carot\xe8ne" in output.buffer.getvalue()


@pytest.mark.skipif(sys.platform != "linux", reason="It reads the process's maps.")
def test_no_draws_are_mapped_when_their_folder_is_deleted(monkeypatch):
    mapped, remove = [], folder.shutil.rmtree

    def watched(path, **options):
        if any(path.rglob("*.bin")):
            mapped.append([line for line in Path("/proc/self/maps").read_text().split() if str(path) in line])
        remove(path, **options)

    monkeypatch.setattr(folder.shutil, "rmtree", watched)
    pfr("run config.toml")
    assert mapped == [[]]


def test_new_results_keep_the_modes_of_those_that_they_replace():
    pfr("run config.toml")
    private = [Path("out", name) for name in ("model.nc", "samples.csv", "run.json")]
    for path in private:
        path.chmod(0o600)
    pfr("run config.toml --seed 2 --overwrite")
    assert [path.stat().st_mode & 0o777 for path in private] == [0o600] * 3


@pytest.mark.parametrize("command", ["check", "run"])
def test_an_output_folder_that_cannot_be_written_is_refused(command, monkeypatch):
    assert "cannot write to the folder" in pfr(f"{command} config.toml -o data.csv/out", code=2).stderr

    def read_only(*_, **__):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(Path, "mkdir", read_only)
    assert os.strerror(errno.EROFS) in pfr(f"{command} config.toml -o a/b", code=2).stderr


def test_a_held_lock_names_its_file():
    with folder.OutputFolder(Path("out").resolve()).locked():
        assert f"delete {Path('out/.pfr.lock').resolve()}" in pfr("run config.toml", code=2).stderr


@pytest.mark.parametrize(
    ("statistics", "code", "text"),
    [
        (None, 0, "GPU memory"),
        ({"bytes_limit": 2**33}, 0, "of 8.00 GiB"),
        ({"bytes_limit": 1}, 2, "on the GPU"),
    ],
)
def test_a_gpu_s_memory_is_checked_if_it_is_known(statistics, code, text, monkeypatch):
    gpu = SimpleNamespace(platform="gpu", device_kind="A100", memory_stats=lambda: statistics)
    monkeypatch.setattr(check, "start_jax", lambda _: gpu)
    monkeypatch.setattr(check, "working_memory", lambda _: 2**30)
    assert text in pfr("check config.toml", code).output


def test_check_allows_for_a_default_fit_to_run_on(monkeypatch):
    monkeypatch.setattr(check, "working_memory", lambda _: 0)
    monkeypatch.setattr(check, "_gib", lambda size: f"{size:.0f}")
    configure(estimator={})
    first, longest = (
        int(re.search(r"disk +up to about (\d+)", pfr(f"check config.toml {setting}").stdout)[1])
        for setting in ("--set estimator.num_samples=200", "")
    )
    assert longest > 10 * first
