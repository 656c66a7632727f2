"""Volumes laid over an image, each on its own grid, against the NumPy raymarcher."""

import cmap
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import xvox
from support.raymarch import Solid, centroid, mix_solids, points_along, project
from support.thresholds import FIRST_VALUES, assert_thresholds_hold, render_thresholds
from support.volumes import affine, dense_world, volume
from xvox.render.device import NORM16, get_device

SIZE = (40, 32)
PLAIN = {"size": SIZE, "annotations": False, "shading": False}
AIM = ((30, 70, -45), (0, 0, 0), (1, 0, 0))
CAMERAS = [xvox.Camera(*AIM, height=60), xvox.Camera(*AIM, fov=40)]
DEPTHS = np.arange(35, 145, 0.125)
# Each frame's name, the signs that turn RAS (z, y, x) into it, its unit, and that unit per mm.
FRAMES = [("RAS", (1, 1, 1), "mm", 1), ("LPS", (1, -1, -1), "um", 1000)]


def blob(shape, spacing, degrees, centre, width):
    """A Gaussian that peaks at 1, on a grid around it that cuts off its tails."""
    matrix = affine(spacing, (0, 0, 0), degrees)
    matrix[:3, 3] = centre - matrix[:3, :3] @ (np.array(shape) - 1) / 2 + (1, -2, 1.5)
    squared = ((dense_world(shape, matrix) - centre) ** 2).sum(axis=-1)
    return np.exp(-squared / 2 / width**2).astype("f4"), matrix


IMAGE = Solid(*blob((30, 70, 26), (1, 0.5, 1.25), (0, 0, 0), (0, 0, 0), 9), (1, 1, 1), None)
FIRST = Solid(*blob((14, 12, 13), (2, 2, 2), (25, -10, 40), (6, 8, -9), 6), (1, 0, 0), None)
SECOND = Solid(*blob((70, 9, 24), (0.4, 2.5, 1), (-30, 5, 0), (-7, -12, 14), 5), (0, 0, 1), None)


def fade(solid, peak):
    return solid._replace(alpha=lambda values: peak * values)


def as_overlay(solid, frame=FRAMES[0], **options):
    world, signs, units, per_mm = frame
    matrix = np.diag([*np.multiply(signs, per_mm), 1]) @ solid.matrix
    array = volume(solid.values, matrix, world, units=units)
    flat = [tuple(map(float, solid.color))] * 2
    return xvox.Overlay(array, **{"cmap": flat, "vmin": 0, "vmax": 1} | options)


def render(mode="dvr", **options):
    image = volume(IMAGE.values, IMAGE.matrix, units="mm")
    return image.vox.render(mode, **PLAIN | {"vmin": 0, "vmax": 1} | options)


def assert_alike(picture, truth):
    """The twin takes finer steps, so single pixels on a box's edge may differ."""
    error = np.abs(picture[..., :3] - truth)
    assert truth.max() > 100
    assert error[truth.any(axis=-1)].mean() < 1
    assert np.percentile(error, 99) < 4


@pytest.mark.slow
@pytest.mark.parametrize("camera", CAMERAS)
@pytest.mark.parametrize("frame", FRAMES)
def test_volumes_on_other_grids_and_in_other_frames_mix_at_their_true_depths(camera, frame):
    overlays = [
        as_overlay(FIRST, frame, opacity=[(0, 0), (1, 0.3)]),
        as_overlay(SECOND, opacity=[(0, 0), (1, 0.1)]),
    ]
    look = {"cmap": ["white"] * 2, "opacity": [(0, 0), (1, 0.03)], "camera": camera}
    view = render(overlays=overlays, **look)
    picture = view.snapshot()
    solids = [fade(IMAGE, 0.03), fade(FIRST, 0.3), fade(SECOND, 0.1)]
    assert_alike(picture, mix_solids(solids, camera, SIZE, DEPTHS))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["dvr", "mip", "iso"])
