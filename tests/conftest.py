"""Caches for the whole suite, run-time checks of shape annotations, and the order of the tests.

The caches are set through the environment, so that the processes and notebooks that tests start use them
too. Deleting ``.test_cache`` gives a cold run.
"""

import os
import sys
from pathlib import Path

CACHE = Path(__file__).parent.parent / ".test_cache"
LONGEST_TESTS = ("test_notebooks", "test_docs")

# Bytecode makes imports three times faster, and the environment is installed without it.
sys.dont_write_bytecode = False
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.pycache_prefix = os.environ["PYTHONPYCACHEPREFIX"] = str(CACHE / "bytecode")

# JAX reads these when it is imported, so nothing above may import it.
os.environ |= {
    "XDG_CACHE_HOME": str(CACHE / "home"),
    "JAX_COMPILATION_CACHE_DIR": str(CACHE / "jax"),
    # JAX locks the cache against other processes only if its size is limited.
    "JAX_COMPILATION_CACHE_MAX_SIZE": str(2**30),
    # Each write then scans the folder, which costs more than compiling a tiny program again.
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.2",
}


def pytest_configure(config):
    from jaxtyping import install_import_hook

    import tests.shapes  # noqa: F401  (the hook finds it by name)

    install_import_hook("pfr_numpyro", "tests.shapes.check_shapes")

    from tests.invariance import Invariance

    Invariance.scale = config.getoption("--invariance-scale")


def pytest_collection_modifyitems(items):
    """An idle worker takes tests from the end of another's queue, so the longest ones go first."""
    items.sort(key=lambda item: item.path.stem not in LONGEST_TESTS)


def pytest_addoption(parser):
    parser.addoption(
        "--invariance-scale", type=int, default=1, help="times as many problems in each invariance test"
    )
