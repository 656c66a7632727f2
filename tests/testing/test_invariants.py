"""The design's invariants, as properties. The truth is worked out voxel by voxel."""

import itertools
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import xvox
from support.volumes import posed, volume
from xvox.testing import assert_same_grid, assert_same_place, check_storage_invariance
from xvox.testing.strategies import affines, orientations, restorages, voxel_arrays

FEW = settings(max_examples=20)
SOME_POSES = st.none() | st.integers(1, 3)
DTYPES = st.sampled_from(["float32", "float64", "uint8", "int16", "int64", "bool", "complex64"])


def voxels(array):
    """(position, place) of each voxel of a pose, from the labels and the matrix alone."""
    matrix, labels = array.vox.affine.voxel_to_world, [array[dim].values for dim in "kji"]
    for position in np.ndindex(array.shape[-3:]):
        yield position, matrix[:3] @ [*(labels[n][position[n]] for n in range(3)), 1]


def contents(array):
    """The place of each value, where values are distinct."""
    poses = (
        [array.isel(pose=n) for n in range(array.sizes["pose"])]
        if "pose" in array.dims
        else [array]
    )
    return {
        float(value): place
        for pose in poses
        for values in [pose.values]
        for position, place in voxels(pose)
        for value in values[(..., *position)].flat
    }


def assert_unmoved(result, original):
    before, after = contents(original), contents(result)
    assert_allclose(list(after.values()), [before[value] for value in after], atol=1e-9)


@FEW
@given(voxel_arrays(dtype=float, poses=SOME_POSES), st.data())
def test_slicing_leaves_voxels_where_they_were(array, data):
    ends = {dim: st.integers(0, array.sizes[dim] - 1) for dim in "kji"}
    steps = st.sampled_from([1, -1, 2, -2])
    part = array.isel({dim: slice(data.draw(ends[dim]), None, data.draw(steps)) for dim in "kji"})
    assert_unmoved(part.vox.reindex_voxels(), array)


@FEW
@given(voxel_arrays(dtype=float, poses=SOME_POSES), st.data())
def test_a_crop_is_the_smallest_block_with_every_voxel_in_the_box(array, data):
    before = contents(array)
    corners = [before[data.draw(st.sampled_from(sorted(before)))] for _ in range(2)]
    low, high = np.min(corners, axis=0) - 0.0137, np.max(corners, axis=0) + 0.0137
    inside = [value for value, at in before.items() if ((low <= at) & (at <= high)).all()]
    part = array.vox.crop(**dict(zip("zyx", zip(low, high, strict=True), strict=True)))
    assert_unmoved(part, array)
    wanted = np.isin(part.values, inside)
    assert wanted.sum() == len(inside)
    for axis in (-3, -2, -1):
        assert wanted.take(0, axis).any()
        assert wanted.take(-1, axis).any()


@FEW
@given(voxel_arrays(dtype=float, orientation=orientations()), st.data())
def test_reorienting_moves_no_voxel_and_gives_the_terms_asked_for(array, data):
    terms = data.draw(st.permutations(list(array.vox.orientation.values())))
    wanted = {
        dim: "-to-".join(term.split("-to-")[:: data.draw(st.sampled_from([1, -1]))])
        for dim, term in zip("kji", terms, strict=True)
    }
    turned = array.vox.reorient(**wanted)
    assert turned.vox.orientation == wanted
    assert turned.size == array.size
    assert_unmoved(turned, array)


def interpolated(values, at, interpolation):
    """Return None outside the array, and where rounding would decide."""
    if (np.abs(at % 1 - 0.5) < 2e-3).any():
        return None
    if ((at < -0.5) | (at > np.array(values.shape[-3:]) - 0.5)).any():
        return -1
    if interpolation == "nearest":
        return values[(..., *np.round(at).astype(int))]
    at = at.clip(0, np.array(values.shape[-3:]) - 1)
    return sum(
        values[(..., *position)] * np.prod((1 - np.abs(at - position)).clip(0))
        for position in itertools.product(*({int(np.floor(n)), int(np.ceil(n))} for n in at))
    )


