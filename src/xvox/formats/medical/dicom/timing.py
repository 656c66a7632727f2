"""Make the coordinates ``time``, ``slice_time`` and ``frame_duration`` from the planes' times."""

from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np
import xarray as xr

from xvox.formats.medical.dicom.acquisition import DAY, SECOND
from xvox.formats.medical.dicom.planes import Plane
from xvox.geometry.affines import Floats
from xvox.model.time import DURATION, FRAME_DURATION, REFERENCE, UNKNOWN_UNITS

Volumes = Sequence[Sequence[Plane]]
Coords = dict[Hashable, xr.Variable]

_HOUR = DAY // 24
_CLOCK_JITTER = 0.02  # of the repetition time
_TRIGGER_JITTER = 0.002  # s
_SLICE_JITTER = 0.0051  # s; Siemens' clock ticks every 2.5 ms
_GE_TICKS_PER_SECOND = 10**4  # on the timer of old releases


def unwrap_clocks(places: list[list[Plane]]) -> list[list[Plane]]:
    """Make clocks comparable across midnight, even if dates are missing or were all made equal."""
    timed = [plane.moment for place in places for plane in place if plane.moment.clock]
    days = {moment.clock // DAY for moment in timed}
    is_dated = 1 not in days
    if not timed or (is_dated and len(days) > 1):
        return places
    early, late = (pick(timed, key=lambda moment: moment.clock % DAY) for pick in (min, max))
    span = late.clock % DAY - early.clock % DAY
    # Across midnight, the earliest time of day belongs to a later image than the latest does.
    numbers = [(moment.temporal, moment.acquisition, moment.instance) for moment in (early, late)]
    clues = (DAY - span < _HOUR, numbers[0] >= numbers[1])
    wraps = span > DAY / 2 and (all(clues) if is_dated else any(clues))
    if len(days) == 1 and not wraps:
        return places

    def unwrap(plane: Plane) -> Plane:
        time = plane.moment.clock % DAY
        clock = time + DAY * (2 if wraps and time < late.clock % DAY - DAY // 2 else 1)
        return plane._replace(moment=plane.moment._replace(clock=plane.moment.clock and clock))

    return [list(map(unwrap, place)) for place in places]


def _tabulate(volumes: Volumes, read: Callable[[Plane], float | None]) -> Floats:
    """Return a row for each volume and a column for each slice. None becomes NaN."""
    return np.array([list(map(read, volume)) for volume in volumes], np.float64)


def _tabulate_clocks(volumes: Volumes) -> Floats:
    """Return seconds from the earliest plane, and NaN where there is no time."""
    zero = min(filter(None, (plane.moment.clock for row in volumes for plane in row)), default=0)
    ticks = _tabulate(volumes, lambda p: p.moment.clock - zero if p.moment.clock else None)
    return ticks / SECOND


def _tabulate_timers(volumes: Volumes) -> Floats:
    """Return GE's timer in seconds, and NaN for slices that it missed, where the file has 0."""
    timers = _tabulate(volumes, lambda plane: plane.timing.timer or None)
    steps = np.abs(np.diff(timers, axis=int(len(volumes) == 1)))
    is_ticks = 2 * (steps > 100 * volumes[0][0].timing.period).sum() > np.isfinite(steps).sum()
    return timers / _GE_TICKS_PER_SECOND if is_ticks else timers


def _has_whole_seconds(volumes: Volumes) -> bool:
    return not any(plane.moment.clock % SECOND for volume in volumes for plane in volume)


def make_time_coords(volumes: Volumes) -> Coords:
    """Return ``time`` and ``frame_duration``, or nothing if the volumes differ in contrast."""
    if len({volume[0].contrast._replace(context="") for volume in volumes}) > 1:
        return {}
    durations = np.median(_tabulate(volumes, lambda plane: plane.timing.duration), axis=1)
    triggers = _tabulate(volumes, lambda plane: plane.moment.trigger).min(axis=1) / 1000
    # In a gated scan each cardiac phase gathers counts throughout, so it has no frame duration.
    if not (durations > 0).all() or np.ptp(triggers):
        return {} if (time := _infer_time(volumes, triggers)) is None else {"time": time}
    if (time := _infer_time(volumes, triggers, durations)) is None:
        return {}
    if time.attrs["units"] == "s":
        time.attrs[DURATION] = float(durations.min())
    return {"time": time, FRAME_DURATION: xr.Variable("time", durations, {"units": "s"})}


def _infer_time(
    volumes: Volumes, triggers: Floats, durations: Floats | None = None
) -> xr.Variable | None:
    """Use the first kind of time that increases from each volume to the next."""

    def read_earliest(read: Callable[[Plane], float]) -> Floats:
        return np.array([min(map(read, volume)) for volume in volumes])

    timing = volumes[0][0].timing
    temporal = _normalize_counter(read_earliest(lambda plane: plane.moment.temporal))
    acquired = _normalize_counter(read_earliest(lambda plane: plane.moment.acquisition))
    counts = (temporal, acquired, np.arange(len(volumes)))
    planned = next(count for count in counts if count is not None) * timing.period
    # GE's group delay is a pause after each volume.
    max_duration = timing.repetition if timing.period > timing.repetition else np.inf
    for times, jitter, rounding in _list_recorded_times(volumes, triggers):
        if _is_rising(times):
            misfit = times - planned
            is_as_planned = np.abs(np.diff(misfit)).max() <= jitter or np.ptp(misfit) < rounding
            times = times[0] + planned if timing.period and is_as_planned else times
            return _make_time(times, max_duration)
    if _is_rising(references := read_earliest(lambda plane: plane.moment.reference) / 1000):
        if durations is None:
            return _make_time(references, reference="center")
        return _make_time(_infer_frame_starts(references, durations))
    # Philips gives a label and its control one time, and does not say which came first.
    if temporal is acquired is None and len({row[0].contrast.context for row in volumes}) > 1:
        return None
    if timing.period:
        return _make_time(planned, max_duration)
    return None if temporal is None else _make_time(temporal, units=UNKNOWN_UNITS)


def _list_recorded_times(
    volumes: Volumes, triggers: Floats
) -> Iterator[tuple[Floats, float, float]]:
    """Yield each kind of time for the volumes, with its jitter and the size of its last digit."""
    period = volumes[0][0].timing.period
    yield _tabulate(volumes, lambda plane: plane.moment.offset).min(axis=1), 0.0, 0.0
    # In a run of echo-planar volumes the trigger time counts from the run's start.
    yield triggers - triggers[0] * bool(period), _TRIGGER_JITTER, 0.0
    clock = np.fmin.reduce(_tabulate_clocks(volumes), axis=1)
    yield clock - clock[0], _CLOCK_JITTER * period, float(_has_whole_seconds(volumes))
    timers = _tabulate_timers(volumes)
    timer = timers[:, np.isfinite(timers).all(axis=0).argmax()]
    yield timer - timer[0], _CLOCK_JITTER * period, 0.0


def _is_rising(times: Floats) -> bool:
    return bool((np.diff(times) > 0).all())


def _normalize_counter(numbers: Floats) -> Floats | None:
    """Rescale a counter to 0, 1, 2, with gaps for missing volumes. Return None unless it rises."""
    step = float(np.diff(numbers).min())
    return (numbers - numbers[0]) / step if step > 0 else None


def _infer_frame_starts(references: Floats, durations: Floats) -> Floats:
    """Convert FrameReferenceTime, which vendors set to either a frame's start or its middle."""
    starts = references - durations / 2
    are_adjacent = np.ptp(durations) and np.allclose(np.diff(references), durations[:-1], rtol=0.01)
    return (
        references
        if are_adjacent or starts[0] < -durations[0] / 10 or not _is_rising(starts)
        else starts
    )


def _make_time(
    times: Floats, max_duration: float = np.inf, units: str = "s", reference: str = "start"
) -> xr.Variable:
    duration = round(min(float(np.diff(times).min()), max_duration), 9)
    attrs = {"units": units, REFERENCE: reference, DURATION: duration}
    return xr.Variable("time", np.round(times, 9), attrs)


def make_slice_time_coords(volumes: Volumes, time: xr.Variable | None, dim: str) -> Coords:
    """Return ``slice_time`` along ``dim``. Without ``time``, it counts from a volume's start."""
    timing = volumes[0][0].timing
    if time is None:
        window = timing.repetition if timing.period else 0.0
    else:
        is_usable = time.attrs["units"] == "s" and time.attrs[REFERENCE] == "start"
        window = time.attrs[DURATION] if is_usable else 0.0
    if not (timing.has_slices and window):
        return {}
    for table in _list_slice_times(volumes):
        if (delays := _compute_delays(table, window, timing.period > 0)) is not None:
            break
    else:
        return {}
    onsets = np.unique(delays[-1])
    # Early multiband sequences recorded the times that one band would have taken.
    is_single_band = timing.bands > 1 and len(onsets) == delays.shape[1]
    if is_single_band or (time is None and np.ptp(delays, axis=0).any()):
        return {}
    duration = round(float(min(window - delays.max(), np.diff(onsets).min())), 9)
    attrs = {"units": "s", REFERENCE: "start", DURATION: duration}
    if time is None:
        return {"slice_time": xr.Variable(dim, delays[0], attrs)}
    return {"slice_time": xr.Variable(("time", dim), time.values[:, np.newaxis] + delays, attrs)}


def _list_slice_times(volumes: Volumes) -> Iterator[Floats]:
    """Yield each kind of time that may tell the slices of a volume apart, in seconds."""
    yield _tabulate_timers(volumes)
    yield _tabulate(volumes, lambda plane: plane.timing.delay)
    if volumes[0][0].timing.period:
        yield _tabulate(volumes, lambda plane: plane.moment.trigger / 1000)
    clocks = _tabulate_clocks(volumes)
    # Whole seconds are too coarse if they do not tell the slices apart.
    if not _has_whole_seconds(volumes) or len(np.unique(clocks[-1])) == clocks.shape[1]:
        yield clocks


def _compute_delays(clocks: Floats, window: float, is_periodic: bool) -> Floats | None:
    """Return each slice's time within its volume, or None unless they differ and fit ``window``."""
    delays: Floats = np.round(clocks - clocks.min(axis=1, keepdims=True), 6)
    spans = delays.max(axis=1)
    fits = (spans > 0) & (spans < window - 1e-6)
    # Several scanners record wrong times for the first volume, so the others decide.
    first = int(len(delays) > 1)
    if not (fits[first:].any() if is_periodic else fits.all()):
        return None
    usual = delays[first:][fits[first:]]
    if np.abs(usual - usual[0]).max() > _SLICE_JITTER or not is_periodic:
        return delays if fits.all() else None
    pattern = delays[0] if np.abs(delays[0] - usual[0]).max() <= _SLICE_JITTER else usual[0]
    return np.tile(pattern if pattern.max() < window - 1e-6 else usual[0], (len(delays), 1))
