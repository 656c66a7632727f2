"""Read Kiln's bricks on demand. Each level has a file of bricks and an index of byte ranges."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xvox.concurrency.cache import index_cache
from xvox.concurrency.cancellation import for_each
from xvox.containers.checks import explain_read_errors, require_sane_shape
from xvox.containers.compression import ungzip
from xvox.formats.base import (
    ImageDescriptor,
    Reader,
    add_level_warnings,
    derive_report,
    require_no_image,
)
from xvox.formats.extension import KEY, MAX_NUMBER, Extension
from xvox.geometry.affines import VOXEL_DIMS, Floats, make_scaling
from xvox.geometry.window import Window
from xvox.model.frame import WorldFrame
from xvox.multiscale.chunks import BRICK, Box, ChunkPiece, get_box_shape, split_box
from xvox.multiscale.dask_array import StoredLevel, StoredPyramid
from xvox.orientation.report import Evidence, OrientationReport
from xvox.storage.location import Extent, Location, group_extents, read_run
from xvox.storage.watching import Watch

BrickNumber = tuple[int, ...]

HEADER = "volume.json"
KILN_DTYPES = ("uint8", "uint16")
DTYPES = (*KILN_DTYPES, "int16", "float32")
_MAX_INDEX_BYTES = 2**28
_MAX_EDGE = 512
_MAX_BRICKS = 2**24
_MAX_LOD = 30


@dataclass(frozen=True, eq=False)
class BrickSource:
    """A level's voxels. Numbers and shapes are (z, y, x) here, and (x, y, z) in the files."""

    header: Location
    stamp: object
    payloads: Location
    index: Location
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    edge: int
    compressed: bool

    @property
    def chunks(self) -> tuple[int, ...]:
        return (self.edge,) * 3

    @property
    def _brick_bytes(self) -> int:
        return (self.edge + 2) ** 3 * self.dtype.itemsize

    @property
    def _watch(self) -> Watch:
        return Watch((self.header,), self.stamp)

    def read(self, box: Box) -> NDArray[Any]:
        values = np.empty(get_box_shape(box, self.shape), self.dtype)
        extents = []

        def read_into_place(run: list[Extent[ChunkPiece]]) -> None:
            for piece, data in read_run(self.payloads, run):
                core = self._decode(piece.number, data)[1:-1, 1:-1, 1:-1]
                values[piece.place] = core[piece.within]

        with explain_read_errors(self.header.parent), self._watch.check_after_read():
            for piece in split_box(box, self.shape, self.chunks):
                low, high = self._get_range(piece.number)
                if low == high:
                    values[piece.place] = low
                else:
                    extents.append(Extent(*self._get_extent(piece.number), piece))
            for_each(read_into_place, group_extents(extents), self.payloads.transport.threads)
        return values

    def brick_range(self, number: BrickNumber) -> tuple[float, float]:
        with explain_read_errors(self.header.parent):
            return self._get_range(number)

    def read_bordered(self, number: BrickNumber) -> NDArray[Any]:
        with explain_read_errors(self.header.parent), self._watch.check_after_read():
            data = self.payloads.read_exactly(*self._get_extent(number))
            return self._decode(number, data)

    def _get_index(self) -> dict[str, Any]:
        return index_cache().get(
            self.index.key, self._read_index, lambda index: 500 * len(index["entries"])
        )

    def _read_index(self) -> dict[str, Any]:
        document = self.index.read_json(_MAX_INDEX_BYTES)
        if document is None:
            raise OSError(f"its index {self.index.name} is missing")
        if not (isinstance(document, dict) and isinstance(document.get("entries"), dict)):
            raise ValueError(f"its index {self.index.name} has no 'entries'")
        return document

    def _get_entry(self, number: BrickNumber) -> dict[str, Any]:
        entry = self._get_index()["entries"].get(format_key(number))
        return entry if isinstance(entry, dict) else {}

    def _get_range(self, number: BrickNumber) -> tuple[float, float]:
        """Return the range without the border. It is unbounded unless the index has a valid one."""
        entry = self._get_entry(number)
        low, high = entry.get("min"), entry.get("max")
        whole = self.dtype.kind != "f"
        limits: Any = np.iinfo(self.dtype) if whole else np.finfo(self.dtype)
        if (
            isinstance(low, int | float)
            and isinstance(high, int | float)
            and float(limits.min) <= low <= high <= float(limits.max)
            and not (whole and (low % 1 or high % 1))
        ):
            return low, high
        return -np.inf, np.inf

    def _get_extent(self, number: BrickNumber) -> tuple[int, int]:
        if not (entry := self._get_entry(number)):
            raise OSError(f"brick {format_key(number)} is missing from {self.index.name}")
        offset, size = entry.get("offset"), entry.get("size")
        limit = 2 * self._brick_bytes + 2**10
        if (
            isinstance(offset, int)
            and isinstance(size, int)
            and 0 <= offset < 2**62
            and 0 < size <= limit
        ):
            return offset, size
        raise ValueError(
            f"{self.index.name} claims the size {size!r} at offset {offset!r} for brick "
            f"{format_key(number)}, and the limit is 1 to {limit} bytes"
        )

    def _decode(self, number: BrickNumber, data: bytes | memoryview) -> NDArray[Any]:
        try:
            if self._get_index().get("compressed", self.compressed):
                data = ungzip(data, self._brick_bytes)
            if len(data) != self._brick_bytes:
                raise ValueError(
                    f"it is corrupt: its length is {len(data)}, not {self._brick_bytes}"
                )
        except ValueError as error:
            raise OSError(f"brick {format_key(number)} of {self.payloads.name}: {error}") from error
        return np.frombuffer(data, self.dtype.newbyteorder("<")).reshape((self.edge + 2,) * 3)


