"""An FDF header: declarations in the manner of C, up to a NUL byte.
Where an FDF image lies in the magnet. How the subject lay there is not known.
Sort the files of a folder into images, and those of an image into volumes and slices.
The reader contract for FDF: one file, or a folder of them.
"""

import io
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from xvox.containers.checks import check_text, decode_header, require_sane_shape
from xvox.containers.raw import RawSource
from xvox.errors import warn
from xvox.formats.base import ImageDescriptor, Reader, derived_report, no_anatomy, select_image
from xvox.formats.registry import FDF_PATTERN
from xvox.geometry.affines import VOXEL_DIMS, Floats, as_affine, compose, reverse_axes
from xvox.geometry.units import LENGTHS, length_ratio, short_name
from xvox.model.frame import WorldFrame
from xvox.model.index import VoxelToWorldIndex
from xvox.model.indexing import AxisCoordinates
from xvox.model.vectors import gradient_coordinates
from xvox.multiscale.adapters import JoinedSource
from xvox.multiscale.dask_array import StoredLevel, StoredPyramid
from xvox.orientation.report import Evidence, OrientationReport
from xvox.storage.location import Location

_MAX_HEADER_BYTES = 2**16

_TOKEN = re.compile(r'"[^"\n]*"?|/\*.*?(?:\*/|\Z)|#[^\r\n]*|[=;]|[^\s=;{},"]+', re.DOTALL)
_KINDS = {"float": "f", "double": "f", "integer": "i", "int": "i", "short": "i"}
_DTYPES = {"f32": "f4", "f64": "f8", "i8": "u1", "i16": "i2", "i32": "i4"}

_MM_PER_CM = 10

_COUNTERS = {"array": "array_index", "coil": "coil", "echo": "echo_no"}

_TOLERANCE_MM = 1e-3

_TIMES = {"echo_time": "TE", "inversion_time": "TI", "repetition_time": "TR"}


@dataclass(frozen=True, eq=False)
class _Header:
    """``fields`` has the words of each declaration, as often as it was made."""

    location: Location
    fields: dict[str, set[tuple[str, ...]]]
    length: int
    padding: bytes
    file_size: int

    def bad(self, name: str, wanted: str) -> ValueError:
        stated = " and ".join(sorted(str(list(words))[:120] for words in self.fields[name])[:2])
        return ValueError(
            f"the {name} of {self.location.name} is {stated}, which is not {wanted}. Correct it."
        )

    def words(self, name: str) -> tuple[str, ...]:
        """Empty if it is absent."""
        first, *others = self.fields.get(name, [()])
        if others:
            raise self.bad(name, "one value")
        return tuple(check_text(word, self.location) for word in first)

    def word(self, name: str) -> str:
        return " ".join(self.words(name)).strip().lower()

    def numbers(self, name: str, count: int, default: Any = None) -> Floats:
        if name not in self.fields:
            if default is None:
                raise ValueError(f"{self.location.name} lacks {name}. Check that it is FDF.")
            return np.array(default, float).ravel()
        words = self.words(name)
        try:
            numbers = np.array(words, float)
        except ValueError:
            numbers = np.empty(0)
        if len(numbers) != count or not (np.abs(numbers) < 1e15).all():
            raise self.bad(name, f"{count} of the finite numbers")
        return numbers

    def whole(self, name: str, count: int = 1, default: int | None = None) -> tuple[int, ...]:
        numbers = self.numbers(name, count, default)
        if (numbers % 1).any():
            raise self.bad(name, "whole")
        return tuple(map(int, numbers))

    @property
    def shape(self) -> tuple[int, ...]:
        """As k, j, i."""
        if (rank := self.whole("rank")[0]) not in (2, 3):
            raise self.bad("rank", "2 or 3, that of an image")
        shape = (*self.whole("matrix", rank), 1)[2::-1]
        require_sane_shape(shape, f"the matrix of {self.location.name}")
        return shape

    @property
    def dtype(self) -> np.dtype[Any]:
        storage, (bits,) = self.word("storage"), self.whole("bits")
        code = _DTYPES.get(f"{_KINDS.get(storage)}{bits}")
        if self.word("type") == "complex":
            code = {"f4": "c8", "f8": "c16"}.get(str(code))
        if code is None:
            raise ValueError(
                f"{self.location.name} stores {storage!r} of {bits} bits and the type "
                f"{self.word('type')!r}, which is no number type of FDF. Correct it."
            )
        # The field came with Linux consoles; the Suns before them were big-endian.
        if (big := self.whole("bigendian", default=1)[0]) not in (0, 1):
            raise self.bad("bigendian", "0 or 1")
        return np.dtype("<>"[big] + code)


