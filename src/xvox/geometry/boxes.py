"""Which voxels of a grid have their centres in a box of the world."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xvox.geometry.affines import SAME_PLACE, Floats, column_norms

_TRIPLES_OF_FACES = np.array(list(itertools.combinations(range(12), 3)))


def label_ranges(affine: Floats, labels: Sequence[NDArray[Any]], box: Floats) -> Floats | None:
    """The lowest and highest label, as (2, 3), of the voxels in ``box``; None if there are none.

    ``labels`` ascend along each axis. ``box`` is (low, high) by (z, y, x) and may be infinite.
    """
    if not all(map(len, labels)):
        return None
    scale = column_norms(affine).min()
    linear = affine[:3, :3] / scale
    bounds = (box - affine[:3, 3]) / scale + [[-SAME_PLACE], [SAME_PLACE]]
    hull = _hull(linear, np.array([(one[0], one[-1]) for one in labels]).T, bounds)
    if hull is None:
        return None
    near = [one[(low <= one) & (one <= high)] for one, low, high in zip(labels, *hull, strict=True)]
    ranges = np.empty((2, 3))
    for axis, (end, order) in itertools.product(range(3), enumerate((1, -1))):
        planes = (one for one in near[axis][::order] if _is_hit(linear, near, bounds, axis, one))
        if (label := next(planes, None)) is None:
            return None
        ranges[end, axis] = label
    return ranges


def _hull(linear: Floats, ends: Floats, bounds: Floats) -> Floats | None:
    """The extent in labels of the solid that the grid and the box share, from its corners."""
    farthest = np.abs(linear).sum() * np.abs(ends).max() + 1
    normals = np.concatenate([-np.eye(3), np.eye(3), -linear, linear])
    limits = np.concatenate([-ends[0], ends[1], -bounds[0], bounds[1]]).clip(-farthest, farthest)
    triples = _TRIPLES_OF_FACES[np.abs(np.linalg.det(normals[_TRIPLES_OF_FACES])) > 1e-12]
    corners = np.linalg.solve(normals[triples], limits[triples, np.newaxis])[..., 0]
    corners = corners[(corners @ normals.T <= limits + 1e-9 * farthest).all(axis=1)]
    return np.array([corners.min(0) - 0.01, corners.max(0) + 0.01]) if len(corners) else None


def _is_hit(
    linear: Floats, labels: Sequence[NDArray[Any]], bounds: Floats, axis: int, label: int
) -> bool:
    """Whether one plane of voxels has a centre within ``bounds``: each line does in one span."""
    across, along = (other for other in range(3) if other != axis)
    starts = linear[:, axis] * label + np.outer(labels[across], linear[:, across])
    # A slope of zero would divide zero by zero; a tiny one gives the same answer.
    slopes = np.where(linear[:, along] == 0, 1e-30, linear[:, along])
    spans = (bounds[:, np.newaxis] - starts) / slopes
    first = labels[along].searchsorted(spans.min(axis=0).max(axis=1), "left")
    return bool((first < labels[along].searchsorted(spans.max(axis=0).min(axis=1), "right")).any())
