"""Read from a plane's tags when it was acquired, its diffusion weighting and its value scaling."""

import contextlib
import datetime
import math
import re
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from pydicom import uid

from xvox.formats.medical.dicom import vendors
from xvox.formats.medical.dicom.pixels import Pixels
from xvox.formats.medical.dicom.tags import Key, Numbers, Tags
from xvox.geometry.window import Window

SECOND = 10**6  # in the units of Moment.clock
DAY = 86400 * SECOND

_TIME = re.compile(r"(\d\d)(?::?(\d\d)(?::?(\d\d(?:\.\d*)?))?)?(?:([+-]\d\d)(\d\d))?")
_MIN_VOLUME_SECONDS = 0.25
_MAX_PROTOCOL_BYTES = 2**16

_B_MATRIX = tuple(f"DiffusionBValue{pair}" for pair in ("XX", "XY", "XZ", "YY", "YZ", "ZZ"))
_CSA_NAMES = ("B_value", "DiffusionGradientDirection", "B_matrix")
_GE_OFFSET = 10**9  # some releases add this to the b-value
_CANON_COMMENT = re.compile(r"B=\d+\({0},{0},{0}\)".format(r" *(-?\d+\.?\d*)"))
_MIN_FULL_GRADIENT = 0.97
# For each direction of phase encoding, and for a sagittal, coronal and axial image: the GE axes
# (1 frequency, 2 phase, 3 slice, negative if reversed) along its row, column and normal.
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
# These classes state their quantity in a real-world value map, and not by rescaling.
_MAPPED_SOP_CLASSES = (uid.ParametricMapStorage, uid.EnhancedPETImageStorage)
_PADDING_PREFIXES = {
    "PixelData": "",
    "FloatPixelData": "Float",
    "DoubleFloatPixelData": "DoubleFloat",
}


