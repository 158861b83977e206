import gc
import os
from pathlib import Path

import arviz as az
import numpy as np
import pytest
import xarray as xr
from sklearn.pipeline import make_pipeline

from pfr_numpyro import PartialFactorClassifier, PartialFactorRegressor, RegressionPrior, load
from pfr_numpyro.estimators import storage
from pfr_numpyro.files import atomic_path
from tests.regression_support import problem, short_fit

SAVED = Path(__file__).parent / "saved"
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
    fitted.save(path)
    load(path).idata_.to_netcdf(path, engine="h5netcdf")
    with pytest.raises(ValueError, match="not written by"):
        load(path)
    with monkeypatch.context() as later_release:
        later_release.setattr(storage, "FORMAT_VERSION", storage.FORMAT_VERSION + 1)
        fitted.save(path)
    with pytest.raises(ValueError, match="Upgrade"):
        load(path)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes")
@pytest.mark.parametrize("mode", [0o600, 0o664, 0o400], ids=oct)
def test_a_replaced_file_keeps_its_mode_and_is_private_meanwhile(mode, tmp_path):
    path = tmp_path / "model.nc"
    path.write_text("old")
    path.chmod(mode)
    with atomic_path(path) as scratch:
        scratch.write_text("new")
        assert scratch.stat().st_mode & 0o077 == 0
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", mode)


def test_damage_anywhere_in_a_file_is_refused(fitted, tmp_path):
    path = tmp_path / "model.nc"
    fitted.save(path)
    whole = path.read_bytes()
    places = [*np.random.default_rng(0).integers(len(whole), size=40), whole.index(b"noise_floor")]
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in [*places, len(whole) - 1]]
    zeroed = [whole[:at] + bytes(len(whole[at : at + 4096])) + whole[at + 4096 :] for at in places]
    cut_short = [whole[:size] for size in (0, len(whole) // 2, len(whole) - 1)]
    for content in {*flipped, *zeroed, *cut_short, whole[:-200] + bytes(200)} - {whole}:
        path.write_bytes(content)
        with pytest.raises(ValueError, match="damaged"):
            load(path)


def test_other_readers_notice_damaged_draws(fitted, tmp_path):
    path = tmp_path / "model.nc"
    fitted.save(path)
    draw = fitted.idata_["posterior"]["beta"].values[0, 0, 0].tobytes()
    path.write_bytes(path.read_bytes().replace(draw, np.float64(7).tobytes()))
    with xr.open_datatree(path, engine="h5netcdf") as tree, pytest.raises(OSError):
        tree["posterior"]["beta"].load()


def test_arviz_stacks_the_log_likelihood(fitted):
    stacked = az.extract(fitted.idata_, group="log_likelihood")
    assert stacked.sizes == {"observation": len(y), "sample": fitted.idata_["posterior"]["intercept"].size}


@pytest.mark.parametrize("name", ["regressor_1", "regressor_2", "sparse_classifier_2"])
def test_older_files_open_whole_with_the_dimension_renamed(name):
    tree = load(SAVED / f"{name}.nc").idata_
    with xr.open_datatree(SAVED / f"{name}.nc", engine="h5netcdf") as written:
        assert set(tree.children) == set(written.children)
        for group in ("log_likelihood", "observed_data"):
            assert (
                tree[group].to_dataset().rename(observation="sample").identical(written[group].to_dataset())
            )


def test_a_subclass_comes_back_if_it_is_defined(fitted, tmp_path):
    class Shifted(PartialFactorRegressor):
        def __init__(self, shift=0.0):
            super().__init__()
            self.shift = shift

        def predict(self, X):
            return super().predict(X) + self.shift

    Shifted(2.0)._adopt(fitted.idata_, X.columns).save(tmp_path / "model.nc")
    np.testing.assert_allclose(load(tmp_path / "model.nc").predict(X_new), fitted.predict(X_new) + 2)
    del Shifted
    gc.collect()
    with pytest.warns(UserWarning, match="Shifted, which is not defined"):
        plain = load(tmp_path / "model.nc")
    np.testing.assert_allclose(plain.predict(X_new), fitted.predict(X_new))


def test_listing_attributes_computes_nothing(fitted):
    assert {"predict", "coef_", "loadings_"} <= set(dir(fitted))
    assert "loadings_" not in dir(PartialFactorRegressor())
    assert "PartialFactorRegressor" in make_pipeline(fitted)._repr_html_()
    covariance = load(SAVED / "covariance_2.nc")
    assert "covariance_" in dir(covariance) and make_pipeline(covariance)._repr_html_()
    assert not {"dense", "dense_precision"} & set(vars(covariance.posterior_))
