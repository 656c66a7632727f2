"""The 48 ways in which three voxel axes can run along three world axes."""

import itertools
from typing import NamedTuple, TypeAlias

import numpy as np

from xvox.geometry.affines import WORLD_AXES, Floats, compose, unit_columns
from xvox.geometry.grid import Grid
from xvox.orientation.vocabulary import WorldTerms, nearest_world_axes, opposite


class Heading(NamedTuple):
    """A world axis, as 0 for z to 2 for x, and +1 or -1 for the way along it."""

    axis: int
    sign: int

    def describe(self, terms: WorldTerms) -> str:
        """Return the anatomical term, or where the world has none, a name such as ``-x``."""
        if term := terms[self.axis]:
            return term if self.sign > 0 else opposite(term)
        return f"{'+' if self.sign > 0 else '-'}{WORLD_AXES[self.axis]}"


Arrangement: TypeAlias = tuple[Heading, ...]  # for k, j and i

ARRANGEMENTS: list[Arrangement] = [
    tuple(map(Heading, axes, signs))
    for axes in itertools.permutations(range(3))
    for signs in itertools.product((1, -1), repeat=3)
]


def to_matrix(arrangement: Arrangement) -> Floats:
    """Return the headings as unit columns."""
    return np.transpose([sign * np.eye(3)[axis] for axis, sign in arrangement])


def find_arrangement(affine: Floats) -> Arrangement:
    directions = unit_columns(affine)
    axes = nearest_world_axes(directions)
    return tuple(Heading(axis, 1 if directions[axis, n] > 0 else -1) for n, axis in enumerate(axes))


def rearrange(grid: Grid, arrangement: Arrangement) -> Grid:
    """Undo flips and swaps that were made to the voxels under an unchanged affine.

    ``arrangement`` is how the voxel axes really run.
    """
    linear = to_matrix(find_arrangement(grid.index_to_world)).T @ to_matrix(arrangement)
    return permute_grid(grid.index_to_world, linear, grid.shape)


def permute_grid(index_to_world: Floats, linear: Floats, shape: tuple[int, ...]) -> Grid:
    """Return the grid of ``shape`` whose positions ``linear`` swaps and flips into the old ones."""
    to_old = compose(linear, (linear < 0) @ (np.array(shape) - 1))
    return Grid(shape, index_to_world @ to_old)
