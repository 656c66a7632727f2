"""The fourth axis holds volumes, and the fifth the components of a voxel's value."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import xarray as xr

FIFTH = "dim4"

_DISPLACEMENT, _VECTOR = 1006, 1007
_KINDS = {_DISPLACEMENT: "displacement", _VECTOR: "vector"}
_VECTOR_DIMS = ("channel", "vector")
_LATER_DIMS = (*_VECTOR_DIMS, "matrix", FIFTH, "dim5", "dim6")


def coordinate_of(header: Any, sizes: Mapping[str, int]) -> dict[Hashable, xr.Variable]:
    """As a coordinate, the intent goes when a component is selected."""
    if FIFTH not in sizes or (kind := _KINDS.get(int(header["intent_code"]))) is None:
        return {}
    return {FIFTH: xr.Variable(FIFTH, np.arange(sizes[FIFTH]), {"kind": kind})}


def holds_volumes(array: xr.DataArray, dim: Hashable) -> bool:
    # NRRD files call diffusion volumes a vector too.
    weighted = "gradient_x" in array.coords and array["gradient_x"].dims == (dim,)
    return weighted or not (dim in _LATER_DIMS or "kind" in array[dim].attrs)


def intent_of(array: xr.DataArray, later: list[Hashable]) -> int:
    """``later`` are the dimensions after the fourth."""
    if len(later) != 1 or holds_volumes(array, later[0]):
        return 0
    labels = array[later[0]]
    kind = str(labels.attrs.get("kind", ""))
    if kind == _KINDS[_DISPLACEMENT] and np.array_equal(labels, np.arange(labels.size)):
        return _DISPLACEMENT
    return _VECTOR if later[0] in _VECTOR_DIMS or (kind and not kind.endswith("matrix")) else 0
