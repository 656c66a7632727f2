"""Position the three planes of a plot in the world, and read the voxels under their pixels.

The voxels come from one level, and only the chunks that contain them are read.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xvox.concurrency.cancellation import for_each
from xvox.geometry.affines import WORLD_AXES, Floats, transform_points
from xvox.geometry.grid import Grid
from xvox.multiscale.dask_array import is_stored
from xvox.multiscale.pyramid import MAX_DERIVED_BYTES
from xvox.orientation.vocabulary import LETTERS, RIGHT, Body, WorldTerms, split_term
from xvox.scene.cameras import orient_planes

_Indices = NDArray[np.int64]

# A plane is named after a side that it faces.
_PLANE_NAMES = {"superior": "axial", "anterior": "coronal", "left": "sagittal", "dorsal": "dorsal"}
_PLANE_NAMES |= dict.fromkeys(("caudal", "distal"), "transverse")
_MAX_RISE = 2  # A slab that rises by more thicknesses than this across its width tilts planes.
_MAX_READERS = 16
_MAX_BYTES_IN_FLIGHT = 2**28
# Points move by this fraction of a voxel, so that every storage order breaks ties the same way.
_NUDGE = 1e-4 * np.sqrt([2, 3, 5])


@dataclass(frozen=True, eq=False)
class Plane:
    right: Floats  # the world direction that points right in the picture
    up: Floats
    axis: int  # the world axis that is nearest to the normal
    name: str
    edges: dict[str, str]  # the text at the left, right, top and bottom

    def locate_pixels(self, middle: Floats, pixel: float, side: int) -> Floats:
        """Return the world position of each pixel's centre, as (row, column, 3)."""
        steps = (np.arange(side) - (side - 1) / 2)[:, np.newaxis] * pixel
        return middle + steps * self.right - (steps * self.up)[:, np.newaxis]

    def project(self, offsets: Floats) -> Floats:
        """Return the components of world vectors along the picture's right and down."""
        return offsets @ np.stack([self.right, -self.up], axis=1)


def choose_planes(grid: Grid, terms: WorldTerms, convention: str) -> tuple[list[Plane], float]:
    """Return the three planes, and the degrees by which they are tilted from the world's axes."""
    rotation, degrees = _find_slab_tilt(grid)
    body = Body.from_terms(terms)
    if RIGHT not in body.known:
        convention = "neurological"  # Without a known left and right, there is nothing to mirror.
    planes = []
    for right, up in orient_planes(body if body.known else None, convention, z_up=False):
        axis = int(np.abs(np.cross(right, up)).argmax())
        faces = split_term(terms[axis] or "")
        name = next((_PLANE_NAMES[side] for side in faces if side in _PLANE_NAMES), "")
        directions = {"left": -right, "right": right, "top": up, "bottom": -up}
        edges = {edge: _name_side(direction, terms) for edge, direction in directions.items()}
        planes.append(Plane(rotation @ right, rotation @ up, axis, name, edges))
    return planes, degrees


def _name_side(direction: Floats, terms: WorldTerms) -> str:
    axis = int(np.abs(direction).argmax())
    is_forwards = bool(direction[axis] > 0)
    if (term := terms[axis]) is None:
        return "-+"[is_forwards] + WORLD_AXES[axis]
    side = split_term(term)[is_forwards]
    return LETTERS.get(side, side)


def _find_slab_tilt(grid: Grid) -> tuple[Floats, float]:
    """Return a rotation and its degrees. Upright planes would show only a strip of a slab."""
    edges = (grid.index_to_world[:3, :3] * grid.shape).T
    normals = np.cross(edges[[1, 2, 0]], edges[[2, 0, 1]])
    thin = int(np.linalg.norm(normals, axis=1).argmax())
    normal = normals[thin] / np.linalg.norm(normals[thin])
    axis = int(np.abs(normal).round(9).argmax())
    rise = np.abs(np.delete(edges, thin, axis=0)[:, axis]).sum()
    if rise <= _MAX_RISE * abs(edges[thin] @ normal):
        return np.eye(3), 0.0
    normal *= np.sign(normal[axis])
    # Rodrigues' formula gives the smallest rotation from the world axis to the normal.
    skew = np.outer(normal, np.eye(3)[axis]) - np.outer(np.eye(3)[axis], normal)
    cosine = min(normal[axis], 1.0)
    return np.eye(3) + skew + skew @ skew / (1 + cosine), math.degrees(math.acos(cosine))


