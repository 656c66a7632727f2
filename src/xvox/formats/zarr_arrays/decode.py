"""From a chunk's bytes to its values.

The usual codecs are called directly, on the reader's thread; zarr decodes all others.
"""

import functools
import struct
from collections.abc import Callable
from typing import Any

import google_crc32c
import numpy as np
import zarr  # noqa: F401  Loaded here, so that opening a level does not import it on many threads.
from numcodecs import blosc, zstd
from numpy.typing import NDArray

from xvox.formats.chunking import GZIP, ZLIB, inflate
from xvox.formats.zarr_arrays.layout import Layout, array_in_memory, byte_order

Bytes = bytes | memoryview
Decoder = Callable[[Bytes], NDArray[Any]]


def without_checksum(data: Bytes, limit: int = 0) -> Bytes:
    if struct.pack("<I", google_crc32c.value(bytes(data[:-4]))) != data[-4:]:
        raise ValueError("its checksum does not match")
    return data[:-4]


def _zstd_size(data: Bytes) -> int:
    """What the frame's header claims (RFC 8878, 3.1.1.1), or 0."""
    flags = data[4] if len(data) > 4 else 0
    single_segment = flags >> 5 & 1
    start = 6 - single_segment + (0, 1, 2, 4)[flags & 3]
    return int.from_bytes(data[start : start + (single_segment, 2, 4, 8)[flags >> 6]], "little")


def _unzstd(data: Bytes, limit: int) -> Bytes:
    if _zstd_size(data) > limit:
        raise ValueError(f"its zstd header claims {_zstd_size(data)} bytes")
    return bytes(zstd.decompress(data))


def _unblosc(data: Bytes, limit: int) -> Bytes:
    # Blosc believes its header, and would read past the end of data that is cut short.
    size, _, stored = struct.unpack_from("<III", data, 4)
    if size > limit or stored > len(data):
        raise ValueError("its Blosc header does not fit it")
    return bytes(blosc.decompress(data))


_UNPACKERS: dict[str, Callable[[Bytes, int], Bytes]] = {
    "blosc": _unblosc,
    "crc32c": without_checksum,
    "gzip": functools.partial(inflate, wrapper=GZIP),
    "zlib": functools.partial(inflate, wrapper=ZLIB),
    "zstd": _unzstd,
}


def decoder_for(layout: Layout) -> Decoder:
    """It raises any Exception for a damaged chunk."""
    document, order = layout.document, list(range(len(layout.shape)))
    if document["zarr_format"] == 2:
        names = [document["compressor"]["id"]] if document.get("compressor") else []
        order = order[::-1] if document.get("order") == "F" else order
        plain, dtype = not document.get("filters"), layout.dtype
    else:
        codecs = list(layout.codecs)
        if codecs[0]["name"] == "transpose":
            order = list(codecs.pop(0)["configuration"]["order"])
        plain, names = codecs[0]["name"] == "bytes", [codec["name"] for codec in codecs[1:]]
        dtype = layout.dtype.newbyteorder(">" if byte_order(codecs[0]) == ">" else "<")
    if plain and set(names) <= _UNPACKERS.keys():
        return functools.partial(_decode, layout, names[::-1], dtype, order)
    return functools.partial(_decode_with_zarr, layout)


def _decode(
    layout: Layout, names: list[str], dtype: np.dtype[Any], order: list[int], data: Bytes
) -> NDArray[Any]:
    for name in names:
        data = _UNPACKERS[name](data, layout.largest_encoded)
    if len(data) != layout.chunk_bytes:
        raise ValueError(f"it holds {len(data)} bytes, not {layout.chunk_bytes}")
    stored = np.frombuffer(data, dtype).reshape([layout.chunks[axis] for axis in order])
    return stored.transpose(np.argsort(order))


def _decode_with_zarr(layout: Layout, data: Bytes) -> NDArray[Any]:
    document = layout.document | {"shape": layout.chunks}
    if document["zarr_format"] == 3:
        grid = {"name": "regular", "configuration": {"chunk_shape": layout.chunks}}
        document |= {"chunk_grid": grid, "codecs": layout.codecs}
    key = layout.key([0] * len(layout.shape), layout.separators[0])
    return np.asarray(array_in_memory(document, {key: bytes(data)})[...])
