"""Pictures agree with closed formulas and with an independent raymarcher."""

import cmap
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.ndimage import gaussian_filter

import xvox
from support.raymarch import raymarch
from support.volumes import affine, volume, write_nifti

SIZE = (112, 96)
PLAIN = {"size": SIZE, "annotations": False, "shading": False}
SHAPE = (70, 135, 66)  # more than one brick along every axis
TILTED = affine(spacing=(1.5, 0.8, -1.0), degrees=(25, -12, 18), shear=0.3)
MIDDLE = (TILTED @ [35, 64, 40, 1])[:3]
CAMERAS = {
    "orthographic": xvox.Camera(MIDDLE + np.array([90, 200, -150]), MIDDLE, (1, 0, 0), height=140),
    "perspective": xvox.Camera(MIDDLE + np.array([-60, 90, 110]), MIDDLE, (0, 1, 0), fov=45),
    "inside": xvox.Camera(MIDDLE, MIDDLE + np.array([1, 2, 0.5]), (1, 0, 0), fov=40),
}
OPACITY = [(0, 0), (0.3, 0), (0.7, 0.04), (1, 0.3)]
# One for the light that an early exit leaves out, and a half each for two roundings to 8 bits.
GREY_LEVELS = 2


def clouds(shape=SHAPE, sigma=3):
    noise = gaussian_filter(np.random.default_rng(1).normal(size=shape), sigma)
    return (noise - noise.min()) / np.ptp(noise)


CLOUDS = clouds()
RANGES = {
    "uint8": (0, 255),
    "uint16": (60000, 65535),
    "int8": (-128, 127),
    "int16": (-1024, 3000),
    "float32": (-2e-9, 5e-9),
    "float64": (1e12, 1e12 + 1),
    ">i4": (-(10**9), 10**9),
}


def snapshot(da, skipping=True, converged=False, **options):
    with da.vox.render(**PLAIN | options) as view:
        with view._model.lease.acquire(view._model.layout) as renderer:
            renderer.marcher.skipping, renderer.marcher.converged = skipping, converged
        return view.snapshot(), view.stats


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["dvr", "mip"])
@pytest.mark.parametrize(
    ("dtype", "camera"),
    [*((dtype, "orthographic") for dtype in RANGES), ("uint8", "perspective"), ("int16", "inside")],
)
def test_pictures_agree_with_the_numpy_raymarcher_and_with_skipping_off(mode, dtype, camera):
    low, high = RANGES[dtype]
    values = (low + CLOUDS * (high - low)).astype(dtype)
    options = {
        "mode": mode,
        "camera": CAMERAS[camera],
        "window": (low + 0.58 * (high - low), 0.3 * (high - low)),
        "opacity": OPACITY,
    }
    picture, stats = snapshot(volume(values, TILTED), **options)
    assert stats["levels_drawn"] == [0]
    expected = raymarch(values, TILTED, size=SIZE, **options)
    assert expected.std() > 15
    assert_allclose(picture[..., 0], expected, atol=GREY_LEVELS)
    assert np.abs(picture[..., 0] - expected).mean() < 0.3
    assert_array_equal(picture, snapshot(volume(values, TILTED), skipping=False, **options)[0])


