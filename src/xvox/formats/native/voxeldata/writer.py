"""Write any VoxelData array as a Zarr group that xarray and ConfUSIus read too."""

import itertools
import json
import math
import re
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import xarray as xr
from zarr.abc.buffer import Buffer
from zarr.storage import MemoryStore

from xvox.containers.zarr.sink import ZarrSink, require_storable
from xvox.formats.extension import KEY, attrs_to_json, warn_unsaved
from xvox.formats.long_tasks import plan_block_writes
from xvox.formats.microscopy.ome_zarr.group import omit
from xvox.formats.native.voxeldata import reader
from xvox.formats.native.voxeldata.reader import GEOMETRY_KEYS, VERSION
from xvox.formats.native.voxeldata.store import UNNAMED
from xvox.formats.native.voxeldata.variables import MAX_COORDINATE_BYTES, is_image_like
from xvox.formats.writing import SaveOptions
from xvox.geometry.affines import VOXEL_DIMS, WORLD_AXES
from xvox.model.frame import ATTRIBUTE
from xvox.model.meaning import is_intensities
from xvox.model.properties import get_index
from xvox.multiscale.chunks import BRICK, grow_block
from xvox.multiscale.tasks import run_writes
from xvox.storage.target import Target, is_windows_device

_CHUNK_VOXELS = BRICK**3
_SHARD_BYTES = 2**26
# xarray or another reader would act on these attributes, and change values or positions.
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
    index = get_index(array)
    lost: list[str] = []
    coords = _prepare_coordinates(array, lost)
    stored = _choose_names(coords, array.dims)
    is_free = _is_free(array.name, [*stored.values(), *array.dims, *WORLD_AXES])
    name = str(array.name) if is_free else UNNAMED
    variables = {stored[key]: coord for key, coord in coords.items()} | {name: array.variable}
    attrs, set_aside = _split_attrs(variables, name, lost)
    names: dict[str, Any] = {new: str(old) for old, new in stored.items() if new != old}
    if array.name is not None and array.name != name:
        names[name] = array.name if type(array.name) is int else str(array.name)
    warn_unsaved(lost)
    attrs[name] |= reader.describe_geometry(index)
    if listed := [key for key in stored.values() if key not in array.dims]:
        attrs[name]["coordinates"] = " ".join(listed)
    _write_values(variables, target, options.progress)
    extension = {"version": VERSION, "array": name, "names": names, "attrs": set_aside}
    extension["complete"] = list(stored.values())
    extension |= {"intensities": True} if is_intensities(array) else {}
    _write_metadata(target, attrs, extension | reader.describe_frames(index))
    target.commit()


def _prepare_coordinates(array: xr.DataArray, lost: list[str]) -> dict[Hashable, xr.Variable]:
    coords = {}
    for name, coord in array.coords.variables.items():
        if name in WORLD_AXES:
            continue
        if isinstance(coord.dtype, np.dtype) and is_image_like(coord.dims, coord.dtype):
            coords[name] = coord
            continue
        values = np.asarray(coord.values if coord.nbytes <= MAX_COORDINATE_BYTES else None)
        if values.dtype.kind in "UOT" and all(isinstance(text, str) for text in values.flat):
            values = values.astype(object)  # Zarr has no settled type for text of a fixed length.
        elif values.dtype.kind not in "biufcMm":
            lost.append(f"the coordinate {name!r}")
            continue
        coords[name] = xr.Variable(coord.dims, values, coord.attrs)
    return coords


def _is_free(name: Hashable, taken: Iterable[Hashable]) -> bool:
    """Return True if a name is unused, and fit for a folder and for the list ``coordinates``."""
    if not isinstance(name, str) or not re.fullmatch(r"(?!__)[\w-]{1,100}", name, re.ASCII):
        return False
    return not is_windows_device(name) and name.lower() not in {str(key).lower() for key in taken}


