"""Pictures keep what values mean: labels, sparse signal, padding, gaps and uncertainty."""

import json

import nibabel
import numpy as np
import pytest
from aiohttp import web
from numpy.testing import assert_allclose, assert_array_equal

import xvox
from support.volumes import block_means, volume, write_ome_zarr
from xvox.model.meaning import as_labels
from xvox.render.encode import encode
from xvox.scene.palette import Palette
from xvox.scene.settings import MODES
from xvox.scene.volume import VolumeLayer
from xvox.viewer.description import describe_view
from xvox.viewer.events import apply_event

PLAIN = {"size": (64, 64), "annotations": False, "shading": False}
FRONT = xvox.Camera((7.5, 99, 7.5), (7.5, 0, 7.5), (1, 0, 0), height=16)
COLORS = {1: (255, 0, 0), 900: (0, 255, 0), 70001: (0, 0, 255)}


def atlas(dtype="i4"):
    """Three slabs side by side along x, and background beside them."""
    values = np.broadcast_to(np.repeat([1, 70001, 900, 0], 4), (16, 16, 16)).astype(dtype)
    colors = {label: f"#{bytes(rgb).hex()}" for label, rgb in COLORS.items()}
    return as_labels(volume(values), {900: "putamen"}, colors)


def colors_of(picture):
    return set(map(tuple, np.asarray(picture)[..., :3].reshape(-1, 3).tolist()))


def ends_of(plot):
    note = next(line for line in plot.info["description"].splitlines() if "window " in line)
    return [float(end) for end in note.partition("window ")[2].split(" to ")]


def describe_channel(view):
    return describe_view(view._model.layout, view._model.layers)["image"]["channels"][0]


def window_of(da, *mode):
    with da.vox.render(*mode or ["mip"], **PLAIN) as view:
        return describe_channel(view)["looks"]["solid" if mode == ("dvr",) else "flat"]["window"]


def with_means(path, values):
    levels = [(values, (1, 1, 1), None)]
    while max(values.shape) > 64:
        values, factor = np.rint(block_means(values)).astype(values.dtype), 2 ** len(levels)
        levels.append((values, (factor,) * 3, ((factor - 1) / 2,) * 3))
    return write_ome_zarr(path, levels, chunks=(64, 64, 64))


def beads(shape=(128, 256, 256), count=400):
    rng = np.random.default_rng(0)
    values = rng.integers(90, 110, shape, "u2")
    values.flat[rng.choice(values.size, count, replace=False)] = np.linspace(1000, 3000, count)
    return values


@pytest.mark.slow
@pytest.mark.parametrize("mode", [mode for mode in MODES if mode not in ("slices", "lod")])
def test_a_label_image_alone_has_exactly_its_colours(mode):
    view = atlas().vox.render(mode, camera=FRONT, label_opacity=1, **PLAIN)
    expected = np.repeat([(0, 0, 0), COLORS[900], COLORS[70001], COLORS[1]], 16, axis=0)
    assert_array_equal(view.snapshot()[..., :3], np.broadcast_to(expected, (64, 64, 3)))
    assert [view.pick(column, 30).label for column in (16, 31, 32, 48)] == [900, 900, 70001, 1]
    assert view.pick(2, 30) is None
    assert view.pick(20, 30).label_name == "putamen"


@pytest.mark.slow
def test_slices_and_plots_of_a_label_image_have_only_its_colours():
    labels = atlas("f4")
    view = labels.vox.render("slices", **PLAIN | {"size": (192, 64)})
    assert colors_of(view.snapshot()) == {(0, 0, 0), (40, 40, 40), *COLORS.values()}
    plot = labels.vox.plot()
    assert colors_of(plot) > set(COLORS.values())
    assert "window" not in plot.info["description"]


def test_labels_with_a_window_are_values_that_are_not_blended():
    view = atlas().vox.render("mip", camera=FRONT, **PLAIN)
    view.snapshot()
    view.update(window=(900, 1800))
    assert set(view.snapshot()[..., 0].ravel().tolist()) == {0, 128, 255}
    view.update(**json.loads(json.dumps(view.state)) | {"window": None})
    assert colors_of(view.snapshot()) > set(COLORS.values())


