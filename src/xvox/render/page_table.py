"""The page table: a hash table from a brick to its slot, as large as the view needs.

``shaders/page_table.wgsl`` reads it, and must hash alike.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from xvox.bricks.layout import BrickKey

PAGE = np.dtype([("key", "u4", 4), ("slot", "u4"), ("flags", "u4"), ("gain", "f4"), ("bias", "f4")])
TABLE_WIDTH = 64  # pages in a row of the texture
_PRESENT, _REFINED = 1, 2
_HASH_FACTORS = (1, 19349663, 83492791, 2654435761)


class Page(NamedTuple):
    key: BrickKey
    place: tuple[int, int, int]
    refined: bool
    gain: float
    bias: float


def table_size(pages: int) -> int:
    """A power of two, at most a quarter full, so that few lookups need a second try."""
    return max(TABLE_WIDTH, 1 << (4 * pages - 1).bit_length())


def build_table(pages: Sequence[Page], size: int) -> NDArray[np.void]:
    table = np.zeros(size, PAGE)
    taken = set()
    for (level, k, j, i), (x, y, z), refined, gain, bias in pages:
        key = (i, j, k, level)
        row = sum(part * factor for part, factor in zip(key, _HASH_FACTORS, strict=True)) % size
        while row in taken:
            row = (row + 1) % size
        taken.add(row)
        table[row] = (key, x | y << 8 | z << 16, _PRESENT | _REFINED * refined, gain, bias)
    return table