def _read_header(location: Location) -> _Header:
    with location.open() as file:
        block, size = file.read(_MAX_HEADER_BYTES), file.seek(0, io.SEEK_END)
    text, ended, rest = block.partition(b"\0")
    if not ended:
        hint = "" if location.is_local else " A folder of slices must be a local one."
        raise ValueError(
            f"{location.name} does not start with an FDF header, which ends with a NUL byte "
            f"within {_MAX_HEADER_BYTES >> 10} KiB. Check that it is whole.{hint}"
        )
    fields = _parse_declarations(decode_header(text))
    return _Header(location, fields, len(text) + 1, rest[:8], size)


def _parse_declarations(text: str) -> dict[str, set[tuple[str, ...]]]:
    fields: dict[str, set[tuple[str, ...]]] = {}
    tokens: list[str] = []
    for token in _TOKEN.findall(text):
        if token != ";":
            tokens += [] if token.startswith(("#", "/*")) else [token]
            continue
        if tokens.count("=") > 1:
            raise ValueError(f"a header lacks a ';' in {' '.join(tokens)[:60]!r}. Add it.")
        if "=" in tokens:
            at = tokens.index("=")
            names = re.findall(r"[a-z_]\w*", " ".join(tokens[:at]).lower())
            # Units tell TE from te, and letter case is all that tells them apart.
            capitals = (name for name in ("TE", "TI", "TR") if name in tokens[:at])
            name = next(capitals, "".join(names[-1:]))
            fields.setdefault(name, set()).add(tuple(one.strip('"') for one in tokens[at + 1 :]))
        tokens = []
    return fields


def _open_voxels(header: _Header, leading: int) -> RawSource:
    """With ``leading`` axes of length 1 before k."""
    shape, dtype, file = header.shape, header.dtype, header.location
    needed = math.prod(shape) * dtype.itemsize
    spare = header.file_size - header.length - needed
    aligns = spare == -header.length % dtype.itemsize and not header.padding[:spare].strip(b"\0\n ")
    if spare and not aligns:
        raise ValueError(
            f"the header of {file.name} describes {needed} bytes, but {needed + spare} follow it. "
            "The file is truncated or damaged; copy it again, in binary mode."
        )
    shape = (*(1,) * leading, *shape)
    return RawSource(file, header.length + spare, shape, dtype, None, None, False, file.stamp())


def _read_center(header: _Header) -> Floats:
    """In mm along the image's own i, j and k."""
    return _MM_PER_CM * header.numbers("location", 3, np.zeros(3))


def _make_affine(header: _Header, slice_step: float | None = None) -> Floats:
    sizes, rows = np.array(header.shape[::-1]), header.numbers("orientation", 9, np.eye(3))
    rows = rows.reshape(3, 3)
    if np.abs(rows @ rows.T - np.eye(3)).max() > 0.01:
        raise header.bad("orientation", "three unit vectors at right angles")
    columns = rows.T / np.linalg.norm(rows, axis=1)  # they have four decimals
    steps = _read_extent(header) / sizes
    steps[2] = slice_step or steps[2]
    first = _read_center(header) - steps * (sizes - 1) / 2
    matrix = reverse_axes(compose(columns * steps, columns @ first)) + 0.0
    return as_affine(matrix, f"the matrix from the span and roi of {header.location.name}")


def _read_extent(header: _Header) -> Floats:
    """Signed, in mm. ``span`` covers the stored axes, and ``roi`` the slice's thickness too."""
    (rank,), name = header.whole("rank"), header.location
    units = [short_name(unit).lower() for unit in header.words("abscissa")] or ["cm"] * rank
    if len(units) != rank or not set(units) <= set(LENGTHS):
        raise header.bad("abscissa", f"{rank} units of length, as an image has")
    if "span" not in header.fields:
        return _MM_PER_CM * header.numbers("roi", 3)
    span = header.numbers("span", rank) * [length_ratio(unit, "mm") for unit in units]
    finest = np.abs(span / header.shape[::-1][:rank]).min()
    roi = _MM_PER_CM * header.numbers("roi", 3, np.abs([*span, finest][:3]) / _MM_PER_CM)
    if not np.allclose(np.abs(span), np.abs(roi[:rank]), rtol=1e-3):
        warn(
            f"{name} has a span of {span.tolist()} mm, but a roi of {roi.tolist()} mm. xvox takes "
            "voxel sizes from the span, ITK from the roi. Correct the one that is wrong."
        )
    return np.array([*span, *roi[rank:]])


