"""The reader contract for DICOM.
The voxels of a series, decoded a frame at a time and rescaled.
"""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from xvox.concurrency.cancellation import for_each
from xvox.containers.checks import reading_voxels
from xvox.errors import warn
from xvox.formats.base import ImageDescriptor, ImageSelectionError, Reader, derived_report
from xvox.formats.medical.dicom.header import (
    GUESSED_DIRECTION,
    NOT_DICOM,
    Header,
    describe_values,
    ignore_warnings,
    make_world_frame,
    read_dicomdir,
    read_header,
)
from xvox.formats.medical.dicom.pixels import Pixels
from xvox.formats.medical.dicom.planes import Plane
from xvox.formats.medical.dicom.segmentation import (
    add_omitted_slices,
    arrange_segments,
    choose_segment_dtype,
    make_label_table,
)
from xvox.formats.medical.dicom.series import (
    Series,
    SeriesIndex,
    get_current_index,
    group_files,
    group_headers,
    list_files,
)
from xvox.formats.medical.dicom.stack import Stack, make_direction_affine, make_stack
from xvox.formats.medical.dicom.volumes import VolumeLayout, arrange_volumes
from xvox.formats.registry import FORMATS, UnknownFormatError
from xvox.geometry.affines import VOXEL_DIMS, as_affine
from xvox.model.frame import WorldFrame
from xvox.model.index import VoxelToWorldIndex
from xvox.model.indexing import AxisCoordinates
from xvox.model.meaning import LABEL_MARK, MEASURED_MODALITIES, PADDING
from xvox.multiscale.chunks import shape_of
from xvox.multiscale.dask_array import StoredLevel, StoredPyramid
from xvox.orientation.report import OrientationReport
from xvox.storage.location import Location

_REMEDY = "Copy or export it again."
_MAX_LISTED = 40


def read(location: Location, image: str | None) -> ImageDescriptor:
    survey = _index_series(location)
    series = _select_series(survey, image)
    stack, segmentation = _stack_series(series), series.header.segmentation
    if segmentation:
        found = arrange_segments(stack, segmentation)
    else:
        found = arrange_volumes(
            stack.places, "pose" if stack.has_poses else "k", series.header.modality
        )
    for pixels in {plane.pixels.syntax: plane.pixels for plane in series.planes}.values():
        pixels.require_decoder()
    for note in (*_list_notes(survey, series, image), *stack.notes, *found.notes):
        warn(f"{location}: {note}")
    return _make_descriptor(series, stack, found, _make_frame(series, stack, location))


def check_orientation(location: Location, image: str | None) -> OrientationReport:
    """RFC-4's suite calls i, j and k by the names x, y and z."""
    if not (location.is_folder or _is_dicomdir(location)):
        header = _read_lone_header(location)
        if header.cosines and not header.planes:
            frame = make_world_frame(header, str(location), "mm", is_oriented=True)
            return derived_report(make_direction_affine(header.cosines), frame, "zyx")
    series = _select_series(_index_series(location), image)
    stack = _stack_series(series)
    affine = stack.affines.reshape(-1, 4, 4)[0]
    return derived_report(affine, _make_frame(series, stack, location), "zyx")


def list_images(location: Location) -> dict[str, str]:
    return {name: series.describe() for name, series in _index_series(location).images.items()}


def _is_dicomdir(location: Location) -> bool:
    return location.name.upper() == "DICOMDIR"


def _read_lone_header(location: Location) -> Header:
    try:
        with ignore_warnings():
            return read_header(location)
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"{error}. A remote folder cannot be listed: give its DICOMDIR, or download it."
        ) from error


def _index_series(location: Location) -> SeriesIndex:
    if known := get_current_index(location):
        return known
    if location.is_folder:
        return group_files(list_files(location))
    if _is_dicomdir(location):
        # Copying from a disc changes the case of names, so a local index is not relied on.
        local = location.is_local
        return group_files(list_files(location.parent) if local else read_dicomdir(location))
    header = _read_lone_header(location)
    if not header.planes:
        empty = "it is DICOM, but no image" if header.series else NOT_DICOM
        remedy = _REMEDY if header.fault else "Open an image, or the folder that holds the series."
        raise ValueError(f"{header.fault or empty}. {remedy}")
    return group_headers([header])


def _select_series(survey: SeriesIndex, image: str | None) -> Series:
    images = survey.images
    if not images and survey.unreadable:
        raise ValueError(f"{_format_faults(survey.unreadable)} {_REMEDY}")
    if not images:
        raise UnknownFormatError(
            f"it holds no volume of any known format ({', '.join(FORMATS)}): no DICOM image is "
            "in it or below it. To open a file of another format, give that file's own path."
        )
    named = [images[str(image)]] if str(image) in images else None
    pool = [one for one in images.values() if image in (None, one.header.series)]
    main = [one for one in pool if not (one.header.is_localizer or one.is_lone_plane)]
    if len(found := named or main or pool) != 1:
        cause = "choose one with image=" if found else "image= must be one of these"
        raise ImageSelectionError(
            f"it holds {len(images)} DICOM images; {cause}: {_format_images(images)}."
        )
    if found[0].damaged:
        raise ValueError(
            f"{_format_faults(found[0].damaged)} {_REMEDY} Or move it away, to leave a gap."
        )
    return found[0]


