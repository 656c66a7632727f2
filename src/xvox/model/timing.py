"""The time coordinate and its three attributes."""

from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from xvox.geometry.affines import Floats

REFERENCE = "volume_acquisition_reference"
DURATION = "volume_acquisition_duration"
TIME_ATTRS = ("units", REFERENCE, DURATION)
REFERENCES = ("start", "center", "end")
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
