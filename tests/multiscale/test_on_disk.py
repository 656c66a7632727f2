"""Arrays of other libraries that are on disk stay there."""

import pickle

import h5py
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import xvox
from support.volumes import numbered

VALUES = numbered((4, 6, 70), ">f4")


@pytest.fixture(params=["zarr", "hdf5", "chunked hdf5"])
def stored(request, tmp_path):
    if request.param == "zarr":
        yield zarr.create_array(tmp_path / "in.zarr", data=VALUES, chunks=(2, 3, 35))
        return
    with h5py.File(tmp_path / "in.h5", "w") as file:
        yield file.create_dataset("a", data=VALUES, chunks="chunked" in request.param or None)


def test_nothing_is_read_until_it_is_used(stored, tmp_path):
    da = xvox.create_voxeldata(stored, dims="ikj", spacing=(2, 3, 4), origin=(5, 6, 7))
    stored[...] = VALUES + 1
    expected = (VALUES + 1).transpose(1, 2, 0)
    assert_array_equal(da[[3, 0], ::-2, 1], expected[[3, 0], ::-2, 1])
    da.vox.save(tmp_path / "a.ome.zarr")
    assert xvox.open(tmp_path / "a.ome.zarr").equals(da)
    in_memory = da.compute().vox.levels
    for level, truth in zip(da.vox.levels, in_memory, strict=True):
        assert_allclose(level, truth)
        assert_allclose(level.y, truth.y)


def test_a_selection_reads_only_its_own_chunks(tmp_path):
    stored = zarr.create_array(tmp_path / "in.zarr", data=VALUES, chunks=(2, 3, 35))
    (tmp_path / "in.zarr/c/0/0/0").write_bytes(b"damaged")
    da = xvox.create_voxeldata(stored, dims="kji", spacing=(1, 1, 1))
    assert_array_equal(pickle.loads(pickle.dumps(da))[2:], VALUES[2:])


def test_a_plane_gets_its_missing_dimension(tmp_path):
    stored = zarr.create_array(tmp_path / "in.zarr", data=VALUES[0])
    da = xvox.create_voxeldata(stored, dims="ji", spacing=(1, 1, 1))
    stored[0, 0] = -1
    assert (da.shape, float(da.min())) == ((1, 6, 70), -1)
