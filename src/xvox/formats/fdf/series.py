"""Sort the files of a folder into images, and those of an image into volumes and slices."""

import itertools
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from xvox.errors import warn
from xvox.formats.fdf import PATTERN
from xvox.formats.fdf.geometry import affine_of, centre_of
from xvox.formats.fdf.header import Header, read_header
from xvox.geometry.affines import VOXEL_DIMS, Floats
from xvox.model.frame import WorldFrame
from xvox.model.index import VoxelToWorldIndex
from xvox.model.labels import AxisCoordinates
from xvox.storage.location import Location

COUNTERS = {"array": "array_index", "coil": "coil", "echo": "echo_no"}

_SAME_MM = 1e-3


@dataclass(frozen=True, eq=False)
class Series:
    """``headers`` are in C order over ``counters`` and then ``depths``, in mm along k."""

    headers: list[Header]
    counters: dict[str, list[int]]
    depths: list[float]


def images_in(location: Location) -> dict[str, list[Header]]:
    """Files that differ only in their counters and slice, by the name of the first."""
    if not location.is_folder:
        return {location.name: [read_header(location)]}
    names = sorted(path.name for path in Path(location.address).glob(PATTERN))
    if not names:
        raise ValueError("it holds no .fdf file. Open the .img folder of a scan.")
    groups = defaultdict(list)
    for header in (read_header(location.child(name)) for name in names):
        groups[_kind(header)].append(header)
    return {group[0].location.name: group for group in groups.values()}


def _kind(header: Header) -> tuple[Any, ...]:
    (rank,) = header.whole("rank")
    extent = header.numbers("span", rank, 0), header.numbers("roi", 3, 0)
    numbers = [*extent, header.numbers("orientation", 9, 0), centre_of(header)[:rank]]
    rounded = tuple(np.concatenate(numbers).round(4).tolist())
    return header.shape, header.dtype.newbyteorder("="), header.word("type"), rounded


def sorted_series(headers: list[Header]) -> Series:
    files: dict[tuple[Any, ...], Header] = {}
    for header in headers:
        counters = (header.whole(name, default=1)[0] for name in COUNTERS.values())
        key = (*counters, round(float(centre_of(header)[2]), 4))
        if (other := files.setdefault(key, header)) is not header:
            raise ValueError(
                f"{other.location.name} and {header.location.name} have the same place, echo and "
                "array index. Move one out of the folder."
            )
    along = [sorted(set(values)) for values in zip(*files, strict=True)]
    for key in itertools.product(*along):
        if key not in files:
            where = ", ".join(f"{name} {n}" for name, n in zip(COUNTERS, key, strict=False))
            raise ValueError(f"it lacks the file of {where}, at {key[-1]} mm. Copy it again.")
    varying = {name: found for name, found in zip(COUNTERS, along, strict=False) if found[1:]}
    return Series([files[key] for key in sorted(files)], varying, along[-1])


def placed(series: Series, frame: WorldFrame) -> tuple[Floats, VoxelToWorldIndex | None]:
    """The first slice's matrix; with an index if slices are missing or uneven."""
    first, count, source = series.headers[0], len(series.depths), frame.evidence.source
    if count == 1:
        return affine_of(first), None
    depths = np.array([centre_of(header)[2] for header in series.headers[:count]])
    numbers = np.rint((depths - depths[0]) / np.diff(depths).min()).astype(np.int64)
    step = float(depths[-1] - depths[0]) / int(numbers[-1])
    even = np.abs(depths[0] + numbers * step - depths).max() <= _SAME_MM
    if even and numbers[-1] == count - 1:
        return affine_of(first, step), None
    positions = zip(VOXEL_DIMS, map(np.arange, first.shape), strict=True)
    labels = {dim: AxisCoordinates((dim,), values) for dim, values in positions}
    if even and numbers[-1] < 16 * count:
        gap = int(numbers[np.argmax(np.diff(numbers) > 1)]) + 1
        warn(f"{source} has gaps between its slices, the first at k={gap}. The k labels show them.")
        affine = affine_of(first, step)
        return affine, VoxelToWorldIndex(
            affine, labels | {"k": AxisCoordinates(("k",), numbers)}, frame
        )
    warn(f"{source} has unevenly spaced slices, so each is a pose. da.vox.resample() evens them.")
    affines = np.repeat(affine_of(first)[np.newaxis], count, axis=0)
    affines[:, :3, 3] += np.outer(depths - depths[0], affine_of(first, slice_step=1)[:3, 0])
    poses = {"pose": AxisCoordinates(("pose",), np.arange(count))}
    return affines[0], VoxelToWorldIndex(affines, poses | labels, frame)


def warn_if_incomplete(images: dict[str, list[Header]], series: Series, source: object) -> None:
    """The totals in a header count over the whole folder."""
    first, everything = series.headers[0], list(itertools.chain(*images.values()))
    totals = {"slices": "slice_no"} if first.whole("rank") == (2,) else {}
    totals["echoes"] = "echo_no"
    for total, counter in totals.items():
        found = len({header.words(counter) for header in everything})
        if counter in first.fields and found < (stated := first.whole(total, default=0)[0]):
            warn(f"{source} has {found} of the {stated} {total} of its scan. Copy it again.")
