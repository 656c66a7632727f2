"""The assertions pass what is the same, and say what happened to what is not."""

import dataclasses
import re

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import xvox
from support.volumes import OBLIQUE, STORAGES, affine, numbered, posed, restored, shifted, volume
from xvox.model.comparison import describe_grid_mismatch
from xvox.testing import assert_same_grid, assert_same_place, check_storage_invariance
from xvox.testing.strategies import restorages, voxel_arrays

VALUES = numbered((3, 4, 5), "float64")
PLAIN = affine((2, 1, 0.5), (-2, -1.5, -1))
TILTED = affine((1, 1, 1), degrees=(20, 0, 0))
HEAD = volume(VALUES, PLAIN)
MIRROR = np.diag([1, 1, -1, 1])


def says(message):
    return pytest.raises(AssertionError, match=re.escape(message))


def test_all_48_storages_are_the_same_place_but_only_one_is_the_same_grid():
    expected = volume(VALUES, OBLIQUE)
    for order, signs in STORAGES[1:]:
        actual = volume(*restored(VALUES, OBLIQUE, order, signs))
        assert_same_place(actual, expected)
        with says("the same voxels, stored another way"):
            assert_same_grid(actual, expected)


def test_units_frames_and_labels_are_not_the_grid():
    to_lps = np.diag([1e3, -1e3, -1e3, 1])
    other = volume(VALUES, to_lps @ PLAIN @ shifted(z=-7), "LPS", units="um", k=[7, 8, 9])
    assert_same_grid(other, HEAD)
    assert_same_place(HEAD.astype("uint8").chunk(2).transpose(), other)
    assert_same_place(volume(VALUES, PLAIN, None, units=None), HEAD)


MOVES = {
    "mirrored left to right.": (MIRROR @ PLAIN, PLAIN),
    "mirrored left to right; its centre is at z 1, y 1.5, x -2 mm, not z 1, y 1.5, x 2 mm.": (
        MIRROR,
        np.eye(4),
    ),
    "mirrored inferior to superior": (OBLIQUE @ np.diag([-1, 1, 1, 1]), OBLIQUE),
    "posterior to anterior, as when LPS is taken for RAS": (
        np.diag([1, -1, -1, 1]) @ TILTED,
        TILTED,
    ),
    "shifted by half a voxel along k (z 1, y 0, x 0 mm).": (PLAIN @ shifted(z=0.5), PLAIN),
    "shifted by half a voxel along k, j and i (": (OBLIQUE @ shifted(0.5, -0.5, 0.5), OBLIQUE),
    "shifted by one voxel along j, and 2.5 voxels along i (": (PLAIN @ shifted(0, 1, 2.5), PLAIN),
    "shifted by 0.002 voxels along i": (PLAIN @ shifted(x=0.002), PLAIN),
    "scaled by 1000, as when units are mixed": (np.diag([1e3, 1e3, 1e3, 1]) @ OBLIQUE, OBLIQUE),
    "stretched by 2 along j": (OBLIQUE @ np.diag([1, 2, 1, 1]), OBLIQUE),
    "transposed, with z and x changing places": (OBLIQUE[[2, 1, 0, 3]], OBLIQUE),
    "transposed, with k and i changing places": (OBLIQUE[:, [2, 1, 0, 3]], OBLIQUE),
    "rotated by 20 degrees": (TILTED @ PLAIN, PLAIN),
    "rotated by 20 degrees, and its matrix has lost its direction": (affine((1, 1, 1)), TILTED),
    "its matrix is the transpose of the expected one": (
        affine((1, 1, 1), degrees=(-20, 0, 0)),
        TILTED,
    ),
    "sheared or stretched": (affine(shear=0.3), affine()),
}


