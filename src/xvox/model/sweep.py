"""Poses that step along one line, seen as one stack of slices."""

import itertools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from xvox.errors import warn
from xvox.geometry.affines import VOXEL_DIMS, Floats, column_norms, unit_columns
from xvox.model.index import VoxelToWorldIndex
from xvox.model.spaces import Space, same_matrices

_NOTICEABLE = 0.1  # of a voxel


@dataclass(frozen=True, eq=False)
class Sweep:
    """Slice n is ``slices[n]`` along ``dim`` of ``poses[n]``, and lies at ``distances[n]``.

    ``to_world`` maps a distance along ``dim``, and labels along the other two.
    """

    dim: str
    poses: NDArray[np.int64]
    slices: NDArray[np.int64]
    distances: Floats
    to_world: Floats

    @classmethod
    def of(cls, index: VoxelToWorldIndex) -> "Sweep":
        affines = index.voxel_to_world
        linear, shifts = affines[0, :3, :3], affines[:, :3, 3]
        if (np.abs(affines[:, :3, :3] - linear) > 1e-6 * column_norms(linear)).any():
            raise ValueError(
                "These poses are rotated against each other, so they form no one stack. "
                "Select a pose, as in isel(pose=0), and resample each onto a common grid."
            )
        if np.ptp(shifts, axis=0).max() <= index.slack:
            raise ValueError(
                "A sweep needs poses in two places or more. Select one with isel(pose=0), or "
                "first apply the space in which they differ, with affine.apply."
            )
        axis = int(np.abs(_main_direction(shifts) @ unit_columns(linear)).argmax())
        labels = index.labels[VOXEL_DIMS[axis]].values
        points = (shifts[:, np.newaxis] + np.outer(labels, linear[:, axis])).reshape(-1, 3)
        way = _main_direction(points)
        order = np.argsort(points @ way, kind="stable")
        to_world = affines[0].copy()
        to_world[:3, axis], to_world[:3, 3] = way, points[order[0]]
        distances = (points[order] - points[order[0]]) @ way
        if np.diff(distances).min() <= index.slack:
            raise ValueError("Some slices of these poses are in the same place. Leave one out.")
        return cls(VOXEL_DIMS[axis], *np.divmod(order, len(labels)), distances, to_world)

    @property
    def axis(self) -> int:
        return VOXEL_DIMS.index(self.dim)

    def reversed(self) -> "Sweep":
        to_world = self.to_world.copy()
        to_world[:3, self.axis] *= -1
        return Sweep(self.dim, self.poses[::-1], self.slices[::-1], -self.distances[::-1], to_world)

    def evenly_spaced(self) -> "Sweep":
        first, last = self.distances[[0, -1]].tolist()
        return replace(self, distances=np.linspace(first, last, len(self.distances)))

    def _corners(self, index: VoxelToWorldIndex) -> tuple[Floats, Floats]:
        """Three points of each slice, as (slice, 4, 3): where its pose has them, and the sweep."""
        given = np.zeros((len(self.poses), 4, 3))
        given[:, 3] = 1
        for column, axis in enumerate(n for n in range(3) if n != self.axis):
            given[:, axis, column] = 1
        placed = given.copy()
        given[:, self.axis] = index.labels[self.dim].values[self.slices, np.newaxis]
        placed[:, self.axis] = self.distances[:, np.newaxis]
        return index.voxel_to_world[self.poses] @ given, self.to_world @ placed

    def report_moved_slices(self, index: VoxelToWorldIndex) -> None:
        given, placed = self._corners(index)
        moved = np.linalg.norm(given - placed, axis=1).max()
        if moved > _NOTICEABLE * column_norms(index.voxel_to_world).min():
            warn(
                "These poses do not step evenly along one straight line. Stacking them moves "
                f"slices by up to {moved:.3g} {index.frame.units or 'units'}."
            )

    def spaces(self, index: VoxelToWorldIndex) -> dict[str, Space]:
        """A space with a matrix per pose stays if one matrix can do the work of them all."""
        kept = {}
        for name, space in index.spaces.items():
            single = space.matrix if space.matrix.ndim == 2 else self._one_for(space.matrix, index)
            if single is None:
                warn(f"The space {name!r} moves each pose differently, so it is left out.")
            else:
                kept[name] = Space(single, space.frame)
        return kept

    def _one_for(self, stack: Floats, index: VoxelToWorldIndex) -> Floats | None:
        if same_matrices(stack, stack[0]):
            return np.array(stack[0])
        given, _ = self._corners(index)
        before, after = (np.concatenate(one, axis=1) for one in (given, stack[self.poses] @ given))
        fitted = np.eye(4)
        fitted[:3] = np.linalg.lstsq(before.T, after[:3].T)[0].T
        error = np.abs(fitted @ before - after).max()
        return fitted if error <= index.slack * column_norms(fitted).min() else None

    def gather(self, variable: xr.Variable) -> xr.Variable:
        """The same values with the poses merged into ``dim``. Lazy ones stay lazy."""
        if "pose" not in variable.dims or self.dim not in variable.dims:
            picks = {"pose": self.poses, self.dim: self.slices}
            along = {
                dim: xr.Variable(self.dim, picks[dim]) for dim in picks if dim in variable.dims
            }
            return variable.isel(along)
        others = tuple(dim for dim in variable.dims if dim != "pose")
        if variable.sizes[self.dim] == 1:
            planes = variable.isel({self.dim: 0}).isel(pose=_as_slice(self.poses))
            dims = [self.dim if dim == "pose" else dim for dim in planes.dims]
            return xr.Variable(dims, planes.data, variable.attrs).transpose(*others)
        breaks = [0, *(np.flatnonzero(np.diff(self.poses)) + 1), len(self.poses)]
        runs = [
            variable.isel({"pose": self.poses[start], self.dim: _as_slice(self.slices[start:stop])})
            for start, stop in itertools.pairwise(breaks)
        ]
        joined: xr.Variable = xr.Variable.concat(runs, self.dim)
        return joined


def _main_direction(points: Floats) -> Floats:
    way: Floats = np.linalg.svd(points - points.mean(axis=0), full_matrices=False)[2][0]
    way = np.where(np.abs(way) < 1e-12, 0, way)
    return way * float(np.sign(way[np.abs(way).argmax()])) + 0.0


def _as_slice(positions: NDArray[np.int64]) -> Any:
    steps = set(np.diff(positions).tolist()) or {1}
    if len(steps) > 1:
        return positions
    step, stop = steps.pop(), int(positions[-1])
    return slice(int(positions[0]), stop + step if stop + step >= 0 else None, step)
