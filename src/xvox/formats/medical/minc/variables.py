"""What MINC 1 and 2 both hold, whichever container it came from.
The variables of a MINC 2 file.
The header of a classic netCDF file. The libraries would read its voxels too.
"""

import contextlib
import functools
import gzip
import math
import re
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xvox.containers.checks import check_text, reading_voxels, require_sane_shape
from xvox.containers.compression import unpacking
from xvox.containers.hdf5 import hdf5_file
from xvox.containers.raw import RawSource, open_raw
from xvox.formats.registry import MINC2_ROOT
from xvox.multiscale.chunks import Box
from xvox.multiscale.source import VoxelSource
from xvox.storage.location import MAX_METADATA_BYTES, Location

MAX_SMALL_VALUES = 2**24  # of image-min, image-max or a dimension's own values
FILE = ""  # the name under which the file's own attributes are listed among its variables

_ATTRS = (
    *("complete", "dimorder", "direction_cosines", "spacing", "start", "step", "units"),
    *("valid_max", "valid_min", "valid_range", "alignment", "width", "class", "history"),
    *("modality", "manufacturer", "software_version"),
    *("bvalues", "direction_x", "direction_y", "direction_z"),
)
# The tools of MINC 1 put the lengths of frames here, and not with the dimensions.
_INFO = ("info/study", "info/acquisition", "info/time-width")
_MAX_CHUNK = 2**31

_TYPES = {1: "i1", 2: "S1", 3: ">i2", 4: ">i4", 5: ">f4", 6: ">f8"}
_DIMENSIONS, _VARIABLES, _ATTRIBUTES = 10, 11, 12
_MAX_ENTRIES, _MAX_DIMS = 2**17, 32


@dataclass(frozen=True, eq=False)
class Variable:
    """Nothing is read or checked until ``source`` or ``values`` is called."""

    name: str
    dims: tuple[str, ...]
    shape: tuple[int, ...]
    attrs: Mapping[str, Any]
    source: Callable[[], VoxelSource]
    values: Callable[[], NDArray[Any]]

    def string(self, key: str) -> str:
        """Return it without the underscores that pad MINC's words."""
        value = self.attrs.get(key, "")
        text = value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)
        return check_text(text.strip("\0_ "), "This MINC header")

    def text(self, key: str) -> str:
        return self.string(key).lower()

    def listed(self, key: str) -> NDArray[np.float64]:
        """Return any count of numbers. Some pipelines store them as text."""
        value = self.attrs.get(key, ())
        if isinstance(value, bytes | str):
            with contextlib.suppress(ValueError):
                value = np.array(self.string(key).replace(",", " ").split(), float)
        return replace(self, attrs={key: value}).numbers(key, *np.zeros(np.size(value)))

    def numbers(self, key: str, *default: float) -> NDArray[np.float64]:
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

    def small_values(self) -> NDArray[np.float64]:
        if np.prod(self.shape, dtype=float) > MAX_SMALL_VALUES:
            raise ValueError(f"its {self.name} has the shape {self.shape}; it must be damaged.")
        with np.errstate(invalid="ignore"):
            return self.values().astype(np.float64)


Variables = Mapping[str, Variable]


def make_empty(name: str, attrs: Mapping[str, Any]) -> Variable:
    absent: Any = None
    return Variable(name, (), (), attrs, absent, absent)


def variable_of(variables: Variables, name: str) -> Variable:
    """A variable that the file lacks has the defaults."""
    return variables.get(name) or make_empty(name, {})


def list_programs(variables: Variables) -> list[str]:
    """Return the programs that the history says have worked on the file."""
    commands = re.findall(r">>>\s*(\S+)", variables[FILE].text("history"))
    return [command.rpartition("/")[2] for command in commands]


def read_hdf5_variables(location: Location) -> dict[str, Variable]:
    with hdf5_file(location) as top:
        if MINC2_ROOT not in top:
            raise ValueError(f"it is HDF5, but has no group {MINC2_ROOT!r}, so it is not MINC.")
        root = top[MINC2_ROOT]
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


