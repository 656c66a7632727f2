"""Known motions are recovered."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import ndimage

import xvox
from support.volumes import affine, places, restored, volume

MOTIONS = {
    "translation": affine((1, 1, 1), (7, -4.5, 3)),
    "rigid": affine((1, 1, 1), (4, -6.5, 3), (6, -4, 8)),
    "affine": affine((1.06, 0.95, 1.02), (4, -6.5, 3), (6, -4, 3), shear=0.04),
}


@pytest.fixture(scope="module")
def head():
    da = xvox.phantom((48, 56, 52))
    # With room around it, so that no motion cuts the neck off.
    da = da.pad(k=6).fillna(0).vox.restore_geometry(da).vox.reindex_voxels()
    return da.copy(data=ndimage.gaussian_filter(da.values.astype("f4"), 1))


def moved(da, motion):
    """On the same grid, with each feature at ``motion`` of where it was; made by SciPy."""
    grid = da.vox.affine.voxel_to_world
    return da.copy(data=ndimage.affine_transform(da.values, np.linalg.solve(motion @ grid, grid)))


def error_in_voxels(found, motion, da):
    """At the worst voxel of the subject."""
    points = places(da)[da.values > da.values.mean()]
    gaps = points @ (found - motion)[:3, :3].T + (found - motion)[:3, 3]
    return np.linalg.norm(gaps, axis=1).max() / min(da.vox.spacing.values())


def test_a_rigid_motion_of_a_real_brain(shared):
    fixed = xvox.open(shared / "corpus/nifti/spm152.nii.gz").compute()
    _, transform, _ = xvox.register_volume(moved(fixed, MOTIONS["rigid"]), fixed, resample=False)
    assert error_in_voxels(transform, MOTIONS["rigid"], fixed) < 0.1


@pytest.mark.parametrize("kind", MOTIONS)
def test_each_kind_of_transform(head, kind):
    moving = moved(head, MOTIONS[kind])
    registered, transform, diagnostics = xvox.register_volume(moving, head, transform_type=kind)
    assert error_in_voxels(transform, MOTIONS[kind], head) < 0.1
    assert np.corrcoef(registered.values.ravel(), head.values.ravel())[0, 1] > 0.99
    assert diagnostics.n_iterations == len(diagnostics.metric_values) > 1
    assert registered.vox.affine.spaces == moving.vox.affine.spaces == {}


def test_another_modality_unit_frame_and_storage(head):
    seen = moved(head, MOTIONS["rigid"])
    values, matrix = restored(seen.values, seen.vox.affine.voxel_to_world, (2, 0, 1), (1, -1, 1))
    moving = volume(-values, np.diag([1e-3, -1e-3, -1e-3, 1]) @ matrix, "LPS", units="m")
    registered, transform, _ = xvox.register_volume(
        moving, head, metric="mattes_mi", initialization=None, resample=False
    )
    assert error_in_voxels(transform, MOTIONS["rigid"], head) < 0.1
    assert_allclose(
        registered.vox.resample_like(head), moving.vox.resample_like(head, transform), atol=0.01
    )


def test_a_mask_leaves_out_what_moved_differently(head):
    moving = moved(head, MOTIONS["translation"]).where(head.x < 30, head)
    options = {"transform_type": "translation", "initialization": np.eye(4)}
    found = [
        xvox.register_volume(moving, head, fixed_mask=mask, **options).transform
        for mask in (head.x < 0, None)
    ]
    masked, whole = (error_in_voxels(one, MOTIONS["translation"], head) for one in found)
    assert masked < 0.1 < whole


def test_inputs_that_cannot_be_registered(head, monkeypatch):
    for bad, message in [
        (head.where(head > 5), "finite"),
        (head * 0, "nothing to register"),
        (head.expand_dims(run=2), "several volumes"),
        (head[[0, 1, 2, 3, 5]], "resample"),
        (head[:1], "Single planes"),
        (xvox.phantom(4096), "da.vox.levels"),
    ]:
        with pytest.raises(ValueError, match=message):
            xvox.register_volume(bad, head)
    with pytest.raises(RuntimeError, match="Try another initialization"):
        xvox.register_volume(head, head, initialization=affine(origin=(9000, 0, 0)))
    monkeypatch.setitem(sys.modules, "SimpleITK", None)
    with pytest.raises(ImportError, match=r"xvox\[registration\]"):
        xvox.register_volume(head, head)


@pytest.mark.parametrize("kind", MOTIONS)
def test_a_volume_lies_on_itself(kind):
    da = xvox.phantom(24)
    found = xvox.register_volume(da, da, transform_type=kind, resample=False)
    assert error_in_voxels(found.transform, np.eye(4), da) < 0.01
