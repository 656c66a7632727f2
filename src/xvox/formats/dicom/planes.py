"""The planes of one file: where each lies, and what tells it from others in the same place."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from pydicom.dataset import Dataset

from xvox.formats.dicom.pixels import Pixels
from xvox.formats.dicom.tags import Numbers, Tags
from xvox.geometry.affines import Floats
from xvox.geometry.window import Window

# The functional groups whose elements stand for top-level ones.
_GROUPS = (
    *("PlanePositionSequence", "PlaneOrientationSequence", "PixelMeasuresSequence"),
    *("PixelValueTransformationSequence", "FrameVOILUTSequence", "FrameContentSequence"),
    *("MRImageFrameTypeSequence", "CTImageFrameTypeSequence", "MREchoSequence"),
    *("MRTimingAndRelatedParametersSequence", "MRDiffusionSequence"),
    *("DiffusionGradientDirectionSequence", "CardiacSynchronizationSequence"),
    *("SegmentIdentificationSequence", "MRModifierSequence"),
)
_SKEW = 0.02  # how far direction cosines may be from unit length and a right angle


class Moment(NamedTuple):
    """Sorts the planes of one place as they were acquired. What is not recorded is 0."""

    temporal: float
    acquisition: float
    trigger: float  # ms
    clock: float  # s since midnight
    reference: float  # ms from the start of a PET series
    indices: Numbers
    instance: float
    frame: int


class Contrast(NamedTuple):
    type: tuple[str, ...]
    echo: float  # ms
    inversion: float  # ms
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
    rescale: tuple[float, float]
    window: Window | None
    moment: Moment
    contrast: Contrast
    period: float  # s between volumes
    sense: int = 1
    is_guessed: bool = False

    @property
    def is_placed(self) -> bool:
        return bool(self.position and self.cosines and self.spacing)

    def moved(self, shift: Floats) -> "Plane":
        return self._replace(position=tuple((self.position + shift).tolist()))


def axes_of(cosines: Numbers) -> Floats:
    """Rows are the unit directions of the normal, of j and of i."""
    along_row, along_column = np.reshape(cosines, (2, 3))
    axes = np.array([np.cross(along_row, along_column), along_column, along_row])
    unit: Floats = axes / np.linalg.norm(axes, axis=1, keepdims=True)
    return unit


def planes_of(tags: Tags, pixels: Pixels) -> list[Plane]:
    shared = _with_groups(tags.items("SharedFunctionalGroupsSequence")[:1], tags)
    if each := tags.items("PerFrameFunctionalGroupsSequence"):
        if len(each) != pixels.frames:
            raise ValueError(f"it has {pixels.frames} frames, but describes {len(each)}")
        return [_plane(_with_groups([one], shared), pixels, n) for n, one in enumerate(each)]
    kind = tags.words("ImageType")
    if {"MOSAIC", "GRID"} & set(kind):
        from xvox.formats.dicom.mosaic import tiles_of

        return tiles_of(_plane(tags, pixels, 0), tags)
    if is_slices := any(word.startswith("RECON") for word in kind):
        shared = Tags(*tags.items("DetectorInformationSequence")[:1], under=shared)
    return list(_frames(_plane(shared, pixels, 0), shared, is_slices))


def _with_groups(items: list[Dataset], under: Tags) -> Tags:
    for item in items:
        groups = Tags(item)
        under = Tags(*(one for name in _GROUPS for one in groups.items(name)[:1]), under=under)
        under = Tags(*under.items("DiffusionGradientDirectionSequence")[:1], under=under)
    return under


def _frames(first: Plane, tags: Tags, is_slices: bool) -> Iterator[Plane]:
    """Frames that share one position tag: a dose grid, nuclear medicine, or a film."""
    count = first.pixels.frames
    if count == 1:
        yield first
        return
    offsets, guessed = _offsets(first, tags, is_slices) if first.is_placed else (None, False)
    slots = tags.numbers("TimeSlotVector", count) or (0,) * count
    # Frames follow each other at these intervals, the first of which is 0.
    times = np.cumsum(tags.hints("FrameTimeVector"))
    if tags.text("Modality") == "NM" and not is_slices:
        first = first._replace(thickness=0.0)
    for frame in range(count):
        trigger = float(times[frame]) if len(times) == count else frame * tags.hint("FrameTime")
        moment = first.moment._replace(temporal=slots[frame], trigger=trigger, frame=frame)
        plane = first._replace(frame=frame, moment=moment, is_guessed=guessed)
        yield plane if offsets is None else plane.moved(offsets[frame] * axes_of(first.cosines)[0])


def _offsets(first: Plane, tags: Tags, is_slices: bool) -> tuple[Floats | None, bool]:
    """Along the normal, and whether their direction is a guess."""
    count = first.pixels.frames
    if listed := tags.numbers("GridFrameOffsetVector", count):
        offsets, upward = np.subtract(listed, listed[0]), axes_of(first.cosines)[0, 2]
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


def cosines_of(tags: Tags) -> Numbers:
    cosines = tags.numbers("ImageOrientationPatient", 6)
    if not any(cosines):
        return ()
    row, column = cosines[:3], cosines[3:]
    skew = sum(a * b for a, b in zip(row, column, strict=True))
    if not max(abs(math.hypot(*row) - 1), abs(math.hypot(*column) - 1), abs(skew)) <= _SKEW:
        raise ValueError("its ImageOrientationPatient is not two unit vectors at a right angle")
    return cosines


def _plane(tags: Tags, pixels: Pixels, frame: int) -> Plane:
    spacing = tags.numbers("PixelSpacing", 2)
    if any(spacing) and not all(1e-9 < step < 1e9 for step in spacing):
        raise ValueError("its PixelSpacing is not two positive lengths")
    position = tags.numbers("ImagePositionPatient", 3)
    if max(map(abs, position), default=0) > 1e9:
        raise ValueError("its ImagePositionPatient is over 1000 km away")
    return Plane(
        pixels=pixels,
        frame=frame,
        corner=(0, 0),
        shape=(pixels.rows, pixels.columns),
        position=position,
        cosines=cosines_of(tags),
        spacing=spacing if any(spacing) else (),
        thickness=abs(tags.hint("SliceThickness") or tags.hint("SpacingBetweenSlices")),
        rescale=_rescale(tags, pixels),
        window=_window(tags),
        moment=_moment(tags, frame),
        contrast=_contrast(tags),
        period=tags.hint("RepetitionTime") / 1000 if _is_echo_planar(tags) else 0.0,
    )


def _is_echo_planar(tags: Tags) -> bool:
    """Only then is the repetition time that of a volume, and not of one line of it."""
    return "EP" in tags.words("ScanningSequence") or tags.text("EchoPlanarPulseSequence") == "YES"


def _rescale(tags: Tags, pixels: Pixels) -> tuple[float, float]:
    if pixels.channels > 1 or pixels.table_bits:
        return 1.0, 0.0
    if "DoseGridScaling" in tags:
        return tags.number("DoseGridScaling", 1), 0.0
    slope, intercept = tags.number("RescaleSlope", 1), tags.number("RescaleIntercept", 0)
    if not slope:
        raise ValueError("its RescaleSlope is 0, which would make all values the same")
    return slope, intercept


def _window(tags: Tags) -> Window | None:
    center, width = tags.hint("WindowCenter"), tags.hint("WindowWidth")
    if width > 1 and tags.text("VOILUTFunction") in ("", "LINEAR"):
        center, width = center - 0.5, width - 1
    return Window(center, width) if width > 0 and "WindowCenter" in tags else None


def _moment(tags: Tags, frame: int) -> Moment:
    return Moment(
        tags.hint("TemporalPositionIndex", "TemporalPositionIdentifier"),
        tags.hint("FrameAcquisitionNumber", "AcquisitionNumber"),
        tags.hint("NominalCardiacTriggerDelayTime", "TriggerTime"),
        _seconds(
            tags.text("FrameAcquisitionDateTime")[8:]
            or tags.text("AcquisitionTime")
            or tags.text("AcquisitionDateTime")[8:]
        ),
        tags.hint("FrameReferenceTime"),
        tags.hints("DimensionIndexValues") or tags.hints("ImageIndex"),
        tags.hint("InstanceNumber"),
        frame,
    )


def _seconds(time: str) -> float:
    found = re.match(r"(\d\d):?(\d\d):?(\d\d(\.\d+)?)", time)
    return 3600 * int(found[1]) + 60 * int(found[2]) + float(found[3]) if found else 0.0


def _contrast(tags: Tags) -> Contrast:
    kind = tags.words("FrameType" if "FrameType" in tags else "ImageType")
    parts = (tags.text("ComplexImageComponent"), str(tags.hint("ReferencedSegmentNumber")))
    weight = tags.hints("DiffusionBValue")[:1]
    return Contrast(
        (*kind, *parts),
        tags.hint("EffectiveEchoTime", "EchoTime"),
        tags.hint("InversionTimes", "InversionTime"),
        (*weight, *tags.hints("DiffusionGradientOrientation")) if weight else (),
        (tags.hint("FlipAngle"), tags.hint("KVP")),
    )
