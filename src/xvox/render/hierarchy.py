"""Sort spheres or triangles into a bounding volume hierarchy, which shaders/shapes.wgsl walks.

A ray visits a number of nodes that grows with the logarithm of the number of primitives. So shapes
cost time per pixel, as volumes do, and a small preview is quick however large the mesh.

The tree is complete: node 1 is the root, the children of node n are 2n and 2n + 1, and all leaves
have equally many primitives. It is stored as texels of four words:

- A node has two: its lowest corner and the axis that it is split along, then its highest corner.
- A triangle has four: each vertex with its packed normal, then the three colours and its number.
- A sphere has its centre and radius in the first, and the same fourth.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from xvox.geometry.affines import Floats
from xvox.geometry.grid import UNIT_CUBE_CORNERS

TEXELS_IN_ROW = 8192
MAX_PRIMITIVES = 8_000_000  # of all shapes in a scene; their texels then fit in 8192 rows

_MAX_LEAF_SIZE = 4
_BOX_MARGIN = 1e-6  # covers the rounding of float32
_MIN_SMOOTH_COSINE = 0.8  # a face that is tilted further from its vertex's normal has a sharp edge


@dataclass(frozen=True, eq=False)
class Hierarchy:
    """Positions are stored as ``(world - center) / scale``, to make the most of float32."""

    texels: NDArray[np.uint32]
    leaves: int
    leaf_size: int
    is_spheres: bool
    center: Floats
    scale: float
    corners: Floats  # of the box around all primitives, in the world
    color: tuple[int, ...] | None = None  # RGB from 0 to 255, in place of the primitives' colours
    opacity: float = 1


def build_spheres(centers: Floats, radii: Floats, colors: NDArray[np.uint8]) -> Hierarchy:
    """``colors`` is (n, 4) RGBA."""
    lows, highs = centers - radii[:, np.newaxis], centers + radii[:, np.newaxis]
    center, scale = _choose_coordinates(lows, highs)
    texels = np.zeros((len(centers), 4, 4), np.float32)
    texels[:, 0, :3] = (centers - center) / scale
    texels[:, 0, 3] = radii / scale
    texels.view(np.uint32)[:, 3, :3] = colors.view(np.uint32)
    return _build(texels, (lows - center) / scale, (highs - center) / scale, center, scale, True)


def build_triangles(
    vertices: Floats, faces: NDArray[np.intp], colors: NDArray[np.uint8]
) -> Hierarchy:
    """``colors`` is RGBA for each vertex."""
    center, scale = _choose_coordinates(vertices, vertices)
    texels = np.zeros((len(faces), 4, 4), np.float32)
    texels[:, :3, :3] = corners = ((vertices - center) / scale).astype(np.float32)[faces]
    texels.view(np.int8)[:, :3, 12:15] = np.rint(127 * _compute_normals(corners, faces))
    texels.view(np.uint32)[:, 3, :3] = colors.view(np.uint32)[faces, 0]
    first, second, third = np.moveaxis(corners, 1, 0)
    lows = np.minimum(np.minimum(first, second), third)
    highs = np.maximum(np.maximum(first, second), third)
    return _build(texels, lows, highs, center, scale, False)


def _choose_coordinates(lows: Floats, highs: Floats) -> tuple[Floats, float]:
    low, high = lows.min(axis=0), highs.max(axis=0)
    return (low + high) / 2, float((high - low).max()) or 1.0


def _compute_normals(corners: NDArray[np.float32], faces: NDArray[np.intp]) -> NDArray[np.float32]:
    """Return a normal for each corner of each face: the vertex's if the mesh is smooth there."""
    flat = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    sums = [np.bincount(faces.ravel(), part.repeat(3)) for part in flat.T]
    smooth = _normalize(np.stack(sums, axis=-1).astype(np.float32))[faces]
    flat = _normalize(flat)[:, np.newaxis]
    cosines = np.einsum("fcx,fcx->fc", smooth, np.broadcast_to(flat, smooth.shape))
    return np.where(cosines[..., np.newaxis] > _MIN_SMOOTH_COSINE, smooth, flat)


def _normalize(vectors: NDArray[np.float32]) -> NDArray[np.float32]:
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.asarray(vectors / np.where(lengths > 0, lengths, 1))


def _build(
    texels: NDArray[np.float32],
    lows: NDArray[np.floating],
    highs: NDArray[np.floating],
    center: Floats,
    scale: float,
    is_spheres: bool,
) -> Hierarchy:
    count = len(texels)
    texels.view(np.uint32)[:, 3, 3] = np.arange(count)
    depth = max(math.ceil(math.log2(count / _MAX_LEAF_SIZE)), 0)
    leaves = 2**depth
    leaf_size = -(-count // leaves)
    # Some primitives are listed twice, to fill the leaves. A ray meets both copies at the same t.
    order = np.arange(leaves * leaf_size) * count // (leaves * leaf_size)
    middles = np.ascontiguousarray((lows + highs).T, np.float32)
    nodes = np.zeros((2 * leaves, 2, 4), np.float32)
    for width in 2 ** np.arange(depth):
        # Split each node in half along its longest side, which a few of its primitives show.
        groups = order.reshape(width, -1)
        axes = np.ptp(middles[:, groups[:, :: groups.shape[1] // 64 + 1].T], axis=1).argmax(axis=0)
        ranks = middles[axes[:, np.newaxis], groups].argpartition(groups.shape[1] // 2, axis=1)
        order = np.take_along_axis(groups, ranks, axis=1).ravel()
        nodes.view(np.uint32)[width : 2 * width, 0, 3] = axes
    in_leaves = order.reshape(leaves, leaf_size).T
    nodes[leaves:, 0, :3] = lows[in_leaves].min(axis=0) - _BOX_MARGIN
    nodes[leaves:, 1, :3] = highs[in_leaves].max(axis=0) + _BOX_MARGIN
    for width in 2 ** np.arange(depth)[::-1]:
        left, right = nodes[2 * width : 4 * width : 2], nodes[2 * width + 1 : 4 * width : 2]
        nodes[width : 2 * width, 0, :3] = np.minimum(left[:, 0, :3], right[:, 0, :3])
        nodes[width : 2 * width, 1, :3] = np.maximum(left[:, 1, :3], right[:, 1, :3])
    low, high = center + scale * nodes[1, :, :3].astype(np.float64)
    words = np.concatenate([nodes.reshape(-1, 4), texels[order].reshape(-1, 4)]).view(np.uint32)
    corners = low + UNIT_CUBE_CORNERS * (high - low)
    return Hierarchy(words, leaves, leaf_size, is_spheres, center, scale, corners)