def test_skipping_changes_no_pixel(mode):
    overlays = [as_overlay(solid, threshold=0.4, opacity=0.5) for solid in (FIRST, SECOND)]
    pictures = []
    for skipping in (True, False):
        view = render(mode, overlays=overlays, camera=CAMERAS[0], threshold=0.8)
        with view._model.lease.acquire(view._model.layout) as renderer:
            renderer.marcher.skipping = skipping
        pictures.append(view.snapshot())
    assert np.ptp(pictures[0][..., :3].astype(int), axis=-1).max() > 100
    assert_array_equal(*pictures)


@pytest.mark.slow
@pytest.mark.parametrize("frame", FRAMES)
def test_a_projection_lays_each_overlays_maximum_over_the_images(frame):
    overlay = as_overlay(FIRST, frame, opacity=[(0, 0), (1, 0.9)])
    points = points_along(CAMERAS[0], SIZE, DEPTHS)
    grey, alpha = (np.nan_to_num(solid.sample(points)).max(axis=0) for solid in (IMAGE, FIRST))
    truth = grey[..., None] * (1 - 0.9 * alpha[..., None]) + 0.9 * alpha[..., None] * FIRST.color
    assert_alike(render("mip", overlays=[overlay], camera=CAMERAS[0]).snapshot(), 255 * truth)


@pytest.mark.slow
@pytest.mark.parametrize("frame", FRAMES)
@pytest.mark.parametrize(("convention", "side"), [("radiological", -1), ("neurological", 1)])
def test_a_slice_lays_overlays_over_the_image_by_their_alpha(frame, convention, side):
    overlays = [as_overlay(FIRST, frame, opacity=[(0, 0), (1, 0.9)])]
    where = {"plane": "axial", "position": (5, 2, -3), "zoom": 1.2, "convention": convention}
    view = render("slices", overlays=overlays, **where)
    # Front is up. Seen from above, the subject's right is on the right.
    pixel = view._model.layout.panels[0].pixel
    camera = xvox.Camera((5, 2, -3), (5 - side, 2, -3), (0, 1, 0), height=SIZE[1] * pixel)
    points = points_along(camera, SIZE, [0])[0]
    grey, value = (np.nan_to_num(solid.sample(points))[..., None] for solid in (IMAGE, FIRST))
    truth = 255 * (grey * (1 - 0.9 * value) + 0.9 * value * FIRST.color)
    assert_allclose(view.snapshot()[..., :3], truth, atol=2)


def stripes(*values):
    """Each value fills 4 mm along x."""
    return volume(np.broadcast_to(np.repeat(np.float32(values), 4), (4, 4, 4 * len(values))))


def read_stripes(image, mode="slices", **options):
    count = image.sizes["i"] // 4
    where = {"convention": "neurological", "camera": "+z", "size": (32 * count, 32)}
    where |= {"plane": "z"} if mode == "slices" else {}
    view = image.vox.render(mode, **PLAIN | where | {"vmin": 0, "vmax": 1} | options)
    return view.snapshot()[16, 16::32, :3]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["slices", "mip"])
def test_a_signed_map_keeps_its_colours_over_bright_anatomy(mode):
    values = (-6, -3, -1, np.nan, 2, 6)
    overlay = xvox.Overlay(stripes(*values), threshold=2, vmax=6)
    truth = cmap.Colormap("colorbrewer:RdBu_r")(np.array(values) / 12 + 0.5)[:, :3] * 255
    truth[2:4] = 255
    assert_allclose(read_stripes(stripes(*[1] * 6), mode, overlays=[overlay]), truth, atol=2)


@pytest.mark.parametrize("first", FIRST_VALUES)
def test_a_value_at_the_threshold_is_shown_and_one_just_below_it_is_not(first):
    assert_thresholds_hold(render_thresholds(first).snapshot())


@pytest.mark.parametrize("threshold", np.linspace(1.1, 5.3, 6, dtype="f4").tolist())
def test_a_region_at_the_threshold_is_not_skipped(threshold):
    values = stripes(-300.1, 0, threshold, threshold, threshold, 0)
    overlay = xvox.Overlay(values, threshold=threshold, vmax=6, cmap=["red", "red"], opacity=1.0)
    assert read_stripes(stripes(*[0] * 6), "dvr", overlays=overlay)[3].tolist() == [255, 0, 0]


