"""Hypothesis strategies for VoxelData arrays and their parts.

Each argument takes a value, which fixes that part, or a strategy, which replaces ours.
Arguments that are a value, a strategy, or ``...`` for the default.
Matrices from voxels to the world.
Anatomical terms, and the ``axes`` of OME-Zarr metadata that declare them.
VoxelData arrays.
Other ways to store an array.
"""

import copy
import itertools
import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from xvox.errors import require_extra
from xvox.geometry.affines import (
    VOXEL_DIMS,
    WORLD_AXES,
    Floats,
    as_affine,
    column_norms,
    compose,
    unit_columns,
)
from xvox.geometry.units import LENGTHS
from xvox.model.create import create_voxeldata
from xvox.model.properties import index_of
from xvox.model.validate import require_dataarray
from xvox.orientation.vocabulary import RAS, TERMS, WorldTerms, opposite, pair_of, parse_world_terms
from xvox.testing.storage import Storage, spaced

with require_extra("testing", "This part of xvox.testing"):
    from hypothesis import assume
    from hypothesis import strategies as st


__all__ = [
    "affines",
    "invalid_rfc4_axes",
    "orientations",
    "restorages",
    "rfc4_axes",
    "voxel_arrays",
]

_KINDS = ("aligned", "permuted", "mirrored", "oblique", "sheared")
_ORDERS = list(itertools.permutations(range(3)))

_Axes = list[dict[str, Any]]

_TERM = "left-to-right"
_BROKEN: dict[str, list[Any]] = {
    "bad-value": [
        {"type": "anatomical", "value": value}
        for value in ("RAS", "Left-to-Right", "left_to_right", "left-to-superior", "", 1, [_TERM])
    ],
    "bad-type": [{"type": kind} for kind in ("geographical", "Anatomical", "", 1)],
    "missing-value": [{"type": "anatomical"}, {"type": "anatomical", "value": None}],
    "missing-type": [{}, {"type": None}],
    "orientation-not-object": [_TERM, [_TERM], 1, True],
}
_CODES = (*_BROKEN, "orientation-on-non-space", "duplicate-anatomical-axis")

_DIM_ORDERS = st.sampled_from(["".join(order) for order in itertools.permutations(VOXEL_DIMS)])
_FLIPS = st.sampled_from(["", "i", "j", "k", "ji", "ki", "kj", "kji"])
_LENGTH_UNITS = ("mm", "um", "m")
_RECHUNK = st.sampled_from([False, False, True])


def part(given: Any, default: st.SearchStrategy[Any]) -> st.SearchStrategy[Any]:
    if given is ...:
        return default
    return given if isinstance(given, st.SearchStrategy) else st.just(given)


def triples(each: st.SearchStrategy[Any]) -> st.SearchStrategy[tuple[Any, Any, Any]]:
    return st.tuples(each, each, each)


