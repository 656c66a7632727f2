"""Position the planes of a plot in the world, and choose the level that suits their pixels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from xvox.geometry.affines import WORLD_AXES, Floats
from xvox.geometry.grid import Grid
from xvox.orientation.vocabulary import LETTERS, RIGHT, Body, WorldTerms, split_term
from xvox.scene.cameras import orient_planes

# A plane is named after a side that it faces.
_PLANE_NAMES = {"superior": "axial", "anterior": "coronal", "left": "sagittal", "dorsal": "dorsal"}
_PLANE_NAMES |= dict.fromkeys(("caudal", "distal"), "transverse")
_MAX_RISE = 2  # A slab that rises by more thicknesses than this across its width tilts planes.


@dataclass(frozen=True, eq=False)
class Plane:
    right: Floats  # the world direction that points right in the picture
    up: Floats
    axis: int  # the world axis that is nearest to the normal
    name: str
    edges: dict[str, str]  # the text at the left, right, top and bottom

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
