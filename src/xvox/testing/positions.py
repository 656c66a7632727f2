"""The places of an array's voxels, kept axis by axis, and the 48 ways to store them."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xvox.geometry.affines import VOXEL_DIMS, Floats, scaling
from xvox.model.frame import WorldFrame, frame_to_frame
from xvox.model.index import VoxelToWorldIndex


class AxisPermutation(NamedTuple):
    """Axis n of the result is axis ``order[n]``, reversed where ``signs[n]`` is -1."""

    order: tuple[int, ...] = (0, 1, 2)
    signs: tuple[int, ...] = (1, 1, 1)

    def of(self, values: NDArray[Any]) -> NDArray[Any]:
        turned = np.moveaxis(values, [axis - 3 for axis in self.order], (-3, -2, -1))
        return np.flip(turned, tuple(axis - 3 for axis in range(3) if self.signs[axis] < 0))


def turns(shape: tuple[int, ...], wanted: tuple[int, ...]) -> Iterator[AxisPermutation]:
    """Those that give the wanted shape, simplest first."""
    for order in itertools.permutations(range(3)):
        if tuple(shape[axis] for axis in order) == wanted:
            for signs in sorted(itertools.product((1, -1), repeat=3), key=sum, reverse=True):
                yield AxisPermutation(order, signs)


@dataclass(frozen=True, eq=False)
class VoxelPositions:
    """``steps`` count voxels from the first along each axis; ``matrices`` place them, by pose."""

    matrices: Floats
    steps: tuple[NDArray[Any], ...]
    frame: WorldFrame

    @classmethod
    def of(cls, index: VoxelToWorldIndex, frame: WorldFrame) -> "VoxelPositions":
        labels = [index.labels[dim] for dim in VOXEL_DIMS]
        pitches = [one.pitch * (one.sense or 1) for one in labels]
        firsts = [one.values[0] for one in labels]
        steps = tuple((one.values - firsts[n]) // pitches[n] for n, one in enumerate(labels))
        matrices = index.voxel_to_world.reshape(-1, 4, 4) @ scaling(pitches, firsts)
        return cls(frame_to_frame(index.frame, frame) @ matrices, steps, frame)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.steps))

    @cached_property
    def centres(self) -> Floats:
        middle = [(steps.min() + steps.max()) / 2 for steps in self.steps]
        centres: Floats = self.matrices[:, :3] @ [*middle, 1]
        return centres

    @cached_property
    def _to_voxels(self) -> Floats:
        return np.linalg.inv(self.matrices[:, :3, :3])

    def poses(self, chosen: list[int]) -> "VoxelPositions":
        return VoxelPositions(self.matrices[chosen], self.steps, self.frame)

    def turned(self, turn: AxisPermutation) -> "VoxelPositions":
        steps = [self.steps[axis][::sign] for axis, sign in zip(*turn, strict=True)]
        firsts = [one[0] for one in steps]
        matrices = self.matrices[..., [*turn.order, 3]] @ scaling(turn.signs, firsts)
        counted = tuple((one - one[0]) * sign for one, sign in zip(steps, turn.signs, strict=True))
        return VoxelPositions(matrices, counted, self.frame)

    def thickened(self) -> "VoxelPositions":
        """With a neighbour for a lone plane, so that its thickness and direction count."""
        steps = tuple(one if len(one) > 1 else np.arange(2) for one in self.steps)
        return VoxelPositions(self.matrices, steps, self.frame)

    def gaps(self, other: "VoxelPositions") -> Floats:
        """For each pose, how far a voxel is at most from its counterpart, in the other's voxels."""
        mine = other._to_voxels @ self.matrices[:, :3]
        theirs = other._to_voxels @ other.matrices[:, :3]
        low = high = mine[..., 3] - theirs[..., 3]
        for axis, (own, others) in enumerate(zip(self.steps, other.steps, strict=True)):
            apart = mine[..., axis, np.newaxis] * own - theirs[..., axis, np.newaxis] * others
            low, high = low + apart.min(axis=-1), high + apart.max(axis=-1)
        gaps: Floats = np.maximum(-low, high).max(axis=-1)
        return gaps
