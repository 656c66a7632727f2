"""When a plane was acquired, as far as its own tags say.
A plane's b-value and gradient direction, from standard tags or from its maker's own.
What a plane's stored numbers stand for: their scaling, unit, padding and window.
"""

import contextlib
import datetime
import math
import re
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from pydicom import uid

from xvox.formats.medical.dicom.pixels import Pixels
from xvox.formats.medical.dicom.tags import (
    GE_B_VALUE,
    GE_GRADIENT,
    GE_GROUP_DELAY,
    GE_MULTIBAND,
    GE_PROTOCOL,
    GE_TIMER,
    PHILIPS_B_VALUE,
    PHILIPS_DIRECTIONALITY,
    PHILIPS_GRADIENT,
    PHILIPS_TECHNIQUE,
    SIEMENS_B_MATRIX,
    SIEMENS_B_VALUE,
    SIEMENS_DIRECTIONALITY,
    SIEMENS_GRADIENT,
    UIH_B_VALUE,
    UIH_GRADIENT,
    Key,
    Numbers,
    Tags,
    read_csa,
)
from xvox.geometry.window import Window

SECOND = 10**6  # on the clock
DAY = 86400 * SECOND

_TIME = re.compile(r"(\d\d)(?::?(\d\d)(?::?(\d\d(?:\.\d*)?))?)?(?:([+-]\d\d)(\d\d))?")
_MIN_VOLUME_SECONDS = 0.25  # s
_MAX_PROTOCOL_BYTES = 2**16

_B_VALUES: tuple[Key, ...] = (
    *("DiffusionBValue", SIEMENS_B_VALUE, PHILIPS_B_VALUE),
    *(GE_B_VALUE, UIH_B_VALUE),
)
_DIRECTIONALITIES: tuple[Key, ...] = (
    "DiffusionDirectionality",
    SIEMENS_DIRECTIONALITY,
    PHILIPS_DIRECTIONALITY,
)
_B_MATRIX = tuple(f"DiffusionBValue{pair}" for pair in ("XX", "XY", "XZ", "YY", "YZ", "ZZ"))
_CSA_NAMES = ("B_value", "DiffusionGradientDirection", "B_matrix")
_GE_OFFSET = 10**9  # some releases add this to the b-value
_CANON_COMMENT = re.compile(r"B=\d+\({0},{0},{0}\)".format(r" *(-?\d+\.?\d*)"))
_MIN_FULL_GRADIENT = 0.97
# GE's frequency, phase and slice axes are 1, 2 and 3. These run along the row, the column and the
# normal of a sagittal, a coronal and an axial image, for each direction of phase encoding.
_ENCODING_AXES = {
    "COL": ((1, 2, -3), (-1, 2, 3), (-1, -2, 3)),
    "ROW": ((2, -1, -3), (2, 1, 3), (-2, 1, 3)),
}
_AXIAL = 2

# PS3.3 C.8.9.1.1.3.
_PET_UNITS = {
    "BQML": "Bq/mL",
    "CNTS": "counts",
    "CPS": "counts/s",
    "PROPCNTS": "proportional to counts",
    "PROPCPS": "proportional to counts/s",
    "GML": "g/mL",
    "CM2ML": "cm^2/mL",
    "CM2": "cm^2",
    "1CM": "1/cm",
    "NONE": "1",
    "PCNT": "%",
    "MGMINML": "mg/min/mL",
    "UMOLMINML": "umol/min/mL",
    "UMOLML": "umol/mL",
    "MLMING": "mL/min/g",
    "MLMINML": "mL/min/mL",
    "MLG": "mL/g",
    "MLML": "mL/mL",
    "STDDEV": "standard deviations",
}
_DOSE_UNITS = {"GY": "Gy", "RELATIVE": "relative"}
# PS3.3 C.11.1.1.2.
_RESCALE_TYPES = {
    "HU": "HU",
    "HU_MOD": "modified HU",
    "MGML": "mg/mL",
    "PCT": "%",
    "OD": "0.001 OD",
    "Z_EFF": "effective atomic number",
    "ED": "10^23 electrons/mL",
    "EDW": "electron density relative to water",
}
# These state their quantity in a real-world value map, and not by rescaling.
_MAPPED_SOP_CLASSES = (uid.ParametricMapStorage, uid.EnhancedPETImageStorage)
_PADDING_PREFIXES = {
    "PixelData": "",
    "FloatPixelData": "Float",
    "DoubleFloatPixelData": "DoubleFloat",
}


