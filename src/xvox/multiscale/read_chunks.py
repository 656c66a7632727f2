"""Choose blocks for one pass over arrays: small enough for memory, and made of whole chunks."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from xvox._compat.dask import Chunks
from xvox.multiscale.chunks import grow_block
from xvox.multiscale.dask_array import is_stored

_BLOCK_VOXELS = 2**23  # of one volume; a block of several volumes may have twice as many
_MAX_BLOCK_VOXELS = 2**26  # if a larger block saves reading a chunk twice


def get_read_chunks(data: Any) -> Chunks:
    """Return the parts of ``data`` that are read or computed whole. In memory they are voxels."""
    if is_stored(data):
        stored: Chunks = data.selection.get_block_lengths(data.selection.source.chunks)
        return stored
    return getattr(data, "chunks", None) or tuple((1,) * size for size in data.shape)


def choose_chunks(data: Any, beside: Any = None, single_axes: int = 0) -> Chunks:
    """Return dask chunks for ``data``, in which its first ``single_axes`` axes have length 1.

    ``beside`` is an array on the same grid that is read with it, and whose chunks count too.
    """
    own = get_read_chunks(data)
    theirs = own if beside is None else get_read_chunks(beside)
    space = [max(pair, key=max) for pair in zip(own[-3:], theirs[-3:], strict=True)]
    if math.prod(map(max, space)) > _MAX_BLOCK_VOXELS:
        space = list(own[-3:] if hasattr(data, "chunks") else theirs[-3:])
    units = [*((1,) * size for size in data.shape[:single_axes]), *own[single_axes:-3], *space]

    def fits(voxels: int, _: list[int], grown: list[int]) -> bool:
        return bool(math.prod(map(min, grown, data.shape)) <= voxels)

    block = list(map(max, units))
    last_first = range(single_axes, data.ndim)[::-1]
    block = grow_block(block, data.shape, last_first[:3], partial(fits, _BLOCK_VOXELS))
    block = grow_block(block, data.shape, last_first[3:], partial(fits, 2 * _BLOCK_VOXELS))
    return tuple(map(_join, units, block))


def _join(lengths: Sequence[int], longest: int) -> tuple[int, ...]:
    count = longest // max(lengths)
    joined = (sum(lengths[at : at + count]) for at in range(0, len(lengths), count))
    return tuple(filter(None, joined))
