"""Plain Zarr arrays and HDF5 datasets open with the geometry that the user states."""

import os
import pickle

import h5py
import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal

import xvox
from support.volumes import numbered, volume

VALUES = numbered((4, 5, 6), ">u2")


def write_hdf5(folder, values=VALUES, names=(), **options):
    with h5py.File(path := folder / "a.h5", "w") as file:
        stored = file.create_dataset("raw/s0", data=values, **options)
        file["other"], file["times"] = np.ones((2, 2)), [1, 2]
        for axis, name in zip(stored.dims, names, strict=False):
            axis.label = name
    return path


def write_zarr(folder, values=VALUES, names=(), version=3):
    group = zarr.create_group(path := folder / "a.zarr", zarr_format=version)
    keys = (
        {"dimension_names": names} if version == 3 else {"attributes": {"_ARRAY_DIMENSIONS": names}}
    )
    group.create_array("raw/s0", data=values, chunks=(2,) * values.ndim, **(keys if names else {}))
    return path


WRITERS = {
    "hdf5": write_hdf5,
    "gzip": lambda *args: write_hdf5(*args, compression="gzip"),
    "zarr 3": write_zarr,
    "zarr 2": lambda *args: write_zarr(*args, version=2),
}
every_kind = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)


@every_kind
def test_an_array_opens_lazily_with_the_stated_spacing(tmp_path, server, write):
    path = write(tmp_path)
    for source in (path, f"{server.url}/{path.name}"):
        da = xvox.open(source, image="raw/s0", spacing=(2, 1, 0.5), units="um")
        assert da.chunks
        assert_array_equal(pickle.loads(pickle.dumps(da))[::-1, 1:, ::4], VALUES[::-1, 1:, ::4])
        assert (da.vox.spacing, da.vox.affine.units) == ({"k": 2, "j": 1, "i": 0.5}, "um")
        assert da.vox.orientation == {}
        report = xvox.validate_orientation(source, image="raw/s0")
        assert (report.violations, "missing-units" in str(report)) == ([], True)
    with pytest.warns(xvox.XvoxWarning, match="no voxel size along k, j, i"):
        da = xvox.open(path, image="/raw/s0")
    assert da.vox.affine.units is None
    for file in tmp_path.rglob("*"):
        os.utime(file, (0, 0))
    with pytest.raises(OSError, match="has changed"):
        da.compute()


@every_kind
def test_axes_are_named_by_the_file_or_by_the_user(tmp_path, write):
    values = numbered((2, 3, 4, 5))
    path = write(tmp_path, values, ["x", "y", "t", "z"])
    assert_array_equal(
        xvox.open(path, image="raw/s0", spacing=1).transpose(*"ij", "time", "k"), values
    )
    da = xvox.open(path, image="raw/s0", spacing=1, dims="zyxc")
    assert_array_equal(da.transpose(*"kji", "channel"), values)
    with pytest.raises(ValueError, match="dims must name each of the 4 axes"):
        xvox.open(path, image="raw/s0", dims="zyx")


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(("shape", "dims"), [((5, 6), "kji"), ((2, 3, 5, 6), ("dim_0", *"kji"))])
def test_a_store_that_is_one_array(tmp_path, version, shape, dims):
    zarr.create_array(path := tmp_path / "cells.zarr", data=numbered(shape), zarr_format=version)
    da = xvox.open(path, spacing=1)
    assert (da.name, da.dims) == ("cells", tuple(dims))
    assert_array_equal(da.squeeze(), numbered(shape))


def test_the_choices_are_listed(tmp_path):
    with pytest.raises(ValueError, match=r"(?s)2 images.*'other': float64 \(2, 2\).*'raw/s0'"):
        xvox.open(write_hdf5(tmp_path))
    with pytest.raises(ValueError, match="no image 'times'"):
        xvox.open(tmp_path / "a.h5", image="times")
    with pytest.raises(ValueError, match="plain array with image= and spacing=: 'raw/s0'"):
        xvox.open(write_zarr(tmp_path), image="raw")


def test_a_dataset_that_was_never_written_is_not_zeros(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("a", (4, 4), "u1", chunks=(2, 2))[:2] = 1
    with pytest.raises(ValueError, match="never written in full"):
        xvox.open(path, spacing=1)


@pytest.mark.parametrize(
    ("storage", "cause"),
    [
        ({"external": [("a.raw", 0, 2**31 + 2**16)]}, "kept in other files"),
        ({"chunks": (2**16, 2**15 + 1)}, "over the limit of 2 GiB"),
    ],
)
def test_a_dataset_in_other_files_or_in_huge_chunks_is_refused(tmp_path, storage, cause):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("a", (2**16, 2**15 + 1), "u1", **storage)
    with pytest.raises(ValueError, match=cause):
        xvox.open(path, spacing=1)


@pytest.mark.parametrize("name", ["a.ome.zarr", "a.nii"])
def test_an_image_with_its_own_geometry_takes_no_spacing(tmp_path, name):
    volume(VALUES).vox.save(tmp_path / name)
    with pytest.raises(TypeError, match="spacing"):
        xvox.open(tmp_path / name, spacing=1)
