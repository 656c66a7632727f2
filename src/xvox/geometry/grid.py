"""A regular block of voxels, placed in the world."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from xvox.geometry.affines import Floats, column_norms, scaling, transform_points

UNIT_CUBE_CORNERS = np.array(list(itertools.product((0.0, 1.0), repeat=3)))


@dataclass(frozen=True, eq=False)
class Grid:
    """``index_to_world`` maps array positions; an integer position is a voxel's centre."""

    shape: tuple[int, ...]
    index_to_world: Floats

    @property
    def spacing(self) -> Floats:
        return column_norms(self.index_to_world)

    @property
    def edge_to_world(self) -> Floats:
        """The same map for edge coordinates, in which voxel n spans n to n + 1."""
        return self.index_to_world @ scaling((1, 1, 1), -0.5)

    @property
    def corners(self) -> Floats:
        """World positions of the eight outer corners."""
        return transform_points(self.edge_to_world, UNIT_CUBE_CORNERS * self.shape)

    def coarsened(self, factors: Sequence[int]) -> "Grid":
        """The grid whose voxels are blocks of ``factors``; the last ones may overhang."""
        shape = tuple(-(-size // factor) for size, factor in zip(self.shape, factors, strict=True))
        return Grid(shape, self.index_to_world @ scaling(factors, (np.array(factors) - 1) / 2))

    def halving_factors(self, largest: int) -> tuple[int, ...] | None:
        """Factors for the next pyramid level, or None once no axis exceeds ``largest``.

        Finer axes are halved first, so that coarse voxels tend towards cubes.
        """
        if max(self.shape) <= largest:
            return None
        halvable = np.array(self.shape) > 1
        fine = self.spacing < self.spacing[halvable].min() * np.sqrt(2)
        return tuple(2 if halve else 1 for halve in halvable & fine)
