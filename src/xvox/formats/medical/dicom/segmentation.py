"""Read segmentations, whose frames each hold one segment in one slice and omit empty slices."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from pydicom.dataset import Dataset

from xvox.formats.medical.dicom.acquisition import read_padding
from xvox.formats.medical.dicom.pixels import Pixels
from xvox.formats.medical.dicom.planes import Plane, compute_axes
from xvox.formats.medical.dicom.stack import MAX_K_LABELS, Stack, number_places
from xvox.formats.medical.dicom.tags import Numbers, Tags
from xvox.formats.medical.dicom.timing import Coords
from xvox.formats.medical.dicom.volumes import VolumeLayout
from xvox.geometry.affines import Floats

_GRID_TOLERANCE = 0.1  # of a step
_STEP_TOLERANCE = 0.02  # of the stated step
_PALETTE_TABLES = (0x00281201, 0x00281202, 0x00281203)  # red, green and blue
# From XYZ, relative to its white, to linear sRGB.
_XYZ_TO_RGB = np.array(
    [[3.2406, -1.5372, -0.4986], [-0.9689, 1.8758, 0.0415], [0.0557, -0.2040, 1.0570]]
) * (0.95047, 1.0, 1.08883)


class _Segment(NamedTuple):
    number: int
    name: str
    color: tuple[int, ...]  # RGB, or empty


class Segmentation(NamedTuple):
    """The properties that all frames share. ``sources`` counts the images it was drawn on."""

    kind: str
    segments: tuple[_Segment, ...]
    overlap: str
    maximum: float
    background: int
    step: float
    sources: int


def read_segmentation(tags: Tags, pixels: Pixels) -> Segmentation | None:
    """Return None for other kinds of image. ``tags`` must include those of the first frame."""
    kind, items = tags.get_text("SegmentationType"), tags.get_items("SegmentSequence")
    if kind not in ("BINARY", "FRACTIONAL", "LABELMAP"):
        return None
    if kind != "LABELMAP" and len(items) > 1 and "ReferencedSegmentNumber" not in tags:
        return None  # its frames are the tiles of a whole-slide image
    series = map(Tags, tags.get_items("ReferencedSeriesSequence"))
    palette = _read_palette(tags)
    return Segmentation(
        kind,
        tuple(_read_segment(item, palette) for item in items),
        tags.get_text("SegmentsOverlap"),
        tags.try_number("MaximumFractionalValue") or pixels.limits[1],
        int(sum(read_padding(tags, pixels)[:1])) if kind == "LABELMAP" else 0,
        abs(tags.try_number("SpacingBetweenSlices")),
        sum(len(item.get_items("ReferencedInstanceSequence")) for item in series),
    )


def _read_palette(tags: Tags) -> dict[int, tuple[int, ...]]:
    """Return a label map's colours by number. pydicom fails on an odd count of 8-bit entries."""
    descriptor = tags.try_numbers("RedPaletteColorLookupTableDescriptor", 3)
    tables = [tags.get_bytes(tag) for tag in _PALETTE_TABLES]
    if not descriptor or not all(tables):
        return {}
    count, first, bits = map(int, descriptor)
    count = count or 2**16
    parts = (np.frombuffer(table, "<u2" if len(table) >= 2 * count else "u1") for table in tables)
    colors = zip(*((part[:count] >> max(bits - 8, 0)).tolist() for part in parts), strict=False)
    return dict(enumerate(colors, start=first))


def _read_segment(item: Dataset, palette: dict[int, tuple[int, ...]]) -> _Segment:
    tags = Tags(item)
    number = int(tags.try_number("SegmentNumber"))
    lab = tags.try_numbers("RecommendedDisplayCIELabValue", 3)
    color = _to_rgb(lab) if lab else palette.get(number, ())
    return _Segment(number, str(item.get("SegmentLabel") or ""), color)


def _to_rgb(lab: Numbers) -> tuple[int, ...]:
    """Convert 16-bit CIELab (PS3.3 C.10.7.1.1). Like highdicom and dcmqi, assume sRGB's white."""
    light, a, b = np.divide(lab, 0xFFFF) * (100, 255, 255) - (0, 128, 128)
    roots = (light + 16) / 116 + np.array([a / 500, 0, -b / 200])
    xyz = np.where(roots > 6 / 29, roots**3, 3 * (6 / 29) ** 2 * (roots - 4 / 29))
    linear = (_XYZ_TO_RGB @ xyz).clip(0, 1)
    rgb = np.where(linear > 0.0031308, 1.055 * linear ** (1 / 2.4) - 0.055, 12.92 * linear)
    return tuple(np.rint(255 * rgb).astype(int).tolist())


def make_label_table(seg: Segmentation) -> dict[str, Any]:
    """Return names and colours as OME-Zarr lists them."""
    segments = [segment for segment in seg.segments if segment.number or seg.background]
    names = [{"label-value": number, "name": name} for number, name, _ in segments if name]
    colors = [{"label-value": number, "rgba": [*rgb, 255]} for number, _, rgb in segments if rgb]
    return {key: listed for key, listed in (("properties", names), ("colors", colors)) if listed}


