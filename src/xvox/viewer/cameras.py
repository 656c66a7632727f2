"""Named cameras, each standing on that side of the body."""

import numpy as np

from xvox.errors import warn
from xvox.geometry.affines import Floats
from xvox.geometry.camera import Camera, framing_camera
from xvox.geometry.grid import Grid
from xvox.orientation.body import FRONT, RIGHT, UP, Body, named_sides
from xvox.orientation.vocabulary import WorldTerms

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


def resolve_camera(
    camera: Camera | str | None, grid: Grid, terms: WorldTerms, aspect: float
) -> Camera:
    if isinstance(camera, Camera):
        return camera
    body = Body.of(terms)
    towards_eye = _default_side(grid, body) if camera is None else _side(camera, body, terms)
    from_above = abs(towards_eye @ body.axes[UP]) > 0.9 * np.linalg.norm(towards_eye)
    return framing_camera(grid.corners, towards_eye, body.axes[FRONT if from_above else UP], aspect)


def _default_side(grid: Grid, body: Body) -> Floats:
    """Three-quarter, but face on to a slab, which would show little from there."""
    usual: Floats = _THREE_QUARTER @ body.axes
    extents = grid.spacing * grid.shape
    thinnest, middle, _ = np.argsort(extents)
    if extents[thinnest] > extents[middle] / 4:
        return usual
    normal: Floats = np.linalg.inv(grid.index_to_world)[thinnest, :3]
    return normal if normal @ usual > 0 else -normal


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
