"""Other ways to store an array."""

import itertools
from dataclasses import replace
from typing import Any

import xarray as xr
from hypothesis import strategies as st

from xvox.geometry.affines import VOXEL_DIMS, WORLD_AXES
from xvox.geometry.units import LENGTHS
from xvox.model.placement import index_of
from xvox.model.validate import require_dataarray
from xvox.orientation.vocabulary import RAS, WorldTerms, opposite, pair_of, parse_world_terms
from xvox.testing.storage import Storage
from xvox.testing.strategies.arrays import LABELS
from xvox.testing.strategies.parts import chunkings, part

_DIM_ORDERS = st.sampled_from(["".join(order) for order in itertools.permutations(VOXEL_DIMS)])
_FLIPS = st.sampled_from(["", "i", "j", "k", "ji", "ki", "kj", "kji"])
_LENGTH_UNITS = ("mm", "um", "m")
_RECHUNK = st.sampled_from([False, False, True])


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