def test_pictures_agree_with_the_integral_that_the_samples_stand_for():
    options = {"camera": CAMERAS["orthographic"], "window": (0.7, 0.4), "opacity": OPACITY}
    picture, _ = snapshot(volume(CLOUDS, TILTED), **options)
    expected = raymarch(CLOUDS, TILTED, size=SIZE, step_in_voxels=0.25, **options)
    assert np.abs(picture[..., 0] - expected).mean() < 0.5


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"opacity": [(0, 0.3), (0.1, 0), (1, 0)], "cmap": "gray_r"},
        {"opacity": [(0.49, 0), (0.5, 1), (0.51, 0)]},
        {"shading": True, "background": "navy"},
        {"mode": "mip", "cmap": "viridis"},
        {"memory": "4MiB"},
    ],
    ids=["dark is opaque", "thin band", "shaded", "coloured floor", "mixed levels"],
)
@pytest.mark.parametrize("camera", CAMERAS)
def test_skipping_never_changes_the_picture(options, camera):
    specks = np.zeros(SHAPE, np.uint8)
    specks[tuple(np.random.default_rng(2).integers(0, SHAPE, (300, 3)).T)] = 255
    specks[63:65, 63:65, 63:65] = specks[0, 0, 0] = specks[-1, -1, -1] = specks[20:40, 64, 30:] = (
        255
    )
    da, options = (
        volume(specks, TILTED),
        {"camera": CAMERAS[camera], "window": (100, 200)} | options,
    )
    picture, _ = snapshot(da, **options)
    assert len(np.unique(picture[..., 1])) > 3
    assert_array_equal(picture, snapshot(da, skipping=False, **options)[0])


@pytest.mark.slow
def test_skipping_follows_a_change_of_window_and_opacity():
    da, camera = volume(CLOUDS, TILTED), CAMERAS["orthographic"]
    view = da.vox.render(camera=camera, window=(2, 1), **PLAIN)
    assert not view.snapshot()[..., :3].any()
    for change in ({"window": (0.7, 0.4)}, {"opacity": [(0, 0), (0.1, 0.2)], "window": (0.7, 0.4)}):
        view.update(**change)
        assert_array_equal(
            view.snapshot(), snapshot(da, skipping=False, camera=camera, **change)[0]
        )


@pytest.mark.parametrize("shading", [False, True])
def test_no_seams_where_eight_bricks_meet(shading):
    """The same voxels, once across brick faces and once in the middle of a single brick."""
    ball = np.pad(clouds((24, 24, 24), sigma=2), 52)
    camera = xvox.Camera((64, 400, 64), (64, 64, 64), (1, 0, 0.3), height=24)
    options = {
        "camera": camera,
        "window": (0.5, 1),
        "opacity": [(0, 0), (1, 0.4)],
        "shading": shading,
    }
    across, stats = snapshot(volume(ball), **options)
    assert stats["resident_bricks"] == 9
    within, stats = snapshot(volume(ball)[40:90, 40:90, 40:90], **options)
    assert stats["resident_bricks"] == 1
    assert_allclose(across, within, atol=1)


@pytest.mark.slow
@pytest.mark.parametrize("memory", ["600kB", "4MiB", "7MiB", "64MiB"])
@pytest.mark.parametrize(("side", "thickness"), [("superior", 130 * 1.5), ("left", 150 * 0.5)])
def test_opacity_is_per_finest_spacing_whatever_the_levels(memory, side, thickness):
    fog = volume(np.ones((130, 70, 150), np.uint8), affine(spacing=(1.5, 1, 0.5)))
    options = {"window": (0.5, 1), "opacity": [(0, 0.002)], "size": (256, 256), "memory": memory}
    picture, _ = snapshot(fog, camera=side, **options)
    inside = picture[..., 0][picture[..., 0] > 0]
    assert inside.size > 10000
    assert_allclose(inside, 255 * (1 - 0.998 ** (thickness / 0.5)), atol=1)


def test_shading_follows_the_surface_in_the_world_not_in_the_grid():
    def ball(shape, matrix):
        offsets = (np.moveaxis(np.indices(shape), 0, -1) - (np.array(shape) - 1) / 2) @ matrix[
            :3, :3
        ].T
        matrix[:3, 3] = -matrix[:3, :3] @ ((np.array(shape) - 1) / 2)
        return volume(20 - np.linalg.norm(offsets, axis=-1), matrix)

    camera = xvox.Camera((0, 100, 0), (0, 0, 0), (1, 0, 0), height=36)
    options = {"camera": camera, "window": (4, 8), "shading": True, "cmap": ["white", "white"]}
    options["opacity"] = [(0, 0), (1, 0.9)]
    cubic, _ = snapshot(ball((44,) * 3, affine((1, 1, 1))), **options)
    skewed, _ = snapshot(
        ball((60, 70, 90), affine((1.3, 1, -1), degrees=(30, 9, 0), shear=0.5)), **options
    )
    assert np.abs(cubic.astype(int) - skewed).mean() < 1
    assert cubic[30, 40, 0] > cubic[66, 72, 0] + 50  # the lamp is up and to the left


