"""A view's JSON state, its turntables, and the overlay on its pictures."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageSequence

import xvox
from support.raymarch import centroid
from support.volumes import affine, volume
from xvox.orientation.vocabulary import LETTERS, TERMS
from xvox.scene.drawing import draw_shapes

ZEROS = np.zeros((4, 4, 4))


def list_shapes(view, key):
    return [shape for shape in view._model.annotate(view._model.layout) if key in shape]


@pytest.mark.parametrize("elevation", [-40, 0, 30, 45, 60])
def test_nothing_is_drawn_over_a_letter(elevation):
    def draw_mask(shape):
        return draw_shapes(np.full((200, 280, 3), 9, np.uint8), [shape])[..., 0] != 9

    with volume(ZEROS).expand_dims(echo=3).vox.render(size=(280, 200)) as view:
        for turn, up in np.radians([(azimuth, elevation) for azimuth in range(0, 180, 5)]):
            direction = np.array([np.sin(up), np.cos(up) * np.cos(turn), np.cos(up) * np.sin(turn)])
            view.update(camera=xvox.Camera(99 * direction, (0, 0, 0), (1, 0, 0), height=9))
            masks = [(shape.get("text"), draw_mask(shape)) for shape in list_shapes(view, "color")]
            layers = sum(mask for _, mask in masks)
            covers = [layers[mask].max() for text, mask in masks if text in LETTERS.values()]
            assert covers in ([1] * 4, [1] * 6)


def test_a_state_goes_through_json_and_gives_the_same_picture():
    head = xvox.phantom(48)
    camera = xvox.Camera(np.array([50, 300, 90]), (0, 0, 0), (1, 0, 0), fov=40)
    view = head.vox.render("iso", size=(90, 70), clip={"x": (None, 20)}, cmap=["blue", "white"])
    view.update(camera=camera, window=np.array([900, 2000]), slices=True, position=(5, 1, -9))
    again = head.vox.render(**json.loads(json.dumps(view.state)))
    assert_array_equal(again.snapshot(), view.snapshot())
    assert (head.vox.render("iso", size=(90, 70)).snapshot() != view.snapshot()).any()


@pytest.mark.parametrize("ending", ["gif", "png", "webp"])
def test_a_turntable_carries_a_spot_round_the_middle(tmp_path, ending):
    values = np.zeros((21, 21, 21), np.uint8)
    values[9:12, 9:12, 17:20] = 255
    camera = xvox.Camera((10, 99, 10), (10, 10, 10), (1, 0, 0), height=32)
    view = volume(values).vox.render("mip", camera=camera, size=(64, 64), annotations=False)
    before = view.state
    view.save(tmp_path / f"a.{ending}", turntable=4)
    with Image.open(tmp_path / f"a.{ending}") as image:
        frames = [np.array(frame.convert("RGB")) for frame in ImageSequence.Iterator(image)]
    assert_allclose([centroid(frame)[0] - 31.5 for frame in frames], [-16, 0, 16, 0], atol=0.5)
    assert view.state == before


@pytest.mark.parametrize("term", sorted(TERMS))
def test_every_term_is_written_at_the_two_ends_of_its_axis(term):
    da = volume(ZEROS, orientation={"x": term})
    camera = xvox.Camera((0, -9, 0), (0, 0, 0), (1, 0, 0), height=9)  # x grows to the right
    texts = list_shapes(da.vox.render(camera=camera, size=(300, 300)), "text")
    level = sorted(
        (shape["at"][0], shape["text"]) for shape in texts if abs(shape["at"][1] - 150) < 1
    )
    assert [text for _, text in level] == [LETTERS.get(side, side) for side in term.split("-to-")]
    assert "orientation partly unknown" in [shape["text"] for shape in texts]


@pytest.mark.parametrize(
    ("units", "spacing", "text", "length"),
    [("mm", 10, "20 mm", 20), ("mm", 0.01, "20 µm", 0.02), (None, 1, "2 (unit unknown)", 2)],
)
def test_the_scale_bar_is_as_long_as_it_says(units, spacing, text, length):
    camera = xvox.Camera((0, 99, 0), (0, 0, 0), (1, 0, 0), height=10 * spacing)
    view = volume(ZEROS, affine((spacing,) * 3), units=units).vox.render(
        camera=camera, size=(400, 400)
    )
    assert text in [shape["text"] for shape in list_shapes(view, "text")]
    longest_row = (view.snapshot()[..., 2] > 200).sum(axis=1).max()
    assert abs(longest_row - 400 * length / (10 * spacing)) <= 1


def test_a_legend_has_the_colours_that_are_drawn():
    da = volume(ZEROS).expand_dims(channel=["a", "b"])
    stored = {shape["text"]: shape["color"] for shape in list_shapes(da.vox.render(), "text")}
    view = da.vox.render(cmap={"a": ["black", "orange"]})
    chosen = {shape["text"]: shape["color"] for shape in list_shapes(view, "text")}
    assert (chosen["a"], chosen["b"]) == ("#FFA500", stored["b"])


@pytest.mark.parametrize("world", ["RAS", "LPS", "LAS", "ASR"])
def test_slices_and_a_plot_have_the_same_side_at_each_edge(world):
    da = volume(ZEROS, orientation=world)
    texts = list_shapes(da.vox.render("slices", size=(900, 300)), "text")
    letters = {shape["text"] for shape in texts} & set(LETTERS.values())
    assert len(letters) == 6
    for panel, line in enumerate(da.vox.plot().info["description"].splitlines()[:3]):
        plotted = dict(edge.split() for edge in line.split("; ")[1].split(", "))
        at = {
            shape["text"]: shape["at"]
            for shape in texts
            if shape["text"] in letters and shape["at"][0] // 300 == panel
        }
        assert at[plotted["left"]][0] < at[plotted["right"]][0]
        assert at[plotted["top"]][1] < at[plotted["bottom"]][1]
