"""Read Varian FDF, from one file or from a folder with a file for each slice or volume.

A file has a header of C-style declarations, a NUL byte, and then its voxels. The header gives the
image's position in the magnet, but not how the subject lay there, so the anatomy is unknown.
"""

import io
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from xvox.containers.checks import check_text, decode_header, require_sane_shape
from xvox.containers.raw import RawSource
from xvox.errors import warn
from xvox.formats.base import (
    ImageDescriptor,
    Reader,
    derive_report,
    report_no_anatomy,
    select_image,
)
from xvox.formats.registry import FDF_PATTERN
from xvox.geometry.affines import VOXEL_DIMS, Floats, as_affine, compose, reverse_axes
from xvox.geometry.units import LENGTHS, length_ratio, to_short_name
from xvox.model.frame import WorldFrame
from xvox.model.index import VoxelToWorldIndex
from xvox.model.indexing import AxisCoordinates
from xvox.model.vectors import make_gradient_coords
from xvox.multiscale.adapters import JoinedSource
from xvox.multiscale.dask_array import StoredLevel, StoredPyramid
from xvox.orientation.report import Evidence, OrientationReport
from xvox.storage.location import Location

_MAX_HEADER_BYTES = 2**16
_TOKEN = re.compile(r'"[^"\n]*"?|/\*.*?(?:\*/|\Z)|#[^\r\n]*|[=;]|[^\s=;{},"]+', re.DOTALL)
_KINDS = {"float": "f", "double": "f", "integer": "i", "int": "i", "short": "i"}
_DTYPES = {"f32": "f4", "f64": "f8", "i8": "u1", "i16": "i2", "i32": "i4"}
_MM_PER_CM = 10
_COUNTERS = {"array": "array_index", "coil": "coil", "echo": "echo_no"}  # dimension: field
_TOLERANCE_MM = 1e-3
_TIMES = {"echo_time": "TE", "inversion_time": "TI", "repetition_time": "TR"}


@dataclass(frozen=True, eq=False)
class _Header:
    """One file's header. ``fields`` maps each name to every distinct value declared for it."""

    location: Location
    fields: dict[str, set[tuple[str, ...]]]
    length: int
    padding: bytes  # the first bytes after the header, which may only align the voxels
    file_size: int

    def make_error(self, name: str, wanted: str) -> ValueError:
        stated = " and ".join(sorted(str(list(words))[:120] for words in self.fields[name])[:2])
        return ValueError(
            f"the {name} of {self.location.name} is {stated}, which is not {wanted}. Correct it."
        )

    def get_words(self, name: str) -> tuple[str, ...]:
        """Return a field's words, or () if it is absent."""
        first, *others = self.fields.get(name, [()])
        if others:
            raise self.make_error(name, "one value")
        return tuple(check_text(word, self.location) for word in first)

    def get_text(self, name: str) -> str:
        return " ".join(self.get_words(name)).strip().lower()

    def get_numbers(self, name: str, count: int, default: ArrayLike | None = None) -> Floats:
        if name not in self.fields:
            if default is None:
                raise ValueError(f"{self.location.name} lacks {name}. Check that it is FDF.")
            return np.array(default, float).ravel()
        words = self.get_words(name)
        try:
            numbers = np.array(words, float)
        except ValueError:
            numbers = np.empty(0)
        if len(numbers) != count or not (np.abs(numbers) < 1e15).all():
            raise self.make_error(name, f"{count} finite number{'s' * (count > 1)}")
        return numbers

    def get_integers(
        self, name: str, count: int = 1, default: int | None = None
    ) -> tuple[int, ...]:
        numbers = self.get_numbers(name, count, default)
        if (numbers % 1).any():
            raise self.make_error(name, "whole")
        return tuple(map(int, numbers))

    @property
    def shape(self) -> tuple[int, ...]:
        """The sizes along k, j and i."""
        if (rank := self.get_integers("rank")[0]) not in (2, 3):
            raise self.make_error("rank", "2 or 3, that of an image")
        shape = (*self.get_integers("matrix", rank), 1)[2::-1]
        require_sane_shape(shape, f"the matrix of {self.location.name}")
        return shape

    @property
    def dtype(self) -> np.dtype[Any]:
        storage = self.get_text("storage")
        (bits,) = self.get_integers("bits")
        code = _DTYPES.get(f"{_KINDS.get(storage)}{bits}")
        if self.get_text("type") == "complex":
            code = {"f4": "c8", "f8": "c16"}.get(str(code))
        if code is None:
            raise ValueError(
                f"{self.location.name} stores {storage!r} of {bits} bits and the type "
                f"{self.get_text('type')!r}, which FDF does not define. Correct it."
            )
        # Files without this field come from the older Sun consoles, which were big-endian.
        if (big := self.get_integers("bigendian", default=1)[0]) not in (0, 1):
            raise self.make_error("bigendian", "0 or 1")
        return np.dtype("<>"[big] + code)


