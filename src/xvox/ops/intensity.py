"""Choose a window or data range from a sample of the values, and map a window onto [0, 1].

Samples are taken at full resolution, since coarse levels dim sparse signal. Coarse values serve to
show where to look.
"""

import bisect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from xvox.concurrency.cancellation import for_each
from xvox.geometry.grid import Grid
from xvox.geometry.window import Padding, Window, is_measured
from xvox.model.assemble import get_geometry, to_canonical, with_index
from xvox.model.meaning import PADDING, drop_marks, get_padding
from xvox.model.properties import find_geometry_fault, is_regular
from xvox.multiscale.block_reader import BlockCache, BorderedReader, BoxReader
from xvox.multiscale.chunks import Box
from xvox.multiscale.dask_array import get_stored_range
from xvox.multiscale.pyramid import BrickPyramid
from xvox.ops.levels import list_stored_levels

Values = NDArray[Any]

SAMPLE_VOXELS = 2**21
MIN_SIGNAL = 8  # if fewer voxels than this stand out, they are hot pixels
_SPARSE_SHARE = 0.01  # with a smaller share of signal than this, a sample may have missed it
_CLIPPED_PERCENT = 0.1  # of the values, beyond each end of a window
_MAX_SATURATED = 0.005  # the share of sparse signal that may lie beyond each end of a window
_NOISE_WIDTHS = 10  # in widths of the densest quarter of the values; about 6 sigma of normal noise
_BRIGHT_ROWS = 256
_MAX_BLOCKS = 8  # in each of two rounds of requests
_MAX_OUTLIERS = 4096
_MAX_VOLUMES = 64
_MAX_LOADED_BYTES = 2**29
_SLAB_VOXELS = 2**20
_TYPE_MAXIMA: dict[type, float] = {np.bool_: 1.0, np.uint8: 255.0, np.uint16: 65535.0}


class Background(NamedTuple):
    """In sorted values, the noise runs from ``start`` to ``stop``. ``signal`` counts outliers."""

    start: int
    stop: int
    signal: int


