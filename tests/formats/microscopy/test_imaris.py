import struct

import h5py
import imagecodecs
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xvox
from support.other_formats import spell, write_imaris
from support.reading import assert_holds, codes
from support.volumes import affine, numbered, world_of

VALUES = numbered((2, 2, 5, 19, 21), "uint16")
ONE = VALUES[:1, :1]
VOLUME = "DataSet/ResolutionLevel 0/TimePoint 0/Channel 0"
TIMES = {"TimePoint1": "2020-02-29 23:59:59.000", "TimePoint2": "2020-03-01 00:00:01.500"}
INFO = {
    "Channel 0": {"Name": "DAPI é", "Color": "0.000 0.000 1.000", "ColorRange": "10 200"},
    "Channel 1": {"Name": "GFP", "Color": "0 1 0.2", "ColorRange": "5 50"},
    "TimeInfo": TIMES,
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.ims"


@pytest.mark.parametrize(
    "storage", [{"shuffle": True}, {"compression": "lzf"}, {"chunks": None, "compression": None}]
)
def test_times_and_channels_without_the_padding(path, storage):
    da = xvox.open(write_imaris(path, [VALUES], info=INFO, **storage))
    assert_holds(da, VALUES.swapaxes(0, 1), affine())
    assert (da.dims[:2], da.vox.affine.units) == (("channel", "time"), "um")
    assert (da.time.values.tolist(), da.time.attrs["units"]) == ([0, 2.5], "s")
    assert da.channel.values.tolist() == ["DAPI é", "GFP"]
    assert da.color.values.tolist() == ["#0000FF", "#00FF33"]


def test_a_copy_keeps_the_channels_windows(path):
    xvox.open(write_imaris(path, [VALUES], info=INFO)).vox.save(path.with_suffix(".ome.zarr"))
    assert '"end": 200' in (path.with_suffix(".ome.zarr") / "zarr.json").read_text()


def test_a_levels_voxel_lies_amid_those_that_it_averages(path):
    x = np.broadcast_to(3.5 + 1.25 * np.arange(23, dtype="f4"), (1, 1, 3, 9, 23))
    half = x[..., :4, :22].reshape(1, 1, 3, 4, 11, 2).mean(-1)
    quarter = half[..., :10].reshape(1, 1, 3, 4, 5, 2).mean(-1)
    write_imaris(path, [x, half, quarter])
    for level, steps in enumerate([(2, 0.5, 1.25), (2, 1, 2.5), (2, 1, 5)]):
        da = xvox.open(path, level=level)
        assert_allclose(da, world_of(da)[..., 2])
        assert_allclose([da.vox.spacing[dim] for dim in "kji"], steps)
    assert codes(xvox.validate_orientation(path)) == ["orientation-absent"]


@pytest.mark.parametrize("block", [None, 1000])
def test_shuffled_lz4_needs_no_plugin(path, block):
    values = np.zeros((16, 32, 32), "u2")
    values[:5, :19, :21] = ONE[0, 0]
    values[0] = np.random.default_rng(0).integers(2**16, size=(32, 32))  # It does not shrink.
    with h5py.File(write_imaris(path, [ONE]), "r+") as file:
        del file[VOLUME]["Data"]
        options = {"shuffle": True, "compression": 32004, "allow_unknown_filter": True}
        data = file[VOLUME].create_dataset(
            "Data", values.shape, "u2", chunks=values.shape, **options
        )
        shuffled = values.view("u1").reshape(-1, 2).T.tobytes()
        data.id.write_direct_chunk((0, 0, 0), imagecodecs.lz4h5_encode(shuffled, blocksize=block))
    assert_array_equal(xvox.open(path), values[:5, :19, :21])
    for chunk in (b"short", struct.pack(">QI", 2**40, 1), struct.pack(">QII", 2**15, 2**15, 9)):
        with h5py.File(path, "r+") as file:
            file[VOLUME]["Data"].id.write_direct_chunk((0, 0, 0), chunk)
        with pytest.raises(OSError, match=r"Cannot read the voxels of .*a\.ims"):
            xvox.open(path).compute()


def test_an_unwritten_chunk_is_an_error_unless_the_file_is_said_to_be_sparse(path):
    with h5py.File(write_imaris(path, [ONE]), "r+") as file:
        del file[VOLUME]["Data"]
        file[VOLUME].create_dataset("Data", (8, 32, 32), "u2", chunks=(4, 32, 32))[:4] = 7
    assert (xvox.open(path)[:4] == 7).all()
    with pytest.raises(OSError, match=r"never written.*fill_missing=True"):
        xvox.open(path).compute()
    assert_array_equal(xvox.open(path, fill_missing=True)[:, 0, 0], [7, 7, 7, 7, 0])


def test_an_unfinished_file_names_what_it_lacks(path):
    with h5py.File(write_imaris(path, [VALUES, VALUES[..., :10]]), "r+") as file:
        del file["DataSet/ResolutionLevel 1/TimePoint 1"]
        del file["DataSet/ResolutionLevel 0/TimePoint 1/Channel 1"]
    with pytest.warns(xvox.XvoxWarning, match="level 1 and all coarser"):
        da = xvox.open(path)
    assert_array_equal(da.isel(time=0), VALUES[0])
    with pytest.raises(OSError, match="TimePoint 1/Channel 1"):
        da.compute()
    with h5py.File(path, "r+") as file:
        file[VOLUME].attrs["ImageSizeX"] = spell(33)
    with pytest.raises(ValueError, match=r"a\.ims.*states the sizes"):
        xvox.open(path)
    with h5py.File(path, "r+") as file:
        del file["DataSet/ResolutionLevel 0/TimePoint 0"]
    with pytest.raises(ValueError, match="lacks TimePoint 0"):
        xvox.open(path)


def test_what_is_not_stated_stays_unknown(path):
    info = {"Image": {"Unit": ""}, "TimeInfo": dict.fromkeys(TIMES, TIMES["TimePoint1"])}
    with pytest.warns(xvox.XvoxWarning, match="no increasing timestamps"):
        da = xvox.open(write_imaris(path, [VALUES], info=info))
    assert (da.vox.affine.units, da.time.attrs["units"]) == (None, "unknown")
    write_imaris(path, [ONE], info={"Image": {"Unit": ""}})
    assert xvox.open(path, units="nm").vox.affine.units == "nm"


def test_a_reversed_extent_and_a_micro_sign_in_latin_1(path):
    matrix = affine((-2, 0.5, 1.25))
    da = xvox.open(write_imaris(path, [ONE], matrix, {"Image": {"Unit": b"\xb5m"}}))
    assert_holds(da, ONE[0, 0], matrix)
    assert da.vox.affine.units == "um"


def test_several_images_are_listed_and_the_format_is_known_by_content(path):
    write_imaris(path, [ONE])
    path = write_imaris(path, [ONE + 1], number=1).rename(path.with_suffix(".h5"))
    with pytest.raises(ValueError, match="holds 2 images"):
        xvox.open(path)
    assert_holds(xvox.open(path, image="DataSet1"), ONE[0, 0] + 1, affine())
