"""Arrange planes that share a position into volumes, along dimensions such as echo and time.

If equally many files are missing at each slice position, the counts still match. So this
module also warns about signs that one volume mixes slices from several.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from xvox.formats.medical.dicom import timing
from xvox.formats.medical.dicom.acquisition import SECOND, TIME_FIELD_COUNT
from xvox.formats.medical.dicom.planes import Contrast, Plane
from xvox.formats.medical.dicom.timing import Coords
from xvox.model.time import ASL_CONTEXT, FRAME_DURATION
from xvox.model.vectors import make_gradient_coords

_Volume = tuple[Plane, ...]
_Marker = Callable[[Plane], Hashable]

_LPS_TO_RAS = (-1, -1, 1)
# The unit and getter of each setting that becomes a coordinate if it differs between volumes.
_SETTINGS: dict[str, tuple[str, Callable[[Plane], Any]]] = {
    "echo_time": ("ms", lambda plane: plane.contrast.echo),
    "inversion_time": ("ms", lambda plane: plane.contrast.inversion or np.nan),
    "flip_angle": ("degree", lambda plane: plane.contrast.settings[0] or np.nan),
    ASL_CONTEXT: ("", lambda plane: plane.contrast.context),
}
_COMPONENTS = frozenset(("M", "P", "R", "I", "MAGNITUDE", "PHASE", "REAL", "IMAGINARY"))
# The longest pause between neighbouring slabs of one scan. Other modalities, such as PET, have no
# limit.
_MAX_PAUSE_SECONDS = {"CT": 300, "MR": 480}
# These properties must be the same throughout a volume.
_VOLUME_CONSTANTS: dict[str, _Marker] = {
    "complex component": lambda plane: _COMPONENTS.intersection(plane.contrast.type),
    "echo time": lambda plane: plane.contrast.echo,
    "inversion time": lambda plane: plane.contrast.inversion,
    "spin labelling": lambda plane: plane.contrast.context,
    "b-value": lambda plane: plane.contrast.diffusion[:1],
}
# These may identify a volume, or vary within one. Times are paired with the contrast, as its order
# may vary.
_VOLUME_MARKERS: dict[str, _Marker] = {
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
    """``cells`` has the planes of each output slice, in C order over ``(*sizes, slice)``."""

    cells: list[list[Plane]]
    sizes: dict[str, int]
    coords: Coords
    notes: tuple[str, ...]


def arrange_volumes(positions: list[list[Plane]], slice_dim: str, modality: str) -> VolumeLayout:
    counts = sorted(set(map(len, positions)))
    if counts[1:]:
        raise ValueError(
            f"its slice positions occur from {counts[0]} to {counts[-1]} times each, and no tag "
            "says which volume lacks which. Restore the missing files, or move the extra ones away."
        )
    positions = [sorted(place, key=_get_sort_key) for place in timing.unwrap_clocks(positions)]
    volumes = _match_volumes(positions)
    groups = _group_by_contrast(volumes)
    is_one_type = len({group[0][0].contrast.type for group in groups}) == 1
    coords = timing.make_time_coords(groups[0]) if len(groups[0]) > 1 else {}
    dims = ("echo" if is_one_type else "contrast", "time" if coords else "volume")
    coords |= timing.make_slice_time_coords(groups[0], coords.get("time"), slice_dim)
    coords |= _make_setting_coords(groups, dims) | _make_gradient_coords(groups, dims)
    lengths = {plane.timing.duration for plane in volumes[0]}
    if modality == "PT" and len(volumes) == len(lengths) == 1 and min(lengths) > 0:
        coords[FRAME_DURATION] = xr.Variable((), min(lengths), {"units": "s"})
    sizes = dict(zip(dims, (len(groups), len(groups[0])), strict=True))
    notes = _describe_ties(positions) or _describe_mixing(volumes, modality)
    return VolumeLayout(
        [[plane] for group in groups for volume in group for plane in volume],
        {dim: size for dim, size in sizes.items() if size > 1},
        coords,
        notes + _describe_lost_directions(volumes),
    )


def _get_sort_key(plane: Plane) -> tuple[Any, ...]:
    """Sort by time, and by ASL context, since Philips numbers label and control at random."""
    moment = plane.moment
    context = plane.contrast.context if moment.temporal else ""
    return moment[:2], moment.offset, moment.clock if context else 0, context, moment[2:]


def _make_coord(dims: tuple[str, str], table: Any, attrs: dict[Any, Any]) -> xr.Variable:
    """Make a coordinate from a row per group, keeping only the dimensions along which it varies."""
    variable = xr.Variable(dims, table, attrs)
    for dim in dims:
        if variable.equals(variable.isel({dim: [0] * variable.sizes[dim]})):
            variable = variable.isel({dim: 0})
    return variable


def _make_setting_coords(groups: list[list[_Volume]], dims: tuple[str, str]) -> Coords:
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
    names = [[" ".join(w for w in words if w not in shared) for words in row] for row in types]
    coords["image_type"] = _make_coord(dims, names, {})
    return {name: variable for name, variable in coords.items() if variable.dims}


def _make_gradient_coords(groups: list[list[_Volume]], dims: tuple[str, str]) -> Coords:
    """Return b-values and directions. Some scanners state no b-value where it is 0."""
    weights = [volume[0].diffusion for group in groups for volume in group]
    b_values = [weight.b_value for weight in weights]
    directions = np.array([weight.direction or (0.0, 0.0, 0.0) for weight in weights]) * _LPS_TO_RAS
    # A derived map, such as ADC, may state one b-value; give it no coordinates.
    if not (directions.any() or len(set(b_values)) > 1):
        return {}
    flat = make_gradient_coords("flat", b_values, directions if directions.any() else None)
    tables = {name: variable.values.reshape(len(groups), -1) for name, variable in flat.items()}
    is_shared = all((table == table[0]).all() for table in tables.values())
    first = {dims[0]: 0} if is_shared else {}
    return {
        name: xr.Variable(dims, table, flat[name].attrs).isel(first).squeeze()
        for name, table in tables.items()
    }


def _match_volumes(positions: list[list[Plane]]) -> list[_Volume]:
    """Pair planes by contrast, since some scanners order contrasts differently at each place."""
    for fields in range(len(Contrast._fields), 0, -1):
        labels = [[plane.contrast[:fields] for plane in place] for place in positions]
        if all(Counter(row) == Counter(labels[0]) for row in labels):
            ordered = [_reorder(labels[0], *pair) for pair in zip(labels, positions, strict=True)]
            return list(zip(*ordered, strict=True))
    return list(zip(*positions, strict=True))


def _reorder(wanted: list[Any], labels: list[Any], planes: list[Plane]) -> list[Plane]:
    waiting: dict[Hashable, deque[Plane]] = defaultdict(deque)
    for label, plane in zip(labels, planes, strict=True):
        waiting[label].append(plane)
    return [waiting[label].popleft() for label in wanted]


def _group_by_contrast(volumes: list[_Volume]) -> list[list[_Volume]]:
    """Group by image type and echo time, or return one group if that gives unequal sizes."""
    groups: dict[tuple[tuple[str, ...], float], list[_Volume]] = defaultdict(list)
    for volume in volumes:
        groups[volume[0].contrast.type, volume[0].contrast.echo].append(volume)
    if len(set(map(len, groups.values()))) > 1:
        return [volumes]
    types = list(dict.fromkeys(volume[0].contrast.type for volume in volumes))
    return [groups[key] for key in sorted(groups, key=lambda key: (types.index(key[0]), key[1]))]


def _describe_ties(positions: list[list[Plane]]) -> tuple[str, ...]:
    if all(len({(plane.moment, plane.contrast) for plane in row}) == len(row) for row in positions):
        return ()
    return (
        "some slices share a position, and no tag tells them apart, so they were assigned to "
        "volumes by the names of the files. Check that each volume is whole.",
    )


def _describe_lost_directions(volumes: list[_Volume]) -> tuple[str, ...]:
    note = (
        "its diffusion directions are stated along the scanner's encoding axes, and its tags do "
        "not say how those lie, so they are left out. Assign gradient_x, gradient_y and gradient_z."
    )
    return (note,) * any(volume[0].diffusion.is_unresolved for volume in volumes)


def are_staggered(positions: list[list[Plane]]) -> bool:
    """Return whether two slice positions have some contrasts or times in common, but not all.

    Slabs that were acquired in turn share none, and do form whole volumes.
    """

    def get_label(plane: Plane, fields: int) -> Hashable:
        return plane.contrast[:4], plane.contrast.diffusion[:1], plane.moment[:fields]

    for fields in (0, 1, 2):
        counts = (Counter(get_label(plane, fields) for plane in place) for place in positions)
        distinct = {frozenset(count.items()) for count in counts}
        labels = [label for count in distinct for label, _ in count]
        if len(set(labels)) < len(labels):
            return True
    return False


def _describe_mixing(volumes: list[_Volume], modality: str) -> tuple[str, ...]:
    cause = next(chain(_find_mixing(volumes), _find_seams(volumes, modality)), None)
    note = f"slices of different volumes may be mixed in one: {cause}."
    return (f"{note} If files are missing, restore them.",) if cause else ()


def _find_mixing(volumes: list[_Volume]) -> Iterator[str]:
    for name, marker in _VOLUME_CONSTANTS.items():
        if any(len(set(map(marker, volume))) > 1 for volume in volumes):
            yield f"they differ in {name}"
    if any(1 < len({plane.moment.temporal for plane in row}) < len(row) for row in volumes):
        yield "they differ in temporal position"
    for name, marker in _VOLUME_MARKERS.items():
        if _spans_volumes(volumes, marker):
            yield f"slices with one {name} ended up in different volumes"
    numbers = [[plane.moment.instance for plane in volume] for volume in volumes]
    steps = [tuple(after - before for before, after in pairwise(row)) for row in numbers]
    # Where another tag tells the volumes apart, the numbers may be in any order.
    if len({(row[0].moment[:TIME_FIELD_COUNT], row[0].contrast) for row in volumes}) == 1:
        if any(map(_wraps_around, steps)):
            yield "their instance numbers jump back part of the way through"
        if len(set(steps)) > 1:
            yield "the instance numbers run differently from one volume to the next"


def _find_seams(volumes: list[_Volume], modality: str) -> Iterator[str]:
    """Yield signs that a volume has two parts that are too far apart to be slabs of one scan."""
    numbers = {plane.moment.instance for volume in volumes for plane in volume}
    for volume in volumes:
        pairs = list(pairwise(plane.moment for plane in volume))
        jumps = [(a, b) for a, b in pairs if abs(b.instance - a.instance) != 1]
        if len(jumps) == 1 and len(pairs) > 2:
            ((a, b),) = jumps
            low, high = sorted((a.instance, b.instance))
            # Losing one volume's end and the next one's start skips at least a volume's slices.
            is_lost = high - low > len(volume) and not any(low < n < high for n in numbers)
            if is_lost and (a.acquisition, a.clock) != (b.acquisition, b.clock):
                yield f"instance numbers skip from {low:g} to {high:g} between two acquisitions"
        pauses = (abs(b.clock - a.clock) / SECOND for a, b in pairs if a.clock and b.clock)
        long = [pause for pause in pauses if pause > _MAX_PAUSE_SECONDS.get(modality, math.inf)]
        if len(long) == 1:
            yield f"two parts of one volume were acquired {long[0] / 60:.0f} minutes apart"


def _spans_volumes(volumes: list[_Volume], marker: _Marker) -> bool:
    """Return whether a marker value that occurs once at every place falls in several volumes."""
    found: dict[Hashable, list[tuple[int, int]]] = defaultdict(list)
    for number, volume in enumerate(volumes):
        for place, plane in enumerate(volume):
            found[marker(plane)].append((place, number))
    complete = (hits for hits in found.values() if len(hits) == len(dict(hits)) == len(volumes[0]))
    return any(len({number for _, number in hits}) > 1 for hits in complete)


def _wraps_around(steps: Sequence[float]) -> bool:
    """Detect instance numbers like 43, 44, 3, 4: slices of volume 2, then of volume 1."""
    for normal_sign in (1, -1):
        jumps = [step for step in steps if step != normal_sign]
        if len(steps) > 2 and len(jumps) == 1 and jumps[0] * normal_sign <= -len(steps):
            return True
    return False
