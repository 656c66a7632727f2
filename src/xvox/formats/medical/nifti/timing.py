"""Convert the times of volumes and slices, and the phase encoding, to and from coordinates.

A file states them in its header and in its sidecar's BIDS keys. The sidecar takes precedence.
"""

import contextlib
import math
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from nibabel.spatialimages import HeaderDataError

from xvox.errors import warn
from xvox.formats.medical.nifti.header import MAX_NUMBER
from xvox.formats.medical.nifti.metadata import set_encoded_axis
from xvox.formats.medical.nifti.sidecar import PET_KEYS, PHASE_KEY
from xvox.geometry.affines import VOXEL_DIMS, Floats
from xvox.geometry.units import DURATIONS, duration_ratio, to_short_name
from xvox.model.time import (
    DURATION,
    FRAME_DURATION,
    REFERENCE,
    compute_onsets,
    infer_duration,
    make_regular_time,
)
from xvox.storage.location import Location

_TIME_UNITS = {8: "s", 16: "ms", 24: "us"}
_SPECTRAL_UNITS = {32: "Hz", 40: "ppm", 48: "rad/s"}
VOLUME_KEYS = ("RepetitionTime", "DelayAfterTrigger", "DelayTime", "FrameAcquisitionDuration")
_PHASE = "phase_encoding"

_UNIT_BITS = 0b111000
_SECONDS = 8
_SLICE_CODES = range(1, 7)
_MAX_PLAUSIBLE_SECONDS = 500
_SLICE_TIME_TOLERANCE = 0.0025  # seconds, which is the clock tick of some scanners
_TIME_TOLERANCE = 1e-6  # as a share of the step

Coords = dict[Hashable, xr.Variable]
_Variables = Mapping[Hashable, xr.Variable]
_Keys = dict[str, Any]


class FourthAxis(NamedTuple):
    """The unit code, start and step of the header's fourth axis. ``step`` is 0 if it has none."""

    code: int = 0
    start: float = 0.0
    step: float = 0.0

    @classmethod
    def from_header(cls, header: Any) -> "FourthAxis":
        code = int(header["xyzt_units"]) & _UNIT_BITS
        # Convert through text, so that the float32 nearest to 0.1 becomes 0.1.
        start = float(str(header["toffset"][()]))
        step = float(str(header["pixdim"][4]))
        is_valid = 0 < step < MAX_NUMBER and abs(start) < MAX_NUMBER
        return cls(code, start, step) if is_valid else cls(code)

    @property
    def name(self) -> str:
        return "dim3" if self.code in _SPECTRAL_UNITS else "time"


def get_slice_dim(header: Any) -> str | None:
    axis: int | None = header.get_dim_info()[2]
    return None if axis is None else "ijk"[axis]


def take_coordinates(
    header: Any, sizes: Mapping[str, int], keys: dict[str, Any], location: Location
) -> Coords:
    """Return the coordinates of timing and phase encoding, and remove their keys from ``keys``."""
    fourth = FourthAxis.from_header(header)
    coords = Coords()
    if "time" in sizes:
        coords |= _take_pet_frames(sizes["time"], keys)
        coords["time"] = _take_time(fourth, sizes["time"], keys, location)
    elif "dim3" in sizes and fourth.step and fourth.code in _SPECTRAL_UNITS:
        values = fourth.start + fourth.step * np.arange(sizes["dim3"])
        coords["dim3"] = xr.Variable("dim3", values, {"units": _SPECTRAL_UNITS[fourth.code]})
    keys.pop("VolumeTiming", None)
    stated = get_slice_dim(header)
    dim, sign = _take_direction(keys, "SliceEncodingDirection", stated or "k")
    if (offsets := _take_numbers(keys, "SliceTiming", 1)) is not None:
        slices = xr.Variable(dim, offsets[::sign])
        coords |= _make_slice_time(slices, sizes[dim], coords.get("time"), location)
    elif stated is not None and (offsets := _read_slice_times(header, coords)) is not None:
        slices = xr.Variable(stated, offsets)
        coords |= _make_slice_time(slices, len(offsets), coords["time"], location)
    if keys.get(PHASE_KEY) is not None:
        # As a coordinate it follows flips and swaps, which an attribute would not.
        dim, sign = _take_direction(keys, PHASE_KEY, "")
        coords[_PHASE] = xr.Variable(dim, np.arange(sizes[dim])[::sign])
    return coords