@pytest.mark.parametrize("norm16", [True, False])
def test_the_texels_of_a_long_colour_table_are_exact(norm16):
    table = {
        "colors": [{"label-value": n, "rgba": [n % 256, n // 256, 0, 255]} for n in range(1791)]
    }
    palette, labels = Palette(table), np.resize(np.arange(1791), (66, 66, 66))
    texels, encoding = encode(palette.entries(labels), palette.window, norm16)
    entries = np.rint(
        encoding.offset + texels.astype(float) / (65535 if norm16 else 1) * encoding.scale
    )
    colors = palette.transfer(1).colors[entries.astype(int)].astype(int)
    assert_array_equal(colors[..., 0] + 256 * colors[..., 1], labels)


def test_what_is_computed_from_labels_is_drawn_as_values():
    picture = (atlas() * 0.5).vox.render("mip", **PLAIN).snapshot()
    assert not np.ptp(picture[..., :3], axis=-1).any()


@pytest.mark.slow
def test_masks_in_several_channels_have_a_colour_each():
    values = np.zeros((2, 16, 16, 16), "u1")
    values[0, ..., :8] = values[1, ..., 8:] = 1
    da = xvox.create_voxeldata(values, dims=("channel", *"kji"), spacing=(1, 1, 1))
    picture = as_labels(da, None, None).vox.render("mip", camera=FRONT, **PLAIN).snapshot()
    assert len(colors_of(picture)) == 2
    assert picture[..., :3].max(axis=-1).min() == 255


@pytest.mark.slow
@pytest.mark.parametrize("lazy", [False, True])
def test_fractional_labels_are_refused(lazy):
    values = np.zeros((130, 130, 130), "f4")
    values[65, 1, 1] = 2.99995
    image, labels = volume(values), volume(values).chunk(65) if lazy else volume(values)
    view = volume(np.ones((4, 4, 4))).vox.render(**PLAIN)
    for draw in (image.vox.plot, image.vox.render, view.update):
        with pytest.raises(ValueError, match="labels needs whole numbers"):
            draw(labels=labels)
    assert view.pick(32, 32).label is None


@pytest.mark.parametrize("dtype", [bool, "u1"])
def test_a_thin_mask_shows_in_coarse_levels(dtype):
    values = np.zeros((130, 130, 130), dtype)
    values[5, :, 65] = 1
    options = PLAIN | {"camera": xvox.Camera((999, 65.5, 63.5), (0, 65.5, 63.5), (0, 1, 0), 257)}
    blank = volume(np.zeros(values.shape, "u1"))
    for view in (
        blank.vox.render(labels=volume(values), **options),
        as_labels(volume(values), None, None).vox.render(**options),
    ):
        assert (view.snapshot()[..., 0] > 100).sum() > 30
        assert view.stats["levels_drawn"] == [2]


def test_the_stored_means_of_an_unmarked_atlas_are_not_drawn_as_labels(tmp_path):
    values = np.full((8, 256, 256), 10, "u1")
    values[..., 129:] = 30
    stored = xvox.open(with_means(tmp_path / "a.zarr", values))
    pictures = [
        stored.vox.render("slices", labels=labels, window=(500, 1), **PLAIN).snapshot()
        for labels in (stored, stored.compute())
    ]
    assert_array_equal(*pictures)


@pytest.mark.parametrize("stored", [False, True])
def test_rare_beads_set_the_window_and_the_histogram(tmp_path, stored):
    da = xvox.open(with_means(tmp_path / "a.zarr", beads())) if stored else volume(beads())
    with da.vox.render("mip", **PLAIN) as view:
        channel = describe_channel(view)
    assert 2700 < channel["looks"]["flat"]["window"][1] <= 3000
    assert any(channel["histogram"]["counts"][64:])


@pytest.mark.parametrize(("shape", "stored"), [((128, 256, 256), False), ((32, 512, 512), True)])
def test_rare_beads_set_the_window_of_a_plot(tmp_path, shape, stored):
    values = beads(shape)
    da = xvox.open(with_means(tmp_path / "a.zarr", values)) if stored else volume(values)
    assert 2500 < ends_of(da.vox.plot(panel_size=160))[1] <= 3000


def test_dim_beads_show_in_a_default_volume_rendering_and_stay_when_the_window_moves():
    values = beads((16, 16, 16), 0)
    values[3:5, 7:9, 3:5], values[11:13, 7:9, 11:13] = 800, 3000
    view = volume(values).vox.render(camera=FRONT, **PLAIN)
    picture = view.snapshot()[..., 0]
    assert (picture[48, 48] > 25, picture[16, 16] > 200, picture[32, 32]) == (True, True, 0)
    apply_event(
        view._model, {"kind": "look", "channel": 0, "name": "window", "value": [1545, 2910]}
    )
    assert_allclose(view.snapshot()[..., 0], picture, atol=1)


def test_a_hot_pixel_under_the_crosshair_does_not_darken_a_plot():
    values = beads((15, 15, 15), 0)
    values[7, 7, 7] = 65535
    assert ends_of(volume(values).vox.plot()) == [90, 109]


def test_the_sample_is_bounded_and_a_failure_to_read_it_leaves_a_picture(server):
    with_means(server.root / "a.zarr", beads())
    da = xvox.open(f"{server.url}/a.zarr", storage_options={"retries": 0})
    window_of(da)
    assert 0 < sum("s0/c" in path for path in server.requests) <= 16
    server.fault = lambda request: web.Response(status=500) if "s0/c" in request.path else None
    assert da.vox.render("mip", **PLAIN).snapshot()[..., 0].any()


@pytest.mark.parametrize("fill", [-2000, np.nan])
def test_padding_and_nan_set_no_window(fill):
    inner = np.random.default_rng(0).uniform(0, 100, (80, 20, 20))
    da = volume(np.pad(inner, 6, constant_values=fill)).assign_attrs(padding_range=[-2000, -2000])
    assert_allclose(window_of(da), (0, 100), atol=1)
    assert_allclose(ends_of(da.vox.plot()), (0, 100), atol=1)


def test_derived_levels_do_not_blend_padding_into_the_image():
    inner = np.random.default_rng(0).uniform(50, 100, (70, 20, 20))
    da = volume(np.pad(inner, 5, constant_values=-2000)).assign_attrs(padding_range=[-2000, -2000])
    coarse = VolumeLayer(da).get_pyramid(0, 0).read_coarsest()
    assert coarse.shape != da.shape
    assert ((coarse == -2000) | (coarse >= 50)).all()


def test_a_single_pose_with_missing_slices_is_drawn_like_no_pose():
    whole = np.full((1, 16, 16, 16), 900)
    posed = xvox.create_voxeldata(whole, dims=("pose", *"kji"), voxel_to_world=np.eye(4)[None])
    gapped = posed.isel(k=[0, 1, 2, 13, 14, 15]).vox.as_labels()
    plots = [da.vox.plot((8, 8, 8)) for da in (gapped, gapped.isel(pose=0))]
    assert "resampled to one regular grid" in plots[0].info["description"]
    assert_array_equal(*plots)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::xvox.XvoxWarning")
@pytest.mark.parametrize("doubt", ["assumed", "conflicting"])
def test_doubt_of_the_image_or_its_labels_is_written_in_red(tmp_path, doubt):
    values, path = np.ones((4, 4, 4), "u1"), tmp_path / "a.hdr"
    if doubt == "assumed":
        image = nibabel.AnalyzeImage(values, np.eye(4))
    else:
        image = nibabel.Nifti1Pair(values, np.eye(4))
        image.set_qform(np.diag([-1, 1, 1, 1]), 1, update_affine=False)
    nibabel.save(image, path)
    doubtful, sure = xvox.open(path), volume(values)
    for da, labels, note in [(doubtful, None, doubt), (sure, doubtful, f"of labels {doubt}")]:
        assert f"orientation {note}" in da.vox.plot(labels=labels).info["description"]
        view = da.vox.render(labels=labels, size=(400, 400))
        overlay = view._model.annotate(view._model.layout)
        assert f"orientation {note}" in [shape.get("text") for shape in overlay]
        corner = view.snapshot()[:20, :100].astype(int)
        assert (corner[..., 0] - corner[..., 1]).max() > 100
