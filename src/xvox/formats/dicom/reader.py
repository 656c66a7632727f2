"""The reader contract for DICOM."""

from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import xarray as xr

from xvox.errors import warn
from xvox.formats.contract import ImageDescriptor, ImageSelectionError
from xvox.formats.dicom.anatomy import GUESSED_DIRECTION, frame_of
from xvox.formats.dicom.attributes import describe_values
from xvox.formats.dicom.header import NOT_DICOM, Header, listed_in_index, quietly, read_header
from xvox.formats.dicom.segmentation import dtype_of, label_table, layout_of, with_omitted_slices
from xvox.formats.dicom.series import Series, SeriesIndex, files_under, group_files, group_headers
from xvox.formats.dicom.source import PlaneSource
from xvox.formats.dicom.stack import Stack, normal_affine, stack_of
from xvox.formats.dicom.surveys import known_survey
from xvox.formats.dicom.volumes import VolumeLayout, volumes_of
from xvox.formats.registry import FORMATS, UnknownFormatError
from xvox.formats.reporting import derived_report
from xvox.geometry.affines import VOXEL_DIMS, as_affine
from xvox.model.frame import WorldFrame
from xvox.model.index import VoxelToWorldIndex
from xvox.model.labels import AxisCoordinates
from xvox.model.meaning import LABEL_MARK, MEASURED_MODALITIES, PADDING
from xvox.model.stored import StoredLevel, StoredPyramid
from xvox.orientation.report import OrientationReport
from xvox.storage.location import Location

_REMEDY = "Copy or export it again."
_MAX_LISTED = 40


def read(location: Location, image: str | None) -> ImageDescriptor:
    survey = _survey(location)
    series = _chosen(survey, image)
    stack, segmentation = _stack(series), series.header.segmentation
    if segmentation:
        found = layout_of(stack, segmentation)
    else:
        found = volumes_of(stack.places, "pose" if stack.has_poses else "k", series.header.modality)
    for pixels in {plane.pixels.syntax: plane.pixels for plane in series.planes}.values():
        pixels.require_decoder()
    for note in (*_left_out(survey, series, image), *stack.notes, *found.notes):
        warn(f"{location}: {note}")
    return _image(series, stack, found, _frame(series, stack, location))


def check_orientation(location: Location, image: str | None) -> OrientationReport:
    """RFC-4's suite calls i, j and k by the names x, y and z."""
    if not (location.is_folder or _is_index(location)):
        header = _header(location)
        if header.cosines and not header.planes:
            frame = frame_of(header, str(location), "mm", is_oriented=True)
            return derived_report(normal_affine(header.cosines), frame, "zyx")
    series = _chosen(_survey(location), image)
    stack = _stack(series)
    affine = stack.affines.reshape(-1, 4, 4)[0]
    return derived_report(affine, _frame(series, stack, location), "zyx")


def list_images(location: Location) -> dict[str, str]:
    return {name: series.describe() for name, series in _survey(location).images.items()}


def _is_index(location: Location) -> bool:
    return location.name.upper() == "DICOMDIR"


def _header(location: Location) -> Header:
    try:
        with quietly():
            return read_header(location)
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"{error}. A remote folder cannot be listed: give its DICOMDIR, or download it."
        ) from error


def _survey(location: Location) -> SeriesIndex:
    if known := known_survey(location):
        return known
    if location.is_folder:
        return group_files(files_under(location))
    if _is_index(location):
        # Copying from a disc changes the case of names, so a local index is not relied on.
        local = location.is_local
        return group_files(files_under(location.parent) if local else listed_in_index(location))
    header = _header(location)
    if not header.planes:
        empty = "it is DICOM, but no image" if header.series else NOT_DICOM
        remedy = _REMEDY if header.fault else "Open an image, or the folder that holds the series."
        raise ValueError(f"{header.fault or empty}. {remedy}")
    return group_headers([header])


def _chosen(survey: SeriesIndex, image: str | None) -> Series:
    images = survey.images
    if not images and survey.unreadable:
        raise ValueError(f"{_faults(survey.unreadable)} {_REMEDY}")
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
            f"it holds {len(images)} DICOM images; {cause}: {_listing(images)}."
        )
    if found[0].damaged:
        raise ValueError(f"{_faults(found[0].damaged)} {_REMEDY} Or move it away, to leave a gap.")
    return found[0]


def _listing(images: dict[str, Series]) -> str:
    listed = [f"{name!r} ({images[name].describe()})" for name in list(images)[:_MAX_LISTED]]
    return "; ".join([*listed, *["..."] * (len(images) > _MAX_LISTED)])


def _faults(headers: list[Header]) -> str:
    others = f" So it is with {len(headers) - 1} more." * (len(headers) > 1)
    return f"{headers[0].location} is unusable: {headers[0].fault}.{others}"


def _left_out(survey: SeriesIndex, series: Series, image: str | None) -> Iterator[str]:
    if survey.unreadable:
        yield f"{_faults(survey.unreadable)} Such files are left out, and may be of this series."
    if series.copies:
        yield f"{len(series.copies)} files repeat others, as {series.copies[0]} does; left out."
    lone = {
        name: one
        for name, one in survey.images.items()
        if one.is_lone_plane and not one.header.is_localizer
        if one.header.series == series.header.series
    }
    if lone and str(image) not in survey.images:
        yield f"single slices on other grids are left out; image= opens them: {_listing(lone)}."
    if series.has_several_worlds:
        yield (
            "each file has a FrameOfReferenceUID or StudyInstanceUID of its own, as after some "
            "anonymisers. Their positions are taken to be in one frame; check that they are."
        )
    if series.planes[0].is_guessed:
        yield GUESSED_DIRECTION.message


def _stack(series: Series) -> Stack:
    segmentation, planes = series.header.segmentation, series.planes
    return stack_of(with_omitted_slices(planes, segmentation) if segmentation else planes)


def _frame(series: Series, stack: Stack, location: Location) -> WorldFrame:
    first = series.planes[0]
    units = "mm" if first.spacing else None
    is_oriented = stack.is_oriented and first.has_anatomy
    return frame_of(series.header, str(location), units, is_oriented, first.is_guessed)


def _image(series: Series, stack: Stack, found: VolumeLayout, frame: WorldFrame) -> ImageDescriptor:
    poses = {"pose": len(stack.places)} if stack.has_poses else {}
    sizes = found.sizes | poses | {"k": len(stack.labels)}
    modality, segmentation = series.header.modality, series.header.segmentation
    filling = (
        (dtype_of(segmentation, series.planes), segmentation.background) if segmentation else ()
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
        attrs[LABEL_MARK] = label_table(segmentation)
        attrs |= {PADDING: [segmentation.background] * 2} if segmentation.background else {}
    # Folders and files are often named after the patient, so the array is not named after them.
    name, is_measured = modality or None, modality in MEASURED_MODALITIES and not segmentation
    return ImageDescriptor(pyramid, dims, frame, coords, name, {}, attrs, index, is_measured)
