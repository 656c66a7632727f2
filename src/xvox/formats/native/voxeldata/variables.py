"""Decode a store's variables as xarray does, including text, dates and packed numbers."""

import json
import math
import warnings
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from zarr.buffer.cpu import Buffer
from zarr.storage import MemoryStore

from xvox.concurrency.cancellation import for_each
from xvox.containers.checks import require_sane_shape
from xvox.containers.zarr.decode import require_within
from xvox.containers.zarr.layout import METADATA_FILES, ChunkLayout, refuse_pickles
from xvox.containers.zarr.source import ZarrSource, describe_loss
from xvox.formats.extension import KEY
from xvox.formats.native.voxeldata.store import Member
from xvox.geometry.affines import VOXEL_DIMS
from xvox.multiscale.adapters import ConvertedSource
from xvox.multiscale.chunks import Box
from xvox.multiscale.dask_array import StoredLevel, StoredPyramid, make_stored_array
from xvox.multiscale.source import VoxelSource

MAX_COORDINATE_BYTES = 2**28
_MAX_COORDINATE_CHUNKS = 2**16
_PACKING = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")
# A time in "seconds" stays a number.
_TIMEDELTAS = xr.coders.CFTimedeltaCoder(decode_via_units=False)


def is_image_like(dims: tuple[Hashable, ...], dtype: np.dtype[Any]) -> bool:
    """Return True for a variable, such as a mask, that may be as large as the voxels."""
    return dtype.kind in "biufc" and sum(dim in VOXEL_DIMS for dim in dims) > 1


def decode_variables(
    members: Mapping[str, Member], name: str
) -> tuple[xr.Variable, VoxelSource, dict[str, xr.Variable]]:
    """Return the dims and attrs of array ``name`` as a variable, its voxels and its coordinates."""
    files: dict[str, Buffer] = {}
    described = _open_metadata(members, files)
    source = _open_voxels(members[name], described[name])
    coords = {}
    for key, variable in described.items():
        if key != name and is_image_like(variable.dims, variable.dtype):
            level = StoredLevel(_open_voxels(members[key], variable), np.eye(4))
            data = make_stored_array(StoredPyramid((level,)))
            coords[key] = xr.Variable(variable.dims, data, variable.attrs)
        elif key != name:
            coords[key] = _load_coordinate(key, members[key], variable, files)
    return described[name], source, coords


def _open_metadata(
    members: Mapping[str, Member], files: dict[str, Buffer]
) -> dict[str, xr.Variable]:
    """Put the metadata in ``files``, a store in memory, and open its variables without chunks."""
    version = next(iter(members.values())).document.get("zarr_format")
    if version not in (2, 3):
        raise ValueError(f"its arrays are of Zarr {version!r}, not 2 or 3. Upgrade xvox.")
    documents: dict[str, Any] = {".zgroup": {"zarr_format": 2}}
    if version == 3:
        documents = {"zarr.json": {"zarr_format": 3, "node_type": "group"}}
    for name, member in members.items():
        refuse_pickles(member.document)
        documents[f"{name}/{METADATA_FILES[version]}"] = member.document
        if version == 2:
            documents[f"{name}/.zattrs"] = member.attrs
    files |= {key: Buffer.from_bytes(json.dumps(documents[key]).encode()) for key in documents}
    try:
        for name, member in members.items():
            require_sane_shape(member.document["shape"], f"the shape of {name!r}")
        with warnings.catch_warnings(action="ignore"):
            dataset = xr.open_dataset(
                MemoryStore(files),  # type: ignore[arg-type]
                engine="zarr",
                consolidated=False,
                zarr_format=version,
                decode_times=False,
                decode_timedelta=False,
                create_default_indexes=False,
            )
        return {name: dataset.variables[name] for name in members}
    except Exception as error:  # zarr and xarray raise many kinds of error.
        raise ValueError(f"its arrays' metadata cannot be used ({error!r}). Repair it.") from error


def _open_voxels(member: Member, variable: xr.Variable) -> VoxelSource:
    group, version = member.group, member.document["zarr_format"]
    source = ZarrSource(member.location, version, False, group.file, group.is_complete)
    stated = {key: variable.encoding.get(key) for key in _PACKING}
    # A fill value of NaN changes nothing.
    packing = {key: value for key, value in stated.items() if value is not None and value == value}
    numbers = [np.asarray(value) for key, value in packing.items() if key != "_Unsigned"]
    dtype = variable.dtype.newbyteorder("=")
    if not {dtype.kind, *(value.dtype.kind for value in numbers)} <= set("biufc"):
        raise ValueError(f"{member.location.name!r} is packed with {packing}. Correct that.")
    return _Unpacked(source, packing, dtype) if packing or dtype != source.dtype else source


def _load_coordinate(
    name: str, member: Member, variable: xr.Variable, files: dict[str, Buffer]
) -> xr.Variable:
    try:
        with warnings.catch_warnings(action="ignore"):
            _fetch_chunks(name, member, files)
            # Decode dates after loading, since xarray looks at the values to choose their type.
            plain = xr.Dataset({"values": variable.load()})
            found = xr.decode_cf(plain, decode_timedelta=_TIMEDELTAS)["values"].variable
            values = found.values
    except OSError:
        raise
    except Exception as error:  # Each codec raises its own class of error.
        raise ValueError(f"its coordinate {name!r} is damaged ({error}). Restore it.") from error
    if values.dtype.kind in "OT" and all(isinstance(text, str) for text in values.flat):
        values = np.array(values.tolist(), dtype=str)
    return xr.Variable(found.dims, values, found.attrs)


def _fetch_chunks(name: str, member: Member, files: dict[str, Buffer]) -> None:
    layout, group = ChunkLayout.parse(member.document), member.group
    counts = [-(-size // edge) for size, edge in zip(layout.shape, layout.file.shape, strict=True)]
    size = math.prod(counts) * layout.file.nbytes
    if size > MAX_COORDINATE_BYTES or math.prod(counts) > _MAX_COORDINATE_CHUNKS:
        raise ValueError(f"it is over the limit of 256 MiB or {_MAX_COORDINATE_CHUNKS} chunks")

    # An array that is not in this list may omit the chunks that hold only the fill value.
    is_complete = group.is_complete and name in group.attributes[KEY].get("complete", ())
    # Text has no fixed size, so its chunks share the limit.
    is_text = layout.file.dtype.kind in "OT"
    limit = MAX_COORDINATE_BYTES // math.prod(counts) if is_text else layout.file.max_encoded_bytes

    def fetch(number: tuple[int, ...]) -> None:
        key = layout.key(number, layout.separators[0])
        file = member.location.child(key)
        if (data := file.read_if_present(limit)) is not None:
            require_within(layout, data, limit)
            files[f"{name}/{key}"] = Buffer.from_bytes(data)
        elif is_complete:
            raise ValueError(describe_loss(file))

    for_each(fetch, list(np.ndindex(*counts)), member.location.transport.threads)


@dataclass(frozen=True, eq=False)
class _Unpacked(ConvertedSource):
    packing: dict[str, Any]
    dtype: np.dtype[Any]

    def read(self, box: Box) -> NDArray[Any]:
        values = self.stored.read(box)
        packed = xr.Dataset({"values": ("n", values.ravel(), self.packing)})
        return np.asarray(xr.decode_cf(packed)["values"], self.dtype).reshape(values.shape)
