"""Planes that share a place belong to different volumes: echoes, components, times."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xarray as xr

from xvox.formats.dicom.mixing import doubts
from xvox.formats.dicom.planes import Contrast, Plane
from xvox.geometry.affines import Floats
from xvox.model.timing import DURATION, REFERENCE, UNKNOWN_UNITS

Volume = tuple[Plane, ...]

_DAY = 86400.0
_CLOCK_JITTER = 0.02  # of the repetition time
_WEIGHTINGS: dict[str, tuple[str, Callable[[Contrast], tuple[float, ...]]]] = {
    "b_value": ("s/mm^2", lambda one: one.diffusion[:1]),
    "inversion_time": ("ms", lambda one: (one.inversion,) if one.inversion else ()),
}


@dataclass(frozen=True, eq=False)
class Volumes:
    """``volumes`` is in C order over ``sizes``."""

    volumes: list[Volume]
    sizes: dict[str, int] = field(default_factory=dict)
    coords: dict[Hashable, xr.Variable] = field(default_factory=dict)
    notes: tuple[str, ...] = ()


def volumes_of(places: list[list[Plane]]) -> Volumes:
    counts = sorted(set(map(len, places)))
    if counts[1:]:
        raise ValueError(
            f"its slice positions occur from {counts[0]} to {counts[-1]} times each, and no tag "
            "says which volume lacks which. Restore the missing files, or move the extra ones away."
        )
    if counts == [1]:
        only = [tuple(place[0] for place in places)]
        return Volumes(only, notes=doubts(only))
    places = _in_acquired_order(places)
    volumes = _matched(places)
    groups = _by_contrast(volumes)
    sizes, coords = _contrast_axis(groups)
    if len(groups[0]) > 1:
        time = _time(groups[0])
        sizes[dim := "volume" if time is None else "time"] = len(groups[0])
        coords |= {} if time is None else {"time": time}
        coords |= _weightings(groups, dim)
    notes = _doubts(places) or doubts(volumes)
    return Volumes([one for group in groups for one in group], sizes, coords, notes)


def _weightings(groups: list[list[Volume]], dim: str) -> dict[Hashable, xr.Variable]:
    """Those that vary along ``dim``, and alike for every echo."""
    coords: dict[Hashable, xr.Variable] = {}
    for name, (units, read) in _WEIGHTINGS.items():
        values, *others = ([read(volume[0].contrast) for volume in group] for group in groups)
        if all(values) and len(set(values)) > 1 and all(one == values for one in others):
            coords[name] = xr.Variable(dim, np.ravel(values), {"units": units})
    return coords


def _in_acquired_order(places: list[list[Plane]]) -> list[list[Plane]]:
    """Dates are often blanked, so times more than half a day apart are taken to span midnight."""
    latest = max(plane.moment.clock for place in places for plane in place)

    def unwrapped(plane: Plane) -> Plane:
        if not 0 < plane.moment.clock < latest - _DAY / 2:
            return plane
        return plane._replace(moment=plane.moment._replace(clock=plane.moment.clock + _DAY))

    return [sorted(map(unwrapped, place), key=lambda plane: plane.moment) for place in places]


def _matched(places: list[list[Plane]]) -> list[Volume]:
    """In the first place's order. Some scanners number the other places' contrasts differently."""
    for fields in range(len(Contrast._fields), 0, -1):
        labels = [[plane.contrast[:fields] for plane in place] for place in places]
        if all(Counter(one) == Counter(labels[0]) for one in labels):
            ordered = [_ordered(labels[0], *pair) for pair in zip(labels, places, strict=True)]
            return list(zip(*ordered, strict=True))
    return list(zip(*places, strict=True))


def _ordered(wanted: list[Any], labels: list[Any], planes: list[Plane]) -> list[Plane]:
    waiting: dict[Hashable, deque[Plane]] = defaultdict(deque)
    for label, plane in zip(labels, planes, strict=True):
        waiting[label].append(plane)
    return [waiting[label].popleft() for label in wanted]


def _by_contrast(volumes: list[Volume]) -> list[list[Volume]]:
    """One group, unless each contrast has as many volumes as the others."""
    groups: dict[Hashable, list[Volume]] = defaultdict(list)
    for volume in volumes:
        groups[volume[0].contrast[:2]].append(volume)
    if len(set(map(len, groups.values()))) > 1:
        return [volumes]
    types = list(dict.fromkeys(volume[0].contrast.type for volume in volumes))
    return sorted(
        groups.values(), key=lambda one: (types.index(one[0][0].contrast.type), one[0][0].contrast)
    )


def _contrast_axis(
    groups: list[list[Volume]],
) -> tuple[dict[str, int], dict[Hashable, xr.Variable]]:
    if len(groups) == 1:
        return {}, {}
    contrasts = [group[0][0].contrast for group in groups]
    dim = "echo" if len({one.type for one in contrasts}) == 1 else "contrast"
    echoes = xr.Variable(dim, [one.echo for one in contrasts], {"units": "ms"})
    return {dim: len(groups)}, {"echo_time": echoes} if np.ptp(echoes.values) else {}


def _time(volumes: list[Volume]) -> xr.Variable | None:
    """Seconds from the first volume or from the trigger; None if volumes differ otherwise."""

    def starts(stamp: Callable[[Plane], float]) -> Floats:
        return np.array([min(map(stamp, volume)) for volume in volumes])

    if len({volume[0].contrast for volume in volumes}) > 1:
        return None
    period, clock = volumes[0][0].period, starts(lambda plane: plane.moment.clock)
    temporal = _counted(starts(lambda plane: plane.moment.temporal))
    acquired = _counted(starts(lambda plane: plane.moment.acquisition))
    counts = next(one for one in (temporal, acquired, np.arange(len(volumes))) if one is not None)
    for times in (starts(lambda plane: plane.moment.trigger) / 1000, np.round(clock - clock[0], 6)):
        if ((steps := np.diff(times)) > 0).all():
            if np.abs(steps - period * np.diff(counts)).max() <= _CLOCK_JITTER * period:
                break
            return _stamps(times, "s")
    if (np.diff(middles := starts(lambda plane: plane.moment.reference) / 1000) > 0).all():
        return _stamps(middles, "s", "center")
    if period > 0:
        return _stamps(counts * period, "s")
    return None if temporal is None else _stamps(temporal, UNKNOWN_UNITS)


def _counted(numbers: Floats) -> Floats | None:
    """From 0 in steps of 1, with a gap where a volume is missing; None if they do not rise."""
    step = float(np.diff(numbers).min())
    return (numbers - numbers[0]) / step if step > 0 else None


def _stamps(times: Floats, units: str, reference: str = "start") -> xr.Variable:
    duration = round(float(np.diff(times).min()), 9)
    return xr.Variable("time", times, {"units": units, REFERENCE: reference, DURATION: duration})


def _doubts(places: list[list[Plane]]) -> tuple[str, ...]:
    if all(len({(one.moment, one.contrast) for one in place}) == len(place) for place in places):
        return ()
    return (
        "some slices share a position, and no tag tells them apart, so their volumes follow the "
        "names of the files. Check that each volume is whole.",
    )
