"""All that one file's header says of its image. Nothing here identifies a patient.
An array's attributes: what its values are, and the BIDS keys that standard tags give.

Nothing here names a patient, a date, a site or one scanner.
What the axes of the patient coordinate system mean, for people and for animals.
"""

import re
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from pydicom import uid
from pydicom.dataset import FileDataset

from xvox.formats.medical.dicom.pixels import Pixels
from xvox.formats.medical.dicom.planes import Plane, get_first_frame_tags, read_cosines, read_planes
from xvox.formats.medical.dicom.segmentation import Segmentation, read_segmentation
from xvox.formats.medical.dicom.tags import Numbers, PixelElement, Tags, parse_header
from xvox.formats.medical.nifti.sidecar import convert_to_attrs
from xvox.formats.registry import FORMATS, has_dicom_preamble
from xvox.model.extra_coordinates import PHOTOMETRIC
from xvox.model.frame import WorldFrame
from xvox.model.meaning import PADDING
from xvox.orientation.report import Evidence, Finding
from xvox.orientation.vocabulary import RAS, UNKNOWN, WorldTerms
from xvox.storage.location import Location

NOT_DICOM = "it is empty, or does not start as DICOM does"

_IDENTIFIERS = (
    "PatientName",
    "PatientID",
    "OtherPatientIDs",
    "PatientBirthDate",
    "AccessionNumber",
)
_SYNTAX_BY_ENCODING: dict[Any, uid.UID] = {
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}

_SAME_IN_BIDS = (
    *("Manufacturer", "SoftwareVersions", "SequenceName", "ScanningSequence", "SequenceVariant"),
    *("ScanOptions", "MRAcquisitionType", "ReceiveCoilName", "ParallelAcquisitionTechnique"),
    "SUVType",
)
# Each keyword with its BIDS key.
_BIDS_TEXTS = {keyword: keyword for keyword in _SAME_IN_BIDS} | {
    "ManufacturerModelName": "ManufacturersModelName",
    "BodyPartExamined": "BodyPart",
    "PulseSequenceName": "SequenceName",
    "AttenuationCorrectionMethod": "AttenuationCorrection",
    "ReconstructionMethod": "ReconMethodName",
}
_BIDS_NUMBERS = {
    "MagneticFieldStrength": "MagneticFieldStrength",
    "ParallelReductionFactorInPlane": "ParallelReductionFactorInPlane",
    "DoseCalibrationFactor": "DoseCalibrationFactor",
}
# These count only if every plane has the same. Times are in seconds.
_BIDS_SETTINGS: dict[str, Callable[[Plane], float]] = {
    "EchoTime": lambda plane: plane.contrast.echo / 1000,
    "InversionTime": lambda plane: plane.contrast.inversion / 1000,
    "FlipAngle": lambda plane: plane.contrast.settings[0],
    "RepetitionTime": lambda plane: plane.timing.repetition,
}

_TRUNK: WorldTerms = ("caudal-to-cranial", "dorsal-to-ventral", "left-to-right")
# PS3.3 C.7.6.2.1.1 has the terms.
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
GUESSED_DIRECTION = Finding(
    "orientation-assumed",
    None,
    "Its frames share one position, so they are assumed to follow the normal of the first. "
    "If they run the other way the image is mirrored; check it against a landmark.",
)


@dataclass
class Header:
    """With neither ``planes`` nor a ``fault`` it is no image: a report, an index, a stray file."""

    location: Location
    series: str = ""
    instance: str = ""
    study: str = ""
    frame_of_reference: str = ""
    number: int = 0
    modality: str = ""
    is_localizer: bool = False
    is_quadruped: bool = False
    body_part: str = ""
    cosines: Numbers = ()
    planes: list[Plane] = field(default_factory=list)
    is_estimated: bool = False
    bids_keys: dict[str, Any] = field(default_factory=dict)
    segmentation: Segmentation | None = None
    fault: str | None = None


@contextmanager
def ignore_warnings() -> Iterator[None]:
    """pydicom warns of flaws that it copes with, and quotes the patient's data as it does."""
    with warnings.catch_warnings(action="ignore"):
        yield


def read_header(location: Location) -> Header:
    """Only a failure to get at the file raises. Call it `ignore_warnings`."""
    header = Header(location)
    with location.open() as file:
        start = file.read(132)
        if not FORMATS["dicom"].sniffer.file(location, start):
            header.fault = (
                NOT_DICOM if location.name.lower().endswith(FORMATS["dicom"].endings) else None
            )
            return header
        try:
            _fill_header(header, *parse_header(file))
        except Exception as error:
            # pydicom raises OSError too for bad bytes, but a transport's has a cause or a number.
            if isinstance(error, OSError) and _is_io_error(error):
                raise
            header.fault = _describe_error(error)
    # Without a preamble, other files may look like DICOM for a few bytes.
    if not (
        header.series
        or has_dicom_preamble(start)
        or location.name.lower().endswith(FORMATS["dicom"].endings)
    ):
        header.fault = None
    return header


def _is_io_error(error: OSError) -> bool:
    return error.errno is not None or not _find_raising_module(error).startswith("pydicom")


def _describe_error(error: Exception) -> str:
    """Only our own words, since a library's may quote the header."""
    ours = isinstance(error, ValueError) and _find_raising_module(error).startswith(__package__)
    return str(error) if ours else "its header is cut short or damaged"


def _find_raising_module(error: Exception) -> str:
    trace = error.__traceback__
    while trace is not None and trace.tb_next is not None:
        trace = trace.tb_next
    return "" if trace is None else str(trace.tb_frame.f_globals.get("__name__"))


