"""Open a DICOM file, folder or DICOMDIR: select one image, and describe it as an array."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
import xarray as xr

from xvox.errors import warn
from xvox.formats.base import ImageDescriptor, ImageSelectionError, Reader, derive_report
from xvox.formats.medical.dicom import segmentation
from xvox.formats.medical.dicom.header import (
    NOT_DICOM,
    Header,
    ignore_warnings,
    read_dicomdir,
    read_header,
)
from xvox.formats.medical.dicom.planes import Plane
from xvox.formats.medical.dicom.series import (
    Series,
    SeriesIndex,
    get_current_index,
    group_files,
    group_headers,
    list_files,
)
from xvox.formats.medical.dicom.source import PlaneSource
from xvox.formats.medical.dicom.stack import Stack, make_direction_affine, make_stack
from xvox.formats.medical.dicom.volumes import VolumeLayout, arrange_volumes
from xvox.formats.medical.nifti.sidecar import convert_to_attrs
from xvox.formats.registry import FORMATS, UnknownFormatError
from xvox.geometry.affines import VOXEL_DIMS, as_affine
from xvox.model.extra_coordinates import PHOTOMETRIC
from xvox.model.frame import WorldFrame
from xvox.model.index import VoxelToWorldIndex
from xvox.model.indexing import AxisCoordinates
from xvox.model.meaning import LABEL_ATTRIBUTE, MEASURED_MODALITIES, PADDING
from xvox.multiscale.dask_array import StoredLevel, StoredPyramid
from xvox.orientation.report import Evidence, Finding, OrientationReport
from xvox.orientation.vocabulary import RAS, UNKNOWN, WorldTerms
from xvox.storage.location import Location

_REMEDY = "Copy or export it again."
_MAX_LISTED = 40
# These BIDS keys are set only if all planes agree. Times are in seconds.
_BIDS_SETTINGS: dict[str, Callable[[Plane], float]] = {
    "EchoTime": lambda plane: plane.contrast.echo / 1000,
    "InversionTime": lambda plane: plane.contrast.inversion / 1000,
    "FlipAngle": lambda plane: plane.contrast.settings[0],
    "RepetitionTime": lambda plane: plane.timing.repetition,
}

_TRUNK: WorldTerms = ("caudal-to-cranial", "dorsal-to-ventral", "left-to-right")
# The terms of a quadruped's body parts come from PS3.3 C.7.6.2.1.1.
# Which way y runs on a limb depends on the limb and on the part of it, so it is left unknown.
_REGIONS: dict[WorldTerms, str] = {
    ("caudal-to-rostral", *_TRUNK[1:]): "HEAD BRAIN SKULL JAW ORBIT EYE EAR NOSE FRONTALSINUS",
    _TRUNK: "NECK CHEST THORAX ABDOMEN PELVIS SPINE CSPINE TSPINE LSPINE TAIL WHOLEBODY HEART "
    "LUNG LIVER KIDNEY CHESTABDOMEN ABDOMENPELVIS CHESTABDPELVIS",
    ("distal-to-proximal", None, "left-to-right"): "EXTREMITY LEG ARM FORELIMB HINDLIMB HUMERUS "
    "ELBOW RADIUS RADIUSULNA CARPUS METACARPUS FEMUR KNEE STIFLE TIBIA TIBIAFIBULA TARSUS "
    "METATARSUS FOREFETLOCK HINDFETLOCK FOREFOOT HINDFOOT FOOT DIGIT",
}
_NO_ORIENTATION = (
    Finding("no-iop", None, "It has no ImageOrientationPatient that places its planes."),
    Finding(
        "orientation-absent",
        None,
        "The file does not say which way the body lies. If you know it, state it with "
        "da.vox.set_orientation.",
    ),
)
_NO_REGION = Finding(
    "orientation-assumed",
    None,
    "It is a quadruped, and BodyPartExamined names no known region, so the terms are those of "
    "the trunk. For a head or a limb, correct them with da.vox.set_orientation.",
)
_ESTIMATED = Finding(
    "orientation-assumed",
    None,
    "Its PatientFrameOfReferenceSource says that the patient's position was estimated. Check it "
    "against a landmark, and confirm it with da.vox.set_orientation.",
)
_GUESSED_DIRECTION = Finding(
    "orientation-assumed",
    None,
    "Its frames share one position, so they are assumed to follow the normal of the first. "
    "If they run the other way the image is mirrored; check it against a landmark.",
)


def read(location: Location, image: str | None) -> ImageDescriptor:
    index = _index_series(location)
    series = _select_series(index, image)
    stack = _stack_series(series)
    if series.header.segmentation:
        layout = segmentation.arrange_segments(stack, series.header.segmentation)
    else:
        slice_dim = "pose" if stack.has_poses else "k"
        layout = arrange_volumes(stack.places, slice_dim, series.header.modality)
    for pixels in {plane.pixels.syntax: plane.pixels for plane in series.planes}.values():
        pixels.require_decoder()
    for note in (*_list_notes(index, series, image), *stack.notes, *layout.notes):
        warn(f"{location}: {note}")
    return _make_descriptor(series, stack, layout, _make_frame(series, stack, location))


def check_orientation(location: Location, image: str | None) -> OrientationReport:
    """Report on the axes i, j and k as x, y and z, as RFC-4's conformance suite names them."""
    if not (location.is_folder or _is_dicomdir(location)):
        header = _read_single_header(location)
        if header.cosines and not header.planes:
            frame = _make_world_frame(header, location, "mm", is_oriented=True)
            return derive_report(make_direction_affine(header.cosines), frame, "zyx")
    series = _select_series(_index_series(location), image)
    stack = _stack_series(series)
    affine = stack.affines.reshape(-1, 4, 4)[0]
    return derive_report(affine, _make_frame(series, stack, location), "zyx")


