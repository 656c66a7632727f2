"""Matrices from voxels to the world."""

import itertools
from typing import Any

import numpy as np
from hypothesis import strategies as st

from xvox.geometry.affines import Floats, as_affine, compose
from xvox.testing.strategies.parts import part, triples

_KINDS = ("aligned", "permuted", "mirrored", "oblique", "sheared")
_ORDERS = list(itertools.permutations(range(3)))
_SPACINGS = triples(st.sampled_from([1.0, 2.0, 0.5, 3.0, 1.25, 0.25]))
_SIGNS = triples(st.sampled_from([1, -1]))
_PLANES = st.sampled_from(list(itertools.permutations(range(3), 2)))
# Short of 45, where an axis has two nearest world axes.
_DEGREES = st.sampled_from([10, -10, 20, -20, 35, -35, 3, -3])
_SLANTS = st.sampled_from([0.25, -0.25, 0.5, -0.5, 0.05])
_TILTS = st.lists(st.tuples(_PLANES, _DEGREES), max_size=3, unique_by=lambda one: sum(one[0]))

ORIGINS = triples(st.integers(-20, 20))


def affines(*, kind: Any = ..., spacing: Any = ..., origin: Any = ...) -> st.SearchStrategy[Floats]:
    """(4, 4) matrices from (k, j, i) to (z, y, x). They shrink to the identity.

    Parameters
    ----------
    kind : {"aligned", "permuted", "mirrored", "oblique", "sheared"}
        Positive and diagonal; with swapped axes; with a negative determinant; turned off the
        world's axes; not at right angles. The last three may be permuted and flipped too.
    spacing, origin : three numbers
        The steps along k, j, i, and the z, y, x of label 0.
    """
    directions = part(kind, st.sampled_from(_KINDS)).flatmap(_directions)
    return st.tuples(directions, part(spacing, _SPACINGS), part(origin, ORIGINS)).map(_matrix)


def _matrix(parts: tuple[Floats, Any, Any]) -> Floats:
    direction, spacing, origin = parts
    if np.shape(spacing) != (3,) or np.shape(origin) != (3,) or min(spacing) <= 0:
        raise ValueError(f"Give three positive steps and three numbers, not {spacing}, {origin}.")
    return as_affine(compose(direction * spacing + 0.0, origin), "The matrix").copy()


@st.composite
def _directions(draw: st.DrawFn, kind: str) -> Floats:
    if kind not in _KINDS:
        raise ValueError(f"kind must be one of {_KINDS}, not {kind!r}.")
    # Every kind draws the same parts, so that shrinking can exchange it for a simpler one.
    order, signs = draw(st.sampled_from(_ORDERS)), np.array(draw(_SIGNS))
    plane, degrees, slant, tilts = draw(st.tuples(_PLANES, _DEGREES, _SLANTS, _TILTS))
    if kind == "aligned":
        return np.eye(3)
    if kind == "permuted":
        return np.eye(3)[:, _ORDERS[_ORDERS.index(order) or 1]]
    direction: Floats = np.eye(3)[:, order] * signs
    if kind == "mirrored":
        direction[:, 2] *= -np.linalg.det(direction)
        return direction
    if kind == "sheared":
        direction[:, plane[0]] += slant * direction[:, plane[1]]
        direction /= np.linalg.norm(direction, axis=0)
    for tilt in tilts or [(plane, degrees)] * (kind == "oblique"):
        direction = _rotation(*tilt) @ direction
    return direction


def _rotation(plane: tuple[int, int], degrees: float) -> Floats:
    cosine, sine = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    rotation = np.eye(3)
    rotation[np.ix_(plane, plane)] = [[cosine, -sine], [sine, cosine]]
    return rotation
