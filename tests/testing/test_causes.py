"""The kit names only causes that the evidence bears out, and keeps what values mean."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import ndimage

import xvox
from support.volumes import affine, numbered, volume
from xvox.model.vectors import make_component_coord, make_gradient_coords
from xvox.testing import assert_same_grid, assert_same_place, check_storage_invariance
from xvox.testing.blobs import paint_blobs
from xvox.testing.strategies import restorages

PLAIN = affine((1, 1, 1))
RAMP = np.broadcast_to(np.arange(8.0), (4, 5, 8))
PAIR = np.pad(np.kron([[[1, 0, 2]]], np.ones((2, 2, 2), int)), 1)


def message_for(actual, expected, **options):
    with pytest.raises(AssertionError) as failure:
        assert_same_place(volume(actual, PLAIN), volume(expected, PLAIN), **options)
    return str(failure.value)


def test_objects_that_swap_their_numbers_are_called_renumbered():
    message = message_for(np.array([0, 2, 1])[PAIR], PAIR)
    assert "numbered differently: it has 2 for 1 and 1 for 2. They lie symmetrically" in message
    assert message_for(PAIR * 7.0, PAIR).endswith(
        "it has 7 for 1 and 14 for 2. To allow this, pass compare='labels'."
    )


def test_objects_that_merge_or_move_are_not():
    assert "values differ" in message_for(np.sign(PAIR), PAIR)
    assert "shifted by one voxel along j" in message_for(np.roll(PAIR, 1, 1), PAIR)
    assert "mirrored left to right" in message_for(RAMP[..., ::-1], RAMP)


def test_an_offset_a_fault_at_the_edge_or_chance_is_no_shift():
    assert "shifted" not in message_for(RAMP + 1, RAMP)
    edged = np.where(RAMP == 7, 99, RAMP)
    assert "shifted" not in message_for(edged, RAMP, atol=1.5)
    assert "shifted" not in message_for(*(np.where(RAMP == 7, n, np.nan) for n in (1, 2)))
    rng = np.random.default_rng(0)
    for _ in range(40):
        assert "shifted" not in message_for(*rng.integers(1, 4, (2, 2, 3, 2)))


@pytest.mark.parametrize(
    ("matrix", "absent"),
    [
        (np.diag([1.00002, 1.00002, 1.00002, 1]), "units"),
        (affine((1, 1, -1), degrees=(20, 30, 10)), "plane"),
    ],
)
def test_a_grid_is_given_no_cause_that_does_not_fit(matrix, absent):
    values = np.zeros((100, 2, 2))
    with pytest.raises(AssertionError) as failure:
        assert_same_grid(volume(values, matrix), volume(values, np.eye(4)))
    assert absent not in str(failure.value)


def make_field():
    values = numbered((3, 2, 2, 3, 4), "float32") / 7
    coords = make_gradient_coords("volume", [0, 1000], np.array([[0, 0, 0], [0.36, 0.48, 0.8]]))
    coords["component"] = make_component_coord("component", "displacement", 3)
    return xvox.create_voxeldata(
        values, dims=("component", "volume", *"kji"), spacing=(1, 2, 3), orientation="RAS"
    ).assign_coords(coords)


@settings(max_examples=5)
@given(st.data())
def test_vectors_and_gradients_turn_with_the_frame_of_a_restorage(data):
    field = make_field()
    other = data.draw(restorages(field, orientation="LPS", units="um"))
    sums = [array.sum(["volume", *"kji"]).values for array in (other, field)]
    assert_allclose(sums[0], sums[1] * [-1000, -1000, 1000], 1e-5)
    assert_allclose([other[f"gradient_{axis}"][1] for axis in "xyz"], [-0.36, -0.48, 0.8])
    assert_same_place(other, field)


def test_gradients_that_point_elsewhere_are_a_difference():
    field = make_field()
    with pytest.raises(AssertionError, match="Its gradient_y is"):
        assert_same_place(field.assign_coords(gradient_y=-field.gradient_y.variable), field)


def test_labels_are_labels_in_every_storage():
    def names(da):
        assert da.vox.is_labels
        return da.attrs["image-label"]

    atlas = volume(PAIR, PLAIN).vox.as_labels(names={1: "left"})
    check_storage_invariance(names, atlas, max_examples=15, seed=0)


def test_a_world_slice_is_the_same_region_in_every_storage():
    head = volume(numbered((3, 4, 5)), affine((1, 1, 1), (0, 0, -2.5)))
    fixed = {"units": None, "orientation": None, "max_examples": 15, "seed": 0}
    check_storage_invariance(lambda da: da.sel(x=slice(0, None)), head, **fixed)


BLOBS = paint_blobs((16, 18, 20), 4, seed=0)[1]
MASK = BLOBS > 0.2
HALF = np.broadcast_to(np.arange(8) < 3, (4, 5, 8))
STRIPES = np.broadcast_to(np.arange(7) % 2, (4, 5, 7))
NOISE = np.random.default_rng(0).random((2, 4, 5))
OTHER_CAUSES = {
    "smoothed": (ndimage.gaussian_filter(BLOBS, 1), BLOBS),
    "dilated": (ndimage.binary_dilation(MASK), MASK),
    "dilated on one side": (MASK | np.roll(MASK, 1, 2), MASK),
    "emptied": (MASK & False, MASK),
    "grown from the edge": (HALF | np.roll(HALF, 1, 2), HALF),
    "inverted stripes": (1 - STRIPES, STRIPES),
    "a decay times a factor": (2 ** (RAMP + 1), 2**RAMP),
    "a tiny ramp with an offset": ((RAMP + 1) * 2.0**-900, RAMP * 2.0**-900),
    "one plane copied over the other": (np.stack([NOISE[0] + 1, NOISE[0]]) % 1.5, NOISE),
    "another voxel": (numbered((3, 3, 3)) == 12, numbered((3, 3, 3)) == 14),
    "a shift and a fault": (np.roll(BLOBS, 1, 0) + (BLOBS == 1), BLOBS),
    "a mirror and a fault": (BLOBS[..., ::-1] + (BLOBS == 1), BLOBS),
}


@pytest.mark.parametrize("cause", OTHER_CAUSES)
def test_other_differences_are_neither_a_shift_nor_a_mirror(cause):
    assert message_for(*OTHER_CAUSES[cause]).startswith("The voxels are in the same places, but")


@pytest.mark.parametrize("scale", [1e-200, 1, 1e200])
def test_true_shifts_and_mirrors_are_named_at_any_scale(scale):
    image = np.pad(BLOBS, 3) * scale
    assert "shifted by one voxel along j (" in message_for(np.roll(image, -1, 1), image)
    assert "shifted by 3 voxels along k (z 3," in message_for(np.roll(image, 3, 0), image)
    assert message_for(image[::-1], image) == "The image is mirrored inferior to superior."


def test_a_symmetric_object_that_crosses_the_middle_gets_both_explanations():
    box = np.pad(np.ones((3, 3, 3)), [(1, 1), (1, 1), (1, 5)])
    message = message_for(np.roll(box, 4, 2), box)
    assert "mirrored left to right" in message
    assert "may as well be shifted by 4 voxels along i" in message


def test_a_quarter_turn_is_no_mirror():
    cube = BLOBS[:, :16, :16]
    assert message_for(np.rot90(cube), cube) == "The image is rotated by 90 degrees."


def test_a_turned_grid_with_other_values_is_no_mirror():
    for degrees in np.random.default_rng(0).uniform(-180, 180, (30, 3)):
        turned = volume(numbered((2, 3, 4)) ** 2, affine((1, 1, 1), degrees=degrees))
        with pytest.raises(AssertionError, match="the grid is rotated by"):
            assert_same_place(turned, volume(numbered((2, 3, 4)), PLAIN))


def test_a_slight_stretch_of_a_long_axis_is_no_shift():
    values = np.zeros((2, 2, 2001))
    exact, stretched = (affine((1, 1, n), (0, 0, -1000 * n)) for n in (1, 1.000005))
    with pytest.raises(AssertionError, match=r"slightly stretched or turned, by up to 0.01 voxels"):
        assert_same_grid(volume(values, stretched), volume(values, exact))
