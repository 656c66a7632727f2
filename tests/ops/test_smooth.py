"""A smoothed voxel is the mean of the measured ones, weighted by their distance in the world."""

import dask.array
import nibabel
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

import xvox
from support.volumes import OBLIQUE, affine, places, posed, volume, write_nifti
from xvox.ops import filtering
from xvox.testing import check_storage_invariance

GRIDS = {
    "upright": affine(),
    "tilted": affine(degrees=(20, -10, 8)),
    "gantry": affine(shear=0.5),
    "skewed": OBLIQUE @ [[1, 0, 0.2, 0], [0, 1, -0.4, 0], [0, 0, 1, 0], [0, 0, 0, 1]],
}


def noise(*shape, dtype="f8"):
    return (np.random.default_rng(0).random(shape) * 100).astype(dtype)


def weigh_all_pairs(da, sigma):
    points, values = places(da).reshape(-1, 3), da.values.ravel()
    weights = np.exp(-((points[:, None] - points) ** 2).sum(axis=-1) / (2 * sigma**2))
    measured = np.isfinite(values)
    means = weights[:, measured] @ values[measured] / weights[:, measured].sum(axis=1)
    return np.where(measured, means, values).reshape(da.shape)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(filtering, "_BLOCK_VOXELS", 200)


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize(
    "cut",
    [{}, {"k": [2]}, {"j": 3}, {"k": [0, 1, 3, 4], "j": [18, 17, 16, 14, 2, 1, 0]}],
    ids=["volume", "plane", "scalar plane", "gaps"],
)
@pytest.mark.parametrize("holes", [False, True])
def test_weights_follow_the_distance_in_the_world(grid, cut, holes):
    values = noise(5, 19, 7)
    if holes:
        values[values < 20] = np.nan
        values[2, 3, 3] = np.inf
    da = volume(values, GRIDS[grid]).isel(cut)
    found = da.vox.smooth(sigma=1.1)
    # The kernel ends at four sigmas, where its weight is 3e-4.
    assert_allclose(found, weigh_all_pairs(da, 1.1), atol=0.02)
    assert found.dims == da.dims
    assert_array_equal(places(found), places(da))


@pytest.mark.parametrize("grid", GRIDS)
def test_a_point_spreads_equally_in_all_directions(grid):
    values = np.zeros((33, 121, 57))
    values[16, 60, 28] = 1
    found = volume(values, GRIDS[grid]).vox.smooth(fwhm=6)
    spread = np.cov(places(found).reshape(-1, 3).T, aweights=found.values.ravel(), ddof=0)
    assert_allclose(spread, np.eye(3) * 36 / (8 * np.log(2)), atol=0.01)
    assert found.values[0, 0, 0] == 0


@pytest.mark.parametrize("grid", ["tilted", "gantry", "skewed"])
def test_blocks_chunks_and_crops_change_nothing(grid, request):
    values = noise(20, 40, 26)
    values[:7, :9] = np.nan
    da = volume(values, GRIDS[grid])
    whole = da.vox.smooth(sigma=0.6)
    request.getfixturevalue("small_blocks")
    lazy = da.chunk(k=10, j=3).vox.smooth(sigma=0.6)
    assert lazy.data.npartitions > 8
    assert_allclose(lazy, whole, rtol=1e-10)
    assert_allclose(da.vox.smooth(sigma=0.6), whole, rtol=1e-10)


def test_a_huge_value_on_a_sheared_grid_does_not_drown_the_others():
    values = noise(5, 60, 7)
    expected = volume(values, GRIDS["gantry"]).vox.smooth(sigma=1)
    values[2, 0, 3] = 1e30
    found = volume(values, GRIDS["gantry"]).vox.smooth(sigma=1)
    assert_allclose(found[:, 20:], expected[:, 20:], rtol=1e-9)


@pytest.mark.slow
def test_storage_changes_nothing():
    check_storage_invariance(
        lambda da: da.vox.smooth(fwhm=2.5), units=None, max_examples=15, seed=0
    )


def test_a_mask_is_smoothed_even_if_it_is_marked_as_labels():
    mask = volume(noise(6, 6, 6) > 0.5)
    result = mask.vox.as_labels().vox.smooth(2)
    assert not result.vox.is_labels
    assert_allclose(result, mask.astype("f4").vox.smooth(2))


def test_lengths_are_in_the_unit_of_the_array():
    da = volume(noise(12, 12, 12), affine((1, 1, 1)), units="mm")
    in_metres = volume(da.values, affine((1e-3, 1e-3, 1e-3)), units="m")
    # Four such sigmas are 2.5 voxels, which must round alike.
    assert_allclose(in_metres.vox.smooth(sigma=625e-6), da.vox.smooth(sigma=0.625), rtol=1e-12)


@pytest.mark.parametrize("grid", ["upright", "skewed"])
@pytest.mark.parametrize(
    ("given", "expected"),
    [("u1", "f4"), ("i2", "f4"), ("i8", "f8"), ("f2", "f4"), ("c8", "c8"), (bool, "f4")],
)
def test_types(grid, given, expected):
    values = noise(4, 9, 5) > 50 if given is bool else noise(4, 9, 5, dtype=given)
    da = volume(values * (1 - 2j) if given == "c8" else values, GRIDS[grid])
    found = da.vox.smooth(sigma=1)
    assert found.dtype == expected
    assert_allclose(found, weigh_all_pairs(da, 1), atol=0.02)
    assert_array_equal(da.vox.smooth(0), da)


