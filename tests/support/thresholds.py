"""Eight overlays, each a row with voxels at its threshold and just below it."""

import numpy as np
from numpy.testing import assert_array_equal

import xvox
from support.volumes import affine, volume

# An outlier and a NaN each make a brick's texels coarser.
FIRST_VALUES = [-6.1, -300.1, np.nan]


def render_thresholds(first):
    overlays = []
    for row, threshold in enumerate(np.linspace(1.1, 5.3, 8, dtype="f4").tolist()):
        values = np.array([[[first, -threshold, threshold, threshold - 0.02, 6.1]]], "f4")
        layer = volume(values, affine((1, 1, 1), (0, row, 0)))
        overlays.append(xvox.Overlay(layer, threshold=threshold, vmax=6, cmap=["red", "red"]))
    options = {"plane": "z", "convention": "neurological", "size": (100, 160), "vmin": 0, "vmax": 1}
    image = volume(np.zeros((1, 8, 5)))
    return image.vox.render("slices", overlays=overlays, annotations=False, **options)


def assert_thresholds_hold(picture):
    assert_array_equal(picture[10::20, 30:90:20, 0], [[255, 255, 0]] * 8)
