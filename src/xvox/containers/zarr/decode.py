"""Decode the bytes of a Zarr chunk. A damaged chunk may raise any Exception.

Decompression runs here, on the reader's thread and within a size limit. Only unusual codecs are
passed on to the zarr library.
"""

import math
import struct
from collections.abc import Callable, Iterator
from typing import Any

import google_crc32c
import numcodecs
import numpy as np
import zarr  # noqa: F401  Loaded here, so that opening a level does not import it on many threads.
from numcodecs.compat import ensure_contiguous_ndarray
from numpy.typing import NDArray

from xvox.containers import compression
from xvox.containers.compression import Bytes
from xvox.containers.zarr.layout import (
    NUMCODECS_PREFIX,
    ChunkLayout,
    Codec,
    Encoding,
    Sharding,
    get_codec_name,
    open_in_memory,
    replace_chunks,
    split_transposes,
)

ABSENT = 2**64 - 1  # the offset and the size that a shard's index gives to a missing chunk

_DECOMPRESSORS: dict[str, Callable[[Bytes, int], bytes]] = {
    "blosc": compression.unblosc,
    "bz2": compression.unbzip2,
    "gzip": compression.ungzip,
    "lz4": compression.unlz4,
    "zlib": compression.unzlib,
}


def decode_chunk(layout: ChunkLayout, data: Bytes) -> NDArray[Any]:
    encoding = layout.chunk
    if encoding.sharding is None:
        return _to_values(layout, encoding, *_unpack(encoding, data, encoding.max_encoded_bytes))
    values = np.full(encoding.shape, layout.fill, encoding.dtype)
    for target, chunk, codecs, raw in _unpack_nested(encoding, data, values, 0):
        target[...] = _to_values(layout, chunk, codecs, raw)
    return values


def decode_index(sharding: Sharding, data: Bytes) -> NDArray[np.uint64]:
    """Return the offset and the size of each inner chunk, along the last axis."""
    index = sharding.index
    return _from_bytes(index, *_unpack(index, data, index.max_encoded_bytes))


def require_within(layout: ChunkLayout, data: Bytes, limit: int) -> None:
    """Raise if a file unpacks to over ``limit`` bytes, before zarr decodes it without a limit."""
    total = 0
    placeholder = np.broadcast_to(0, layout.file.shape)
    for _, chunk, codecs, raw in _unpack_nested(layout.file, data, placeholder, limit):
        if (total := total + len(raw)) > limit:
            raise ValueError(f"it unpacks to over {limit} bytes")
        # Text starts with its number of entries, and the decoder allocates them all at once.
        is_text = get_codec_name(codecs[-1]).startswith("vlen")
        if is_text and (count := int.from_bytes(raw[:4], "little")) > math.prod(chunk.shape):
            raise ValueError(f"a chunk of {chunk.shape} claims {count} entries")


def _unpack_nested(
    encoding: Encoding, data: Bytes, values: NDArray[Any], limit: int
) -> Iterator[tuple[NDArray[Any], Encoding, list[Codec], Bytes]]:
    """Yield each innermost chunk's part of ``values``, its encoding, and `_unpack`'s result."""
    codecs, data = _unpack(encoding, data, max(limit, encoding.max_encoded_bytes))
    if (sharding := encoding.sharding) is None:
        yield values, encoding, codecs, data
        return
    if codecs:
        raise ValueError(f"its shards have the unknown codec {codecs[-1]['name']!r}")
    data, length = memoryview(data), sharding.index_bytes
    index = decode_index(sharding, data[:length] if sharding.index_first else data[-length:])
    for number in np.argwhere((index != ABSENT).any(axis=-1)).tolist():
        offset, size = index[tuple(number)].tolist()
        if offset + size > len(data):
            raise ValueError("a shard's index points past its end")
        edges = zip(number, sharding.inner.shape, strict=True)
        box = tuple(slice(n * edge, (n + 1) * edge) for n, edge in edges)
        yield from _unpack_nested(sharding.inner, data[offset : offset + size], values[box], limit)


def _unpack(encoding: Encoding, data: Bytes, limit: int) -> tuple[list[Codec], Bytes]:
    """Undo the bytes-to-bytes codecs, and return the remaining codecs and their data."""
    codecs = list(encoding.codecs)
    while codecs:
        name, settings = get_codec_name(codecs[-1]), codecs[-1].get("configuration") or {}
        if name == "zstd":
            data = compression.unzstd(data, limit, encoding.nbytes)
        elif name in _DECOMPRESSORS:
            data = _DECOMPRESSORS[name](data, limit)
        elif name == "lzma":
            options = settings.get("format", 1), settings.get("filters")
            data = compression.unlzma(data, limit, *options)
        elif codecs[-1]["name"] == "crc32c":
            data = _strip_checksum(data)
        elif encoding.dtype.kind in "OT" or not _ends_in_bytes_filter(encoding, codecs):
            break
        else:
            defaults = {"elementsize": encoding.dtype.itemsize} if name == "shuffle" else {}
            settings = settings if "id" in settings else defaults | settings | {"id": name}
            decoded = numcodecs.get_codec(settings).decode(data)
            data = ensure_contiguous_ndarray(decoded).view(np.uint8).data
        codecs.pop()
    return codecs, data


def _ends_in_bytes_filter(encoding: Encoding, codecs: list[Codec]) -> bool:
    follows_bytes = encoding.sharding is not None or "bytes" in map(get_codec_name, codecs)
    return follows_bytes and codecs[-1]["name"].startswith(NUMCODECS_PREFIX)


def _strip_checksum(data: Bytes) -> Bytes:
    if struct.pack("<I", google_crc32c.value(bytes(data[:-4]))) != data[-4:]:
        raise ValueError("its checksum does not match")
    return data[:-4]


def _to_values(
    layout: ChunkLayout, chunk: Encoding, codecs: list[Codec], data: Bytes
) -> NDArray[Any]:
    if {*map(get_codec_name, codecs)} <= {"transpose", "bytes"}:
        return _from_bytes(chunk, codecs, data)
    document = replace_chunks(layout.document, chunk.shape, codecs) | {"shape": chunk.shape}
    key = layout.key([0] * len(chunk.shape), layout.separators[0])
    return np.asarray(open_in_memory(document, {key: bytes(data)})[...])


def _from_bytes(chunk: Encoding, codecs: list[Codec], data: Bytes) -> NDArray[Any]:
    if len(data) != chunk.nbytes:
        raise ValueError(f"it holds {len(data)} bytes, not {chunk.nbytes}")
    order, (serializer,) = split_transposes(codecs, len(chunk.shape))
    is_big = (serializer.get("configuration") or {}).get("endian") == "big"
    stored = np.frombuffer(data, chunk.dtype.newbyteorder(">" if is_big else "<"))
    return stored.reshape([chunk.shape[axis] for axis in order]).transpose(np.argsort(order))
