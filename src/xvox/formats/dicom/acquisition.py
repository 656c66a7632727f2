"""When a plane was acquired, as far as its own tags say."""

import contextlib
import datetime
import re
import zlib
from typing import NamedTuple

from xvox.formats.dicom import private
from xvox.formats.dicom.tags import Numbers, Tags

SECOND = 10**6  # on the clock
DAY = 86400 * SECOND

_TIME = re.compile(r"(\d\d)(?::?(\d\d)(?::?(\d\d(?:\.\d*)?))?)?(?:([+-]\d\d)(\d\d))?")
_MIN_VOLUME = 0.25  # s
_MAX_PROTOCOL = 2**16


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
STAMPS = Moment._fields.index("indices")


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
    if repetition <= 0 or not _repeats_volumes(tags, repetition):
        return Timing(repetition, 0.0, duration, None, 0.0, 1.0, has_slices)
    period = repetition + max(round(tags.hint(private.GE_GROUP_DELAY), 6), 0.0)
    multiband = tags.words(private.GE_MULTIBAND)[0]
    bands = (
        float(multiband)
        if multiband.isdecimal()
        else tags.hint("ParallelReductionFactorOutOfPlane")
    )
    timer = tags.hint(private.GE_TIMER)
    delay = None if timer or bands > 1 else _planned_delay(tags, repetition)
    return Timing(repetition, period, duration, delay, timer, bands, has_slices)


def _repeats_volumes(tags: Tags, repetition: float) -> bool:
    """Return whether the repetition time is that of a volume, and not of a line or a heartbeat."""
    if {"CG", "PPG"} & set(tags.words("ScanOptions")):
        return False
    if stated := tags.text("EchoPlanarPulseSequence"):
        return stated == "YES"
    if "EP" in tags.words("ScanningSequence"):
        return True
    # Philips names the technique privately, and anonymisers drop the tag above.
    is_likely = "EPI" in tags.text(private.PHILIPS_TECHNIQUE) or "ScanningSequence" not in tags
    return is_likely and repetition >= _MIN_VOLUME


def _planned_delay(tags: Tags, repetition: float) -> float | None:
    """GE's fMRI sequence spreads its slices evenly, in the order that its protocol names."""
    if private.GE_GROUP_DELAY not in tags or "InstanceNumber" not in tags:
        return None
    try:
        text = zlib.decompressobj(31).decompress(tags.raw(private.GE_PROTOCOL)[4:], _MAX_PROTOCOL)
        protocol = dict(re.findall(rb'(\w+) "(\d+)"', text))
        count, is_interleaved = int(protocol[b"NOSLC"]), int(protocol[b"SLICEORDER"])
        number = int(tags.hint("InstanceNumber") - 1) % count
    except (KeyError, ZeroDivisionError, zlib.error):
        return None
    turn = number // 2 + number % 2 * ((count + 1) // 2) if is_interleaved else number
    return turn * repetition / count