class Moment(NamedTuple):
    """A key that sorts the planes at one position into acquisition order. Absent values are 0.

    ``clock`` counts µs from the start of the calendar. A time without a date falls on day 1.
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


# The leading fields of a Moment are counters or times. The rest only number the frames.
TIME_FIELD_COUNT = Moment._fields.index("indices")


class Timing(NamedTuple):
    """The timing of the sequence that acquired a plane, in seconds. Absent values are 0."""

    repetition: float
    period: float  # between volumes, if each takes one repetition
    duration: float  # of a frame that accumulates counts
    delay: float | None  # of this slice within its volume
    timer: float  # GE's RTIA timer, from the start of the run
    bands: float  # how many slices are excited at once
    has_slices: bool  # whether slices are acquired in turn


def read_moment(tags: Tags, frame: int) -> Moment:
    return Moment(
        tags.try_number("TemporalPositionIndex", "TemporalPositionIdentifier"),
        tags.try_number("FrameAcquisitionNumber", "AcquisitionNumber"),
        tags.try_number("TemporalPositionTimeOffset"),
        tags.try_number("NominalCardiacTriggerDelayTime", "TriggerTime"),
        _read_clock(tags),
        tags.try_number("FrameReferenceTime"),
        tags.try_numbers("DimensionIndexValues") or tags.try_numbers("ImageIndex"),
        tags.try_number("InstanceNumber"),
        frame,
    )


def _read_clock(tags: Tags) -> int:
    frame = tags.get_text("FrameAcquisitionDateTime")
    joint = tags.get_text("AcquisitionDateTime")
    split = (tags.get_text("AcquisitionDate") or joint[:8], tags.get_text("AcquisitionTime"))
    # If the file gives the time in both forms, use the one with more digits.
    best = max(split, (joint[:8], joint[8:]), key=lambda pair: len(re.split("[+-]", pair[1])[0]))
    return _parse_clock(frame[:8], frame[8:]) or _parse_clock(*best)


def _parse_clock(date: str, time: str) -> int:
    """Return a value for `Moment.clock`. ``time`` may lack seconds or minutes, or have a zone."""
    if not (match := _TIME.match(time)):
        return 0
    hours, minutes, seconds, zone_hours, zone_minutes = map(float, match.groups("0"))
    zone = 60 * zone_hours + (-zone_minutes if "-" in match[0] else zone_minutes)
    time_of_day = round((3600 * hours + 60 * (minutes - zone) + seconds) * SECOND)
    with contextlib.suppress(ValueError):
        return datetime.date.fromisoformat(date.replace(".", "")).toordinal() * DAY + time_of_day
    return DAY + time_of_day % DAY


def read_timing(tags: Tags) -> Timing:
    repetition = tags.try_number("RepetitionTime") / 1000
    is_pet = tags.get_text("Modality") == "PT"
    duration = tags.try_number("ActualFrameDuration", *["FrameAcquisitionDuration"] * is_pet) / 1000
    has_slices = not (is_pet or duration or tags.get_text("MRAcquisitionType") == "3D")
    if repetition <= 0 or not _is_volume_repetition(tags, repetition):
        return Timing(repetition, 0.0, duration, None, 0.0, 1.0, has_slices)
    period = repetition + max(round(tags.try_number(vendors.GE_GROUP_DELAY), 6), 0.0)
    multiband = tags.get_words(vendors.GE_MULTIBAND)[0]
    standard_bands = tags.try_number("ParallelReductionFactorOutOfPlane")
    bands = float(multiband) if multiband.isdecimal() else standard_bands
    timer = tags.try_number(vendors.GE_TIMER)
    delay = None if timer or bands > 1 else _read_ge_delay(tags, repetition)
    return Timing(repetition, period, duration, delay, timer, bands, has_slices)


def _is_volume_repetition(tags: Tags, repetition: float) -> bool:
    """Return whether the repetition time is that of a volume, and not of a line or a heartbeat."""
    if {"CG", "PPG"} & set(tags.get_words("ScanOptions")):
        return False
    if stated := tags.get_text("EchoPlanarPulseSequence"):
        return stated == "YES"
    if "EP" in tags.get_words("ScanningSequence"):
        return True
    # Philips names the technique privately, and anonymisers drop ScanningSequence.
    is_likely = "EPI" in tags.get_text(vendors.PHILIPS_TECHNIQUE) or "ScanningSequence" not in tags
    return is_likely and repetition >= _MIN_VOLUME_SECONDS


def _read_ge_delay(tags: Tags, repetition: float) -> float | None:
    """Return a slice's delay. GE's fMRI spaces slices evenly, in the order of its protocol."""
    if vendors.GE_GROUP_DELAY not in tags or "InstanceNumber" not in tags:
        return None
    try:
        text = zlib.decompressobj(31).decompress(
            tags.get_bytes(vendors.GE_PROTOCOL)[4:], _MAX_PROTOCOL_BYTES
        )
        protocol = dict(re.findall(rb'(\w+) "(\d+)"', text))
        count, is_interleaved = int(protocol[b"NOSLC"]), int(protocol[b"SLICEORDER"])
        number = int(tags.try_number("InstanceNumber") - 1) % count
    except (KeyError, ZeroDivisionError, zlib.error):
        return None
    rank = number // 2 + number % 2 * ((count + 1) // 2) if is_interleaved else number
    return rank * repetition / count


class Diffusion(NamedTuple):
    """A plane's diffusion weighting. ``direction`` is in LPS, of any length, and empty if unknown.

    ``stated`` is the b-value and direction as the file writes them, which a whole volume shares.
    """

    stated: Numbers = ()
    b_value: float = 0.0
    direction: Numbers = ()

    @property
    def is_unresolved(self) -> bool:
        """Whether the file states a direction along axes that cannot be converted to LPS."""
        return bool(self.b_value and self.stated[1:] and not self.direction)


def read_diffusion(tags: Tags, cosines: Numbers) -> Diffusion:
    b_value = tags.try_number("DiffusionBValue", *vendors.B_VALUES) % _GE_OFFSET
    matrix = _read_components(tags, _B_MATRIX) or tags.try_numbers(vendors.SIEMENS_B_MATRIX, 6)
    direction = next(filter(any, _read_lps_gradients(tags)), ()) if b_value or matrix else ()
    if not direction:
        csa_b_value, direction, csa_matrix = vendors.read_csa(tags, *_CSA_NAMES)
        b_value = b_value or sum(csa_b_value[:1])
        matrix = matrix or csa_matrix
    if len(matrix) == 6 and not (b_value and any(direction)):
        trace, axis = _decompose_b_matrix(matrix)
        b_value = b_value or trace
        direction = direction if any(direction) else axis
    if b_value <= 0:
        return Diffusion()
    keys = ("DiffusionDirectionality", *vendors.DIRECTIONALITIES)
    if any(tags.get_text(key) in ("ISOTROPIC", "I") for key in keys):
        return Diffusion((b_value,), b_value)
    if len(direction) == 3 and any(direction):
        return Diffusion((b_value, *direction), b_value, direction)
    return _read_image_gradient(tags, cosines, b_value)


def _read_components(tags: Tags, keys: tuple[Key, ...]) -> Numbers:
    """Return one number for each key, or none if any is missing."""
    if keys[0] not in tags:
        return ()
    numbers = tuple(number for key in keys for number in tags.try_numbers(key, 1))
    return numbers if len(numbers) == len(keys) else ()


def _read_lps_gradients(tags: Tags) -> Iterator[Numbers]:
    yield tags.try_numbers("DiffusionGradientOrientation", 3)
    yield tags.try_numbers(vendors.SIEMENS_GRADIENT, 3)
    yield _read_components(tags, vendors.PHILIPS_GRADIENT)


def _decompose_b_matrix(upper: Numbers) -> tuple[float, Numbers]:
    """Return the trace, and the main axis if its eigenvalue is over half of the trace."""
    matrix = np.zeros((3, 3))
    matrix[np.triu_indices(3)] = upper
    weights, axes = np.linalg.eigh(matrix, "U")
    is_linear = weights[-1] > weights.sum() / 2 > 0
    return float(weights.sum()), tuple(axes[:, -1].tolist()) if is_linear else ()


def _read_image_gradient(tags: Tags, cosines: Numbers, b_value: float) -> Diffusion:
    """Read a direction that is stated along the image's axes (GE, Canon 6.0, United Imaging)."""
    normal_axis = int(np.abs(np.cross(cosines[:3], cosines[3:])).argmax()) if cosines else 0
    phase = tags.get_text("InPlanePhaseEncodingDirection")[:3]
    order: tuple[int, ...] = ()
    if any(stated := _read_components(tags, vendors.GE_GRADIENT)):
        order = _ENCODING_AXES[phase][normal_axis] if phase in _ENCODING_AXES else ()
    elif found := _CANON_COMMENT.match(tags.get_text("ImageComments")):
        # Tensors fitted to real scans confirm these signs, but only for axial images.
        stated = tuple(map(float, found.groups()))
        order = (-2, -1, 3) if (normal_axis, phase) == (_AXIAL, "COL") else ()
    else:
        stated = tags.try_numbers(vendors.UIH_GRADIENT, 3)
        order = (1, 2, 3)
    if not any(stated):
        return Diffusion((b_value,), b_value)
    # With several shells, GE states the highest b-value and shortens the other shells' gradients.
    length = math.hypot(*stated)
    actual = round(b_value * length**2) if length < _MIN_FULL_GRADIENT else b_value
    if not (order and cosines and actual):
        return Diffusion((b_value, *stated), actual)
    row, column = np.reshape(cosines, (2, 3))
    components = np.sign(order) * np.take(stated, np.abs(order) - 1)
    direction = components @ [row, column, np.cross(row, column)]
    return Diffusion((b_value, *stated), actual, tuple(direction.tolist()))