def _choose_names(coords: Iterable[Hashable], dims: Iterable[Hashable]) -> dict[Hashable, str]:
    stored: dict[Hashable, str] = {}
    names = sorted(coords, key=lambda name: name not in (*VOXEL_DIMS, "time", "pose"))
    spare = (f"coordinate-{n}" for n in itertools.count())
    for name in names:
        if _is_free(name, stored.values()):
            stored[name] = str(name)
        else:
            stored[name] = next(new for new in spare if _is_free(new, [*names, *dims]))
    return stored


def _split_attrs(
    variables: Mapping[str, xr.Variable], array: str, lost: list[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return each variable's ordinary attributes, and the reserved ones that must be set aside."""
    attrs, set_aside = {}, {}
    for name, variable in variables.items():
        own = omit(variable.attrs, [ATTRIBUTE] if name == array else [])
        plain = attrs_to_json(own, lost)
        dated = variable.dtype.kind in "Mm" or "since" in str(plain.get("units"))
        reserved = {*_RESERVED, "units"} if dated else set(_RESERVED)
        attrs[name] = omit(plain, reserved)
        if aside := {key: value for key, value in plain.items() if key in reserved}:
            set_aside[name] = aside
    return attrs, set_aside


def _write_values(variables: Mapping[str, xr.Variable], target: Target, progress: bool) -> None:
    large = {name: var for name, var in variables.items() if is_image_like(var.dims, var.dtype)}
    small = {name: (var.dims, var.values) for name, var in variables.items() if name not in large}
    labels = {dim: {"fill_value": _NO_LABEL} for dim in ("pose", *VOXEL_DIMS) if dim in small}
    dataset = xr.Dataset(coords=xr.Coordinates(small, indexes={})).reset_coords()
    # Encode in memory, so that only the target touches the disk. It retries blocked renames.
    files: dict[str, Buffer] = {}
    dataset.to_zarr(
        MemoryStore(files),
        mode="w-",
        zarr_format=3,
        consolidated=False,
        encoding=labels,
        write_empty_chunks=True,
    )
    sinks = {name: _make_sink(var, target.child(name)) for name, var in large.items()}
    writes = [
        plan_block_writes(sink.write, large[name].data, sink.shards, target)
        for name, sink in sinks.items()
    ]
    run_writes(writes, "Writing", progress)
    for name, variable in large.items():
        sinks[name].create(variable.shape, variable.dtype, list(map(str, variable.dims)))
    del files["zarr.json"]
    for key, content in files.items():
        target.put(key, content.to_bytes())


def _write_metadata(target: Target, attrs: Mapping[str, Any], extension: dict[str, Any]) -> None:
    """Write the attributes. This comes last, so an interrupted write leaves nothing that opens."""
    documents = {name: target.location.child(f"{name}/zarr.json").read_json() for name in attrs}
    for name, document in documents.items():
        document["attributes"] = attrs[name] | document.get("attributes", {})
    listing = {"kind": "inline", "must_understand": False, "metadata": documents}
    group = {"zarr_format": 3, "node_type": "group", "attributes": {KEY: extension}}
    for name, document in documents.items():
        target.put(f"{name}/zarr.json", json.dumps(document).encode())
    target.put("zarr.json", json.dumps(group | {"consolidated_metadata": listing}).encode())


def _make_sink(variable: xr.Variable, target: Target) -> ZarrSink:
    shape, dtype = variable.shape, variable.dtype
    require_storable(dtype)
    chunks = _choose_block((1,) * len(shape), shape, _CHUNK_VOXELS)
    return ZarrSink(target, 3, chunks, _choose_block(chunks, shape, _SHARD_BYTES // dtype.itemsize))


def _choose_block(unit: tuple[int, ...], shape: tuple[int, ...], voxels: int) -> tuple[int, ...]:
    """Join units up to ``voxels``: towards a cube in space, then along each other axis in turn."""
    limits = [max(-(-size // edge), 1) * edge for size, edge in zip(shape, unit, strict=True)]

    def may_grow(block: list[int], _: list[int]) -> bool:
        return 2 * math.prod(map(min, block, limits)) <= voxels

    block = list(unit)
    last_first = range(len(shape))[::-1]
    for axes in (last_first[:3], *([axis] for axis in last_first[3:])):
        block = grow_block(block, shape, axes, may_grow)
    return tuple(map(min, block, limits))
