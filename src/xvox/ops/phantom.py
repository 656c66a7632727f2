"""A synthetic head of any size, whose voxels are computed when they are read.

Its parts are signed distance fields in RAS millimetres, which are negative inside.
"""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from xvox.geometry.affines import VOXEL_DIMS, make_scaling
from xvox.geometry.grid import Grid
from xvox.model.assemble import assemble, make_regular_index
from xvox.model.frame import WorldFrame
from xvox.model.meaning import mark_intensities
from xvox.multiscale.chunks import BRICK, Box, split_shape
from xvox.orientation.vocabulary import RAS

_Field: TypeAlias = NDArray[np.float32]

_MAX_SIZE = 2**16
_BLOCK_SHAPE = (48, 48, 48)  # small, so that temporaries stay in the processor's cache
_FIELD_OF_VIEW = 240.0
SOFT_TISSUE, FLUID, BRAIN, BONE, LESION, METAL = 1150, 300, 2100, 2800, 3600, 4000


def phantom(shape: int | Sequence[int] = (256, 256, 256)) -> xr.DataArray:
    """Return a lazy synthetic head in a 240 mm cube. Each level is computed directly.

    The values are uint16 intensities and the world is RAS. The head is asymmetric: on its left, the
    skull is cut away, the brain has a bright lesion, and the ear has a ring.

    Parameters
    ----------
    shape : int or three ints
        Voxels along k, j and i, each up to 65536.

    Examples
    --------
    >>> phantom((120, 240, 480)).vox.spacing
    {'k': 2.0, 'j': 1.0, 'i': 0.5}
    """
    from xvox.multiscale.dask_array import StoredLevel, StoredPyramid, make_stored_array

    sizes = _parse_shape(shape)
    spacing = _FIELD_OF_VIEW / np.array(sizes)
    grids = [Grid(sizes, make_scaling(spacing, (spacing - _FIELD_OF_VIEW) / 2))]
    while factors := grids[-1].choose_halving_factors(BRICK):
        grids.append(grids[-1].coarsen(factors))
    levels = tuple(StoredLevel(_HeadSource(grid), grid.index_to_world) for grid in grids)
    data = make_stored_array(StoredPyramid(levels, token=f"phantom-{sizes}"))
    index = make_regular_index(sizes, grids[0].index_to_world, WorldFrame("mm", RAS))
    # On a fine grid its tissues are flat, and would be taken for labels.
    return mark_intensities(assemble(xr.Variable(VOXEL_DIMS, data), index, {}, "phantom"))


def _parse_shape(shape: int | Sequence[int]) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, np.broadcast_to(shape, 3)))
    except (TypeError, ValueError):
        sizes = (0,)
    if not all(0 < size <= _MAX_SIZE for size in sizes):
        raise ValueError(f"shape must be three integers from 1 to {_MAX_SIZE}, not {shape!r}.")
    return sizes


