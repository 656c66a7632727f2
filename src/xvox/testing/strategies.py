"""Hypothesis strategies for VoxelData arrays and their parts.

Each argument takes a value, which fixes that part, or a strategy, which replaces the default one.
"""

import copy
import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from types import EllipsisType
from typing import Any, TypeAlias, TypeVar

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike, DTypeLike, NDArray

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
from xvox.model.meaning import mark_labels
from xvox.model.properties import get_index
from xvox.model.validate import require_dataarray
from xvox.orientation.vocabulary import RAS, TERMS, WorldTerms, opposite, parse_world_terms, to_pair
from xvox.testing.blobs import paint_blobs
from xvox.testing.storage import Chunks, Orientation, Storage, make_labels

with require_extra("testing", "This part of xvox.testing"):
    from hypothesis import assume
    from hypothesis import strategies as st

__all__ = [
    "affines",
    "blob_arrays",
    "invalid_rfc4_axes",
    "label_arrays",
    "orientations",
    "restorages",
    "rfc4_axes",
    "voxel_arrays",
]

T = TypeVar("T")
Drawn: TypeAlias = T | st.SearchStrategy[T] | EllipsisType  # `...` selects the default strategy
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


def resolve(given: object, default: st.SearchStrategy[Any]) -> st.SearchStrategy[Any]:
    if given is ...:
        return default
    return given if isinstance(given, st.SearchStrategy) else st.just(given)


def _triples(each: st.SearchStrategy[Any]) -> st.SearchStrategy[tuple[Any, Any, Any]]:
    return st.tuples(each, each, each)


