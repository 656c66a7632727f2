"""The three planes of a plot: how each lies in the world, and what its edges are called."""

import math
from dataclasses import dataclass

import numpy as np

from xvox.geometry.affines import WORLD_AXES, Floats
from xvox.geometry.grid import Grid
from xvox.orientation.body import FRONT, RIGHT, UP, Body
from xvox.orientation.vocabulary import LETTERS, WorldTerms, ends

# For each, the sign of the subject's right along the picture's.
CONVENTIONS = {"radiological": -1, "neurological": 1}

# A plane is named after a side that it faces.
_PLANES = {"superior": "axial", "anterior": "coronal", "left": "sagittal", "dorsal": "dorsal"}
_PLANES |= dict.fromkeys(("caudal", "distal"), "transverse")
_MAX_SLOPE = 2  # thicknesses that a slab may rise across its width, and still be cut upright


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
