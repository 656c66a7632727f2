"""`sample` agrees with a ramp's formula, with SciPy and SimpleITK, and with resampling."""

import dask.array
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

import xvox
from support.volumes import (
    OBLIQUE,
    affine,
    dense_world,
    numbered,
    places,
    posed,
    shifted,
    to_simpleitk,
    volume,
    write_nifti,
    write_ome_zarr,
)
from xvox.testing import check_storage_invariance

SHAPE = (5, 6, 7)
NOISE = np.random.default_rng(0).normal(size=(2, *SHAPE))
INDICES = np.random.default_rng(1).uniform(-0.5, np.array(SHAPE) - 0.5, (200, 3))


def to_world(indices, matrix=OBLIQUE):
    return np.asarray(indices) @ matrix[:3, :3].T + matrix[:3, 3]


def row(*values, dtype=None, **options):
    return volume(np.array([[values]], dtype), **options)


def along_x(*places):
    return [(0, 0, x) for x in places]


@pytest.mark.parametrize("chunks", [None, (1, 2, 4, 3)])
@pytest.mark.parametrize(("interpolation", "order"), [("auto", 1), ("nearest", 0)])
def test_values_are_those_of_scipy_and_time_is_kept(chunks, interpolation, order):
    data = NOISE if chunks is None else dask.array.from_array(NOISE, chunks)
    run = xvox.create_voxeldata(data, dims=("time", *"kji"), voxel_to_world=OBLIQUE, dt=2)
    result = run.vox.sample(to_world(INDICES), interpolation)
    assert (result.dims, result.chunks is None) == (("time", "point"), chunks is None)
    assert_array_equal(result.time, [0, 2])
    assert_allclose(places(result)[0], to_world(INDICES))
    expected = [ndimage.map_coordinates(v, INDICES.T, order=order, mode="nearest") for v in NOISE]
    assert_allclose(result, expected, atol=1e-12)


def test_outside_is_nan_or_no_label():
    points = along_x(-0.51, -0.5, 1.5, 1.51, np.nan, np.inf)
    integers = row(3, 4, dtype="i2")
    for array in (integers, integers.chunk(1)):
        result = array.vox.sample(points)
        assert_array_equal(result, [np.nan, 3, 4, np.nan, np.nan, np.nan])
        assert result.inside.values.tolist() == [False, True, True, False, False, False]
        assert_array_equal(array.vox.as_labels().vox.sample(points), [0, 3, 4, 0, 0, 0])
        assert_array_equal(array.vox.sample(along_x(9), "linear"), [np.nan])
        assert array.astype(float).vox.as_labels().vox.sample(along_x(9)) == 0
        assert array.vox.sample([]).values.shape == (0,)


def test_labels_are_never_interpolated_and_keep_every_digit():
    large = row(2**64 - 1, 2**64 - 3, dtype="u8")
    assert large.vox.as_labels().vox.sample(along_x(0.4)).values.tolist() == [2**64 - 1]
    with pytest.raises(ValueError, match="as_labels"):
        large.vox.sample(along_x(0.4))
    with pytest.raises(ValueError, match="never interpolated"):
        large.vox.as_labels().vox.sample(along_x(0.4), "linear")
    assert row(True, False).vox.sample(along_x(0.4, 0.6)).values.tolist() == [True, False]
    unmarked = volume(np.repeat([0.0, 10, 30], 4) * np.ones((6, 6, 1)))
    for array in (unmarked, unmarked.chunk(3), unmarked.astype("u1")):
        assert array.vox.sample((2, 2, 7.4)).values.tolist() == [10]
        assert_allclose(array.vox.sample((2, 2, 7.4), "linear"), [18])


def test_nan_and_padding_spread_no_further_than_in_resampling():
    points = along_x(0, 0.25, 0.75, 2)
    assert_array_equal(row(0.5, np.nan, 2.5).vox.sample(points), [0.5, np.nan, np.nan, 2.5])
    ct = row(10, -2000, 30, dtype="i2", attrs={"padding_range": [-2000, -2000]})
    assert_array_equal(ct.vox.sample(points, "linear"), [10, 10, np.nan, 30])
    assert_array_equal(ct.vox.sample(points, "nearest"), [10, 10, np.nan, 30])
    assert_array_equal(row(1j, 1).vox.sample(along_x(0.25)), [0.25 + 0.75j])


@pytest.mark.parametrize("orientation", ["RAS", "LPS"])
def test_a_point_between_voxels_takes_the_one_that_resampling_takes(orientation):
    labels = volume(numbered(SHAPE), affine((1, -1, 1), 0), orientation).vox.as_labels()
    between = volume(np.zeros((3, 3, 3)), affine((1, 1, 1), (0.5, -3.5, 0.5)), orientation)
    result = labels.vox.sample(places(between).reshape(-1, 3))
    assert_array_equal(result, labels.vox.resample_like(between).values.ravel())


