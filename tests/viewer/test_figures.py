"""What makes a view a figure: framing, colour bars, labels, backgrounds and animations."""

import cmap
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageSequence

import xvox
from support.raymarch import centroid
from support.volumes import STORAGES, restored, space_axes, volume, write_ome_zarr

PLAIN = {"size": (48, 48), "annotations": False, "shading": False}


def read_texts(view):
    view.snapshot()
    return [shape["text"] for shape in view._model.annotate(view._model.layout) if "text" in shape]


def ball(centre, radius=8, edge=64):
    offsets = np.indices((edge,) * 3) - np.reshape(centre, (3, 1, 1, 1))
    return volume(100.0 * ((offsets**2).sum(axis=0) < radius**2))


def measure_extent(picture):
    lit = picture[..., :3].any(axis=-1)
    return max(lit.any(axis=axis).mean() for axis in (0, 1))


def test_the_default_camera_fills_the_picture_and_a_named_one_frames_the_box():
    small, large = ball((20, 40, 15)), ball((32, 32, 32), 24)
    for array in (small, large):
        assert 0.8 < measure_extent(array.vox.render(**PLAIN).snapshot()) < 1
    views = [array.vox.render(camera="left", **PLAIN) for array in (small, large)]
    assert views[0]._model.layout.panels[0].camera == views[1]._model.layout.panels[0].camera


@pytest.mark.parametrize("shape", [(67, 41, 75), (68, 40, 76)])
def test_the_default_camera_does_not_depend_on_the_storage_order(shape):
    values = np.zeros(shape)
    values[tuple(np.random.default_rng(0).integers(10, 36, (3, 200)))] = 1
    cameras = [
        volume(*restored(values, np.eye(4), *storage))
        .vox.render(vmin=0, vmax=1)
        ._model.layout.panels[0]
        .camera
        for storage in STORAGES[::7]
    ]
    for camera in cameras:
        assert_allclose([*camera.target, camera.height], [*cameras[0].target, cameras[0].height])


@pytest.mark.parametrize("side", ["+z", "-z", "+y", "-y", "+x", "-x"])
def test_an_axis_camera_stands_on_its_side(side):
    axis = "zyx".index(side[1])
    values = np.indices((8, 8, 8))[axis] + 1
    view = volume(values, orientation=None).vox.render("iso", threshold=0.5, camera=side, **PLAIN)
    assert view.pick(24, 24).position[axis] == (7 if side[0] == "+" else 0)


def test_a_colour_bar_has_the_layers_name_unit_ends_and_colours():
    pet = ball((32, 32, 32)).assign_attrs(units="g/ml")
    overlay = xvox.Overlay(pet, cmap="viridis", vmin=0, vmax=8, name="SUV")
    view = (
        ball((32, 32, 32), 20)
        .rename("CT")
        .vox.render(
            "slices", overlays=[overlay], colorbar=True, vmin=-50, vmax=150, size=(500, 300)
        )
    )
    assert {"SUV (g/ml)", "8", "CT", "-50", "150"} <= set(read_texts(view))
    left, top, width, height = [s["box"] for s in view._model.layout.legend if "ramp" in s][-1]
    shares = np.array([0.1, 0.5, 0.9])
    drawn = view.snapshot()[int(top + height / 2), (left + shares * width).astype(int), :3]
    assert_allclose(drawn, 255 * cmap.Colormap("viridis")(shares)[:, :3], atol=4)
    view.update(colorbar="overlays")
    assert {"SUV (g/ml)", "CT"} & set(read_texts(view)) == {"SUV (g/ml)"}


def test_a_transparent_picture_laid_over_a_colour_equals_the_picture_on_that_colour(tmp_path):
    view = ball((32, 32, 32)).vox.render(opacity=[(0, 0), (1, 0.05)], cmap="hot", **PLAIN)
    view.update(background=None)
    view.save(tmp_path / "a.png")
    with pytest.raises(ValueError, match="cannot be transparent"):
        view.save(tmp_path / "a.jpg")
    with Image.open(tmp_path / "a.png") as saved:
        assert (saved.getpixel((0, 0))[3], saved.mode) == (0, "RGBA")
        laid = Image.alpha_composite(Image.new("RGBA", saved.size, "#3060c0"), saved)
    view.update(background="#3060c0")
    assert_allclose(np.asarray(laid), view.snapshot(), atol=2)


def slabs():
    """Label 1 lies in front of label 2, and the image is brightest behind both."""
    values, image = np.zeros((2, 16, 16, 16), np.uint8)
    values[4:12, 12:, 4:12], values[2:14, 6:10, 2:14], image[:, 1] = 1, 2, 200
    names, colors = {1: "front", 2: "back"}, {1: "red", 2: "lime"}
    return volume(image), volume(values).vox.as_labels(names=names, colors=colors)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["dvr", "mip", "minip", "mean", "iso"])