def _format_images(images: dict[str, Series]) -> str:
    listed = [f"{name!r} ({images[name].describe()})" for name in list(images)[:_MAX_LISTED]]
    return "; ".join([*listed, *["..."] * (len(images) > _MAX_LISTED)])


def _format_faults(headers: list[Header]) -> str:
    others = f" So it is with {len(headers) - 1} more." * (len(headers) > 1)
    return f"{headers[0].location} is unusable: {headers[0].fault}.{others}"


def _list_notes(survey: SeriesIndex, series: Series, image: str | None) -> Iterator[str]:
    if survey.unreadable:
        faults = _format_faults(survey.unreadable)
        yield f"{faults} Such files are left out, and may be of this series."
    if series.copies:
        yield f"{len(series.copies)} files repeat others, as {series.copies[0]} does; left out."
    lone = {
        name: one
        for name, one in survey.images.items()
        if one.is_lone_plane and not one.header.is_localizer
        if one.header.series == series.header.series
    }
    if lone and str(image) not in survey.images:
        names = _format_images(lone)
        yield f"single slices on other grids are left out; image= opens them: {names}."
    if series.has_several_worlds:
        yield (
            "each file has a FrameOfReferenceUID or StudyInstanceUID of its own, as after some "
            "anonymisers. Their positions are taken to be in one frame; check that they are."
        )
    if series.planes[0].is_guessed:
        yield GUESSED_DIRECTION.message


def _stack_series(series: Series) -> Stack:
    segmentation, planes = series.header.segmentation, series.planes
    return make_stack(add_omitted_slices(planes, segmentation) if segmentation else planes)


def _make_frame(series: Series, stack: Stack, location: Location) -> WorldFrame:
    first = series.planes[0]
    units = "mm" if first.spacing else None
    is_oriented = stack.is_oriented and first.has_anatomy
    return make_world_frame(series.header, str(location), units, is_oriented, first.is_guessed)