def test_a_bare_signed_array_is_centred_on_0():
    low, zero, high = read_stripes(stripes(0, 0, 0), overlays=[stripes(-4, 0, 8)]).astype(int)
    truth = cmap.Colormap("colorbrewer:RdBu_r")(np.array([0.25, 1]))[:, :3] * 255
    assert_allclose([low, high], truth, atol=2)
    assert not zero.any()


@pytest.mark.slow
def test_one_tail_of_a_map_does_not_show_the_other():
    values, black = stripes(-7, -1, 1, 7), stripes(0, 0, 0, 0)
    for ends, shown in [((3, 8), 3), ((-8, -3), 0)]:
        overlay = xvox.Overlay(values, threshold=3, vmin=ends[0], vmax=ends[1], cmap="autumn")
        for mode in ("slices", "mip", "dvr"):
            found = read_stripes(black, mode, overlays=[overlay])
            assert np.flatnonzero(found.any(axis=1)).tolist() == [shown]


@pytest.mark.parametrize("options", [{"vmin": -3, "vmax": 8}, {"gamma": 0.5}, {"gamma": 2}])
def test_the_default_colours_tell_the_sign_in_any_window(options):
    overlay = xvox.Overlay(stripes(-8, -2, 2, 8), threshold=1, **options)
    red, _, blue = read_stripes(stripes(0, 0, 0, 0), overlays=[overlay]).T
    assert (red > blue).tolist() == [False, False, True, True]


def test_a_slice_shows_the_whole_of_a_voxel_that_just_passes_the_threshold():
    coarse = volume(np.float32([[[-8, 3, 0, 8.1]]]), affine((4, 4, 4), (1.5, 1.5, 1.5)))
    overlay = xvox.Overlay(coarse, threshold=3, vmin=3, vmax=8, cmap=["red"] * 2)
    options = {"plane": "z", "convention": "neurological", "size": (128, 32), "vmin": 0, "vmax": 1}
    view = stripes(0, 0, 0, 0).vox.render("slices", overlays=overlay, **PLAIN | options)
    is_red = view.snapshot()[16, :, 0] == 255
    assert is_red[36:62].all()
    assert not is_red[:32].any()
    assert not is_red[66:92].any()


def test_in_3_d_a_cluster_has_the_colour_of_its_values_and_not_of_its_threshold():
    values = np.pad(np.full((4, 4, 4), 8.0), 3)
    overlay = xvox.Overlay(volume(values, affine((4, 4, 4), (0, 0, 0))), threshold=3, cmap="gray")
    view = volume(np.zeros((40, 40, 40))).vox.render(
        overlays=overlay, camera="+z", opacity=[(0, 0)], **PLAIN
    )
    assert view.snapshot()[16, 20, 0] > 255 * 7 / 8


@pytest.mark.parametrize("options", [{"threshold": 4}, {"vmin": 4}])
def test_a_cut_off_overlay_reaches_up_to_its_peak(options):
    values = np.random.default_rng(0).uniform(0, 3, (20, 20, 20))
    values[3, 4, 5] = 9.75
    view = stripes(0).vox.render(overlays=xvox.Overlay(volume(values), **options))
    assert view._model.layers.overlays[0].style.window.high == pytest.approx(9.75)


def test_vmin_vmax_and_gamma_shape_the_image():
    greys = read_stripes(stripes(1, 3, 6, 12), vmin=2, vmax=10, gamma=0.5)[:, 0]
    assert_allclose(greys, 255 * np.sqrt([0, 1 / 8, 1 / 2, 1]), atol=1)


