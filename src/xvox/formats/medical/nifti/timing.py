"""Times of volumes and slices, from the header and BIDS keys to coordinates.
From coordinates to the header's fourth axis and the BIDS keys of timing.
"""

import math
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from nibabel.spatialimages import HeaderDataError

from xvox.errors import warn
from xvox.formats.medical.nifti.header import HUGE
from xvox.formats.medical.nifti.metadata import set_encoded_axis
from xvox.formats.medical.nifti.sidecar import PET_KEYS, PHASE_KEY
from xvox.geometry.affines import VOXEL_DIMS, Floats
from xvox.geometry.units import DURATIONS, duration_ratio, short_name
from xvox.model.time import DURATION, REFERENCE, default_duration, onsets, regular_time
from xvox.storage.location import Location

TIME_UNITS = {8: "s", 16: "ms", 24: "us"}
SPECTRAL_UNITS = {32: "Hz", 40: "ppm", 48: "rad/s"}
VOLUME_KEYS = ("RepetitionTime", "DelayAfterTrigger", "DelayTime", "FrameAcquisitionDuration")
PHASE = "phase_encoding"
FRAME_DURATION = "frame_duration"

_UNIT_BITS = 0b111000
_MAX_PLAUSIBLE_SECONDS = 500

Coords = dict[Hashable, xr.Variable]

_SECONDS = 8
_SLICE_CODES = range(1, 7)
_SAME_SLICE_TIME = 0.0025  # seconds, which is the tick of some scanners
_SAME_TIME = 1e-6  # of a step


class FourthAxis(NamedTuple):
    """``step`` is 0 where the header has none."""

    code: int = 0
    start: float = 0.0
    step: float = 0.0

    @classmethod
    def of(cls, header: Any) -> "FourthAxis":
        code = int(header["xyzt_units"]) & _UNIT_BITS
        # By way of text, so that the float32 nearest to 0.1 is 0.1.
        start, step = (
            float(str(number)) for number in (header["toffset"][()], header["pixdim"][4])
        )
        return cls(code, start, step) if 0 < step < HUGE and abs(start) < HUGE else cls(code)

    @property
    def name(self) -> str:
        return "dim3" if self.code in SPECTRAL_UNITS else "time"


def take_coordinates(
    header: Any, sizes: Mapping[str, int], keys: dict[str, Any], location: Location
) -> Coords:
    """The sidecar's ``keys`` that become coordinates are removed from it."""
    fourth, coords = FourthAxis.of(header), Coords()
    if "time" in sizes:
        coords |= _pet_frames(sizes["time"], keys)
        coords["time"] = _time(fourth, sizes["time"], keys, location)
    elif "dim3" in sizes and fourth.step and fourth.code in SPECTRAL_UNITS:
        values = fourth.start + fourth.step * np.arange(sizes["dim3"])
        coords["dim3"] = xr.Variable("dim3", values, {"units": SPECTRAL_UNITS[fourth.code]})
    keys.pop("VolumeTiming", None)
    stated = header.get_dim_info()[2]
    dim, sense = _direction(
        keys, "SliceEncodingDirection", "k" if stated is None else "ijk"[stated]
    )
    if (offsets := _take(keys, "SliceTiming", 1)) is not None:
        slices = xr.Variable(dim, offsets[::sense])
        coords |= _slice_time(slices, sizes[dim], coords.get("time"), location)
    elif stated is not None and (offsets := _header_slice_times(header, coords)) is not None:
        slices = xr.Variable("ijk"[stated], offsets)
        coords |= _slice_time(slices, len(offsets), coords["time"], location)
    if keys.get(PHASE_KEY) is not None:
        # As a coordinate it follows flips and swaps, which an attribute would not.
        dim, sense = _direction(keys, PHASE_KEY, "")
        coords[PHASE] = xr.Variable(dim, np.arange(sizes[dim])[::sense])
    return coords


def _header_slice_times(header: Any, coords: Coords) -> Any:
    """Return the seconds that ``slice_code`` gives, if it times every slice within a volume."""
    units, time = TIME_UNITS.get(FourthAxis.of(header).code), coords.get("time")
    step = float(str(header["slice_duration"][()]))
    if time is None or time.attrs["units"] not in DURATIONS or not units or not 0 < step < HUGE:
        return None
    try:
        offsets = np.array(header.get_slice_times(), float)
    except HeaderDataError:
        return None
    offsets = (
        np.round(offsets / float(header["slice_duration"])) * step * duration_ratio(units, "s")
    )
    fits = offsets.max() < time.attrs[DURATION] * duration_ratio(time.attrs["units"], "s")
    return offsets if fits else None


