"""What is drawn is where the camera's arithmetic puts it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xvox
from support.raymarch import centroid, project
from support.volumes import (
    STORAGES,
    affine,
    dense_world,
    restored,
    space_axes,
    volume,
    write_ome_zarr,
)

SIZE = (120, 96)
PLAIN = {"mode": "mip", "window": (0.5, 1), "size": SIZE, "annotations": False}
ALIGNED = affine(spacing=(1.5, 0.75, 1.0))
TILTED = affine(spacing=(1.5, 0.75, 1.0), degrees=(25, -12, 18), shear=0.4)


def blob(shape, matrix, position, sigma):
    """A round marker at a voxel position, and its world point."""
    point = (matrix @ [*position, 1])[:3]
    squared = ((dense_world(shape, matrix) - point) ** 2).sum(axis=-1)
    return np.exp(-squared / (2 * sigma**2)).astype(np.float32), point


def cameras(shape, matrix, height):
    middle = (matrix @ [*np.divide(shape, 2), 1])[:3]
    return [
        xvox.Camera(middle + np.multiply((0.6, 2, -1), height), middle, (1, 0, 0), height=height),
        xvox.Camera(middle + np.multiply((-1, 0.3, 1), height), middle, (0.2, 1, 0), fov=40),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("matrix", [ALIGNED, TILTED], ids=["aligned", "tilted and sheared"])
@pytest.mark.parametrize(("order", "signs"), STORAGES)
def test_a_marker_lands_in_place_for_every_storage_order(matrix, order, signs):
    shape = (20, 72, 30)
    values, point = blob(shape, matrix, (6, 61.5, 21), sigma=1.6)
    with volume(*restored(values, matrix, order, signs)).vox.render(**PLAIN) as view:
        for camera in cameras(shape, matrix, 75):
            view.update(camera=camera)
            assert_allclose(centroid(view.snapshot()), project(point, camera, SIZE), atol=0.25)


def assert_marker_in_place_at_every_level(da, point, height):
    """Each level alone under a close camera, then each as the renderer's own choice."""
    levels = da.vox.levels
    assert len(levels) == 3
    close = xvox.Camera(point + np.array([90, 300, -150]), point + 4, (1, 0, 0), height=48)
    for level in levels:
        picture = level.vox.render(camera=close, **PLAIN).snapshot()
        assert_allclose(centroid(picture), project(point, close, SIZE), atol=0.5)
    view = da.vox.render(**PLAIN)
    for number in range(3):
        camera = xvox.Camera(close.position, close.target, close.up, height=height * 2**number)
        view.update(camera=camera)
        picture = view.snapshot()
        assert view.stats["levels_drawn"] == [number]
        assert_allclose(centroid(picture), project(point, camera, SIZE), atol=0.25)


def test_a_marker_lands_in_place_at_every_derived_level():
    matrix = affine(spacing=(1, 1, -1), degrees=(25, -12, 18), shear=0.2)
    values, point = blob((131, 70, 141), matrix, (100.3, 30, 62), sigma=5)
    assert_marker_in_place_at_every_level(volume(values, matrix), point, height=120)


@pytest.mark.slow
@pytest.mark.parametrize(
    "grids",
    [
        [((131, 70, 141), 1, 0), ((65, 35, 70), 2, 0.5), ((32, 17, 35), 4, 1.5)],
        [((131, 70, 141), 1, 0), ((66, 35, 71), 2, 0), ((33, 18, 36), 4, 0)],
        [((131, 70, 141), 1, 0), ((65, 35, 70), 2.015, 0.5075), ((32, 17, 34), 4.1, 1.55)],
    ],
    ids=["averaged", "strided", "odd ratio"],
)
@pytest.mark.parametrize("cut", [np.s_[:], np.s_[::-1, 3:, :1:-1]], ids=["whole", "cut"])
def test_a_marker_lands_in_place_at_every_stored_level(tmp_path, grids, cut):
    point, levels = np.array([100.3, 30, 62]), []
    for shape, scale, shift in grids:
        matrix = affine((scale,) * 3, (shift,) * 3)
        values, _ = blob(shape, matrix, (point - shift) / scale, sigma=5)
        levels.append((values, (scale,) * 3, (shift,) * 3))
    path = write_ome_zarr(tmp_path / "a.zarr", levels, space_axes(), chunks=(48, 48, 48))
    assert_marker_in_place_at_every_level(xvox.open(path)[cut], point, height=120)


