"""The three planes of a plot: how each lies in the world, and what its edges are called.
The voxels under points of the world, read from one level and only the chunks that hold them.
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
from xvox.orientation.vocabulary import FRONT, LETTERS, RIGHT, UP, Body, WorldTerms, ends

# For each, the sign of the subject's right along the picture's.
CONVENTIONS = {"radiological": -1, "neurological": 1}

# A plane is named after a side that it faces.
_PLANES = {"superior": "axial", "anterior": "coronal", "left": "sagittal", "dorsal": "dorsal"}
_PLANES |= dict.fromkeys(("caudal", "distal"), "transverse")
_MAX_SLOPE = 2  # thicknesses that a slab may rise across its width, and still be cut upright

_READERS = 16
_BYTES_AT_ONCE = 2**28
# Of a voxel. A point midway between two takes the same one, however the array is stored.
_NUDGE = 1e-4 * np.sqrt([2, 3, 5])


@dataclass(frozen=True, eq=False)
class Cut:
    """``right`` and ``up`` are the picture's, in the world. ``axis`` is nearest to its normal."""

    right: Floats
    up: Floats
    axis: int
    name: str
    edges: dict[str, str]

    def pixel_centres(self, middle: Floats, pixel: float, side: int) -> Floats:
        """As (row, column, 3)."""
        steps = (np.arange(side) - (side - 1) / 2)[:, np.newaxis] * pixel
        return middle + steps * self.right - (steps * self.up)[:, np.newaxis]

    def flat(self, offsets: Floats) -> Floats:
        """How far world vectors reach to the right and down."""
        return offsets @ np.stack([self.right, -self.up], axis=1)


def cuts_of(grid: Grid, terms: WorldTerms, convention: str) -> tuple[list[Cut], float]:
    """With the degrees by which they are tilted from the world's axes."""
    turn, degrees = _turn_into_slab(grid)
    cuts = []
    for right, up in _upright_ways(Body.of(terms), CONVENTIONS[convention]):
        axis = int(np.abs(np.cross(right, up)).argmax())
        faces = ends(terms[axis] or "")
        name = next((_PLANES[side] for side in faces if side in _PLANES), "")
        ways = {"left": -right, "right": right, "top": up, "bottom": -up}
        edges = {edge: _marker(way, terms) for edge, way in ways.items()}
        cuts.append(Cut(turn @ right, turn @ up, axis, name, edges))
    return cuts, degrees


def _upright_ways(body: Body, sign: int) -> list[tuple[Floats, Floats]]:
    if not body.known:
        # As any image is shown: x to the right, and y down.
        z, y, x = np.eye(3)
        return [(x, -y), (x, -z), (y, -z)]
    up, front, right = body.axes[[UP, FRONT, RIGHT]]
    across = sign * right if RIGHT in body.known else right
    return [(across, front), (across, up), (-front, up)]


def _marker(way: Floats, terms: WorldTerms) -> str:
    axis = int(np.abs(way).argmax())
    is_forwards = bool(way[axis] > 0)
    if (term := terms[axis]) is None:
        return "-+"[is_forwards] + WORLD_AXES[axis]
    side = ends(term)[is_forwards]
    return LETTERS.get(side, side)


def _turn_into_slab(grid: Grid) -> tuple[Floats, float]:
    """Upright planes would show only a strip of a thin, tilted slab, so they turn with it."""
    edges = (grid.index_to_world[:3, :3] * grid.shape).T
    normals = np.cross(edges[[1, 2, 0]], edges[[2, 0, 1]])
    thin = int(np.linalg.norm(normals, axis=1).argmax())
    normal = normals[thin] / np.linalg.norm(normals[thin])
    axis = int(np.abs(normal).round(9).argmax())
    rise = np.abs(np.delete(edges, thin, axis=0)[:, axis]).sum()
    if rise <= _MAX_SLOPE * abs(edges[thin] @ normal):
        return np.eye(3), 0.0
    normal, upright = normal * np.sign(normal[axis]), np.eye(3)[axis]
    # The least rotation from one to the other, by Rodrigues' formula.
    skew, cosine = np.outer(normal, upright) - np.outer(upright, normal), min(normal[axis], 1.0)
    return np.eye(3) + skew + skew @ skew / (1 + cosine), math.degrees(math.acos(cosine))