def test_a_ramp_is_exact_on_uneven_slices():
    slope = np.array([0.3, -1.1, 0.7])
    points = to_world(np.random.default_rng(0).uniform(0, (4, 2, 3), (20, 3)))
    poses = posed([0, 1, 2.5, 4], (1, 3, 4))
    for array in (poses, volume(NOISE[0], OBLIQUE).isel(k=[4, 0, 1], i=[0, 2, 3])):
        assert_allclose(array.copy(data=places(array) @ slope).vox.sample(points), points @ slope)


def test_components_are_taken_by_name_and_centroids_from_their_own_world():
    labels = volume(numbered(SHAPE), OBLIQUE).vox.as_labels(names={1: "first"})
    centroids = labels.vox.measure(labels)["centroid"]
    other = volume(NOISE[0], np.diag([1e3, -1e3, -1e3, 1]) @ OBLIQUE, "LPS", units="um")
    for given in (centroids, centroids.sel(component=["x", "y", "z"]).T):
        result = other.vox.sample(given)
        assert_allclose(result, NOISE[0].ravel()[1:])
        assert (result.label[0], result["name"][0]) == (1, "first")
    table = pd.DataFrame(dense_world(SHAPE, OBLIQUE).reshape(-1, 3)[:, ::-1], columns=[*"xyz"])
    assert_array_equal(labels.vox.sample(table), labels.values.ravel())
    electrodes = table.iloc[[4, 9]].set_axis(["Cz", "Pz"])
    assert labels.vox.sample(electrodes).sel(point="Pz") == 9


def test_values_do_not_depend_on_storage():
    attrs = {"units": "mm", "orientation": "RAS"}
    points = xr.DataArray(to_world(INDICES * 1.2), attrs=attrs)
    for array in (volume(NOISE[0], OBLIQUE), volume(numbered(SHAPE), OBLIQUE).vox.as_labels()):
        check_storage_invariance(lambda da: da.vox.sample(points), array, max_examples=10, seed=0)


def test_a_selection_of_a_stored_run_is_sampled_in_planes_apart(tmp_path):
    run = xvox.open(write_nifti(tmp_path / "run.nii.gz", NOISE, OBLIQUE))
    indices = INDICES[np.abs(INDICES[:, 0] - 2) > 1]
    expected = [ndimage.map_coordinates(v, indices.T, order=1, mode="nearest") for v in NOISE[::-1]]
    assert_allclose(run[::-1, ::-1].vox.sample(to_world(indices)), expected, atol=1e-4)


def test_only_the_touched_chunks_are_fetched_and_each_once(server, tmp_path):
    values = np.random.default_rng(0).random((32, 32, 32))
    write_ome_zarr(tmp_path / "a.zarr", [(values, (1, 1, 1), None)])
    points = np.array([(1, 1, 7.5), (2, 2, 7), (3, 3, 8.2), (23, 23, 23), (30, 1, 1), (99, 0, 0)])
    result = xvox.open(f"{server.url}/a.zarr").vox.sample(points)
    assert not server.chunks
    assert_allclose(result, ndimage.map_coordinates(values, points.T, order=1, cval=np.nan))
    assert len(server.chunks) == 4


@pytest.mark.parametrize(
    ("positions", "interpolation", "message"),
    [
        ([(1, 2)], "auto", r"\(n, 3\), not \(1, 2\)"),
        (np.zeros((2, 2, 3)), "auto", r"\(n, 3\)"),
        ("here", "auto", "must be numbers"),
        (pd.DataFrame([(1, 2, 3)], columns=[*"RAS"]), "auto", "columns z, y and x"),
        ((0, 0, 0), "cubic", "one of"),
    ],
)
def test_bad_arguments_are_refused(positions, interpolation, message):
    with pytest.raises(ValueError, match=message):
        row(1.0).vox.sample(positions, interpolation)


def test_a_real_oblique_series_agrees_with_simpleitk(shared):
    image = xvox.open(shared / "corpus/dicom/mr_double_oblique")
    matrix = image.vox.affine.voxel_to_world
    points = to_world(np.random.default_rng(0).uniform(0, (3, 63, 63), (50, 3)), matrix)
    peer = to_simpleitk(image.values.astype(float), matrix)
    expected = [peer.EvaluateAtPhysicalPoint(point[::-1].tolist()) for point in points]
    assert_allclose(image.vox.sample(points), expected, rtol=1e-6)


def test_named_components_and_stated_frames_are_followed_in_every_container():
    ras = volume(np.array([[[1, 0, 2]]], "u1"), shifted(5, 0, -1), units="mm").vox.as_labels()
    lps = ras.vox.affine.apply(np.diag([1, -1, -1, 1]), orientation="LPS")
    lps, table = lps.vox.affine.convert_units("um"), ras.vox.measure(ras)
    frame = table.to_dataframe().rename(columns=lambda name: name.removeprefix("centroid_"))
    capitals = table["centroid"][:, ::-1].assign_coords(component=[*"XYZ"]).T
    for points in (frame, capitals):
        assert lps.vox.sample(points).values.tolist() == [1, 2]
    assert ras.vox.sample(pd.Series({"x": 1, "y": 0, "z": 5})).item() == 2
