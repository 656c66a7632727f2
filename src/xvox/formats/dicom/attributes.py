"""An array's attributes: what its values are, and the BIDS keys that standard tags give.

Nothing here names a patient, a date, a site or one scanner.
"""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from xvox.formats.dicom.planes import Plane
from xvox.formats.dicom.tags import Tags
from xvox.formats.nifti.sidecar import convert_to_attrs
from xvox.model.channels import PHOTOMETRIC
from xvox.model.meaning import PADDING

_SAME_NAMES = (
    *("Manufacturer", "SoftwareVersions", "SequenceName", "ScanningSequence", "SequenceVariant"),
    *("ScanOptions", "MRAcquisitionType", "ReceiveCoilName", "ParallelAcquisitionTechnique"),
    "SUVType",
)
# Each keyword with its BIDS key.
_TEXTS = {keyword: keyword for keyword in _SAME_NAMES} | {
    "ManufacturerModelName": "ManufacturersModelName",
    "BodyPartExamined": "BodyPart",
    "PulseSequenceName": "SequenceName",
    "AttenuationCorrectionMethod": "AttenuationCorrection",
    "ReconstructionMethod": "ReconMethodName",
}
_NUMBERS = {
    "MagneticFieldStrength": "MagneticFieldStrength",
    "ParallelReductionFactorInPlane": "ParallelReductionFactorInPlane",
    "DoseCalibrationFactor": "DoseCalibrationFactor",
}
# These count only if every plane has the same. Times are in seconds.
_SETTINGS: dict[str, Callable[[Plane], float]] = {
    "EchoTime": lambda plane: plane.contrast.echo / 1000,
    "InversionTime": lambda plane: plane.contrast.inversion / 1000,
    "FlipAngle": lambda plane: plane.contrast.settings[0],
    "RepetitionTime": lambda plane: plane.timing.repetition,
}


def read_bids_keys(tags: Tags) -> dict[str, Any]:
    """Return the keys that hold for a whole series."""
    keys: dict[str, Any] = {
        key: text for keyword, key in _TEXTS.items() if (text := tags.name(keyword))
    }
    keys |= {key: number for keyword, key in _NUMBERS.items() if (number := tags.hint(keyword))}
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
    """Return the attributes of an image. ``keys`` are those of `read_bids_keys`."""
    keys = dict(keys)
    for key, read in _SETTINGS.items():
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