@pytest.mark.parametrize("message", MOVES)
def test_a_move_is_named_however_the_array_is_stored(message):
    actual, expected = (volume(VALUES, matrix) for matrix in MOVES[message])
    with says(message):
        assert_same_grid(actual, expected)
    for storage in STORAGES[::13]:
        with says(message):
            assert_same_place(volume(*restored(VALUES, MOVES[message][0], *storage)), expected)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (VALUES[..., ::-1], "The image is mirrored left to right."),
        (np.roll(VALUES, 1, 0), "The image is shifted by one voxel along k (z 2, y 0, x 0 mm)."),
        (
            np.where(VALUES == 7, np.nan, VALUES),
            "1 of 60 values differ. At z -2, y -0.5, x 0 mm it",
        ),
        (VALUES + 1e-9, "60 of 60 values differ"),
    ],
)
def test_values_that_moved_or_changed_on_the_same_grid(values, message):
    assert_same_grid(HEAD.copy(data=values), HEAD)
    with says(message):
        assert_same_place(HEAD.copy(data=values), HEAD)


@settings(max_examples=25)
@given(st.data())
def test_one_wrong_value_or_a_small_shift_never_passes(data):
    array = data.draw(voxel_arrays(dtype=float, chunks=None, poses=st.none() | st.integers(1, 3)))
    other = data.draw(restorages(array, chunks=None))
    values = other.values.copy()
    values.flat[data.draw(st.integers(0, other.size - 1))] = -1
    with says(f"1 of {array.size} values differ"):
        assert_same_place(other.copy(data=values), array)
    matrix = other.vox.affine.voxel_to_world @ shifted(y=0.01)
    with says("shifted by 0.0"):
        assert_same_place(other.vox.affine.set_voxel_to_world(matrix), array)


def test_tolerances():
    near = volume(VALUES + 0.01, PLAIN @ shifted(x=0.05))
    assert_same_place(near, HEAD, atol=0.02, tolerance=0.1)
    assert_same_grid(near, HEAD, tolerance=0.1)
    assert_same_place(HEAD.where(HEAD > 5) * 1.001, HEAD.where(HEAD > 5), rtol=0.002)
    with says("The values differ, and the grid is shifted by 0.05 voxels along i"):
        assert_same_place(near, HEAD)
    with says("values differ"):
        assert_same_place(HEAD.astype(int) + 2**60, HEAD.astype(int) + 2**60 + 1)


def test_nanometres_in_metres_are_told_apart():
    fine, coarse = (volume(VALUES, affine([n] * 3, (0, 0, 0)), units="m") for n in (4e-9, 8e-9))
    with says("scaled by 2;"):
        assert_same_place(coarse, fine)


def test_a_planes_thickness_counts_for_its_grid_only():
    thick = volume(VALUES[:1], PLAIN @ np.diag([3, 1, 1, 1]))
    assert_same_place(thick, HEAD[0])
    with says("stretched by 3 along k"):
        assert_same_grid(thick, HEAD[0])


def test_grids_are_compared_without_reading_or_building_them():
    huge = xvox.phantom(16384)
    with says("shifted by one voxel along j"):
        assert_same_grid(huge[:, 1:], huge[:, :-1])


def test_poses_may_come_in_any_order():
    sweep = posed([0, 2, 4], times=[[0, 1, 2], [3, 4, 5]])
    assert_same_place(sweep.isel(pose=[2, 0, 1]), sweep)
    with says("is, in the pose at position 2, shifted by one voxel along k"):
        assert_same_place(posed([0, 2, 5]), posed([0, 2, 4]))
    with says("The number of poses is 2, not 3"):
        assert_same_grid(posed([0, 2]), sweep)


def test_other_dimensions_go_by_name_and_their_coordinates_count():
    def timed(times, units):
        time = xr.DataArray(times, dims="time", attrs={"units": units})
        values, dims = numbered((2, 3, 1, 1, 1)), ("echo", "time", *"kji")
        return xvox.create_voxeldata(values, dims=dims, spacing=(1, 1, 1), time=time)

    expected = timed([0, 1, 2], "s")
    assert_same_place(timed([0, 1000, 2000], "ms").transpose(), expected)
    with says("Its time is [0. 1. 2.] ms, not [0. 1. 2.] s"):
        assert_same_place(timed([0, 1, 2], "ms"), expected)
    with says("the dimensions {'echo': 2}, not {'echo': 2, 'time': 3}"):
        assert_same_place(expected.isel(time=0), expected)


