"""Decide from a bounded sample of an array's voxels, at full resolution, whether they are labels.

Coarse levels hide sparse signal and blur labels. So whatever is decided from the values (a default
window, whether an unmarked image is an atlas) is decided from a few small boxes, called patches.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike, NDArray

from xvox._compat.dask import refuse_query_planning
from xvox.multiscale.adapters import ConvertedSource
from xvox.multiscale.chunks import Box
from xvox.multiscale.source import Selection, VoxelSource

Appearance = Literal["mask", "labels", "other"]

_MAX_SINGLE_PATCH_VOXELS = 2**21  # a volume up to this size is one patch
_PATCH_EDGE = 32  # divides the usual chunk sizes, so that a patch lies in one chunk
_PATCH_POSITIONS = (1 / 2, 1 / 4, 3 / 4)
_MIN_FOREGROUND_VOXELS = 2**12  # for one patch alone to rule out labels
_FEW_VALUES = 32
_MAX_READ_VOXELS = 2**30  # if all of them are needed anyway
_MAX_SEARCHED_VOXELS = 2**26  # if a crop may be all that is needed
# How often a voxel of a typical label equals its neighbour: 0 is as often as by chance, 1 always.
_MIN_FLATNESS = 0.2
# Along each axis, this share of the neighbouring pairs in the foreground must be equal.
_MIN_EQUAL_SHARE = 0.4


def sample_patches(data: Any) -> Iterator[NDArray[Any]]:
    """Yield up to 27 patches of k, j and i from an array or a `Selection`, the middle one first.

    The others are read together, and only if they are asked for.
    """
    *others, depth, rows, columns = data.shape
    if 0 in data.shape:
        return
    is_small = depth * rows * columns <= _MAX_SINGLE_PATCH_VOXELS
    cuts = [[slice(None)] if is_small else _choose_cuts(size) for size in (depth, rows, columns)]
    boxes = list(itertools.product(*cuts))
    volumes = math.prod(others)
    numbers = list(dict.fromkeys((0, volumes // 2, volumes - 1)))
    keys = []
    for count in range(max(len(boxes), len(numbers))):
        volume = map(int, np.unravel_index(numbers[count % len(numbers)], others))
        keys.append((*volume, *boxes[count % len(boxes)]))
    yield _read(data[keys[0]])
    patches = [data[key] for key in keys[1:]]
    if hasattr(data, "dask"):
        from dask.base import compute

        patches = list(compute(*patches))  # so that no chunk is computed twice
    yield from map(_read, patches)


def _choose_cuts(size: int) -> list[slice]:
    starts = dict.fromkeys(
        int(size * place) // _PATCH_EDGE * _PATCH_EDGE for place in _PATCH_POSITIONS
    )
    return [slice(start, start + _PATCH_EDGE) for start in starts]


def _read(patch: Any) -> NDArray[Any]:
    # A duck array on a GPU refuses np.asarray, and is copied with get().
    return np.asarray(patch.get() if hasattr(patch, "get") else patch)


def is_whole(values: NDArray[Any]) -> bool:
    """Return whether every value is a whole number or NaN."""
    if values.dtype.kind != "f":
        return values.dtype.kind in "biu"
    return not (np.isinf(values).any() or (np.abs(values - np.rint(values)) > 0).any())


def classify_values(
    data: Any, *, is_claimed: bool = False, may_read_all: bool = False
) -> Appearance:
    """Tell from a sample whether the values are labels: whole numbers in flat patches.

    A mask has 0 and one positive value. If the values are claimed to be labels, they need not be
    flat as long as they are few. In memory, or with ``may_read_all``, a blank sample is followed by
    a search, and what looks like labels is checked against every voxel.
    """
    is_thorough = (may_read_all or isinstance(data, np.ndarray)) and data.size <= _MAX_READ_VOXELS
    found, top = _classify_sample(data, is_claimed, may_search=is_thorough)
    if found == "other" or not is_thorough:
        return found
    if found == "mask" and _holds_everywhere(data, partial(_is_mask, top)):
        return "mask"
    return "labels" if data.dtype.kind != "f" or _holds_everywhere(data, is_whole) else "other"


def _is_mask(top: Any, values: NDArray[Any]) -> bool:
    return not ((values > 0) & (values != top) | (values < 0)).any()


def _holds_everywhere(data: Any, test: Callable[[NDArray[Any]], bool]) -> bool:
    if not hasattr(data, "dask"):
        return all(test(data[plane]) for plane in np.ndindex(data.shape[:-2]))
    from dask.base import compute
    from dask.delayed import delayed

    return all(compute(*map(delayed(test), data.to_delayed().ravel())))


def _classify_sample(data: Any, is_claimed: bool, may_search: bool) -> tuple[Appearance, Any]:
    """Return what the sample looks like, and for a mask its value."""
    patches: list[NDArray[Any]] = []
    for patch in sample_patches(data):
        if not is_whole(patch):
            return "other", None
        patches.append(np.nan_to_num(patch))
        # Most images are clearly not labels, and one patch is enough to show it.
        if len(patches) == 1 and not is_claimed and _is_clearly_intensities(patches[0]):
            return "other", None
    if not patches:
        return "other", None
    values = np.unique(np.concatenate([np.unique(patch) for patch in patches]))
    if len(values) == 1 and may_search:
        found = _find_foreground(data, values[0])
        if not is_whole(found):
            return "other", None
        patches.append(np.nan_to_num(found))
        values = np.union1d(values, patches[-1])
    if all(patch.shape == data.shape[-3:] and not np.ptp(patch * 1.0) for patch in patches):
        return "other", None  # Volumes of one value each have no regions.
    is_mask = len(values) == 2 and values[0] == 0
    # A mask of thin or scattered things has no flat patch.
    if is_mask and data.dtype.kind != "f":
        return "mask", values[1]
    if not ((is_claimed and len(values) <= _FEW_VALUES) or _is_flat(patches)):
        return "other", None
    return "mask" if is_mask else "labels", values[-1]


def _find_foreground(data: Any, background: Any) -> NDArray[Any]:
    """Return a patch around the first voxel that is not background, if there is one."""
    differs = (data != background) & (data == data)  # NaN is background too
    *volume, k, j, i = map(int, np.unravel_index(int(differs.argmax()), data.shape))
    box = (slice(max(at - _PATCH_EDGE, 0), at + _PATCH_EDGE) for at in (k, j, i))
    return _read(data[(*volume, *box)])


def _is_clearly_intensities(patch: NDArray[Any]) -> bool:
    around = (slice(max(n // 2 - _PATCH_EDGE, 0), n // 2 + _PATCH_EDGE) for n in patch.shape)
    middle = patch[tuple(around)]
    _, counts = np.unique(middle, return_counts=True)
    is_enough = len(counts) > 2 and middle.size - counts.max() >= _MIN_FOREGROUND_VOXELS
    return is_enough and not _is_flat([middle])


def _is_flat(patches: list[NDArray[Any]]) -> bool:
    """Return whether voxels tend to equal their neighbours, as they do inside labelled regions."""
    values, counts = np.unique(np.concatenate([p.ravel() for p in patches]), return_counts=True)
    background = values[counts.argmax()]  # left out, since any image may have a flat background
    pairs, equal_pairs = np.zeros(len(values)), np.zeros(len(values))
    for axis in range(3):
        lines = [np.moveaxis(patch, axis, 0) for patch in patches]
        here = np.concatenate([line[:-1].ravel() for line in lines])
        beside = np.concatenate([line[1:].ravel() for line in lines])
        inside = here != background
        here, beside = here[inside], beside[inside]
        is_equal = here == beside
        # A ramp is flat along all axes but one.
        if is_equal.sum() < _MIN_EQUAL_SHARE * np.count_nonzero(beside != background):
            return False
        numbers = values.searchsorted(here)
        pairs += np.bincount(numbers, minlength=len(values))
        equal_pairs += np.bincount(numbers[is_equal], minlength=len(values))
    # Each value counts once, so the many grey levels at soft edges outvote a few flat regions.
    seen = pairs > 0
    by_chance = counts[seen] / counts.sum()
    flatness = (equal_pairs[seen] / pairs[seen] - by_chance) / (1 - by_chance)
    return bool(seen.any() and flatness.mean() >= _MIN_FLATNESS)


def looks_like_labels(data: Any) -> bool:
    """Return whether the values look like labels or a mask.

    A lazy array is read whole only if its sample is blank and the array is small.
    """
    if isinstance(data, np.ndarray):
        return classify_values(data) != "other"
    return _classify_sample(data, False, may_search=data.size <= _MAX_SEARCHED_VOXELS)[0] != "other"


def cannot_be_labels(values: NDArray[Any]) -> bool:
    """Return whether these voxels alone show that their image is not a label image."""
    few = values.flat[:: max(values.size // _FEW_VALUES**2, 1)]
    return not is_whole(few) or len(np.unique(few)) == len(few) >= _FEW_VALUES / 2


def decide_lazily(decide: Callable[[Any], Any], array: Any, dtype: DTypeLike) -> Any:
    """Return ``decide(array)``, as a lazy scalar if the array is lazy. ``decide`` samples it."""
    import dask.array
    from dask.base import is_dask_collection, tokenize
    from dask.delayed import delayed

    if not is_dask_collection(array):
        return decide(array)
    refuse_query_planning()
    name = f"xvox-decide-{tokenize(decide, array)}"
    task = delayed(_Decision(decide, array, dtype))(dask_key_name=name)
    return dask.array.from_delayed(task, (), dtype)


class _Decision:
    """A task that hides its array from dask, which would compute all of it as an argument."""

    def __init__(self, decide: Callable[[Any], Any], array: Any, dtype: DTypeLike) -> None:
        self._decide, self._array, self._dtype = decide, array, dtype

    def __call__(self) -> NDArray[Any]:
        return np.array(self._decide(self._array), self._dtype)


def round_near_whole(values: NDArray[Any], tolerance: float | NDArray[Any]) -> NDArray[Any]:
    """Round the values that are within ``tolerance`` of a whole number, and keep the others."""
    whole = np.rint(values) + 0  # turns -0.0 into 0.0
    with np.errstate(invalid="ignore"):
        return np.where(np.abs(values - whole) <= tolerance, whole, values)


def holds_labels(source: VoxelSource, is_claimed: bool) -> bool:
    """Return whether a sample shows labels. If the file claims labels, whole numbers suffice."""
    data = Selection.from_source(source)
    if is_claimed:
        return all(map(is_whole, sample_patches(data)))
    return classify_values(data) != "other"


@dataclass(frozen=True, eq=False)
class LabelRoundingSource(ConvertedSource):
    """Reads ``rounded`` if that holds labels, and ``stored`` if not. The first read decides.

    Files often scale labels to fill an integer type, so that 2 comes back as 1.9997. ``rounded``
    is the same image with such values made whole, within the tolerance of its format.
    """

    rounded: VoxelSource
    is_claimed: bool = False

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.stored.dtype

    @cached_property
    def _chosen(self) -> VoxelSource:
        return self.rounded if holds_labels(self.rounded, self.is_claimed) else self.stored

    def read(self, box: Box) -> NDArray[Any]:
        return self._chosen.read(box)
