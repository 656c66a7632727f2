"""Regular and unevenly spaced grids of voxels in the world, and the voxels within a world box."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from xvox.geometry.affines import SAME_PLACE, Floats, column_norms, make_scaling, transform_points

UNIT_CUBE_CORNERS = np.array(list(itertools.product((0.0, 1.0), repeat=3)))
_TRIPLES_OF_FACES = np.array(list(itertools.combinations(range(12), 3)))
_MAX_DRIFT = 0.01  # of a step: a plane that leans by less, as rounded headers make it, is upright


@dataclass(frozen=True, eq=False)
class Grid:
    """A regular grid. ``index_to_world`` maps array positions; integers are voxel centres."""

    shape: tuple[int, ...]
    index_to_world: Floats

    @property
    def spacing(self) -> Floats:
        return column_norms(self.index_to_world)

    @property
    def edge_to_world(self) -> Floats:
        """The affine for edge coordinates, in which voxel n spans n to n + 1."""
        return self.index_to_world @ make_scaling((1, 1, 1), -0.5)

    @property
    def corners(self) -> Floats:
        """The world positions of the eight outer corners."""
        return transform_points(self.edge_to_world, UNIT_CUBE_CORNERS * self.shape)

    def transform(self, matrix: Floats) -> "Grid":
        return Grid(self.shape, matrix @ self.index_to_world)

    def coarsen(self, factors: Sequence[int]) -> "Grid":
        """Return the grid whose voxels are blocks of ``factors``. The last ones may overhang."""
        shape = tuple(-(-size // factor) for size, factor in zip(self.shape, factors, strict=True))
        return Grid(shape, self.index_to_world @ make_scaling(factors, (np.array(factors) - 1) / 2))

    def choose_halving_factors(self, largest: int) -> tuple[int, ...] | None:
        """Return the factors for the next level, or None once no axis exceeds ``largest``.

        Finer axes are halved first, so that coarse voxels tend towards cubes.
        """
        if max(self.shape) <= largest:
            return None
        halvable = np.array(self.shape) > 1
        fine = self.spacing < self.spacing[halvable].min() * np.sqrt(2)
        return tuple(2 if halve else 1 for halve in halvable & fine)


@dataclass(frozen=True, eq=False)
class RectilinearGrid:
    """A grid that may be uneven. ``positions`` of the planes ascend from 0, in voxel widths."""

    positions: tuple[Floats, ...]
    to_world: Floats

    @classmethod
    def from_positions(
        cls, places: Sequence[ArrayLike], widths: ArrayLike, to_world: Floats
    ) -> "RectilinearGrid":
        """Build a grid from monotonic ``places`` on each axis, and ``widths`` in the same unit."""
        axes = [np.asarray(axis, dtype=np.float64) for axis in places]
        steps = np.copysign(widths, [axis[-1] - axis[0] for axis in axes])
        positions = []
        for axis, step in zip(axes, steps, strict=True):
            exact = (axis - axis[0]) / step
            even = np.arange(len(axis), dtype=np.float64)
            positions.append(even if np.abs(exact - even).max() <= SAME_PLACE else exact)
        return cls(tuple(positions), to_world @ make_scaling(steps, [axis[0] for axis in axes]))

    @classmethod
    def regular(cls, shape: Sequence[int], to_world: Floats) -> "RectilinearGrid":
        return cls(tuple(np.arange(size, dtype=np.float64) for size in shape), to_world)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.positions))

    @property
    def even(self) -> list[bool]:
        return [bool((axis == np.arange(len(axis))).all()) for axis in self.positions]

    @property
    def extent(self) -> Floats:
        """The length of each axis from outer edge to outer edge, in voxel widths."""
        return np.array([axis[-1] + 1 for axis in self.positions])

    @property
    def corners(self) -> Floats:
        """The world positions of the eight outer corners."""
        return transform_points(self.to_world, UNIT_CUBE_CORNERS * self.extent - 0.5)

    def transform(self, matrix: Floats) -> "RectilinearGrid":
        return RectilinearGrid(self.positions, matrix @ self.to_world)

    def make_upright(self, spacing: Sequence[float | None], longest: int) -> "RectilinearGrid":
        """Return a grid along the world's axes around all voxel centres, with the same middle.

        ``spacing`` is for z, y and x. None takes a step that loses no detail.
        """
        lossless = self._find_lossless_spacing()
        steps = np.array([new or old for new, old in zip(spacing, lossless, strict=True)])
        lengths = np.abs(self.to_world[:3, :3]) @ (self.extent - 1) + lossless
        shape = np.maximum(np.ceil(lengths / steps - 2 * _MAX_DRIFT), 1)
        if shape.max() > (longest := max(longest, np.ceil(lengths / lossless).max())):
            raise ValueError(
                f"A spacing of {steps.tolist()} needs {shape.max():g} voxels along one axis, and "
                f"the limit is {longest:g}. Check its unit: the default is {lossless.tolist()}."
            )
        first = self.corners.mean(axis=0) - steps * (shape - 1) / 2
        return self.regular(shape.astype(int), make_scaling(steps, first))

    def _find_lossless_spacing(self) -> Floats:
        """Return steps along z, y and x that hold every frequency of this grid.

        Where the voxels already lie in planes across an axis, as after a shear, nothing was
        measured between those planes, so their distance is enough.
        """
        steps = np.abs(self.to_world[:3, :3])
        largest = steps.max(axis=1)
        drift = steps @ self.extent - largest * self.extent[steps.argmax(axis=1)]
        nyquist = 1 / np.abs(np.linalg.inv(self.to_world[:3, :3])).sum(axis=0)
        spacing: Floats = np.where(drift <= _MAX_DRIFT * largest, largest, nyquist)
        return spacing

    def respace(self, spacing: Sequence[float | None], longest: int) -> "RectilinearGrid":
        """Return a regular grid with the same outer edges. None keeps an axis's voxel width."""
        widths = column_norms(self.to_world)
        wanted = np.array([new or old for new, old in zip(spacing, widths, strict=True)])
        shape = np.maximum(np.floor(self.extent * widths / wanted + 0.5), 1)
        if shape.max() > longest:
            raise ValueError(
                f"A spacing of {wanted.tolist()} needs {shape.max():g} voxels along one axis, and "
                f"the limit is {longest}. Check its unit: the voxels are {widths.tolist()} wide."
            )
        steps = self.extent / shape
        return self.regular(shape.astype(int), self.to_world @ make_scaling(steps, (steps - 1) / 2))


