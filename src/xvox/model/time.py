"""Build, index and validate the ``time`` and ``slice_time`` coordinates and their attributes."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, NoReturn, Self

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from xvox.errors import warn
from xvox.geometry.affines import VOXEL_DIMS, Floats
from xvox.geometry.units import DURATIONS, duration_ratio, to_short_name

REFERENCE = "volume_acquisition_reference"
DURATION = "volume_acquisition_duration"
# Optional coordinates along time: how long each volume took, and its kind in an ASL series.
FRAME_DURATION = "frame_duration"
ASL_CONTEXT = "asl_context"
TIME_ATTRS = ("units", REFERENCE, DURATION)
_ELAPSED_FRACTION = {"start": 0.0, "center": 0.5, "end": 1.0}
_REFERENCES = tuple(_ELAPSED_FRACTION)
UNKNOWN_UNITS = "unknown"


class PoseTimeIndex(xr.Index):
    """Indexes a (time, pose) coordinate, so that xarray cannot pair volumes of different times."""

    def __init__(self, time: xr.Variable) -> None:
        self._time = time.copy()

    def create_variables(
        self, variables: Mapping[Any, xr.Variable] | None = None
    ) -> dict[Hashable, xr.Variable]:
        time = self._time.copy()
        if variables:
            time.attrs = variables["time"].attrs
        return {"time": time}

    def isel(self, indexers: Mapping[Any, Any]) -> "PoseTimeIndex | None":
        picked = self._time.isel(indexers)
        return PoseTimeIndex(picked) if picked.dims == self._time.dims else None

    def roll(self, shifts: Mapping[Any, int]) -> Self:
        return type(self)(self._time.roll(shifts))

    def sel(self, labels: dict[Any, Any], **options: Any) -> NoReturn:
        raise ValueError("Each pose has its own time. Select one first, as in isel(pose=0).")

    def equals(self, other: xr.Index, *, exclude: frozenset[Hashable] | None = None) -> bool:
        if not isinstance(other, PoseTimeIndex):
            return False
        is_excluded = not {"time", "pose"}.isdisjoint(exclude or ())
        return is_excluded or bool(self._time.equals(other._time))

    def join(self, other: Self, how: str = "inner") -> NoReturn:
        raise ValueError(
            "These arrays' poses have different timestamps. Select the same times and poses in "
            "both, or combine them by position with b.drop_vars('time') for b."
        )

    def reindex_like(self, other: Self, **options: Any) -> dict[Hashable, Any]:
        return {} if self.equals(other) else self.join(other)

    @classmethod
    def concat(
        cls,
        indexes: Sequence[Self],
        dim: Hashable,
        positions: Iterable[Iterable[int]] | None = None,
    ) -> Self:
        if dim not in ("time", "pose"):
            return indexes[0]
        return cls(xr.Variable.concat([index._time for index in indexes], dim, positions))


def infer_duration(times: Floats) -> float | None:
    """Return the smallest gap between a volume's poses, or else the median step of the volumes."""
    if times.ndim == 2:
        gaps = np.diff(np.sort(times, axis=1), axis=1)
        return float(gaps[gaps > 0].min()) if (gaps > 0).any() else infer_duration(times[:, 0])
    return float(np.median(np.diff(times))) if times.size > 1 else None


