"""Levels are in the right place, and never stale."""

import copy
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import xvox
from support.volumes import (
    OBLIQUE,
    affine,
    block_means,
    dense_world,
    numbered,
    space_axes,
    volume,
    world_of,
    write_ome_zarr,
)

MARK = 10**6


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A voxel's value is its number, plus MARK times its level, which no averaging can fake."""
    shapes = [(3, 4, 16, 20, 24), (3, 4, 8, 10, 12), (3, 4, 8, 5, 6)]
    scales = [(2, 0.5, 1), (4, 1, 2), (4, 2, 4)]
    levels = [
        (numbered(shape) + MARK * n, (1, 1, *scale), (0, 0, *(np.subtract(scale, scales[0]) / 2)))
        for n, (shape, scale) in enumerate(zip(shapes, scales, strict=True))
    ]
    axes = [{"name": "t", "type": "time"}, {"name": "c", "type": "channel"}, *space_axes()]
    path = write_ome_zarr(
        tmp_path_factory.mktemp("levels") / "a.zarr", levels, axes, chunks=(2, 2, 8, 8, 16)
    )
    return xvox.open(path), levels


def assert_from_level(level, number, stored_levels):
    values, scale, translation = stored_levels[number]
    index = np.stack(np.unravel_index(level.values - MARK * number, values.shape), axis=-1)
    expected = (index * scale + translation)[..., 2:]
    assert_allclose(np.broadcast_to(world_of(level), expected.shape), expected)
    return index


@pytest.mark.slow
@given(data=st.data())
def test_crops_flips_and_selections_keep_the_stored_levels_in_place(stored, data):
    da, levels = stored
    for _ in range(2):
        for dim in "kji":
            start = data.draw(st.integers(0, da.sizes[dim] - 2))
            stop = data.draw(st.integers(start + 2, da.sizes[dim]))
            da = da.isel({dim: slice(start, stop)})
            da = da.isel({dim: slice(None, None, data.draw(st.sampled_from([1, -1])))})
    da = da.isel(time=2, channel=[3, 0, 1])
    assert len(da.vox.levels) == 3
    for number, level in enumerate(da.vox.levels):
        index = assert_from_level(level, number, levels)
        assert (index[..., 0] == 2).all()
        assert index[:, 0, 0, 0, 1].tolist() == [3, 0, 1]
        half = np.array(levels[number][1][2:]) / 2
        ends = [world_of(one).reshape(-1, 3) for one in (level, da)]
        assert (np.abs(ends[0].min(axis=0) - ends[1].min(axis=0)) <= half).all()
        assert (np.abs(ends[0].max(axis=0) - ends[1].max(axis=0)) <= half).all()


@given(data=st.data())
def test_any_slices_read_what_numpy_reads(stored, data):
    da, levels = stored
    values = levels[0][0].swapaxes(0, 1)
    for _ in range(2):
        key = tuple(data.draw(st.slices(size)) for size in values.shape)
        da, values = da[key], values[key]
    assert_array_equal(da.values, values)


@pytest.mark.parametrize("plane", [5, slice(5, 6), slice(5, 4, -1)])
def test_the_levels_of_one_plane_come_from_that_plane(plane):
    da = xvox.phantom((70, 70, 70))[30:].isel(k=plane)
    coarse = da.vox.levels[1]
    assert_allclose(coarse.values[0], da.values.reshape(35, 2, 35, 2).mean(axis=(1, 3)), atol=0.5)
    assert coarse.vox.origin["z"] == da.vox.origin["z"]


def test_a_stride_skips_the_levels_that_are_no_coarser(stored):
    da, levels = stored
    found = da[0, 0, ::2, ::-2, ::2].vox.levels
    assert len(found) == 2
    assert_from_level(found[1], 2, levels)


@pytest.mark.parametrize(
    "keep",
    [
        copy.deepcopy,
        lambda da: da.copy(),
        lambda da: da.chunk({"k": 3}),
        lambda da: da.transpose("i", ...),
        lambda da: da.rename("other").assign_attrs(a=1),
        lambda da: pickle.loads(pickle.dumps(da)),
    ],
)
def test_what_leaves_values_alone_keeps_the_stored_levels(stored, keep):
    da, levels = stored
    assert_from_level(keep(da).vox.levels[2], 2, levels)


def assigned(da):
    da = da.copy()
    da[:, :, :] = 7
    return da


def in_place(da):
    da = da.copy()
    da += 1
    return da


@pytest.mark.parametrize(
    "change",
    [
        lambda da: da * 2,
        lambda da: da.where(da.x > 0, 0),
        lambda da: da.copy(data=np.ones(da.shape)),
        lambda da: da.roll(i=9),
        lambda da: da.vox.window(1000, 500),
        assigned,
        in_place,
    ],
)
def test_once_values_change_levels_come_from_the_new_values(change):
    da = change(xvox.phantom((66, 66, 66)))
    assert_allclose(
        da.vox.levels[1], block_means(da.values), atol=0.5 * (da.dtype.kind == "u") + 1e-6
    )


def test_stored_voxels_under_other_labels_take_their_levels_along():
    head = xvox.phantom((66, 66, 66))
    mirrored = head.copy(data=head.data[:, :, ::-1])
    assert_array_equal(mirrored.vox.levels[1], head.vox.levels[1].values[:, :, ::-1])
    assert_allclose(world_of(mirrored.vox.levels[1]), world_of(head.vox.levels[1]))


def test_derived_levels_are_lazy_means_at_the_mean_positions():
    ramp = dense_world((20, 132, 64), OBLIQUE)[..., 0]
    levels = volume(ramp, OBLIQUE).chunk(27).vox.levels
    # The finest axis, j, is halved alone until it is about as coarse as i.
    assert [level.shape for level in levels] == [(20, 132, 64), (20, 66, 64), (20, 33, 32)]
    for level in levels:
        assert level.chunks is not None
        assert level.vox.orientation == levels[0].vox.orientation
        assert_allclose(level.values, level.z.values, atol=1e-9)


def test_derived_levels_skip_nan_round_integers_and_repeat_an_odd_edge():
    cube = affine(spacing=(1, 1, 1))
    row = np.array([1, np.nan, np.nan, np.nan, 2, 5, *[0] * 60, 9]).reshape(1, 1, -1)
    coarse = volume(row, cube).vox.levels[1].values.ravel()
    assert_array_equal(coarse[[0, 1, 2, -1]], [1, np.nan, 3.5, 9])
    largest = np.full((2, 2, 66), 65535, np.uint16)
    largest[0, 0, 0] = 65533
    assert (volume(largest, cube).vox.levels[1] == 65535).all()


def test_the_phantom_is_lazy_at_any_size_and_its_left_is_unlike_its_right():
    head = xvox.phantom(16384)
    assert head[8000:8004, 8000:8004, 8000:8004].values.shape == (4, 4, 4)
    coarsest = head.vox.levels[-1]
    assert_array_equal(coarsest, xvox.phantom(64))
    lesion = {"z": 58, "y": 14, "method": "nearest"}
    assert head.sel(x=-34, **lesion).values > head.sel(x=34, **lesion).values + 1000