def level_for(levels: Sequence[tuple[Any, Grid]], pixel: float) -> int:
    """The coarsest that loses nothing which pixels of this size could show."""
    fine_enough = np.maximum(levels[0][1].spacing, pixel) * 1.01
    return max(n for n, (_, grid) in enumerate(levels) if (grid.spacing <= fine_enough).all())


def probe(data: Any, grid: Grid, points: Floats) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """Which ``points`` are inside, after the nearest voxel of each of those, as (..., point)."""
    voxels, repeats, inside = find_voxels(grid, points)
    return gather(data, voxels)[..., repeats], inside


def find_voxels(
    grid: Grid, points: Floats
) -> tuple[NDArray[np.int64], NDArray[np.intp], NDArray[np.bool_]]:
    """Return the distinct voxels as (3, n), which of them each point inside has, and those."""
    nudged = points + _NUDGE * grid.spacing.min()
    at = np.floor(transform_points(np.linalg.inv(grid.edge_to_world), nudged))
    inside = np.asarray(((at >= 0) & (at < grid.shape)).all(axis=-1))
    numbers = np.ravel_multi_index(tuple(at[inside].astype(np.int64).T), grid.shape)
    distinct, repeats = np.unique(numbers, return_inverse=True)
    return np.array(np.unravel_index(distinct, grid.shape)), repeats, inside


def gather(data: Any, voxels: NDArray[np.int64]) -> NDArray[Any]:
    values = np.empty((*data.shape[:-3], voxels.shape[1]), data.dtype)
    if not values.size:
        return values
    if not hasattr(data, "dask"):
        return np.asarray(data)[(..., *voxels)]
    selection = data.selection if is_stored(data) else None
    lengths = selection.block_lengths(selection.source.chunks) if selection else data.chunks
    groups = _by_chunk(voxels, lengths[-3:])
    chunk_bytes = math.prod([*data.shape[:-3], *map(max, lengths[-3:]), data.dtype.itemsize])
    _require_affordable(min(len(groups) * chunk_bytes, data.nbytes))
    if selection is None:
        # One graph, so that what several chunks depend on is computed once. Points come first.
        found = data.vindex[(*(slice(None),) * (data.ndim - 3), *voxels)].compute()
        return np.moveaxis(np.asarray(found), 0, -1)

    def read(group: NDArray[np.int64]) -> None:
        low, high = voxels[:, group].min(axis=1), voxels[:, group].max(axis=1) + 1
        block = selection[(*(slice(None),) * (data.ndim - 3), *map(slice, low, high))]
        values[..., group] = block[(..., *(voxels[:, group] - low[:, np.newaxis]))]

    for_each(read, groups, _READERS if _READERS * chunk_bytes <= _BYTES_AT_ONCE else 1)
    return values


def _by_chunk(
    voxels: NDArray[np.int64], lengths: Sequence[Sequence[int]]
) -> list[NDArray[np.int64]]:
    along = [
        np.cumsum(one).searchsorted(at, "right") for one, at in zip(lengths, voxels, strict=True)
    ]
    chunks = np.ravel_multi_index(along, list(map(len, lengths)))
    order = np.argsort(chunks, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(chunks[order])) + 1)


def _require_affordable(size: int) -> None:
    if size > MAX_DERIVED_BYTES:
        raise ValueError(
            f"These planes lie in {size / 2**30:.0f} GiB of chunks, with no coarser level stored, "
            f"and a plot reads at most {MAX_DERIVED_BYTES // 2**30} GiB. Change values with "
            "da.vox.map_levels, which keeps stored levels; or write a pyramid with da.vox.save "
            "and open that; or crop it."
        )
