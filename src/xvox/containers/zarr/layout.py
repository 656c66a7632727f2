"""Parse a Zarr 2 or 3 array's metadata into the names, shapes and codecs of its chunks."""

import functools
import json
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from xvox.containers.checks import require_sane_shape

Codec = dict[str, Any]

METADATA_FILES = {2: ".zarray", 3: "zarr.json"}
NUMCODECS_PREFIX = "numcodecs."
_MAX_CHUNK_BYTES = 2**31
_MAX_CHUNKS_IN_SHARD = 2**22
_WIDENING_FILTERS = {"astype", "delta", "fixedscaleoffset", "quantize"}  # may store a wider dtype
# Only codecs of fixed size may encode a shard's index. These are the bytes that each one adds.
_ADDED_BYTES = {"bytes": 0, "transpose": 0, "shuffle": 0} | dict.fromkeys(
    ("crc32c", "crc32", "adler32", "fletcher32", "jenkins_lookup3"), 4
)


def get_codec_name(codec: Codec) -> str:
    name = str(codec["name"]).removeprefix(NUMCODECS_PREFIX)
    return "bytes" if name == "endian" else name


def _make_transpose(order: Any) -> Codec:
    return {"name": "transpose", "configuration": {"order": list(order)}}


@dataclass(frozen=True, eq=False)
class Sharding:
    """``counts`` is the number of inner chunks in a shard, along each axis of the array."""

    counts: tuple[int, ...]
    index_first: bool
    index: "Encoding"
    inner: "Encoding"

    @property
    def index_bytes(self) -> int:
        names = map(get_codec_name, self.index.codecs)
        return self.index.nbytes + sum(_ADDED_BYTES[name] for name in names)


