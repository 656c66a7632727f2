"""Tell rounding noise from a real difference, by measuring the noise of the function under test.

No fixed tolerance can do that: 1e-17 is noise in the mean of z-scores, and a whole cell in cubic
metres. So the function is run again on inputs that are scaled by a few parts in a million. A real
result follows the scale smoothly, while rounding errors jump about.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from xvox.geometry.affines import make_scaling
from xvox.model.assemble import get_geometry, with_index
from xvox.model.meaning import is_labels
from xvox.testing.results import Pair

Change = Callable[[xr.DataArray], xr.DataArray]
Rerun = Callable[[Change], dict[str, Pair]]

# They are large enough to change a float32. One positive factor for all voxels keeps equal values
# equal, and puts a value that lies on a threshold on the same side of it in every run.
_STEPS = np.random.default_rng(0).uniform(1e-6, 8e-6, 16)
_MIN_RUNS = 3  # a line fits any two
# A difference is real once it has come back in this many runs, or in this many elements.
_STEADY_RUNS, _STEADY_ELEMENTS = 6, 100
_STEADY = 1e-3  # the fraction by which it may vary meanwhile
_MARGIN = 8  # a difference may exceed the largest noise that was seen by this factor
_QUIET_SHARE = 0.1  # in a large array of noise, some elements show none by chance


def find_real_difference(pairs: list[Pair], rerun: Rerun) -> Pair | None:
    """Return one of the differing ``pairs`` that rounding does not explain, if there is one.

    ``rerun`` applies a change to the inputs, runs both storages, and returns the pairs by path.
    """
    if exact := [pair for pair in pairs if not (pair.is_float and pair.close.rtol)]:
        return exact[0]
    suspects = pairs
    # Scaled values defeat a test such as `mask == 1`, so the geometry is also scaled alone.
    for scale in (_scale_all, _scale_geometry):
        runs: list[dict[str, Pair]] = []
        for run in _run_scaled(rerun, scale, pairs):
            runs.append(run)
            if len(runs) >= _MIN_RUNS:
                suspects = [pair for pair in suspects if not _is_noise(pair, runs)]
            if not suspects:
                # A function of chance jumps about too, but does so on the same input.
                again = [rerun(lambda array: array)]
                return next((pair for pair in pairs if not _is_steady(pair, again)), None)
            for pair in suspects:
                is_enough = len(runs) >= _STEADY_RUNS or pair.find_wrong().sum() >= _STEADY_ELEMENTS
                if is_enough and _is_steady(pair, runs):
                    return pair
    return suspects[0]


def _run_scaled(
    rerun: Rerun, scale: Callable[..., xr.DataArray], pairs: list[Pair]
) -> Iterator[dict[str, Pair]]:
    """Yield a run for each step, until the function fails or gives results of another shape."""
    for step in _STEPS:
        try:
            run = rerun(partial(scale, factor=1 + float(step)))
        except Exception:
            return
        if not all(_has_twin(pair, run) for pair in pairs):
            return
        yield run


def _has_twin(pair: Pair, run: dict[str, Pair]) -> bool:
    return pair.path in run and run[pair.path].expected.shape == pair.expected.shape


def _scale_geometry(array: xr.DataArray, factor: float) -> xr.DataArray:
    index = get_geometry(array)
    return with_index(array, index.replace(make_scaling([factor] * 3, 0) @ index.voxel_to_world))


def _scale_all(array: xr.DataArray, factor: float) -> xr.DataArray:
    if array.dtype.kind in "iufc" and not is_labels(array):
        array = array.copy(deep=False, data=array.data * factor)
    return _scale_geometry(array, factor)


def _gather(pair: Pair, runs: list[dict[str, Pair]]) -> NDArray[Any]:
    """Return the elements that differ in ``pair``, as (run, storage, element), its own first."""
    wrong = pair.find_wrong()
    twins = [pair, *(run[pair.path] for run in runs)]
    values = np.array([(twin.actual[wrong], twin.expected[wrong]) for twin in twins])
    return np.where(np.isfinite(values), values, np.nan).astype(np.result_type(values, np.float64))


def _is_noise(pair: Pair, runs: list[dict[str, Pair]]) -> bool:
    values = _gather(pair, runs)
    errors = np.abs(values[0, 0] - values[0, 1])
    line = np.vander(_STEPS[: len(runs)] / _STEPS.max(), 2)
    changes = values[1:] - values[1]
    off_line = changes - np.tensordot(line @ np.linalg.pinv(line), changes, axes=1)
    allowed = _MARGIN * np.nan_to_num(np.abs(off_line).max(axis=(0, 1)))
    return bool((errors <= allowed.max()).all() and np.mean(errors > allowed) < _QUIET_SHARE)


def _is_steady(pair: Pair, runs: list[dict[str, Pair]]) -> bool:
    """Return whether the runs repeat most of the differences in ``pair``."""
    if not all(_has_twin(pair, run) for run in runs):
        return False
    values = _gather(pair, runs)
    errors = values[:, 0] - values[:, 1]
    is_repeated = (np.abs(errors - errors[0]) <= _STEADY * np.abs(errors[0])).all(axis=0)
    return bool(is_repeated.mean() > 0.5)
