"""Where an array keeps its chunks, from its metadata."""

import json
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from xvox.formats.chunking import require_sane_shape

METADATA_FILES = {2: ".zarray", 3: "zarr.json"}
LARGEST_CHUNK_BYTES = 2**31
MOST_CHUNKS_IN_SHARD = 2**22


def array_in_memory(document: dict[str, Any], chunks: dict[str, Any] | None = None) -> Any:
    import zarr
    from zarr.core.buffer.cpu import Buffer
    from zarr.storage import MemoryStore

    files = {METADATA_FILES[document["zarr_format"]]: json.dumps(document).encode()}
    store = MemoryStore({k: Buffer.from_bytes(v) for k, v in (files | (chunks or {})).items()})
    return zarr.open_array(store, mode="r", zarr_format=document["zarr_format"])


@dataclass(frozen=True, eq=False)
class Sharding:
    """``counts`` are the chunks in a shard along each axis."""

    counts: tuple[int, ...]
    index_first: bool
    index_checksum: bool
    index_dtype: str

    @property
    def index_bytes(self) -> int:
        return 16 * math.prod(self.counts) + 4 * self.index_checksum


@dataclass(frozen=True, eq=False)
class Layout:
    """``codecs`` are those of one chunk, in Zarr 3. ``separators`` has two if none is stated."""

    document: dict[str, Any]
    shape: tuple[int, ...]
    chunks: tuple[int, ...]
    dtype: np.dtype[Any]
    fill: Any
    codecs: list[dict[str, Any]]
    sharding: Sharding | None
    prefix: tuple[str, ...]
    separators: tuple[str, ...]

    @classmethod
    def of(cls, document: Any) -> "Layout":
        try:
            require_sane_shape(document["shape"], "its shape")
            refuse_code(document)
            # Such as that a codec is not in the specification, which is the writer's affair.
            with warnings.catch_warnings(action="ignore"):
                array = array_in_memory(document)
            fill = 0 if array.fill_value is None else array.fill_value
            common = (document, array.shape, array.chunks, array.dtype, fill)
            if document["zarr_format"] == 2:
                stated = document.get("dimension_separator")
                layout = cls(*common, [], None, (), (stated,) if stated else (".", "/"))
            else:
                layout = cls(*common, *_version_3_parts(document, array))
        except (ArithmeticError, AttributeError, KeyError, NotImplementedError, TypeError) as error:
            raise ValueError(f"its metadata cannot be used: {error!r}") from error
        layout._check()
        return layout

    def _check(self) -> None:
        if self.dtype.kind not in "biufc":
            raise ValueError(f"it holds {self.dtype}, not numbers")
        if len(self.chunks) != len(self.shape) or not 0 < self.chunk_bytes <= LARGEST_CHUNK_BYTES:
            raise ValueError(f"its chunks are {self.chunks}, and the limit is 2 GiB a chunk")
        if self.sharding and not 0 < math.prod(self.sharding.counts) <= MOST_CHUNKS_IN_SHARD:
            raise ValueError(
                f"its shards have {self.sharding.counts} chunks, and the limit is "
                f"{MOST_CHUNKS_IN_SHARD} a shard"
            )

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunks) * self.dtype.itemsize

    @property
    def largest_encoded(self) -> int:
        """Far more than any codec makes of noise."""
        return 2 * self.chunk_bytes + 2**16

    def key(self, number: Sequence[int], separator: str) -> str:
        return separator.join([*self.prefix, *map(str, number)])


def refuse_code(document: dict[str, Any]) -> None:
    codecs = [document.get(key) for key in ("compressor", "filters", "codecs")]
    if "pickle" in json.dumps(codecs):
        raise ValueError("its chunks are pickles, which could run any code")


def _version_3_parts(
    document: dict[str, Any], array: Any
) -> tuple[list[dict[str, Any]], Sharding | None, tuple[str, ...], tuple[str, ...]]:
    if document["chunk_grid"]["name"] != "regular":
        raise ValueError(f"its chunk grid is {document['chunk_grid']['name']!r}, not regular")
    codecs, sharding = [codec.to_dict() for codec in array.metadata.codecs], None
    if array.shards is not None:
        settings = codecs[0]["configuration"]
        serializer, *others = settings["index_codecs"]
        if [codec["name"] for codec in others] not in ([], ["crc32c"]):
            raise ValueError(f"its shard indexes have the codecs {settings['index_codecs']}")
        sharding = Sharding(
            tuple(shard // chunk for shard, chunk in zip(array.shards, array.chunks, strict=True)),
            settings["index_location"] == "start",
            bool(others),
            f"{byte_order(serializer)}u8",
        )
        codecs = list(settings["codecs"])
    keys = array.metadata.chunk_key_encoding
    return codecs, sharding, ("c",) if keys.name == "default" else (), (keys.separator,)


def byte_order(serializer: dict[str, Any]) -> str:
    return ">" if serializer.get("configuration", {}).get("endian") == "big" else "<"
