"""The planes of one file: where each lies, and what tells it from others in the same place.
Siemens mosaics and United Imaging grids, which tile one frame with the slices of a volume.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from pydicom.dataset import Dataset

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
from xvox.formats.medical.dicom.tags import (
    PHILIPS_FRAME,
    PHILIPS_LABEL_TYPE,
    SIEMENS_SLICE_TIMES,
    UIH_TILES,
    Numbers,
    Tags,
    read_csa,
)
from xvox.geometry.affines import Floats

# The functional groups whose elements stand for top-level ones.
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
_ASL_CONTEXTS = {"LABEL": "label", "LBL": "label", "CONTROL": "control", "CTL": "control"} | {
    "M_ZERO_SCAN": "m0scan"
}
_COSINE_TOLERANCE = 0.02  # how far direction cosines may be from unit length and a right angle
_TISSUE_REGION, _CENTIMETRES = 1, 3  # codes of an ultrasound region

_CSA_NAMES = ("NumberOfImagesInMosaic", "SliceNormalVector", "MosaicRefAcqTimes")


class Contrast(NamedTuple):
    type: tuple[str, ...]
    echo: float  # ms
    inversion: float  # ms
    context: str  # of arterial spin labelling
    diffusion: Numbers  # the b-value, and then the direction
    settings: Numbers  # the flip angle and the tube voltage


class Plane(NamedTuple):
    """In LPS mm; what is not recorded is empty or 0. A ``sense`` of -1 stacks backwards."""

    pixels: Pixels
    frame: int
    corner: tuple[int, int]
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
    sense: int = 1
    is_guessed: bool = False

    @property
    def is_placed(self) -> bool:
        return bool(self.position and self.cosines and self.spacing)

    def moved(self, shift: Floats) -> "Plane":
        return self._replace(position=tuple((self.position + shift).tolist()))


def compute_axes(cosines: Numbers) -> Floats:
    """Rows are the unit directions of the normal, of j and of i."""
    along_row, along_column = np.reshape(cosines, (2, 3))
    axes = np.array([np.cross(along_row, along_column), along_column, along_row])
    unit: Floats = axes / np.linalg.norm(axes, axis=1, keepdims=True)
    return unit


def get_first_frame_tags(tags: Tags) -> Tags:
    """Return the file's elements, with the functional groups of its first frame over them."""
    sequences = ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence")
    return _overlay_groups([item for name in sequences for item in tags.items(name)[:1]], tags)


def read_planes(tags: Tags, pixels: Pixels) -> list[Plane]:
    shared = _overlay_groups(tags.items("SharedFunctionalGroupsSequence")[:1], tags)
    if each := tags.items("PerFrameFunctionalGroupsSequence"):
        if len(each) != pixels.frames:
            raise ValueError(f"it has {pixels.frames} frames, but describes {len(each)}")
        return [
            _read_plane(_overlay_groups([item], shared), pixels, n) for n, item in enumerate(each)
        ]
    kind = tags.words("ImageType")
    if {"MOSAIC", "GRID", "VFRAME"} & set(kind):
        return _unpack_tiles(_read_plane(tags, pixels, 0), tags)
    if is_slices := any(word.startswith("RECON") for word in kind):
        shared = Tags(*tags.items("DetectorInformationSequence")[:1], under=shared)
    return list(_split_frames(_read_plane(shared, pixels, 0), shared, is_slices))


def _overlay_groups(items: list[Dataset], under: Tags) -> Tags:
    for item in items:
        groups = Tags(item)
        own = [group for name in _FUNCTIONAL_GROUPS for group in groups.items(name)[:1]]
        under = Tags(item, *own, under=under)
        if inner := [group for name in _NESTED_GROUPS for group in under.items(name)[:1]]:
            under = Tags(*inner, under=under)
    return under


