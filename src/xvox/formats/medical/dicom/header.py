"""Read one file's header into a `Header`, which holds no patient name, ID or birth date.

Worker processes import this module to scan files, so it must not import dask.
"""

import re
import warnings
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from pydicom import uid
from pydicom.dataset import FileDataset

from xvox.formats.medical.dicom.pixels import Pixels
from xvox.formats.medical.dicom.planes import Plane, get_first_frame_tags, read_cosines, read_planes
from xvox.formats.medical.dicom.segmentation import Segmentation, read_segmentation
from xvox.formats.medical.dicom.tags import Numbers, PixelElement, Tags, parse_header
from xvox.formats.registry import FORMATS, has_dicom_preamble
from xvox.storage.location import Location

NOT_DICOM = "it is empty, or does not start as DICOM does"

_FILE_ID = 0x00041500  # ReferencedFileID
_PATIENT_IDS = (
    "PatientName",
    "PatientID",
    "OtherPatientIDs",
    "PatientBirthDate",
    "AccessionNumber",
)
_WORD = re.compile(r"[^\W_]+")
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
# Maps each DICOM keyword to its BIDS key.
_BIDS_TEXTS = {keyword: keyword for keyword in _SAME_IN_BIDS} | {
    "ManufacturerModelName": "ManufacturersModelName",
    "BodyPartExamined": "BodyPart",
    "PulseSequenceName": "SequenceName",
    "AttenuationCorrectionMethod": "AttenuationCorrection",
    "ReconstructionMethod": "ReconMethodName",
}
_BIDS_NUMBERS = ("MagneticFieldStrength", "ParallelReductionFactorInPlane", "DoseCalibrationFactor")


@dataclass
class Header:
    """One file's header. A file with no ``planes`` and no ``fault`` is not a DICOM image."""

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


def ignore_warnings() -> AbstractContextManager[object]:
    """Silence pydicom, which warns about flaws that it handles and may quote patient data."""
    return warnings.catch_warnings(action="ignore")


def read_header(location: Location) -> Header:
    """Record a bad file's fault, and raise only on I/O errors. Call it inside `ignore_warnings`."""
    header = Header(location)
    has_dicom_name = location.name.lower().endswith(FORMATS["dicom"].endings)
    with location.open() as file:
        start = file.read(132)
        if not FORMATS["dicom"].sniffer.file(location, start):
            header.fault = NOT_DICOM if has_dicom_name else None
            return header
        try:
            _fill_header(header, *parse_header(file))
        except Exception as error:
            if isinstance(error, OSError) and _is_io_error(error):
                raise
            header.fault = _describe_error(error)
    # Without a preamble, other files may look like DICOM for a few bytes.
    if not (header.series or has_dicom_preamble(start) or has_dicom_name):
        header.fault = None
    return header


def _is_io_error(error: OSError) -> bool:
    """Tell a failed read from the OSError without an errno that pydicom raises for bad bytes."""
    return error.errno is not None or not _find_raising_module(error).startswith("pydicom")


def _describe_error(error: Exception) -> str:
    """Pass on only this package's own messages, since a library's may quote the header."""
    is_ours = isinstance(error, ValueError) and _find_raising_module(error).startswith(__package__)
    return str(error) if is_ours else "its header is cut short or damaged"


def _find_raising_module(error: Exception) -> str:
    trace = error.__traceback__
    while trace is not None and trace.tb_next is not None:
        trace = trace.tb_next
    return "" if trace is None else str(trace.tb_frame.f_globals.get("__name__"))


