"""The header of a classic netCDF file. The libraries would read its voxels too."""

import functools
import gzip
import math
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xvox.formats.gzipped import unpacking
from xvox.formats.minc.stored import FILE, Variable, make_empty
from xvox.formats.raw_source import RawSource, open_raw
from xvox.storage.location import MAX_METADATA_BYTES, Location

_TYPES = {1: "i1", 2: "S1", 3: ">i2", 4: ">i4", 5: ">f4", 6: ">f8"}
_DIMENSIONS, _VARIABLES, _ATTRIBUTES = 10, 11, 12
_MAX_ENTRIES, _MAX_DIMS = 2**17, 32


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