def chunkings(sizes: Mapping[Hashable, int]) -> st.SearchStrategy[dict[Hashable, int]]:
    """At most two chunks along a dimension, so that graphs stay small at any size."""
    return st.fixed_dictionaries(
        {dim: st.sampled_from([size, (size + 1) // 2]) for dim, size in sizes.items()}
    )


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


@st.composite
def orientations(draw: st.DrawFn, *, z: Any = ..., y: Any = ..., x: Any = ...) -> dict[str, str]:
    """Terms for the world's z, y and x: any of the 24, and no pair twice. They shrink to RAS.

    None leaves an axis out, as unknown.
    """
    given = {axis: one for axis, one in zip(WORLD_AXES, (z, y, x), strict=True) if one is not ...}
    terms = {axis: draw(part(one, st.nothing())) for axis, one in given.items()}
    if any(isinstance(one, st.SearchStrategy) for one in given.values()):
        pairs = [pair_of(str(term)) for term in terms.values() if term]
        assume(len(set(pairs)) == len(pairs))
    parse_world_terms(terms)
    for axis, usual in zip(WORLD_AXES, RAS, strict=True):
        if axis not in terms:
            terms[axis] = draw(_unused_terms(list(terms.values()), usual))
    return {axis: terms[axis] for axis in WORLD_AXES if terms[axis]}


def _unused_terms(taken: list[Any], first: str | None = None) -> st.SearchStrategy[str]:
    pairs = {pair_of(term) for term in taken if term}
    free = [term for term in TERMS if pair_of(term) not in pairs]
    return st.sampled_from(sorted(free, key=lambda term: term != first))


@st.composite
def rfc4_axes(draw: st.DrawFn, *, orientation: Any = ..., others: Any = ...) -> _Axes:
    """Valid ``axes`` lists of OME-Zarr metadata, which end with z, y and x.

    Parameters
    ----------
    orientation : code, dict or None
        By default any terms, on any of the three.
    others : sequence of "time" and "channel"
        The types of the axes before them.
    """
    terms = parse_world_terms(draw(part(orientation, partial_orientations())))
    kinds = draw(part(others, st.sampled_from([(), ("channel",), ("time",), ("time", "channel")])))
    axes: _Axes = [{"name": kind[0], "type": kind} for kind in kinds]
    for name, term in zip(WORLD_AXES, terms, strict=True):
        declared = {"orientation": _declared(term)} if term else {}
        axes.append({"name": name, "type": "space", "unit": "millimeter", **declared})
    return axes


def partial_orientations() -> st.SearchStrategy[dict[str, str]]:
    unknown = st.sampled_from(["", "", "", "z", "y", "x", "zy", "zx", "yx", "zyx"])
    return unknown.flatmap(lambda axes: orientations(**dict.fromkeys(axes)))


def _declared(term: str) -> dict[str, str]:
    return {"type": "anatomical", "value": term}


@st.composite
def invalid_rfc4_axes(draw: st.DrawFn, *, code: Any = ..., axes: Any = ...) -> tuple[_Axes, str]:
    """``(axes, code)``: a list with one fault, and the code of the violation that it raises.

    ``axes`` is the valid list to damage.
    """
    code = draw(part(code, st.sampled_from(_CODES)))
    if code not in _CODES:
        raise ValueError(f"code must be one of {_CODES}, not {code!r}.")
    damaged = [dict(axis) for axis in draw(part(axes, rfc4_axes()))]
    spatial = [axis for axis in damaged if axis["type"] == "space"]
    victim, rival, *_ = draw(st.permutations(spatial))
    term = draw(_unused_terms([axis.get("orientation", {}).get("value") for axis in spatial]))
    if code == "duplicate-anatomical-axis":
        rival["orientation"] = _declared(term)
        victim["orientation"] = _declared(draw(st.sampled_from([term, opposite(term)])))
    elif code == "orientation-on-non-space":
        if len(damaged) == len(spatial):
            damaged.insert(0, {"name": "t", "type": "time"})
        victim = draw(st.sampled_from([axis for axis in damaged if axis["type"] != "space"]))
        victim["orientation"] = _declared(term)
    else:
        broken = copy.deepcopy(draw(st.sampled_from(_BROKEN[code])))
        victim["orientation"] = {"value": term} | broken if code.endswith("-type") else broken
    return damaged, code


_SHAPES = triples(st.integers(1, 5))
_DTYPES = st.sampled_from(["float64", "float32", "uint8", "int16", "uint16", "int32"])
_UNITS = st.sampled_from(["mm", "mm", "um", "m", None])
_AFFINES = affines()
_ORIENTATIONS = st.sampled_from(["RAS", "LPS", None]) | partial_orientations()
_TIMES = st.sampled_from([None, None, None, 1, 2, 3])
_EXTRA_DIMS = st.sampled_from([{}, {}, {}, {"channel": 2}, {"echo": 1}, {"echo": 3, "channel": 2}])
_LAZY = st.sampled_from([False, False, False, True])
_TIME_STEPS = st.sampled_from([1.0, 0.5, 2.5])

LABELS = st.tuples(st.sampled_from([0, 1, 4, 10]), st.sampled_from([1, 1, 2, -1, -3]))


@st.composite
def voxel_arrays(
    draw: st.DrawFn,
    *,
    shape: Any = ...,
    dtype: Any = ...,
    values: Callable[..., st.SearchStrategy[Any]] | None = None,
    voxel_to_world: Any = ...,
    units: Any = ...,
    orientation: Any = ...,
    labels: Any = ...,
    times: Any = ...,
    poses: Any = None,
    extra_dims: Any = ...,
    chunks: Any = ...,
    attrs: Any = None,
) -> xr.DataArray:
    """Valid VoxelData arrays. They shrink to one voxel of 1 mm at the origin of RAS.

    Parameters
    ----------
    shape : three numbers
        Of k, j and i; by default 1 to 5 each.
    dtype : dtype
        By default floats and integers.
    values : callable, optional
        Takes ``shape=`` and ``dtype=`` and gives a strategy, as hypothesis's ``arrays`` does. By
        default 1 to n in any order, so that a value tells its voxel as far as the dtype allows.
    voxel_to_world : (4, 4) array, or one for each pose
        By default `affines`. Further poses are shifted from the first, and may be turned.
    units, orientation, attrs
        As for `xvox.create_voxeldata`. By default known or unknown, with any of the 24 terms.
    labels : (start, step)
        Drawn for each of k, j and i: what crops, strides and flips leave.
    times, poses : int or None
        The lengths of these dimensions. There are poses only if you ask for them.
    extra_dims : dict
        Lengths by name.
    chunks : dask chunks, or None for NumPy
    """
    counts = {"time": draw(part(times, _TIMES)), "pose": draw(part(poses, st.none()))}
    sizes: dict[Hashable, int] = {**(draw(part(extra_dims, _EXTRA_DIMS)) or {})}
    sizes |= {dim: count for dim, count in counts.items() if count}
    sizes |= zip(VOXEL_DIMS, draw(part(shape, _SHAPES)), strict=True)
    kind = np.dtype(draw(part(dtype, _DTYPES)))
    lengths = tuple(sizes.values())
    data = draw(values(shape=lengths, dtype=kind)) if values else _numbered(draw, lengths, kind)
    matrix = np.array(draw(part(voxel_to_world, _AFFINES)), dtype=np.float64)
    if "pose" in sizes and matrix.ndim == 2:
        matrix = np.stack([matrix, *(draw(_moved(matrix)) for _ in range(sizes["pose"] - 1))])
    arguments = {"dims": tuple(sizes), "voxel_to_world": matrix, "units": draw(part(units, _UNITS))}
    arguments["orientation"] = draw(part(orientation, _ORIENTATIONS))
    for dim in VOXEL_DIMS:
        if (start_and_step := draw(part(labels, LABELS))) not in (None, (0, 1)):
            arguments[dim] = spaced(dim, np.arange(sizes[dim]), *start_and_step).values
    if "time" in sizes:
        arguments |= _timing(draw(_TIME_STEPS), sizes.get("pose"))
    if (drawn := draw(part(attrs, st.none()))) is not None:
        arguments["attrs"] = drawn
    lazily = _LAZY.flatmap(lambda lazy: chunkings(sizes) if lazy else st.none())
    if (drawn := draw(part(chunks, lazily))) is not None:
        data = xr.Variable(tuple(sizes), data).chunk(drawn).data
    # By way of builds, so that hypothesis can report the call.
    given = {name: st.just(value) for name, value in arguments.items()}
    return draw(st.builds(create_voxeldata, st.just(data), **given))


def _numbered(draw: st.DrawFn, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    numbers: NDArray[Any] = np.arange(1, math.prod(shape) + 1)
    if seed := draw(st.integers(0, 255)):
        numbers = np.random.default_rng(seed).permutation(numbers)
    if dtype.kind == "c":
        numbers = numbers + 1j * numbers[::-1]
    return (numbers % 2 if dtype.kind == "b" else numbers).astype(dtype).reshape(shape)


@st.composite
def _moved(draw: st.DrawFn, matrix: Floats) -> Floats:
    turn = draw(affines(kind=st.sampled_from(["aligned", "oblique"]), origin=(0, 0, 0)))
    # A probe cannot be mirrored.
    rotation = unit_columns(turn) * np.sign(np.linalg.det(turn))
    shift = np.array(draw(ORIGINS)) * column_norms(matrix).max()
    return compose(rotation @ matrix[:3, :3], matrix[:3, 3] + shift)


def _timing(step: float, poses: int | None) -> dict[str, Any]:
    return {"dt": step} | ({"t0": step * np.arange(poses) / poses} if poses else {})


def restorages(
    array: xr.DataArray,
    *,
    order: Any = ...,
    flips: Any = ...,
    labels: Any = ...,
    units: Any = ...,
    orientation: Any = ...,
    chunks: Any = ...,
) -> st.SearchStrategy[xr.DataArray]:
    """The same physical image, stored another way. They shrink to the array as it is.

    Other coordinates follow their voxels, and every voxel keeps its place in each reference
    space. Labels stay labels, and vectors and gradients point the same way in the body.
    None keeps a part as the array has it, as does an unknown unit or anatomy.

    Parameters
    ----------
    order : such as "ikj"
        The array's axes that become k, j and i.
    flips : such as "ki"
        The array's axes that are reversed.
    labels : (start, step)
        Of k, j and i, as a crop or a stride would leave them.
    units : str
    orientation : code or dict
        The world's. By default RAS or LPS; with other terms, x and y are reversed together.
    chunks : dask chunks, or False for NumPy
    """
    require_dataarray(array)
    parts = storages(array, order, flips, labels, units, orientation, chunks)
    return parts.map(lambda storage: storage.of(array))


@st.composite
def storages(
    draw: st.DrawFn,
    array: xr.DataArray,
    order: Any = ...,
    flips: Any = ...,
    labels: Any = ...,
    units: Any = ...,
    orientation: Any = ...,
    chunks: Any = ...,
) -> Storage:
    frame = index_of(array).frame
    other_units = [one for one in _LENGTH_UNITS if one != frame.units and frame.units in LENGTHS]
    storage = Storage(
        draw(part(order, _DIM_ORDERS)),
        draw(part(flips, _FLIPS)),
        draw(part(labels, st.none() | LABELS)),
        draw(part(units, st.sampled_from([None, *other_units]))),
        draw(part(orientation, st.sampled_from([None, *_other_frames(frame.terms)]))),
        chunks=None,
    )
    return replace(storage, chunks=draw(part(chunks, _other_chunks(array, storage))))


@st.composite
def _other_chunks(draw: st.DrawFn, array: xr.DataArray, storage: Storage) -> Any:
    if not draw(_RECHUNK):
        return None
    if array.chunks is not None and draw(st.booleans()):
        return False
    moved = zip(VOXEL_DIMS, storage.order or VOXEL_DIMS, strict=True)
    return draw(chunkings({**array.sizes, **{new: array.sizes.get(old, 1) for new, old in moved}}))


def _other_frames(terms: WorldTerms) -> list[Any]:
    if {pair_of(str(term)) for term in terms} == {pair_of(str(term)) for term in RAS}:
        return [code for code in ("RAS", "LPS") if parse_world_terms(code) != terms]
    z, y, x = terms
    return [dict(zip(WORLD_AXES, (z, opposite(y), opposite(x)), strict=True))] if y and x else []