def test_a_thin_lit_wall_has_no_rings():
    """Rays meet the shell's crest, where it has no gradient, at every phase of their steps."""
    radii = np.linalg.norm(np.moveaxis(np.indices((60,) * 3), 0, -1) - 29.5, axis=-1)
    shell = volume(np.exp(-(((radii - 25) / 1.5) ** 2)))
    camera = xvox.Camera((70, 130, 90), (29.5,) * 3, (1, 0, 0), height=24)
    options = {"camera": camera, "window": (0.5, 1), "shading": True, "cmap": ["white", "white"]}
    options["opacity"] = [(0.3, 0), (1, 0.9)]
    usual, converged = (snapshot(shell, converged=flag, **options)[0] for flag in (False, True))
    assert converged[..., 0].std() > 20
    assert np.abs(usual.astype(int) - converged)[..., 0].mean() < 1


@pytest.mark.parametrize("length", [20, 40, 75, 100])
def test_the_longer_steps_of_a_dim_lit_ray_leave_no_gap_and_no_overlap(length):
    fog = volume(np.ones((4, 4, length), np.uint8))
    options = {"window": (0.5, 1), "opacity": [(0, 0.05)], "cmap": ["black", "black"]}
    camera = xvox.Camera((1.5, 1.5, -9), (1.5, 1.5, 0), (1, 0, 0), height=2)
    picture, _ = snapshot(fog, camera=camera, background="white", shading=True, **options)
    assert_allclose(picture[..., 0], 255 * 0.95**length, atol=0.6)


@pytest.mark.slow
def test_dim_lit_rays_stay_near_the_converged_picture_and_skip_without_changing_it():
    options = {"camera": CAMERAS["perspective"], "window": (0.6, 0.2), "opacity": OPACITY}
    usual, unskipped, converged = (
        snapshot(volume(CLOUDS, TILTED), shading=True, **options | flags)[0][..., 0].astype(int)
        for flags in ({}, {"skipping": False}, {"converged": True})
    )
    assert_array_equal(usual, unskipped)
    assert 0 < np.abs(usual - converged)[converged > 0].mean() < 1


def ramp_picture(values, **options):
    """A row of pixels, one on the centre of each value."""
    count = len(values)
    da = volume(np.broadcast_to(values, (4, 4, count)))
    camera = xvox.Camera((1, -9, (count - 1) / 2), (1, 0, (count - 1) / 2), (1, 0, 0), height=1)
    return snapshot(da, **{"mode": "mip", "camera": camera, "size": (count, 1)} | options)[0][0]


def test_sixteen_bits_stay_sixteen():
    greys = ramp_picture(np.arange(60000, 60101, dtype=np.uint16), window=(60050, 100))[:, 0]
    assert_allclose(greys, np.linspace(0, 255, 101), atol=0.6)


@pytest.mark.slow
def test_outliers_and_nan_cost_their_neighbours_nothing():
    values = np.array([0.2, -1e30, 0.4, np.nan, 0.6, np.inf, 0.8, -9999], np.float32)
    greys = ramp_picture(values, window=(0.5, 1))[:, 0]
    assert_allclose(greys, [51, 0, 102, 0, 153, 255, 204, 0], atol=1)