def find_label_ranges(affine: Floats, labels: Sequence[NDArray[Any]], box: Floats) -> Floats | None:
    """Return the lowest and highest labels, as (2, 3), of the voxels centred in ``box``, or None.

    ``labels`` ascend along each axis. ``box`` is (low, high) by (z, y, x) and may be infinite.
    """
    if not all(map(len, labels)):
        return None
    scale = column_norms(affine).min()
    linear = affine[:3, :3] / scale
    bounds = (box - affine[:3, 3]) / scale + [[-SAME_PLACE], [SAME_PLACE]]
    hull = _find_hull(linear, np.array([(line[0], line[-1]) for line in labels]).T, bounds)
    if hull is None:
        return None
    near = [line[(lo <= line) & (line <= hi)] for line, lo, hi in zip(labels, *hull, strict=True)]
    ranges = np.empty((2, 3))
    for axis, (end, order) in itertools.product(range(3), enumerate((1, -1))):
        planes = (n for n in near[axis][::order] if _is_hit(linear, near, bounds, axis, n))
        if (label := next(planes, None)) is None:
            return None
        ranges[end, axis] = label
    return ranges


def _find_hull(linear: Floats, ends: Floats, bounds: Floats) -> Floats | None:
    """Return the label range of the intersection of the grid and the box, from its corners."""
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
    """Return whether a plane of voxels has a centre within ``bounds``, testing it row by row."""
    across, along = (other for other in range(3) if other != axis)
    starts = linear[:, axis] * label + np.outer(labels[across], linear[:, across])
    # A slope of zero would divide zero by zero; a tiny one gives the same answer.
    slopes = np.where(linear[:, along] == 0, 1e-30, linear[:, along])
    spans = (bounds[:, np.newaxis] - starts) / slopes
    first = labels[along].searchsorted(spans.min(axis=0).max(axis=1), "left")
    return bool((first < labels[along].searchsorted(spans.max(axis=0).min(axis=1), "right")).any())