def _read_slice_times(header: Any, coords: Coords) -> Floats | None:
    """Return the seconds that ``slice_code`` gives, if it times every slice within a volume."""
    units = _TIME_UNITS.get(FourthAxis.from_header(header).code)
    step = float(str(header["slice_duration"][()]))
    is_timed = "time" in coords and coords["time"].attrs["units"] in DURATIONS
    if not (is_timed and units and 0 < step < MAX_NUMBER):
        return None
    try:
        times = np.array(header.get_slice_times(), float)
    except HeaderDataError:
        return None
    offsets = np.round(times / float(header["slice_duration"])) * step * duration_ratio(units, "s")
    attrs = coords["time"].attrs
    duration = attrs[DURATION] * duration_ratio(attrs["units"], "s")
    return offsets if offsets.max() < duration else None


def _take_pet_frames(count: int, keys: dict[str, Any]) -> Coords:
    """Return the frame durations of a PET series, and restate its keys as the general ones."""
    if any(keys.get(key) is None for key in PET_KEYS):
        return {}
    starts, durations = (_take_numbers(keys, key, 1) for key in PET_KEYS)
    keys["VolumeTiming"] = starts
    if len(durations) != count:
        return {}
    keys["FrameAcquisitionDuration"] = durations.min()
    return {FRAME_DURATION: xr.Variable("time", durations, {"units": "s"})}


def _take_numbers(keys: dict[str, Any], key: str, ndim: int = 0) -> Any:
    if (value := keys.pop(key, None)) is None:
        return None
    with contextlib.suppress(OverflowError, TypeError, ValueError):
        numbers = np.array(value, dtype=np.float64, ndmin=ndim)
        is_finite = (abs(numbers) < MAX_NUMBER).all()
        if is_finite and numbers.ndim == ndim and not isinstance(value, bool):
            return numbers if ndim else float(numbers)
    raise _make_key_error(key, value, "a list of numbers" if ndim else "a number")


def _make_key_error(key: str, value: object, wanted: str) -> ValueError:
    return ValueError(
        f"its sidecar's {key} is {value!r:.60}, not {wanted}. Correct it, or pass sidecar=False."
    )


def _take_direction(keys: dict[str, Any], key: str, default: str) -> tuple[str, int]:
    value = keys.pop(key, None) or default
    # Converters wrote x, y and z before BIDS settled on i, j and k.
    text = str(value).strip().lower().translate(str.maketrans("xyz", "ijk"))
    if text.removesuffix("-") not in VOXEL_DIMS:
        raise _make_key_error(key, value, "one of i, j, k, i-, j- and k-")
    return text[0], -1 if text.endswith("-") else 1


def _take_time(fourth: FourthAxis, count: int, keys: _Keys, location: Location) -> xr.Variable:
    step, start, pause, duration = (_take_numbers(keys, key) for key in VOLUME_KEYS)
    times = _take_numbers(keys, "VolumeTiming", 1)
    units = _TIME_UNITS.get(fourth.code)
    if times is not None and len(times) != count:
        warn(f"{location} has {count} volumes, so the {len(times)} of VolumeTiming are ignored.")
        times = None
    if times is not None and (np.diff(times) <= 0).any():
        raise _make_key_error("VolumeTiming or FrameTimesStart", times.tolist(), "increasing")
    if step is not None and step <= 0:
        raise _make_key_error("RepetitionTime", step, "positive")
    if times is None and step is None:
        if units == "s" and fourth.step >= _MAX_PLAUSIBLE_SECONDS:
            warn(
                f"{location} has volumes {fourth.step:g} s apart, which may be meant as ms. The "
                "step is kept. To settle it, state RepetitionTime in a sidecar."
            )
        return make_regular_time(
            count, fourth.start, fourth.step or 1.0, units if fourth.step else None
        )
    if times is None:
        to_seconds = duration_ratio(units, "s") if units else 0.0
        header_step = to_seconds * fourth.step
        if header_step and not math.isclose(header_step, step, rel_tol=1e-3):
            warn(
                f"{location} has volumes {fourth.step:g} {units} apart, but its sidecar says "
                f"{step:g} s. The sidecar is followed; correct the one that is wrong."
            )
        times = (to_seconds * fourth.start if start is None else start) + step * np.arange(count)
    if duration is None:
        duration = (infer_duration(times) or 1.0) if step is None else step - (pause or 0)
    if duration <= 0:
        key = "FrameAcquisitionDuration, or RepetitionTime - DelayTime,"
        raise _make_key_error(key, duration, "positive")
    return xr.Variable("time", times, {"units": "s", REFERENCE: "start", DURATION: duration})


