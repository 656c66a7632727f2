"""Known motions of single planes and thin slabs are recovered."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import ndimage

import xvox
from support.volumes import affine, dense_world, places, restored, shifted, volume

sitk = pytest.importorskip("SimpleITK")

TILTED = affine((1, 1, 1), (1, -2, 3), (25, -35, 10))
# In the plane's own coordinates, where it lies at z = 0.
WITHIN = {
    "translation": shifted(0, 2.3, -1.6),
    "rigid": affine((1, 1, 1), (0, 2.3, -1.6), (7, 0, 0)),
    "affine": affine((1, 1.05, 0.96), (0, 2.3, -1.6), (5, 0, 0)),
}
PIXELS = affine((3, 0.8, 0.6), (0, -19, -19))
BLOBS = np.random.default_rng(0).uniform(-22, 22, (150, 3))


def scan(shape, matrix, motion=None):
    """Return a picture of some blobs, after ``motion`` has moved them."""
    points = dense_world(shape, matrix if motion is None else np.linalg.solve(motion, matrix))
    squares = (points**2).sum(-1, keepdims=True) - 2 * points @ BLOBS.T + (BLOBS**2).sum(-1)
    return volume(np.exp(-squares / 24).sum(axis=-1), matrix)


def assert_same_motion(found, motion, da, atol=0.06):
    gaps = places(da) @ (found - motion)[:3, :3].T + (found - motion)[:3, 3]
    assert np.linalg.norm(gaps, axis=-1).max() < atol


@pytest.fixture(scope="module")
def plane():
    return scan((1, 48, 64), TILTED @ PIXELS)


@pytest.mark.parametrize(("kind", "axis"), [("translation", 0), ("rigid", 1), ("affine", 2)])
def test_two_tilted_planes_thin_along_any_axis(plane, kind, axis):
    motion = TILTED @ WITHIN[kind] @ np.linalg.inv(TILTED)
    seen = scan(plane.shape, TILTED @ PIXELS, motion)
    order = np.roll(range(3), axis)
    fixed = volume(*restored(plane.values, TILTED @ PIXELS, order, (1, -1, 1))).squeeze()
    values, matrix = restored(seen.values, TILTED @ PIXELS, (2, 1, 0), (1, 1, -1))
    moving = volume(values, np.diag([1e3, -1e3, -1e3, 1]) @ matrix, "LPS", units="um")
    registered, transform, diagnostics = xvox.register_volume(moving, fixed, transform_type=kind)
    assert_same_motion(transform, motion, fixed)
    assert diagnostics.converged
    assert registered.dims == fixed.dims
    assert registered.notnull().mean() > 0.8
    assert abs(registered - fixed).median() < 0.01


def test_planes_in_different_places_are_laid_on_each_other(plane):
    seen = scan(plane.shape, TILTED @ PIXELS, TILTED @ WITHIN["rigid"] @ np.linalg.inv(TILTED))
    probe = affine((1, 1, 1), (30, -50, 20), (4, 12, -9))
    moving = (-seen).vox.affine.apply(probe)
    found = xvox.register_volume(moving, plane, metric="mattes_mi")
    motion = probe @ TILTED @ WITHIN["rigid"] @ np.linalg.inv(TILTED)
    assert_same_motion(found.transform, motion, plane, 0.15)
    with pytest.raises(ValueError, match=r'apart.*transform_type="rigid"'):
        xvox.register_volume(moving, plane, transform_type="translation")
    upright = TILTED @ affine((1, 1, 1), (0, 0, 0), (0, 90, 0)) @ np.linalg.inv(TILTED)
    with pytest.raises(ValueError, match="90° apart"):
        xvox.register_volume(plane.vox.affine.apply(upright), plane)
    found = xvox.register_volume(plane.vox.affine.apply(upright), plane, initialization=upright)
    assert_same_motion(found.transform, upright, plane)


@pytest.mark.slow
@pytest.mark.parametrize("thickness", [1, 2])
def test_a_plane_or_slab_finds_its_place_in_a_volume_either_way(thickness):
    motion = affine((1, 1, 1), (1.5, -1, 2), (3, -4, 5))
    whole = scan((36, 36, 36), affine((1.4,) * 3, (-24.5,) * 3), motion)
    part = scan((thickness, 36, 48), TILTED @ affine((1, 0.8, 0.6), (0, -14, -14)))
    assert_same_motion(xvox.register_volume(whole, part).transform, motion, part, 0.2)
    back = xvox.register_volume(part, whole).transform
    assert_same_motion(np.linalg.inv(back), motion, part, 0.2)


def test_a_section_of_a_real_brain(shared):
    fixed = xvox.open(shared / "corpus/nifti/spm152.nii.gz").isel(j=[120]).astype("f4").compute()
    grid = fixed.vox.reindex_voxels().vox.affine.voxel_to_world
    centre = shifted(*places(fixed)[0, 0, 0])
    motion = centre @ affine((1, 1, 1), (4, 0, -6), (0, 3, 0)) @ np.linalg.inv(centre)
    pull = np.linalg.solve(motion @ grid, grid)[np.ix_([0, 2, 3], [0, 2, 3])]
    moving = fixed.copy(data=ndimage.affine_transform(fixed.values[:, 0], pull)[:, np.newaxis])
    assert_same_motion(xvox.register_volume(moving, fixed).transform, motion, fixed, 0.1)


def test_a_transform_of_another_tool_is_a_start(plane, tmp_path):
    motion = shifted(200, -90, 40) @ TILTED @ affine((1, 1, 1), (0, 0, 0), (150, 0, 0))
    motion = motion @ np.linalg.inv(TILTED)
    lps = np.diag([1, -1, -1, 1]) @ shifted(y=1) @ motion @ np.diag([1, -1, -1, 1])
    theirs = sitk.AffineTransform(lps[2::-1, 2::-1].ravel().tolist(), lps[2::-1, 3].tolist())
    sitk.WriteTransform(theirs, str(tmp_path / "start.tfm"))
    start = xvox.read_transform(tmp_path / "start.tfm")
    found = xvox.register_volume(plane.vox.affine.apply(motion), plane, initialization=start)
    assert_allclose(found.transform, motion, atol=0.02)