def _split_frames(first: Plane, tags: Tags, is_slices: bool) -> Iterator[Plane]:
    """Frames that share one position tag: a dose grid, nuclear medicine, or a film."""
    count = first.pixels.frames
    if count == 1:
        yield first
        return
    offsets, guessed = _read_offsets(first, tags, is_slices) if first.is_placed else (None, False)
    slots = tags.numbers("TimeSlotVector", count) or (0,) * count
    # Frames follow each other at these intervals, the first of which is 0.
    times = np.cumsum(tags.hints("FrameTimeVector"))
    if tags.text("Modality") == "NM" and not is_slices:
        first = first._replace(thickness=0.0)
    for frame in range(count):
        trigger = float(times[frame]) if len(times) == count else frame * tags.hint("FrameTime")
        moment = first.moment._replace(temporal=slots[frame], trigger=trigger, frame=frame)
        plane = first._replace(frame=frame, moment=moment, is_guessed=guessed)
        yield (
            plane
            if offsets is None
            else plane.moved(offsets[frame] * compute_axes(first.cosines)[0])
        )


def _read_offsets(first: Plane, tags: Tags, is_slices: bool) -> tuple[Floats | None, bool]:
    """Along the normal, and whether their direction is a guess."""
    count = first.pixels.frames
    if listed := tags.numbers("GridFrameOffsetVector", count):
        offsets, upward = np.subtract(listed, listed[0]), compute_axes(first.cosines)[0, 2]
        if listed[0] == 0:
            return offsets, False
        if abs(listed[0] - first.position[2]) < 0.01 and abs(upward) > 0.9999:
            return offsets * upward, False
        raise ValueError("its GridFrameOffsetVector starts neither at 0 nor at the image's z")
    step = tags.number("SpacingBetweenSlices", 0)
    if is_slices:
        numbers = np.array(tags.numbers("SliceVector", count) or range(1, count + 1))
        return (numbers - numbers[0]) * (step or first.thickness), not step
    if "FrameTime" in tags or "FrameTimeVector" in tags or tags.text("Modality") == "NM":
        return None, False
    step = step or first.thickness
    return np.arange(count) * step, bool(step)


def read_cosines(tags: Tags, keyword: str = "ImageOrientationPatient") -> Numbers:
    cosines = tags.numbers(keyword, 6)
    if not any(cosines):
        return ()
    row, column = cosines[:3], cosines[3:]
    skew = sum(a * b for a, b in zip(row, column, strict=True))
    if (
        not max(abs(math.hypot(*row) - 1), abs(math.hypot(*column) - 1), abs(skew))
        <= _COSINE_TOLERANCE
    ):
        raise ValueError(f"its {keyword} is not two unit vectors at a right angle")
    return cosines


def _read_plane(tags: Tags, pixels: Pixels, frame: int) -> Plane:
    spacing = tags.numbers("PixelSpacing", 2) or _read_region_spacing(tags)
    if any(spacing) and not all(1e-9 < step < 1e9 for step in spacing):
        raise ValueError("its PixelSpacing is not two positive lengths")
    position, cosines = tags.numbers("ImagePositionPatient", 3), read_cosines(tags)
    has_anatomy = bool(position and cosines) or "ImagePositionVolume" not in tags
    if not has_anatomy:
        position = _to_lps(tags.numbers("ImagePositionVolume", 3))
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
        thickness=abs(tags.hint("SliceThickness") or tags.hint("SpacingBetweenSlices")),
        values=read_values(tags, pixels),
        moment=read_moment(tags, frame),
        timing=read_timing(tags),
        contrast=_read_contrast(tags, diffusion),
        diffusion=diffusion,
        segment=int(tags.hint("ReferencedSegmentNumber")),
        has_anatomy=has_anatomy,
    )


def _to_lps(vectors: Numbers) -> Numbers:
    """Negate x and y, so that the step from LPS to RAS restores an ultrasound volume's own axes."""
    return tuple(part if n % 3 == 2 else -part for n, part in enumerate(vectors))


def _read_region_spacing(tags: Tags) -> Numbers:
    """Return an ultrasound picture's spacing, if all its regions of tissue have the same."""
    spacings = {
        (10 * region.hint("PhysicalDeltaY"), 10 * region.hint("PhysicalDeltaX"))
        for region in map(Tags, tags.items("SequenceOfUltrasoundRegions"))
        if region.hint("RegionSpatialFormat") == _TISSUE_REGION
        if region.hint("PhysicalUnitsXDirection") == _CENTIMETRES
        if region.hint("PhysicalUnitsYDirection") == _CENTIMETRES
    }
    return spacings.pop() if len(spacings) == 1 and min(min(spacings)) > 0 else ()