def _fill_header(header: Header, dataset: FileDataset, element: PixelElement | None) -> None:
    tags, meta = Tags(dataset), Tags(dataset.file_meta)
    header.series = tags.get_text("SeriesInstanceUID")
    header.instance = tags.get_text("SOPInstanceUID")
    header.study = tags.get_text("StudyInstanceUID")
    header.frame_of_reference = tags.get_text("FrameOfReferenceUID")
    header.number = int(tags.try_number("SeriesNumber")) % 2**32
    header.modality = code if re.fullmatch("[A-Z]{2,8}", code := tags.get_text("Modality")) else ""
    header.is_localizer = "LOCALIZER" in tags.get_words("ImageType")
    header.is_quadruped = tags.get_text("AnatomicalOrientationType") == "QUADRUPED"
    header.body_part = tags.get_text("BodyPartExamined")
    header.is_estimated = tags.get_text("PatientFrameOfReferenceSource") == "ESTIMATED"
    header.cosines = read_cosines(tags)
    if element is None:
        sop_class = uid.UID(
            meta.get_text("MediaStorageSOPClassUID") or tags.get_text("SOPClassUID")
        )
        if "Image Storage" in sop_class.name or "BitsAllocated" in tags or not len(dataset):
            raise ValueError("it is cut short, or has lost its pixel data")
        return
    syntax = meta.get_text("TransferSyntaxUID") or _SYNTAX_BY_ENCODING[dataset.original_encoding]
    pixels = Pixels.read(header.location, uid.UID(syntax), element, tags)
    first = get_first_frame_tags(tags)
    header.bids_keys = _read_bids_keys(first)
    header.segmentation = read_segmentation(first, pixels)
    header.planes = read_planes(tags, pixels)


def read_description(location: Location) -> str:
    """Return SeriesDescription, or "" if it contains part of the patient's name or IDs."""
    try:
        with ignore_warnings(), location.open() as file:
            dataset, _ = parse_header(file)
            text = str(dataset.get("SeriesDescription") or "")
            identifiers = " ".join(str(dataset.get(keyword) or "") for keyword in _PATIENT_IDS)
    except Exception:
        return ""
    folded = text.casefold()
    words = _WORD.findall(folded)
    # Initials would be found inside any text, so they count only as whole words.
    for secret in _WORD.findall(identifiers.casefold()):
        if secret in (words if len(secret) < 3 and secret.isascii() else folded):
            return ""
    return "".join(filter(str.isprintable, text))[:64]


def read_dicomdir(location: Location) -> list[Location]:
    """Return the files that a DICOMDIR refers to."""
    try:
        with ignore_warnings(), location.open() as file:
            items = parse_header(file)[0].DirectoryRecordSequence
            names = [
                Tags(item).get_bytes(_FILE_ID).decode("latin-1").strip(" \0") for item in items
            ]
    except (AttributeError, EOFError, KeyError, ValueError):
        raise ValueError("the DICOMDIR is damaged. Download the folder, and open that.") from None
    return [location.parent.child(name.replace("\\", "/")) for name in names if name]


def _read_bids_keys(tags: Tags) -> dict[str, Any]:
    """Return the BIDS keys that apply to a whole series. None names a patient, date or site."""
    texts = {key: text for keyword, key in _BIDS_TEXTS.items() if (text := tags.get_name(keyword))}
    keys: dict[str, Any] = texts | {
        key: number for key in _BIDS_NUMBERS if (number := tags.try_number(key))
    }
    if tags.get_text("Modality") == "PT":
        keys |= {key: value for key, value in _read_tracer(tags).items() if value != ""}
    return keys


def _read_tracer(tags: Tags) -> dict[str, Any]:
    tracer = tags.get_first_item("RadiopharmaceuticalInformationSequence")
    # The dose is in Bq in a classic file, and in MBq in an enhanced one.
    unit = 1 if "PerFrameFunctionalGroupsSequence" in tags else 1e6
    dose = tracer.try_number("RadionuclideTotalDose") / unit
    correction = tags.get_text("DecayCorrection")
    return {
        "TracerName": tracer.get_name("Radiopharmaceutical")
        or tracer.get_first_item("RadiopharmaceuticalCodeSequence").get_name("CodeMeaning"),
        "TracerRadionuclide": tracer.get_first_item("RadionuclideCodeSequence").get_name(
            "CodeMeaning"
        ),
        "InjectedRadioactivity": dose or "",
        "InjectedRadioactivityUnits": "MBq" if dose else "",
        "ImageDecayCorrected": correction and correction != "NONE",
    }
