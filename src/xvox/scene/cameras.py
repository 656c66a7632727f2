"""Named cameras, each standing on that side of the body.
``clip=`` as planes. What is kept has ``plane @ (z, y, x, 1) >= 0``.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from xvox.errors import warn
from xvox.geometry.affines import WORLD_AXES, Floats
from xvox.geometry.camera import DEFAULT_FOV, Camera, Projection, framing_camera
from xvox.geometry.grid import Grid
from xvox.orientation.vocabulary import FRONT, RIGHT, UP, Body, WorldTerms, named_sides
from xvox.render.scene import MAX_PLANES

_BODY_SIDES = {
    "anterior": (FRONT, 1),
    "posterior": (FRONT, -1),
    "right": (RIGHT, 1),
    "left": (RIGHT, -1),
    "superior": (UP, 1),
    "inferior": (UP, -1),
}
# Up, front and right: from the front, a little to the subject's left and above.
_THREE_QUARTER = np.array([0.3, 1.0, -0.65])
_SLOPE = math.tan(math.radians(DEFAULT_FOV) / 2)


def resolve_camera(
    camera: Any, grid: Grid, terms: WorldTerms, aspect: float, perspective: bool
) -> Camera:
    """``camera`` is a side, None, or the arguments of a Camera."""
    if isinstance(camera, dict):
        try:
            return Camera(**camera)
        except TypeError:
            raise ValueError(f"camera needs a position, a target and up, not {camera}.") from None
    body = Body.of(terms)
    towards_eye = _default_side(grid, body) if camera is None else _side(camera, body, terms)
    from_above = abs(towards_eye @ body.axes[UP]) > 0.9 * np.linalg.norm(towards_eye)
    up = body.axes[FRONT if from_above else UP]
    if camera is None and not any(terms) and (thinnest := _slab_axis(grid)) is not None:
        towards_eye, up = _as_printed(grid, thinnest)
    flat = framing_camera(grid.corners, towards_eye, up, aspect)
    if not perspective:
        return flat
    # Far enough back for the nearest corner to fit too.
    seen = Projection.of(flat, (1, 1), 1).to_view(grid.corners)
    needed = np.abs(seen[:, :2] / (aspect, 1)).max(axis=1) / _SLOPE - seen[:, 2]
    return _at_distance(flat, 1.03 * (math.dist(flat.position, flat.target) + needed.max()))


def with_perspective(camera: Camera, wanted: bool, grid: Grid) -> Camera:
    """What is at the target keeps its size."""
    if wanted == (camera.height is None):
        return camera
    if camera.height is not None:
        return _at_distance(camera, camera.height / 2 / _SLOPE)
    slope = math.tan(math.radians(camera.fov or DEFAULT_FOV) / 2)
    height = 2 * slope * math.dist(camera.position, camera.target)
    return _at_distance(camera, 2 * _reach(grid.corners, camera.target), height)


def _at_distance(camera: Camera, distance: float, height: float | None = None) -> Camera:
    back = np.subtract(camera.position, camera.target)
    eye = camera.target + back * distance / np.linalg.norm(back)
    return Camera(eye, camera.target, camera.up, height)


def _reach(corners: Floats, point: Any) -> float:
    return float(np.linalg.norm(corners - point, axis=1).max())


def turntable_cameras(
    camera: Camera, view: Projection, count: int, corners: Floats | None
) -> list[Camera]:
    """Once round the camera's up. ``corners`` are kept in the picture throughout."""
    from scipy.spatial.transform import Rotation

    axis, aspect = np.divide(camera.up, math.hypot(*camera.up)), view.size[0] / view.size[1]
    turns = Rotation.from_rotvec(np.outer(np.arange(count) * 2 * np.pi / count, axis))
    backs, height = turns.apply(np.subtract(camera.position, camera.target)), camera.height
    if corners is not None and height is not None:
        height = max(framing_camera(corners, back, axis, aspect).height or 0 for back in backs)
    elif corners is not None:
        half_angle = math.atan(_SLOPE * min(aspect, 1))
        backs *= _reach(corners, camera.target) / math.sin(half_angle) / np.linalg.norm(backs[0])
    return [Camera(camera.target + back, camera.target, axis, height, camera.fov) for back in backs]


