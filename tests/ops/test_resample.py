"""Resampling, against SimpleITK, SciPy and closed formulas."""

import pickle

import numpy as np
import pytest
import SimpleITK as sitk
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

import xvox
from support.volumes import (
    OBLIQUE,
    STORAGES,
    affine,
    dense_world,
    numbered,
    places,
    posed,
    restored,
    shifted,
    to_simpleitk,
    volume,
    write_ome_zarr,
)
from xvox.model.meaning import mark_intensities
from xvox.multiscale import blockwise, sampling

RAS_TO_LPS_UM = np.diag([1000.0, -1000, -1000, 1])
NOISE = np.random.default_rng(0).normal(size=(20, 44, 30))
TILTED = affine((1.1, 0.45, 0.9), (-9, 6, 6), (-12, 9, 15))


def ramp(world):
    return world @ [0.3, -2, 1.1] + 5


def ramp_on(da):
    return da.copy(data=ramp(places(da)))


@pytest.fixture
def small_blocks(monkeypatch):
    """Many boxes, so that every seam between them is tested."""
    monkeypatch.setattr(blockwise, "_MIN_BLOCK", 600)


def test_a_mask_in_lps_micrometres_lands_where_simpleitk_puts_it():
    matrix = affine((0.7, 0.6, 0.5), (-12, -16, -10))
    world = dense_world((40, 50, 60), matrix)
    mask = (np.linalg.norm((world - [1, -3, 6]) / [9, 6, 4], axis=-1) < 1).astype("u1")
    onto = affine((1.2, 0.9, 0.8), (-18, -20, -6), (20, -10, 8))
    image = volume(np.zeros((36, 40, 44), "f4"), onto)
    stored = volume(mask, RAS_TO_LPS_UM @ matrix, "LPS", units="um")
    result = stored.vox.resample_like(image)
    pair = to_simpleitk(mask, matrix), to_simpleitk(image.values, onto)
    truth = sitk.GetArrayFromImage(sitk.Resample(*pair, interpolator=sitk.sitkNearestNeighbor))
    assert truth.sum() > 900
    assert_array_equal(result, truth)
    assert (result + image).vox.affine.units == "mm"


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("chunks", [None, 7, 30])
@pytest.mark.parametrize(
    ("method", "theirs"),
    [
        ("nearest", sitk.sitkNearestNeighbor),
        ("linear", sitk.sitkLinear),
        ("bspline", sitk.sitkBSpline),
    ],
)
def test_each_interpolation_equals_simpleitks(method, theirs, chunks):
    moving, fixed = volume(NOISE, affine()), volume(np.zeros((30, 33, 35)), TILTED)
    moving = moving.chunk(chunks) if chunks else moving
    result = moving.vox.resample_like(fixed, None, method, smooth=False)
    assert (result.chunks is None) == (chunks is None)
    pair = to_simpleitk(NOISE, affine()), to_simpleitk(fixed.values, TILTED)
    truth = sitk.Resample(*pair, interpolator=theirs, defaultPixelValue=np.nan)
    truth = sitk.GetArrayFromImage(truth)
    assert 0.1 < np.isnan(truth).mean() < 0.9
    # ITK's spline is mirrored over the outermost half voxel, where xvox holds the edge's value.
    at = (places(fixed) - affine()[:3, 3]) / np.diag(affine())[:3]
    beyond = np.maximum(-at, at - NOISE.shape + 1).max(-1)
    compared = (beyond <= 0) | (beyond > 0.5) | (method != "bspline")
    assert_allclose(result.values[compared], truth[compared], atol=1e-7)


@pytest.mark.parametrize("method", ["nearest", "linear"])
@pytest.mark.parametrize(("order", "signs"), STORAGES[::5])
def test_the_result_does_not_depend_on_how_the_input_is_stored(order, signs, method):
    plain = volume(NOISE, affine())
    # Twice the spacing puts every sample midway between two voxels.
    onto, motion = plain.vox.resample([4, 1, 2.5]), shifted(2, -1, 2.5)
    values, matrix = restored(NOISE, affine(), order, signs)
    other = volume(values, RAS_TO_LPS_UM @ matrix, "LPS", units="um")
    found, expected = (da.vox.resample_like(onto, motion, method) for da in (other, plain))
    assert_allclose(found, expected, atol=1e-9)


def test_a_transform_pulls():
    da = ramp_on(volume(np.zeros((9, 9, 9))))
    assert_allclose(da.vox.resample_like(da, shifted(z=1.5))[:7], da[:7] + 0.3 * 1.5)
    with pytest.warns(xvox.XvoxWarning, match="do not overlap"):
        assert (da.vox.resample_like(da, shifted(z=20), fill_value=7) == 7).all()
    with pytest.warns(xvox.XvoxWarning, match="seems to convert"):
        da.vox.affine.convert_units("um").vox.resample_like(da, np.diag([1e3, 1e3, 1e3, 1]))


