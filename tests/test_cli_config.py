import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import pytest

import pfr_numpyro
from pfr_numpyro.cli.config import CovarianceArguments, RegressionArguments
from pfr_numpyro.cli.config_file import load_config, parse_assignments
from pfr_numpyro.cli.samples import read_samples
from tests.cli_support import sample_table, write_config

CONFIGS = Path(__file__).parent.parent / "configs"


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("estimator.n_factor=3", "estimator.n_factor: unknown key. Did you mean estimator.n_factors?"),
        ("dta.path=x", "Did you mean data?"),
        ("num_chains=2", "Did you mean estimator.num_chains?"),
        ("compute.precision=float32", "Did you mean estimator.dtype?"),
        ("estimator.covariates=age", "Did you mean data.covariates?"),
        ("estimator.n_shards=2", "does not apply to this model"),
        ("estimator.prior.noise_flor=0.1", "Did you mean estimator.prior.noise_floor?"),
        ("estimator.prior.noise_floor=2", "estimator.prior: noise_floor must"),
        ("estimator.n_factors=-1", "estimator.n_factors: -1 should be 'auto', or greater than or equal to 0"),
        ("estimator.num_chains=true", "estimator.num_chains: True should be a valid integer"),
        ("model=pfr", "model: 'pfr' should be 'partial_factor'"),
        ("model=factor_covariance", "takes no data.response"),
        ("data.dataset=pectin", "either path"),
        ("evaluation.groups=site", "either test_fraction"),
        ("output.name=x", "output is a value"),
        ("seed", "KEY=VALUE"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, assignment, message):
    with pytest.raises(ValueError) as raised:
        load_config(write_config(tmp_path), parse_assignments([assignment]))
    assert message in str(raised.value)


def test_paths_are_relative_to_where_they_were_written(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path)
    write_config(tmp_path / "project")
    config = load_config(Path("project/config.toml"), {"output": "here"})
    assert (config.data.path, config.output) == (tmp_path / "project/data.csv", tmp_path / "here")


@pytest.mark.parametrize(("in_file", "predictors"), [(["y", "b", "c"], "def"), ("y", "cdef")])
def test_choosing_one_response_keeps_the_others_out_of_the_predictors(tmp_path, in_file, predictors):
    sample_table().to_csv(tmp_path / "data.csv")
    samples = read_samples(
        load_config(write_config(tmp_path, data={"response": in_file}), {"data.response": "b"})
    )
    assert ([*samples.responses], [*samples.X]) == (["b"], ["caféine", *predictors])


@pytest.mark.parametrize(
    ("name", "schema"),
    [
        ("PartialFactorRegressor", RegressionArguments),
        ("PartialFactorClassifier", RegressionArguments),
        ("FactorCovariance", CovarianceArguments),
    ],
)
def test_the_schema_has_every_argument_of_the_estimator(name, schema):
    estimator = getattr(pfr_numpyro, name)()
    assert set(schema.model_fields) == set(estimator.get_params()) - {"covariates"}
    assert schema().prior_type is estimator.prior_type
    defaults = {key: getattr(estimator, key) for key in schema.model_fields}
    assert schema(**defaults).model_dump() == defaults


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.toml")), ids=lambda path: path.name)
def test_each_shipped_config_reads_its_data(path):
    samples = read_samples(load_config(path, {}))
    assert samples.X.shape in ((37, 148), (120, 62))


def test_the_demo_is_the_shipped_config():
    assert (
        files("pfr_numpyro.cli").joinpath("pectin.toml").read_bytes()
        == (CONFIGS / "pectin.toml").read_bytes()
    )


@pytest.mark.parametrize(
    ("arguments", "code"), [("run --help", 0), ("run config.toml --set estimator.x=1", 2)]
)
def test_help_and_config_errors_import_nothing_heavy(tmp_path, arguments, code):
    write_config(tmp_path)
    command = [sys.executable, "-X", "importtime", "-m", "pfr_numpyro.cli", *arguments.split()]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert result.returncode == code
    assert "typer" in imported
    assert not imported & {"jax", "numpy", "pandas", "sklearn"}