def _make_frame(header: _Header, source: str) -> WorldFrame:
    lay = ", ".join(filter(None, (header.word(f"position{n}") for n in (1, 2))))
    cause = (
        f"The header says that the subject lay {lay!r}, but FDF does not say how that turns the "
        "magnet's axes, which are the world's."
        if lay
        else "The header does not record how the subject lay in the magnet."
    )
    return WorldFrame("mm", evidence=Evidence(source, "fdf", warnings=(no_anatomy(cause),)))


@dataclass(frozen=True, eq=False)
class _Series:
    """``headers`` are in C order over ``counters`` and then ``depths``, in mm along k."""

    headers: list[_Header]
    counters: dict[str, list[int]]
    depths: list[float]


def _find_images(location: Location) -> dict[str, list[_Header]]:
    """Files that differ only in their counters and slice, by the name of the first."""
    if not location.is_folder:
        return {location.name: [_read_header(location)]}
    names = sorted(path.name for path in Path(location.address).glob(FDF_PATTERN))
    if not names:
        raise ValueError("it holds no .fdf file. Open the .img folder of a scan.")
    groups = defaultdict(list)
    for header in (_read_header(location.child(name)) for name in names):
        groups[_get_layout(header)].append(header)
    return {group[0].location.name: group for group in groups.values()}


def _get_layout(header: _Header) -> tuple[Any, ...]:
    (rank,) = header.whole("rank")
    extent = header.numbers("span", rank, 0), header.numbers("roi", 3, 0)
    numbers = [*extent, header.numbers("orientation", 9, 0), _read_center(header)[:rank]]
    rounded = tuple(np.concatenate(numbers).round(4).tolist())
    return header.shape, header.dtype.newbyteorder("="), header.word("type"), rounded


def _sort_series(headers: list[_Header]) -> _Series:
    files: dict[tuple[Any, ...], _Header] = {}
    for header in headers:
        counters = (header.whole(name, default=1)[0] for name in _COUNTERS.values())
        key = (*counters, round(float(_read_center(header)[2]), 4))
        if (other := files.setdefault(key, header)) is not header:
            raise ValueError(
                f"{other.location.name} and {header.location.name} have the same place, echo and "
                "array index. Move one out of the folder."
            )
    along = [sorted(set(values)) for values in zip(*files, strict=True)]
    for key in itertools.product(*along):
        if key not in files:
            where = ", ".join(f"{name} {n}" for name, n in zip(_COUNTERS, key, strict=False))
            raise ValueError(f"it lacks the file of {where}, at {key[-1]} mm. Copy it again.")
    varying = {name: found for name, found in zip(_COUNTERS, along, strict=False) if found[1:]}
    return _Series([files[key] for key in sorted(files)], varying, along[-1])


def _place_slices(series: _Series, frame: WorldFrame) -> tuple[Floats, VoxelToWorldIndex | None]:
    """The first slice's matrix; with an index if slices are missing or uneven."""
    first, count, source = series.headers[0], len(series.depths), frame.evidence.source
    if count == 1:
        return _make_affine(first), None
    depths = np.array([_read_center(header)[2] for header in series.headers[:count]])
    numbers = np.rint((depths - depths[0]) / np.diff(depths).min()).astype(np.int64)
    step = float(depths[-1] - depths[0]) / int(numbers[-1])
    even = np.abs(depths[0] + numbers * step - depths).max() <= _TOLERANCE_MM
    if even and numbers[-1] == count - 1:
        return _make_affine(first, step), None
    positions = zip(VOXEL_DIMS, map(np.arange, first.shape), strict=True)
    labels = {dim: AxisCoordinates((dim,), values) for dim, values in positions}
    if even and numbers[-1] < 16 * count:
        gap = int(numbers[np.argmax(np.diff(numbers) > 1)]) + 1
        warn(f"{source} has gaps between its slices, the first at k={gap}. The k labels show them.")
        affine = _make_affine(first, step)
        return affine, VoxelToWorldIndex(
            affine, labels | {"k": AxisCoordinates(("k",), numbers)}, frame
        )
    warn(f"{source} has unevenly spaced slices, so each is a pose. da.vox.resample() evens them.")
    affines = np.repeat(_make_affine(first)[np.newaxis], count, axis=0)
    affines[:, :3, 3] += np.outer(depths - depths[0], _make_affine(first, slice_step=1)[:3, 0])
    poses = {"pose": AxisCoordinates(("pose",), np.arange(count))}
    return affines[0], VoxelToWorldIndex(affines, poses | labels, frame)