def _chunkings(sizes: Mapping[Hashable, int]) -> st.SearchStrategy[dict[Hashable, int]]:
    """Generate at most two chunks along each dimension, so that dask graphs stay small."""
    return st.fixed_dictionaries(
        {dim: st.sampled_from([size, (size + 1) // 2]) for dim, size in sizes.items()}
    )


_KINDS = ("aligned", "permuted", "mirrored", "oblique", "sheared")
_ORDERS = list(itertools.permutations(range(3)))
_SPACINGS = _triples(st.sampled_from([1.0, 2.0, 0.5, 3.0, 1.25, 0.25]))
_SIGNS = _triples(st.sampled_from([1, -1]))
_PLANES = st.sampled_from(list(itertools.permutations(range(3), 2)))
# The angles stay below 45 degrees, at which an axis has two nearest world axes.
_DEGREES = st.sampled_from([10, -10, 20, -20, 35, -35, 3, -3])
_SLANTS = st.sampled_from([0.25, -0.25, 0.5, -0.5, 0.05])
_TILTS = st.lists(st.tuples(_PLANES, _DEGREES), max_size=3, unique_by=lambda tilt: sum(tilt[0]))
_ORIGINS = _triples(st.integers(-20, 20))


def affines(
    *, kind: Drawn[str] = ..., spacing: Drawn[ArrayLike] = ..., origin: Drawn[ArrayLike] = ...
) -> st.SearchStrategy[Floats]:
    """Generate (4, 4) affines from (k, j, i) to (z, y, x). They shrink to the identity.

    Parameters
    ----------
    kind : {"aligned", "permuted", "mirrored", "oblique", "sheared"}
        In this order: the matrix is positive and diagonal, swaps axes, has a negative determinant,
        is rotated, or is not at right angles. The last three may be permuted and flipped too.
    spacing, origin : three numbers
        The steps along k, j, i, and the z, y, x of label 0.
    """
    directions = resolve(kind, st.sampled_from(_KINDS)).flatmap(_directions)
    return st.tuples(directions, resolve(spacing, _SPACINGS), resolve(origin, _ORIGINS)).map(
        _build_affine
    )


def _build_affine(parts: tuple[Floats, Any, Any]) -> Floats:
    direction, spacing, origin = parts
    if np.shape(spacing) != (3,) or np.shape(origin) != (3,) or min(spacing) <= 0:
        raise ValueError(f"Give three positive steps and three numbers, not {spacing}, {origin}.")
    return as_affine(compose(direction * spacing + 0.0, origin), "The matrix").copy()


@st.composite
def _directions(draw: st.DrawFn, kind: str) -> Floats:
    if kind not in _KINDS:
        raise ValueError(f"kind must be one of {_KINDS}, not {kind!r}.")
    # Every kind draws the same parts, so that shrinking can exchange it for a simpler one.
    order = draw(st.sampled_from(_ORDERS))
    signs = np.array(draw(_SIGNS))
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
        direction = _build_rotation(*tilt) @ direction
    return direction


def _build_rotation(plane: tuple[int, int], degrees: float) -> Floats:
    cosine, sine = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    rotation = np.eye(3)
    rotation[np.ix_(plane, plane)] = [[cosine, -sine], [sine, cosine]]
    return rotation


@st.composite
def orientations(
    draw: st.DrawFn,
    *,
    z: Drawn[str | None] = ...,
    y: Drawn[str | None] = ...,
    x: Drawn[str | None] = ...,
) -> dict[str, str]:
    """Generate terms for the world's z, y and x, with no anatomical axis used twice.

    They come from all 24 terms, and shrink to RAS. None leaves an axis out, as unknown.
    """
    given = {axis: arg for axis, arg in zip(WORLD_AXES, (z, y, x), strict=True) if arg is not ...}
    terms = {axis: draw(resolve(arg, st.nothing())) for axis, arg in given.items()}
    if any(isinstance(arg, st.SearchStrategy) for arg in given.values()):
        pairs = [to_pair(str(term)) for term in terms.values() if term]
        assume(len(set(pairs)) == len(pairs))
    parse_world_terms(terms)
    for axis, usual in zip(WORLD_AXES, RAS, strict=True):
        if axis not in terms:
            terms[axis] = draw(_other_terms(list(terms.values()), usual))
    return {axis: terms[axis] for axis in WORLD_AXES if terms[axis]}


def _other_terms(taken: list[Any], first: str | None = None) -> st.SearchStrategy[str]:
    pairs = {to_pair(term) for term in taken if term}
    free = [term for term in TERMS if to_pair(term) not in pairs]
    return st.sampled_from(sorted(free, key=lambda term: term != first))


@st.composite
def rfc4_axes(
    draw: st.DrawFn, *, orientation: Drawn[Orientation] = ..., others: Drawn[Sequence[str]] = ...
) -> _Axes:
    """Generate valid ``axes`` lists of OME-Zarr metadata, which end with z, y and x.

    Parameters
    ----------
    orientation : code, dict or None
        By default, any of z, y and x may have a term.
    others : sequence of "time" and "channel"
        The types of the axes that come before z, y and x.
    """
    terms = parse_world_terms(draw(resolve(orientation, _partial_orientations())))
    kinds = draw(
        resolve(others, st.sampled_from([(), ("channel",), ("time",), ("time", "channel")]))
    )
    axes: _Axes = [{"name": kind[0], "type": kind} for kind in kinds]
    for name, term in zip(WORLD_AXES, terms, strict=True):
        declared = {"orientation": _declare(term)} if term else {}
        axes.append({"name": name, "type": "space", "unit": "millimeter", **declared})
    return axes


def _partial_orientations() -> st.SearchStrategy[dict[str, str]]:
    unknown = st.sampled_from(["", "", "", "z", "y", "x", "zy", "zx", "yx", "zyx"])
    return unknown.flatmap(lambda axes: orientations(**dict.fromkeys(axes)))


def _declare(term: str) -> dict[str, str]:
    return {"type": "anatomical", "value": term}


@st.composite
def invalid_rfc4_axes(
    draw: st.DrawFn, *, code: Drawn[str] = ..., axes: Drawn[_Axes] = ...
) -> tuple[_Axes, str]:
    """Generate ``(axes, code)``: a list that breaks one rule, and the code of that violation.

    The argument ``axes`` is the valid list to damage.
    """
    fault = draw(resolve(code, st.sampled_from(_CODES)))
    if fault not in _CODES:
        raise ValueError(f"code must be one of {_CODES}, not {fault!r}.")
    damaged = [dict(axis) for axis in draw(resolve(axes, rfc4_axes()))]
    spatial = [axis for axis in damaged if axis["type"] == "space"]
    target, other, *_ = draw(st.permutations(spatial))
    term = draw(_other_terms([axis.get("orientation", {}).get("value") for axis in spatial]))
    if fault == "duplicate-anatomical-axis":
        other["orientation"] = _declare(term)
        target["orientation"] = _declare(draw(st.sampled_from([term, opposite(term)])))
    elif fault == "orientation-on-non-space":
        if len(damaged) == len(spatial):
            damaged.insert(0, {"name": "t", "type": "time"})
        target = draw(st.sampled_from([axis for axis in damaged if axis["type"] != "space"]))
        target["orientation"] = _declare(term)
    else:
        broken = copy.deepcopy(draw(st.sampled_from(_BROKEN[fault])))
        target["orientation"] = {"value": term} | broken if fault.endswith("-type") else broken
    return damaged, fault


_SHAPES = _triples(st.integers(1, 5))
_DTYPES = st.sampled_from(["float64", "float32", "uint8", "int16", "uint16", "int32"])
_UNITS = st.sampled_from(["mm", "mm", "um", "m", None])
_AFFINES = affines()
_ORIENTATIONS = st.sampled_from(["RAS", "LPS", None]) | _partial_orientations()
_TIMES = st.sampled_from([None, None, None, 1, 2, 3])
_EXTRA_DIMS = st.sampled_from([{}, {}, {}, {"channel": 2}, {"echo": 1}, {"echo": 3, "channel": 2}])
_LAZY = st.sampled_from([False, False, False, True])
_TIME_STEPS = st.sampled_from([1.0, 0.5, 2.5])
_LABELS = st.tuples(st.sampled_from([0, 1, 4, 10]), st.sampled_from([1, 1, 2, -1, -3]))


@st.composite
def voxel_arrays(
    draw: st.DrawFn,
    *,
    shape: Drawn[Sequence[int]] = ...,
    dtype: Drawn[DTypeLike] = ...,
    values: Callable[..., st.SearchStrategy[NDArray[Any]]] | None = None,
    voxel_to_world: Drawn[ArrayLike] = ...,
    units: Drawn[str | None] = ...,
    orientation: Drawn[Orientation] = ...,
    labels: Drawn[tuple[int, int] | None] = ...,
    times: Drawn[int | None] = ...,
    poses: Drawn[int | None] = None,
    extra_dims: Drawn[Mapping[str, int] | None] = ...,
    chunks: Drawn[Chunks] = ...,
    attrs: Drawn[Mapping[str, Any] | None] = None,
) -> xr.DataArray:
    """Generate valid VoxelData arrays. They shrink to one voxel of 1 mm at the origin of RAS.

    Parameters
    ----------
    shape : three numbers
        The lengths of k, j and i. By default each is 1 to 5.
    dtype : dtype
        By default it is a float or an integer type.
    values : callable, optional
        It takes ``shape=`` and ``dtype=`` and returns a strategy, like hypothesis's ``arrays``. The
        default is 1 to n in any order, so that values identify voxels as far as the dtype allows.
    voxel_to_world : (4, 4) array, or one for each pose
        The default is `affines`. Further poses are shifted from the first, and may be rotated.
    units, orientation, attrs
        See `xvox.create_voxeldata`. By default, units and orientation may be known or unknown.
    labels : (start, step)
        The index labels, drawn separately for k, j and i, as crops, strides and flips leave them.
    times, poses : int or None
        The lengths of these dimensions. There are poses only if you ask for them.
    extra_dims : dict
        The length of each further dimension, by name.
    chunks : dask chunks, or None for NumPy
    """
    counts = {"time": draw(resolve(times, _TIMES)), "pose": draw(resolve(poses, st.none()))}
    sizes: dict[Hashable, int] = {**(draw(resolve(extra_dims, _EXTRA_DIMS)) or {})}
    sizes |= {dim: count for dim, count in counts.items() if count}
    sizes |= zip(VOXEL_DIMS, draw(resolve(shape, _SHAPES)), strict=True)
    kind = np.dtype(draw(resolve(dtype, _DTYPES)))
    lengths = tuple(sizes.values())
    data = draw(values(shape=lengths, dtype=kind)) if values else _draw_numbers(draw, lengths, kind)
    matrix = np.array(draw(resolve(voxel_to_world, _AFFINES)), dtype=np.float64)
    if "pose" in sizes and matrix.ndim == 2:
        matrix = np.stack(
            [matrix, *(draw(_further_poses(matrix)) for _ in range(sizes["pose"] - 1))]
        )
    arguments = {
        "dims": tuple(sizes),
        "voxel_to_world": matrix,
        "units": draw(resolve(units, _UNITS)),
    }
    arguments["orientation"] = draw(resolve(orientation, _ORIENTATIONS))
    for dim in VOXEL_DIMS:
        if (start_and_step := draw(resolve(labels, _LABELS))) not in (None, (0, 1)):
            arguments[dim] = make_labels(dim, np.arange(sizes[dim]), *start_and_step).values
    if "time" in sizes:
        arguments |= _build_timing(draw(_TIME_STEPS), sizes.get("pose"))
    if (drawn := draw(resolve(attrs, st.none()))) is not None:
        arguments["attrs"] = drawn
    lazily = _LAZY.flatmap(lambda lazy: _chunkings(sizes) if lazy else st.none())
    if (drawn := draw(resolve(chunks, lazily))) is not None:
        data = xr.Variable(tuple(sizes), data).chunk(drawn).data
    # `builds` lets hypothesis print the call that made a failing example.
    given = {name: st.just(value) for name, value in arguments.items()}
    return draw(st.builds(create_voxeldata, st.just(data), **given))


def _draw_numbers(draw: st.DrawFn, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    numbers: NDArray[Any] = np.arange(1, math.prod(shape) + 1)
    if seed := draw(st.integers(0, 255)):
        numbers = np.random.default_rng(seed).permutation(numbers)
    if dtype.kind == "c":
        numbers = numbers + 1j * numbers[::-1]
    return (numbers % 2 if dtype.kind == "b" else numbers).astype(dtype).reshape(shape)


@st.composite
def _further_poses(draw: st.DrawFn, matrix: Floats) -> Floats:
    turn = draw(affines(kind=st.sampled_from(["aligned", "oblique"]), origin=(0, 0, 0)))
    # A probe cannot be mirrored.
    rotation = unit_columns(turn) * np.sign(np.linalg.det(turn))
    shift = np.array(draw(_ORIGINS)) * column_norms(matrix).max()
    return compose(rotation @ matrix[:3, :3], matrix[:3, 3] + shift)


def _build_timing(step: float, poses: int | None) -> dict[str, Any]:
    return {"dt": step} | ({"t0": step * np.arange(poses) / poses} if poses else {})


# The default inputs of `check_storage_invariance`. No voxel centre lies on a round number, where
# rounding would decide a test such as `x < 0` in a correct function.
SMALL_VOLUMES = voxel_arrays(
    shape=_triples(st.integers(2, 5)),
    dtype=st.sampled_from(["float64", "float32", "int16"]),
    voxel_to_world=affines(origin=_triples(st.integers(-5, 5).map(lambda whole: whole - 0.9))),
    units="mm",
    orientation="RAS",
    **dict.fromkeys(["labels", "times", "extra_dims", "chunks"]),
)

_LARGE_SHAPES = st.permutations([24, 28, 32])
_COUNTS = st.integers(4, 7)
# Scanners give no shear, and ITK refuses it.
_SCANNER_AFFINES = affines(
    kind=st.sampled_from([kind for kind in _KINDS if kind != "sheared"]),
    spacing=_triples(st.sampled_from([1.0, 1.5, 0.8, 1.2])),
    origin=(0, 0, 0),
)


@st.composite
def blob_arrays(
    draw: st.DrawFn,
    *,
    shape: Drawn[Sequence[int]] = ...,
    count: Drawn[int] = ...,
    dtype: Drawn[DTypeLike] = "float32",
    voxel_to_world: Drawn[ArrayLike] = ...,
) -> xr.DataArray:
    """Generate images of smooth blobs that are large enough to segment or register, in RAS and mm.

    The background is 0, and the peaks are from 60 to 100. No blob touches another or the edge, and
    no flip or swap of axes leaves the image as it is.

    Parameters
    ----------
    shape : three numbers
        The lengths of k, j and i. By default they are 24, 28 and 32, in any order.
    count : int
        The number of blobs. By default it is 4 to 7.
    dtype : dtype
    voxel_to_world : (4, 4) array
        By default it has no shear and is centred near the origin, so any two such images overlap.
    """
    labels, heights, matrix = _draw_blobs(draw, shape, count, voxel_to_world)
    peaks = np.linspace(100, 60, labels.max())[labels - 1]
    return _place_volume((peaks * heights**2).astype(draw(resolve(dtype, _DTYPES))), matrix)


@st.composite
def label_arrays(
    draw: st.DrawFn,
    *,
    shape: Drawn[Sequence[int]] = ...,
    count: Drawn[int] = ...,
    dtype: Drawn[DTypeLike] = "int16",
    voxel_to_world: Drawn[ArrayLike] = ...,
) -> xr.DataArray:
    """Generate label images with the objects 1 to ``count`` on a background of 0, in RAS and mm.

    The objects are the outlines of the blobs of `blob_arrays`, which has the same parameters.
    """
    labels, _, matrix = _draw_blobs(draw, shape, count, voxel_to_world)
    values = labels.astype(draw(resolve(dtype, _DTYPES)))
    if values.dtype != bool and not np.array_equal(values, labels):
        raise ValueError(f"{values.dtype} cannot hold {labels.max()} labels. Choose a wider dtype.")
    return mark_labels(_place_volume(values, matrix))


def _draw_blobs(
    draw: st.DrawFn, shape: object, count: object, voxel_to_world: object
) -> tuple[NDArray[Any], NDArray[Any], Floats]:
    lengths, seed = tuple(draw(resolve(shape, _LARGE_SHAPES))), draw(st.integers(0, 255))
    labels, heights = paint_blobs(lengths, draw(resolve(count, _COUNTS)), seed)
    matrix = np.array(draw(resolve(voxel_to_world, _SCANNER_AFFINES)), dtype=np.float64)
    if voxel_to_world is ...:
        # A random offset keeps voxel centres off round numbers, and off the faces of other grids.
        offset = np.random.default_rng([seed, *lengths]).uniform(-1, 1, 3)
        matrix[:3, 3] = offset - matrix[:3, :3] @ (np.array(lengths) - 1) / 2
    return labels, heights, matrix


def _place_volume(values: NDArray[Any], matrix: Floats) -> xr.DataArray:
    return create_voxeldata(
        values, dims=VOXEL_DIMS, voxel_to_world=matrix, units="mm", orientation="RAS"
    )


_DIM_ORDERS = st.sampled_from(["".join(order) for order in itertools.permutations(VOXEL_DIMS)])
_FLIPS = st.sampled_from(["", "i", "j", "k", "ji", "ki", "kj", "kji"])


def restorages(
    array: xr.DataArray,
    *,
    order: Drawn[Sequence[str] | None] = ...,
    flips: Drawn[Sequence[str] | None] = ...,
    labels: Drawn[tuple[int, int] | None] = ...,
    units: Drawn[str | None] = ...,
    orientation: Drawn[Orientation] = ...,
    chunks: Drawn[Chunks] = ...,
) -> st.SearchStrategy[xr.DataArray]:
    """Generate the same physical image, stored in other ways. They shrink to the array itself.

    Other coordinates follow their voxels, and every voxel keeps its place in each reference
    space. Labels stay labels, and vectors and gradients point the same way in the body.
    None leaves a part unchanged. An unknown unit or anatomy is never changed.

    Parameters
    ----------
    order : such as "ikj"
        The array's axes that become k, j and i.
    flips : such as "ki"
        The array's axes that are reversed.
    labels : (start, step)
        The index labels of k, j and i, as a crop or a stride would leave them.
    units : str
    orientation : code or dict
        The world's orientation. By default it is RAS or LPS; other worlds get x and y reversed.
    chunks : dask chunks, or False for NumPy
    """
    require_dataarray(array)
    parts = storages(array, order, flips, labels, units, orientation, chunks)
    return parts.map(lambda storage: storage.apply(array))


@st.composite
def storages(
    draw: st.DrawFn,
    array: xr.DataArray,
    order: Drawn[Sequence[str] | None] = ...,
    flips: Drawn[Sequence[str] | None] = ...,
    labels: Drawn[tuple[int, int] | None] = ...,
    units: Drawn[str | None] = ...,
    orientation: Drawn[Orientation] = ...,
    chunks: Drawn[Chunks] = ...,
) -> Storage:
    frame = get_index(array).frame
    other_units = [u for u in ("mm", "um", "m") if u != frame.units and frame.units in LENGTHS]
    storage = Storage(
        draw(resolve(order, _DIM_ORDERS)),
        draw(resolve(flips, _FLIPS)),
        draw(resolve(labels, st.none() | _LABELS)),
        draw(resolve(units, st.sampled_from([None, *other_units]))),
        draw(resolve(orientation, st.sampled_from([None, *_list_other_frames(frame.terms)]))),
        chunks=None,
    )
    return replace(storage, chunks=draw(resolve(chunks, _other_chunks(array, storage))))


@st.composite
def _other_chunks(draw: st.DrawFn, array: xr.DataArray, storage: Storage) -> Any:
    if not draw(st.sampled_from([False, False, True])):
        return None
    if array.chunks is not None and draw(st.booleans()):
        return False
    moved = zip(VOXEL_DIMS, storage.order or VOXEL_DIMS, strict=True)
    return draw(_chunkings({**array.sizes, **{new: array.sizes.get(old, 1) for new, old in moved}}))


def _list_other_frames(terms: WorldTerms) -> list[Any]:
    if {to_pair(str(term)) for term in terms} == {to_pair(str(term)) for term in RAS}:
        return [code for code in ("RAS", "LPS") if parse_world_terms(code) != terms]
    z, y, x = terms
    return [dict(zip(WORLD_AXES, (z, opposite(y), opposite(x)), strict=True))] if y and x else []