def find_background(ordered: Values) -> Background:
    """Take the densest quarter of the sorted values to be the middle of the background."""
    subset = ordered[:: len(ordered) // 2**16 + 1].astype(np.float64)
    quarter = len(subset) // 4
    # Halve the values, so that the largest floats do not overflow.
    halves = subset[quarter:] / 2 - subset[: len(subset) - quarter] / 2
    densest = int(halves.argmin())
    # Whole numbers, such as photon counts, get a width of at least 1, even if most are equal.
    width = max(2 * float(halves[densest]), float((subset == np.rint(subset)).all()))
    middle = float(subset[densest + quarter // 2])
    reach = _NOISE_WIDTHS * width
    start = bisect.bisect_left(ordered, middle - reach, key=float)
    stop = bisect.bisect_right(ordered, middle + reach, key=float)
    # The lowest value does not count as signal, since it may fill a margin.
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
    """Return the measured values of an array in memory, or about ``budget`` of a large one's."""
    if data.size <= budget:
        return keep_measured(data, padding)
    rows = data.shape[:-1]
    rng = np.random.default_rng(0)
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
    """Return measured values of level 0 and, if only a few blocks were read, of the coarsest.

    The blocks stay in the pyramid's cache, for rendering.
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
    """Read a few blocks that range from bright to dark, and the outliers if signal is sparse.

    ``locate`` maps positions in the flat ``coarse`` values to (k, j, i) at full resolution.
    """
    order = np.flatnonzero(is_measured(coarse, padding))
    if not coarse.size:
        return coarse
    order = order[np.argsort(coarse[order], kind="stable")]
    size = math.prod(cut.stop - cut.start for cut in reader.find_block((0, 0, 0)))
    count = min(max(budget // size, 2), _MAX_BLOCKS)
    parts: dict[tuple[int, ...], Values] = {}

    def read(box: Box) -> None:
        parts[_get_corner(box)] = sample_array(reader.read(box)[0], padding, budget)

    def read_more(*choices: NDArray[np.intp]) -> Values:
        boxes: dict[tuple[int, ...], Box] = {}
        for numbers in choices:
            wanted = len(boxes) + count
            for box in map(reader.find_block, locate(numbers).tolist()):
                if _get_corner(box) not in parts:
                    boxes[_get_corner(box)] = box
                if len(boxes) == wanted:
                    break
        for_each(read, boxes.values(), 2 * _MAX_BLOCKS)
        return np.concatenate(list(parts.values()))

    if not order.size:
        # The preview of `da.where(da > t)` may be all NaN, although level 0 is not.
        return read_more(np.linspace(0, coarse.size, count + 2)[1:-1].astype(np.intp))
    spread = order[(np.linspace(0.98, 0.1, count) * len(order)).astype(int)]
    halves = coarse[order].astype(np.float64) / 2
    distances = np.abs(halves - halves[len(halves) // 2])
    outliers = order[np.argsort(-distances, kind="stable")[:_MAX_OUTLIERS]]
    if _is_sparse(coarse[order]):
        return read_more(spread, outliers)  # in one round trip
    values = read_more(spread)
    return read_more(outliers) if _is_sparse(values) else values


def _get_corner(box: Box) -> tuple[int, ...]:
    return tuple(cut.start for cut in box)


def _is_sparse(values: Values) -> bool:
    subset = sort_values(values[:: values.size // 2**16 + 1])
    return not subset.size or find_background(subset).signal < _SPARSE_SHARE * subset.size


def choose_window(values: Values) -> tuple[float, float]:
    """Return the ends of a default window for finite, full-resolution values; low is below high.

    The ends are percentiles 0.1 and 99.9. If few voxels stand out from the background, those
    percentiles would saturate them, so the ends move out until they span nearly all of them.
    """
    if not values.size:
        return 0.0, 1.0
    ordered = sort_values(values)
    start, stop, signal = find_background(ordered)
    if signal >= MIN_SIGNAL:
        kept, beyond = ordered, max(_MAX_SATURATED * signal, MIN_SIGNAL / 2)
    else:
        kept, beyond = ordered[start if start < MIN_SIGNAL else 0 : stop], math.inf
    beyond = min(beyond, _CLIPPED_PERCENT / 100 * (len(kept) - 1))
    low, high = _interpolate_rank(kept, beyond), _interpolate_rank(kept[::-1], beyond)
    if low >= high:
        low, high = float(ordered[0]), float(ordered[-1])
    return (low, high) if low < high else (min(low, 0.0), max(low, 0.0) or float(low == 0))


def _interpolate_rank(ordered: Values, rank: float) -> float:
    before, after = float(ordered[math.floor(rank)]), float(ordered[math.ceil(rank)])
    return before if before == after else before * (1 - rank % 1) + after * (rank % 1)


def choose_sampled_window(sample: Values, coarse: Values) -> tuple[float, float]:
    """Choose a window that also spans the coarse values, since a few blocks may miss a tissue.

    Coarse values are means, so they never lie outside the range of the full-resolution values.
    """
    varied = [values for values in (sample, coarse) if values.size and values.min() < values.max()]
    if len(varied) == 2 and (coarse.max() < sample.min() or coarse.min() > sample.max()):
        varied = [coarse]  # The levels have different scales, and a coarse one is drawn first.
    ends = [choose_window(values) for values in varied or [sample]]
    return min(low for low, _ in ends), max(high for _, high in ends)


def data_range(array: xr.DataArray) -> tuple[float, float]:
    array = to_canonical(array)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{array.dtype} voxels have no range. Make them real, as abs(da) does.")
    if array.dtype.type in _TYPE_MAXIMA:
        return 0.0, _TYPE_MAXIMA[array.dtype.type]
    if stated := get_stored_range(array.data):
        return stated
    sample, coarse = _sample_volumes(_thin_volumes(array, _MAX_VOLUMES), get_padding(array))
    if not (values := np.append(sample, coarse)).size:
        raise ValueError("This array has no finite value that is not padding, so it has no range.")
    if values.min() == values.max():
        return float(values[0]), float(values[0])
    return choose_sampled_window(sample, coarse)


def _sample_volumes(array: xr.DataArray, padding: Padding) -> tuple[Values, Values]:
    is_affordable = array.nbytes <= _MAX_LOADED_BYTES and len(_list_levels(array)) == 1
    if array.chunks is None or is_affordable or array.size <= SAMPLE_VOXELS:
        sample = sample_array(np.asarray(array.data), padding)
        return sample, sample[:0]
    array = _thin_volumes(array, _MAX_VOLUMES // 8)
    budget = SAMPLE_VOXELS // math.prod(array.shape[:-3])
    volumes = (array[index] for index in np.ndindex(array.shape[:-3]))
    pyramids = (BrickPyramid(_list_levels(volume), "mean", BlockCache(2**24)) for volume in volumes)
    parts = [sample_pyramid(pyramid, padding, budget) for pyramid in pyramids]
    samples, coarse = zip(*parts, strict=True)
    return np.concatenate(samples), np.concatenate(coarse)


def _list_levels(array: xr.DataArray) -> list[tuple[Any, Grid]]:
    if is_regular(array):
        return list_stored_levels(array)
    return [(array.data, Grid(array.shape[-3:], np.eye(4)))]


def _thin_volumes(array: xr.DataArray, limit: int) -> xr.DataArray:
    while math.prod(array.shape[:-3]) > limit:
        longest = max(array.dims[:-3], key=array.sizes.__getitem__)
        array = array.isel({longest: slice(None, None, 2)})
    return array


def apply_window(array: xr.DataArray, window: Window) -> xr.DataArray:
    if array.dtype.kind not in "biuf":
        raise TypeError(f"Cannot window {array.dtype} voxels. Make them real, as abs(da) does.")
    if hasattr(array.data, "map_blocks"):
        data = array.data.map_blocks(window_values, window, dtype="f4")
    else:
        data = window_values(array.data, window)
    result = forget_meaning(array).copy(False, data)
    return result if find_geometry_fault(array) else with_index(result, get_geometry(array))


def forget_meaning(array: xr.DataArray) -> xr.DataArray:
    """Drop the marks and attributes that describe the values, which are about to be replaced."""
    result = drop_marks(array)
    for name in ("units", PADDING):
        result.attrs.pop(name, None)
    return result


def window_values(values: Any, window: Window) -> Any:
    if values.size > _SLAB_VOXELS and isinstance(values, np.ndarray):
        result = np.empty(values.shape, np.float32)
        flat, target = values.reshape(-1), result.reshape(-1)
        for start in range(0, values.size, _SLAB_VOXELS):
            slab = slice(start, start + _SLAB_VOXELS)
            target[slab] = window_values(flat[slab], window)
        return result
    # Compute in float64, since in float32 a narrow window on large values would lose its steps.
    return np.clip((values.astype(np.float64) - window.low) / window.width, 0, 1).astype(np.float32)
