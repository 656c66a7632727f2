"""The default colours of channels."""

import itertools

import numpy as np
import pytest

from xvox.scene.palette import choose_colors_by_name

# How full dichromats see linear RGB (Machado, Oliveira and Fernandes, IEEE TVCG 15:1291, 2009).
VISIONS = {
    "normal": np.eye(3),
    "protan": [(0.152, 1.053, -0.205), (0.115, 0.786, 0.099), (-0.004, -0.048, 1.052)],
    "deutan": [(0.367, 0.861, -0.228), (0.280, 0.673, 0.047), (-0.012, 0.043, 0.969)],
    "tritan": [(1.256, -0.077, -0.179), (-0.078, 0.931, 0.148), (0.005, 0.691, 0.304)],
}
RGB_TO_XYZ = np.array([(0.412, 0.358, 0.180), (0.213, 0.715, 0.072), (0.019, 0.119, 0.950)])


def to_lab(color, vision):
    rgb = (np.array(list(bytes.fromhex(color[1:]))) / 255) ** 2.2
    x, y, z = np.cbrt(RGB_TO_XYZ @ (vision @ rgb).clip(0, 1) / RGB_TO_XYZ.sum(axis=1))
    return np.array([116 * y - 16, 500 * (x - y), 200 * (y - z)])


def measure_least_distance(colors):
    return min(
        np.linalg.norm(to_lab(first, vision) - to_lab(second, vision))
        for vision in VISIONS.values()
        for first, second in itertools.combinations(colors, 2)
    )


@pytest.mark.parametrize(
    "names",
    [["0", "1"], list("abc"), list("abcd"), ["DAPI", "Alexa 488", "mCherry", "Cy5"], ["GFP"] * 3],
)
def test_up_to_four_channels_stay_apart_for_colour_blind_readers(names):
    assert measure_least_distance(choose_colors_by_name(names)) > 30
    assert measure_least_distance(["#FFFF00", "#00FF00"]) < 30


def test_a_dye_gets_its_colour_in_any_order():
    for names in itertools.permutations(["Hoechst 33342", "anti_GFP", "AF647"]):
        colors = dict(zip(names, choose_colors_by_name(names), strict=True))
        assert colors == {"Hoechst 33342": "#0040FF", "anti_GFP": "#00FF00", "AF647": "#FFFFFF"}
