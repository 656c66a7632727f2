"""``xr.open_dataarray(source, engine="xvox")`` gives what `xvox.open` does."""

import pickle

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import xvox
from support.stores import ignore_tilt
from support.volumes import OBLIQUE, dense_world, numbered, volume, world_of, write_nifti

VALUES = numbered((4, 130, 6), "uint16")


@pytest.mark.parametrize("chunks", [None, {}, {"k": 2}])
@pytest.mark.filterwarnings("ignore:The specified chunks separate")
@ignore_tilt
def test_it_is_lazy_placed_and_keeps_the_stored_levels(server, chunks):
    volume(VALUES, OBLIQUE).vox.save(server.root / "a.ome.zarr")
    da = xr.open_dataarray(f"{server.url}/a.ome.zarr", engine="xvox", chunks=chunks)
    assert not [request for request in server.requests if "/c/" in request]
    assert da.chunksizes["k"] == ((2, 2) if chunks == {"k": 2} else (4,))
    da.vox.levels[-1].compute()
    assert not [request for request in server.requests if "/0/c/" in request]
    xvox.validate_voxeldata(da)
    back = pickle.loads(pickle.dumps(da)).compute()
    assert isinstance(back.data, np.ndarray)
    assert_array_equal(back, VALUES)
    assert_allclose(world_of(da[1:, ::-1]), dense_world(VALUES.shape, OBLIQUE)[1:, ::-1])
    da.data = VALUES + 1
    assert_array_equal(da, VALUES + 1)


def test_a_label_image_is_labels(tmp_path):
    path = write_nifti(tmp_path / "a.nii", VALUES, intent_code=1002)
    assert xr.open_dataarray(path, engine="xvox").vox.is_labels


@pytest.mark.parametrize("name", ["head", "k"])
def test_the_engine_is_guessed_and_takes_the_formats_options(tmp_path, name):
    path = write_nifti(tmp_path / f"{name}.nii.gz", VALUES)
    xr.testing.assert_identical(xr.open_dataarray(path), xvox.open(path))
    assert len(xr.open_dataset(path).data_vars) == 1
    with pytest.raises(IndexError, match="levels 0 to 0"):
        xr.open_dataarray(path, engine="xvox", level=1)
    assert isinstance(xr.load_dataarray(path).data, np.ndarray)


def test_lazy_and_dropped_coordinates(tmp_path):
    array = volume(VALUES).assign_coords(mask=(tuple("kji"), VALUES > 9), note="a")
    array.vox.save(tmp_path / "a.zarr", "voxeldata")
    da = xr.open_dataarray(tmp_path / "a.zarr", engine="xvox", drop_variables="note")
    assert da.coords["mask"].chunks is not None
    xr.testing.assert_identical(da, array.drop_vars("note"))


def test_only_endings_that_no_other_engine_reads_are_claimed():
    engine = xr.backends.list_engines()["xvox"]
    claimed = [
        ".nii",
        ".NII.gz",
        ".nrrd",
        ".nhdr",
        ".dcm",
        ".dicom",
        ".ima",
        ".fdf",
        ".svs",
        ".scan",
        ".ozx",
    ]
    others = [".zarr", ".zip", ".nc", ".h5", ".mnc", ".hdr", ".img", ".json", ".dat", ".gz", ".tif"]
    assert [ending for ending in claimed + others if engine.guess_can_open(f"a{ending}")] == claimed
