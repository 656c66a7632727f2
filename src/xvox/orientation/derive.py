"""The terms of voxel axes, derived from the terms of the world that they lie in."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from xvox.geometry.affines import Floats
from xvox.orientation.vocabulary import WorldTerms, opposite


class AxisAnatomy(NamedTuple):
    term: str
    degrees_off: float


def nearest_world_axes(direction: Floats) -> tuple[int, ...]:
    """The world axis of each unit column. No world axis serves twice, however oblique."""
    return max(
        itertools.permutations(range(3)),
        key=lambda rows: float((direction[rows, range(3)] ** 2).sum()),
    )


def derive_anatomy(
    direction: Floats, world_terms: WorldTerms, names: Sequence[str]
) -> dict[str, AxisAnatomy]:
    """Name each unit column of ``direction`` after its world axis, where that has a term."""
    anatomy = {}
    for column, row in enumerate(nearest_world_axes(direction)):
        term, cosine = world_terms[row], direction[row, column]
        if term is not None:
            degrees = float(np.degrees(np.arccos(min(abs(cosine), 1.0))))
            anatomy[names[column]] = AxisAnatomy(term if cosine > 0 else opposite(term), degrees)
    return anatomy