def _fill_header(header: Header, dataset: FileDataset, element: PixelElement | None) -> None:
    tags, meta = Tags(dataset), Tags(dataset.file_meta)
    header.series, header.instance = tags.text("SeriesInstanceUID"), tags.text("SOPInstanceUID")
    header.study = tags.text("StudyInstanceUID")
    header.frame_of_reference = tags.text("FrameOfReferenceUID")
    header.number = int(tags.hint("SeriesNumber")) % 2**32
    header.modality = code if re.fullmatch("[A-Z]{2,8}", code := tags.text("Modality")) else ""
    header.is_localizer = "LOCALIZER" in tags.words("ImageType")
    header.is_quadruped = tags.text("AnatomicalOrientationType") == "QUADRUPED"
    header.body_part = tags.text("BodyPartExamined")
    header.is_estimated = tags.text("PatientFrameOfReferenceSource") == "ESTIMATED"
    header.cosines = read_cosines(tags)
    if element is None:
        kind = uid.UID(meta.text("MediaStorageSOPClassUID") or tags.text("SOPClassUID"))
        is_image = "Image Storage" in kind.name or "BitsAllocated" in tags or not len(dataset)
        if is_image:
            raise ValueError("it is cut short, or has lost its pixel data")
        return
    syntax = (
        uid.UID(meta.text("TransferSyntaxUID")) or _SYNTAX_BY_ENCODING[dataset.original_encoding]
    )
    pixels, first = Pixels.of(header.location, syntax, element, tags), get_first_frame_tags(tags)
    header.bids_keys = _read_bids_keys(first)
    header.segmentation = read_segmentation(first, pixels)
    header.planes = read_planes(tags, pixels)


def read_description(location: Location) -> str:
    """The series' own, unless it repeats a word of the patient's name, or one of their numbers."""
    try:
        with ignore_warnings(), location.open() as file:
            dataset, _ = parse_header(file)
            text = str(dataset.get("SeriesDescription") or "")
            known = " ".join(str(dataset.get(keyword) or "") for keyword in _IDENTIFIERS)
    except Exception:
        return ""
    words, folded = re.findall(r"[^\W_]+", known.casefold()), text.casefold()
    own = re.findall(r"[^\W_]+", folded)
    # Initials would be found inside any text, so they count only as whole words.
    if any(word in (own if len(word) < 3 and word.isascii() else folded) for word in words):
        return ""
    return "".join(filter(str.isprintable, text))[:64]


def read_dicomdir(location: Location) -> list[Location]:
    """The files that a DICOMDIR refers to."""
    try:
        with ignore_warnings(), location.open() as file:
            records = parse_header(file)[0].DirectoryRecordSequence
            names = [Tags(one).raw(0x00041500).decode("latin-1").strip(" \0") for one in records]
    except (AttributeError, EOFError, KeyError, ValueError):
        raise ValueError("it is no whole DICOMDIR. Download the folder, and open that.") from None
    return [location.parent.child(name.replace("\\", "/")) for name in names if name]


def _read_bids_keys(tags: Tags) -> dict[str, Any]:
    """Return the keys that hold for a whole series."""
    keys: dict[str, Any] = {
        key: text for keyword, key in _BIDS_TEXTS.items() if (text := tags.name(keyword))
    }
    keys |= {
        key: number for keyword, key in _BIDS_NUMBERS.items() if (number := tags.hint(keyword))
    }
    if tags.text("Modality") == "PT":
        keys |= {key: value for key, value in _read_tracer(tags).items() if value != ""}
    return keys


def _read_tracer(tags: Tags) -> dict[str, Any]:
    tracer = tags.first("RadiopharmaceuticalInformationSequence")
    # The dose is in Bq in a classic file, and in MBq in an enhanced one.
    unit = 1 if "PerFrameFunctionalGroupsSequence" in tags else 1e6
    dose, correction = tracer.hint("RadionuclideTotalDose") / unit, tags.text("DecayCorrection")
    return {
        "TracerName": tracer.name("Radiopharmaceutical")
        or tracer.first("RadiopharmaceuticalCodeSequence").name("CodeMeaning"),
        "TracerRadionuclide": tracer.first("RadionuclideCodeSequence").name("CodeMeaning"),
        "InjectedRadioactivity": dose or "",
        "InjectedRadioactivityUnits": "MBq" if dose else "",
        "ImageDecayCorrected": correction and correction != "NONE",
    }


def describe_values(
    planes: list[Plane], keys: dict[str, Any], dtype: np.dtype[Any], has_time: bool
) -> dict[Hashable, Any]:
    """Return the attributes of an image. ``keys`` are those of `_read_bids_keys`."""
    keys = dict(keys)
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
        # The ends must equal the voxels that they stand for, also in float32.
        rounded = dtype.type if dtype.kind == "f" else int
        attrs[PADDING] = [np.array(rounded(pick(ends))).item() for pick in (min, max)]
    if planes[0].pixels.photometric == "MONOCHROME1":
        attrs[PHOTOMETRIC] = "MONOCHROME1"
    return attrs


def make_world_frame(
    header: Header, source: str, units: str | None, is_oriented: bool, is_guessed: bool = False
) -> WorldFrame:
    terms, findings = _get_world_terms(header) if is_oriented else (UNKNOWN, _NO_ORIENTATION)
    findings += (GUESSED_DIRECTION,) * is_guessed + (_ESTIMATED,) * (
        is_oriented and header.is_estimated
    )
    return WorldFrame(units, terms, Evidence(source, "dicom", warnings=findings))


def _get_world_terms(header: Header) -> tuple[WorldTerms, tuple[Finding, ...]]:
    if not header.is_quadruped:
        return RAS, ()
    for terms, parts in _REGIONS.items():
        if header.body_part in parts.split():
            return terms, ()
    return _TRUNK, (_NO_REGION,)