def _read_header(location: Location) -> _Header:
    with location.open() as file:
        block = file.read(_MAX_HEADER_BYTES)
        size = file.seek(0, io.SEEK_END)
    text, terminator, rest = block.partition(b"\0")
    if not terminator:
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
            equals = tokens.index("=")
            names = re.findall(r"[a-z_]\w*", " ".join(tokens[:equals]).lower())
            # TE and te have different units, so these names keep their letter case.
            capitals = (name for name in ("TE", "TI", "TR") if name in tokens[:equals])
            name = next(capitals, "".join(names[-1:]))
            words = tuple(word.strip('"') for word in tokens[equals + 1 :])
            fields.setdefault(name, set()).add(words)
        tokens = []
    return fields


def _open_voxels(header: _Header, leading: int) -> RawSource:
    """Return a file's voxels, with ``leading`` axes of length 1 before k."""
    shape, dtype = header.shape, header.dtype
    file = header.location
    needed = math.prod(shape) * dtype.itemsize
    spare = header.file_size - header.length - needed
    is_blank = not header.padding[:spare].strip(b"\0\n ")
    if spare and not (is_blank and spare == -header.length % dtype.itemsize):
        raise ValueError(
            f"the header of {file.name} describes {needed} bytes, but {needed + spare} follow it. "
            "The file is truncated or damaged; copy it again, in binary mode."
        )
    shape = (*(1,) * leading, *shape)
    return RawSource(file, header.length + spare, shape, dtype, None, None, False, file.stamp())


def _read_center(header: _Header) -> Floats:
    """Return the position of the image's centre, in mm along its own i, j and k."""
    return _MM_PER_CM * header.get_numbers("location", 3, np.zeros(3))


def _make_affine(header: _Header, slice_step: float | None = None) -> Floats:
    sizes = np.array(header.shape[::-1])
    rows = header.get_numbers("orientation", 9, np.eye(3)).reshape(3, 3)
    if np.abs(rows @ rows.T - np.eye(3)).max() > 0.01:
        raise header.make_error("orientation", "three unit vectors at right angles")
    columns = rows.T / np.linalg.norm(rows, axis=1)  # the file rounds them to four decimals
    steps = _read_extent(header) / sizes
    steps[2] = slice_step or steps[2]
    first = _read_center(header) - steps * (sizes - 1) / 2
    matrix = reverse_axes(compose(columns * steps, columns @ first)) + 0.0
    return as_affine(matrix, f"the matrix from the span and roi of {header.location.name}")