def _make_descriptor(
    series: Series, stack: Stack, found: VolumeLayout, frame: WorldFrame
) -> ImageDescriptor:
    poses = {"pose": len(stack.places)} if stack.has_poses else {}
    sizes = found.sizes | poses | {"k": len(stack.labels)}
    modality, segmentation = series.header.modality, series.header.segmentation
    filling = (
        (choose_segment_dtype(segmentation, series.planes), segmentation.background)
        if segmentation
        else ()
    )
    source = PlaneSource(found.cells, tuple(sizes.values()), len(found.sizes), *filling)
    dims, coords = (*sizes, "j", "i"), dict(found.coords)
    if poses and "time" in coords:
        coords["time"] = coords["time"].set_dims({"time": sizes["time"], **poses}).copy()
    middle = (found.cells[len(stack.places) // 2] or series.planes)[0]
    if is_colored := middle.pixels.channels > 1:
        dims, coords["channel"] = ("channel", *dims), xr.Variable("channel", list("RGB"))
    affines = as_affine(stack.affines, "the matrix of its slices")
    level = StoredLevel(source, affines.reshape(-1, 4, 4)[0])
    window = None if is_colored or segmentation else middle.values.window
    pyramid = StoredPyramid((level,), windows=(window,))
    along = dict(zip(VOXEL_DIMS, (stack.labels, *map(np.arange, middle.shape)), strict=True))
    along = {dim: np.arange(size) for dim, size in poses.items()} | along
    index = VoxelToWorldIndex(
        affines, {dim: AxisCoordinates.along(dim, along[dim]) for dim in along}, frame
    )
    attrs: dict[Hashable, Any] = {"modality": modality} if modality else {}
    if not segmentation:
        keys = series.header.bids_keys
        attrs |= describe_values(series.planes, keys, source.dtype, "time" in sizes)
    elif segmentation.kind != "FRACTIONAL":
        attrs[LABEL_MARK] = make_label_table(segmentation)
        attrs |= {PADDING: [segmentation.background] * 2} if segmentation.background else {}
    # Folders and files are often named after the patient, so the array is not named after them.
    name, is_measured = modality or None, modality in MEASURED_MODALITIES and not segmentation
    return ImageDescriptor(pyramid, dims, frame, coords, name, {}, attrs, index, is_measured)


class _PlaneRef(NamedTuple):
    file: int
    frame: int
    corner: tuple[int, int]
    rescale: tuple[float, float]


class PlaneSource:
    """``cells`` are in C order over ``outer``, and hold one plane each. Colours add a first axis.

    In a segmentation a cell holds any number of planes, and is ``background`` without one.
    """

    def __init__(
        self,
        cells: list[list[Plane]],
        outer: tuple[int, ...],
        slice_axis: int,
        dtype: np.dtype[Any] | None = None,
        background: int = 0,
    ) -> None:
        planes = [plane for cell in cells for plane in cell]
        files = {id(plane.pixels): plane.pixels for plane in planes}
        numbers = {key: n for n, key in enumerate(files)}
        self._files, self._outer, self._background = list(files.values()), outer, background
        self._cells = [
            tuple(
                _PlaneRef(
                    numbers[id(plane.pixels)], plane.frame, plane.corner, plane.values.rescale
                )
                for plane in cell
            )
            for cell in cells
        ]
        first = planes[0]
        self._colors = (3,) * (first.pixels.channels > 1)
        self.shape = (*self._colors, *outer, *first.shape)
        self.dtype = _choose_dtype(planes) if dtype is None else dtype
        is_tiled = first.shape != (first.pixels.rows, first.pixels.columns)
        along = [size if is_tiled and axis == slice_axis else 1 for axis, size in enumerate(outer)]
        self.chunks = (*self._colors, *along, *first.shape)

    def read(self, box: tuple[slice, ...]) -> NDArray[Any]:
        values = np.empty(shape_of(box, self.shape), self.dtype)
        colors, outer = box[: len(self._colors)], box[len(self._colors) : -2]
        wanted: dict[int, dict[int, list[Any]]] = defaultdict(lambda: defaultdict(list))
        numbers = np.arange(len(self._cells)).reshape(self._outer)[outer]
        for place, number in np.ndenumerate(numbers):
            cell, target = self._cells[number], values[(*(slice(None),) * len(colors), *place)]
            if len(cell) != 1:
                target[...] = self._background
            for slot in cell:
                wanted[slot.file][slot.frame].append((slot, target, len(cell) > 1))

        def read_file(number: int) -> None:
            file, frames = self._files[number], wanted[number]
            with reading_voxels(file.location):
                for frame, targets in zip(file.decode(frames), frames.values(), strict=True):
                    for slot, target, is_shared in targets:
                        part = self._tile(frame, slot)[(*colors, *box[-2:])]
                        (_paint_segment if is_shared else _rescale)(
                            part, slot.rescale, target, file
                        )

        for_each(read_file, list(wanted), self._files[0].location.transport.threads)
        return values

    def _tile(self, frame: NDArray[Any], slot: _PlaneRef) -> NDArray[Any]:
        (top, left), (rows, columns) = slot.corner, self.shape[-2:]
        tile = frame[top : top + rows, left : left + columns]
        return np.moveaxis(tile, -1, 0) if self._colors else tile


def _paint_segment(
    stored: NDArray[Any], rescale: tuple[float, float], target: NDArray[Any], file: Pixels
) -> None:
    """Add one segment to a slice of labels. Its number is its slope."""
    inside = stored != 0
    if (held := target[inside]).any():
        warn(
            f"{file.location} says that its segments do not overlap, but some do. The higher "
            "number is kept. Set its SegmentsOverlap to YES to open each segment whole."
        )
    target[inside] = np.maximum(held, int(rescale[0]))


def _rescale(
    stored: NDArray[Any], rescale: tuple[float, float], target: NDArray[Any], file: Pixels
) -> None:
    slope, intercept = rescale
    if target.dtype.kind == "f":
        target[...] = stored if rescale == (1, 0) else stored * np.float64(slope) + intercept
        return
    if file.is_compressed or file.table_bits:
        # Such data may have more bits than its header says, and must not wrap around.
        ends = [int(end) * int(slope) + int(intercept) for end in (stored.min(), stored.max())]
        if min(ends) < np.iinfo(target.dtype).min or max(ends) > np.iinfo(target.dtype).max:
            raise ValueError("its values have more bits than its header says")
    target[...] = stored
    if slope != 1:
        target *= int(slope)
    if intercept:
        target += int(intercept)


def _choose_dtype(planes: list[Plane]) -> np.dtype[Any]:
    """The stored type if nothing is rescaled, else the smallest that holds every result."""
    kinds = {(plane.pixels.dtype, plane.pixels.limits, plane.values.rescale) for plane in planes}
    stored = np.result_type(*{dtype for dtype, _, _ in kinds})
    if all(rescale == (1, 0) for _, _, rescale in kinds):
        return stored
    factors = [float(factor) for _, _, rescale in kinds for factor in rescale]
    ends = [end * slope + intercept for _, limits, (slope, intercept) in kinds for end in limits]
    if stored.kind != "f" and all(factor.is_integer() for factor in factors):
        for dtype in map(np.dtype, ("i2", "i4", "i8")):
            if all(np.iinfo(dtype).min <= one <= np.iinfo(dtype).max for one in [*ends, *factors]):
                return dtype
    fits = max(map(abs, itertools.chain(ends, factors))) < 1e38
    return np.result_type(stored, np.float32 if fits else np.float64)


READER = Reader(read, check_orientation, list_images)
