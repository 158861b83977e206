import arviz as az
import numpy as np
import pytest
import xarray as xr

from pfr_numpyro import PartialFactorClassifier, RegressionPrior, load
from pfr_numpyro.estimators import storage
from tests.regression_support import problem, short_fit

X, y, X_new, _ = problem()
GAPPED = X_new[:9].mask(np.eye(9, X.shape[1], dtype=bool))


@pytest.fixture(scope="module")
def fitted():
    return short_fit(X, y, prior=RegressionPrior(noise_floor=0.25), covariates=["x20"])


def test_a_loaded_model_is_the_saved_one_and_arviz_opens_it(fitted, tmp_path):
    fitted.save(tmp_path / "model.nc")
    loaded = load(tmp_path / "model.nc")
    assert loaded.get_params() == fitted.get_params()
    assert loaded.idata_.equals(fitted.idata_)
    for method in ("predict", "predict_interval", "transform", "outlier_distances"):
        assert np.array_equal(getattr(loaded, method)(GAPPED), getattr(fitted, method)(GAPPED))
    loaded.save(tmp_path / "model.nc")
    assert len(az.summary(az.from_netcdf(tmp_path / "model.nc"), var_names=["beta"])) == X.shape[1]


@pytest.mark.parametrize("classes", [("case", "control"), (False, True), (3, 7)])
def test_classes_keep_their_type(classes, tmp_path):
    model = short_fit(X, np.where(y > 0, *classes), PartialFactorClassifier)
    model.save(tmp_path / "model.nc")
    predicted = load(tmp_path / "model.nc").predict(GAPPED).tolist()
    assert predicted == model.predict(GAPPED).tolist()
    assert {type(label) for label in predicted} == {type(classes[0])}


def test_a_failed_save_keeps_the_old_file(fitted, tmp_path, monkeypatch):
    path = tmp_path / "model.nc"
    path.write_bytes(b"old")

    def fill_disk(self, target, **options):
        target.write(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(xr.DataTree, "to_netcdf", fill_disk)
    with pytest.raises(OSError, match="No space"):
        fitted.save(path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_other_files_are_refused_by_cause(fitted, tmp_path, monkeypatch):
    path = tmp_path / "model.nc"
    with pytest.raises(FileNotFoundError):
        load(path)
    path.write_text("x,y")
    with pytest.raises(ValueError, match="not a readable netCDF"):
        load(path)
    fitted.idata_.to_netcdf(path, engine="h5netcdf")
    with pytest.raises(ValueError, match="not written by"):
        load(path)
    with monkeypatch.context() as later_release:
        later_release.setattr(storage, "FORMAT_VERSION", storage.FORMAT_VERSION + 1)
        fitted.save(path)
    with pytest.raises(ValueError, match="Upgrade"):
        load(path)