def _read_extent(header: _Header) -> Floats:
    """Return signed lengths in mm. ``span`` covers the stored axes; ``roi`` adds the thickness."""
    (rank,) = header.get_integers("rank")
    units = [to_short_name(unit).lower() for unit in header.get_words("abscissa")] or ["cm"] * rank
    if len(units) != rank or not set(units) <= set(LENGTHS):
        raise header.make_error("abscissa", f"{rank} units of length, as an image has")
    if "span" not in header.fields:
        return _MM_PER_CM * header.get_numbers("roi", 3)
    span = header.get_numbers("span", rank) * [length_ratio(unit, "mm") for unit in units]
    finest = np.abs(span / header.shape[::-1][:rank]).min()
    roi = _MM_PER_CM * header.get_numbers("roi", 3, np.abs([*span, finest][:3]) / _MM_PER_CM)
    if not np.allclose(np.abs(span), np.abs(roi[:rank]), rtol=1e-3):
        warn(
            f"{header.location} has a span of {span.tolist()} mm, but a roi of {roi.tolist()} mm. "
            "xvox takes voxel sizes from the span, ITK from the roi. "
            "Correct the one that is wrong."
        )
    return np.array([*span, *roi[rank:]])


def _make_frame(header: _Header, source: str) -> WorldFrame:
    posture = ", ".join(filter(None, (header.get_text(f"position{n}") for n in (1, 2))))
    cause = (
        f"The header says that the subject lay {posture!r}, but FDF does not say how that turns "
        "the magnet's axes, which are the world's."
        if posture
        else "The header does not record how the subject lay in the magnet."
    )
    return WorldFrame("mm", evidence=Evidence(source, "fdf", warnings=(report_no_anatomy(cause),)))


@dataclass(frozen=True, eq=False)
class _Series:
    """One image's files, in C order over ``counters`` and then ``depths`` (in mm along k)."""

    headers: list[_Header]
    counters: dict[str, list[int]]
    depths: list[float]


def _find_images(location: Location) -> dict[str, list[_Header]]:
    """Group the files that differ only in counters and slice. Name each group by its first file."""
    if not location.is_folder:
        return {location.name: [_read_header(location)]}
    names = sorted(location.glob(FDF_PATTERN))
    if not names:
        raise ValueError("it holds no .fdf file. Open the .img folder of a scan.")
    groups = defaultdict(list)
    for header in (_read_header(location.child(name)) for name in names):
        groups[_get_layout(header)].append(header)
    return {group[0].location.name: group for group in groups.values()}


def _get_layout(header: _Header) -> tuple[Any, ...]:
    (rank,) = header.get_integers("rank")
    extent = header.get_numbers("span", rank, 0), header.get_numbers("roi", 3, 0)
    numbers = [*extent, header.get_numbers("orientation", 9, 0), _read_center(header)[:rank]]
    rounded = tuple(np.concatenate(numbers).round(4).tolist())
    return header.shape, header.dtype.newbyteorder("="), header.get_text("type"), rounded


def _sort_series(headers: list[_Header]) -> _Series:
    files: dict[tuple[Any, ...], _Header] = {}
    for header in headers:
        counters = (header.get_integers(name, default=1)[0] for name in _COUNTERS.values())
        key = (*counters, round(float(_read_center(header)[2]), 4))
        if (other := files.setdefault(key, header)) is not header:
            raise ValueError(
                f"{other.location.name} and {header.location.name} have the same place, echo and "
                "array index. Move one out of the folder."
            )
    axes = [sorted(set(values)) for values in zip(*files, strict=True)]
    for key in itertools.product(*axes):
        if key not in files:
            where = ", ".join(f"{name} {n}" for name, n in zip(_COUNTERS, key, strict=False))
            raise ValueError(f"it lacks the file of {where}, at {key[-1]} mm. Copy it again.")
    varying = {name: numbers for name, numbers in zip(_COUNTERS, axes, strict=False) if numbers[1:]}
    return _Series([files[key] for key in sorted(files)], varying, axes[-1])


