"""How a level is cut into bricks.
What readers of chunked arrays share.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

BRICK = 64  # voxels along a brick's edge
BORDER = 1  # ghost voxels on each side, which let filtering cross a seam
PADDED = BRICK + 2 * BORDER

Box = tuple[slice, ...]


class BrickKey(NamedTuple):
    level: int
    k: int
    j: int
    i: int


def brick_counts(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(-(-size // BRICK) for size in shape)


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