@pytest.mark.slow
def test_eight_overlays_each_show_in_their_place():
    colors = [(n & 1, n >> 1 & 1, n >> 2) for n in range(1, 8)] + [(1, 0.6, 0)]
    overlays = [
        xvox.Overlay(stripes(*np.eye(8)[n]), cmap=[tuple(map(float, color))] * 2, threshold=0.5)
        for n, color in enumerate(colors)
    ]
    for mode in ("slices", "dvr"):
        found = read_stripes(stripes(*[0] * 8), mode, overlays=overlays)
        assert_allclose(found, 255 * np.array(colors), atol=2)


@pytest.mark.slow
def test_a_named_camera_frames_a_layer_that_reaches_beyond_the_image():
    rod = volume(np.ones((8, 8, 100), bool), affine((1, 1, 1), (0, 0, 0)))
    picture = render(overlays=[rod], camera="anterior", opacity=[(0, 0)]).snapshot()
    lit = np.flatnonzero(picture[..., 0].any(axis=0))
    assert 0 < lit[0] < 4
    assert len(lit) > 0.7 * SIZE[0]


@pytest.mark.slow
def test_an_overlay_shows_in_front_of_an_isosurface_and_not_behind_it():
    def redness(centre):
        ball = Solid(*blob((9, 9, 9), (1, 1, 1), (0, 0, 0), centre, 2), (1, 0, 0), None)
        view = render("iso", overlays=[as_overlay(ball, threshold=0.5)], camera=CAMERAS[0])
        picture = view.snapshot().astype(int)
        return picture[..., :1] - picture[..., 1:2]

    before = 0.18 * np.array(AIM[0]) + (3, 0, 0)
    assert_allclose(centroid(redness(before)), project(before, CAMERAS[0], SIZE), atol=0.5)
    assert not redness(-before).any()


def series(values, times, units="s"):
    frames = xr.concat([stripes(value) for value in values], "time")
    return frames.assign_coords(time=("time", np.array(times, float), {"units": units}))


def test_an_overlay_shows_its_latest_volume_by_its_own_clock():
    image = series([0] * 6, range(6))
    slow = series([0.2, 0.6], [1000, 3000], "ms")
    overlay = xvox.Overlay(slow, cmap="gray", vmin=0, vmax=1, opacity=1)
    found = [read_stripes(image, overlays=[overlay], time=time)[0, 0] for time in range(5)]
    assert found == [0, 51, 51, 153, 153]
    assert read_stripes(stripes(0), overlays=[overlay], time=1)[0, 0] == 153
    # These are the same two volumes, stamped at their middles.
    slow = series([0.2, 0.6], [2, 4])
    slow["time"].attrs |= {"volume_acquisition_reference": "center"}
    slow["time"].attrs |= {"volume_acquisition_duration": 2}
    overlay = xvox.Overlay(slow, cmap="gray", vmin=0, vmax=1, opacity=1)
    assert [read_stripes(image, overlays=[overlay], time=n)[0, 0] for n in range(5)] == found


@pytest.mark.slow
def test_a_pick_gives_every_layers_value():
    zmap = volume(np.full((1, 1, 2), (5, -7), "f4"), affine((4, 4, 4), (1.5, 1.5, 1.5)))
    view = stripes(10, 20, 30).vox.render(
        "slices", overlays=[zmap.rename("z"), stripes(1, 2, 3)], plane="z", size=(96, 32)
    )
    # The view is radiological, so x falls to the right.
    picks = [view.pick(column, 16) for column in (80, 48, 16)]
    assert [pick.value for pick in picks] == [10, 20, 30]
    assert [pick.overlays for pick in picks] == [
        {"z": z, "overlay 2": other} for z, other in [(5, 1), (-7, 2), (None, 3)]
    ]


