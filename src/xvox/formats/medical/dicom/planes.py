"""Split a file into planes, which are 2-D images with a position, a time and a contrast.

A plane is a whole frame, or one tile of a Siemens mosaic or a United Imaging grid.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from pydicom.dataset import Dataset

from xvox.formats.medical.dicom import vendors
from xvox.formats.medical.dicom.acquisition import (
    Diffusion,
    Moment,
    Timing,
    ValueMapping,
    read_diffusion,
    read_moment,
    read_timing,
    read_values,
)
from xvox.formats.medical.dicom.pixels import Pixels
from xvox.formats.medical.dicom.tags import Numbers, Tags
from xvox.geometry.affines import Floats

# The functional groups whose elements override the top-level ones.
_FUNCTIONAL_GROUPS = (
    *("PlanePositionSequence", "PlaneOrientationSequence", "PixelMeasuresSequence"),
    *("PlanePositionVolumeSequence", "PlaneOrientationVolumeSequence", "ImageDataTypeSequence"),
    *("PixelValueTransformationSequence", "FrameVOILUTSequence", "FrameContentSequence"),
    *("MRImageFrameTypeSequence", "CTImageFrameTypeSequence", "MREchoSequence"),
    *("MRTimingAndRelatedParametersSequence", "MRDiffusionSequence", "MRModifierSequence"),
    *("MRArterialSpinLabelingSequence", "MRFOVGeometrySequence", "MRReceiveCoilSequence"),
    *("TemporalPositionSequence", "CardiacSynchronizationSequence"),
    "SegmentIdentificationSequence",
)
_NESTED_GROUPS = ("DiffusionGradientDirectionSequence", "DiffusionBMatrixSequence")
_ASL_CONTEXTS = {"LABEL": "label", "CONTROL": "control", "M_ZERO_SCAN": "m0scan"}
_ASL_CONTEXTS |= {"LBL": "label", "CTL": "control"}  # Philips' private spellings
_COSINE_TOLERANCE = 0.02  # how far direction cosines may be from unit length and a right angle
_TISSUE_REGION, _CENTIMETRES = 1, 3  # codes of an ultrasound region
_CSA_NAMES = ("NumberOfImagesInMosaic", "SliceNormalVector", "MosaicRefAcqTimes")
_BAD_TILES = "its mosaic of {} pixels cannot hold {} equal tiles"


class Contrast(NamedTuple):
    """The settings, other than time, that distinguish the planes at one position."""

    type: tuple[str, ...]
    echo: float  # ms
    inversion: float  # ms
    context: str  # of arterial spin labelling
    diffusion: Numbers  # the b-value, and then the direction
    settings: Numbers  # the flip angle and the tube voltage


class Plane(NamedTuple):
    """One 2-D image. Its geometry is in LPS and mm. Values that the file lacks are empty or 0."""

    pixels: Pixels
    frame: int
    corner: tuple[int, int]  # the row and column at which its tile starts in the frame
    shape: tuple[int, int]
    position: Numbers
    cosines: Numbers
    spacing: Numbers
    thickness: float
    values: ValueMapping
    moment: Moment
    timing: Timing
    contrast: Contrast
    diffusion: Diffusion
    segment: int
    has_anatomy: bool
    normal_sign: int = 1  # -1 if the slices are stacked against the normal
    is_guessed: bool = False  # whether the direction of the stack is assumed

    @property
    def is_placed(self) -> bool:
        return bool(self.position and self.cosines and self.spacing)

    def translate(self, shift: Floats) -> "Plane":
        return self._replace(position=tuple((self.position + shift).tolist()))


def compute_axes(cosines: Numbers) -> Floats:
    """Return the unit vectors of the normal, of j and of i, as the rows of a matrix."""
    along_row, along_column = np.reshape(cosines, (2, 3))
    axes = np.array([np.cross(along_row, along_column), along_column, along_row])
    unit: Floats = axes / np.linalg.norm(axes, axis=1, keepdims=True)
    return unit


def get_first_frame_tags(tags: Tags) -> Tags:
    """Return the file's elements, overridden by the functional groups of its first frame."""
    sequences = ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence")
    return _overlay_groups([item for name in sequences for item in tags.get_items(name)[:1]], tags)


def read_planes(tags: Tags, pixels: Pixels) -> list[Plane]:
    shared = _overlay_groups(tags.get_items("SharedFunctionalGroupsSequence")[:1], tags)
    if per_frame := tags.get_items("PerFrameFunctionalGroupsSequence"):
        if len(per_frame) != pixels.frames:
            raise ValueError(f"it has {pixels.frames} frames, but describes {len(per_frame)}")
        frames = (_overlay_groups([item], shared) for item in per_frame)
        return [_read_plane(frame, pixels, n) for n, frame in enumerate(frames)]
    image_type = tags.get_words("ImageType")
    if {"MOSAIC", "GRID", "VFRAME"} & set(image_type):
        unpack = (
            _unpack_grid if "VFRAME" in image_type or vendors.UIH_TILES in tags else _unpack_mosaic
        )
        return unpack(_read_plane(tags, pixels, 0), tags)
    if is_recon := any(word.startswith("RECON") for word in image_type):
        shared = Tags(*tags.get_items("DetectorInformationSequence")[:1], under=shared)
    return list(_split_frames(_read_plane(shared, pixels, 0), shared, is_recon))