@dataclass(frozen=True, eq=False)
class Encoding:
    """The encoding of a chunk or shard, as in Zarr 3. A shard's ``codecs`` act on all its bytes."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    codecs: list[Codec]
    sharding: Sharding | None = None

    @classmethod
    def parse(cls, shape: Sequence[int], dtype: np.dtype[Any], listed: list[Any]) -> "Encoding":
        if not all(type(size) is int and size > 0 for size in shape):
            raise ValueError(f"its chunks are {shape}, not whole numbers above 0")
        codecs = [{"name": codec} if isinstance(codec, str) else codec for codec in listed]
        order, rest = split_transposes(codecs, len(shape))
        if get_codec_name(rest[0]) != "sharding_indexed":
            return cls(tuple(shape), dtype, codecs)
        sharding = _parse_sharding(tuple(shape), dtype, order, rest[0]["configuration"])
        return cls(tuple(shape), dtype, rest[1:], sharding)

    @functools.cached_property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def innermost(self) -> "Encoding":
        return self if self.sharding is None else self.sharding.inner.innermost

    @functools.cached_property
    def max_encoded_bytes(self) -> int:
        """A limit on the stored bytes, far above what any codec makes of random values."""
        return self._largest_without_margin + 2**16

    @property
    def _largest_without_margin(self) -> int:
        if (sharding := self.sharding) is not None:
            each = sharding.inner._largest_without_margin + 2**7
            return sharding.index_bytes + math.prod(sharding.counts) * each
        widens = _WIDENING_FILTERS.intersection(map(get_codec_name, self.codecs))
        return 2 * max(self.nbytes, 8 * math.prod(self.shape) if widens else 0)


def split_transposes(codecs: list[Codec], ndim: int) -> tuple[list[int], list[Codec]]:
    """Return the order of axes that the leading transposes make, and the other codecs."""
    order, rest = list(range(ndim)), list(codecs)
    while get_codec_name(rest[0]) == "transpose":
        stated = rest.pop(0)["configuration"]["order"]
        if sorted(stated) != list(range(ndim)):
            raise ValueError(f"it transposes {ndim} axes to the order {stated}")
        order = [order[axis] for axis in stated]
    return order, rest


def _parse_sharding(
    shape: tuple[int, ...], dtype: np.dtype[Any], order: list[int], settings: dict[str, Any]
) -> Sharding:
    """Treat a transposed shard as a plain one whose index and chunks are each transposed."""
    ndim, stated = len(shape), settings["chunk_shape"]
    if len(stated) != ndim:
        raise ValueError(f"its shards of {shape} have chunks of {stated}")
    inner_shape = [stated[order.index(axis)] for axis in range(ndim)]
    transposes = [] if order == sorted(order) else [_make_transpose(order)]
    inner = Encoding.parse(inner_shape, dtype, transposes + settings["codecs"])
    counts, remainders = zip(*map(divmod, shape, inner_shape), strict=True)
    if any(remainders):
        raise ValueError(f"its shards of {shape} do not divide into chunks of {inner.shape}")
    if math.prod(shape) // math.prod(inner.innermost.shape) > _MAX_CHUNKS_IN_SHARD:
        raise ValueError(
            f"its shards of {shape} have chunks of {inner.innermost.shape}, and the limit is "
            f"{_MAX_CHUNKS_IN_SHARD} a shard"
        )
    listed = [_make_transpose([*order, ndim]), *settings["index_codecs"]]
    index = Encoding.parse((*counts, 2), np.dtype(np.uint64), listed)
    if index.sharding or not _ADDED_BYTES.keys() >= {*map(get_codec_name, index.codecs)}:
        raise ValueError(f"the codecs {listed[1:]} of its shard indexes have no fixed size")
    if (location := settings.get("index_location", "end")) not in ("start", "end"):
        raise ValueError(f"its shards have their index at {location!r}")
    return Sharding(counts, location == "start", index, inner)


def open_in_memory(document: dict[str, Any], chunks: dict[str, bytes] | None = None) -> Any:
    import zarr
    from zarr.buffer.cpu import Buffer
    from zarr.storage import MemoryStore

    files = {METADATA_FILES[document["zarr_format"]]: json.dumps(document).encode()}
    store = MemoryStore({k: Buffer.from_bytes(v) for k, v in (files | (chunks or {})).items()})
    return zarr.open_array(store, mode="r", zarr_format=document["zarr_format"])


def replace_chunks(document: dict[str, Any], shape: Sequence[int], codecs: list[Codec]) -> Any:
    """Return Zarr 3 metadata with other chunks."""
    grid = {"name": "regular", "configuration": {"chunk_shape": list(shape)}}
    return document | {"chunk_grid": grid, "codecs": codecs}


@dataclass(frozen=True, eq=False)
class ChunkLayout:
    """``file`` is the encoding of one file. If no separator is stated, there are two to try."""

    document: dict[str, Any]
    shape: tuple[int, ...]
    fill: Any
    file: Encoding
    prefix: tuple[str, ...]
    separators: tuple[str, ...]

    @classmethod
    def parse(cls, document: Any) -> "ChunkLayout":
        try:
            require_sane_shape(document["shape"], "its shape")
            refuse_pickles(document)
            # zarr warns of codecs outside the specification, which a reader cannot help.
            with warnings.catch_warnings(action="ignore"):
                parse = _parse_version_2 if document["zarr_format"] == 2 else _parse_version_3
                array, file, prefix, separators = parse(document)
        except (
            ArithmeticError,
            AttributeError,
            LookupError,
            NotImplementedError,
            RecursionError,
            TypeError,
        ) as error:
            raise ValueError(f"its metadata cannot be used: {error!r}") from error
        fill = 0 if array.fill_value is None else array.fill_value
        layout = cls(document, array.shape, fill, file, prefix, separators)
        if len(file.shape) != len(array.shape) or layout.chunk.nbytes > _MAX_CHUNK_BYTES:
            raise ValueError(f"its chunks are {layout.chunk.shape}, and the limit is 2 GiB a chunk")
        return layout

    @property
    def sharding(self) -> Sharding | None:
        """The sharding, or None if a file must be read whole, as a compressed shard must."""
        return None if self.file.codecs else self.file.sharding

    @property
    def chunk(self) -> Encoding:
        """The encoding of the smallest unit that can be read."""
        return self.file if self.sharding is None else self.sharding.inner

    def key(self, number: Sequence[int], separator: str) -> str:
        return separator.join([*self.prefix, *map(str, number)]) or "0"


def refuse_pickles(document: dict[str, Any]) -> None:
    codecs = [document.get(key) for key in ("compressor", "filters", "codecs")]
    if "pickle" in json.dumps(codecs):
        raise ValueError("its chunks are pickles, which could run any code")


# zarr's array, and the ``file``, ``prefix`` and ``separators`` of a `ChunkLayout`.
_Parts = tuple[Any, Encoding, tuple[str, ...], tuple[str, ...]]


def _parse_version_2(document: dict[str, Any]) -> _Parts:
    array, stated = open_in_memory(document), document.get("dimension_separator")
    codecs = [_make_transpose(range(array.ndim)[::-1])] * (document.get("order") == "F")
    endian = "big" if array.dtype.str.startswith(">") else "little"
    codecs.append({"name": "bytes", "configuration": {"endian": endian}})
    for codec in filter(None, [*(document.get("filters") or ()), document.get("compressor")]):
        codecs.append({"name": NUMCODECS_PREFIX + codec["id"], "configuration": codec})
    file = Encoding.parse(array.chunks, array.dtype, codecs)
    return array, file, (), (stated,) if stated else (".", "/")


def _parse_version_3(document: dict[str, Any]) -> _Parts:
    if (grid := document["chunk_grid"])["name"] != "regular":
        raise ValueError(f"its chunk grid is {grid['name']!r}, not regular")
    shape, codecs = grid["configuration"]["chunk_shape"], document["codecs"]
    # zarr refuses some valid shards, so give it only their chunks. It parses the dtype.
    chunk = Encoding.parse(shape, np.dtype(np.uint8), codecs).innermost
    array = open_in_memory(replace_chunks(document, chunk.shape, chunk.codecs))
    keys = array.metadata.chunk_key_encoding
    prefix = ("c",) if keys.name == "default" else ()
    return array, Encoding.parse(shape, array.dtype, codecs), prefix, (keys.separator,)
