"""List the variables of a MINC 1 (netCDF) or MINC 2 (HDF5) file in one common form.

The netCDF header is parsed here, because the usual libraries would read the voxels too.
"""

import contextlib
import functools
import gzip
import math
import re
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from xvox.containers.checks import check_text, require_sane_shape
from xvox.containers.compression import open_decompressed
from xvox.containers.hdf5 import DatasetSource, open_hdf5, require_readable
from xvox.containers.raw import RawSource, open_raw
from xvox.formats.registry import MINC2_ROOT
from xvox.multiscale.source import VoxelSource
from xvox.storage.location import MAX_METADATA_BYTES, Location

FILE = ""  # the name under which the file's own attributes are listed among its variables

_USED_ATTRS = (
    *("complete", "dimorder", "direction_cosines", "spacing", "start", "step", "units"),
    *("valid_max", "valid_min", "valid_range", "alignment", "width", "class", "history"),
    *("modality", "manufacturer", "software_version"),
    *("bvalues", "direction_x", "direction_y", "direction_z"),
)
# The tools of MINC 1 put the lengths of frames here, and not with the dimensions.
_INFO = ("info/study", "info/acquisition", "info/time-width")
_MAX_SMALL_VALUES = 2**24  # in image-min, image-max or a dimension's own values

_NETCDF_TYPES = {1: "i1", 2: "S1", 3: ">i2", 4: ">i4", 5: ">f4", 6: ">f8"}
_DIMENSIONS, _VARIABLES, _ATTRIBUTES = 10, 11, 12  # the tags of the netCDF header's lists
_MAX_ENTRIES = 2**17
_MAX_DIMS = 32


@dataclass(frozen=True, eq=False)
class Variable:
    """A named array with attributes. No data is read or checked until it is asked for."""

    name: str
    dims: tuple[str, ...]
    shape: tuple[int, ...]
    attrs: Mapping[str, Any]
    source: Callable[[], VoxelSource]
    values: Callable[[], NDArray[Any]]

    def get_text(self, key: str) -> str:
        """Return a text attribute, without the underscores that pad MINC's keywords."""
        value = self.attrs.get(key, "")
        text = value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)
        return check_text(text.strip("\0_ "), "This MINC header")

    def get_keyword(self, key: str) -> str:
        return self.get_text(key).lower()

    def get_list(self, key: str) -> NDArray[np.float64]:
        """Return an attribute with any count of numbers. Some pipelines store them as text."""
        value = self.attrs.get(key, ())
        if isinstance(value, bytes | str):
            with contextlib.suppress(ValueError):
                value = np.array(self.get_text(key).replace(",", " ").split(), float)
        return replace(self, attrs={key: value}).get_numbers(key, *np.zeros(np.size(value)))

    def get_numbers(self, key: str, *default: float) -> NDArray[np.float64]:
        """Return an attribute that must have as many finite numbers as ``default``."""
        value = self.attrs.get(key, default)
        numbers = np.ravel(value)
        if numbers.dtype.kind in "iuf" and len(numbers) == len(default):
            with np.errstate(invalid="ignore"):
                if np.isfinite(numbers := numbers.astype(np.float64)).all():
                    return numbers
        raise ValueError(
            f"its {self.name}:{key} is {value!r:.60}, not {len(default)} finite numbers. "
            "Correct it with minc_modify_header."
        )

    def read_values(self) -> NDArray[np.float64]:
        if np.prod(self.shape, dtype=float) > _MAX_SMALL_VALUES:
            raise ValueError(f"its {self.name} has the shape {self.shape}; it must be damaged.")
        with np.errstate(invalid="ignore"):
            return self.values().astype(np.float64)


class Variables(dict[str, Variable]):
    """A file's variables by name. A missing one is empty, so its attributes have their defaults."""

    def __missing__(self, name: str) -> Variable:
        return _make_empty(name, {})


def _make_empty(name: str, attrs: Mapping[str, Any]) -> Variable:
    absent: Any = None
    return Variable(name, (), (), attrs, absent, absent)


def list_programs(variables: Variables) -> list[str]:
    """Return the programs that the history says have worked on the file."""
    commands = re.findall(r">>>\s*(\S+)", variables[FILE].get_keyword("history"))
    return [command.rpartition("/")[2] for command in commands]


def read_hdf5_variables(location: Location) -> Variables:
    with open_hdf5(location) as top:
        if MINC2_ROOT not in top:
            raise ValueError(f"it is HDF5, but has no group {MINC2_ROOT!r}, so it is not MINC.")
        root = top[MINC2_ROOT]
        groups = (root[name] for name in ("dimensions", "image/0"))
        found = {path.removeprefix("info/"): root[path] for path in _INFO if path in root}
        found |= {name: group[name] for group in groups for name in group}
        variables = {name: _make_hdf5_variable(name, found[name], location) for name in found}
        return Variables(variables | {FILE: _make_empty(FILE, _read_hdf5_attrs(root))})


def _read_hdf5_attrs(stored: Any) -> dict[str, Any]:
    """Return the attributes in use. The labels' names, from the dtype, are listed as ``enum``."""
    from h5py import check_enum_dtype

    attrs = {key: stored.attrs[key] for key in _USED_ATTRS if key in stored.attrs}
    names = check_enum_dtype(stored.dtype) if hasattr(stored, "dtype") else None
    return attrs if names is None else attrs | {"enum": names}