def _place_slices(series: _Series, frame: WorldFrame) -> tuple[Floats, VoxelToWorldIndex | None]:
    """Return the first slice's affine, and an index if slices are missing or unevenly spaced."""
    first = series.headers[0]
    count = len(series.depths)
    source = frame.evidence.source
    if count == 1:
        return _make_affine(first), None
    depths = np.array([_read_center(header)[2] for header in series.headers[:count]])
    numbers = np.rint((depths - depths[0]) / np.diff(depths).min()).astype(np.int64)
    step = float(depths[-1] - depths[0]) / int(numbers[-1])
    is_even = np.abs(depths[0] + numbers * step - depths).max() <= _TOLERANCE_MM
    if is_even and numbers[-1] == count - 1:
        return _make_affine(first, step), None
    positions = zip(VOXEL_DIMS, map(np.arange, first.shape), strict=True)
    labels = {dim: AxisCoordinates((dim,), values) for dim, values in positions}
    if is_even and numbers[-1] < 16 * count:
        gap = int(numbers[np.argmax(np.diff(numbers) > 1)]) + 1
        warn(f"{source} has gaps between its slices, the first at k={gap}. The k labels show them.")
        affine = _make_affine(first, step)
        labels["k"] = AxisCoordinates(("k",), numbers)
        return affine, VoxelToWorldIndex(affine, labels, frame)
    warn(f"{source} has unevenly spaced slices, so each is a pose. da.vox.resample() evens them.")
    affines = np.repeat(_make_affine(first)[np.newaxis], count, axis=0)
    affines[:, :3, 3] += np.outer(depths - depths[0], _make_affine(first, slice_step=1)[:3, 0])
    poses = {"pose": AxisCoordinates(("pose",), np.arange(count))}
    return affines[0], VoxelToWorldIndex(affines, poses | labels, frame)


def _warn_if_incomplete(images: dict[str, list[_Header]], series: _Series, source: object) -> None:
    """Compare a header's totals with the whole folder, since they count all images of the scan."""
    first = series.headers[0]
    totals = {"slices": "slice_no"} if first.get_integers("rank") == (2,) else {}
    totals["echoes"] = "echo_no"
    for total, counter in totals.items():
        found = len(
            {header.get_words(counter) for headers in images.values() for header in headers}
        )
        if counter in first.fields and found < (stated := first.get_integers(total, default=0)[0]):
            warn(f"{source} has {found} of the {stated} {total} of its scan. Copy it again.")


def _read_coords(series: _Series, location: Location) -> dict[Hashable, xr.Variable]:
    coords: dict[Hashable, xr.Variable] = {}
    for dim, numbers in series.counters.items():
        coords[dim] = xr.Variable(dim, numbers)
    for key, name in _TIMES.items():
        times = _read_by_volume(series, name) if series.counters else None
        if times is not None and np.ptp(times):
            coords[key] = xr.Variable(list(series.counters), times, {"units": "ms"})
    b_values = _read_by_volume(series, "bvalue") if "array" in coords else None
    if b_values is not None and b_values.any():
        # The array is the slowest counter, and its echoes and coils share their weighting.
        coords |= make_gradient_coords("array", b_values.reshape(len(b_values), -1)[:, 0], None)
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
    return np.reshape([header.get_numbers(name, 1)[0] for header in firsts], shape)


def _describe_images(images: dict[str, list[_Header]]) -> dict[str, str]:
    shapes = {name: " x ".join(map(str, headers[0].shape)) for name, headers in images.items()}
    return {name: f"{len(images[name])} of {shape}" for name, shape in shapes.items()}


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
    attrs: dict[Hashable, Any] = {"sequence": text} if (text := first.get_text("sequence")) else {}
    coords = _read_coords(series, location)
    return ImageDescriptor(
        pyramid, (*sizes, *VOXEL_DIMS), frame, coords, name, {}, attrs, index, is_intensities=True
    )


def check_orientation(location: Location, image: str | None) -> OrientationReport:
    images = _find_images(location)
    first = images[select_image(_describe_images(images), image)][0]
    return derive_report(_make_affine(first), _make_frame(first, str(location)), "zyx")


def list_images(location: Location) -> dict[str, str]:
    return _describe_images(_find_images(location))


READER = Reader(read, check_orientation, list_images)
