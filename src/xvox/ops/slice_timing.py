"""Correct slice timing: interpolate each slice's time series at the times of whole volumes."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from xvox.errors import warn
from xvox.geometry.affines import Floats
from xvox.model.meaning import is_labels
from xvox.model.time import ASL_CONTEXT, convert_time_units, make_sweep_time
from xvox.model.validate import ensure_voxeldata
from xvox.model.vectors import B_VALUE, GRADIENTS
from xvox.multiscale.chunks import Box, shrink_block
from xvox.multiscale.sampling import is_whole
from xvox.ops.interpolate import to_float_dtype

_PICKING_METHODS = ("nearest", "nearest-up", "zero", "previous", "next")
_LOCAL_METHODS = ("linear", "slinear", *_PICKING_METHODS)
_DEGREES = dict.fromkeys(_LOCAL_METHODS, 1) | {"quadratic": 2, "cubic": 3}
_SPLINE_REACH = 32  # volumes; a sample's weight falls at least twofold with each
_VOLUMES_IN_BLOCK = 64


def correct_slice_timings(
    da: xr.DataArray, method: str = "linear", fill_value: Any = "extrapolate"
) -> xr.DataArray:
    """Interpolate each slice's, or pose's, time series at the time of the whole volume.

    It is lazy if ``da`` is, however time is chunked. Integers become floats. Labels and bool
    keep their dtype and are never blended: they take the nearest sample, and 0 in place of NaN.

    Parameters
    ----------
    da : VoxelData array
        With ``slice_time``, or with poses that have their own timestamps.
    method : str
        ``"linear"``, ``"nearest"``, ``"nearest-up"``, ``"zero"``, ``"slinear"``,
        ``"quadratic"``, ``"cubic"``, ``"previous"`` or ``"next"``.
    fill_value : "extrapolate", "nan", a number or (before, after)
        For times outside those at which a slice was sampled, such as a late slice of the first
        volume. ``"extrapolate"`` continues the curve, so those values are estimates.

    Returns
    -------
    xarray.DataArray
        With the same dimensions, a 1-D ``time`` and no ``slice_time``.
    """
    from xvox.multiscale.blockwise import compute_if_eager, run_blockwise

    da = ensure_voxeldata(da, require_time=True)
    stamps, time = _get_timestamps(da)
    if method not in _DEGREES:
        raise ValueError(f"method must be one of {list(_DEGREES)}, not {method!r}.")
    if len(time) < 2:
        raise ValueError("One volume cannot be interpolated in time. Select two or more.")
    _require_one_weighting(da)
    fill = _parse_fill(fill_value)
    keeps_values = da.dtype == bool or is_labels(da)
    if keeps_values:
        method = method if method in _PICKING_METHODS else "nearest"
        _require_label_fill(fill, da.dtype)
    if len(time) <= _DEGREES[method]:
        warn(f"{len(time)} volumes are too few for {method!r}; using 'linear'.")
        method = "linear"
    job = _SliceTimingJob(
        da.shape,
        da.dtype if keeps_values else to_float_dtype(da.dtype),
        da.get_axis_num("time"),
        stamps.set_dims(da.dims).values,
        time.values,
        method,
        fill,
        keeps_values,
    )
    corrected = da.copy(False, compute_if_eager(run_blockwise(job, da.data), da.data))
    return corrected.drop_vars(["time", "slice_time"], errors="ignore").assign_coords(time=time)


def _get_timestamps(array: xr.DataArray) -> tuple[xr.Variable, xr.Variable]:
    """Return the timestamps of the slices, and those of the volumes."""
    time, slices = (array.coords.variables.get(name) for name in ("time", "slice_time"))
    assert time is not None
    if slices is None and "pose" not in time.dims:
        raise ValueError(
            "This array does not say when each slice was acquired. Give it a slice_time "
            "coordinate, or poses with their own timestamps."
        )
    stamps = time if slices is None else convert_time_units(slices, time)
    if not (np.diff(stamps.transpose("time", ...).values, axis=0) > 0).all():
        raise ValueError("Each slice's slice_time must strictly increase from volume to volume.")
    return stamps, make_sweep_time(time) if "pose" in time.dims else time


def _require_one_weighting(array: xr.DataArray) -> None:
    for name in (B_VALUE, *GRADIENTS, ASL_CONTEXT):
        values = array.coords.variables.get(name)
        if values is not None and "time" in values.dims and (values != values.isel(time=0)).any():
            raise ValueError(
                f"The volumes of this array differ in {name}, and interpolating would mix them. "
                "Select volumes of one weighting."
            )


def _require_label_fill(fill: Any, dtype: np.dtype[Any]) -> None:
    numbers = np.nan_to_num(0 if isinstance(fill, str) else fill, posinf=np.inf, neginf=-np.inf)
    with np.errstate(invalid="ignore"):
        if not (is_whole(np.asarray(numbers)) and (numbers.astype(dtype) == numbers).all()):
            raise ValueError(f"fill_value={fill} is not a {dtype} label. Pass a whole number.")


def _parse_fill(given: Any) -> Any:
    if isinstance(given, str) and given in ("extrapolate", "nan"):
        return np.nan if given == "nan" else given
    if np.shape(given) not in ((), (2,)) or np.asarray(given).dtype.kind not in "iufc":
        raise ValueError(
            f"fill_value must be 'extrapolate', 'nan', a number or (before, after), not {given!r}."
        )
    return tuple(given) if np.ndim(given) else given


@dataclass(frozen=True, eq=False)
class _SliceTimingJob:
    """``stamps`` has an axis for each of the array's, of length 1 where it does not vary."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    axis: int
    stamps: Floats
    times: Floats
    method: str
    fill: Any
    keeps_values: bool

    @cached_property
    def block(self) -> tuple[int, ...]:
        from xvox.multiscale.blockwise import choose_block_voxels

        volumes = min(self.shape[self.axis], _VOLUMES_IN_BLOCK)
        # Take a quarter of the usual budget, because SciPy works on several float64 copies.
        budget = max(choose_block_voxels(self.shape) // 4, math.prod(self.shape) // 2**14) / volumes
        one_volume = [1 if axis == self.axis else size for axis, size in enumerate(self.shape)]
        block = shrink_block(one_volume, lambda block: math.prod(block) <= min(budget, 2**23))
        return (*block[: self.axis], volumes, *block[self.axis + 1 :])

    @cached_property
    def _earliest_and_latest(self) -> tuple[Floats, Floats]:
        series = np.moveaxis(self.stamps, self.axis, 0).reshape(len(self.times), -1)
        return series.min(axis=1), series.max(axis=1)

    def needs(self, box: Box) -> tuple[Box, bool]:
        earliest, latest = self._earliest_and_latest
        wanted = self.times[box[self.axis]]
        reach = 2 if self.method in _LOCAL_METHODS else _SPLINE_REACH
        start = max(int(latest.searchsorted(wanted[0])) - reach, 0)
        stop = min(int(earliest.searchsorted(wanted[-1])) + reach, len(self.times))
        return (*box[: self.axis], slice(start, stop), *box[self.axis + 1 :]), False

    def run(self, box: Box, source: Box | None, values: Any, fill: Any) -> NDArray[Any]:
        assert source is not None
        pairs = zip(source, self.stamps.shape, strict=True)
        cuts = (cut if size > 1 else slice(1) for cut, size in pairs)
        stamps = np.moveaxis(self.stamps[tuple(cuts)], self.axis, 0)
        series = np.moveaxis(values, self.axis, 0)
        wanted = self.times[box[self.axis]]
        result = np.empty((len(wanted), *series.shape[1:]), self.dtype)
        for place in np.ndindex(stamps.shape[1:]):
            sizes = zip(place, stamps.shape[1:], strict=True)
            part = (slice(None), *(n if size > 1 else slice(None) for n, size in sizes))
            known = stamps[(slice(None), *place)]
            samples = series[part].astype(self.dtype, copy=False)
            sample = self._pick if self.keeps_values else self._interpolate
            result[part] = sample(known, samples, _snap_times(wanted, known))
        return np.moveaxis(result, 0, self.axis)

    def _interpolate(self, known: Floats, samples: NDArray[Any], at: Floats) -> NDArray[Any]:
        from scipy.interpolate import interp1d

        curve = interp1d(known, samples, self.method, 0, False, False, self.fill, True)
        found: NDArray[Any] = curve(at)
        # A volume that is on time keeps its values, even beside a NaN.
        found[np.isin(at, known)] = samples[np.isin(known, at)]
        return found

    def _pick(self, known: Floats, samples: NDArray[Any], at: Floats) -> NDArray[Any]:
        """Choose volumes by their numbers, since floats do not hold every label."""
        numbers = self._interpolate(
            known, np.arange(len(known), dtype=float), at.clip(*known[[0, -1]])
        )
        found: NDArray[Any] = samples[np.rint(numbers).astype(np.intp)]
        if not isinstance(self.fill, str):
            before, after = np.broadcast_to(np.nan_to_num(self.fill), 2)
            found[at < known[0]], found[at > known[-1]] = before, after
        return found


def _snap_times(wanted: Floats, known: Floats) -> Floats:
    """Replace each time that differs from a known one by a rounding error with that one."""
    nearest = known[np.abs(wanted[:, np.newaxis] - known).argmin(axis=1)]
    return np.where(np.abs(nearest - wanted) <= 1e-9 * np.diff(known).min(), nearest, wanted)
