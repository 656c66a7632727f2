"""Segmentations, whose frames each hold one segment in one slice, and omit what is empty."""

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


class Segment(NamedTuple):
    number: int
    name: str
    color: tuple[int, ...]  # RGB, or empty


class Segmentation(NamedTuple):
    """What a file says of all its frames. ``sources`` counts the images that it was drawn on."""

    kind: str
    segments: tuple[Segment, ...]
    overlap: str
    maximum: float
    background: int
    step: float
    sources: int


def read_segmentation(tags: Tags, pixels: Pixels) -> Segmentation | None:
    """``tags`` include those of the first frame."""
    kind, items = tags.text("SegmentationType"), tags.items("SegmentSequence")
    if kind not in ("BINARY", "FRACTIONAL", "LABELMAP"):
        return None
    if kind != "LABELMAP" and len(items) > 1 and "ReferencedSegmentNumber" not in tags:
        return None  # the tiles of a slide
    series, palette = map(Tags, tags.items("ReferencedSeriesSequence")), _read_palette(tags)
    return Segmentation(
        kind,
        tuple(_read_segment(item, palette) for item in items),
        tags.text("SegmentsOverlap"),
        tags.hint("MaximumFractionalValue") or pixels.limits[1],
        int(sum(read_padding(tags, pixels)[:1])) if kind == "LABELMAP" else 0,
        abs(tags.hint("SpacingBetweenSlices")),
        sum(len(item.items("ReferencedInstanceSequence")) for item in series),
    )


def _read_palette(tags: Tags) -> dict[int, tuple[int, ...]]:
    """Return a label map's colours by number. pydicom fails on an odd count of 8-bit entries."""
    descriptor = tags.hints("RedPaletteColorLookupTableDescriptor", 3)
    tables = [tags.raw(tag) for tag in _PALETTE_TABLES]
    if not descriptor or not all(tables):
        return {}
    count, first, bits = map(int, descriptor)
    count = count or 2**16
    parts = (np.frombuffer(table, "<u2" if len(table) >= 2 * count else "u1") for table in tables)
    colors = zip(*((part[:count] >> max(bits - 8, 0)).tolist() for part in parts), strict=False)
    return dict(enumerate(colors, start=first))


def _read_segment(item: Dataset, palette: dict[int, tuple[int, ...]]) -> Segment:
    tags = Tags(item)
    number, lab = int(tags.hint("SegmentNumber")), tags.hints("RecommendedDisplayCIELabValue", 3)
    color = _to_rgb(lab) if lab else palette.get(number, ())
    return Segment(number, str(item.get("SegmentLabel") or ""), color)


def _to_rgb(lab: Numbers) -> tuple[int, ...]:
    """PS3.3 C.10.7.1.1 scales CIELab to 16 bits. highdicom and dcmqi take its white for sRGB's."""
    light, a, b = np.divide(lab, 0xFFFF) * (100, 255, 255) - (0, 128, 128)
    roots = (light + 16) / 116 + np.array([a / 500, 0, -b / 200])
    xyz = np.where(roots > 6 / 29, roots**3, 3 * (6 / 29) ** 2 * (roots - 4 / 29))
    linear = (_XYZ_TO_RGB @ xyz).clip(0, 1)
    rgb = np.where(linear > 0.0031308, 1.055 * linear ** (1 / 2.4) - 0.055, 12.92 * linear)
    return tuple(np.rint(255 * rgb).astype(int).tolist())


def make_label_table(found: Segmentation) -> dict[str, Any]:
    """Return names and colours as OME-Zarr lists them."""
    segments = [segment for segment in found.segments if segment.number or found.background]
    names = [{"label-value": number, "name": name} for number, name, _ in segments if name]
    colors = [{"label-value": number, "rgba": [*rgb, 255]} for number, _, rgb in segments if rgb]
    return {key: listed for key, listed in (("properties", names), ("colors", colors)) if listed}


