"""The pyramid that the renderer reads bricks from: stored levels, then derived coarser ones."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from xvox.geometry.affines import Floats, transform_points
from xvox.geometry.grid import UNIT_CUBE_CORNERS, Grid
from xvox.geometry.window import Padding
from xvox.multiscale.block_reader import (
    BlockCache,
    BorderedReader,
    BoxReader,
    Shows,
    has_borders,
    is_on_disk,
)
from xvox.multiscale.chunks import BORDER, BRICK, PADDED, BrickKey, count_bricks
from xvox.multiscale.dask_array import is_stored
from xvox.multiscale.downsample import halve

CACHE_BYTES = 2**29
MAX_DERIVED_BYTES = 2**34
_MAX_KEPT_BYTES = 2**29
_WHOLE_BRICK = ((0,), (BRICK,))

# A downsampling method, or a function that chooses one from the coarsest level that was given.
Method = str | Callable[[Any], str]


class BrickPyramid:
    """3-D levels, finest first, ending with the first one that fits in a single brick.

    Positions here are edge coordinates, in which voxel n spans n to n + 1. A position ``p`` in
    level 0 is ``p * scales[level] + shifts[level]`` in another level.
    """

    def __init__(
        self,
        levels: Sequence[tuple[Any, Grid]],
        method: Method,
        cache: BlockCache,
        padding: Padding = None,
    ) -> None:
        complete = _complete_levels(levels, method, padding)
        original = levels[0][0]
        self.cache = cache
        self.dtype = np.dtype(original.dtype)
        self.in_memory = not any(hasattr(data, "dask") for data, _ in [levels[0], *complete])
        # Without stored levels, all of level 0 has been read to derive the others.
        is_read = len(levels) == 1 and original.nbytes <= CACHE_BYTES
        self.is_finest_cheap = is_read or not hasattr(original, "dask")
        self.is_preview = any(is_stored(data) and data.pyramid.is_preview for data, _ in levels[1:])
        computed = [data for data, _ in complete if not hasattr(data, "dask")]
        self.nbytes = sum(data.nbytes for data in computed if data is not original)
        self.readers = [
            (BorderedReader if has_borders(data) else BoxReader)(data, self.cache)
            for data, _ in complete
        ]
        self.is_local = all(is_on_disk(data) or not hasattr(data, "dask") for data, _ in complete)
        self.grids = [grid for _, grid in complete]
        self.counts = np.array([count_bricks(grid.shape) for grid in self.grids])
        finest = self.grids[0].edge_to_world
        maps = np.array([np.linalg.solve(grid.edge_to_world, finest) for grid in self.grids])
        self.scales, self.shifts = maps[:, range(3), range(3)], maps[:, :3, 3]

    @property
    def coarsest(self) -> BrickKey:
        return BrickKey(len(self.grids) - 1, 0, 0, 0)

    @property
    def brick_count(self) -> int:
        return sum(map(math.prod, self.counts.tolist()))

    def boxes(self, keys: NDArray[np.int64], spans: ArrayLike = _WHOLE_BRICK) -> Floats:
        """Return where a span of each brick's voxels starts and ends in level 0, as (n, 2, 3).

        A coarse level may stop short of the volume's faces, so outer bricks extend to them.
        """
        levels, numbers = keys[:, :1], keys[:, np.newaxis, 1:]
        in_level = numbers * BRICK + np.asarray(spans)
        ends = (in_level - self.shifts[levels]) / self.scales[levels]
        shape = np.array(self.grids[0].shape)
        ends = np.where(in_level >= self.counts[levels] * BRICK, shape, ends)
        boxes: Floats = np.where(in_level <= 0, 0, ends).clip(0, shape)
        return boxes

    def get_world_corners(self, boxes: Floats) -> Floats:
        low, high = boxes[:, :1], boxes[:, 1:]
        return transform_points(self.grids[0].edge_to_world, low + UNIT_CUBE_CORNERS * (high - low))

    def read_coarsest(self) -> NDArray[Any]:
        return self.readers[-1].read(tuple(slice(0, size) for size in self.grids[-1].shape))[0]

    def read_voxel(self, level: int, index: Sequence[int]) -> Any:
        return self.readers[level].read(tuple(slice(n, n + 1) for n in index))[0].item()

    def read_brick(self, key: BrickKey, shows: Shows | None = None) -> tuple[NDArray[Any], bool]:
        """Return ``(values, exact)`` for a brick and its border. Edge voxels repeat outwards.

        ``exact`` is false if voxels that ``shows`` calls invisible were substituted.
        """
        box, margins = [], []
        for number, size in zip(key[1:], self.grids[key.level].shape, strict=True):
            start, stop = number * BRICK - BORDER, (number + 1) * BRICK + BORDER
            box.append(slice(max(start, 0), min(stop, size)))
            margins.append((max(-start, 0), max(stop - size, 0)))
        values, exact = self.readers[key.level].read(tuple(box), shows)
        return _repeat_edges(values, margins) if values.shape != (PADDED,) * 3 else values, exact

    def release_brick(self, key: BrickKey) -> None:
        """Let the cache drop what only this brick needs, if it is cheap to read again.

        The coarsest level stays, since the default window and camera are chosen from it.
        """
        if isinstance(reader := self.readers[key.level], BoxReader) and key != self.coarsest:
            reader.release(key[1:])


def _repeat_edges(values: NDArray[Any], margins: list[tuple[int, int]]) -> NDArray[Any]:
    """Pad a brick as `np.pad` does in "edge" mode, which takes several times as long."""
    padded = np.empty((PADDED,) * 3, values.dtype)
    padded[tuple(slice(before, PADDED - after) for before, after in margins)] = values
    for axis, (before, after) in enumerate(margins):
        along = padded.swapaxes(0, axis)
        along[:before] = along[before]
        along[PADDED - after :] = along[PADDED - after - 1]
    return padded


def _complete_levels(
    given: Sequence[tuple[Any, Grid]], method: Method, padding: Padding
) -> list[tuple[Any, Grid]]:
    """Drop or derive levels, so that the last is the first one that fits in a brick."""
    for number, (_, grid) in enumerate(given):
        if max(grid.shape) <= BRICK:
            return list(given[: number + 1])
    data, grid = given[-1]
    if data.nbytes > MAX_DERIVED_BYTES:
        raise ValueError(
            f"This array has no stored level smaller than {data.nbytes / 2**30:.0f} GiB, and "
            f"coarser ones are derived for at most {MAX_DERIVED_BYTES // 2**30} GiB, since "
            "that reads every voxel. Change values with da.vox.map_levels, which keeps stored "
            "levels; or write a pyramid with da.vox.save and open that; or crop it."
        )
    levels = [*given[:-1], (_compute_if_small(data), grid)]
    method = method if isinstance(method, str) else method(levels[-1][0])
    while factors := grid.choose_halving_factors(BRICK):
        grid = grid.coarsen(factors)
        levels.append((_compute_if_small(halve(levels[-1][0], factors, method, padding)), grid))
    return levels


def _compute_if_small(data: Any) -> Any:
    """Compute a level once if memory allows, so that the coarser ones do not read it again."""
    if data.nbytes > _MAX_KEPT_BYTES or not hasattr(data, "dask"):
        return data
    from tqdm.dask import TqdmCallback
    from tqdm.std import tqdm

    with TqdmCallback(tqdm_class=tqdm, desc="Deriving levels", delay=2, leave=False):
        return data.compute()