WORLDS = {
    # How a point's right, anterior and superior give its (z, y, x).
    "RAS": ("RAS", lambda r, a, s: (s, a, r)),
    "LPS": ("LPS", lambda r, a, s: (s, -a, -r)),
    "LAS, left-handed": ("LAS", lambda r, a, s: (s, a, -r)),
    "PIR": ("PIR", lambda r, a, s: (r, -s, -a)),
    "ARS, left-handed": ("ARS", lambda r, a, s: (s, r, a)),
    "quadruped": (
        {"z": "rostral-to-caudal", "y": "dorsal-to-ventral", "x": "right-to-left"},
        lambda r, a, s: (-a, -s, -r),
    ),
    "quadruped, other hand": (
        {"z": "rostral-to-caudal", "y": "dorsal-to-ventral", "x": "left-to-right"},
        lambda r, a, s: (-a, -s, r),
    ),
}
# Where a marker 9 to the left, 6 to the front and 3 up appears, as (right, up).
APPEARS = {
    "anterior": (9, 3),
    "posterior": (-9, 3),
    "superior": (-9, 6),
    "inferior": (9, 6),
    "left": (-6, 3),
    "right": (6, 3),
}


@pytest.mark.parametrize("world", WORLDS)
def test_the_subjects_left_is_on_the_correct_side(world):
    orientation, to_world = WORLDS[world]
    matrix = affine(spacing=(1, -1, 1), origin=(-15, 15, -15))
    position = np.linalg.solve(matrix, [*to_world(-9, 6, 3), 1])[:3]
    view = volume(blob((31,) * 3, matrix, position, 1.2)[0], matrix, orientation).vox.render(
        **PLAIN
    )
    for camera, expected in APPEARS.items():
        view.update(camera=camera)
        seen = (centroid(view.snapshot()) - (np.array(SIZE) - 1) / 2) * (1, -1)
        assert_allclose(seen / np.hypot(*seen), expected / np.hypot(*expected), atol=0.02)


def test_a_camera_can_be_named_by_the_arrays_own_terms():
    da = volume(blob((9, 9, 9), np.eye(4), (2, 3, 6), 1)[0], orientation=WORLDS["quadruped"][0])
    for own, human in [("rostral", "anterior"), ("dorsal", "superior")]:
        pictures = [da.vox.render(camera=name, **PLAIN).snapshot() for name in (own, human)]
        assert_array_equal(*pictures)


def test_without_anatomy_a_named_camera_is_a_convention_and_says_so():
    values = blob((9, 9, 9), np.eye(4), (2, 3, 6), 1)[0]
    with pytest.warns(xvox.XvoxWarning, match="RAS convention"):
        unknown = volume(values, orientation=None).vox.render(camera="anterior", **PLAIN)
    assert_array_equal(
        unknown.snapshot(), volume(values).vox.render(camera="anterior", **PLAIN).snapshot()
    )


def test_the_same_head_stored_left_to_right_and_back_gives_one_picture(shared):
    first, second = (
        xvox.open(shared / f"corpus/nifti/avg152T1_{order}_nifti.nii.gz")
        .vox.render(size=(200, 200))
        .snapshot()
        for order in ("LR", "RL")
    )
    assert first.std() > 20
    assert_allclose(first, second, atol=2)


def test_a_volume_far_from_the_origin_in_tiny_units_loses_no_precision():
    matrix = affine(spacing=(4e-9,) * 3, origin=(0.5, -2, 1))
    values, point = blob((30, 30, 30), matrix, (8, 20, 11), sigma=8e-9)
    camera = xvox.Camera(point + np.array([1, 2, 3]), point + 2e-8, (1, 0, 0), height=1.6e-7)
    picture = volume(values, matrix, units="m").vox.render(camera=camera, **PLAIN).snapshot()
    assert_allclose(centroid(picture), project(point, camera, SIZE), atol=0.25)
