"""Other libraries read the OME-TIFF files that xvox writes, and xvox reads back all it had."""

import tracemalloc

import dask.array
import ngff_zarr
import numpy as np
import pytest
import tifffile
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import xvox
from support.volumes import OBLIQUE, affine, numbered, volume, world_of

VALUES = numbered((3, 70, 41), "uint16")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.ome.tif"


def read_levels(path):
    with tifffile.TiffFile(path) as tiff:
        return [level.asarray() for level in tiff.series[0].levels]


def test_other_libraries_see_the_values_and_the_metadata(path):
    values = numbered((2, 2, 3, 20, 30), "float32")
    coords = {"channel": ["DAPI", "é <&>"], "color": ("channel", ["#0000FF", "#FF0000"])}
    keys = {"spacing": (2, 0.5, 0.25), "origin": (1, 2, 3), "units": "um", "time": [1, 4]}
    da = xvox.create_voxeldata(
        values, dims=("channel", "time", *"kji"), extra_coords=coords, **keys
    )
    da.rename("a").vox.save(path)
    ((_, image),) = ngff_zarr.tiff_file_to_ngff_images(path)
    assert_array_equal(tifffile.imread(path), values.swapaxes(0, 1))
    assert [image.scale[axis] for axis in "zyx"] == [2, 0.5, 0.25]
    assert [image.translation[axis] for axis in "zyx"] == [1, 2, 3]
    assert image.axes_units["x"] == "micrometer"
    pixels = tifffile.xml2dict(tifffile.tiffcomment(path))["OME"]["Image"]["Pixels"]
    channels = [(channel["Name"], channel["Color"]) for channel in pixels["Channel"]]
    assert channels == [("DAPI", 0x0000FFFF), ("é <&>", 0xFF0000FF - 2**32)]
    assert [plane["DeltaT"] for plane in pixels["Plane"]] == [1] * 6 + [4] * 6
    xr.testing.assert_identical(xvox.open(path).transpose(*da.dims), da.rename("a"))


def test_levels_are_means_that_lie_on_their_pixels(path):
    values = np.random.default_rng(0).random((3, 72, 40))
    volume(values, affine()).vox.save(path, chunks=32)
    levels = read_levels(path)
    assert [level.shape for level in levels] == [(3, 72, 40), (3, 36, 20), (3, 18, 10)]
    assert_allclose(levels[2], values.reshape(3, 18, 4, 10, 4).mean(axis=(2, 4)))
    coarse, fine = xvox.open(path, level=2), world_of(xvox.open(path))
    assert_array_equal(coarse, levels[2])
    assert_allclose(world_of(coarse), fine.reshape(3, 18, 4, 10, 4, 3).mean(axis=(2, 4)))
    with tifffile.TiffFile(path) as tiff:
        assert tiff.pages[0].tile == (32, 32)


def test_labels_are_not_averaged(path):
    volume(VALUES % 2 * 10).vox.as_labels({10: "cell"}).vox.save(path, chunks=16, levels=2)
    assert set(read_levels(path)[1].ravel()) <= {0, 10}
    assert len(read_levels(path)) == 2
    assert xvox.open(path).vox.is_labels


def test_an_oblique_image_keeps_its_place_and_anatomy(path):
    da = volume(VALUES, OBLIQUE, name="a", attrs={"note": "é\x00"})[:, ::-1]
    with pytest.warns(xvox.XvoxWarning, match="without its tilt.*mirrored along j"):
        da.vox.save(path, chunks=32)
    copy = xvox.open(path)
    assert_array_equal(copy, da)
    assert_allclose(world_of(copy), world_of(da))
    assert (copy.vox.orientation, copy.attrs) == (da.vox.orientation, da.attrs)
    assert_allclose(
        world_of(xvox.open(path, level=1))[:, 0, 0], world_of(da)[:, :2, :2].mean((1, 2))
    )
    assert xvox.validate_orientation(path, expect=da.vox.orientation).to_dict()["violations"] == []


def test_another_tools_edit_of_the_sizes_wins(path):
    volume(VALUES, affine()).vox.save(path)
    tifffile.tiffcomment(path, tifffile.tiffcomment(path).replace('SizeZ="2.0"', 'SizeZ="2.1"'))
    with pytest.warns(xvox.XvoxWarning, match="changed after xvox wrote it"):
        assert xvox.open(path).vox.spacing["k"] == 2.1


def test_an_unknown_unit_is_not_written_as_microns(path):
    volume(VALUES, affine(), orientation=None, units=None).vox.save(path)
    assert "PhysicalSize" not in tifffile.tiffcomment(path)
    assert xvox.open(path).vox.affine.units is None
    stated = xvox.open(path, spacing={"k": 3}, units="um")
    assert (stated.vox.spacing, stated.vox.affine.units) == ({"k": 3, "j": 0.5, "i": 1.25}, "um")


@pytest.mark.parametrize(
    ("dtype", "compression"),
    [("bool", None), ("int8", "none"), (">u2", "lzw"), ("float16", "zstd"), ("complex64", "zlib")],
)
def test_types_and_compressions(path, dtype, compression):
    values = (VALUES % 7).astype(dtype)
    volume(values).vox.save(path, compression=compression, chunks=32)
    assert_array_equal(tifffile.imread(path), values)
    assert_array_equal(xvox.open(path), values)
    assert (xvox.open(path).dtype == bool) == (dtype == "bool")


def test_colour_is_stored_as_colour(path):
    values = np.random.default_rng(0).integers(0, 60, (3, 1, 40, 36), "u1") * 4
    coords = {"channel": list("RGB")}
    da = xvox.create_voxeldata(
        values, dims=("channel", *"kji"), spacing=(1, 1, 1), extra_coords=coords
    )
    da.vox.save(path, chunks=32, downsample="mean")
    fine, coarse = read_levels(path)
    assert_array_equal(fine, np.moveaxis(values[:, 0], 0, -1))
    assert_array_equal(coarse, fine.reshape(20, 2, 18, 2, 3).mean(axis=(1, 3)))
    xr.testing.assert_equal(xvox.open(path), da)


def test_dimensions_of_length_one_are_kept(path):
    da = xvox.create_voxeldata(
        np.ones((1,) * 5), dims=("echo", "time", *"kji"), spacing=(1, 2, 3), dt=2
    )
    da.vox.save(path)
    xr.testing.assert_equal(xvox.open(path), da)


@pytest.mark.parametrize(
    ("dtype", "options", "cause"),
    [
        ("int64", {}, "has no int64"),
        ("u1", {"chunks": 20}, "multiples of 16"),
        ("u1", {"compression": "blosc"}, "not 'blosc'"),
    ],
)
def test_what_the_format_lacks_is_refused(path, dtype, options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        volume(VALUES.astype(dtype)).vox.save(path, **options)
    assert not any(path.parent.iterdir())


@pytest.mark.slow
def test_each_block_is_computed_once_in_bounded_memory(path):
    calls = []

    def make(block_id=None):
        calls.append(block_id)
        return np.full((16, 256, 256), block_id[0] + 0.5, "f4")

    lazy = dask.array.map_blocks(
        make, chunks=((16,) * 4, (256,) * 4, (256,) * 2), meta=np.ones((0,) * 3, "f4")
    )
    tracemalloc.start()
    try:
        with dask.config.set(num_workers=2):
            volume(lazy).vox.save(path, compression="none", chunks=512)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(calls) == len(set(calls)) == 32
    assert peak < lazy.nbytes / 2
    assert_array_equal(xvox.open(path, level=-1)[::16, 5, 5], np.arange(4) + 0.5)
