"""Labels may be renumbered and nothing else, and the large inputs suit real algorithms."""

import numpy as np
import pytest
from hypothesis import given, settings
from scipy import ndimage

import xvox
from support.volumes import STORAGES, affine, numbered, restored, volume
from xvox.testing import assert_same_place, check_storage_invariance
from xvox.testing.blobs import paint_blobs
from xvox.testing.strategies import blob_arrays, label_arrays

LABELS = paint_blobs((16, 18, 20), 4, seed=0)[0]
RENUMBERED = np.array([0, 9, 1, -4, 2**40])[LABELS]
FEW = {"max_examples": 6, "seed": 0}


def segment(da):
    return da.copy(data=ndimage.label(da > 30)[0])


def test_connected_components_pass_as_labels_but_not_as_values():
    check_storage_invariance(segment, compare="labels", **FEW)
    check_storage_invariance(
        lambda da: ndimage.label(da > 0), label_arrays(), compare="labels", **FEW
    )
    with pytest.raises(AssertionError, match=r"numbered differently.*compare='labels'"):
        check_storage_invariance(segment, volume(LABELS * 40), seed=0)


def test_any_renumbering_passes_in_any_storage_and_dtype():
    for storage in STORAGES[::9]:
        other = volume(*restored(RENUMBERED.astype(float), np.eye(4), *storage))
        assert_same_place(other, volume(LABELS.astype("uint8")), compare="labels")


UPPER = np.indices(LABELS.shape)[0] > ndimage.center_of_mass(LABELS == 1)[0]
WRONG = {
    "its object 9 joins voxels of the expected objects 1 and 2": np.array([0, 9, 9, 3, 4])[LABELS],
    "object 1 is split among its objects 5 and 9": np.where(UPPER & (LABELS == 1), 5, RENUMBERED),
    "The image is shifted by one voxel along i": np.roll(RENUMBERED, 1, 2),
    "The image is mirrored left to right.": RENUMBERED[..., ::-1],
    f"background in {(LABELS == 3).sum()} of": np.array([0, 1, 2, 0, 4])[LABELS],
    f"objects in {(LABELS == 0).sum()} of the expected background": LABELS + 1,
    f"background in {(LABELS == 1).sum()} of": np.array([1, 0, 2, 3, 4])[LABELS],
}


@pytest.mark.parametrize("message", WRONG)
def test_any_other_change_of_a_segmentation_fails(message):
    with pytest.raises(AssertionError, match=message):
        assert_same_place(volume(WRONG[message]), volume(LABELS), compare="labels")


def test_intensities_are_not_renumbered():
    distinct = numbered((2, 3, 4)) + 1
    for actual, expected in [(LABELS * 0.6, LABELS * 0.3), (distinct[::-1], distinct)]:
        with pytest.raises(AssertionError, match=r"values differ|mirrored"):
            assert_same_place(volume(actual), volume(expected), compare="labels")


def labels_each_slice(da):
    in_plane = np.pad(ndimage.generate_binary_structure(2, 1)[np.newaxis], [(1, 1), (0, 0), (0, 0)])
    return ndimage.label(da > 30, in_plane)[0]


def opens_with_an_even_window(da):
    return ndimage.label(ndimage.minimum_filter(da.values, 2) > 30)[0]


@pytest.mark.parametrize("bug", [labels_each_slice, opens_with_an_even_window])
def test_faulty_segmentations_fail(bug, no_shrinking):
    with pytest.raises(AssertionError, match=r"The objects differ|shifted by one voxel"):
        check_storage_invariance(bug, compare="labels", **FEW)


def test_a_segmentation_that_finds_nothing_does_not_pass():
    with pytest.raises(ValueError, match="no image with objects"):
        check_storage_invariance(lambda da: da > 500, compare="labels", max_examples=2)
    with pytest.raises(ValueError, match="compare must be"):
        check_storage_invariance(segment, compare="label")


@settings(max_examples=8)
@given(blob_arrays(count=5), label_arrays(count=9))
def test_a_threshold_finds_each_blob_and_each_label_is_one_object(blobs, labels):
    for threshold in (0, 30, 55):
        assert ndimage.label(blobs > threshold, np.ones((3, 3, 3)))[1] == 5
    assert labels.vox.is_labels
    found, count = ndimage.label(labels, np.ones((3, 3, 3)))
    assert count == labels.max() == 9
    assert_same_place(labels.copy(data=found), labels, compare="labels")
    assert labels.values[1:-1, 1:-1, 1:-1].sum() == labels.sum()


@pytest.mark.parametrize("count", [4, 5, 6, 7])
def test_no_flip_or_swap_leaves_the_blobs_in_place(count):
    for seed in range(8):
        mask = paint_blobs((24, 24, 24), count, seed)[0] > 0
        for storage in STORAGES[1:]:
            moved = restored(mask, np.eye(4), *storage)[0]
            assert (moved & mask).sum() < 0.9 * mask.sum()


@pytest.mark.parametrize(("shape", "count"), [((8, 30, 30), 4), ((30, 30, 30), 28), ((30,) * 3, 0)])
def test_objects_that_do_not_fit_are_refused(shape, count):
    with pytest.raises(ValueError, match="do not fit"):
        check_storage_invariance(segment, label_arrays(shape=shape, count=count))


@pytest.mark.slow
@settings(max_examples=2)
@given(blob_arrays())
def test_a_registration_finds_the_motion_of_blobs(fixed):
    pytest.importorskip("SimpleITK")
    motion = affine((1, 1, 1), (1.5, -2, 1), degrees=(6, -4, 3))
    moving = fixed.vox.affine.set_voxel_to_world(motion @ fixed.vox.affine.voxel_to_world)
    found = xvox.register_volume(moving, fixed, resample=False).transform
    np.testing.assert_allclose(found[:3, :3], motion[:3, :3], atol=0.01)
    np.testing.assert_allclose(found[:3, 3], motion[:3, 3], atol=0.1)
