"""Merge tiles that have been resampled onto one grid. This is the numerical part of `fuse`."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from xvox.geometry.affines import Floats, transform_points
from xvox.geometry.grid import Grid
from xvox.multiscale.chunks import Box, fit_block, locate_box

BLENDS = ("linear", "mean", "max")

_BLOCK_VOXELS = 2**21
_EPSILON = 1e-6  # of a voxel
_MIN_DEPTH = 1e-3  # of a voxel, so that one whose centre is on a face still has a weight
_TIE = 1 + 1e-5  # weights that are closer than this factor are equal, however they were rounded


@dataclass(frozen=True, eq=False)
class Tile:
    """A tile of ``shape`` voxels, which lies within ``box`` of the target.

    ``widths`` are those of its voxels, in units of the target's finest spacing.
    """

    box: Box
    shape: tuple[int, ...]
    widths: Floats
    target_to_tile: Floats

    @classmethod
    def place(cls, grid: Grid, target: Grid) -> Self:
        corners = transform_points(np.linalg.inv(target.index_to_world), grid.corners)
        starts = np.ceil(corners.min(axis=0) - _EPSILON).clip(0, target.shape)
        stops = np.floor(corners.max(axis=0) + _EPSILON + 1).clip(0, target.shape)
        box = tuple(slice(int(start), int(stop)) for start, stop in zip(starts, stops, strict=True))
        matrix = np.linalg.solve(grid.index_to_world, target.index_to_world)
        return cls(box, grid.shape, grid.spacing / target.spacing.min(), matrix)

    def compute_weights(self, box: Box) -> NDArray[np.float32]:
        """Multiply the distances to the nearer face along each of the tile's axes.

        Where two tiles lie side by side, two factors cancel, and the third is a linear ramp.
        """
        lines = np.ix_(*(np.arange(cut.start, cut.stop) for cut in box))
        weights: Any = np.float32(1)
        for row, size, width in zip(self.target_to_tile, self.shape, self.widths, strict=False):
            # Skipping the terms that are zero keeps this to a line, unless the tile is tilted.
            at = sum((row[n] * lines[n] for n in range(3) if abs(row[n]) > 1e-12), row[3])
            depth = np.minimum(at + 0.5, size - 0.5 - at).clip(_MIN_DEPTH)
            weights = weights * (depth * width).astype(np.float32)
        return np.asarray(weights)


@dataclass(frozen=True, eq=False)
class Blend:
    """A `Merge` of tiles. ``method`` is one of `BLENDS`, or "labels"."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    tiles: tuple[Tile, ...]
    method: str

    @cached_property
    def block(self) -> tuple[int, ...]:
        return fit_block(self.shape, _BLOCK_VOXELS)

    @cached_property
    def _ends(self) -> NDArray[np.int64]:
        return np.array([[(cut.start, cut.stop) for cut in tile.box] for tile in self.tiles])

    def _find_overlaps(self, box: Box) -> dict[int, Box]:
        """Return the part of ``box`` that each tile covers, by the tile's number."""
        starts = np.maximum(self._ends[..., 0], [cut.start for cut in box[-3:]])
        stops = np.minimum(self._ends[..., 1], [cut.stop for cut in box[-3:]])
        under = np.flatnonzero((starts < stops).all(axis=1)).tolist()
        return {n: tuple(map(slice, starts[n].tolist(), stops[n].tolist())) for n in under}

    def needs(self, box: Box) -> dict[int, Box]:
        overlaps = self._find_overlaps(box).items()
        return {n: (*box[:-3], *locate_box(overlap, self.tiles[n].box)) for n, overlap in overlaps}

    def run(self, box: Box, parts: Iterable[NDArray[Any]]) -> NDArray[Any]:
        shape = [cut.stop - cut.start for cut in box]
        result, totals = np.zeros(shape, self.dtype), np.zeros(shape, np.float32)
        add = {"labels": _add_labels, "max": _add_highest}.get(self.method, _add_to_mean)
        for (number, overlap), values in zip(self._find_overlaps(box).items(), parts, strict=True):
            is_weighted = self.method in ("linear", "labels")
            weights = self.tiles[number].compute_weights(overlap) if is_weighted else np.float32(1)
            place: Any = (..., *locate_box(overlap, box[-3:]))
            add(result[place], totals[place], values, weights)
        if self.method != "labels":
            result[totals == 0] = np.nan
        return result


def _add_to_mean(mean: NDArray[Any], totals: NDArray[Any], values: Any, weights: Any) -> None:
    """Keep a running mean, which is exact wherever the tiles agree or there is only one."""
    measured = np.isfinite(values)
    np.add(totals, weights, out=totals, where=measured)
    shares = np.divide(weights, totals, out=np.zeros_like(totals), where=measured)
    mean += np.where(measured, values - mean, 0) * shares


def _add_highest(highest: NDArray[Any], totals: NDArray[Any], values: Any, _: Any) -> None:
    is_higher = np.isfinite(values) & ((totals == 0) | (values > highest))
    np.copyto(highest, values, where=is_higher)
    totals[is_higher] = 1


def _add_labels(labels: NDArray[Any], best: NDArray[Any], values: Any, weights: Any) -> None:
    is_deeper = ((values > 0) | (values < 0)) & (weights > best * _TIE)  # 0 and NaN are no labels
    np.copyto(labels, values, where=is_deeper)
    np.copyto(best, weights, where=is_deeper)
