"""``clip=`` as planes. What is kept has ``plane @ (z, y, x, 1) >= 0``."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from xvox.geometry.affines import WORLD_AXES, Floats
from xvox.render.scene import MAX_PLANES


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
