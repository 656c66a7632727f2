"""The header of one DAT stream."""

import struct
from dataclasses import dataclass
from typing import Any

import numpy as np

from xvox.formats.packed import size_of
from xvox.storage.location import Location

_DTYPES = {2: "float32", 3: "complex64", 4: "float64", 5: "complex128"}


@dataclass(frozen=True)
class Stream:
    """``buffers`` of ``elements`` each start at ``offset``, ``step`` bytes apart."""

    dtype: np.dtype[Any]
    offset: int
    buffers: int
    elements: int
    step: int

    @classmethod
    def of(cls, file: Location) -> "Stream":
        if (size := size_of(file)) < 48:
            raise ValueError(f"{file.name} is empty or cut short: {size} bytes. Copy it again.")
        fields = struct.unpack("<6Q", file.read_exactly(0, 48))
        version, offset, buffers, elements, padding, code = fields
        if version > 1 or offset < 40 + 8 * version:
            raise ValueError(
                f"{file.name} has the version {version} and a header of {offset} bytes, so it is "
                "no EchoFrame stream of version 0 or 1. Check the file."
            )
        if not buffers or not elements:
            raise ValueError(
                f"{file.name} counts {buffers} buffers of {elements} values. Its recording was "
                "empty, or was not closed."
            )
        dtype = _dtype(file.name, code if version else 0)
        length = elements * dtype.itemsize
        if (end := offset + buffers * (length + padding) - padding) > size:
            raise ValueError(f"{file.name} is cut short: {size} of {end} bytes. Copy it again.")
        return cls(dtype, offset, buffers, elements, length + (padding if buffers > 1 else 0))


def holds_images(name: str) -> bool:
    """The channel data and its time tags have names that start with ``rf``."""
    return not name.lower().startswith(("rf_", "rftimetag", "."))


def _dtype(name: str, code: int) -> np.dtype[Any]:
    if not holds_images(name) or (code and code not in _DTYPES):
        raise ValueError(
            f"{name} holds channel data, or values of a type ({code}) that xvox does not read. "
            "Open bf_acq.dat or pdi_acq.dat, stored in single or double precision."
        )
    return np.dtype(_DTYPES.get(code, "float32" if "pdi" in name.lower() else "complex64"))