def _overlay_groups(items: list[Dataset], under: Tags) -> Tags:
    for item in items:
        groups = Tags(item)
        own = [group for name in _FUNCTIONAL_GROUPS for group in groups.get_items(name)[:1]]
        under = Tags(item, *own, under=under)
        if inner := [group for name in _NESTED_GROUPS for group in under.get_items(name)[:1]]:
            under = Tags(*inner, under=under)
    return under


def _split_frames(first: Plane, tags: Tags, is_recon: bool) -> Iterator[Plane]:
    """Yield the frames that share a position tag, as in a dose grid, a SPECT or a cine loop."""
    count = first.pixels.frames
    if count == 1:
        yield first
        return
    offsets, guessed = _read_offsets(first, tags, is_recon) if first.is_placed else (None, False)
    slots = tags.get_numbers("TimeSlotVector", count) or (0,) * count
    # Frames follow each other at these intervals, the first of which is 0.
    times = np.cumsum(tags.try_numbers("FrameTimeVector"))
    if tags.get_text("Modality") == "NM" and not is_recon:
        first = first._replace(thickness=0.0)
    for frame in range(count):
        trigger = (
            float(times[frame]) if len(times) == count else frame * tags.try_number("FrameTime")
        )
        moment = first.moment._replace(temporal=slots[frame], trigger=trigger, frame=frame)
        plane = first._replace(frame=frame, moment=moment, is_guessed=guessed)
        if offsets is not None:
            plane = plane.translate(offsets[frame] * compute_axes(first.cosines)[0])
        yield plane


def _read_offsets(first: Plane, tags: Tags, is_recon: bool) -> tuple[Floats | None, bool]:
    """Return the frames' offsets along the normal, and whether their direction is a guess."""
    count = first.pixels.frames
    if listed := tags.get_numbers("GridFrameOffsetVector", count):
        offsets = np.subtract(listed, listed[0])
        upward = compute_axes(first.cosines)[0, 2]
        if listed[0] == 0:
            return offsets, False
        if abs(listed[0] - first.position[2]) < 0.01 and abs(upward) > 0.9999:
            return offsets * upward, False
        raise ValueError("its GridFrameOffsetVector starts neither at 0 nor at the image's z")
    step = tags.get_number("SpacingBetweenSlices", 0)
    if is_recon:
        numbers = np.array(tags.get_numbers("SliceVector", count) or range(1, count + 1))
        return (numbers - numbers[0]) * (step or first.thickness), not step
    if "FrameTime" in tags or "FrameTimeVector" in tags or tags.get_text("Modality") == "NM":
        return None, False
    step = step or first.thickness
    return np.arange(count) * step, bool(step)


def read_cosines(tags: Tags, keyword: str = "ImageOrientationPatient") -> Numbers:
    cosines = tags.get_numbers(keyword, 6)
    if not any(cosines):
        return ()
    row, column = cosines[:3], cosines[3:]
    skew = sum(a * b for a, b in zip(row, column, strict=True))
    error = max(abs(math.hypot(*row) - 1), abs(math.hypot(*column) - 1), abs(skew))
    if not error <= _COSINE_TOLERANCE:
        raise ValueError(f"its {keyword} is not two unit vectors at a right angle")
    return cosines


def _read_plane(tags: Tags, pixels: Pixels, frame: int) -> Plane:
    spacing = tags.get_numbers("PixelSpacing", 2) or _read_region_spacing(tags)
    if any(spacing) and not all(1e-9 < step < 1e9 for step in spacing):
        raise ValueError("its PixelSpacing is not two positive lengths")
    position = tags.get_numbers("ImagePositionPatient", 3)
    cosines = read_cosines(tags)
    has_anatomy = bool(position and cosines) or "ImagePositionVolume" not in tags
    if not has_anatomy:
        position = _to_lps(tags.get_numbers("ImagePositionVolume", 3))
        cosines = _to_lps(read_cosines(tags, "ImageOrientationVolume"))
    if max(map(abs, position), default=0) > 1e9:
        raise ValueError("its ImagePositionPatient is over 1000 km away")
    diffusion = read_diffusion(tags, cosines)
    return Plane(
        pixels=pixels,
        frame=frame,
        corner=(0, 0),
        shape=(pixels.rows, pixels.columns),
        position=position,
        cosines=cosines,
        spacing=spacing if any(spacing) else (),
        thickness=abs(tags.try_number("SliceThickness") or tags.try_number("SpacingBetweenSlices")),
        values=read_values(tags, pixels),
        moment=read_moment(tags, frame),
        timing=read_timing(tags),
        contrast=_read_contrast(tags, diffusion),
        diffusion=diffusion,
        segment=int(tags.try_number("ReferencedSegmentNumber")),
        has_anatomy=has_anatomy,
    )