def choose_level(levels: Sequence[tuple[Any, Grid]], pixel: float) -> int:
    """Return the coarsest level that loses no detail that pixels of this size could show."""
    fine_enough = np.maximum(levels[0][1].spacing, pixel) * 1.01
    return max(n for n, (_, grid) in enumerate(levels) if (grid.spacing <= fine_enough).all())


def find_voxels(grid: Grid, points: Floats) -> tuple[_Indices, _Indices, NDArray[np.bool_]]:
    """Return ``(voxels, inverse, inside)``, where ``inside`` marks the points in the grid.

    ``voxels`` lists each voxel once, as (3, n). ``voxels[:, inverse]`` has one per point inside.
    """
    nudged = points + _NUDGE * grid.spacing.min()
    at = np.floor(transform_points(np.linalg.inv(grid.edge_to_world), nudged))
    inside = np.asarray(((at >= 0) & (at < grid.shape)).all(axis=-1))
    numbers = np.ravel_multi_index(tuple(at[inside].astype(np.int64).T), grid.shape)
    distinct, inverse = np.unique(numbers, return_inverse=True)
    return np.array(np.unravel_index(distinct, grid.shape)), inverse, inside


def read_voxels(data: Any, voxels: _Indices) -> NDArray[Any]:
    """Read the (3, n) ``voxels`` of a NumPy or dask array, and return them as (..., n)."""
    values = np.empty((*data.shape[:-3], voxels.shape[1]), data.dtype)
    if not values.size:
        return values
    if not hasattr(data, "dask"):
        return np.asarray(data)[(..., *voxels)]
    selection = data.selection if is_stored(data) else None
    lengths = selection.get_block_lengths(selection.source.chunks) if selection else data.chunks
    groups = _group_by_chunk(voxels, lengths[-3:])
    chunk_bytes = math.prod([*data.shape[:-3], *map(max, lengths[-3:]), data.dtype.itemsize])
    _check_read_size(min(len(groups) * chunk_bytes, data.nbytes))
    if selection is None:
        # One graph computes the chunks' shared inputs once. vindex puts the points first.
        found = data.vindex[(*(slice(None),) * (data.ndim - 3), *voxels)].compute()
        return np.moveaxis(np.asarray(found), 0, -1)

    def read(group: _Indices) -> None:
        low, high = voxels[:, group].min(axis=1), voxels[:, group].max(axis=1) + 1
        block = selection[(*(slice(None),) * (data.ndim - 3), *map(slice, low, high))]
        values[..., group] = block[(..., *(voxels[:, group] - low[:, np.newaxis]))]

    is_small = _MAX_READERS * chunk_bytes <= _MAX_BYTES_IN_FLIGHT
    for_each(read, groups, _MAX_READERS if is_small else 1)
    return values


def _group_by_chunk(voxels: _Indices, lengths: Sequence[Sequence[int]]) -> list[_Indices]:
    along = [np.cumsum(lengths[axis]).searchsorted(voxels[axis], "right") for axis in range(3)]
    chunks = np.ravel_multi_index(along, list(map(len, lengths)))
    order = np.argsort(chunks, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(chunks[order])) + 1)


def _check_read_size(size: int) -> None:
    if size > MAX_DERIVED_BYTES:
        raise ValueError(
            f"These planes lie in {size / 2**30:.0f} GiB of chunks, with no coarser level stored, "
            f"and a plot reads at most {MAX_DERIVED_BYTES // 2**30} GiB. Change values with "
            "da.vox.map_levels, which keeps stored levels; or write a pyramid with da.vox.save "
            "and open that; or crop it."
        )
