"""`project` follows the world's axes, and puts each ray's value where the ray is."""

import dask.array
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xvox
from support.volumes import (
    OBLIQUE,
    affine,
    dense_world,
    numbered,
    places,
    posed,
    restored,
    to_simpleitk,
    volume,
)
from xvox.testing import check_storage_invariance

NOISE = np.random.default_rng(0).normal(size=(5, 6, 7))
METHODS = ["max", "min", "mean", "sum"]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("axis", range(3))
def test_an_upright_array_is_reduced_exactly_and_keeps_its_box(method, axis):
    stored = volume(*restored(NOISE, affine(), (2, 0, 1), (1, -1, 1)))
    result = stored.vox.project("zyx"[axis], method)
    assert result.chunks is None
    assert_allclose(result.vox.affine.bounding_box, stored.vox.affine.bounding_box)
    expected = getattr(np, method)(NOISE, axis=axis, keepdims=True)
    assert_allclose(result.vox.reorient("RAS"), expected)


@pytest.mark.parametrize("matrix", [np.eye(4), OBLIQUE], ids=["upright", "oblique"])
@pytest.mark.parametrize("method", METHODS)
def test_a_lazy_run_stays_lazy_and_keeps_its_time(method, matrix):
    values = np.stack([NOISE, -NOISE])
    data = dask.array.from_array(values, (1, 2, 4, 3))
    run = xvox.create_voxeldata(data, dims=("time", *"kji"), voxel_to_world=matrix, dt=2)
    result = run.vox.project("y", method)
    xvox.validate_voxeldata(result)
    assert result.chunks is not None
    assert_array_equal(result.time, [0, 2])
    assert_allclose(result[1], volume(-NOISE, matrix).vox.project("y", method), atol=1e-12)


@pytest.mark.parametrize("degrees", [(45, 0, 0), (20, -35, 50), (1, 0, 2)])
@pytest.mark.parametrize("axis", range(3))
def test_every_single_voxel_shows_in_its_place_on_an_oblique_grid(degrees, axis):
    matrix, shape = affine((3, 0.5, 1), degrees=degrees, shear=0.3), (3, 4, 5)
    spots = xvox.create_voxeldata(
        np.eye(60).reshape(60, *shape), dims=("spot", *"kji"), voxel_to_world=matrix
    )
    result = spots.vox.project("zyx"[axis])
    assert result.shape[1 + axis] == 1
    reach = np.delete(np.abs(matrix[:3, :3]).sum(axis=1) / 2, axis)
    for seen, centre in zip(result.values, dense_world(shape, matrix).reshape(-1, 3), strict=True):
        assert np.nanmax(seen) == 1
        assert (np.abs(np.delete(places(result[0])[seen == 1] - centre, axis, 1)) <= reach).all()


def test_the_sum_through_an_oblique_ball_is_its_chord():
    matrix = affine((1, 1, 1), 0, (20, -35, 50))
    world = dense_world((41,) * 3, matrix)
    ball = np.linalg.norm(world - world[20, 20, 20], axis=-1) < 18
    result = volume(ball, matrix).vox.project("x", "sum")
    radii = np.linalg.norm((places(result) - world[20, 20, 20])[..., :2], axis=-1)
    assert_allclose(result.values[radii < 12], 2 * np.sqrt(18**2 - radii[radii < 12] ** 2), atol=2)


@pytest.mark.parametrize("method", ["max", "min", "mean"])
@pytest.mark.parametrize("value", [-7, 7])
def test_the_outside_of_an_oblique_array_adds_no_value(method, value):
    result = volume(np.full((5, 6, 7), value, "i2"), OBLIQUE).vox.project("z", method)
    assert_array_equal(np.unique(result), [value, np.nan])


def test_a_tilted_gantry_gives_a_level_slab():
    matrix = affine()
    matrix[0, 1] = 0.3
    result = volume(NOISE, matrix).vox.project("z")
    assert_array_equal(result[0], NOISE.max(axis=0))
    assert_allclose(places(result)[0, ..., 1:], dense_world(NOISE.shape, matrix)[0, ..., 1:])
    assert_allclose(result.z, dense_world(NOISE.shape, matrix)[..., 0].mean())


