"""Choose the direction from which a volume is seen, in 3-D and in the three orthogonal planes.

A named camera, such as ``"anterior"``, stands on that side of the body. The camera ``"+z"`` stands
on the side of greater z, and needs no anatomy.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from xvox.errors import warn
from xvox.geometry.affines import WORLD_AXES, Floats
from xvox.geometry.camera import DEFAULT_FOV, Camera, Projection, fit_camera
from xvox.geometry.grid import Grid
from xvox.orientation.vocabulary import FRONT, RIGHT, UP, Body, WorldTerms, list_sides
from xvox.scene.settings import CONVENTIONS

_BODY_SIDES = {
    "anterior": (FRONT, 1),
    "posterior": (FRONT, -1),
    "right": (RIGHT, 1),
    "left": (RIGHT, -1),
    "superior": (UP, 1),
    "inferior": (UP, -1),
}
AXIS_SIDES: dict[str, Floats] = {
    f"{sign}{axis}": direction * (1 if sign == "+" else -1)
    for axis, direction in zip(WORLD_AXES, np.eye(3), strict=True)
    for sign in "+-"
}
# The default camera is in front, above and to the subject's left. The order is (up, front, right).
_THREE_QUARTER = np.array([0.3, 1.0, -0.65])
_TAN_HALF_FOV = math.tan(math.radians(DEFAULT_FOV) / 2)


def orient_planes(body: Body | None, convention: str, z_up: bool) -> list[tuple[Floats, Floats]]:
    """Return the picture's (right, up) in the world, for the axial, coronal and sagittal planes.

    Plots and a view's slices both use this. Without a ``body``, x runs right and y down in the
    first plane, as in an image viewer, and ``z_up`` says which way z runs in the other two.
    """
    if body is None:
        z, y, x = np.eye(3)
        up = z if z_up else -z
        return [(x, -y), (x, up), (y, up)]
    up, front, right = body.axes[[UP, FRONT, RIGHT]]
    across = CONVENTIONS[convention] * right
    return [(across, front), (across, up), (-front, up)]


def resolve_camera(
    camera: Any, grid: Grid, terms: WorldTerms, points: Floats, aspect: float, perspective: bool
) -> Camera:
    """Make a `Camera` from a dict of its arguments, or one that frames the world ``points``.

    Otherwise ``camera`` is the name of a side, or None for the side that suits the image's grid.
    """
    if isinstance(camera, dict):
        try:
            return Camera(**camera)
        except TypeError:
            raise ValueError(f"camera needs a position, a target and up, not {camera}.") from None
    orthographic = fit_camera(points, *orient_camera(camera, grid, terms), aspect)
    if not perspective:
        distance = math.dist(orthographic.position, orthographic.target)
        distance = max(distance, 2 * _find_radius(grid.corners, orthographic.target))
        return _with_distance(orthographic, distance, orthographic.height)
    # Move back until the nearest corner fits too.
    corners = Projection.from_camera(orthographic, (1, 1), 1).to_view(points)
    extra = np.abs(corners[:, :2] / (aspect, 1)).max(axis=1) / _TAN_HALF_FOV - corners[:, 2]
    distance = math.dist(orthographic.position, orthographic.target) + extra.max()
    return _with_distance(orthographic, 1.03 * distance)


def orient_camera(name: str | None, grid: Grid, terms: WorldTerms) -> tuple[Floats, Floats]:
    """Return the direction towards the eye, and up, for a named camera or the default one."""
    body = Body.from_terms(terms)
    towards_eye = _choose_side(grid, body) if name is None else _find_side(name, body, terms)
    from_above = abs(towards_eye @ body.axes[UP]) > 0.9 * np.linalg.norm(towards_eye)
    up = body.axes[FRONT if from_above else UP]
    if name == "-z" and not any(terms):
        up = -up  # From this side, x runs right and y down, as in an image viewer.
    if name is None and not any(terms) and (thinnest := _find_slab_axis(grid)) is not None:
        # Show a slab without anatomy like a 2-D image: rows run down and columns to the right.
        down, right = np.delete(grid.index_to_world[:3, :3].T, thinnest, axis=0)
        towards_eye, up = np.cross(right, down), -down
    return towards_eye, up


def make_turntable(
    camera: Camera, projection: Projection, count: int, corners: Floats | None
) -> list[Camera]:
    """Return cameras for one turn about ``camera.up``, which all keep ``corners`` in view."""
    from scipy.spatial.transform import Rotation

    axis = np.divide(camera.up, math.hypot(*camera.up))
    aspect = projection.size[0] / projection.size[1]
    rotations = Rotation.from_rotvec(np.outer(np.arange(count) * 2 * np.pi / count, axis))
    offsets = rotations.apply(np.subtract(camera.position, camera.target))
    height, target = camera.height, camera.target
    if corners is not None and height is not None:
        # The camera keeps its target, so mirror the points about it to fit both sides.
        both = np.concatenate([corners, 2 * np.array(target) - corners])
        height = max(fit_camera(both, eye, axis, aspect).height or 0 for eye in offsets)
    elif corners is not None:
        half_fov = math.atan(_TAN_HALF_FOV * min(aspect, 1))
        offsets *= _find_radius(corners, target) / math.sin(half_fov) / np.linalg.norm(offsets[0])
    return [Camera(target + offset, target, axis, height, camera.fov) for offset in offsets]


def list_cameras(terms: WorldTerms) -> list[str]:
    """List the sides that the terms name once. If there are none, list the ends of the axes."""
    sides = [side for side, _ in list_sides(terms)]
    return [side for side in sides if sides.count(side) == 1] or list(AXIS_SIDES)


def _with_distance(camera: Camera, distance: float, height: float | None = None) -> Camera:
    back = np.subtract(camera.position, camera.target)
    eye = camera.target + back * distance / np.linalg.norm(back)
    return Camera(eye, camera.target, camera.up, height)


def _find_radius(corners: Floats, centre: ArrayLike) -> float:
    return float(np.linalg.norm(corners - np.asarray(centre), axis=1).max())


def _choose_side(grid: Grid, body: Body) -> Floats:
    """Return the three-quarter direction, but face a slab, which would show little from there."""
    usual: Floats = _THREE_QUARTER @ body.axes
    if (thinnest := _find_slab_axis(grid)) is None:
        return usual
    normal: Floats = np.linalg.inv(grid.index_to_world)[thinnest, :3]
    return normal if normal @ usual > 0 else -normal


def _find_slab_axis(grid: Grid) -> int | None:
    """Return the voxel axis that is much thinner than the others, if there is one."""
    if 1 in grid.shape and sorted(grid.shape)[1] > 1:
        return grid.shape.index(1)
    extents = grid.spacing * grid.shape
    thinnest, middle, _ = np.argsort(extents)
    return None if extents[thinnest] > extents[middle] / 4 else int(thinnest)


def _find_side(name: str, body: Body, terms: WorldTerms) -> Floats:
    """Return the world direction that leads to a side of the body."""
    named = [*list_sides(terms), *AXIS_SIDES.items()]
    matches = [direction for side, direction in named if isinstance(name, str) and side == name]
    if len(matches) > 1:
        raise ValueError(f"Two axes of this array have a {name} end. Name the opposite side.")
    if matches:
        return matches[0]
    if not isinstance(name, str) or name not in _BODY_SIDES:
        known = dict.fromkeys([*_BODY_SIDES, *(side for side, _ in named)])
        raise ValueError(f"camera must be an xvox.Camera or one of {list(known)}, not {name!r}.")
    axis, sign = _BODY_SIDES[name]
    if axis not in body.known:
        warn(f"This array does not say which side is {name}; the camera goes by RAS convention.")
    return np.asarray(sign * body.axes[axis])
