"""The data files that a NRRD header names."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath

from xvox.formats.nrrd.header import Header
from xvox.formats.nrrd.source import Stored, open_data
from xvox.formats.parts import JoinedSource
from xvox.model.selection import VoxelSource
from xvox.storage.location import Location

MAX_FILES = 2**16

_NUMBERED = re.compile(r"([^%]*%0?\d{0,2}[di][^%]*?) ([-+]?\d+) ([-+]?\d+) ([-+]?\d+)(?: (\d+))?")
_LISTED = re.compile(r"LIST(?: (\d+))?")


def open_voxels(location: Location, header: Header, stored: Stored, outside: bool) -> VoxelSource:
    if "data file" not in header.fields:
        return open_data(location, header.length, header, stored)
    names, axes = _names(header)
    # The two parts of a complex number are an axis of the file, but not of ``stored``.
    axes -= len(header.sizes) - len(stored.shape)
    part = replace(stored, shape=_shape_of_each(stored.shape, axes, len(names)))
    parts = tuple(_open_one(location, name, header, part, outside) for name in names)
    return JoinedSource(parts, stored.shape, location.transport.threads) if parts[1:] else parts[0]


def _names(header: Header) -> tuple[Sequence[str], int]:
    """With the number of axes that each file holds."""
    text, count = header.fields["data file"], len(header.sizes)
    if found := _LISTED.fullmatch(" ".join(text.split())):
        return header.listed, int(found[1] or count - 1)
    if not (found := _NUMBERED.fullmatch(" ".join(text.split()))):
        return [text], count
    first, last, step = map(int, found.group(2, 3, 4))
    numbers = range(first, last + (1 if step > 0 else -1), step) if step else range(0)
    return [found[1] % n for n in numbers[: MAX_FILES + 1]], int(found[5] or count - 1)


def _shape_of_each(shape: tuple[int, ...], axes: int, files: int) -> tuple[int, ...]:
    if files > MAX_FILES:
        raise ValueError(f"it names more data files than the limit of {MAX_FILES}. Join them.")
    if files and axes == len(shape) and shape[0] % files == 0:
        return (shape[0] // files, *shape[1:])
    if 0 < axes < len(shape) and math.prod(shape[:-axes]) == files:
        return (*(1 for _ in shape[:-axes]), *shape[-axes:])
    raise ValueError(
        f"its {files} data files of {axes} axes each do not make up its sizes "
        f"{list(shape[::-1])}. Correct 'data file'."
    )


def _open_one(
    location: Location, name: str, header: Header, part: Stored, outside: bool
) -> VoxelSource:
    file = _resolved(location, name, outside)
    try:
        return open_data(file, 0, header, part)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError) as error:
        raise FileNotFoundError(
            f"{location} has its voxels in {name!r}, which is not there. Put it beside the header."
        ) from error


def _resolved(location: Location, name: str, outside: bool) -> Location:
    """A header from elsewhere must not make a private file into voxels unasked."""
    path = PureWindowsPath(name)  # which knows both separators
    if not (path.anchor or ".." in path.parts):
        return location.parent.child(path.as_posix())
    if location.is_local:
        folder = Path(location.address).parent
        target = (folder / path.as_posix()).resolve()
        if outside or target.is_relative_to(folder.resolve()):
            return Location(str(target), str(target), location.transport)
    raise ValueError(
        f"its data file {name!r} is outside the header's folder. Put it there and correct "
        "'data file', or, for a local header that you trust, pass data_outside=True."
    )
