"""Correcting slice times keeps what the values mean."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xvox

LABELS = np.array([3, 2**60 + 1, 7, 9])


def make_run(series):
    """The three slices are taken 0, 0.25 and 0.75 of the way through each volume."""
    values = np.broadcast_to(np.reshape(series, (4, 1, 1, 1)), (4, 3, 1, 2)).copy()
    run = xvox.create_voxeldata(values, dims=("time", *"kji"), spacing=(1, 1, 1), dt=1)
    attrs = run.time.attrs | {"volume_acquisition_duration": 0.25}
    stamps = np.add.outer(np.arange(4), [0, 0.25, 0.75])
    return run.assign_coords(slice_time=(("time", "k"), stamps, attrs))


@pytest.mark.parametrize("method", ["linear", "cubic", "nearest"])
@pytest.mark.parametrize("chunks", [None, 1])
def test_labels_take_the_nearest_sample(method, chunks):
    run = make_run(LABELS).vox.as_labels(names={3: "cortex"})
    corrected = xvox.correct_slice_timings(run.chunk(time=chunks) if chunks else run, method)
    assert corrected.vox.is_labels
    assert corrected.attrs["image-label"] == run.attrs["image-label"]
    assert (
        corrected[:, :, 0, 0].values.T.tolist()
        == LABELS[[[0, 1, 2, 3], [0, 1, 2, 3], [0, 0, 1, 2]]].tolist()
    )


@pytest.mark.parametrize(("fill", "first"), [("extrapolate", 1), ("nan", 0), ((0, 1), 0)])
def test_a_mask_stays_a_mask_at_the_start_of_a_run(fill, first):
    corrected = xvox.correct_slice_timings(make_run([True, False, True, True]), "previous", fill)
    assert corrected.dtype == bool
    assert_array_equal(corrected[:, 1, 0, 0], [first, 1, 0, 1])


@pytest.mark.parametrize("fill", [0.5, -1, np.inf])
def test_a_fill_that_is_no_label_is_refused(fill):
    with pytest.raises(ValueError, match="not a uint8 label"):
        xvox.correct_slice_timings(make_run(np.uint8([1, 2, 3, 4])).vox.as_labels(), "linear", fill)


def test_unsigned_intensities_and_what_is_computed_from_labels_are_interpolated():
    run = make_run(np.uint8([1, 9, 5, 1]))
    for array in (run, run.vox.as_labels() * 1):
        corrected = xvox.correct_slice_timings(array)
        assert not corrected.vox.is_labels
        assert_allclose(corrected[:, 1, 0, 0], [-1, 7, 6, 2])


def test_volumes_of_different_diffusion_weightings_are_not_mixed():
    run = make_run([1.0, 2, 3, 4]).assign_coords(b_value=("time", [0, 1000, 0, 0]))
    with pytest.raises(ValueError, match="differ in b_value"):
        xvox.correct_slice_timings(run)
    assert xvox.correct_slice_timings(run.isel(time=[0, 2, 3])).sizes["time"] == 3


def test_label_and_control_volumes_are_not_mixed():
    run = make_run([1.0, 2, 3, 4]).assign_coords(asl_context=("time", ["label", "control"] * 2))
    with pytest.raises(ValueError, match="differ in asl_context"):
        xvox.correct_slice_timings(run)
