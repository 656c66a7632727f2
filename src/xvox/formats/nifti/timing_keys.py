"""From coordinates to the header's fourth axis and the BIDS keys of timing."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from xvox.errors import warn
from xvox.formats.nifti.notes import set_encoded_axis
from xvox.formats.nifti.sidecar import PET_KEYS, PHASE_KEY
from xvox.formats.nifti.timing import FRAME_DURATION, PHASE, SPECTRAL_UNITS, FourthAxis
from xvox.geometry.affines import VOXEL_DIMS, Floats
from xvox.geometry.units import DURATIONS, duration_ratio, short_name
from xvox.model.timing import DURATION, REFERENCE, onsets

_SECONDS = 8
_SLICE_CODES = range(1, 7)
_SAME_SLICE_TIME = 0.0025  # seconds, which is the tick of some scanners
_SAME_TIME = 1e-6  # of a step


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