def _pet_frames(count: int, keys: dict[str, Any]) -> Coords:
    """PET's keys for frames of differing lengths are restated as those of other volumes."""
    if any(keys.get(key) is None for key in PET_KEYS):
        return {}
    starts, durations = (_take(keys, key, 1) for key in PET_KEYS)
    keys["VolumeTiming"] = starts
    if len(durations) != count:
        return {}
    keys["FrameAcquisitionDuration"] = durations.min()
    return {FRAME_DURATION: xr.Variable("time", durations, {"units": "s"})}


def _take(keys: dict[str, Any], key: str, ndim: int = 0) -> Any:
    if (value := keys.pop(key, None)) is None:
        return None
    try:
        numbers = np.array(value, dtype=np.float64, ndmin=ndim)
        if numbers.ndim == ndim and not isinstance(value, bool) and (abs(numbers) < HUGE).all():
            return numbers if ndim else float(numbers)
    except (OverflowError, TypeError, ValueError):
        pass
    raise _bad(key, value, "a list of numbers" if ndim else "a number")


def _bad(key: str, value: object, wanted: str) -> ValueError:
    return ValueError(
        f"its sidecar's {key} is {value!r:.60}, not {wanted}. Correct it, or pass sidecar=False."
    )


def _direction(keys: dict[str, Any], key: str, default: str) -> tuple[str, int]:
    value = keys.pop(key, None) or default
    # Converters wrote x, y and z before BIDS settled on i, j and k.
    text = str(value).strip().lower().translate(str.maketrans("xyz", "ijk"))
    if text.removesuffix("-") not in VOXEL_DIMS:
        raise _bad(key, value, "one of i, j, k, i-, j- and k-")
    return text[0], -1 if text.endswith("-") else 1


def _time(fourth: FourthAxis, count: int, keys: dict[str, Any], location: Location) -> xr.Variable:
    step, start, pause, duration = (_take(keys, key) for key in VOLUME_KEYS)
    times, units = _take(keys, "VolumeTiming", 1), TIME_UNITS.get(fourth.code)
    if times is not None and len(times) != count:
        warn(f"{location} has {count} volumes, so the {len(times)} of VolumeTiming are ignored.")
        times = None
    if times is not None and (np.diff(times) <= 0).any():
        raise _bad("VolumeTiming or FrameTimesStart", times.tolist(), "increasing")
    if step is not None and step <= 0:
        raise _bad("RepetitionTime", step, "positive")
    if times is None and step is None:
        if units == "s" and fourth.step >= _MAX_PLAUSIBLE_SECONDS:
            warn(
                f"{location} has volumes {fourth.step:g} s apart, which may be meant as ms. The "
                "step is kept. To settle it, state RepetitionTime in a sidecar."
            )
        return regular_time(count, fourth.start, fourth.step or 1.0, units if fourth.step else None)
    if times is None:
        second = duration_ratio(units, "s") if units else 0.0
        if second * fourth.step and not math.isclose(second * fourth.step, step, rel_tol=1e-3):
            warn(
                f"{location} has volumes {fourth.step:g} {units} apart, but its sidecar says "
                f"{step:g} s. The sidecar is followed; correct the one that is wrong."
            )
        times = (second * fourth.start if start is None else start) + step * np.arange(count)
    if duration is None:
        duration = (default_duration(times) or 1.0) if step is None else step - (pause or 0)
    if duration <= 0:
        raise _bad("FrameAcquisitionDuration, or RepetitionTime - DelayTime,", duration, "positive")
    return xr.Variable("time", times, {"units": "s", REFERENCE: "start", DURATION: duration})


def _slice_time(
    slices: xr.Variable, count: int, time: xr.Variable | None, location: Location
) -> Coords:
    offsets, units = slices.values, "s" if time is None else time.attrs["units"]
    if len(offsets) != count or units not in DURATIONS:
        cause = f"{count} slices along {slices.dims[0]}, and times in {units!r}"
        warn(f"{location} has {cause}, so the {len(offsets)} of SliceTiming are ignored.")
        return {}
    offsets = offsets * duration_ratio("s", units)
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
    """The header's fourth axis, the BIDS keys, and the coordinates that these two hold."""
    coords = array.coords.variables
    starts = _seconds(coords.get("time"))
    fourth, keys = _time_axis(coords) if "time" in array.dims else (_spectral_axis(array), {})
    held = ["time"] * bool(keys) + [FRAME_DURATION] * (PET_KEYS[0] in keys)
    if "time" not in array.dims and (frame := _frame_lengths(coords, ())):
        keys = {PET_KEYS[1]: frame} | ({} if starts is None else {PET_KEYS[0]: _tidy([starts])})
    if (slices := _seconds(coords.get("slice_time"))) is not None and (
        starts is not None or "time" not in coords
    ):
        keys |= _slice_keys(slices if starts is None else slices - starts)
        held += ["slice_time"] * ("SliceTiming" in keys and ("time" in held or starts is None))
    phase = coords.get(PHASE)
    if phase is not None and phase.ndim == 1 and phase.dims[0] in VOXEL_DIMS and len(phase) > 1:
        keys[PHASE_KEY] = f"{phase.dims[0]}{'-' if phase.values[0] > phase.values[-1] else ''}"
    return fourth, keys, [*held, PHASE]


