"""Write any VoxelData array as a Zarr group that xarray and ConfUSIus read too."""

import itertools
import json
import math
import re
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import xarray as xr
from zarr.storage import MemoryStore

from xvox.concurrency.tasks import map_writes, run_tasks
from xvox.containers.zarr.sink import ZarrSink
from xvox.errors import warn
from xvox.formats.extension import KEY, plain_attrs
from xvox.formats.native.voxeldata.reader import (
    GEOMETRY_KEYS,
    VERSION,
    describe_geometry,
    frames_of,
)
from xvox.formats.native.voxeldata.store import UNNAMED
from xvox.formats.native.voxeldata.variables import MAX_COORDINATE_BYTES, is_image_like
from xvox.formats.pyramid_writer import rechunk_for_writing
from xvox.formats.writing import SaveOptions
from xvox.geometry.affines import VOXEL_DIMS, WORLD_AXES
from xvox.model.frame import ATTRIBUTE
from xvox.model.meaning import is_intensities
from xvox.model.properties import index_of
from xvox.multiscale.chunks import BRICK
from xvox.multiscale.downsample import as_dask
from xvox.storage.target import Target, is_windows_device

_CHUNK_VOXELS = BRICK**3
_SHARD_BYTES = 2**26
# xarray or another reader would act on these, and change the values or their places.
_RESERVED = (
    *GEOMETRY_KEYS,
    *("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned", "_Encoding"),
    *("coordinates", "bounds", "calendar", "dtype", "_ARRAY_DIMENSIONS"),
)
# The fill value of labels, so that a lost chunk of them is not taken for zeros.
_NO_LABEL = -(2**63)


def write(array: xr.DataArray, target: Target, options: SaveOptions) -> None:
    if others := [dim for dim in array.dims if not isinstance(dim, str)]:
        raise TypeError(f"Zarr names dimensions with text, not {others}. Rename them.")
    index, lost = index_of(array), list[str]()
    coords = _coordinates(array, lost)
    stored = _stored_names(coords, array.dims)
    name = _array_name(array, stored.values())
    variables = {stored[key]: one for key, one in coords.items()} | {name: array.variable}
    attrs, set_aside = _split_attrs(variables, name, lost)
    names: dict[str, Any] = {new: str(old) for old, new in stored.items() if new != old}
    if array.name is not None and array.name != name:
        names[name] = array.name if type(array.name) is int else str(array.name)
    if lost:
        warn(f"Not saved, being too large or no numbers, text, lists or dicts: {', '.join(lost)}.")
    attrs[name] |= describe_geometry(index)
    if listed := [key for key in stored.values() if key not in array.dims]:
        attrs[name]["coordinates"] = " ".join(listed)
    _write_values(variables, target, options.progress)
    ours = {"version": VERSION, "array": name, "names": names, "attrs": set_aside}
    ours["complete"] = list(stored.values())
    ours |= {"intensities": True} if is_intensities(array) else {}
    _write_metadata(target, attrs, ours | frames_of(index))
    target.commit()


def _coordinates(array: xr.DataArray, lost: list[str]) -> dict[Hashable, xr.Variable]:
    coords = {}
    for name, one in array.coords.variables.items():
        if name in WORLD_AXES:
            continue
        if isinstance(one.dtype, np.dtype) and is_image_like(one.dims, one.dtype):
            coords[name] = one
            continue
        values = np.asarray(one.values if one.nbytes <= MAX_COORDINATE_BYTES else None)
        if values.dtype.kind in "UOT" and all(isinstance(text, str) for text in values.flat):
            values = values.astype(object)  # Zarr has no settled type for text of a fixed length.
        elif values.dtype.kind not in "biufcMm":
            lost.append(f"the coordinate {name!r}")
            continue
        coords[name] = xr.Variable(one.dims, values, one.attrs)
    return coords


def _is_free(name: Hashable, taken: Iterable[Hashable]) -> bool:
    """A name is a folder's, on any system, and a word in the list ``coordinates``."""
    if not isinstance(name, str) or not re.fullmatch(r"(?!__)[\w-]{1,100}", name, re.ASCII):
        return False
    return not is_windows_device(name) and name.lower() not in {str(one).lower() for one in taken}


