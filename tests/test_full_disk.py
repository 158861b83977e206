import subprocess
import sys

SCRIPT = """
import resource
from pathlib import Path
import numpy as np, xarray as xr
from pfr_numpyro.estimators.storage import read_tree, write_tree

def tree(value):
    labels = {"x": np.array([f"s{number}" for number in range(100)], object)}
    group = xr.Dataset({"a": (("x", "y"), np.full((100, 50), value))}, labels)
    return xr.DataTree.from_dict(dict.fromkeys("abc", group))

write_tree(tree(1.0), {}, "model.nc")
for limit in np.linspace(10, Path("model.nc").stat().st_size - 1, 12).astype(int):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    try:
        write_tree(tree(2.0), {}, "model.nc")
    except OSError as error:
        print(error.strerror, read_tree("model.nc")["c"]["a"].values.max())
"""


def test_saving_to_a_full_disk_raises_and_keeps_the_old_file(tmp_path):
    result = subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stdout.splitlines()) == (0, ["File too large 1.0"] * 12)
    assert [path.name for path in tmp_path.iterdir()] == ["model.nc"]