def _make_slice_time(
    slices: xr.Variable, count: int, time: xr.Variable | None, location: Location
) -> Coords:
    units = "s" if time is None else time.attrs["units"]
    if len(slices) != count or units not in DURATIONS:
        cause = f"{count} slices along {slices.dims[0]}, and times in {units!r}"
        warn(f"{location} has {cause}, so the {len(slices)} of SliceTiming are ignored.")
        return {}
    offsets = slices.values * duration_ratio("s", units)
    room = math.inf if time is None else time.attrs[DURATION] - offsets.max()
    if offsets.min() < 0 or room <= 0:
        warn(
            f"{location}: SliceTiming reaches outside a volume's time, so it is ignored. Is it ms?"
        )
        return {}
    duration = float(min([room, *np.diff(np.unique(offsets))]))
    stamps = slices.copy(data=offsets)
    stamps = stamps if time is None else xr.Variable("time", time.values) + stamps
    attrs = {"units": units, REFERENCE: "start", DURATION: duration if duration < math.inf else 1.0}
    return {"slice_time": xr.Variable(stamps.dims, stamps.values, attrs)}


def describe_timing(array: xr.DataArray) -> tuple[FourthAxis, dict[str, Any], list[str]]:
    """Return the header's fourth axis, the BIDS keys, and the coordinates that these two hold."""
    coords = array.coords.variables
    starts = _to_seconds(coords.get("time"))
    if "time" in array.dims:
        fourth, keys = _describe_time_axis(coords)
    else:
        fourth, keys = _describe_spectral_axis(array), {}
    held = ["time"] * bool(keys) + [FRAME_DURATION] * (PET_KEYS[0] in keys)
    if "time" not in array.dims and (frame := _list_frame_lengths(coords, ())):
        keys = {PET_KEYS[1]: frame}
        if starts is not None:
            keys[PET_KEYS[0]] = _round_times([starts])
    slices = _to_seconds(coords.get("slice_time"))
    if slices is not None and (starts is not None or "time" not in coords):
        keys |= _make_slice_keys(slices if starts is None else slices - starts)
        held += ["slice_time"] * ("SliceTiming" in keys and ("time" in held or starts is None))
    phase = coords.get(_PHASE)
    if phase is not None and phase.ndim == 1 and phase.dims[0] in VOXEL_DIMS and len(phase) > 1:
        keys[PHASE_KEY] = f"{phase.dims[0]}{'-' if phase.values[0] > phase.values[-1] else ''}"
    return fourth, keys, [*held, _PHASE]


def _describe_time_axis(coords: _Variables) -> tuple[FourthAxis, _Keys]:
    """Return the fourth axis and the BIDS keys. There are keys only for times in a known unit."""
    time = coords["time"]
    starts = _to_seconds(time)
    times = (compute_onsets(time) if starts is None else starts).values
    to_seconds = 1.0 if starts is None else duration_ratio(time.attrs["units"], "s")
    duration = _round_times(time.attrs[DURATION] * to_seconds)
    step = find_even_step(times) if len(times) > 1 else duration
    if not step:
        warn("NIfTI's header cannot hold uneven times. They are in the sidecar alone.")
    if starts is None:
        return FourthAxis(0, float(times[0]), step), {}
    fourth = FourthAxis(_SECONDS, float(times[0]), step)
    if frames := _list_frame_lengths(coords, ("time",)):
        return fourth, dict(zip(PET_KEYS, (_round_times(times), frames), strict=True))
    return fourth, _make_volume_keys(times, step, duration)


