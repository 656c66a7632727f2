"""Each mode against a closed formula or the NumPy raymarcher; clipping, jitter and picking."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.ndimage import gaussian_filter

import xvox
from support.raymarch import project, raymarch, rays
from support.volumes import STORAGES, affine, dense_world, numbered, restored, volume

SIZE = (96, 80)
PLAIN = {"size": SIZE, "annotations": False, "shading": False}
TILTED = affine(spacing=(1.5, 0.8, -1.0), degrees=(25, -12, 18), shear=0.3)
MIDDLE = (TILTED @ [20, 35, 33, 1])[:3]
CAMERAS = {
    "orthographic": xvox.Camera(MIDDLE + np.array([90, 200, -150]), MIDDLE, (1, 0, 0), height=90),
    "perspective": xvox.Camera(MIDDLE + np.array([-60, 90, 110]), MIDDLE, (0, 1, 0), fov=35),
}
NOISE = gaussian_filter(np.random.default_rng(1).normal(size=(40, 70, 66)), 3)
CLOUDS = (NOISE - NOISE.min()) / np.ptp(NOISE)


def grey(da, *mode, **options):
    with da.vox.render(*mode, **PLAIN | options) as view:
        return view.snapshot()[..., 0].astype(float)


def ball(radius=20):
    """Each value is the depth under the surface of a ball around MIDDLE."""
    distance = np.linalg.norm(dense_world(CLOUDS.shape, TILTED) - MIDDLE, axis=-1)
    return volume(radius - distance, TILTED)


@pytest.mark.slow
@pytest.mark.parametrize("camera", CAMERAS)
@pytest.mark.parametrize("mode", ["minip", "mean"])
def test_projections_agree_with_the_raymarcher(mode, camera):
    options = {"mode": mode, "camera": CAMERAS[camera], "window": (0.4, 0.6)}
    expected = raymarch(CLOUDS, TILTED, size=SIZE, **options)
    assert expected.std() > 15
    assert_allclose(grey(volume(CLOUDS, TILTED), **options), expected, atol=1)


@pytest.mark.parametrize("mode", ["dvr", "mip", "mean"])
def test_clipping_agrees_with_the_raymarcher(mode):
    options = {"mode": mode, "camera": CAMERAS["perspective"], "window": (0.5, 0.6)}
    options["opacity"] = [(0.3, 0), (1, 0.2)]
    z, _, x = MIDDLE
    plane = MIDDLE, np.array([0.3, -1, 0.2])
    faces = [((z - 9, 0, 0), (1, 0, 0)), ((z + 14, 0, 0), (-1, 0, 0)), ((0, 0, x), (0, 0, -1))]
    expected = raymarch(CLOUDS, TILTED, size=SIZE, clip=np.array([plane, *faces]), **options)
    box = {"z": (z + 14, z - 9), "x": (None, x)}
    assert 0.02 < (expected > 5).mean() < 0.3
    assert_allclose(grey(volume(CLOUDS, TILTED), clip=[box, plane], **options), expected, atol=2)


@pytest.mark.slow
@pytest.mark.parametrize("camera", CAMERAS)
def test_an_isosurface_is_the_sphere_of_its_threshold(camera):
    origins, directions = rays(CAMERAS[camera], SIZE)
    miss = np.linalg.norm(np.cross(MIDDLE[::-1] - origins, directions), axis=-1)
    picture = grey(ball(), "iso", camera=CAMERAS[camera], window=(0, 40), threshold=5)
    assert (picture[miss < 14.9] == 255).all()
    assert (picture[miss > 15.1] == 0).all()


def test_an_isosurface_is_lit_by_its_normal_in_the_world():
    camera = xvox.Camera(MIDDLE + np.array([0, 99, 0]), MIDDLE, (1, 0, 0), height=40)
    picture = grey(ball(), "iso", camera=camera, window=(0, 40), threshold=5, shading=True)
    right, down = np.meshgrid(*((np.arange(n) - (n - 1) / 2) / 30 for n in SIZE))
    inside = np.hypot(right, down) < 0.9
    normal = np.stack([right, -down, -np.sqrt((1 - right**2 - down**2).clip(0))], -1)[inside]
    diffuse = 0.25 + 0.75 * np.abs(normal @ (-0.32, 0.48, -0.8168))
    glint = 0.2 * np.abs(normal @ (-0.168, 0.252, -0.953)) ** 32
    assert_allclose(picture[inside], (255 * (0.85 * diffuse + glint)).clip(max=255), atol=3)


@pytest.mark.parametrize(("level", "color"), [(0, (255, 64, 64)), (1, (118, 255, 64))])
def test_level_colouring_is_emission_in_the_levels_colour(level, color):
    fog = volume(np.ones((70, 70, 70), np.uint8))
    options = {"window": (0.5, 1), "opacity": [(0, 0.01)], "camera": "left", "level": level}
    picture = fog.vox.render("lod", **PLAIN | options).snapshot()
    assert_allclose(picture[40, 48, :3], np.multiply(color, 1 - 0.99**70), atol=1)


@pytest.mark.slow
@pytest.mark.parametrize("storage", STORAGES[::13])
def test_slices_are_world_planes_through_one_point_however_the_voxels_lie(storage):
    slope = np.array([1.5, -1.0, 2.0])
    field = (dense_world(CLOUDS.shape, TILTED) - MIDDLE) @ slope
    da, position = volume(*restored(field, TILTED, *storage)), MIDDLE + np.array([2, -3, 1])
    options = {"size": (123, 41), "position": position, "zoom": 8, "window": (0, 102)}
    view = da.vox.render("slices", **PLAIN | options)
    picture = view.snapshot()[..., 0]
    pixel = view._model.layout.panels[0].scene.projection.pixel
    across, down = np.meshgrid(*[np.arange(-20, 21) * pixel] * 2)
    z, y, x = np.eye(3)
    # Axial and coronal have the subject's left on the right; sagittal has the nose on the left.
    for n, (right, up) in enumerate([(-x, y), (-x, z), (-y, z)]):
        points = position - MIDDLE + across[..., None] * right - down[..., None] * up
        expected = 255 * (points @ slope / 102 + 0.5)
        assert np.ptp(expected) > 50
        assert_allclose(picture[:, 41 * n + 1 : 41 * n + 41], expected[:, 1:], atol=1)


def test_slices_stand_beside_the_volume():
    da, options = volume(CLOUDS, TILTED), {"window": (0.5, 0.6), "camera": "left"}
    four = grey(da, "mip", slices=True, size=(160, 160), **options)
    assert_array_equal(four[81:, 81:], grey(da, "mip", size=(80, 80), **options)[1:, 1:])
    assert_array_equal(four[:80], grey(da, "slices", size=(160, 160), **options)[:80])


def test_jittered_passes_remove_the_rings_of_a_sharp_opacity_curve():
    options = {"camera": CAMERAS["orthographic"], "window": (10, 20)}
    options["opacity"] = [(0.2, 0), (0.2, 0.5), (0.23, 0.5), (0.23, 0)]
    truth = raymarch(ball().values, TILTED, size=SIZE, step_in_voxels=0.05, **options)
    view = ball().vox.render(**PLAIN | options)
    once, often = (np.abs(view.snapshot(n)[..., 0] - truth)[truth > 5].mean() for n in (1, 16))
    assert often < once / 2
    assert_array_equal(view.snapshot(16), view.snapshot(16))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["dvr", "mip", "minip", "mean", "iso"])
def test_nan_is_transparent(mode):
    values = CLOUDS[:20, :30, :20].astype(np.float32)
    hidden = np.pad(values, [(0, 0), (7, 7), (0, 0)], constant_values=np.nan)
    camera = xvox.Camera((9.5, 99, 9.5), (9.5, 0, 9.5), (1, 0, 0), height=20)
    options = {"camera": camera, "size": (20, 20), "window": (0.5, 0.6), "background": "red"}
    options["opacity"] = [(0, 0.1), (1, 0.02)]
    assert_allclose(
        grey(volume(hidden), mode, **options), grey(volume(values), mode, **options), atol=1
    )
    assert (grey(volume(hidden * np.nan), mode, **options) == 255).all()


@pytest.mark.slow
@pytest.mark.parametrize("camera", CAMERAS)
@pytest.mark.parametrize("mode", ["dvr", "mip", "iso"])
def test_pick_gives_the_place_and_value_of_a_known_voxel(mode, camera):
    values = np.zeros(CLOUDS.shape, np.int16)
    values[12, 50, 64] = 1234
    place = (TILTED @ [12, 50, 64, 1])[:3]
    options = {"camera": CAMERAS[camera], "window": (500, 1000), "size": (300, 300)}
    view = volume(values, TILTED).vox.render(mode, threshold=200, **PLAIN | options)
    found = view.pick(*np.rint(project(place, CAMERAS[camera], (300, 300))))
    assert (found.value, found.label) == (1234, None)
    assert_allclose(found.position, place)
    assert view.pick(150, 150) is None
    with pytest.raises(IndexError, match="outside"):
        view.pick(300, 0)


@pytest.mark.slow
def test_pick_on_a_slice_gives_the_voxel_at_the_position():
    da = volume(numbered((9, 10, 11)), TILTED)
    place = (TILTED @ [3, 7, 2, 1])[:3]
    view = da.vox.render("slices", position=place, zoom=2, size=(153, 51))
    assert [view.pick(column, 25).value for column in (25, 76, 127)] == [da.values[3, 7, 2]] * 3


@pytest.mark.parametrize(
    ("preset", "seen", "unseen"),
    [("bone", 900, 40), ("soft-tissue", 60, -1000), ("lung", -600, -1000), ("vessels", 350, 40)],
)
def test_a_ct_preset_shows_its_tissue(preset, seen, unseen):
    blocks = (volume(np.full((30, 30, 30), hounsfield, np.int16)) for hounsfield in (seen, unseen))
    bright, dark = (grey(block, preset=preset).max() for block in blocks)
    assert bright > 40
    assert dark == 0