def format_key(number: BrickNumber) -> str:
    return "/".join(map(str, reversed(number)))


def read(location: Location, image: str | None) -> ImageDescriptor:
    require_no_image(image, "a folder of bricks")
    file = location if location.name == HEADER else location.child(HEADER)
    header = file.read_json()
    if header is None:
        raise FileNotFoundError(f"{file} does not exist. Give the folder of a Kiln dataset.")
    try:
        levels = _open_levels(header, file)
    except (AttributeError, LookupError, TypeError) as error:
        raise ValueError(f"its {HEADER} lacks a field or has a wrong one ({error!r}).") from error
    frame = WorldFrame(evidence=Evidence(str(location), "bricks"))
    found = ImageDescriptor(StoredPyramid(levels), VOXEL_DIMS, frame, name=file.parent.name)
    extension = Extension.from_json(header.get(KEY), get_geometry(header), location)
    if extension is None:
        return found
    try:
        windows: dict[str, Any] = {
            kind: (Window.parse(stated),)
            for kind in ("windows", "ranges")
            if (stated := header[KEY].get(kind.removesuffix("s")))
        }
    except OverflowError as error:
        raise ValueError(f"the window in its {HEADER} is too large. Correct it.") from error
    return extension.apply(replace(found, pyramid=StoredPyramid(levels, **windows)), location)


def check_orientation(location: Location, image: str | None) -> OrientationReport:
    found = read(location, image)
    levels = found.pyramid.levels
    frame = add_level_warnings(found.frame, levels)
    return derive_report(levels[0].index_to_world, frame, "zyx", order="zyx")


def get_geometry(header: dict[str, Any]) -> dict[str, Any]:
    return {key: header.get(key) for key in ("originalDimensions", "voxelSpacing")}


def _open_levels(header: dict[str, Any], file: Location) -> tuple[StoredLevel, ...]:
    if header["format"] not in DTYPES:
        raise ValueError(f"its format is {header['format']!r}, not one of {DTYPES}. Correct it.")
    edge = _parse_edge(header)
    spacing = _parse_spacing(header)
    full = header["originalDimensions"][::-1]
    require_sane_shape(full[::-1], "its originalDimensions")
    if len(full) != 3 or math.prod(-(-size // edge) for size in full) > _MAX_BRICKS:
        raise ValueError(
            f"its originalDimensions are {full[::-1]}, and the limit is three sizes that make "
            f"{_MAX_BRICKS} bricks. Correct them."
        )
    lods = [level["lod"] for level in header["levels"]]
    if 0 not in lods or len(set(lods) & set(range(_MAX_LOD + 1))) < len(lods):
        raise ValueError(f"its levels are {lods[:40]}, but need 0, and each once. Correct them.")
    dtype = np.dtype(header["format"])
    compressed = bool(header.get("compressed"))
    levels = []
    for level in sorted(header["levels"], key=lambda level: level["lod"]):
        factor = 2 ** int(level["lod"])
        shape = tuple(-(-size // factor) for size in full)
        expected = {"dimensions": shape, "bricks": [-(-size // edge) for size in shape]}
        for key, sizes in expected.items():
            if key in level and level[key] != list(reversed(sizes)):
                raise ValueError(
                    f"its level {level['lod']} has the {key} {level[key]}, where "
                    f"originalDimensions makes it {list(reversed(sizes))}. Correct one."
                )
        payloads, index = (file.parent.child(level[key]) for key in ("binFile", "indexFile"))
        source = BrickSource(file, file.stamp(), payloads, index, shape, dtype, edge, compressed)
        levels.append(
            StoredLevel(source, make_scaling(spacing * factor, spacing * (factor - 1) / 2))
        )
    return tuple(levels)


def _parse_edge(header: dict[str, Any]) -> int:
    edge = header.get("brickSize", BRICK)
    fits = isinstance(edge, int) and 0 < edge <= _MAX_EDGE
    if not fits or header.get("physicalSize", edge + 2) != edge + 2:
        raise ValueError(
            f"its brickSize is {edge!r} and its physicalSize {header.get('physicalSize')!r}. The "
            f"limit is {_MAX_EDGE}, and the second must be 2 more. Correct them."
        )
    return int(edge)


def _parse_spacing(header: dict[str, Any]) -> Floats:
    spacing = header.get("voxelSpacing") or [1, 1, 1]
    if len(spacing) != 3 or not all(1 / MAX_NUMBER < step < MAX_NUMBER for step in spacing):
        raise ValueError(
            f"its voxelSpacing is {spacing!r}, not three positive numbers. Correct it."
        )
    return np.array(spacing[::-1], dtype=np.float64)


READER = Reader(read, check_orientation)