def _list_frame_lengths(coords: _Variables, dims: tuple[str, ...]) -> list[float]:
    frames = coords.get(FRAME_DURATION)
    if frames is None or (frames.dims, frames.attrs) != (dims, {"units": "s"}):
        return []
    return list(_round_times(frames.values.ravel()))


def set_slice_fields(header: Any, keys: Mapping[str, Any]) -> None:
    """Repeat the keys' encoding axes in the header, and slice times that follow a known order."""
    if PHASE_KEY in keys:
        set_encoded_axis(header, "phase", "ijk".index(keys[PHASE_KEY][0]))
    if "SliceTiming" not in keys:
        return
    set_encoded_axis(header, "slice", "ijk".index(keys["SliceEncodingDirection"]))
    times = np.array(keys["SliceTiming"])
    if not times.max() or FourthAxis.from_header(header).code != _SECONDS:
        return
    header["slice_end"] = len(times) - 1
    header["slice_duration"] = times.max() / (len(times) - 1 or 1)
    for code in _SLICE_CODES:
        header["slice_code"] = code
        if np.allclose(header.get_slice_times(), times, rtol=0, atol=_SLICE_TIME_TOLERANCE):
            return
    header["slice_code"] = header["slice_end"] = header["slice_duration"] = 0


def _describe_spectral_axis(array: xr.DataArray) -> FourthAxis:
    if "dim3" in array.dims and array["dim3"].dtype.kind in "iuf":
        codes = {unit: code for code, unit in _SPECTRAL_UNITS.items()}
        values = array["dim3"].values.astype(float)
        if code := codes.get(str(array["dim3"].attrs.get("units"))):
            return FourthAxis(code, float(values[0]), max(find_even_step(values), 0.0))
    return FourthAxis()


def _to_seconds(time: xr.Variable | None) -> xr.Variable | None:
    """Return the onsets in seconds, or None if the unit is unknown."""
    if time is None or not {REFERENCE, DURATION} <= set(time.attrs):
        return None
    units = to_short_name(str(time.attrs.get("units")))
    return compute_onsets(time) * duration_ratio(units, "s") if units in DURATIONS else None


def _round_times(numbers: Any) -> Any:
    """Return plain numbers, without the rounding errors that subtraction leaves."""
    return np.round(np.asarray(numbers, dtype=np.float64), 12).tolist()


def find_even_step(values: Floats) -> float:
    """Return the step between the values, or 0 if they are unevenly spaced."""
    step = float(values[-1] - values[0]) / max(len(values) - 1, 1)
    even = values[0] + step * np.arange(len(values))
    is_even = np.abs(values - even).max() <= _TIME_TOLERANCE * abs(step)
    return float(f"{step:.13g}") if is_even else 0.0


def _make_volume_keys(times: Floats, step: float, duration: float) -> dict[str, Any]:
    if duration > step * (1 + _TIME_TOLERANCE):
        return {"VolumeTiming": _round_times(times), "FrameAcquisitionDuration": duration}
    pause = step - duration if step - duration > _TIME_TOLERANCE * step else 0
    delays = {"DelayAfterTrigger": _round_times(times[0]), "DelayTime": _round_times(pause)}
    return {"RepetitionTime": step} | {key: delay for key, delay in delays.items() if delay}


def _make_slice_keys(offsets: xr.Variable) -> dict[str, Any]:
    along = [dim for dim in offsets.dims if dim in VOXEL_DIMS]
    if not along:
        return {}
    rows = offsets.transpose(..., *along).values.reshape(-1, offsets.sizes[along[0]])
    if np.ptp(rows, axis=0).max() > _TIME_TOLERANCE:
        warn("Slice times vary between volumes, which BIDS cannot hold. Only xvox will see them.")
        return {}
    return {"SliceTiming": _round_times(rows[0].clip(0)), "SliceEncodingDirection": along[0]}