def _time_axis(coords: Mapping[Hashable, xr.Variable]) -> tuple[FourthAxis, dict[str, Any]]:
    """BIDS has keys only for times in a known unit."""
    time, starts = coords["time"], _seconds(coords["time"])
    times = (onsets(time) if starts is None else starts).values
    second = 1.0 if starts is None else duration_ratio(time.attrs["units"], "s")
    duration = _tidy(time.attrs[DURATION] * second)
    step = even_step(times) if len(times) > 1 else duration
    if not step:
        warn("NIfTI's header cannot hold uneven times. They are in the sidecar alone.")
    if starts is None:
        return FourthAxis(0, float(times[0]), step), {}
    fourth = FourthAxis(_SECONDS, float(times[0]), step)
    if frames := _frame_lengths(coords, ("time",)):
        return fourth, dict(zip(PET_KEYS, (_tidy(times), frames), strict=True))
    return fourth, _volume_keys(times, step, duration)


def _frame_lengths(coords: Mapping[Hashable, xr.Variable], dims: tuple[str, ...]) -> list[float]:
    frames = coords.get(FRAME_DURATION)
    if frames is None or (frames.dims, frames.attrs) != (dims, {"units": "s"}):
        return []
    return list(_tidy(frames.values.ravel()))


def set_slice_fields(header: Any, keys: Mapping[str, Any]) -> None:
    """State the axes of the keys in the header too, and slice times that follow a known order."""
    if PHASE_KEY in keys:
        set_encoded_axis(header, "phase", "ijk".index(keys[PHASE_KEY][0]))
    if "SliceTiming" not in keys:
        return
    set_encoded_axis(header, "slice", "ijk".index(keys["SliceEncodingDirection"]))
    times = np.array(keys["SliceTiming"])
    if not times.max() or FourthAxis.of(header).code != _SECONDS:
        return
    header["slice_end"], header["slice_duration"] = (
        len(times) - 1,
        times.max() / (len(times) - 1 or 1),
    )
    for code in _SLICE_CODES:
        header["slice_code"] = code
        if np.allclose(header.get_slice_times(), times, rtol=0, atol=_SAME_SLICE_TIME):
            return
    header["slice_code"] = header["slice_end"] = header["slice_duration"] = 0


def _spectral_axis(array: xr.DataArray) -> FourthAxis:
    if "dim3" in array.dims and array["dim3"].dtype.kind in "iuf":
        codes = {unit: code for code, unit in SPECTRAL_UNITS.items()}
        values = array["dim3"].values.astype(float)
        if code := codes.get(str(array["dim3"].attrs.get("units"))):
            return FourthAxis(code, float(values[0]), max(even_step(values), 0.0))
    return FourthAxis()


def _seconds(time: xr.Variable | None) -> xr.Variable | None:
    """The onsets, if the unit is known."""
    if time is None or not {REFERENCE, DURATION} <= set(time.attrs):
        return None
    units = short_name(str(time.attrs.get("units")))
    return onsets(time) * duration_ratio(units, "s") if units in DURATIONS else None


def _tidy(numbers: Any) -> Any:
    """Without the dust that subtraction leaves."""
    return np.round(np.asarray(numbers, dtype=np.float64), 12).tolist()


def even_step(values: Floats) -> float:
    """0 if the steps are uneven."""
    step = float(values[-1] - values[0]) / max(len(values) - 1, 1)
    even = values[0] + step * np.arange(len(values))
    return float(f"{step:.13g}") if np.abs(values - even).max() <= _SAME_TIME * abs(step) else 0.0


def _volume_keys(times: Floats, step: float, duration: float) -> dict[str, Any]:
    if duration > step * (1 + _SAME_TIME):
        return {"VolumeTiming": _tidy(times), "FrameAcquisitionDuration": duration}
    pause = step - duration if step - duration > _SAME_TIME * step else 0
    delays = {"DelayAfterTrigger": _tidy(times[0]), "DelayTime": _tidy(pause)}
    return {"RepetitionTime": step} | {key: delay for key, delay in delays.items() if delay}


def _slice_keys(offsets: xr.Variable) -> dict[str, Any]:
    along = [dim for dim in offsets.dims if dim in VOXEL_DIMS]
    if not along:
        return {}
    rows = offsets.transpose(..., *along).values.reshape(-1, offsets.sizes[along[0]])
    if np.ptp(rows, axis=0).max() > _SAME_TIME:
        warn("Slice times vary between volumes, which BIDS cannot hold. Only xvox will see them.")
        return {}
    return {"SliceTiming": _tidy(rows[0].clip(0)), "SliceEncodingDirection": along[0]}