def test_nan_and_padding_are_left_out():
    values = np.array([[[1, np.nan], [np.nan, np.nan], [3, np.nan]]])
    padded = volume(np.nan_to_num(values, nan=99).astype("i2"), attrs={"padding_range": [99, 99]})
    for array in (volume(values), padded):
        for method, expected in zip(METHODS, (3, 1, 2, 4), strict=True):
            assert_array_equal(array.vox.project("y", method), [[[expected, np.nan]]])


def test_uneven_slices_count_by_their_thickness_and_keep_their_places():
    sweep = posed([0, 1, 2, 6], (1, 1, 1), np.eye(4))
    assert_allclose(sweep.vox.project("z", "mean"), np.average(range(4), weights=[1, 1, 2.5, 2.5]))
    across = sweep.vox.project("x")
    assert_allclose(across.z.values.ravel(), range(7))
    assert across.values.ravel().tolist() == [0, 1, 2, 2, 3, 3, 3]


def test_labels_stay_labels_and_are_never_averaged():
    for matrix in (np.eye(4), OBLIQUE):
        ids = numbered((3, 4, 5), "u8") + (2**64 - 60)
        labels = volume(ids, matrix).vox.as_labels(names={2**64 - 1: "last"})
        result = labels.vox.project("z")
        assert result.vox.measure(result)["name"][-1] == "last"
        assert set(result.values.ravel().tolist()) <= {0, *ids.ravel().tolist()}
    with pytest.raises(ValueError, match="mean of labels"):
        labels.vox.project("z", "mean")
    share = volume(np.array([[[True, False]]])).vox.as_labels().vox.project("x", "mean")
    assert (share.item(), share.vox.is_labels) == (0.5, False)


@pytest.mark.parametrize("matrix", [np.eye(4), OBLIQUE], ids=["upright", "oblique"])
def test_an_unmarked_atlas_is_not_averaged_either(matrix):
    atlas = volume(np.indices((12, 12, 12), "u2")[2] // 4 + 1, matrix)
    for array in (atlas, atlas.chunk(6)):
        with pytest.raises(ValueError, match="look like labels"):
            array.vox.project("x", "mean").compute()
    assert (atlas * 1.0).vox.project("z", "mean").max() == pytest.approx(3)
    assert (atlas > 1).astype("u1").vox.project("z", "mean").max() == pytest.approx(1)


def test_complex_values_have_a_mean_but_no_maximum():
    assert_allclose(volume(NOISE * 1j).vox.project("z", "mean")[0], NOISE.mean(axis=0) * 1j)
    real, imaginary = (volume(NOISE * n, OBLIQUE).vox.project("z", "mean") for n in (1, 1j))
    assert_allclose(imaginary, real * 1j)
    with pytest.raises(ValueError, match="no max"):
        volume(NOISE * 1j).vox.project("z")


@pytest.mark.parametrize(("axis", "method"), [("k", "max"), ("z", "median")])
def test_bad_arguments_are_refused(axis, method):
    with pytest.raises(ValueError, match="must be one of"):
        volume(NOISE).vox.project(axis, method)


@pytest.mark.parametrize("method", ["max", "sum"])
def test_the_result_does_not_depend_on_storage(method):
    check_storage_invariance(
        lambda da: da.vox.project("y", method), orientation="LPS", max_examples=15, seed=0
    )


def test_a_real_sagittal_series_agrees_with_simpleitk(shared):
    import SimpleITK

    image = xvox.open(shared / "corpus/dicom/mr_sagittal")
    peer = to_simpleitk(image.values, image.vox.affine.voxel_to_world)
    # ITK's "LPS" puts the voxel axes along those of the world, which here is RAS.
    expected = SimpleITK.MaximumProjection(SimpleITK.DICOMOrient(peer, "LPS"), 2)
    result = image.vox.project("z").vox.reorient("RAS")
    assert_array_equal(result, SimpleITK.GetArrayFromImage(expected))


def test_big_endian_values_have_a_maximum():
    values = np.arange(24).reshape(2, 3, 4).astype(">f4")
    assert_array_equal(volume(values).vox.project("z")[0], values[1])