def add_omitted_slices(planes: list[Plane], seg: Segmentation) -> list[Plane]:
    """Add a placeholder plane, whose ``frame`` is -1, for each empty slice between the frames."""
    if not planes[0].is_placed:
        return planes
    places = [planes[n] for n in np.unique(number_places(planes), return_index=True)[1]]
    positions = np.array([plane.position for plane in places])
    gaps = np.diff(positions @ compute_axes(planes[0].cosines)[0])
    if len(places) == 1:
        return [plane._replace(thickness=seg.step or plane.thickness) for plane in planes]
    if gaps.min() < 1e-3:
        return planes
    step = _estimate_step(gaps, planes[0], seg)
    if gaps.sum() / step > MAX_K_LABELS:
        return planes
    counts = np.rint(gaps / step).astype(int)
    return planes + [
        plane.translate(shift * n / count)._replace(frame=-1)
        for plane, shift, count in zip(places, np.diff(positions, axis=0), counts, strict=False)
        for n in range(1, count)
    ]


def _estimate_step(gaps: Floats, plane: Plane, seg: Segmentation) -> float:
    """Return the distance between the slices that the segmentation was drawn on."""
    # The thickness cannot be the step if it would take more slices than there are sources.
    needed = gaps.sum() / (plane.thickness or np.inf) + 1
    is_spaced = len(gaps) > 1 and len(gaps) < seg.sources < round(needed)
    for step in filter(None, (seg.step, plane.thickness * (not is_spaced), gaps.min())):
        counts = np.rint(gaps / step).clip(1)
        # The stated step may have few digits, so the gaps refine it.
        exact = float(gaps.sum() / counts.sum())
        # Sources that include empty slices list every slice, so reject a step that needs more.
        if len(gaps) + 1 < seg.sources < counts.sum() + 1:
            continue
        is_on_grid = np.abs(gaps / exact - counts).max() <= _GRID_TOLERANCE
        if is_on_grid and abs(exact / step - 1) < _STEP_TOLERANCE:
            return exact
    if seg.sources == len(gaps) + 1:
        return np.inf  # every source has a frame, so no slice is omitted
    return max(float(np.quantile(gaps, 0.5, method="lower")), plane.thickness)


def arrange_segments(stack: Stack, seg: Segmentation) -> VolumeLayout:
    """Put all segments in one volume of labels, unless they may overlap or are fractional."""
    numbers = [segment.number for segment in seg.segments]
    drawn = [
        [_scale_to_segment(plane, seg) for plane in place if plane.frame >= 0]
        for place in stack.places
    ]
    numbers = sorted({*numbers, *(plane.segment for place in drawn for plane in place)})
    may_overlap = seg.overlap != "NO" and any(
        len({plane.segment for plane in place}) > 1 for place in drawn
    )
    is_split = len(numbers) > 1 and {"BINARY": may_overlap, "FRACTIONAL": True}.get(seg.kind)
    ranked = [list(_number_repeats(place)) for place in drawn]
    count = 1 + max(rank for place in ranked for rank, _ in place)
    keys = itertools.product(numbers if is_split else [0], range(count), range(len(drawn)))
    cells: dict[tuple[int, int, int], list[Plane]] = {key: [] for key in keys}
    for k, place in enumerate(ranked):
        for rank, plane in place:
            cells[plane.segment if is_split else 0, rank, k].append(plane)
    names = {segment.number: segment.name for segment in seg.segments}
    coords: Coords = {
        "segment": xr.Variable("segment", numbers),
        "segment_name": xr.Variable("segment", [names.get(number, "") for number in numbers]),
    }
    sizes = {"segment": len(numbers) if is_split else 1, "volume": count}
    repeats = {n for place in drawn for n in Counter(plane.segment for plane in place).values()}
    note = (
        "its frames repeat some positions more often than others, so the volumes follow the order "
        "of the frames. Check that each volume is whole."
    )
    return VolumeLayout(
        list(cells.values()),
        {dim: size for dim, size in sizes.items() if size > 1},
        coords if is_split else {},
        (note,) * (len(repeats) > 1),
    )


def _scale_to_segment(plane: Plane, seg: Segmentation) -> Plane:
    """Scale a frame's stored values to its segment's number, or to fractions of 1."""
    number = plane.segment or (seg.segments[0].number if seg.segments else 1)
    slope = {"BINARY": number, "FRACTIONAL": 1 / seg.maximum}.get(seg.kind, 1)
    return plane._replace(segment=number, values=plane.values._replace(rescale=(slope, 0.0)))


def _number_repeats(place: list[Plane]) -> Iterator[tuple[int, Plane]]:
    """Yield each frame with the number of earlier ones of its segment in this place."""
    seen = Counter[int]()
    for plane in sorted(place, key=lambda plane: plane.moment):
        yield seen[plane.segment], plane
        seen[plane.segment] += 1


def choose_dtype(seg: Segmentation, planes: list[Plane]) -> np.dtype[Any]:
    if seg.kind == "BINARY":
        numbers = [*(plane.segment for plane in planes), *(number for number, *_ in seg.segments)]
        return np.min_scalar_type(max(numbers))
    if seg.kind == "FRACTIONAL":
        return np.dtype(np.float32)
    return np.result_type(planes[0].pixels.dtype, np.min_scalar_type(seg.background))