def _read_contrast(tags: Tags, diffusion: Diffusion) -> Contrast:
    kind = tags.words("FrameType" if "FrameType" in tags else "ImageType")
    context = tags.text("ASLContext") or tags.text(PHILIPS_LABEL_TYPE)
    if not context and "PERFUSION" in kind:
        context = tags.first(PHILIPS_FRAME).text(PHILIPS_LABEL_TYPE)
    return Contrast(
        (*kind, tags.text("ComplexImageComponent"), tags.text("DataType")),
        tags.hint("EffectiveEchoTime", "EchoTime"),
        tags.hint("InversionTimes", "InversionTime"),
        _ASL_CONTEXTS.get(context, ""),
        diffusion.stated,
        (tags.hint("FlipAngle"), tags.hint("KVP")),
    )


def _unpack_tiles(whole: Plane, tags: Tags) -> list[Plane]:
    is_grid = "VFRAME" in tags.words("ImageType") or UIH_TILES in tags
    return _unpack_grid(whole, tags) if is_grid else _unpack_mosaic(whole, tags)


def _unpack_grid(whole: Plane, tags: Tags) -> list[Plane]:
    items = tags.items(UIH_TILES)
    planes = [_read_plane(Tags(item, under=tags), whole.pixels, 0) for item in items]
    if not planes or not all("ImagePositionPatient" in Tags(item) for item in items):
        raise ValueError(
            "it is a United Imaging grid, but lacks the private sequence that says how its slices "
            "lie (anonymisers remove private tags)"
        )
    across = math.isqrt(len(planes) - 1) + 1
    return _assign_tiles(whole, planes, -(-len(planes) // across), across)


def _unpack_mosaic(whole: Plane, tags: Tags) -> list[Plane]:
    count, way, times = read_csa(tags, *_CSA_NAMES)
    step = abs(tags.number("SpacingBetweenSlices", 0))
    if not (count and way and len(way) == 3 and step and whole.is_placed):
        raise ValueError(
            "it is a mosaic, but lacks the Siemens CSA header or the positions that say how its "
            "slices lie (anonymisers remove private tags)"
        )
    if not 1 <= count[0] <= min(whole.shape) ** 2:
        raise ValueError(f"its mosaic of {whole.shape} pixels cannot hold {count[0]:g} equal tiles")
    slices, axes = int(count[0]), compute_axes(whole.cosines)
    if not abs(alignment := float(axes[0] @ way)) > 0.99:
        raise ValueError("its mosaic's SliceNormalVector contradicts ImageOrientationPatient")
    side = math.isqrt(slices - 1) + 1
    # The stated position is the corner of the whole frame, were it centred on the first slice.
    margins = np.multiply(whole.shape, (1 - 1 / side) / 2) * whole.spacing
    first = whole.moved(margins @ axes[1:])._replace(sense=round(alignment))
    planes = [first.moved(n * step * first.sense * axes[0]) for n in range(slices)]
    if len(times := times or tags.hints(SIEMENS_SLICE_TIMES)) == slices:
        planes = [
            plane._replace(timing=plane.timing._replace(delay=time / 1000))
            for plane, time in zip(planes, times, strict=True)
        ]
    return _assign_tiles(whole, planes, side, side)


def _assign_tiles(whole: Plane, planes: list[Plane], down: int, across: int) -> list[Plane]:
    """Give each plane its tile, row by row."""
    rows, columns = whole.shape[0] // down, whole.shape[1] // across
    if (rows * down, columns * across) != whole.shape or whole.pixels.frames > 1:
        raise ValueError(
            f"its mosaic of {whole.shape} pixels cannot hold {len(planes)} equal tiles"
        )
    return [
        plane._replace(shape=(rows, columns), corner=(n // across * rows, n % across * columns))
        for n, plane in enumerate(planes)
    ]
