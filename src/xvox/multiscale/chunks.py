"""Cut boxes along chunk boundaries, and choose the shapes of blocks.

A *box* is a region of an array, given as one slice per axis. A *chunk* is the unit in which a file
stores voxels, a *block* is the unit in which xvox reads, computes or writes them, and a *brick* is
the cube that the renderer loads.
"""

import itertools
import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

BRICK = 64  # voxels along a brick's edge
BORDER = 1  # ghost voxels on each side, which let filtering cross from one brick to the next
PADDED = BRICK + 2 * BORDER

Box = tuple[slice, ...]
# For chunks of unequal lengths along an axis: the start of each chunk, then the end of the last.
Edges = list[int]


class BrickKey(NamedTuple):
    level: int
    k: int
    j: int
    i: int


class ChunkPiece(NamedTuple):
    """The overlap of a box with chunk ``number``, as ``box_values[place] = chunk[within]``."""

    number: tuple[int, ...]
    within: Box
    place: Box


def count_bricks(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(-(-size // BRICK) for size in shape)


def get_box_shape(box: Box, shape: Sequence[int]) -> list[int]:
    return [len(range(*cut.indices(size))) for cut, size in zip(box, shape, strict=True)]


def to_box(shape: Sequence[int]) -> Box:
    return tuple(slice(0, size) for size in shape)


def locate_box(box: Box, within: Box) -> Box:
    """Return ``box`` counted from the start of ``within``."""
    pairs = zip(box, within, strict=True)
    return tuple(slice(cut.start - outer.start, cut.stop - outer.start) for cut, outer in pairs)


def to_edges(chunk_lengths: Sequence[Sequence[int]]) -> list[Edges]:
    """Convert dask's form of chunks, which lists their lengths along each axis."""
    return [[0, *itertools.accumulate(lengths)] for lengths in chunk_lengths]


def get_chunk_box(number: Sequence[int], edges: Sequence[Edges]) -> Box:
    return tuple(slice(along[n], along[n + 1]) for along, n in zip(edges, number, strict=True))


def split_box(box: Box, shape: Sequence[int], chunks: Sequence[int | Edges]) -> list[ChunkPiece]:
    """Split a box into one piece per chunk, leaving out the chunks that a stride steps over."""
    along = [
        list(_split_range(range(*cut.indices(size)), chunk))
        for cut, size, chunk in zip(box, shape, chunks, strict=True)
    ]
    return [ChunkPiece(*zip(*parts, strict=True)) for parts in itertools.product(*along)]


def _split_range(wanted: range, chunk: int | Edges) -> Iterator[tuple[int, slice, slice]]:
    done = 0
    while done < len(wanted):
        if isinstance(chunk, list):
            number = bisect_right(chunk, wanted[done]) - 1
            first, length = wanted[done] - chunk[number], chunk[number + 1] - chunk[number]
        else:
            number, first = divmod(wanted[done], chunk)
            length = chunk
        count = min(len(range(first, length, wanted.step)), len(wanted) - done)
        within = slice(first, first + (count - 1) * wanted.step + 1, wanted.step)
        yield number, within, slice(done, done + count)
        done += count


def split_shape(shape: Sequence[int], block: Sequence[int]) -> list[Box]:
    """Return the boxes that tile an array with blocks, in C order."""
    return [piece.place for piece in split_box((slice(None),) * len(shape), shape, block)]


def walk_boxes(box: Box, sizes: Sequence[Sequence[int]]) -> Iterator[Box]:
    """Tile ``box`` with the first size, each of those tiles with the next size, and so on.

    The smallest tiles are yielded one by one, since there may be millions.
    """
    if not sizes:
        yield box
        return
    along = [
        [slice(at, min(at + edge, cut.stop)) for at in range(cut.start, cut.stop, edge)]
        for cut, edge in zip(box, sizes[0], strict=True)
    ]
    for part in itertools.product(*along):
        yield from walk_boxes(part, sizes[1:])


def count_blocks(shape: Sequence[int], block: Sequence[int]) -> int:
    return math.prod(-(-size // edge) for size, edge in zip(shape, block, strict=True))


def shrink_block(
    shape: Sequence[int], fits: Callable[[list[int]], bool], least: Sequence[int] | None = None
) -> list[int]:
    """Halve the longest edge of ``shape``, rounding up, until it fits or is a single voxel.

    With ``least``, an edge stops shrinking once it is no longer than that one's.
    """
    block, least = list(shape), least or [1] * len(shape)
    while not fits(block) and (axes := [n for n, edge in enumerate(block) if edge > least[n]]):
        longest = max(axes, key=block.__getitem__)
        block[longest] = -(-block[longest] // 2)
    return block


def fit_block(shape: Sequence[int], voxels: int) -> tuple[int, ...]:
    """Return a block of at most ``voxels``, which has several volumes only if they have room."""
    space = shrink_block(shape[-3:], lambda block: math.prod(block) <= voxels)
    volumes = shrink_block(shape[:-3], lambda counts: math.prod([*counts, *space]) <= voxels)
    return (*volumes, *space)


def grow_block(
    block: Sequence[int],
    shape: Sequence[int],
    axes: Sequence[int],
    may_grow: Callable[[list[int], list[int]], bool],
) -> list[int]:
    """Double the shortest edge among ``axes`` for as long as ``may_grow(block, doubled)`` is true.

    Of equal edges, the first in ``axes`` grows. An edge stops once it reaches or passes ``shape``.
    """
    block = list(block)
    while growing := [axis for axis in axes if block[axis] < shape[axis]]:
        doubled = list(block)
        doubled[min(growing, key=block.__getitem__)] *= 2
        if not may_grow(block, doubled):
            break
        block = doubled
    return block


def choose_dask_block(shape: Sequence[int], chunks: Sequence[int], voxels: int) -> tuple[int, ...]:
    """Join whole chunks up to ``voxels``, in space first. Large blocks keep graphs small."""

    def may_grow(block: list[int], _: list[int]) -> bool:
        return 2 * math.prod(map(min, block, shape)) <= voxels

    last_first = range(len(shape))[::-1]
    for axes in (last_first[:3], last_first[3:]):
        chunks = grow_block(chunks, shape, axes, may_grow)
    return tuple(map(min, chunks, shape))


def choose_view_block(
    shape: Sequence[int], chunks: Sequence[int], axes: Sequence[int]
) -> tuple[int, ...]:
    """Join whole chunks along ``axes`` until a block is worth a read's overhead and is not thin."""

    def may_grow(block: list[int], _: list[int]) -> bool:
        voxels = math.prod(block[axis] for axis in axes)
        is_thin = any(block[axis] < min(shape[axis], BRICK // 8) for axis in axes)
        return voxels < ((2 * BRICK) ** 3 if is_thin else BRICK**3)

    return tuple(grow_block(chunks, [min(size, BRICK) for size in shape], axes, may_grow))