def test_bricks_are_encoded_again_for_a_window_that_needs_it():
    da = volume(np.where(CLOUDS[:30, :30, :30] > 0.6, 1e6, CLOUDS[:30, :30, :30]))
    view = da.vox.render(window=(5e5, 1e6), **PLAIN)
    view.snapshot()
    for window in [(0.5, 0.2), (5e5, 1e6)]:
        view.update(window=window)
        assert_array_equal(view.snapshot(), snapshot(da, window=window)[0])


def test_the_colour_map_colours_windowed_values():
    colors = ramp_picture(np.arange(0, 256, 5, dtype=np.uint8), window=(127.5, 255), cmap="magma")
    assert_allclose(colors, cmap.Colormap("magma")(np.arange(0, 256, 5)) * 255, atol=1.5)


def test_pictures_are_opaque_over_the_background():
    fog = volume(np.ones((10, 10, 10), bool))
    options = {"window": (0.5, 1), "opacity": [(0, 0.1)], "cmap": ["red", "red"], "camera": "left"}
    picture, _ = snapshot(fog, background="#0000ff", **options)
    clear = 255 * 0.9**10
    assert picture[0, 0].tolist() == [0, 0, 255, 255]
    assert_allclose(picture[48, 56], [255 - clear, 0, clear, 255], atol=1)


@pytest.mark.slow
def test_a_ray_sees_the_far_end_of_a_very_long_volume():
    rod = np.full((2, 2, 40000), 10, np.uint8)
    rod[:, :, -3:] = 200
    camera = xvox.Camera((0.5, 0.5, -9), (0.5, 0.5, 0), (1, 0, 0), height=2)
    options = {"mode": "mip", "camera": camera, "window": (127.5, 255), "size": (4, 4)}
    picture, stats = snapshot(volume(rod), memory="1GiB", **options)
    assert stats["levels_drawn"] == [0]
    assert (picture[..., 0] == 200).all()


@pytest.mark.slow
def test_a_ray_longer_than_the_driver_allows_is_an_error_not_a_wrong_pixel():
    rod = np.full((2, 2, 70000), 10, np.uint8)
    rod[:, :, -3:] = 200
    camera = xvox.Camera((0.5, 0.5, -9), (0.5, 0.5, 0), (1, 0, 0), height=2)
    options = {"mode": "mip", "camera": camera, "window": (127.5, 255), "size": (4, 4)}
    try:
        outcome = set(snapshot(volume(rod), memory="2GiB", **options)[0][..., 0].ravel())
    except ValueError as error:
        outcome = str(error)
    assert outcome == {200} or "Crop the volume" in outcome


def test_a_files_window_that_would_show_nothing_gives_way_to_percentiles(tmp_path):
    values = np.indices((20, 20, 20)).sum(0).astype("f4")
    pictures = [
        snapshot(xvox.open(write_nifti(tmp_path / f"{top}.nii", values, cal_max=top)))[0]
        for top in (0, 25500, 100)
    ]
    assert (pictures[0] == pictures[1]).all()
    assert (pictures[0] != pictures[2]).any()


@pytest.mark.slow
@pytest.mark.parametrize(("length", "may_fail"), [(20000, False), (40000, True)])
def test_a_long_lit_ray_ends_on_the_far_surface_or_in_an_error(length, may_fail):
    rod = np.full((2, 2, length), 10, np.uint8)
    rod[:, :, -3:] = 200
    camera = xvox.Camera((0.5, 0.5, -9), (0.5, 0.5, 0), (1, 0, 0), height=2)
    opacity = [(0, 1e-7), (0.5, 1e-7), (0.6, 1)]
    options = {"camera": camera, "window": (127.5, 255), "size": (4, 4), "shading": True}
    try:
        darkest = snapshot(volume(rod), memory="1GiB", opacity=opacity, **options)[0].min()
    except ValueError as error:
        darkest = 255 * (may_fail and "Crop the volume" in str(error))
    assert darkest > 100