def test_the_label_that_is_picked_is_the_label_that_is_drawn(mode):
    image, labels = slabs()
    view = image.vox.render(mode, labels=labels, label_opacity=1, camera="anterior", **PLAIN)
    for shown, label, name, color in [
        (None, 1, "front", [255, 0, 0]),
        (["back"], 2, "back", [0, 255, 0]),
        ([1], 1, "front", [255, 0, 0]),
    ]:
        view.update(show_labels=shown)
        pick = view.pick(24, 24)
        assert (pick.label, pick.label_name) == (label, name)
        assert view.snapshot()[24, 24, :3].tolist() == color


@pytest.mark.slow
def test_an_atlas_among_the_overlays_is_picked_by_name():
    image, labels = slabs()
    view = image.vox.render("mip", overlays=labels, camera="anterior", **PLAIN)
    assert (view.pick(24, 24).label, view.pick(24, 24).label_name) == (1, "front")


def test_arguments_that_would_have_no_effect_are_pointed_out():
    image, labels = slabs()
    with pytest.raises(ValueError, match="Pass it as labels"):
        labels.vox.render("slices", label_outlines=True)
    with pytest.warns(xvox.XvoxWarning, match="Pass mode='slices'"):
        image.vox.render(plane="z")


@pytest.mark.slow
def test_the_legend_lists_the_labels_that_are_shown():
    image, labels = slabs()
    view = image.vox.render(labels=labels, size=(300, 300))
    assert {"front", "back"} <= set(read_texts(view))
    view.update(show_labels=[2])
    assert {"front", "back"} & set(read_texts(view)) == {"back"}
    with pytest.raises(ValueError, match=r"not 'side'. The names are \['front', 'back'\]"):
        view.update(show_labels="side")


def test_an_outline_runs_along_the_inside_of_its_label():
    image, labels = slabs()
    where = {"plane": "coronal", "position": (8, 14, 8), "label_opacity": 1}
    view = image.vox.render("slices", labels=labels, **PLAIN, **where)
    filled = view.snapshot()[..., 0] > 0
    view.update(label_outlines=True)
    inner = np.all([np.roll(filled, n, axis) for n in (1, -1) for axis in (0, 1)], axis=0)
    assert_array_equal(view.snapshot()[..., 0] > 0, filled & ~inner)


def read_frames(path):
    with Image.open(path) as saved:
        return [np.array(frame.convert("RGB")) for frame in ImageSequence.Iterator(saved)]


def test_an_animation_of_time_keeps_the_camera_still(tmp_path):
    moving = xr.concat([ball((16, 16, x), 3, 32) for x in (8, 16, 24)], "time")
    view = moving.assign_coords(time=[0.0, 1.0, 2.0]).vox.render("mip", **PLAIN)
    before = view.state
    view.save(tmp_path / "a.png", animate="time")
    first, second, third = map(centroid, read_frames(tmp_path / "a.png"))
    assert np.linalg.norm(second - first) > 4
    assert_allclose(third - second, second - first, atol=0.5)
    assert view.state == before


def test_a_sweep_shows_each_slice_once(tmp_path):
    steps = volume(np.broadcast_to(np.arange(5.0)[:, None, None] * 50, (5, 8, 8)))
    view = steps.vox.render("slices", plane="z", vmin=0, vmax=255, **PLAIN)
    view.save(tmp_path / "a.png", animate="z")
    greys = [frame[24, 24, 0] for frame in read_frames(tmp_path / "a.png")]
    assert greys == [0, 50, 100, 150, 200]
    for options, message in [({"animate": "x"}, "no such slice"), ({"animate": "time"}, "several")]:
        with pytest.raises(ValueError, match=message):
            view.save(tmp_path / "b.gif", **options)


@pytest.mark.slow
def test_microscopy_has_axis_letters_micrometres_and_colours_that_suit_its_dyes(tmp_path):
    values = np.zeros((3, 4, 30, 90), np.uint8)
    for n in range(3):
        values[n, ..., 30 * n : 30 * n + 30] = 200
    axes = [{"name": "c", "type": "channel"}, *space_axes(unit="micrometer")]
    omero = {"channels": [{"label": name} for name in ("mCherry", "DAPI", "EGFP")]}
    path = write_ome_zarr(
        tmp_path / "a.zarr", [(values, (1,) * 4, None)], axes, extra={"omero": omero}
    )
    view = xvox.open(path).vox.render("mip", camera="+z", size=(300, 300))
    texts = read_texts(view)
    assert {"+x", "-x", "+y", "-y", "20 \N{MICRO SIGN}m"} <= set(texts)
    assert not any("unknown" in text for text in texts)
    red, blue, green = view.snapshot()[150, 60::90, :3].argmax(axis=1)
    assert (red, green, blue) == (0, 1, 2)
