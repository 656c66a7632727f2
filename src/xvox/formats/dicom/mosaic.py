"""Siemens mosaics, which lay the slices of a volume side by side in one frame."""

import math
from typing import Any

import numpy as np

from xvox.formats.dicom.planes import Plane, axes_of
from xvox.formats.dicom.tags import Tags

_CREATORS = range(0x00290010, 0x00290100)


def tiles_of(whole: Plane, tags: Tags) -> list[Plane]:
    private, step = _private_header(tags), abs(tags.number("SpacingBetweenSlices", 0))
    count, way = (private.get(name) for name in ("NumberOfImagesInMosaic", "SliceNormalVector"))
    if not (count and way and len(way) == 3 and step and whole.is_placed):
        raise ValueError(
            "it is a mosaic, but lacks the Siemens CSA header or the positions that say how its "
            "slices lie (anonymisers remove private tags)"
        )
    count, axes = int(count[0]), axes_of(whole.cosines)
    side = math.isqrt(max(count - 1, 0)) + 1
    rows, columns = (size // side for size in whole.shape)
    if count < 1 or (rows * side, columns * side) != whole.shape or whole.pixels.frames > 1:
        raise ValueError(f"its mosaic of {whole.shape} pixels cannot hold {count} equal tiles")
    if not abs(alignment := float(axes[0] @ way)) > 0.99:
        raise ValueError("its mosaic's SliceNormalVector contradicts ImageOrientationPatient")
    # The stated position is the corner of the whole frame, were it centred on the first slice.
    margins = np.subtract(whole.shape, (rows, columns)) / 2 * whole.spacing
    weight = (*private.get("B_value", ()), *private.get("DiffusionGradientDirection", ()))
    first = whole.moved(margins @ axes[1:])._replace(
        shape=(rows, columns),
        sense=round(alignment),
        contrast=whole.contrast._replace(diffusion=tuple(map(float, weight))),
    )
    return [
        first.moved(n * step * first.sense * axes[0])._replace(
            corner=(n // side * rows, n % side * columns)
        )
        for n in range(count)
    ]


def _private_header(tags: Tags) -> dict[str, Any]:
    from nibabel.nicom import csareader

    for creator in _CREATORS:
        is_theirs = tags.raw(creator).rstrip(b" \0") == b"SIEMENS CSA HEADER"
        if is_theirs and (data := tags.raw(0x00290010 | (creator & 0xFF) << 8)):
            return {name: one["items"] for name, one in csareader.read(data)["tags"].items()}
    return {}