class ValueMapping(NamedTuple):
    """What a plane's stored values mean. ``padding`` is a range of stored values, or is empty."""

    rescale: tuple[float, float]
    units: str
    padding: Numbers
    window: Window | None


def read_values(tags: Tags, pixels: Pixels) -> ValueMapping:
    window = _read_window(tags)
    if pixels.channels > 1 or pixels.table_bits:
        return ValueMapping((1.0, 0.0), "", (), window)
    rescale = _read_rescale(tags)
    units = _read_units(tags)
    is_mapped = tags.get_text("SOPClassUID") in _MAPPED_SOP_CLASSES
    if is_mapped and len(maps := tags.get_items("RealWorldValueMappingSequence")) == 1:
        mapping = Tags(*maps)
        if slope := mapping.try_number("RealWorldValueSlope"):
            mapped = slope, mapping.try_number("RealWorldValueIntercept")
            # The window applies to rescaled values, so it is wrong for any other mapping.
            window = window if mapped == rescale else None
            rescale = mapped
            units = mapping.get_first_item("MeasurementUnitsCodeSequence").get_name("CodeValue")
    return ValueMapping(rescale, units.replace("/ml", "/mL"), read_padding(tags, pixels), window)


def _read_rescale(tags: Tags) -> tuple[float, float]:
    if "DoseGridScaling" in tags:
        return tags.get_number("DoseGridScaling", 1), 0.0
    slope, intercept = tags.get_number("RescaleSlope", 1), tags.get_number("RescaleIntercept", 0)
    if not slope:
        raise ValueError("its RescaleSlope is 0, which would make all values the same")
    return slope, intercept


def _read_units(tags: Tags) -> str:
    for keyword, known in (("Units", _PET_UNITS), ("DoseUnits", _DOSE_UNITS)):
        if keyword in tags:
            return known.get(tags.get_text(keyword)) or tags.get_name(keyword)
    if stated := tags.get_text("RescaleType"):
        return _RESCALE_TYPES.get(stated, "")
    # CT is in HU unless it states another unit. A localiser is a projection, so it has no unit.
    is_ct = tags.get_text("Modality") == "CT" and "RescaleIntercept" in tags
    return "HU" if is_ct and "LOCALIZER" not in tags.get_words("ImageType") else ""


def read_padding(tags: Tags, pixels: Pixels) -> Numbers:
    prefix = _PADDING_PREFIXES[pixels.element.keyword]
    if not (value := tags.try_numbers(f"{prefix}PixelPaddingValue", 1)):
        return ()
    ends = (*value, *(tags.try_numbers(f"{prefix}PixelPaddingRangeLimit", 1) or value))
    # PixelRepresentation decides the sign, even if the writer used the VR of the other sign.
    lowest = -(2**15) * pixels.signed
    return ends if prefix else tuple((end - lowest) % 2**16 + lowest for end in ends)


def _read_window(tags: Tags) -> Window | None:
    center, width = tags.try_number("WindowCenter"), tags.try_number("WindowWidth")
    if width > 1 and tags.get_text("VOILUTFunction") in ("", "LINEAR"):
        center, width = center - 0.5, width - 1
    return Window(center, width) if width > 0 and "WindowCenter" in tags else None
