"""Selecting and cropping by world coordinates, against a search through every voxel."""

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from support.volumes import OBLIQUE, affine, assert_in_place, numbered, places, posed, volume

SHAPE = (6, 7, 8)
GRIDS = [affine(), np.diag([2, -1, 0.1, 1])[[2, 0, 1, 3]], OBLIQUE, affine(degrees=(0, 0, 30))]


def at(*labels):
    return dict(zip("zyx", (OBLIQUE @ [*labels, 1])[:3], strict=True))


def test_an_oblique_point_gives_the_voxel_that_holds_it():
    da = volume(numbered(SHAPE), OBLIQUE)
    assert da.sel(at(2.4, 2.6, -0.4)) == da.values[2, 3, 0]
    assert da[::-1, 1::2].sel(at(2, 3.9, 7), method="nearest") == da.values[2, 3, 7]
    assert da.isel(k=2).sel(at(2, 3, 4)) == da.values[2, 3, 4]
    with pytest.raises(KeyError, match="misses the array along k"):
        da.isel(k=2).sel(at(3, 3, 4))
    with pytest.raises(KeyError, match=r"within 0\.01"):
        da.sel(at(2.4, 3, 4), tolerance=0.01)


@pytest.mark.parametrize("method", [None, "nearest"])
@pytest.mark.parametrize("labels", [(-0.6, 0, 0), (0, 6.6, 0), (0, 0, -8), (np.nan, 0, 0)])
def test_an_oblique_point_outside_is_neither_wrapped_nor_clamped(labels, method):
    with pytest.raises(KeyError, match="No voxel holds"):
        volume(numbered(SHAPE), OBLIQUE).sel(at(*labels), method=method)


@pytest.mark.parametrize("matrix", GRIDS)
def test_points_give_one_value_each_and_keep_their_names(matrix):
    da = volume(numbered(SHAPE), matrix)
    world = places(da)[[1, 5], [2, 0], [7, 3]]
    names = {"point": ["a", "b"]}
    found = da.sel({axis: xr.DataArray(world[:, n], names) for n, axis in enumerate("zyx")})
    assert_array_equal(found, da.values[[1, 5], [2, 0], [7, 3]])
    assert found.z.dims == ("point",)
    assert found.point.values.tolist() == ["a", "b"]
    assert_in_place(found, da)


def test_a_grid_turned_about_x_still_selects_along_x():
    da = volume(numbered(SHAPE), GRIDS[3])
    z, y, x = places(da)[2, 3, 4]
    assert_array_equal(da.sel(x=x), da.values[:, :, 4])
    assert_array_equal(da.sel(z=z, y=y), da.values[2, 3])
    with pytest.raises(ValueError, match="picks no plane"):
        da.sel(z=z)
    with pytest.raises(TypeError, match="dims='point'"):
        da.sel(z=[z, z], y=[y, y])


def test_gaps_in_the_labels():
    da = volume(numbered(SHAPE), np.diag([2, 1, 1, 1])).isel(k=[0, 1, 5])
    assert_array_equal(da.sel(z=slice(1, 20)).k, [1, 5])
    assert da.sel(z=7, method="nearest").k == 5
    for refused in ({"z": 6}, {"z": 11.1, "method": "nearest"}):
        with pytest.raises(KeyError, match="No voxel holds"):
            da.sel(**refused)


@pytest.mark.slow
@settings(max_examples=150)
@given(
    matrix=st.sampled_from(GRIDS),
    storage=st.sampled_from(
        [{}, {"i": slice(None, None, -1)}, {"k": [0, 1, 4], "j": slice(1, 7, 2)}]
    ),
    seed=st.integers(0, 10**6),
    axes=st.sets(st.sampled_from("zyx"), min_size=1),
    poses=st.booleans(),
)
def test_a_crop_is_the_smallest_block_around_the_box(matrix, storage, seed, axes, poses):
    whole = posed([0, 6, 15], SHAPE, matrix) if poses else volume(numbered(SHAPE), matrix)
    da = whole.isel(storage)
    world, random = places(da), np.random.default_rng(seed)
    corners = random.choice(world.reshape(-1, 3), 2) + random.choice([0, 0.03, 1.37], (2, 3))
    box = {axis: tuple(corners[:, "zyx".index(axis)]) for axis in axes}
    inside = (corners.min(0) - 1e-9 <= world) & (world <= corners.max(0) + 1e-9)
    found = np.argwhere(inside[..., ["zyx".index(axis) for axis in axes]].all(-1))
    if not len(found):
        with pytest.raises(ValueError, match="No voxel centre is in the box"):
            da.vox.crop(**box)
        return
    expected = da.values[(..., *map(slice, found.min(0)[-3:], found.max(0)[-3:] + 1))]
    assert_array_equal(da.vox.crop(**box), expected[np.unique(found[:, 0])] if poses else expected)
    assert_in_place(da.vox.crop(**box), whole)
    if matrix is OBLIQUE and not poses:
        assert_array_equal(da.sel({axis: slice(*ends) for axis, ends in box.items()}), expected)


def test_open_sides_and_bad_boxes():
    da = volume(numbered(SHAPE))
    assert da.vox.crop(z=(None, 2), x=slice(6, None)).shape == (3, 7, 2)
    assert da.isel(k=1).vox.crop(z=(0, 2), y=(1, 2)).shape == (2, 8)
    with pytest.raises(ValueError, match=r"spans z -0\.5 to 5\.5"):
        da.vox.crop(z=(9, 10))
    for bad in (3, (1, 2, 3), (np.nan, 1), "left"):
        with pytest.raises(ValueError, match="two numbers"):
            da.vox.crop(z=bad)
