"""The renderer's bookkeeping, which needs no GPU."""

import math

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.ndimage import distance_transform_cdt

import xvox
from xvox.render.atlas import SLOT_BYTES, SlotAllocator, choose_slot_counts
from xvox.render.encode import compute_distance_maps


def test_the_least_recently_used_brick_leaves_and_before_it_one_never_used():
    slots = SlotAllocator(3)
    assert sorted(map(slots.take, "ab")) == [0, 1]
    slots.reserve("xy")
    assert [slots.get(name) for name in "xy"] == [2, None]
    slots.touch("a")
    assert [slots.take(name) for name in "cd"] == [2, 1]
    assert [slots.get(name) is not None for name in "abxcd"] == [True, False, False, True, True]


@pytest.mark.parametrize(("wanted", "allowed"), [(1, 900), (57, 900), (5000, 7), (10**9, 927)])
def test_the_atlas_is_no_larger_than_the_budget_or_much_larger_than_needed(wanted, allowed):
    counts = choose_slot_counts(wanted, allowed * SLOT_BYTES, longest_side=2048)
    assert max(counts) * 66 <= 2048
    assert 0.98 * min(wanted, allowed) <= math.prod(counts) <= min(1.1 * wanted, allowed)


def test_distance_maps_are_scipys_chessboard_distances():
    visible = np.random.default_rng(0).random((5, 16, 16, 16)) < 0.001
    expected = [distance_transform_cdt(~brick, "chessboard") for brick in visible]
    assert_array_equal(compute_distance_maps(visible), expected)
    assert (compute_distance_maps(np.zeros((1, 16, 16, 16), bool)) == 16).all()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"target": (0, 5, 0)}, "both"),
        ({"up": (0, -2, 0)}, "line of sight"),
        ({"position": (1, 2)}, "three finite"),
        ({"height": 1, "fov": 30}, "not both"),
        ({"height": 0}, "positive"),
        ({"fov": 180}, "between 0 and 180"),
    ],
)
def test_an_impossible_camera_is_refused(changes, cause):
    with pytest.raises(ValueError, match=cause):
        xvox.Camera(**{"position": (0, 5, 0), "target": (0, 0, 0), "up": (1, 0, 0)} | changes)
