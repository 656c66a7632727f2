"""Planes that share a place belong to different volumes: echoes, components, times.
Signs that slices of different volumes would be taken for one.

If every position has lost as many files as the others, counting shows nothing.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from xvox.formats.medical.dicom.acquisition import SECOND, TIME_FIELD_COUNT
from xvox.formats.medical.dicom.planes import Contrast, Plane
from xvox.formats.medical.dicom.timing import (
    Coords,
    make_slice_time_coords,
    make_time_coords,
    unwrap_clocks,
)
from xvox.model.vectors import gradient_coordinates

Volume = tuple[Plane, ...]

_LPS_TO_RAS = (-1, -1, 1)
# Each is a coordinate if it differs between volumes. The first item is its unit.
_SETTINGS: dict[str, tuple[str, Callable[[Plane], Any]]] = {
    "echo_time": ("ms", lambda plane: plane.contrast.echo),
    "inversion_time": ("ms", lambda plane: plane.contrast.inversion or np.nan),
    "flip_angle": ("degree", lambda plane: plane.contrast.settings[0] or np.nan),
    "asl_context": ("", lambda plane: plane.contrast.context),
}

Planes = Sequence[Plane]
Label = Callable[[Plane], Hashable]

_COMPONENTS = frozenset(("M", "P", "R", "I", "MAGNITUDE", "PHASE", "REAL", "IMAGINARY"))
# Neighbouring slabs of one scan are fewer seconds apart than this. PET's beds may take any time.
_MAX_PAUSE_SECONDS = {"CT": 300, "MR": 480}
# Each is the same throughout a volume.
_VOLUME_CONSTANTS: dict[str, Label] = {
    "complex component": lambda plane: _COMPONENTS.intersection(plane.contrast.type),
    "echo time": lambda plane: plane.contrast.echo,
    "inversion time": lambda plane: plane.contrast.inversion,
    "spin labelling": lambda plane: plane.contrast.context,
    "b-value": lambda plane: plane.contrast.diffusion[:1],
}
# These may also change from slice to slice. Contrasts may be acquired in another order at each.
_VOLUME_MARKERS: dict[str, Label] = {
    "temporal position": lambda plane: (plane.contrast, plane.moment.temporal),
    "acquisition number": lambda plane: (plane.contrast, plane.moment.acquisition),
    "time offset": lambda plane: (plane.contrast, plane.moment.offset),
    "trigger time": lambda plane: (plane.contrast, plane.moment.trigger),
    "acquisition time": lambda plane: (plane.contrast, plane.moment.clock),
    "frame reference time": lambda plane: (plane.contrast, plane.moment.reference),
    "image type": lambda plane: plane.contrast.type,
    "diffusion direction": lambda plane: plane.contrast.diffusion,
    "flip angle or tube voltage": lambda plane: plane.contrast.settings,
}


class VolumeLayout(NamedTuple):
    """``cells`` has the planes of each slice, in C order over ``sizes`` and then the slices."""

    cells: list[list[Plane]]
    sizes: dict[str, int]
    coords: Coords
    notes: tuple[str, ...]


def arrange_volumes(places: list[list[Plane]], slice_dim: str, modality: str) -> VolumeLayout:
    counts = sorted(set(map(len, places)))
    if counts[1:]:
        raise ValueError(
            f"its slice positions occur from {counts[0]} to {counts[-1]} times each, and no tag "
            "says which volume lacks which. Restore the missing files, or move the extra ones away."
        )
    places = [sorted(place, key=_get_sort_key) for place in unwrap_clocks(places)]
    volumes = _match_volumes(places)
    groups = _group_by_contrast(volumes)
    is_one_type = len({group[0][0].contrast.type for group in groups}) == 1
    coords = make_time_coords(groups[0]) if len(groups[0]) > 1 else {}
    dims = ("echo" if is_one_type else "contrast", "time" if coords else "volume")
    coords |= make_slice_time_coords(groups[0], coords.get("time"), slice_dim)
    coords |= _make_setting_coords(groups, dims) | _make_gradient_coords(groups, dims)
    lengths = {plane.timing.duration for plane in volumes[0]}
    if modality == "PT" and len(volumes) == len(lengths) == 1 and min(lengths) > 0:
        coords["frame_duration"] = xr.Variable((), min(lengths), {"units": "s"})
    sizes = dict(zip(dims, (len(groups), len(groups[0])), strict=True))
    return VolumeLayout(
        [[plane] for group in groups for volume in group for plane in volume],
        {dim: size for dim, size in sizes.items() if size > 1},
        coords,
        (_describe_ties(places) or _describe_mixing(volumes, modality))
        + _describe_lost_directions(volumes),
    )


def _get_sort_key(plane: Plane) -> tuple[Any, ...]:
    """Philips numbers the label and the control of one temporal position at random."""
    moment = plane.moment
    context = plane.contrast.context if moment.temporal else ""
    return moment[:2], moment.offset, moment.clock if context else 0, context, moment[2:]


def _make_coord(dims: tuple[str, str], table: Any, attrs: dict[Any, Any]) -> xr.Variable:
    """``table`` has a row for each group. It keeps only the dimensions along which it varies."""
    variable = xr.Variable(dims, table, attrs)
    for dim in dims:
        if variable.equals(variable.isel({dim: [0] * variable.sizes[dim]})):
            variable = variable.isel({dim: 0})
    return variable


def _make_setting_coords(groups: list[list[Volume]], dims: tuple[str, str]) -> Coords:
    coords: Coords = {}
    if len(groups) == len(groups[0]) == 1:
        return coords
    for name, (units, read) in _SETTINGS.items():
        table = [[read(volume[0]) for volume in group] for group in groups]
        coords[name] = _make_coord(dims, table, {"units": units} if units else {})
    if dims[1] == "volume":
        table = [[min(plane.moment.trigger for plane in row) for row in group] for group in groups]
        coords["trigger_time"] = _make_coord(dims, table, {"units": "ms"})
    types = [[volume[0].contrast.type for volume in group] for group in groups]
    shared = set.intersection(*(set(words) for row in types for words in row)) | {""}
    names = [
        [" ".join(word for word in words if word not in shared) for words in row] for row in types
    ]
    coords["image_type"] = _make_coord(dims, names, {})
    return {name: variable for name, variable in coords.items() if variable.dims}


def _make_gradient_coords(groups: list[list[Volume]], dims: tuple[str, str]) -> Coords:
    """Return b-values and directions. Some scanners state no b-value where it is 0."""
    weights = [volume[0].diffusion for group in groups for volume in group]
    b_values = [weight.b_value for weight in weights]
    directions = np.array([weight.direction or (0.0, 0.0, 0.0) for weight in weights]) * _LPS_TO_RAS
    # A map that was computed from weighted volumes may repeat their b-value.
    if not (directions.any() or len(set(b_values)) > 1):
        return {}
    flat = gradient_coordinates("flat", b_values, directions if directions.any() else None)
    tables = {name: variable.values.reshape(len(groups), -1) for name, variable in flat.items()}
    is_shared = all((table == table[0]).all() for table in tables.values())
    first = {dims[0]: 0} if is_shared else {}
    return {
        name: xr.Variable(dims, table, flat[name].attrs).isel(first).squeeze()
        for name, table in tables.items()
    }


def _match_volumes(places: list[list[Plane]]) -> list[Volume]:
    """In the first place's order. Some scanners number the other places' contrasts differently."""
    for fields in range(len(Contrast._fields), 0, -1):
        labels = [[plane.contrast[:fields] for plane in place] for place in places]
        if all(Counter(one) == Counter(labels[0]) for one in labels):
            ordered = [_reorder(labels[0], *pair) for pair in zip(labels, places, strict=True)]
            return list(zip(*ordered, strict=True))
    return list(zip(*places, strict=True))


def _reorder(wanted: list[Any], labels: list[Any], planes: list[Plane]) -> list[Plane]:
    waiting: dict[Hashable, deque[Plane]] = defaultdict(deque)
    for label, plane in zip(labels, planes, strict=True):
        waiting[label].append(plane)
    return [waiting[label].popleft() for label in wanted]


def _group_by_contrast(volumes: list[Volume]) -> list[list[Volume]]:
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


def _describe_ties(places: list[list[Plane]]) -> tuple[str, ...]:
    if all(len({(one.moment, one.contrast) for one in place}) == len(place) for place in places):
        return ()
    return (
        "some slices share a position, and no tag tells them apart, so their volumes follow the "
        "names of the files. Check that each volume is whole.",
    )


def _describe_lost_directions(volumes: list[Volume]) -> tuple[str, ...]:
    note = (
        "its diffusion directions are stated along the scanner's encoding axes, and its tags do "
        "not say how those lie, so they are left out. Assign gradient_x, gradient_y and gradient_z."
    )
    return (note,) * any(volume[0].diffusion.is_unresolved for volume in volumes)


def are_staggered(places: Sequence[Planes]) -> bool:
    """Whether two places have some of their volumes in common, and not all.

    Slabs that were acquired in turn have none in common, and do make whole volumes.
    """

    def label(plane: Plane, fields: int) -> Hashable:
        return plane.contrast[:4], plane.contrast.diffusion[:1], plane.moment[:fields]

    for fields in (0, 1, 2):
        counts = (Counter(label(plane, fields) for plane in place) for place in places)
        distinct = {frozenset(count.items()) for count in counts}
        labels = [one for count in distinct for one, _ in count]
        if len(set(labels)) < len(labels):
            return True
    return False


def _describe_mixing(volumes: Sequence[Planes], modality: str) -> tuple[str, ...]:
    if cause := next(chain(_find_mixing(volumes), _find_seams(volumes, modality)), None):
        return (
            f"slices of different volumes may be mixed in one: {cause}. If files are missing, "
            "restore them.",
        )
    return ()


def _find_mixing(volumes: Sequence[Planes]) -> Iterator[str]:
    for name, kind in _VOLUME_CONSTANTS.items():
        if any(len(set(map(kind, volume))) > 1 for volume in volumes):
            yield f"they differ in {name}"
    if any(1 < len({plane.moment.temporal for plane in one}) < len(one) for one in volumes):
        yield "they differ in temporal position"
    for name, stamp in _VOLUME_MARKERS.items():
        if _spans_volumes(volumes, stamp):
            yield f"those of one {name} fall into several volumes"
    numbers = [[plane.moment.instance for plane in volume] for volume in volumes]
    steps = [tuple(after - before for before, after in pairwise(one)) for one in numbers]
    # Where another tag tells the volumes apart, the numbers may be in any order.
    if len({(one[0].moment[:TIME_FIELD_COUNT], one[0].contrast) for one in volumes}) == 1:
        if any(map(_wraps_around, steps)):
            yield "their instance numbers jump back part of the way through"
        if len(set(steps)) > 1:
            yield "the instance numbers run differently from one volume to the next"


def _find_seams(volumes: Sequence[Planes], modality: str) -> Iterator[str]:
    """Yield what sets the two parts of a volume further apart than the slabs of one scan are."""
    numbers = {plane.moment.instance for volume in volumes for plane in volume}
    for volume in volumes:
        pairs = list(pairwise(plane.moment for plane in volume))
        jumps = [(a, b) for a, b in pairs if abs(b.instance - a.instance) != 1]
        if len(jumps) == 1 and len(pairs) > 2:
            ((a, b),) = jumps
            low, high = sorted((a.instance, b.instance))
            # The rest of one volume and the start of the next are at least a volume's slices.
            is_lost = high - low > len(volume) and not any(low < n < high for n in numbers)
            if is_lost and (a.acquisition, a.clock) != (b.acquisition, b.clock):
                yield f"instance numbers skip from {low:g} to {high:g} between two acquisitions"
        pauses = (abs(b.clock - a.clock) / SECOND for a, b in pairs if a.clock and b.clock)
        long = [pause for pause in pauses if pause > _MAX_PAUSE_SECONDS.get(modality, math.inf)]
        if len(long) == 1:
            yield f"its two parts were acquired {long[0] / 60:.0f} minutes apart"


def _spans_volumes(volumes: Sequence[Planes], stamp: Label) -> bool:
    """Whether a value that every place has once is not that of one volume."""
    found: dict[Hashable, list[tuple[int, int]]] = defaultdict(list)
    for number, volume in enumerate(volumes):
        for place, plane in enumerate(volume):
            found[stamp(plane)].append((place, number))
    whole = (dict(one) for one in found.values() if len(one) == len(dict(one)) == len(volumes[0]))
    return any(len(set(one.values())) > 1 for one in whole)


def _wraps_around(steps: Sequence[float]) -> bool:
    """As in 43, 44, 3, 4: the start of one volume, and the end of the one before."""
    for sense in (1, -1):
        jumps = [step for step in steps if step != sense]
        if len(steps) > 2 and len(jumps) == 1 and jumps[0] * sense <= -len(steps):
            return True
    return False
