"""The time coordinate and its three attributes."""

from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from xvox.errors import warn
from xvox.geometry.affines import Floats
from xvox.geometry.units import duration_ratio
from xvox.model.pose_time import PoseTimeIndex

REFERENCE = "volume_acquisition_reference"
DURATION = "volume_acquisition_duration"
TIME_ATTRS = ("units", REFERENCE, DURATION)
_PART_BEFORE = {"start": 0.0, "center": 0.5, "end": 1.0}
REFERENCES = tuple(_PART_BEFORE)
UNKNOWN_UNITS = "unknown"


def default_duration(times: Floats) -> float | None:
    """The smallest gap between the poses of a volume, else the median step between volumes."""
    if times.ndim == 2:
        gaps = np.diff(np.sort(times, axis=1), axis=1)
        return float(gaps[gaps > 0].min()) if (gaps > 0).any() else default_duration(times[:, 0])
    return float(np.median(np.diff(times))) if times.size > 1 else None


def time_coordinate(
    sizes: dict[Any, int],
    time: ArrayLike | None,
    dt: float | None,
    t0: ArrayLike,
    attrs: dict[str, Any],
) -> xr.Variable:
    """Build ``time``, with one column per pose if there are poses."""
    if time is None and dt is None:
        raise ValueError("A time dimension needs its timestamps. Pass time= or dt=.")
    if time is None:
        time = np.add.outer(np.arange(sizes["time"]) * (dt or 0.0), np.asarray(t0, dtype=float))
    if isinstance(time, xr.DataArray | xr.Variable):
        attrs = attrs | time.attrs
        time = time.transpose("time", ...) if time.ndim == 2 and "time" in time.dims else time
    times = np.array(time, dtype=np.float64)
    dims = ("time", "pose") if "pose" in sizes else ("time",)
    shape = tuple(sizes[dim] for dim in dims)
    if times.shape not in (shape, shape[:1]):
        raise ValueError(f"time has shape {times.shape}, but the data needs {shape} for {dims}.")
    if times.ndim < len(dims):
        times = np.repeat(times[:, np.newaxis], shape[1], axis=1)
    if attrs.get(DURATION) is None:
        attrs = attrs | {DURATION: default_duration(times) or dt}
    if attrs[DURATION] is None:
        raise ValueError(
            f"One timestamp does not tell how long it lasted. Pass dt= or {DURATION}=."
        )
    return xr.Variable(dims, times, attrs)


def regular_time(count: int, start: float, step: float, units: str | None) -> xr.Variable:
    """The time of a file that records a first timestamp and a step."""
    attrs = {"units": units or UNKNOWN_UNITS, REFERENCE: "start", DURATION: step}
    return xr.Variable("time", start + step * np.arange(count), attrs)


def in_units_of(time: xr.Variable, other: xr.Variable) -> xr.Variable:
    """``time``, and its duration, in the unit of ``other``."""
    ratio = duration_ratio(time.attrs["units"], other.attrs["units"])
    attrs = time.attrs | {"units": other.attrs["units"], DURATION: time.attrs[DURATION] * ratio}
    return xr.Variable(time.dims, time.values * ratio, attrs)


def onsets(time: xr.Variable) -> xr.Variable:
    """When each acquisition began."""
    before: float = _PART_BEFORE[time.attrs[REFERENCE]] * time.attrs[DURATION]
    return xr.Variable(time.dims, time.values - before)


def volume_time(time: xr.Variable) -> xr.Variable:
    """The time of each whole sweep, from its first pose's onset to its last pose's end."""
    starts = onsets(time)
    spans = (starts.max("pose") - starts.min("pose")).values + time.attrs[DURATION]
    duration = float(spans.max())
    if not np.allclose(spans, duration, rtol=1e-5, atol=0):
        warn(f"Sweeps last from {spans.min():g} to {duration:g}. All get the longest duration.")
    first = starts.min("pose")
    stamps = first.values + _PART_BEFORE[time.attrs[REFERENCE]] * duration
    return xr.Variable(first.dims, stamps, time.attrs | {DURATION: duration})


def with_pose_time_index(array: xr.DataArray) -> xr.DataArray:
    time = array.coords.variables.get("time")
    if time is None or set(time.dims) != {"time", "pose"}:
        return array
    index = PoseTimeIndex(time.transpose("time", "pose"))
    return array.assign_coords(xr.Coordinates.from_xindex(index))
