"""Imports run one way, and only one module knows which priors there are."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LAYERS = [
    "errors version files datasets",
    "core",
    "spectral",
    "run",
    "kernel",
    "regression covariance",
    "estimators",
    "models plots cli skfolio",
]
RANK = {part: rank for rank, layer in enumerate(LAYERS) for part in layer.split()}


def imports(path):
    """The dotted names that a file imports, anywhere within it."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "A relative import would escape this check."
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


PATHS = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts[1:]).removesuffix(".__init__"): path
    for path in (ROOT / "pfr_numpyro").rglob("*.py")
    if path != ROOT / "pfr_numpyro" / "__init__.py"
}


def module_of(name):
    """The names at the top level are the estimators and their like."""
    while name and name not in PATHS:
        name = name.rpartition(".")[0]
    return name or "estimators"


GRAPH = {
    module: {
        module_of(name.removeprefix("pfr_numpyro."))
        for name in imports(path)
        if name.startswith("pfr_numpyro.")
    }
    for module, path in PATHS.items()
}
EDGES = [(module, imported) for module in GRAPH for imported in GRAPH[module]]


def test_a_folder_imports_only_from_the_layers_before_it():
    parts = {tuple(name.split(".")[0] for name in edge) for edge in EDGES}
    assert ("regression", "kernel") in parts
    assert {(part, other) for part, other in parts if part != other and RANK[other] >= RANK[part]} == set()


def test_no_modules_import_each_other():
    assert set(graphlib.TopologicalSorter(GRAPH).static_order()) == set(GRAPH)


def test_the_published_and_the_sparse_prior_are_chosen_once():
    def users(prefix):
        found = {module for module, imported in EDGES if imported.startswith(prefix)}
        return {
            module for module in found if module.startswith("regression") and not module.startswith(prefix)
        }

    assert users("regression.paper") == {"regression.variants", "regression.sparse.paper"}
    assert users("regression.sparse.paper") == users("regression.sparse") == {"regression.variants"}


def test_the_factor_model_knows_nothing_of_y():
    assert {imported.split(".")[0] for imported in GRAPH["regression.factors"]} == {"core"}


@pytest.mark.parametrize(("folder", "other"), [("tests", "benchmarks"), ("benchmarks", "tests")])
def test_tests_and_benchmarks_stand_apart(folder, other):
    assert [
        path.name
        for path in (ROOT / folder).glob("*.py")
        if other in {name.split(".")[0] for name in imports(path)}
    ] == []


def test_the_estimators_load_without_the_slow_libraries_and_nothing_changes_a_jax_setting():
    script = (
        "import sys, jax; before = dict(jax.config.values); "
        "from pfr_numpyro import FactorCovariance, PartialFactorRegressor, load; "
        "assert not (slow := {'arviz', 'matplotlib', 'numpyro', 'optax'} & set(sys.modules)), slow; "
        "from pfr_numpyro import *; assert {name: jax.config.values[name] for name in before} == before"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
