"""Times of volumes and slices, from the header and BIDS keys to coordinates."""

import math
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from nibabel.spatialimages import HeaderDataError

from xvox.errors import warn
from xvox.formats.nifti.header import HUGE
from xvox.formats.nifti.sidecar import PET_KEYS, PHASE_KEY
from xvox.geometry.affines import VOXEL_DIMS
from xvox.geometry.units import DURATIONS, duration_ratio
from xvox.model.timing import DURATION, REFERENCE, default_duration, regular_time
from xvox.storage.location import Location

TIME_UNITS = {8: "s", 16: "ms", 24: "us"}
SPECTRAL_UNITS = {32: "Hz", 40: "ppm", 48: "rad/s"}
VOLUME_KEYS = ("RepetitionTime", "DelayAfterTrigger", "DelayTime", "FrameAcquisitionDuration")
PHASE = "phase_encoding"
FRAME_DURATION = "frame_duration"

_UNIT_BITS = 0b111000
_MAX_PLAUSIBLE_SECONDS = 500

Coords = dict[Hashable, xr.Variable]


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
