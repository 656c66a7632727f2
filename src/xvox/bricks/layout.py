"""How a level is cut into bricks."""

from typing import NamedTuple

BRICK = 64  # voxels along a brick's edge
BORDER = 1  # ghost voxels on each side, which let filtering cross a seam
PADDED = BRICK + 2 * BORDER


class BrickKey(NamedTuple):
    level: int
    k: int
    j: int
    i: int


def brick_counts(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(-(-size // BRICK) for size in shape)