def list_images(location: Location) -> dict[str, str]:
    return {name: series.describe() for name, series in _index_series(location).images.items()}


def _is_dicomdir(location: Location) -> bool:
    return location.name.upper() == "DICOMDIR"


def _read_single_header(location: Location) -> Header:
    try:
        with ignore_warnings():
            return read_header(location)
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"{error}. A folder cannot be listed over HTTP: give its DICOMDIR, or download it."
        ) from error


def _index_series(location: Location) -> SeriesIndex:
    if known := get_current_index(location):
        return known
    if location.is_folder:
        return group_files(list_files(location))
    if _is_dicomdir(location):
        # Copying from a disc changes the case of names, so a local DICOMDIR is not trusted.
        local = location.is_local
        return group_files(list_files(location.parent) if local else read_dicomdir(location))
    header = _read_single_header(location)
    if not header.planes:
        empty = "it is DICOM, but no image" if header.series else NOT_DICOM
        remedy = _REMEDY if header.fault else "Open an image, or the folder that holds the series."
        raise ValueError(f"{header.fault or empty}. {remedy}")
    return group_headers([header])


def _select_series(index: SeriesIndex, image: str | None) -> Series:
    images = index.images
    if not images and index.unreadable:
        raise ValueError(f"{_format_faults(index.unreadable)} {_REMEDY}")
    if not images:
        raise UnknownFormatError(
            f"it holds no volume of any known format ({', '.join(FORMATS)}): no DICOM image is "
            "in it or below it. To open a file of another format, give that file's own path."
        )
    named = [images[str(image)]] if str(image) in images else None
    matching = [item for item in images.values() if image in (None, item.header.series)]
    main = [item for item in matching if not (item.header.is_localizer or item.is_stray_slice)]
    if len(found := named or main or matching) != 1:
        cause = "choose one with image=" if found else "image= must be one of these"
        listed = _format_images(images)
        raise ImageSelectionError(f"it holds {len(images)} DICOM images; {cause}: {listed}.")
    if found[0].damaged:
        faults = _format_faults(found[0].damaged)
        raise ValueError(f"{faults} {_REMEDY} Or move it away, to leave a gap.")
    return found[0]


def _format_images(images: dict[str, Series]) -> str:
    listed = [f"{name!r} ({images[name].describe()})" for name in list(images)[:_MAX_LISTED]]
    return "; ".join(listed) + ("; ..." if len(images) > _MAX_LISTED else "")


def _format_faults(headers: list[Header]) -> str:
    others = f" The same goes for {len(headers) - 1} more." if len(headers) > 1 else ""
    return f"{headers[0].location} is unusable: {headers[0].fault}.{others}"


def _list_notes(index: SeriesIndex, series: Series, image: str | None) -> Iterator[str]:
    if index.unreadable:
        faults = _format_faults(index.unreadable)
        yield f"{faults} Such files are left out, and may be of this series."
    if series.copies:
        yield f"{len(series.copies)} files repeat others, such as {series.copies[0]}; left out."
    lone = {
        name: other
        for name, other in index.images.items()
        if other.is_stray_slice and not other.header.is_localizer
        if other.header.series == series.header.series
    }
    if lone and str(image) not in index.images:
        names = _format_images(lone)
        yield f"single slices on other grids are left out; image= opens them: {names}."
    if series.has_mixed_uids:
        yield (
            "each file has a FrameOfReferenceUID or StudyInstanceUID of its own, as after some "
            "anonymisers. Their positions are taken to be in one frame; check that they are."
        )
    if series.planes[0].is_guessed:
        yield _GUESSED_DIRECTION.message


def _stack_series(series: Series) -> Stack:
    seg = series.header.segmentation
    return make_stack(segmentation.add_omitted_slices(series.planes, seg) if seg else series.planes)