class Moment(NamedTuple):
    """Sorts the planes of one place as they were acquired. What is not recorded is 0.

    ``clock`` counts µs from the start of the calendar. A time without a date is on its day 1.
    """

    temporal: float
    acquisition: float
    offset: float  # s from the first temporal position
    trigger: float  # ms
    clock: int
    reference: float  # ms from the start of a PET series
    indices: Numbers
    instance: float
    frame: int


# How many fields of a moment are counts or times. The others only number the frames.
TIME_FIELD_COUNT = Moment._fields.index("indices")


class Timing(NamedTuple):
    """In seconds; what is not recorded is 0."""

    repetition: float
    period: float  # between volumes, if each takes one repetition
    duration: float  # of a frame that accumulates counts
    delay: float | None  # of this slice within its volume
    timer: float  # GE's, from the start of the run
    bands: float  # how many slices are excited at once
    has_slices: bool  # whether slices are acquired in turn


def read_moment(tags: Tags, frame: int) -> Moment:
    return Moment(
        tags.hint("TemporalPositionIndex", "TemporalPositionIdentifier"),
        tags.hint("FrameAcquisitionNumber", "AcquisitionNumber"),
        tags.hint("TemporalPositionTimeOffset"),
        tags.hint("NominalCardiacTriggerDelayTime", "TriggerTime"),
        _read_clock(tags),
        tags.hint("FrameReferenceTime"),
        tags.hints("DimensionIndexValues") or tags.hints("ImageIndex"),
        tags.hint("InstanceNumber"),
        frame,
    )


def _read_clock(tags: Tags) -> int:
    own, whole = tags.text("FrameAcquisitionDateTime"), tags.text("AcquisitionDateTime")
    parts = (tags.text("AcquisitionDate") or whole[:8], tags.text("AcquisitionTime"))
    # The longer of two texts for one time is the more exact.
    usual = max(parts, (whole[:8], whole[8:]), key=lambda pair: len(re.split("[+-]", pair[1])[0]))
    return _parse_clock(own[:8], own[8:]) or _parse_clock(*usual)


def _parse_clock(date: str, time: str) -> int:
    """A time may end after its hours or minutes, and may have a zone."""
    if not (found := _TIME.match(time)):
        return 0
    hours, minutes, seconds, zone_hours, zone_minutes = map(float, found.groups("0"))
    zone = 60 * zone_hours + (-zone_minutes if "-" in found[0] else zone_minutes)
    within = round((3600 * hours + 60 * (minutes - zone) + seconds) * SECOND)
    with contextlib.suppress(ValueError):
        return datetime.date.fromisoformat(date.replace(".", "")).toordinal() * DAY + within
    return DAY + within % DAY


def read_timing(tags: Tags) -> Timing:
    repetition, modality = tags.hint("RepetitionTime") / 1000, tags.text("Modality")
    is_pet = modality == "PT"
    duration = tags.hint("ActualFrameDuration", *["FrameAcquisitionDuration"] * is_pet) / 1000
    has_slices = not (is_pet or duration or tags.text("MRAcquisitionType") == "3D")
    if repetition <= 0 or not _is_volume_repetition(tags, repetition):
        return Timing(repetition, 0.0, duration, None, 0.0, 1.0, has_slices)
    period = repetition + max(round(tags.hint(GE_GROUP_DELAY), 6), 0.0)
    multiband = tags.words(GE_MULTIBAND)[0]
    bands = (
        float(multiband)
        if multiband.isdecimal()
        else tags.hint("ParallelReductionFactorOutOfPlane")
    )
    timer = tags.hint(GE_TIMER)
    delay = None if timer or bands > 1 else _read_ge_delay(tags, repetition)
    return Timing(repetition, period, duration, delay, timer, bands, has_slices)