def test_times_and_channels_are_kept_apart_and_in_their_order():
    da = xvox.create_voxeldata(
        noise(2, 3, 4, 5, 6),
        dims=("channel", "time", *"kji"),
        voxel_to_world=OBLIQUE,
        time=[0, 2, 4],
        attrs={"units": "HU"},
    )
    da = da.assign_coords(channel=["a", "b"]).transpose("i", "time", "k", "channel", "j")
    found = da.vox.smooth(sigma=1)
    xr.testing.assert_identical(found.copy(data=da.data), da.copy())
    one = {"time": 1, "channel": 1}
    assert_allclose(found.isel(one), weigh_all_pairs(da.isel(one), 1), atol=0.02)


def test_padding_is_left_out_and_becomes_nan():
    values = noise(4, 9, 5, dtype="i2")
    values[:, :3] = -2000
    found = volume(values, attrs={"padding_range": [-2000, -2000]}).vox.smooth(2)
    assert_allclose(found, volume(np.where(values < 0, np.nan, values)).vox.smooth(2), rtol=1e-5)
    assert "padding_range" not in found.attrs


def test_the_zeros_of_a_mask_are_not_its_images_padding(tmp_path):
    volume(noise(4, 9, 5, dtype="i2"), attrs={"padding_range": [0, 0]}).vox.save(tmp_path / "a.nii")
    image = xvox.open(tmp_path / "a.nii").compute()
    assert image.copy(data=(image.values > 50).astype("u1")).vox.smooth(2).notnull().all()


def test_labels_are_refused_even_if_they_are_not_marked(tmp_path):
    atlas = volume(noise(3, 3, 3, dtype="u1").repeat(6, 0).repeat(6, 1).repeat(6, 2))
    with pytest.raises(ValueError, match="are labels"):
        atlas.astype("f4").vox.as_labels().vox.smooth(2)
    with pytest.raises(ValueError, match="look like labels"):
        atlas.vox.smooth(2)
    lazy = atlas.chunk(k=9).vox.smooth(2)
    with pytest.raises(ValueError, match="look like labels"):
        lazy.compute()
    stored = xvox.open(write_nifti(tmp_path / "atlas.nii", atlas.values.astype("f4")))
    loaded = stored.compute()
    converted = xvox.from_nibabel(nibabel.load(tmp_path / "atlas.nii"))
    turned = loaded[1:].vox.reorient("PIR").chunk(9)
    for floats in (stored, loaded, turned, stored.vox.resample(0.7), converted):
        with pytest.raises(ValueError, match="look like labels"):
            floats.vox.smooth(2).compute()
        with pytest.raises(ValueError, match="look like labels"):
            floats.vox.project("z", "mean").compute()
        with pytest.raises(ValueError, match="look like labels"):
            xvox.fuse([floats[:9], floats[6:]]).compute()
    for labels in (atlas, stored, loaded):
        assert (labels * 1.0).vox.smooth(2).std() < atlas.std()
    assert 0 < (atlas == atlas[0, 0, 0].item()).vox.smooth(2)[5, 5, 5] < 1


def test_bad_input():
    da = volume(noise(4, 4, 4))
    for options in [{}, {"fwhm": 1, "sigma": 1}]:
        with pytest.raises(TypeError, match="either fwhm or sigma"):
            da.vox.smooth(**options)
    for length in [-1, np.nan, np.inf, "6 mm", (1, 2, 3), True]:
        with pytest.raises(ValueError, match="one length"):
            da.vox.smooth(length)
    huge = volume(dask.array.zeros((4096,) * 3), affine((1e-3,) * 3), units="m")
    for bad, message in [
        (da[:0], "no voxels"),
        (da[[0, 2, 1]], "sortby"),
        (posed([0, 2]), "consolidate_poses"),
        (huge, r"unit, which is the array's \(m\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            bad.vox.smooth(6)
    assert posed([0]).vox.smooth(2).dims == ("pose", *"kji")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["avg152T1_LR_nifti.nii.gz", "canon_DTI_oblique_20d.nii.gz"])
def test_real_images_agree_with_scipy_nilearn_and_simpleitk(shared, name):
    sitk = pytest.importorskip("SimpleITK")
    nilearn = pytest.importorskip("nilearn.image")
    path = shared / "corpus/nifti" / name
    da = xvox.open(path)
    found = da.vox.smooth(sigma=5).values.reshape(-1, *da.shape[-3:])[0]
    values = da.values.reshape(-1, *da.shape[-3:])[0].astype("f8")
    sigmas = [5 / da.vox.spacing[dim] for dim in "kji"]
    sums, weights = (
        ndimage.gaussian_filter(part, sigmas, mode="constant") for part in (values, values * 0 + 1)
    )
    top = found.max()
    assert_allclose(found, sums / weights, atol=1e-5 * top)
    # The others make up voxels beyond the faces, each in its own way.
    inner = tuple(slice(int(4 * sigma + 0.5), -int(4 * sigma + 0.5)) for sigma in sigmas)
    assert found[inner].std() > 0.01 * top
    theirs = nilearn.smooth_img(path, 5 * np.sqrt(8 * np.log(2))).get_fdata().T
    assert_allclose(found[inner], theirs.reshape(-1, *found.shape)[0][inner], atol=1e-5 * top)
    image = sitk.ReadImage(path, sitk.sitkFloat32)
    image = image[..., 0] if image.GetDimension() == 4 else image
    # ITK's recursive filter only approximates a Gaussian.
    theirs = sitk.GetArrayFromImage(sitk.SmoothingRecursiveGaussian(image, 5))
    assert_allclose(found[inner], theirs[inner], atol=0.01 * top)