def _to_lps(vectors: Numbers) -> Numbers:
    """Negate x and y, so that converting to RAS restores an ultrasound volume's own axes."""
    return tuple(part if n % 3 == 2 else -part for n, part in enumerate(vectors))


def _read_region_spacing(tags: Tags) -> Numbers:
    """Return an ultrasound image's pixel spacing, if all its tissue regions agree on it."""
    spacings = {
        (10 * region.try_number("PhysicalDeltaY"), 10 * region.try_number("PhysicalDeltaX"))
        for region in map(Tags, tags.get_items("SequenceOfUltrasoundRegions"))
        if region.try_number("RegionSpatialFormat") == _TISSUE_REGION
        if region.try_number("PhysicalUnitsXDirection") == _CENTIMETRES
        if region.try_number("PhysicalUnitsYDirection") == _CENTIMETRES
    }
    return spacings.pop() if len(spacings) == 1 and min(min(spacings)) > 0 else ()


def _read_contrast(tags: Tags, diffusion: Diffusion) -> Contrast:
    image_type = tags.get_words("FrameType" if "FrameType" in tags else "ImageType")
    context = tags.get_text("ASLContext") or tags.get_text(vendors.PHILIPS_LABEL_TYPE)
    if not context and "PERFUSION" in image_type:
        context = tags.get_first_item(vendors.PHILIPS_FRAME).get_text(vendors.PHILIPS_LABEL_TYPE)
    return Contrast(
        (*image_type, tags.get_text("ComplexImageComponent"), tags.get_text("DataType")),
        tags.try_number("EffectiveEchoTime", "EchoTime"),
        tags.try_number("InversionTimes", "InversionTime"),
        _ASL_CONTEXTS.get(context, ""),
        diffusion.stated,
        (tags.try_number("FlipAngle"), tags.try_number("KVP")),
    )


def _unpack_grid(mosaic: Plane, tags: Tags) -> list[Plane]:
    items = tags.get_items(vendors.UIH_TILES)
    planes = [_read_plane(Tags(item, under=tags), mosaic.pixels, 0) for item in items]
    if not planes or not all("ImagePositionPatient" in Tags(item) for item in items):
        raise ValueError(
            "it is a United Imaging grid, but lacks the private sequence that says how its slices "
            "lie (anonymisers remove private tags)"
        )
    across = math.isqrt(len(planes) - 1) + 1
    return _assign_tiles(mosaic, planes, -(-len(planes) // across), across)


def _unpack_mosaic(mosaic: Plane, tags: Tags) -> list[Plane]:
    count, normal, times = vendors.read_csa(tags, *_CSA_NAMES)
    step = abs(tags.get_number("SpacingBetweenSlices", 0))
    if not (count and normal and len(normal) == 3 and step and mosaic.is_placed):
        raise ValueError(
            "it is a mosaic, but lacks the Siemens CSA header or the positions that say how its "
            "slices lie (anonymisers remove private tags)"
        )
    if not 1 <= count[0] <= min(mosaic.shape) ** 2:
        raise ValueError(_BAD_TILES.format(mosaic.shape, f"{count[0]:g}"))
    slices = int(count[0])
    axes = compute_axes(mosaic.cosines)
    if not abs(alignment := float(axes[0] @ normal)) > 0.99:
        raise ValueError("its mosaic's SliceNormalVector contradicts ImageOrientationPatient")
    side = math.isqrt(slices - 1) + 1
    # The stated position is where the frame's corner would be if centred on the first slice.
    margins = np.multiply(mosaic.shape, (1 - 1 / side) / 2) * mosaic.spacing
    first = mosaic.translate(margins @ axes[1:])._replace(normal_sign=round(alignment))
    planes = [first.translate(n * step * first.normal_sign * axes[0]) for n in range(slices)]
    if len(times := times or tags.try_numbers(vendors.SIEMENS_SLICE_TIMES)) == slices:
        planes = [
            plane._replace(timing=plane.timing._replace(delay=time / 1000))
            for plane, time in zip(planes, times, strict=True)
        ]
    return _assign_tiles(mosaic, planes, side, side)


def _assign_tiles(mosaic: Plane, planes: list[Plane], down: int, across: int) -> list[Plane]:
    """Give each plane its tile, row by row."""
    rows, columns = mosaic.shape[0] // down, mosaic.shape[1] // across
    if (rows * down, columns * across) != mosaic.shape or mosaic.pixels.frames > 1:
        raise ValueError(_BAD_TILES.format(mosaic.shape, len(planes)))
    return [
        plane._replace(shape=(rows, columns), corner=(n // across * rows, n % across * columns))
        for n, plane in enumerate(planes)
    ]