@dataclass(frozen=True)
class _HeadSource:
    grid: Grid
    dtype = np.dtype(np.uint16)
    chunks = (BRICK // 2,) * 3

    @property
    def shape(self) -> tuple[int, ...]:
        return self.grid.shape

    def read(self, box: Box) -> NDArray[np.uint16]:
        affine = self.grid.index_to_world
        z, y, x = (
            (np.arange(*cut.indices(size)) * affine[axis, axis] + affine[axis, 3]).astype("f4")
            for axis, (cut, size) in enumerate(zip(box, self.shape, strict=True))
        )
        values = np.empty((len(z), len(y), len(x)), self.dtype)
        for k, j, i in split_shape(values.shape, _BLOCK_SHAPE):
            values[k, j, i] = _paint_head(z[k], y[j], x[i], float(self.grid.spacing.max()))
        return values


class _Points(NamedTuple):
    """Three coordinates that broadcast against each other."""

    x: _Field
    y: _Field
    z: _Field

    @property
    def both_sides(self) -> "_Points":
        return self._replace(x=np.abs(self.x))

    def ellipsoid(self, center: tuple[float, ...], radii: tuple[float, ...]) -> _Field:
        x, y, z = (((p - c) / r) ** 2 for p, c, r in zip(self, center, radii, strict=True))
        distance: _Field = (np.sqrt(y + z + x) - 1) * min(radii)
        return distance


def _paint_head(z: _Field, y: _Field, x: _Field, voxel: float) -> _Field:
    """Return the values on the grid of three 1-D coordinates, with edges a few voxels wide."""
    at = _Points(x[None, None, :], y[None, :, None], z[:, None, None])
    values = np.zeros((len(z), len(y), len(x)), np.float32)

    def paint(distance: _Field, value: float) -> None:
        inside = np.clip(0.5 - distance / (3.5 * voxel), 0, 1)
        values[...] += (value - values) * (inside * inside * (3 - 2 * inside))

    vault = at.ellipsoid((0, -8, 32), (68, 86, 72))
    opening = at.ellipsoid((-62, 8, 74), (58, 62, 52))
    paint(np.maximum(_model_skin(at, vault), -np.maximum(opening, -vault - 12)), SOFT_TISSUE)
    paint(np.maximum(_model_skull(at, vault), -opening), BONE)
    paint(np.maximum(vault + 7, -opening), FLUID)
    paint(_model_brain(at, vault), BRAIN)
    paint(at.both_sides.ellipsoid((11, -8, 42), (6, 28, 9)), FLUID)
    paint(at.ellipsoid((-34, 14, 58), (10, 10, 10)), LESION)
    paint(_model_teeth(at), LESION)
    paint(_model_spine(at), BONE)
    paint(np.hypot(np.hypot(at.y + 8, at.z + 36) - 11, at.x + 76) - 2.2, METAL)
    return np.rint(values)


def _blend(softness: float, *parts: _Field) -> _Field:
    """Return the union of shapes, rounded off where they meet."""

    def union(a: _Field, b: _Field) -> _Field:
        overlap = np.maximum(softness - np.abs(a - b), 0)
        joined: _Field = np.minimum(a, b) - overlap * overlap / (4 * softness)
        return joined

    return functools.reduce(union, parts)


def _model_skin(at: _Points, vault: _Field) -> _Field:
    face = at.ellipsoid((0, 32, -30), (54, 54, 66))
    neck = np.hypot(at.x, at.y + 18) - 42 + np.maximum(at.z + 20, 0)
    nose = at.ellipsoid((0, 86, -16), (10, 15, 19))
    ears = at.both_sides.ellipsoid((73, -10, -4), (5, 14, 23))
    return _blend(8, _blend(16, vault - 5, face, neck), nose, ears)


def _model_skull(at: _Points, vault: _Field) -> _Field:
    pair = at.both_sides
    face = at.ellipsoid((0, 46, -16), (40, 34, 36))
    cheeks = pair.ellipsoid((46, 36, -14), (9, 28, 7))
    ramus = pair.ellipsoid((41, 14, -42), (5, 12, 30))
    jaw = np.hypot((_model_arch(at, 41, 58) * 1.5), at.z + 66 + 0.17 * at.y) - 10
    solid = _blend(9, vault, face, cheeks, ramus, np.maximum(jaw, 6 - at.y))
    sockets = pair.ellipsoid((26, 72, 6), (17, 24, 15))
    nostril = pair.ellipsoid((3, 80, -19), (7, 20, 13))
    return -_blend(4, -solid, sockets, nostril)


def _model_arch(at: _Points, half_width: float, depth: float) -> _Field:
    """Return the distance from the curve that a jaw follows, seen from above."""
    distance: _Field = (np.hypot(at.x / half_width, (at.y - 16) / depth) - 1) * half_width
    return distance


def _model_teeth(at: _Points) -> _Field:
    thickness = 4.5 * np.sqrt(np.abs(np.sin(9 * np.arctan2(at.x, at.y - 36)))) - 0.5
    rows = np.abs(np.abs(at.z + 57) - 7) - 6
    arch = np.abs(_model_arch(at, 30, 57)) - thickness
    distance: _Field = np.maximum(arch, np.maximum(rows, 36 - at.y))
    return distance


def _model_brain(at: _Points, vault: _Field) -> _Field:
    x, y, z = (p / 4.2 + 0.9 * np.sin(p / 11 + n) for n, p in enumerate(at))
    gyroid = np.sin(x) * np.cos(y) + np.sin(y) * np.cos(z) + np.sin(z) * np.cos(x)
    sulci = 9 * np.maximum(1 - np.abs(gyroid) / 0.55, 0) ** 2
    fissure = np.minimum(1.5 - np.abs(at.x), at.z - 30)
    distance: _Field = np.maximum(vault + 9 + sulci, fissure)
    return distance


def _model_spine(at: _Points) -> _Field:
    discs = np.abs((at.z % 17) - 8.5) - 6
    body = np.hypot(at.x / 1.3, at.y + 12) - 12
    return np.maximum(-_blend(3, -body, -discs), at.z + 40)