def _warn_if_incomplete(images: dict[str, list[_Header]], series: _Series, source: object) -> None:
    """The totals in a header count over the whole folder."""
    first, everything = series.headers[0], list(itertools.chain(*images.values()))
    totals = {"slices": "slice_no"} if first.whole("rank") == (2,) else {}
    totals["echoes"] = "echo_no"
    for total, counter in totals.items():
        found = len({header.words(counter) for header in everything})
        if counter in first.fields and found < (stated := first.whole(total, default=0)[0]):
            warn(f"{source} has {found} of the {stated} {total} of its scan. Copy it again.")


def read(location: Location, image: str | None) -> ImageDescriptor:
    images = _find_images(location)
    series = _sort_series(images[select_image(_describe_images(images), image)])
    first = series.headers[0]
    frame = _make_frame(first, str(location))
    affine, index = _place_slices(series, frame)
    sizes = {dim: len(numbers) for dim, numbers in series.counters.items()}
    k, j, i = first.shape
    if index is not None and "pose" in index.labels:
        sizes["pose"] = len(series.depths)
    else:
        k *= len(series.depths)
    parts = tuple(_open_voxels(header, len(sizes)) for header in series.headers)
    source = JoinedSource(parts, (*sizes.values(), k, j, i), location.transport.threads)
    if location.is_folder:
        _warn_if_incomplete(images, series, location)
    pyramid = StoredPyramid((StoredLevel(source, affine),))
    name = re.sub(r"\.(fdf|img)$", "", location.name, flags=re.IGNORECASE)
    attrs: dict[Hashable, Any] = {"sequence": t} if (t := first.word("sequence")) else {}
    dims, coords = (*sizes, *VOXEL_DIMS), _read_coords(series, location)
    return ImageDescriptor(
        pyramid, dims, frame, coords, name, {}, attrs, index, is_intensities=True
    )


def check_orientation(location: Location, image: str | None) -> OrientationReport:
    images = _find_images(location)
    first = images[select_image(_describe_images(images), image)][0]
    return derived_report(_make_affine(first), _make_frame(first, str(location)), "zyx")


def list_images(location: Location) -> dict[str, str]:
    return _describe_images(_find_images(location))


def _describe_images(images: dict[str, list[_Header]]) -> dict[str, str]:
    shapes = {name: " x ".join(map(str, headers[0].shape)) for name, headers in images.items()}
    return {name: f"{len(images[name])} of {shape}" for name, shape in shapes.items()}


def _read_coords(series: _Series, location: Location) -> dict[Hashable, xr.Variable]:
    coords: dict[Hashable, xr.Variable] = {
        dim: xr.Variable(dim, numbers) for dim, numbers in series.counters.items()
    }
    for key, name in _TIMES.items():
        times = _read_by_volume(series, name) if series.counters else None
        if times is not None and np.ptp(times):
            coords[key] = xr.Variable(list(series.counters), times, {"units": "ms"})
    b_values = _read_by_volume(series, "bvalue") if "array" in coords else None
    if b_values is not None and b_values.any():
        # The array is the slowest counter, and its echoes and coils share their weighting.
        coords |= gradient_coordinates("array", b_values.reshape(len(b_values), -1)[:, 0], None)
        warn(
            f"{location} opens with b-values but without gradient directions. FDF gives those "
            "along read, phase and slice, and does not say how these lie in the image."
        )
    return coords


def _read_by_volume(series: _Series, name: str) -> Floats | None:
    """Return a field of every volume, with an axis for each counter."""
    if not all(len(header.fields.get(name, ())) == 1 for header in series.headers):
        return None
    shape = [len(numbers) for numbers in series.counters.values()]
    firsts = series.headers[:: len(series.headers) // math.prod(shape)]
    return np.reshape([header.numbers(name, 1)[0] for header in firsts], shape)


READER = Reader(read, check_orientation, list_images)
