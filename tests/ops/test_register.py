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
    """Move each feature by ``motion``, on the same grid, with SciPy."""
    grid = da.vox.affine.voxel_to_world
    return da.copy(data=ndimage.affine_transform(da.values, np.linalg.solve(motion @ grid, grid)))


def error_in_voxels(found, motion, da):
    """Return the largest error over the voxels of the subject."""
    points = places(da)[da.values > da.values.mean()]
    gaps = points @ (found - motion)[:3, :3].T + (found - motion)[:3, 3]
    return np.linalg.norm(gaps, axis=1).max() / min(da.vox.spacing.values())


@pytest.mark.slow
def test_a_rigid_motion_of_a_real_brain(shared):
    fixed = xvox.open(shared / "corpus/nifti/spm152.nii.gz").compute()
    _, transform, _ = xvox.register_volume(moved(fixed, MOTIONS["rigid"]), fixed, resample=False)
    assert error_in_voxels(transform, MOTIONS["rigid"], fixed) < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("kind", MOTIONS)
def test_each_kind_of_transform(head, kind):
    moving = moved(head, MOTIONS[kind])
    registered, transform, diagnostics = xvox.register_volume(moving, head, transform_type=kind)
    assert error_in_voxels(transform, MOTIONS[kind], head) < 0.1
    assert np.corrcoef(registered.fillna(0).values.ravel(), head.values.ravel())[0, 1] > 0.99
    assert diagnostics.converged
    assert diagnostics.n_iterations == len(diagnostics.metric_values) > 1
    assert registered.vox.affine.spaces == moving.vox.affine.spaces == {}


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_mask_leaves_out_what_moved_differently(head):
    moving = moved(head, MOTIONS["translation"]).where(head.x < 30, head)
    options = {"transform_type": "translation", "initialization": np.eye(4)}
    found = [
        xvox.register_volume(moving, head, fixed_mask=mask, **options).transform
        for mask in (head.x < 0, None)
    ]
    masked, whole = (error_in_voxels(result, MOTIONS["translation"], head) for result in found)
    assert masked < 0.1 < whole


def tiles(overlap, error=(0, 0, 0)):
    """Two tiles of one texture. The right one's stage position is off by ``error``."""
    whole = ndimage.gaussian_filter(np.random.default_rng(1).random((24, 64, 192)), 2)
    start = 96 - overlap
    right = volume(whole[..., start : start + 96], affine((1, 1, 1), np.add((0, 0, start), error)))
    return volume(whole[..., :96]), right


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["correlation", "mattes_mi"])
@pytest.mark.parametrize(("overlap", "error"), [(32, (0, 0, 0)), (12, (1, -2, 1.5))])
def test_tiles_start_from_their_stage_positions(overlap, error, metric):
    left, right = tiles(overlap, error)
    found = xvox.register_volume(right, left, transform_type="translation", metric=metric)
    assert_allclose(found.transform[:3, 3], error, atol=0.1)
    assert found.diagnostics.converged
    assert found.registered[..., :60].isnull().all()


@pytest.mark.slow
@pytest.mark.parametrize("initialization", ["center_geometry", "center_moments"])
@pytest.mark.parametrize("away", [150, 5000])
def test_volumes_that_lie_apart_are_centred(head, initialization, away):
    shift = affine((1, 1, 1), (0, away, 0))
    found = xvox.register_volume(head.vox.affine.apply(shift), head, initialization=initialization)
    assert error_in_voxels(found.transform, shift, head) < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["correlation", "mattes_mi"])
def test_a_poor_fit_is_reported_in_plain_words(metric, capfd):
    left, right = tiles(0, (0, 0, -96))
    with pytest.warns(xvox.XvoxWarning, match="The fit is poor"):
        found = xvox.register_volume(right, left, metric=metric, resample=False)
    assert not found.diagnostics.converged
    assert capfd.readouterr() == ("", "")


def test_running_out_of_iterations_is_not_converging(head):
    with pytest.warns(xvox.XvoxWarning, match="Raise number_of_iterations"):
        found = xvox.register_volume(moved(head, MOTIONS["rigid"]), head, number_of_iterations=2)
    assert not found.diagnostics.converged


@pytest.mark.slow
@pytest.mark.parametrize("fill", [np.nan, -30000])
def test_nan_and_padding_do_not_count(head, fill):
    """Both lack the same corner of the grid, which would hold them where they are."""
    moving, fixed = (
        da.where((da.x < 30) & (da.y > -50), fill).assign_attrs(padding_range=[-30000, -30000])
        for da in (moved(head, MOTIONS["rigid"]), head)
    )
    found = xvox.register_volume(moving, fixed, resample=False)
    assert error_in_voxels(found.transform, MOTIONS["rigid"], head) < 0.1


@pytest.mark.slow
def test_registered_labels_gain_no_values(head):
    labels = [(da.clip(0) // 800 * 10).astype("u1") for da in (moved(head, MOTIONS["rigid"]), head)]
    registered = xvox.register_volume(*labels).registered
    assert set(np.unique(registered)) <= set(np.unique(labels[0]))


def test_inputs_that_cannot_be_registered(head, monkeypatch):
    for bad, message in [
        (head * np.nan, "only NaN"),
        (head * 1j, "real"),
        (head * 0, "nothing to register"),
        (head.expand_dims(run=2), "several volumes"),
        (head[[0, 1, 2, 3, 5]], "resample"),
        (head[:1, :3], "along two axes"),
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