def _is_volume_repetition(tags: Tags, repetition: float) -> bool:
    """Return whether the repetition time is that of a volume, and not of a line or a heartbeat."""
    if {"CG", "PPG"} & set(tags.words("ScanOptions")):
        return False
    if stated := tags.text("EchoPlanarPulseSequence"):
        return stated == "YES"
    if "EP" in tags.words("ScanningSequence"):
        return True
    # Philips names the technique privately, and anonymisers drop the tag above.
    is_likely = "EPI" in tags.text(PHILIPS_TECHNIQUE) or "ScanningSequence" not in tags
    return is_likely and repetition >= _MIN_VOLUME_SECONDS


def _read_ge_delay(tags: Tags, repetition: float) -> float | None:
    """GE's fMRI sequence spreads its slices evenly, in the order that its protocol names."""
    if GE_GROUP_DELAY not in tags or "InstanceNumber" not in tags:
        return None
    try:
        text = zlib.decompressobj(31).decompress(tags.raw(GE_PROTOCOL)[4:], _MAX_PROTOCOL_BYTES)
        protocol = dict(re.findall(rb'(\w+) "(\d+)"', text))
        count, is_interleaved = int(protocol[b"NOSLC"]), int(protocol[b"SLICEORDER"])
        number = int(tags.hint("InstanceNumber") - 1) % count
    except (KeyError, ZeroDivisionError, zlib.error):
        return None
    turn = number // 2 + number % 2 * ((count + 1) // 2) if is_interleaved else number
    return turn * repetition / count


class Diffusion(NamedTuple):
    """``stated`` is the b-value and the direction as written, and so the same for a whole volume.

    ``direction`` is in LPS and of any length. It is empty if there is none, or none is known.
    """

    stated: Numbers = ()
    b_value: float = 0.0
    direction: Numbers = ()

    @property
    def is_unresolved(self) -> bool:
        """Whether a direction is stated along axes that cannot be placed."""
        return bool(self.b_value and self.stated[1:] and not self.direction)


def read_diffusion(tags: Tags, cosines: Numbers) -> Diffusion:
    b_value = tags.hint(*_B_VALUES) % _GE_OFFSET
    matrix = _read_components(tags, _B_MATRIX) or tags.hints(SIEMENS_B_MATRIX, 6)
    direction = next(filter(any, _read_lps_gradients(tags)), ()) if b_value or matrix else ()
    if not direction:
        weights, direction, own_matrix = read_csa(tags, *_CSA_NAMES)
        b_value, matrix = b_value or sum(weights[:1]), matrix or own_matrix
    if len(matrix) == 6 and not (b_value and any(direction)):
        trace, axis = _decompose_b_matrix(matrix)
        b_value, direction = b_value or trace, direction if any(direction) else axis
    if b_value <= 0:
        return Diffusion()
    if {"ISOTROPIC", "I"} & set(map(tags.text, _DIRECTIONALITIES)):
        return Diffusion((b_value,), b_value)
    if len(direction) == 3 and any(direction):
        return Diffusion((b_value, *direction), b_value, direction)
    return _read_image_gradient(tags, cosines, b_value)


def _read_components(tags: Tags, keys: tuple[Key, ...]) -> Numbers:
    """Return one number for each key, or none if any is missing."""
    if keys[0] not in tags:
        return ()
    numbers = tuple(number for key in keys for number in tags.hints(key, 1))
    return numbers if len(numbers) == len(keys) else ()


def _read_lps_gradients(tags: Tags) -> Iterator[Numbers]:
    yield tags.hints("DiffusionGradientOrientation", 3)
    yield tags.hints(SIEMENS_GRADIENT, 3)
    yield _read_components(tags, PHILIPS_GRADIENT)


def _decompose_b_matrix(upper: Numbers) -> tuple[float, Numbers]:
    """Return the trace, and the main axis if one holds most of it."""
    matrix = np.zeros((3, 3))
    matrix[np.triu_indices(3)] = upper
    weights, axes = np.linalg.eigh(matrix, "U")
    is_linear = weights[-1] > weights.sum() / 2 > 0
    return float(weights.sum()), tuple(axes[:, -1].tolist()) if is_linear else ()


