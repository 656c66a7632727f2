"""Take a bounded sample of full-resolution values, from which windows and ranges are chosen.

Coarse levels dim sparse signal, so their values will not do. They only tell where to look.
"""

import bisect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xvox.bricks.blocks import Box, BoxReader
from xvox.bricks.bordered import BorderedReader
from xvox.bricks.pyramid import BrickPyramid
from xvox.flow.errand import for_each
from xvox.geometry.padding import Padding, is_measured

SAMPLE_VOXELS = 2**21

_SPARSE = 0.01  # with a smaller share of signal than this, a sample may have missed it
_NOISE_WIDTHS = 10  # of the densest quarter of the values; about 6 sigma of normal noise
_BRIGHT_ROWS = 256
_MAX_BLOCKS = 8  # in each of two rounds of requests
_CANDIDATES = 4096

Values = NDArray[Any]


class Background(NamedTuple):
    """Of sorted values, those from ``start`` to ``stop`` are noise, and ``signal`` stand out."""

    start: int
    stop: int
    signal: int


def find_background(ordered: Values) -> Background:
    """Take the densest quarter of the sorted values to be the middle of the background."""
    few = ordered[:: len(ordered) // 2**16 + 1].astype(np.float64)
    quarter = len(few) // 4
    # Halved, so that the largest floats do not overflow.
    halves = few[quarter:] / 2 - few[: len(few) - quarter] / 2
    densest = int(halves.argmin())
    # Counts of photons step by one, however many of them are equal.
    width = max(2 * float(halves[densest]), float((few == np.rint(few)).all()))
    middle, reach = float(few[densest + quarter // 2]), _NOISE_WIDTHS * width
    start = bisect.bisect_left(ordered, middle - reach, key=float)
    stop = bisect.bisect_right(ordered, middle + reach, key=float)
    # The lowest value is no signal, since it may fill a margin.
    filled = int(ordered.searchsorted(ordered[0], "right"))
    return Background(start, stop, max(start - filled, 0) + len(ordered) - stop)


def sort_values(values: Values) -> Values:
    # NumPy's vectorised sort needs 32 bits on most processors.
    is_narrow = values.dtype.itemsize < 4
    return np.sort(values.astype(np.float32) if is_narrow else values, axis=None)


def keep_measured(values: Values, padding: Padding) -> Values:
    kept: Values = values[is_measured(values, padding)]
    return kept


def sample_array(data: Values, padding: Padding, budget: int = SAMPLE_VOXELS) -> Values:
    """Return the measured values of an array in memory; of a large one, about ``budget``."""
    if data.size <= budget:
        return keep_measured(data, padding)
    rows, rng = data.shape[:-1], np.random.default_rng(0)
    # Whole rows are quick to gather. A regular stride could miss every other slice.
    numbers = rng.choice(math.prod(rows), max(budget // data.shape[-1], 1), replace=False)
    values = keep_measured(data[np.unravel_index(np.sort(numbers), rows)], padding)
    if not _is_sparse(values):
        return values
    peaks = np.fmax.reduce(data, axis=-1).astype(np.float64).ravel()
    brightest = np.setdiff1d(np.argsort(-peaks)[:_BRIGHT_ROWS], numbers)
    return np.append(values, keep_measured(data[np.unravel_index(brightest, rows)], padding))


def sample_pyramid(
    pyramid: BrickPyramid, padding: Padding, budget: int = SAMPLE_VOXELS
) -> tuple[Values, Values]:
    """Return measured values of level 0, and coarse ones if those are of only a few blocks.

    The pyramid's cache keeps the blocks for the picture.
    """
    reader, shape = pyramid.readers[0], pyramid.grids[0].shape
    if pyramid.is_finest_cheap or math.prod(shape) <= budget:
        whole, _ = reader.read(tuple(slice(0, size) for size in shape))
        return sample_array(whole, padding, budget), np.empty(0, pyramid.dtype)
    coarse = pyramid.read_coarsest()

    def locate(numbers: NDArray[np.intp]) -> Values:
        centres = np.transpose(np.unravel_index(numbers, coarse.shape)) + 0.5
        fine: Values = (centres - pyramid.shifts[-1]) / pyramid.scales[-1]
        return fine.astype(int).clip(0, np.subtract(shape, 1))

    sample = sample_blocks(reader, coarse.ravel(), locate, padding, budget)
    # Coarse voxels mix padding with the image.
    return sample, keep_measured(coarse, None) if padding is None else sample[:0]


def sample_blocks(
    reader: BoxReader | BorderedReader,
    coarse: Values,
    locate: Callable[[NDArray[np.intp]], Values],
    padding: Padding,
    budget: int = SAMPLE_VOXELS,
) -> Values:
    """Read a few stored blocks from dark to bright places, then the brightest if signal is sparse.

    ``locate`` takes positions in the flat ``coarse`` values to (k, j, i) at full resolution.
    """
    order = np.flatnonzero(is_measured(coarse, padding))
    if not order.size:
        return coarse[order]
    order = order[np.argsort(coarse[order], kind="stable")]
    size = math.prod(cut.stop - cut.start for cut in reader.block_at((0, 0, 0)))
    count = min(max(budget // size, 2), _MAX_BLOCKS)
    parts: dict[tuple[int, ...], Values] = {}

    def read(box: Box) -> None:
        parts[_corner(box)] = sample_array(reader.read(box)[0], padding, budget)

    def add(*choices: NDArray[np.intp]) -> Values:
        boxes: dict[tuple[int, ...], Box] = {}
        for numbers in choices:
            wanted = len(boxes) + count
            for box in map(reader.block_at, locate(numbers).tolist()):
                if _corner(box) not in parts:
                    boxes[_corner(box)] = box
                if len(boxes) == wanted:
                    break
        for_each(read, boxes.values(), 2 * _MAX_BLOCKS)
        return np.concatenate(list(parts.values()))

    spread = order[(np.linspace(0.98, 0.1, count) * len(order)).astype(int)]
    halves = coarse[order].astype(np.float64) / 2
    distances = np.abs(halves - halves[len(halves) // 2])
    outstanding = order[np.argsort(-distances, kind="stable")[:_CANDIDATES]]
    if _is_sparse(coarse[order]):
        return add(spread, outstanding)  # in one round trip
    values = add(spread)
    return add(outstanding) if _is_sparse(values) else values


def _corner(box: Box) -> tuple[int, ...]:
    return tuple(cut.start for cut in box)


def _is_sparse(values: Values) -> bool:
    few = sort_values(values[:: values.size // 2**16 + 1])
    return not few.size or find_background(few).signal < _SPARSE * few.size
