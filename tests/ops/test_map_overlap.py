"""Block by block, a filter gives what it gives for the whole volume."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

import xvox
from support.volumes import OBLIQUE, affine, places, volume
from xvox.ops import filtering
from xvox.testing import check_storage_invariance

VALUES = np.random.default_rng(0).integers(0, 1000, (14, 30, 18), "i2")


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(filtering, "_BLOCK_VOXELS", 500)


@pytest.mark.parametrize("chunks", [None, {"k": 5, "j": 1}], ids=["memory", "thin chunks"])
@pytest.mark.parametrize(
    "func",
    [
        lambda block: ndimage.median_filter(block, (3, 9, 3)),
        lambda block: ndimage.maximum_filter(block, 3, mode="constant", cval=2000),
        lambda block: ndimage.binary_dilation(block > 990),
        lambda block: ndimage.uniform_filter(block, 2, output="f4"),
        lambda block: np.negative(block, out=block),
        np.sqrt,
    ],
)
def test_blocks_join_up(func, chunks):
    da = volume(VALUES.copy(), affine())
    found = (da.chunk(chunks) if chunks else da).vox.map_overlap(func, depth=2)
    expected = func(VALUES.copy())
    assert (found.dtype, found.chunks is None) == (expected.dtype, chunks is None)
    assert_array_equal(found, expected)
    assert_array_equal(da, VALUES)


def test_depth_is_a_ball_in_the_world_also_on_a_sheared_grid():
    matrix = affine((1, 1, 1), degrees=(20, -10, 8), shear=1.7)
    offsets = np.moveaxis(np.mgrid[-5:6, -5:6, -5:6], 0, -1) @ matrix[:3, :3].T
    ball = np.linalg.norm(offsets, axis=-1) <= 2
    assert ball[:, 8].any()  # three voxels away, although they are 1 wide

    def dilate(block):
        return ndimage.maximum_filter(block, footprint=ball, mode="constant")

    assert_array_equal(volume(VALUES, matrix).vox.map_overlap(dilate, 2), dilate(VALUES))


@pytest.mark.slow
def test_a_function_that_uses_the_spacing_does_not_depend_on_storage():
    def dilate(block, spacing):
        return ndimage.maximum_filter(block, [2 * int(1.37 / step) + 1 for step in spacing])

    check_storage_invariance(
        lambda da: da.vox.map_overlap(dilate, 1.37), units=None, max_examples=10, seed=0
    )


def test_each_volume_is_filtered_alone_and_loses_its_meaning():
    da = xvox.create_voxeldata(
        np.stack([VALUES, -VALUES]), dims=("time", *"kji"), voxel_to_world=OBLIQUE, time=[0, 1]
    )
    da = da.assign_attrs(units="HU").vox.as_labels().isel(j=4)
    found = da.vox.map_overlap(lambda block: ndimage.minimum_filter(block, 3), 2)
    assert_array_equal(found, ndimage.minimum_filter(da.values, (1, 3, 3)))
    assert_array_equal(places(found), places(da))
    assert not found.vox.is_labels
    assert "units" not in found.attrs


@pytest.mark.parametrize(
    "func",
    [
        lambda block: ndimage.median_filter(block, 5),
        lambda block: ndimage.maximum_filter(block, (1, 1, 4)),
        lambda block: ndimage.gaussian_filter(block, 1, output=float),
        lambda block: ndimage.binary_dilation(block, iterations=2),
        lambda block: ndimage.binary_erosion(block, iterations=2),
        lambda block: ndimage.label(block)[0],
        lambda block: block - block.mean(),
    ],
)
def test_a_function_that_reaches_too_far_is_refused(func):
    with pytest.raises(ValueError, match="beyond depth"):
        volume(VALUES).vox.map_overlap(func, 1)
    assert volume(VALUES).vox.map_overlap(func, 1, check=False).shape == VALUES.shape


def test_functions_that_reject_made_up_values():
    mask = volume((VALUES > 500).astype("u1"))
    assert_array_equal(mask.vox.map_overlap(lambda block: np.array([5, 6])[block], 0), mask + 5)

    def look_up(block):
        return np.vectorize({7: 0.5, 8: 1.5}.__getitem__)(block)

    with pytest.raises(KeyError, match="made-up uint8"):
        (mask + 7).vox.map_overlap(look_up, 0)
    assert_array_equal((mask + 7).vox.map_overlap(look_up, 0, dtype=float, check=False), mask + 0.5)


def test_later_changes_to_what_the_function_refers_to_have_no_effect():
    factor = [2]
    lazy = volume(VALUES).chunk().vox.map_overlap(lambda block: block * factor[0], 0)
    factor[0] = 3
    assert_allclose(lazy, VALUES * 2)


def test_bad_input():
    da = volume(VALUES)
    for func, message in [
        (lambda block: block[1:], "its block's shape"),
        (np.mean, "its block's shape"),
        (lambda block: block / 2 if block.max() > 500 else block, "a result of int16 cannot"),
    ]:
        with pytest.raises(ValueError, match=message):
            da.vox.map_overlap(func, 1)
    with pytest.raises(ValueError, match="regular grid"):
        da[[0, 1, 3]].vox.map_overlap(abs, 1)
    with pytest.raises(ValueError, match="depth must be one length"):
        da.vox.map_overlap(abs, {"k": 1})
    with pytest.raises(TypeError, match="needs a function"):
        da.vox.map_overlap(2, 1)