def _read_image_gradient(tags: Tags, cosines: Numbers, b_value: float) -> Diffusion:
    """GE, Canon's release 6.0 and United Imaging state directions along the image's axes."""
    cut = int(np.abs(np.cross(cosines[:3], cosines[3:])).argmax()) if cosines else 0
    phase = tags.text("InPlanePhaseEncodingDirection")[:3]
    order: tuple[int, ...] = ()
    if any(stated := _read_components(tags, GE_GRADIENT)):
        order = _ENCODING_AXES[phase][cut] if phase in _ENCODING_AXES else ()
    elif found := _CANON_COMMENT.match(tags.text("ImageComments")):
        # Tensors fitted to real scans bear out these signs, but those of no other cut.
        stated = tuple(map(float, found.groups()))
        order = (-2, -1, 3) if (cut, phase) == (_AXIAL, "COL") else ()
    else:
        stated, order = tags.hints(UIH_GRADIENT, 3), (1, 2, 3)
    if not any(stated):
        return Diffusion((b_value,), b_value)
    # Of several shells GE states the highest b-value, and shortens the gradients of the others.
    length = math.hypot(*stated)
    actual = round(b_value * length**2) if length < _MIN_FULL_GRADIENT else b_value
    if not (order and cosines and actual):
        return Diffusion((b_value, *stated), actual)
    row, column = np.reshape(cosines, (2, 3))
    along = np.sign(order) * np.take(stated, np.abs(order) - 1)
    direction = along @ [row, column, np.cross(row, column)]
    return Diffusion((b_value, *stated), actual, tuple(direction.tolist()))


class ValueMapping(NamedTuple):
    """``padding`` has the ends of the padding's range as stored, or is empty."""

    rescale: tuple[float, float]
    units: str
    padding: Numbers
    window: Window | None


def read_values(tags: Tags, pixels: Pixels) -> ValueMapping:
    window = _read_window(tags)
    if pixels.channels > 1 or pixels.table_bits:
        return ValueMapping((1.0, 0.0), "", (), window)
    rescale, units = _read_rescale(tags), _read_units(tags)
    is_mapped = tags.text("SOPClassUID") in _MAPPED_SOP_CLASSES
    if is_mapped and len(maps := tags.items("RealWorldValueMappingSequence")) == 1:
        mapping = Tags(*maps)
        if slope := mapping.hint("RealWorldValueSlope"):
            mapped = slope, mapping.hint("RealWorldValueIntercept")
            # A window is for rescaled values, and so fits no others.
            rescale, window = mapped, window if mapped == rescale else None
            units = mapping.first("MeasurementUnitsCodeSequence").name("CodeValue")
    return ValueMapping(rescale, units.replace("/ml", "/mL"), read_padding(tags, pixels), window)


def _read_rescale(tags: Tags) -> tuple[float, float]:
    if "DoseGridScaling" in tags:
        return tags.number("DoseGridScaling", 1), 0.0
    slope, intercept = tags.number("RescaleSlope", 1), tags.number("RescaleIntercept", 0)
    if not slope:
        raise ValueError("its RescaleSlope is 0, which would make all values the same")
    return slope, intercept


def _read_units(tags: Tags) -> str:
    for keyword, known in (("Units", _PET_UNITS), ("DoseUnits", _DOSE_UNITS)):
        if keyword in tags:
            return known.get(tags.text(keyword)) or tags.name(keyword)
    if stated := tags.text("RescaleType"):
        return _RESCALE_TYPES.get(stated, "")
    # A CT must state any other unit. A localiser is a projection, and has none.
    is_ct = tags.text("Modality") == "CT" and "RescaleIntercept" in tags
    return "HU" if is_ct and "LOCALIZER" not in tags.words("ImageType") else ""


def read_padding(tags: Tags, pixels: Pixels) -> Numbers:
    prefix = _PADDING_PREFIXES[pixels.element.keyword]
    if not (value := tags.hints(f"{prefix}PixelPaddingValue", 1)):
        return ()
    ends = (*value, *(tags.hints(f"{prefix}PixelPaddingRangeLimit", 1) or value))
    # PixelRepresentation decides the sign, also where a writer chose the other VR.
    lowest = -(2**15) * pixels.signed
    return ends if prefix else tuple((end - lowest) % 2**16 + lowest for end in ends)


def _read_window(tags: Tags) -> Window | None:
    center, width = tags.hint("WindowCenter"), tags.hint("WindowWidth")
    if width > 1 and tags.text("VOILUTFunction") in ("", "LINEAR"):
        center, width = center - 0.5, width - 1
    return Window(center, width) if width > 0 and "WindowCenter" in tags else None
