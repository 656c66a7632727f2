"""Upright grids, and the warning for images that do not overlap."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage, optimize

import xvox
from support.volumes import affine, places, shifted, volume
from xvox.geometry.grid import RectilinearGrid
from xvox.ops.overlap import do_overlap

NOISE = np.random.default_rng(0).normal(size=(6, 9, 11))
TILTED = affine((2.1, 0.45, 0.9), (-9, 6, 6), (-12, 29, 15))


def stage_scan(values, shift=3):
    matrix = np.diag([0.4, 0.1, 0.1, 1])
    matrix[2, 0] = 0.1 * shift
    return volume(values, matrix)


@pytest.mark.parametrize("spacing", [None, (0.4, 0.1, 0.1), {"z": 0.4}])
def test_a_stage_scan_keeps_its_planes_and_values(spacing):
    expected = np.full((6, 9, 26), np.nan)
    for k, plane in enumerate(NOISE):
        expected[k, :, 3 * k : 3 * k + 11] = plane
    found = stage_scan(NOISE).vox.resample(spacing, upright=True)
    assert_allclose(found, expected, atol=1e-9)
    assert_allclose(found.vox.affine.voxel_to_world, np.diag([0.4, 0.1, 0.1, 1]), atol=1e-12)


def test_an_upright_array_is_only_reordered():
    da = volume(NOISE, affine())
    assert_array_equal(da[::-1, :, ::-1].vox.resample(upright=True), da)


def test_an_oblique_array_equals_scipys_and_is_nan_outside():
    found = volume(NOISE, TILTED).vox.resample(upright=True)
    at = np.moveaxis((places(found) - TILTED[:3, 3]) @ np.linalg.inv(TILTED[:3, :3]).T, -1, 0)
    inside = np.all(
        [(n >= -0.5) & (n <= size - 0.5) for n, size in zip(at, NOISE.shape, strict=True)], 0
    )
    truth = ndimage.map_coordinates(NOISE, at, order=1, mode="nearest")
    assert_allclose(found, np.where(inside, truth, np.nan), atol=1e-9)
    assert_allclose(found.vox.direction, np.eye(3))


def test_the_default_spacing_reaches_every_voxel():
    labels = volume(np.arange(1, NOISE.size + 1).reshape(NOISE.shape), TILTED).vox.as_labels()
    found = labels.vox.resample(upright=True)
    assert found.vox.is_labels
    assert_array_equal(np.unique(found), np.arange(NOISE.size + 1))


def test_upright_is_lazy_and_keeps_time_and_a_given_spacing():
    run = stage_scan(NOISE, 1.3).expand_dims(time=[0.0, 2.0]).chunk(4)
    found = run.vox.resample(0.3, upright=True, fill_value=-9)
    assert found.chunks
    assert found.vox.spacing == pytest.approx({"time": 2, "k": 0.3, "j": 0.3, "i": 0.3})
    assert found[1, 0, 0, -1] == -9
    with pytest.raises(ValueError, match="z, y, x"):
        run.vox.resample({"k": 1}, upright=True)
    with pytest.raises(ValueError, match="Check its unit"):
        run.vox.resample(1e-7, upright=True)


@pytest.mark.parametrize("method", ["nearest", "linear"])
def test_upright_does_not_depend_on_storage(method):
    xvox.testing.check_storage_invariance(
        lambda da: da.vox.resample(None, method, upright=True), max_examples=15, seed=0
    )


def test_overlap_is_what_a_linear_program_finds():
    rng, found = np.random.default_rng(1), []
    for _ in range(100):
        matrices = [np.vstack([rng.normal(size=(3, 4)) * [1, 1, 1, 3], [0, 0, 0, 1]]) for _ in "ab"]
        rows = np.concatenate([np.linalg.inv(matrix)[:3] for matrix in matrices])
        limits = np.concatenate([3.5 - rows[:, 3], 0.5 + rows[:, 3]])
        sides = np.concatenate([rows[:, :3], -rows[:, :3]])
        found.append(do_overlap(*(RectilinearGrid.regular((4, 4, 4), m) for m in matrices)))
        assert found[-1] == optimize.linprog([0] * 3, sides, limits, bounds=(None, None)).success
    assert 20 < sum(found) < 80


HERE = volume(NOISE, shifted(0, 50, 50))
UNKNOWN = xvox.create_voxeldata(NOISE, dims="kji", spacing=(1, 1, 1), origin=(0, -55, -55))


@pytest.mark.parametrize(
    ("moving", "transform", "cause"),
    [
        (HERE.vox.affine.apply(shifted(x=11)), None, "different spaces"),
        (HERE.vox.affine.apply(shifted(x=30)), shifted(x=-30), "inverse"),
        (HERE.vox.affine.apply(shifted(x=30)), shifted(z=30), r"\(x, y, z\)"),
        (HERE, shifted(x=30), "without the transform"),
        (HERE.vox.affine.set_units("um"), None, "set_units"),
        (UNKNOWN, None, "set_orientation"),
    ],
)
def test_images_that_do_not_overlap_warn_with_the_cause(moving, transform, cause):
    with pytest.warns(xvox.XvoxWarning, match=f"do not overlap.*{cause}"):
        assert moving.vox.resample_like(HERE, transform).isnull().all()


def test_a_transform_that_brings_images_together_does_not_warn():
    far = HERE.vox.affine.apply(shifted(x=30))
    assert_allclose(far.vox.resample_like(HERE, shifted(x=30)), HERE)
