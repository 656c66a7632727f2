"""Signs that slices of different volumes would be taken for one.

If every position has lost as many files as the others, counting shows nothing.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import chain, pairwise

from xvox.formats.dicom.acquisition import SECOND, STAMPS
from xvox.formats.dicom.planes import Plane

Planes = Sequence[Plane]
Label = Callable[[Plane], Hashable]

_COMPONENTS = frozenset(("M", "P", "R", "I", "MAGNITUDE", "PHASE", "REAL", "IMAGINARY"))
# Neighbouring slabs of one scan are fewer seconds apart than this. PET's beds may take any time.
_MAX_PAUSES = {"CT": 300, "MR": 480}
# Each is the same throughout a volume.
_KINDS: dict[str, Label] = {
    "complex component": lambda plane: _COMPONENTS.intersection(plane.contrast.type),
    "echo time": lambda plane: plane.contrast.echo,
    "inversion time": lambda plane: plane.contrast.inversion,
    "spin labelling": lambda plane: plane.contrast.context,
    "b-value": lambda plane: plane.contrast.diffusion[:1],
}
# These may also change from slice to slice. Contrasts may be acquired in another order at each.
_STAMPS: dict[str, Label] = {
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


def doubts(volumes: Sequence[Planes], modality: str) -> tuple[str, ...]:
    if cause := next(chain(_causes(volumes), _seams(volumes, modality)), None):
        return (
            f"slices of different volumes may be mixed in one: {cause}. If files are missing, "
            "restore them.",
        )
    return ()


def _causes(volumes: Sequence[Planes]) -> Iterator[str]:
    for name, kind in _KINDS.items():
        if any(len(set(map(kind, volume))) > 1 for volume in volumes):
            yield f"they differ in {name}"
    if any(1 < len({plane.moment.temporal for plane in one}) < len(one) for one in volumes):
        yield "they differ in temporal position"
    for name, stamp in _STAMPS.items():
        if _is_torn(volumes, stamp):
            yield f"those of one {name} fall into several volumes"
    numbers = [[plane.moment.instance for plane in volume] for volume in volumes]
    steps = [tuple(after - before for before, after in pairwise(one)) for one in numbers]
    # Where another tag tells the volumes apart, the numbers may be in any order.
    if len({(one[0].moment[:STAMPS], one[0].contrast) for one in volumes}) == 1:
        if any(map(_wraps_around, steps)):
            yield "their instance numbers jump back part of the way through"
        if len(set(steps)) > 1:
            yield "the instance numbers run differently from one volume to the next"


def _seams(volumes: Sequence[Planes], modality: str) -> Iterator[str]:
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
        long = [pause for pause in pauses if pause > _MAX_PAUSES.get(modality, math.inf)]
        if len(long) == 1:
            yield f"its two parts were acquired {long[0] / 60:.0f} minutes apart"


def _is_torn(volumes: Sequence[Planes], stamp: Label) -> bool:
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
