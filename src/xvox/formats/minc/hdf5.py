"""The variables of a MINC 2 file."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xvox.formats.chunking import Box, reading_voxels, require_sane_shape
from xvox.formats.hdf5 import hdf5_file
from xvox.formats.minc import ROOT
from xvox.formats.minc.stored import FILE, Variable, make_empty
from xvox.storage.location import Location

_ATTRS = (
    *("complete", "dimorder", "direction_cosines", "spacing", "start", "step", "units"),
    *("valid_max", "valid_min", "valid_range", "alignment", "width", "class", "history"),
    *("modality", "manufacturer", "software_version"),
    *("bvalues", "direction_x", "direction_y", "direction_z"),
)
# The tools of MINC 1 put the lengths of frames here, and not with the dimensions.
_INFO = ("info/study", "info/acquisition", "info/time-width")
_MAX_CHUNK = 2**31


def read_hdf5_variables(location: Location) -> dict[str, Variable]:
    with hdf5_file(location) as top:
        if ROOT not in top:
            raise ValueError(f"it is HDF5, but has no group {ROOT!r}, so it is not MINC.")
        root = top[ROOT]
        groups = (root[name] for name in ("dimensions", "image/0"))
        found = {path.removeprefix("info/"): root[path] for path in _INFO if path in root}
        found |= {name: group[name] for group in groups for name in group}
        variables = {name: _variable(name, stored, location) for name, stored in found.items()}
        return variables | {FILE: make_empty(FILE, _attributes(root))}


def _attributes(stored: Any) -> dict[str, Any]:
    """The labels' names, which are part of the dtype, are listed as ``enum``."""
    from h5py import check_enum_dtype

    attrs = {key: stored.attrs[key] for key in _ATTRS if key in stored.attrs}
    names = check_enum_dtype(stored.dtype) if hasattr(stored, "dtype") else None
    return attrs if names is None else attrs | {"enum": names}


def _variable(name: str, stored: Any, location: Location) -> Variable:
    attrs = _attributes(stored)
    shape, order = getattr(stored, "shape", None) or (), attrs.get("dimorder", "")
    order = order.decode("latin-1") if isinstance(order, bytes) else str(order)
    # A single number may keep the dimorder of the list that it once was.
    dims = tuple(dim.strip("\0 ") for dim in order.split(",") if dim)[: len(shape)]
    source = functools.partial(_source, location, stored.name)
    return Variable(name, dims, shape, attrs, source, lambda: source().read(()))


@dataclass(frozen=True, eq=False)
class _Source:
    location: Location
    path: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunks: tuple[int, ...]
    stamp: object

    def read(self, box: Box) -> NDArray[Any]:
        with reading_voxels(self.location):
            self.location.require_unchanged(self.stamp)
            with hdf5_file(self.location) as top:
                # HDF5 takes strides along the last axis one voxel at a time.
                rows = [slice(cut.start, cut.stop) for cut in box[-1:]]
                values = np.asarray(top[self.path][(*box[:-1], *rows)], self.dtype)
        return values[..., :: box[-1].step] if box else values


def _source(location: Location, path: str) -> _Source:
    with hdf5_file(location) as top:
        stored = top[path]
        if getattr(stored, "shape", None) is None or stored.dtype.kind not in "iuf":
            raise ValueError(f"its {path} holds no plain numbers. Convert it with mincreshape.")
        if stored.external or stored.is_virtual:
            raise ValueError(f"its {path} is kept in other files. Gather it with h5repack.")
        require_sane_shape(stored.shape, f"the shape of its {path}")
        if stored.shape and not stored.id.get_storage_size():
            raise ValueError(f"its {path} was never written. Make the file again.")
        dtype, shape = np.dtype(stored.dtype.str).newbyteorder("="), stored.shape
        chunks = stored.chunks or (*(1 for _ in shape[:-2]), *shape[-2:])
        if np.prod(chunks, dtype=float) * dtype.itemsize > _MAX_CHUNK:
            raise ValueError(f"its chunks, {chunks}, are over the limit of 2 GiB. Use h5repack.")
        return _Source(location, path, shape, dtype, chunks, location.stamp())