def camera_names(terms: WorldTerms) -> list[str]:
    """The sides that this array can tell. If there are none, all, which then go by RAS."""
    sides = [side for side, _ in named_sides(terms)]
    return [side for side in sides if sides.count(side) == 1] or list(_BODY_SIDES)


def _default_side(grid: Grid, body: Body) -> Floats:
    """Three-quarter, but face on to a slab, which would show little from there."""
    usual: Floats = _THREE_QUARTER @ body.axes
    if (thinnest := _slab_axis(grid)) is None:
        return usual
    normal: Floats = np.linalg.inv(grid.index_to_world)[thinnest, :3]
    return normal if normal @ usual > 0 else -normal


def _slab_axis(grid: Grid) -> int | None:
    if 1 in grid.shape and sorted(grid.shape)[1] > 1:
        return grid.shape.index(1)
    extents = grid.spacing * grid.shape
    thinnest, middle, _ = np.argsort(extents)
    return None if extents[thinnest] > extents[middle] / 4 else int(thinnest)


def _as_printed(grid: Grid, thinnest: int) -> tuple[Floats, Floats]:
    """The way to the eye and up, such that rows run down and columns to the right."""
    down, right = np.delete(grid.index_to_world[:3, :3].T, thinnest, axis=0)
    return np.cross(right, down), -down


def _side(name: str, body: Body, terms: WorldTerms) -> Floats:
    named = named_sides(terms)
    ways = [way for side, way in named if isinstance(name, str) and side == name]
    if len(ways) > 1:
        raise ValueError(f"Two axes of this array have a {name} end. Name the opposite side.")
    if ways:
        return ways[0]
    if not isinstance(name, str) or name not in _BODY_SIDES:
        known = dict.fromkeys([*_BODY_SIDES, *(side for side, _ in named)])
        raise ValueError(f"camera must be an xvox.Camera or one of {list(known)}, not {name!r}.")
    axis, sign = _BODY_SIDES[name]
    if axis not in body.known:
        warn(f"This array does not say which side is {name}; the camera goes by RAS convention.")
    way: Floats = sign * body.axes[axis]
    return way


def clip_parts(clip: Any) -> list[Any]:
    """Boxes and planes. One of either may stand alone."""
    if not clip:
        return []
    if isinstance(clip, Mapping):
        return [clip]
    one_plane = isinstance(clip[0], list) and clip[0] and isinstance(clip[0][0], int | float)
    return [clip] if one_plane else list(clip)


def planes_of(clip: Any) -> Floats:
    try:
        planes = np.reshape([one for part in clip_parts(clip) for one in _planes(part)], (-1, 4))
        if np.isfinite(planes).all() and len(planes) <= MAX_PLANES:
            return planes.astype(np.float64)
    except (LookupError, TypeError, ValueError):
        pass
    raise ValueError(
        "clip must be a box such as {'z': (0, 40)}, a plane as (point, normal), or a list of "
        f"them with up to {MAX_PLANES} faces; not {clip!r}."
    )


def _planes(part: Any) -> Iterator[list[float]]:
    if not isinstance(part, Mapping):
        point, normal = np.array(part, dtype=np.float64).reshape(2, 3)
        normal = normal / (np.linalg.norm(normal) or np.nan)
        yield [*normal, -float(normal @ point)]
        return
    for axis, ends in part.items():
        way = np.eye(3)[WORLD_AXES.index(axis)]
        low, high = ends if None in ends else sorted(ends)
        if low is not None:
            yield [*way, -low]
        if high is not None:
            yield [*-way, high]