@FEW
@given(voxel_arrays(dtype=float), st.sampled_from(["nearest", "linear"]), st.data())
def test_resampling_takes_the_value_at_each_place_however_either_is_stored(array, method, data):
    to_world = array.vox.reindex_voxels().vox.affine.voxel_to_world
    within = data.draw(affines(spacing=(0.6, 0.9, 1.3), origin=(0.1, 0.2, 0.3)))
    blank = array[(0,) * (array.ndim - 3)].vox.reindex_voxels()
    target = blank.vox.affine.set_voxel_to_world(to_world @ within)
    result = data.draw(restorages(array)).vox.resample_like(
        target, interpolation=method, fill_value=-1, smooth=False
    )
    assert_same_grid(result, target)
    values, found = array.values, result.values
    for position, place in voxels(target):
        at = np.linalg.solve(to_world, [*place, 1])[:3]
        if (truth := interpolated(values, at, method)) is not None:
            assert_allclose(found[(..., *position)], truth, rtol=1e-6)


@pytest.mark.parametrize("interpolation", ["nearest", "linear", "bspline"])
def test_resampling_does_not_depend_on_storage(interpolation):
    def resampled(da):
        return da.astype(float).vox.affine.convert_units("mm").vox.resample(1.7, interpolation)

    check_storage_invariance(resampled, max_examples=10, seed=0)


def extras_for(name):
    return st.sampled_from(
        [{}, {"channel": 2}, {"echo": 1}] + [{"a": 2, "b": 3}] * (name != "zarr")
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.ome.zarr", "a.nii.gz"])
@FEW
@given(data=st.data())
def test_saving_and_opening_keep_values_places_and_anatomy(name, data):
    extra_dims, poses = extras_for(name.rpartition(".")[2]), st.sampled_from([None, None, 1])
    array = data.draw(voxel_arrays(dtype=DTYPES, extra_dims=extra_dims, poses=poses))
    with tempfile.TemporaryDirectory() as folder:
        # Saving may warn of what other tools will not see, but opening must not warn.
        with warnings.catch_warnings(action="ignore", category=xvox.XvoxWarning):
            array.vox.save(Path(folder, name))
        opened = xvox.open(Path(folder, name)).compute()
    array = array.isel(pose=0) if "pose" in array.dims else array
    assert_array_equal(opened.transpose(*array.dims).values, array.values, strict=True)
    assert opened.vox.orientation == array.vox.orientation
    assert opened.vox.affine.units == array.vox.affine.units
    assert_same_grid(opened, array)
    assert_same_place(opened, array)
    # A format may restate the world's axes, but no distance from its origin.
    distances = ([np.linalg.norm(place) for _, place in voxels(da)] for da in (opened, array))
    assert_allclose(*distances, atol=1e-4)


def test_one_pose_of_several_can_be_saved_as_nifti(tmp_path):
    pose = posed([0, 2], matrix=np.eye(4)).isel(pose=1)
    pose.vox.save(tmp_path / "pose.nii")
    assert_same_place(xvox.open(tmp_path / "pose.nii"), pose)


def test_a_tie_between_neighbours_falls_alike_in_lps_and_ras():
    ras = volume(np.array([[[1, 2]]]))
    lps = ras.vox.affine.apply(np.diag([1, -1, -1, 1]), orientation="LPS")
    for array in (ras, lps):
        midway = array.vox.resample((1, 1, 2))
        assert [midway.item(), ras.vox.resample_like(midway).item()] == [2, 2]


@pytest.mark.parametrize("axes", ["y", "x", "yx", "zy", "xz"])
def test_partly_known_anatomy_meets_its_own_nifti_file(axes, tmp_path):
    terms = dict(zip(axes, ["superior-to-inferior", "left-to-right"], strict=False))
    array = volume(np.arange(24).reshape(2, 3, 4), orientation=terms)
    with pytest.warns(xvox.XvoxWarning, match="RAS"):
        array.vox.save(tmp_path / "a.nii")
    assert_array_equal(xvox.open(tmp_path / "a.nii").vox.resample_like(array), array)
