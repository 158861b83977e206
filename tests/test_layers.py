"""Each part of the package imports only from the parts before it."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import pfr_numpyro

PACKAGE = Path(pfr_numpyro.__file__).parent
LAYERS = [
    "errors version files marginal memberships priors datasets",
    "models",
    "updates",
    "sweeps",
    "inference",
    "posterior",
    "estimators",
    "plots cli",
]
RANK = {part: rank for rank, layer in enumerate(LAYERS) for part in layer.split()}
MODULES = sorted(
    path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py") if path != PACKAGE / "__init__.py"
)


def imported_parts(module):
    for node in ast.walk(ast.parse((PACKAGE / module).read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "A relative import would escape this check."
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                package, *path = (prefix + alias.name).split(".")
                if package == "pfr_numpyro" and path:
                    # The names at the top level are the estimators and their like.
                    yield path[0] if path[0] in RANK else "estimators"


@pytest.mark.parametrize("module", MODULES, ids=str)
def test_imports_follow_the_layers(module):
    rank = RANK[module.parts[0].removesuffix(".py")]
    assert [part for part in imported_parts(module) if RANK[part] > rank] == []


def test_the_datasets_stand_alone():
    modules = [module for module in MODULES if module.parts[0] == "datasets"]
    assert {part for module in modules for part in imported_parts(module)} == {"datasets"}


def test_the_estimators_load_without_the_slow_libraries():
    script = (
        "import sys; from pfr_numpyro import FactorCovariance, PartialFactorRegressor, load; "
        "assert not (slow := {'arviz', 'matplotlib', 'numpyro', 'optax'} & set(sys.modules)), slow"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_importing_everything_changes_no_jax_setting():
    script = (
        "import jax; before = dict(jax.config.values); from pfr_numpyro import *; "
        "assert {name: jax.config.values[name] for name in before} == before"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