def _stored_names(coords: Iterable[Hashable], dims: Iterable[Hashable]) -> dict[Hashable, str]:
    stored: dict[Hashable, str] = {}
    names = sorted(coords, key=lambda name: name not in (*VOXEL_DIMS, "time", "pose"))
    spare = (f"coordinate-{n}" for n in itertools.count())
    for name in names:
        is_free = _is_free(name, stored.values())
        stored[name] = (
            str(name) if is_free else next(n for n in spare if _is_free(n, [*names, *dims]))
        )
    return stored


def _array_name(array: xr.DataArray, taken: Iterable[str]) -> str:
    is_free = _is_free(array.name, [*taken, *array.dims, *WORLD_AXES])
    return str(array.name) if is_free else UNNAMED


def _split_attrs(
    variables: Mapping[str, xr.Variable], array: str, lost: list[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """By variable: those that go on it, and those that are kept where no reader acts on them."""
    attrs, set_aside = {}, {}
    for name, variable in variables.items():
        own = {k: one for k, one in variable.attrs.items() if (name, k) != (array, ATTRIBUTE)}
        plain = plain_attrs(own, lost)
        dated = variable.dtype.kind in "Mm" or "since" in str(plain.get("units"))
        reserved = {*_RESERVED, "units"} if dated else set(_RESERVED)
        attrs[name] = {key: one for key, one in plain.items() if key not in reserved}
        if aside := {key: one for key, one in plain.items() if key in reserved}:
            set_aside[name] = aside
    return attrs, set_aside


def _write_values(variables: Mapping[str, xr.Variable], target: Target, progress: bool) -> None:
    large = {name: one for name, one in variables.items() if is_image_like(one.dims, one.dtype)}
    small = {name: (one.dims, one.values) for name, one in variables.items() if name not in large}
    labels = {dim: {"fill_value": _NO_LABEL} for dim in ("pose", *VOXEL_DIMS) if dim in small}
    dataset = xr.Dataset(coords=xr.Coordinates(small, indexes={})).reset_coords()
    # In memory first: zarr's own renames give up when a scanner blocks them.
    files: dict[str, Any] = {}
    dataset.to_zarr(
        MemoryStore(files),
        mode="w-",
        zarr_format=3,
        consolidated=False,
        encoding=labels,
        write_empty_chunks=True,
    )
    for key, content in files.items():
        target.put(key, content.to_bytes())
    written = [_plan_writes(one, target.child(name)) for name, one in large.items()]
    run_tasks(written, "Writing", progress)


def _write_metadata(target: Target, attrs: Mapping[str, Any], ours: dict[str, Any]) -> None:
    """Last, so that an interrupted write leaves nothing that opens."""
    documents = {name: target.location.child(f"{name}/zarr.json").read_json() for name in attrs}
    for name, document in documents.items():
        document["attributes"] = attrs[name] | document.get("attributes", {})
    listing = {"kind": "inline", "must_understand": False, "metadata": documents}
    group = {"zarr_format": 3, "node_type": "group", "attributes": {KEY: ours}}
    target.put("zarr.json", json.dumps(group | {"consolidated_metadata": listing}).encode())
    for name, document in documents.items():
        target.put(f"{name}/zarr.json", json.dumps(document).encode())


def _plan_writes(variable: xr.Variable, target: Target) -> Any:
    shape, dtype = variable.shape, variable.dtype
    chunks = _grown((1,) * len(shape), shape, _CHUNK_VOXELS)
    shards = _grown(chunks, shape, _SHARD_BYTES // dtype.itemsize)
    sink = ZarrSink(target, 3, chunks, shards)
    sink.create(shape, dtype, list(map(str, variable.dims)))
    return map_writes(sink.write, rechunk_for_writing(as_dask(variable.data, shards), shards))


def _grown(block: tuple[int, ...], shape: tuple[int, ...], voxels: int) -> tuple[int, ...]:
    """Multiples of ``block``: towards a cube in space, and once that is whole, along the rest."""
    grown = list(block)
    for axes in (range(len(shape))[-3:], *([axis] for axis in range(len(shape))[-4::-1])):
        while growing := [axis for axis in axes if grown[axis] < shape[axis]]:
            if 2 * math.prod(grown) > voxels:
                return tuple(grown)
            axis = min(reversed(growing), key=grown.__getitem__)
            grown[axis] = min(2 * grown[axis], -(-shape[axis] // block[axis]) * block[axis])
    return tuple(grown)