def read_netcdf_variables(location: Location) -> dict[str, Variable]:
    with location.open() as file:
        try:
            return _variables(_Header(unpacking(file)), location)
        except (EOFError, LookupError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(
                f"its netCDF header is cut short or damaged ({error!r}). Copy it again."
            ) from error


class _Header:
    """Every item is big-endian, and padded to four bytes."""

    def __init__(self, file: Any) -> None:
        self._file, self._bytes_left, self._entries_left = file, MAX_METADATA_BYTES, _MAX_ENTRIES

    def take(self, count: int) -> bytes:
        padded = count + -count % 4
        self._bytes_left -= padded
        if self._bytes_left < 0 or len(data := self._file.read(padded)) < padded:
            raise EOFError(f"{count} more bytes are needed")
        return bytes(data[:count])

    def number(self, size: int = 4) -> int:
        return int.from_bytes(self.take(size))

    def name(self) -> str:
        return self.take(self.number()).decode("latin-1")

    def entries(self, tag: int) -> range:
        found, count = self.number(), self.number()
        self._entries_left -= count
        if (found != tag and (found or count)) or self._entries_left < 0:
            raise LookupError(f"a list has the tag {found} and {count} entries")
        return range(count)

    def attributes(self) -> dict[str, Any]:
        return {self.name(): self._values() for _ in self.entries(_ATTRIBUTES)}

    def _values(self) -> Any:
        dtype = np.dtype(_TYPES[self.number()])
        data = self.take(self.number() * dtype.itemsize)
        return data if dtype.kind == "S" else np.frombuffer(data, dtype)


def _variables(header: _Header, location: Location) -> dict[str, Variable]:
    offset_size, records = 4 * header.take(4)[3], header.number()
    dims = [(header.name(), header.number()) for _ in header.entries(_DIMENSIONS)]
    variables = {FILE: make_empty(FILE, header.attributes())}
    listed = []
    for _ in header.entries(_VARIABLES):
        name, count = header.name(), header.number()
        if count > _MAX_DIMS:
            raise LookupError(f"a variable has {count} dimensions")
        own, attrs = [dims[header.number()] for _ in range(count)], header.attributes()
        dtype, _size = np.dtype(_TYPES[header.number()]), header.number()
        listed.append((name, own, attrs, dtype, header.number(offset_size)))
    # Variables whose first dimension has the length 0 grow along it, and are interleaved.
    slabs = {
        name: dtype.itemsize * math.prod(size for _, size in own[1:])
        for name, own, _, dtype, _ in listed
        if own and own[0][1] == 0
    }
    record = sum(size + (-size % 4 if len(slabs) > 1 else 0) for size in slabs.values())
    for name, own, attrs, dtype, offset in listed:
        shape = tuple(size or records for _, size in own)
        step, stored = record if name in slabs else None, _signed(dtype, attrs)
        source = functools.partial(open_raw, location, offset, shape, stored, None, step)
        # Two more axes, so that a list or a single number is stored as rows are.
        padded = functools.partial(open_raw, location, offset, (*shape, 1, 1), stored, None, step)
        values = functools.partial(_all_values, padded)
        variables[name] = Variable(name, tuple(dim for dim, _ in own), shape, attrs, source, values)
    return variables


def _signed(dtype: np.dtype[Any], attrs: dict[str, Any]) -> np.dtype[Any]:
    """netCDF has only signed integers, so MINC says which are meant. Its bytes are unsigned."""
    stated = bytes(attrs.get("signtype", b"unsigned" if dtype.itemsize == 1 else b"signed"))
    unsigned = dtype.kind == "i" and stated.lower().startswith(b"unsigned")
    return np.dtype(f">u{dtype.itemsize}") if unsigned else dtype


def _all_values(opener: "functools.partial[RawSource]") -> NDArray[Any]:
    source = opener()
    return source.read((slice(None),) * len(source.shape), checked=False)[..., 0, 0]