def test_frames_that_are_unknown_or_unrelated():
    da = volume(NOISE)
    assert_array_equal(volume(NOISE, None, None, units=None).vox.resample_like(da), NOISE)
    with pytest.raises(ValueError, match=r"Cannot relate.*set_orientation"):
        volume(NOISE, orientation={"z": "ventral-to-dorsal"}).vox.resample_like(da)
    with pytest.raises(ValueError, match="Cannot convert 'pixel'"):
        volume(NOISE, units="pixel").vox.resample_like(da)


@pytest.mark.parametrize("dtype", ["u1", "i8", "bool"])
def test_labels_are_never_invented(dtype):
    names = np.array([0, 1] if dtype == "bool" else [3, 100, 2**62 + 1]).astype(dtype)
    labels = volume(np.random.default_rng(0).choice(names, NOISE.shape), affine())
    onto = volume(np.zeros((30, 33, 35)), TILTED)
    for result in (labels.vox.resample_like(onto), labels.vox.resample(3.3)):
        assert result.dtype == dtype
        assert set(np.unique(result)) == set(names)


def test_integers_are_rounded_and_clipped_when_interpolation_is_asked_for():
    da = volume(np.array([[[0, 0, 255, 255, 255]]], "u1"))
    assert da.vox.resample({"i": 0.5}, "linear")[0, 0, 3:5].values.tolist() == [64, 191]
    assert da.vox.resample({"i": 0.5}, "bspline")[0, 0, [2, 5]].values.tolist() == [0, 255]


@pytest.mark.parametrize("method", ["nearest", "linear", "bspline"])
def test_nan_and_infinity_do_not_spread_to_samples_they_have_no_part_in(method):
    values = NOISE.copy()
    values[3, 4, 5], values[9, 9, 9] = np.nan, np.inf
    da = volume(values, OBLIQUE)
    assert_allclose(da.vox.resample_like(da[::-1], None, method), values[::-1], atol=1e-9)


@pytest.mark.parametrize("spacing", [3, 4.5, 20])
def test_shrinking_smooths_first_and_moves_nothing(spacing):
    stripes = volume(np.broadcast_to(np.sin(np.arange(360) * 2.3), (2, 2, 360)))
    assert abs(stripes.vox.resample({"i": spacing}, smooth=False)).max() > 0.3
    assert abs(stripes.vox.resample({"i": spacing})[..., 2:-2]).max() < 0.08
    result = ramp_on(volume(np.zeros((2, 2, 361)), OBLIQUE)).vox.resample({"i": spacing * 1.25})
    assert_allclose(result[..., 2:-2], ramp(places(result))[..., 2:-2], atol=1e-9)


@pytest.mark.usefixtures("small_blocks")
def test_smoothing_has_no_seams():
    result = volume(NOISE).chunk(5).vox.resample([1, 4, 3])
    smoothed = ndimage.gaussian_filter(NOISE, [0, 1.5, 1])
    assert_allclose(result, (smoothed[:, 1::4, 1::3] + smoothed[:, 2::4, 1::3]) / 2, atol=1e-12)


def test_resample_keeps_the_outer_edges_and_rounds_sizes():
    da = volume(NOISE, OBLIQUE)[::-1, 3::2]
    result = da.vox.resample([3, 0.35, None])
    assert result.shape == (14, 60, 30)
    assert_allclose(result.vox.affine.bounding_box, da.vox.affine.bounding_box)
    assert_allclose(result.vox.direction, da.vox.direction, atol=1e-12)


@pytest.mark.usefixtures("small_blocks")
def test_time_channels_and_complex_values_are_carried_along():
    values = (NOISE[:6, :7, :8] * (1 + 2j) * np.arange(1, 7).reshape(2, 3, 1, 1, 1)).astype("c8")
    options = {"dt": 2, "extra_coords": {"channel": ["a", "b"]}, "attrs": {"note": 1}}
    da = xvox.create_voxeldata(
        values, dims=("channel", "time", *"kji"), spacing=(1, 1, 1), **options
    )
    result = da.chunk(time=2).vox.resample(0.7)
    xvox.validate_voxeldata(result, require_time=True, require_dtype="c8")
    assert_allclose(result.sel(channel="b", time=2), 5 * da[0, 0].vox.resample(0.7), atol=1e-4)
    assert result.attrs == da.attrs


def test_a_reference_may_be_a_plane_shuffled_or_posed():
    source = ramp_on(volume(np.zeros((60, 60, 60)), shifted(-30, -20, -20)))
    times = np.add.outer([0.0, 1], [0, 0.5])
    grid = volume(numbered((5, 6, 7)), OBLIQUE)
    for other in (grid.isel(j=2), grid[[4, 0, 1], ::-2], posed([0, 5], times=times)):
        result = source.vox.resample_like(other, smooth=False)
        assert_allclose(result, ramp(places(result)), atol=1e-9)
        assert (result - other).size == other.size