@pytest.mark.parametrize("check", [assert_same_place, assert_same_grid])
def test_what_cannot_be_compared_fails_with_its_cause(check):
    with says("(2, 4, 5) voxels, from z 0, y -1.5, x -1 mm to z 2, y 1.5, x 1 mm; expected (3,"):
        check(HEAD[1:], HEAD)
    with says("spaced differently along i"):
        check(HEAD.isel(i=[0, 1, 3]), HEAD.isel(i=[0, 2, 3]))
    with says("The actual array is not a VoxelData array"):
        check(xr.DataArray(VALUES), HEAD)
    with says("The expected array is empty"):
        check(HEAD, HEAD[:0])
    with says("different worlds"):
        check(HEAD.vox.set_orientation(z="rostral-to-caudal"), HEAD)
    with pytest.raises(TypeError, match="not ndarray"):
        check(VALUES, HEAD)


@dataclasses.dataclass
class Summary:
    name: str
    parts: list


ONLY_A_FLIP = dict.fromkeys(["order", "labels", "units", "orientation", "chunks"]) | {"flips": "i"}


@pytest.mark.parametrize(
    ("func", "message"),
    [
        (lambda da: Summary("a", [1, da.values[0, 0, 0]]), "result['parts'][1] is 4.0, not 0.0"),
        (lambda da: {"mask": da.copy(data=VALUES)}, "result['mask']: The image is mirrored left"),
        (lambda da: da.vox.orientation, "is right-to-left, not left-to-right"),
        (lambda da: [0] * int(da[0, 0, 0]), "has the entries [0, 1, 2, 3], not []"),
        (lambda da: da.values[: int(da[0, 0, 0])], "has the shape (3, 4, 5), not (0, 4, 5)"),
        (lambda da: da.chunk().data[0, 0, 0] * 1e-6, "result is 4e-06, not 0.0"),
        (lambda da: 1 // (4 - int(da[0, 0, 0])), "It raises ZeroDivisionError"),
    ],
)
def test_the_check_looks_into_any_result(func, message):
    with says(message):
        check_storage_invariance(func, HEAD, **ONLY_A_FLIP)


def test_the_check_guards_its_input_and_cannot_pass_on_nothing():
    def doubles_in_place(da):
        da *= 2
        return da

    check_storage_invariance(doubles_in_place, HEAD, **ONLY_A_FLIP)
    assert HEAD.max() == 59
    with pytest.raises(TypeError, match="returned None"):
        check_storage_invariance(lambda da: None, HEAD, **ONLY_A_FLIP)
    with pytest.raises(KeyError, match="Choose inputs with arrays="):
        check_storage_invariance(lambda da: da["time"], HEAD, **ONLY_A_FLIP)
    with pytest.raises(TypeError, match="flip"):
        check_storage_invariance(len, flip="i")


def test_a_function_of_chance_fails_the_check():
    chance = np.random.default_rng(0)
    with says("changes when"):
        check_storage_invariance(lambda da: chance.random() < 0.1, HEAD, seed=0)


def test_a_run_is_on_the_grid_of_its_mask_and_one_plane_on_that_of_its_slab():
    run = HEAD.expand_dims(time=3)
    assert describe_grid_mismatch(HEAD > 5, run) is None
    assert describe_grid_mismatch(HEAD[1], run[:, 1:2]) is None
    assert "mirrored left to right" in describe_grid_mismatch(HEAD[..., ::-1], run)
    assert "The mask is empty" in describe_grid_mismatch(HEAD[:0], run, names=("mask", "run"))