def _make_hdf5_variable(name: str, stored: Any, location: Location) -> Variable:
    attrs = _read_hdf5_attrs(stored)
    shape = getattr(stored, "shape", None) or ()
    order = attrs.get("dimorder", "")
    order = order.decode("latin-1") if isinstance(order, bytes) else str(order)
    # A single number may keep the dimorder of the list that it once was.
    dims = tuple(dim.strip("\0 ") for dim in order.split(",") if dim)[: len(shape)]
    source = functools.partial(_open_hdf5_source, location, stored.name)
    return Variable(name, dims, shape, attrs, source, lambda: source().read(()))


def _open_hdf5_source(location: Location, path: str) -> DatasetSource:
    with open_hdf5(location) as top:
        stored = top[path]
        if getattr(stored, "shape", None) is None or stored.dtype.kind not in "iuf":
            raise ValueError(f"its {path} holds no plain numbers. Convert it with mincreshape.")
        chunks = stored.chunks or (*(1 for _ in stored.shape[:-2]), *stored.shape[-2:])
        require_readable(stored, path, chunks)
        require_sane_shape(stored.shape, f"the shape of its {path}")
        if stored.shape and not stored.id.get_storage_size():
            raise ValueError(f"its {path} was never written. Make the file again.")
        dtype = np.dtype(stored.dtype.str).newbyteorder("=")
        return DatasetSource(location, path, stored.shape, dtype, chunks, location.stamp())


def read_netcdf_variables(location: Location) -> Variables:
    with location.open() as file:
        try:
            return _parse_netcdf(_NetcdfHeader(open_decompressed(file)), location)
        except (EOFError, LookupError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(
                f"its netCDF header is cut short or damaged ({error!r}). Copy it again."
            ) from error


class _NetcdfHeader:
    """Reads the items of a netCDF header in turn. Each is big-endian, and padded to four bytes."""

    def __init__(self, file: BinaryIO | gzip.GzipFile) -> None:
        self._file = file
        self._bytes_left, self._entries_left = MAX_METADATA_BYTES, _MAX_ENTRIES

    def read_bytes(self, count: int) -> bytes:
        padded = count + -count % 4
        self._bytes_left -= padded
        if self._bytes_left < 0 or len(data := self._file.read(padded)) < padded:
            raise EOFError(f"{count} more bytes are needed")
        return bytes(data[:count])

    def read_number(self, size: int = 4) -> int:
        return int.from_bytes(self.read_bytes(size))

    def read_name(self) -> str:
        return self.read_bytes(self.read_number()).decode("latin-1")

    def start_list(self, tag: int) -> range:
        found, count = self.read_number(), self.read_number()
        self._entries_left -= count
        if (found != tag and (found or count)) or self._entries_left < 0:
            raise LookupError(f"a list has the tag {found} and {count} entries")
        return range(count)

    def read_attributes(self) -> dict[str, Any]:
        return {self.read_name(): self._read_values() for _ in self.start_list(_ATTRIBUTES)}

    def _read_values(self) -> bytes | NDArray[Any]:
        dtype = np.dtype(_NETCDF_TYPES[self.read_number()])
        data = self.read_bytes(self.read_number() * dtype.itemsize)
        return data if dtype.kind == "S" else np.frombuffer(data, dtype)


def _parse_netcdf(header: _NetcdfHeader, location: Location) -> Variables:
    offset_size = 4 * header.read_bytes(4)[3]  # the magic ends with the version, 1 or 2
    record_count = header.read_number()
    all_dims = [(header.read_name(), header.read_number()) for _ in header.start_list(_DIMENSIONS)]
    variables = Variables({FILE: _make_empty(FILE, header.read_attributes())})
    listed = []
    for _ in header.start_list(_VARIABLES):
        name = header.read_name()
        if (count := header.read_number()) > _MAX_DIMS:
            raise LookupError(f"a variable has {count} dimensions")
        dims = [all_dims[header.read_number()] for _ in range(count)]
        attrs = header.read_attributes()
        dtype = np.dtype(_NETCDF_TYPES[header.read_number()])
        header.read_number()  # the size in bytes, which follows from the shape
        listed.append((name, dims, attrs, dtype, header.read_number(offset_size)))
    # Variables whose first dimension has the length 0 grow along it, and are interleaved.
    slabs = {
        name: dtype.itemsize * math.prod(size for _, size in dims[1:])
        for name, dims, _, dtype, _ in listed
        if dims and dims[0][1] == 0
    }
    record_size = sum(size + (-size % 4 if len(slabs) > 1 else 0) for size in slabs.values())
    for name, dims, attrs, dtype, offset in listed:
        shape = tuple(size or record_count for _, size in dims)
        step = record_size if name in slabs else None
        stored = _apply_signtype(dtype, attrs)
        source = functools.partial(open_raw, location, offset, shape, stored, None, step)
        # A raw source reads rows, so a list or a single number needs two more axes.
        padded = functools.partial(open_raw, location, offset, (*shape, 1, 1), stored, None, step)
        values = functools.partial(_read_all, padded)
        names = tuple(dim for dim, _ in dims)
        variables[name] = Variable(name, names, shape, attrs, source, values)
    return variables


def _apply_signtype(dtype: np.dtype[Any], attrs: dict[str, Any]) -> np.dtype[Any]:
    """Apply ``signtype``, since netCDF has only signed integers. Bytes default to unsigned."""
    stated = bytes(attrs.get("signtype", b"unsigned" if dtype.itemsize == 1 else b"signed"))
    unsigned = dtype.kind == "i" and stated.lower().startswith(b"unsigned")
    return np.dtype(f">u{dtype.itemsize}") if unsigned else dtype


def _read_all(opener: Callable[[], RawSource]) -> NDArray[Any]:
    source = opener()
    return source.read((slice(None),) * len(source.shape), checked=False)[..., 0, 0]
