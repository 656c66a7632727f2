"""Where an array keeps its chunks, from its metadata."""

import json
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from xvox.formats.chunking import require_sane_shape
from xvox.formats.zarr_arrays.encoding import NUMCODECS, Codec, Encoding, Sharding, transposition

METADATA_FILES = {2: ".zarray", 3: "zarr.json"}
MAX_CHUNK_BYTES = 2**31


def array_in_memory(document: dict[str, Any], chunks: dict[str, Any] | None = None) -> Any:
    import zarr
    from zarr.core.buffer.cpu import Buffer
    from zarr.storage import MemoryStore

    files = {METADATA_FILES[document["zarr_format"]]: json.dumps(document).encode()}
    store = MemoryStore({k: Buffer.from_bytes(v) for k, v in (files | (chunks or {})).items()})
    return zarr.open_array(store, mode="r", zarr_format=document["zarr_format"])


def with_chunks(document: dict[str, Any], shape: Sequence[int], codecs: list[Codec]) -> Any:
    """Return Zarr 3 metadata with other chunks."""
    grid = {"name": "regular", "configuration": {"chunk_shape": list(shape)}}
    return document | {"chunk_grid": grid, "codecs": codecs}


@dataclass(frozen=True, eq=False)
class ChunkLayout:
    """``file`` is the encoding of one file. ``separators`` has two if none is stated."""

    document: dict[str, Any]
    shape: tuple[int, ...]
    fill: Any
    file: Encoding
    prefix: tuple[str, ...]
    separators: tuple[str, ...]

    @classmethod
    def of(cls, document: Any) -> "ChunkLayout":
        try:
            require_sane_shape(document["shape"], "its shape")
            refuse_code(document)
            # Such as that a codec is not in the specification, which is the writer's affair.
            with warnings.catch_warnings(action="ignore"):
                parse = _version_2_parts if document["zarr_format"] == 2 else _version_3_parts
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
        if len(file.shape) != len(array.shape) or layout.chunk.nbytes > MAX_CHUNK_BYTES:
            raise ValueError(f"its chunks are {layout.chunk.shape}, and the limit is 2 GiB a chunk")
        return layout

    @property
    def sharding(self) -> Sharding | None:
        """None unless parts of a file can be read. A shard may be compressed as a whole."""
        return None if self.file.codecs else self.file.sharding

    @property
    def chunk(self) -> Encoding:
        """The encoding of the least that can be read."""
        return self.file if self.sharding is None else self.sharding.inner

    def key(self, number: Sequence[int], separator: str) -> str:
        return separator.join([*self.prefix, *map(str, number)]) or "0"


def refuse_code(document: dict[str, Any]) -> None:
    codecs = [document.get(key) for key in ("compressor", "filters", "codecs")]
    if "pickle" in json.dumps(codecs):
        raise ValueError("its chunks are pickles, which could run any code")


_Parts = tuple[Any, Encoding, tuple[str, ...], tuple[str, ...]]


def _version_2_parts(document: dict[str, Any]) -> _Parts:
    array, stated = array_in_memory(document), document.get("dimension_separator")
    codecs = [transposition(range(array.ndim)[::-1])] * (document.get("order") == "F")
    endian = "big" if array.dtype.str.startswith(">") else "little"
    codecs.append({"name": "bytes", "configuration": {"endian": endian}})
    for codec in filter(None, [*(document.get("filters") or ()), document.get("compressor")]):
        codecs.append({"name": NUMCODECS + codec["id"], "configuration": codec})
    file = Encoding.of(array.chunks, array.dtype, codecs)
    return array, file, (), (stated,) if stated else (".", "/")


def _version_3_parts(document: dict[str, Any]) -> _Parts:
    if (grid := document["chunk_grid"])["name"] != "regular":
        raise ValueError(f"its chunk grid is {grid['name']!r}, not regular")
    shape, codecs = grid["configuration"]["chunk_shape"], document["codecs"]
    # zarr refuses some valid shards, so it checks only the chunks in them. It tells the dtype.
    chunk = Encoding.of(shape, np.dtype(np.uint8), codecs).innermost
    array = array_in_memory(with_chunks(document, chunk.shape, chunk.codecs))
    keys = array.metadata.chunk_key_encoding
    prefix = ("c",) if keys.name == "default" else ()
    return array, Encoding.of(shape, array.dtype, codecs), prefix, (keys.separator,)
