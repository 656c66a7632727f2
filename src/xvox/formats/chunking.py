"""What readers of chunked arrays share."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from xvox.storage.location import Location, builtin_kind

MAX_AXIS_LENGTH = 2**24
MAX_VOXELS = 2**50

GZIP, ZLIB = 31, 15

Box = tuple[slice, ...]


class ChunkPiece(NamedTuple):
    """The part ``within`` chunk ``number`` goes to ``place`` in the result."""

    number: tuple[int, ...]
    within: Box
    place: Box


def pieces_under(box: Box, shape: Sequence[int], chunks: Sequence[int]) -> list[ChunkPiece]:
    """A chunk that a stride steps over is left out."""
    along = [
        list(_along(range(*cut.indices(size)), chunk))
        for cut, size, chunk in zip(box, shape, chunks, strict=True)
    ]
    return [ChunkPiece(*zip(*parts, strict=True)) for parts in itertools.product(*along)]


def _along(wanted: range, chunk: int) -> Iterator[tuple[int, slice, slice]]:
    done = 0
    while done < len(wanted):
        number, first = divmod(wanted[done], chunk)
        count = min(len(range(first, chunk, wanted.step)), len(wanted) - done)
        within = slice(first, first + (count - 1) * wanted.step + 1, wanted.step)
        yield number, within, slice(done, done + count)
        done += count


def shape_of(box: Box, shape: Sequence[int]) -> list[int]:
    return [len(range(*cut.indices(size))) for cut, size in zip(box, shape, strict=True)]


def require_sane_shape(shape: Sequence[object], what: str) -> None:
    sizes = [size for size in shape if isinstance(size, int) and 0 < size <= MAX_AXIS_LENGTH]
    if len(sizes) < len(shape) or math.prod(sizes) > MAX_VOXELS:
        raise ValueError(
            f"{what} is {list(shape)}, but the limits are 1 to {MAX_AXIS_LENGTH} voxels an axis and "
            "2**50 in all. Correct the metadata."
        )


@contextmanager
def reading_voxels(
    location: Location, remedy: str = "Check that the store is whole and can be reached."
) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        kind = builtin_kind(error)
        raise (OSError if kind is FileNotFoundError else kind)(
            f"Cannot read the voxels of {location} ({error}). {remedy}"
        ) from error