def uneven_ct(steps=(0, 1, 2, 4, 7, 8), tilt=0.36):
    """Return one pose per slice, each shifted sideways as by a tilted gantry."""
    slices = [affine(origin=(10 - 2 * step, -2 * tilt * step, 3)) for step in steps]
    zeros = np.zeros((len(steps), 1, 5, 6))
    return ramp_on(xvox.create_voxeldata(zeros, dims=("pose", *"kji"), voxel_to_world=slices))


@pytest.mark.parametrize(
    "da",
    [
        uneven_ct(),
        uneven_ct().chunk(pose=2)[[3, 0, 5, 1, 2, 4]],
        ramp_on(volume(np.zeros((9, 5, 6)), OBLIQUE))[[8, 7, 4, 1, 0]],
        ramp_on(volume(np.zeros((9, 5, 6)), OBLIQUE))[[0, 8, 1, 4]],
    ],
)
def test_resample_makes_an_irregular_grid_regular(da, tmp_path):
    for needs_a_grid in (lambda: da.vox.levels, lambda: da.vox.save(tmp_path / "a.zarr")):
        with pytest.raises(ValueError, match=r"resample|sortby"):
            needs_a_grid()
    result = da.vox.resample()
    xvox.validate_voxeldata(result, require_regular_spacing=True, allow_pose=False)
    assert result.shape == (9, 5, 6)
    assert_allclose(result, ramp(places(result)), atol=1e-9)
    assert np.isin(da.values.round(6), result.values.round(6)).all()
    assert_allclose(result.vox.resample_like(da, smooth=False), da, atol=1e-9)


def test_shrinking_uneven_slices_keeps_them_in_place():
    result = uneven_ct([*range(20), *range(20, 100, 5)], tilt=0).vox.resample({"k": 8})
    assert_allclose(result[2:-2], ramp(places(result))[2:-2], atol=1e-9)


def test_a_crop_of_the_result_reads_only_what_it_needs(tmp_path, server):
    write_ome_zarr(tmp_path / "a.zarr", [(numbered((64, 64, 64), "f4"), (1, 1, 1), None)])
    da = xvox.open(f"{server.url}/a.zarr")
    before = len(server.requests)
    result = pickle.loads(pickle.dumps(da.vox.resample(0.5)))
    assert len(server.requests) == before
    assert result[4:8, 4:8:2, 7].values[0, 0] == 1.75 * 4096 + 1.75 * 64 + 3.25
    assert server.chunks == ["/a.zarr/s0/c/0/0/0"]


def test_the_fill_of_a_huge_array_comes_from_its_corners():
    head = xvox.phantom(4096)
    outside = volume(np.zeros((2, 2, 2)), shifted(x=500))
    with pytest.warns(xvox.XvoxWarning, match="do not overlap"):
        assert (head.vox.resample_like(outside).values == head[:64, :64, :64].values.min()).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda da: da.vox.resample(0), "positive number"),
        (lambda da: da.vox.resample((1, 2)), "positive number"),
        (lambda da: da.vox.resample({"z": 1}), "k, j, i"),
        (lambda da: da.vox.resample(1e-6), "Check its unit"),
        (lambda da: da.vox.resample(1, "cubic"), "must be one of"),
        (lambda da: da[:0].vox.resample(1), "no voxels"),
        (lambda da: da[[0, 0]].vox.resample(1), "labels repeat"),
        (lambda da: da.vox.resample_like(da, fill_value=np.nan), "cannot hold"),
        (lambda da: da.vox.resample_like(da, np.eye(3)), "must have shape"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call(volume(numbered((3, 4, 5))))


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32"])
def test_a_mask_cropped_to_its_object_does_not_spread(dtype):
    mask = volume(np.ones((2, 3, 4), dtype))
    assert mask.vox.resample_like(volume(np.zeros((8, 8, 8)))).sum() == 24


def test_resampling_to_its_own_spacing_changes_nothing():
    da = xvox.create_voxeldata(
        numbered((2, 3, 4, 5)), dims=("time", "k", "j", "i"), spacing=(2, 1, 0.5), dt=1
    )
    assert da.vox.resample(spacing=da.vox.spacing).equals(da)


@pytest.mark.parametrize("attrs", [{}, {"Modality": "MR"}])
@pytest.mark.parametrize("dtype", ["i2", "f4"])
def test_loaded_intensities_are_sampled_once(dtype, attrs, monkeypatch):
    da = mark_intensities(volume((100 * NOISE).astype(dtype), affine())).assign_attrs(attrs)
    sample, calls = sampling.sample_patches, []
    monkeypatch.setattr(sampling, "sample_patches", lambda data: calls.append(1) or sample(data))
    assert_array_equal(da.vox.resample(0.7), da.vox.resample(0.7, "linear"))
    assert len(calls) == 2