def make_time_coordinate(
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
        attrs = attrs | {DURATION: infer_duration(times) or dt}
    if attrs[DURATION] is None:
        raise ValueError(f"One timestamp gives no duration. Pass dt= or {DURATION}=.")
    return xr.Variable(dims, times, attrs)


def make_regular_time(count: int, start: float, step: float, units: str | None) -> xr.Variable:
    """Build ``time`` for a file that records a first timestamp and a step."""
    attrs = {"units": units or UNKNOWN_UNITS, REFERENCE: "start", DURATION: step}
    return xr.Variable("time", start + step * np.arange(count), attrs)


def convert_time_units(time: xr.Variable, other: xr.Variable) -> xr.Variable:
    """Convert ``time`` and its duration to the unit of ``other``."""
    ratio = duration_ratio(time.attrs["units"], other.attrs["units"])
    attrs = time.attrs | {"units": other.attrs["units"], DURATION: time.attrs[DURATION] * ratio}
    return xr.Variable(time.dims, time.values * ratio, attrs)


def compute_onsets(time: xr.Variable) -> xr.Variable:
    """Return the time at which each acquisition began."""
    before: float = _ELAPSED_FRACTION[time.attrs[REFERENCE]] * time.attrs[DURATION]
    return xr.Variable(time.dims, time.values - before)


def make_sweep_time(time: xr.Variable) -> xr.Variable:
    """Build ``time`` for whole sweeps, each from its first pose's onset to its last pose's end."""
    starts = compute_onsets(time)
    spans = (starts.max("pose") - starts.min("pose")).values + time.attrs[DURATION]
    duration = float(spans.max())
    if not np.allclose(spans, duration, rtol=1e-5, atol=0):
        warn(f"Sweeps last from {spans.min():g} to {duration:g}. All get the longest duration.")
    first = starts.min("pose")
    stamps = first.values + _ELAPSED_FRACTION[time.attrs[REFERENCE]] * duration
    return xr.Variable(first.dims, stamps, time.attrs | {DURATION: duration})


def with_pose_time_index(array: xr.DataArray) -> xr.DataArray:
    time = array.coords.variables.get("time")
    if time is None or set(time.dims) != {"time", "pose"}:
        return array
    index = PoseTimeIndex(time.transpose("time", "pose"))
    return array.assign_coords(xr.Coordinates.from_xindex(index))


def find_time_faults(array: xr.DataArray) -> Iterator[str]:
    time, slice_time = (array.coords.variables.get(name) for name in ("time", "slice_time"))
    faults: list[str] = []
    if "time" in array.dims:
        faults += _find_volume_faults(array, time)
    if slice_time is not None:
        faults += _find_slice_faults(array, slice_time)
    yield from faults
    if not faults and slice_time is not None and time is not None:
        yield from _find_window_faults(time, slice_time)


def _find_volume_faults(array: xr.DataArray, time: xr.Variable | None) -> Iterator[str]:
    if time is None:
        yield "Its time dimension has no coordinate."
        return
    if time.dims != (dims := ("time", "pose") if "pose" in array.dims else ("time",)):
        yield f"Its time coordinate has dimensions {time.dims}, not {dims}. Try ensure_voxeldata."
    elif _is_finite(time) and not (time.values[1:] > time.values[:-1]).all():
        yield "Its timestamps do not strictly increase."
    yield from _find_stamp_faults("time", time)


def _find_slice_faults(array: xr.DataArray, slice_time: xr.Variable) -> Iterator[str]:
    along = [dim for dim in slice_time.dims if dim not in ("time", "pose")]
    if len(along) > 1 or not set(along) <= set(VOXEL_DIMS):
        yield f"Its slice_time has dimensions {slice_time.dims}, not time and one of k, j, i."
    elif "time" in array.dims and "time" not in slice_time.dims:
        yield "Its slice_time lacks the time dimension: it holds timestamps, not offsets."
    yield from _find_stamp_faults("slice_time", slice_time)


def _is_finite(time: xr.Variable) -> bool:
    return time.dtype.kind in "iuf" and bool(np.isfinite(time.values).all())


def _find_stamp_faults(name: str, time: xr.Variable) -> Iterator[str]:
    if not _is_finite(time):
        yield f"Its {name} values are not all finite numbers."
    if missing := [key for key in TIME_ATTRS if key not in time.attrs]:
        yield f"Its {name} coordinate lacks the attributes {missing}."
    if (reference := time.attrs.get(REFERENCE, "start")) not in _REFERENCES:
        yield f"Its {name} has the {REFERENCE} {reference!r}, not one of {_REFERENCES}."
    duration = time.attrs.get(DURATION, 1.0)
    if not (isinstance(duration, Real) and 0 < float(duration) < np.inf):
        yield f"Its {name} has the {DURATION} {duration!r}, not a positive number."


def _find_window_faults(time: xr.Variable, slice_time: xr.Variable) -> Iterator[str]:
    if faults := list(_find_stamp_faults("time", time)):
        yield from faults
        return
    try:
        slices = convert_time_units(slice_time, time)
    except ValueError as error:
        yield f"Its slice_time and time differ in units. {error}"
        return
    duration = time.attrs[DURATION]
    second = 1 / DURATIONS.get(to_short_name(time.attrs["units"]), ("", 1.0))[1]
    margin = 1e-6 * max(duration, second)
    delays = (compute_onsets(slices) - compute_onsets(time)).values
    ends = delays + slices.attrs[DURATION]
    if outside := ((delays < -margin) | (ends > duration + margin)).sum():
        yield (
            f"{outside} of its slice_time windows reach outside their volume's window of time. "
            "Correct it, or use drop_vars('slice_time')."
        )


def with_time_defaults(array: xr.DataArray) -> xr.DataArray:
    coords = array.coords.variables
    if "time" in array.dims and "time" in coords and _is_finite(time := coords["time"]):
        if "pose" in array.dims and time.dims == ("time",):
            shared = np.repeat(time.values[:, np.newaxis], array.sizes["pose"], axis=1)
            time = xr.Variable(("time", "pose"), shared, time.attrs)
        duration = infer_duration(time.transpose("time", ...).values)
        array = _fill_attrs(array, "time", time, {"units": "s", DURATION: duration})
    if "slice_time" in coords and _is_finite(slices := coords["slice_time"]):
        given = array.coords.variables["time"].attrs if "time" in coords else {}
        stamps = np.sort(np.atleast_1d(slices.transpose("time", ..., missing_dims="ignore").values))
        gaps = np.diff(stamps) if set(slices.dims) & set(VOXEL_DIMS) else np.empty(0)
        duration = float(np.median(gaps[gaps > 0])) if gaps.any() else given.get(DURATION)
        defaults = {"units": given.get("units", "s"), DURATION: duration}
        array = _fill_attrs(array, "slice_time", slices, defaults)
    return array


def _fill_attrs(
    array: xr.DataArray, name: str, time: xr.Variable, defaults: dict[str, object]
) -> xr.DataArray:
    offered = {REFERENCE: "start", **defaults}
    filled = {k: value for k, value in offered.items() if k not in time.attrs and value is not None}
    if filled:
        warn(f"The {name} coordinate lacks attributes; assuming {filled}.")
    elif time is array.coords.variables[name]:
        return array
    return array.assign_coords({name: (time.dims, time.values, time.attrs | filled)})