def add_omitted_slices(planes: list[Plane], found: Segmentation) -> list[Plane]:
    """Add a plane for each slice between the frames that has none. Its ``frame`` is -1."""
    if not planes[0].is_placed:
        return planes
    places = [planes[n] for n in np.unique(number_places(planes), return_index=True)[1]]
    positions = np.array([plane.position for plane in places])
    gaps = np.diff(positions @ compute_axes(planes[0].cosines)[0])
    if len(places) == 1:
        return [plane._replace(thickness=found.step or plane.thickness) for plane in planes]
    if (
        gaps.min() < 1e-3
        or gaps.sum() / (step := _estimate_step(gaps, planes[0], found)) > MAX_K_LABELS
    ):
        return planes
    omitted = [
        plane.moved(shift * n / count)._replace(frame=-1)
        for plane, shift, count in zip(
            places, np.diff(positions, axis=0), np.rint(gaps / step).astype(int), strict=False
        )
        for n in range(1, count)
    ]
    return planes + omitted


def _estimate_step(gaps: Floats, plane: Plane, found: Segmentation) -> float:
    """Return the distance between the slices that the segmentation was drawn on."""
    # Slices thinner than their spacing are ruled out if there are too few sources for them.
    needed = gaps.sum() / (plane.thickness or np.inf) + 1
    is_spaced = len(gaps) > 1 and len(gaps) < found.sources < round(needed)
    for step in filter(None, (found.step, plane.thickness * (not is_spaced), gaps.min())):
        counts = np.rint(gaps / step).clip(1)
        # The stated step may have few digits, so the gaps refine it.
        exact = float(gaps.sum() / counts.sum())
        # If the sources include slices without frames, they are all of the slices.
        if len(gaps) + 1 < found.sources < counts.sum() + 1:
            continue
        if (
            np.abs(gaps / exact - counts).max() <= _GRID_TOLERANCE
            and abs(exact / step - 1) < _STEP_TOLERANCE
        ):
            return exact
    is_whole = found.sources == len(gaps) + 1
    return (
        np.inf if is_whole else max(float(np.quantile(gaps, 0.5, method="lower")), plane.thickness)
    )


def arrange_segments(stack: Stack, found: Segmentation) -> VolumeLayout:
    """Segments share one volume of labels, unless they may overlap or are fractions."""
    numbers = [segment.number for segment in found.segments]
    drawn = [
        [_scale_to_segment(plane, found) for plane in place if plane.frame >= 0]
        for place in stack.places
    ]
    numbers = sorted({*numbers, *(plane.segment for place in drawn for plane in place)})
    may_overlap = found.overlap != "NO" and any(
        len({plane.segment for plane in place}) > 1 for place in drawn
    )
    is_split = len(numbers) > 1 and {"BINARY": may_overlap, "FRACTIONAL": True}.get(found.kind)
    ranked = [list(_number_repeats(place)) for place in drawn]
    count = 1 + max(rank for place in ranked for rank, _ in place)
    cells: dict[tuple[int, int, int], list[Plane]] = {
        key: []
        for key in itertools.product(numbers if is_split else [0], range(count), range(len(drawn)))
    }
    for k, place in enumerate(ranked):
        for rank, plane in place:
            cells[plane.segment if is_split else 0, rank, k].append(plane)
    names = {segment.number: segment.name for segment in found.segments}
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


def _scale_to_segment(plane: Plane, found: Segmentation) -> Plane:
    """Scale a frame's stored values to its segment's number, or to fractions of 1."""
    number = plane.segment or (found.segments[0].number if found.segments else 1)
    slope = {"BINARY": number, "FRACTIONAL": 1 / found.maximum}.get(found.kind, 1)
    return plane._replace(segment=number, values=plane.values._replace(rescale=(slope, 0.0)))


def _number_repeats(place: list[Plane]) -> Iterator[tuple[int, Plane]]:
    """Yield each frame with the number of earlier ones of its segment in this place."""
    seen = Counter[int]()
    for plane in sorted(place, key=lambda plane: plane.moment):
        yield seen[plane.segment], plane
        seen[plane.segment] += 1


def choose_segment_dtype(found: Segmentation, planes: list[Plane]) -> np.dtype[Any]:
    if found.kind == "BINARY":
        numbers = [*(plane.segment for plane in planes), *(number for number, *_ in found.segments)]
        return np.min_scalar_type(max(numbers))
    if found.kind == "FRACTIONAL":
        return np.dtype(np.float32)
    return np.result_type(planes[0].pixels.dtype, np.min_scalar_type(found.background))