@pytest.mark.slow
def test_changing_a_layer_keeps_the_bricks_of_the_others():
    first, second = as_overlay(FIRST), as_overlay(SECOND)
    view = render("mip", camera=CAMERAS[0])
    mask = volume(np.ones((4, 4, 4), bool))
    recoloured = xvox.Overlay(first.array, cmap="viridis", threshold=0.5)

    def count_loads(**changes):
        before = view.stats["loaded_bricks"]
        view.update(**changes)
        view.snapshot()
        return view.stats["loaded_bricks"] - before

    count_loads()
    assert count_loads(overlays=[first]) == 1
    assert count_loads(labels=mask) == 1
    assert count_loads(overlays=[second, first]) == 1
    # Half floats are rounded for a window, so there the layer with a new one loads its brick again.
    own_bricks = 0 if NORM16 in get_device().features else 1
    assert count_loads(overlays=[recoloured, second]) == own_bricks
    assert count_loads(labels=None) == 0
    fresh = render("mip", camera=CAMERAS[0], overlays=[recoloured, second])
    assert_allclose(view.snapshot(), fresh.snapshot(), atol=1)


def test_a_growing_atlas_keeps_the_bricks_in_all_its_slots():
    image = xvox.phantom(130).compute()
    options = PLAIN | {"level": 0, "camera": "anterior"}
    overlay = xvox.Overlay(image[:9], threshold=1)
    view = image.vox.render(**options)
    view.snapshot()
    slots = view.stats["atlas_slots"]
    view.update(overlays=overlay)
    assert_allclose(
        view.snapshot(), image.vox.render(overlays=overlay, **options).snapshot(), atol=1
    )
    assert view.stats["atlas_slots"] > slots


def test_slices_of_a_lazy_array_compute_only_the_chunks_under_them():
    values = np.random.default_rng(0).random((80, 80, 80))
    lazy, computed = volume(values).chunk(16), set()

    def negate(block, block_id=None):
        computed.add(block_id)
        return -block

    lazy = lazy.copy(data=lazy.data.map_blocks(negate, meta=values[:0, :0, :0]))
    options = {"position": (40, 8, 72), "size": (120, 120), "annotations": False}
    view = lazy.vox.render("slices", **options)
    view.snapshot()
    assert computed == {at for at in np.ndindex(5, 5, 5) if at[0] == 2 or at[1] == 0 or at[2] == 4}
    view.update(vmin=-1, vmax=0)
    loaded = volume(-values).vox.render("slices", vmin=-1, vmax=0, **options)
    assert_allclose(view.snapshot(), loaded.snapshot(), atol=1)


@pytest.mark.parametrize(
    ("layer", "error", "message"),
    [
        ([stripes(1)] * 9, ValueError, "at most 8 layers, not 9"),
        ([stripes(1), np.ones((2, 2, 2))], TypeError, "Layer 2 of overlays is a ndarray"),
        (stripes(1).expand_dims(channel=2).rename("a"), ValueError, "'a'. It has 2 channels"),
        (series([1, 2], [50, 60]).rename("late"), ValueError, "'late'. Its times"),
        (xvox.Overlay(stripes(1), cmap="no such", name="b"), ValueError, "'b'.*no such"),
        (
            volume(np.ones((4, 4, 4)), orientation={"z": "proximal-to-distal"}).rename("limb"),
            ValueError,
            "'limb'.*proximal",
        ),
    ],
)
def test_a_wrong_layer_is_named_with_the_cause(layer, error, message):
    with pytest.raises(error, match=message):
        series([0, 0], [0, 1]).vox.render(overlays=layer)


def test_a_layer_beside_the_image_is_a_warning():
    apart = volume(np.ones((4, 4, 4)), affine((1, 1, 1), (500, 0, 0))).rename("pet")
    with pytest.warns(xvox.XvoxWarning, match="'pet' does not overlap the image.*z 499.5 to"):
        stripes(1).vox.render(overlays=[apart])
    with pytest.warns(xvox.XvoxWarning, match="'labels' does not overlap the image"):
        stripes(1).vox.render(labels=apart)


@pytest.mark.slow
def test_a_channel_that_is_an_overlay_goes_by_its_label():
    dyes = stripes(1).expand_dims(channel=["DAPI"]).rename("cells")
    view = stripes(1).vox.render("slices", overlays=dyes[0], plane="z", **PLAIN)
    assert view.pick(20, 16).overlays == {"DAPI": 1}