def _make_frame(series: Series, stack: Stack, location: Location) -> WorldFrame:
    first = series.planes[0]
    units = "mm" if first.spacing else None
    is_oriented = stack.is_oriented and first.has_anatomy
    return _make_world_frame(series.header, location, units, is_oriented, first.is_guessed)


def _make_world_frame(
    header: Header, source: Location, units: str | None, is_oriented: bool, is_guessed: bool = False
) -> WorldFrame:
    terms, findings = _get_world_terms(header) if is_oriented else (UNKNOWN, _NO_ORIENTATION)
    if is_guessed:
        findings += (_GUESSED_DIRECTION,)
    if is_oriented and header.is_estimated:
        findings += (_ESTIMATED,)
    return WorldFrame(units, terms, Evidence(str(source), "dicom", warnings=findings))


def _get_world_terms(header: Header) -> tuple[WorldTerms, tuple[Finding, ...]]:
    if not header.is_quadruped:
        return RAS, ()
    for terms, parts in _REGIONS.items():
        if header.body_part in parts.split():
            return terms, ()
    return _TRUNK, (_NO_REGION,)


def _make_descriptor(
    series: Series, stack: Stack, layout: VolumeLayout, frame: WorldFrame
) -> ImageDescriptor:
    modality = series.header.modality
    seg = series.header.segmentation
    poses = {"pose": len(stack.places)} if stack.has_poses else {}
    sizes = layout.sizes | poses | {"k": len(stack.labels)}
    filling = (segmentation.choose_dtype(seg, series.planes), seg.background) if seg else ()
    source = PlaneSource(layout.cells, tuple(sizes.values()), len(layout.sizes), *filling)
    dims = (*sizes, "j", "i")
    coords = dict(layout.coords)
    if poses and "time" in coords:
        coords["time"] = coords["time"].set_dims({"time": sizes["time"], **poses}).copy()
    middle = (layout.cells[len(stack.places) // 2] or series.planes)[0]
    if is_colored := middle.pixels.channels > 1:
        dims = ("channel", *dims)
        coords["channel"] = xr.Variable("channel", list("RGB"))
    affines = as_affine(stack.affines, "the matrix of its slices")
    window = None if is_colored or seg else middle.values.window
    pyramid = StoredPyramid((StoredLevel(source, affines.reshape(-1, 4, 4)[0]),), windows=(window,))
    labels = {dim: np.arange(size) for dim, size in poses.items()}
    labels |= zip(VOXEL_DIMS, (stack.labels, *map(np.arange, middle.shape)), strict=True)
    axes = {dim: AxisCoordinates.along(dim, values) for dim, values in labels.items()}
    index = VoxelToWorldIndex(affines, axes, frame)
    attrs: dict[Hashable, Any] = {"modality": modality} if modality else {}
    if not seg:
        attrs |= _make_attrs(series, source.dtype, "time" in sizes)
    elif seg.kind != "FRACTIONAL":
        attrs[LABEL_ATTRIBUTE] = segmentation.make_label_table(seg)
        attrs |= {PADDING: [seg.background] * 2} if seg.background else {}
    is_measured = modality in MEASURED_MODALITIES and not seg
    name = modality or None  # and not the file's name, which often names the patient
    return ImageDescriptor(pyramid, dims, frame, coords, name, {}, attrs, index, is_measured)


def _make_attrs(series: Series, dtype: np.dtype[Any], has_time: bool) -> dict[Hashable, Any]:
    planes = series.planes
    keys = dict(series.header.bids_keys)
    for key, read in _BIDS_SETTINGS.items():
        if len(found := set(map(read, planes))) == 1 and min(found) > 0:
            keys[key] = round(found.pop(), 9)
    # In BIDS the repetition time of a time series is that of its volumes, which ``time`` holds.
    if has_time and (repetition := keys.pop("RepetitionTime", 0)) and not planes[0].timing.period:
        keys["RepetitionTimeExcitation"] = repetition
    attrs = convert_to_attrs(keys)
    if len(units := {plane.values.units for plane in planes}) == 1 and all(units):
        attrs["units"] = units.pop()
    stated = {(plane.values.padding, plane.values.rescale) for plane in planes}
    if ends := [end * slope + shift for padding, (slope, shift) in stated for end in padding]:
        # Round the ends as the voxels are rounded, so that they still compare equal in float32.
        rounded = dtype.type if dtype.kind == "f" else int
        attrs[PADDING] = [np.array(rounded(pick(ends))).item() for pick in (min, max)]
    if planes[0].pixels.photometric == "MONOCHROME1":
        attrs[PHOTOMETRIC] = "MONOCHROME1"
    return attrs


READER = Reader(read, check_orientation, list_images)
