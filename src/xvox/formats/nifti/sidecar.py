"""The JSON file beside a NIfTI file, and the attributes that its keys stand for."""

import contextlib
import itertools
import os
import re
import sys
from collections.abc import Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any

from xvox.errors import warn
from xvox.formats.extension import KEY
from xvox.formats.nifti.header import HUGE, beside, spell_ending, stem_of
from xvox.storage.location import Location

AFFINES = "ConfUSIusAffines"
PHASE_KEY = "PhaseEncodingDirection"
PET_KEYS = ("FrameTimesStart", "FrameDuration")

_SMALL_FOLDER = 256
# In seconds as attributes.
_MILLISECONDS = {
    "ClutterFilterWindowDuration",
    "ClutterFilterWindowStride",
    "PowerDopplerIntegrationDuration",
    "PowerDopplerIntegrationStride",
}
# Which keys become attributes in snake case. A key that is added here changes what users see.
_BIDS_KEYS = """
    AcquisitionDuration BeamformingMethod BeamformingSoundVelocity BodyPart ClutterFilters
    CompoundSamplingFrequency DelayAfterTrigger DelayTime DeviceSerialNumber EchoTime
    EffectiveEchoSpacing FlipAngle FrameAcquisitionDuration InstitutionAddress InstitutionName
    InstitutionalDepartmentName Instructions InversionTime MagneticFieldStrength Manufacturer
    ManufacturersModelName MultibandAccelerationFactor PlaneWaveAngles ProbeAperture
    ProbeCenterFrequency ProbeFocalDepth ProbeManufacturer ProbeModel ProbeNumberOfElements
    ProbePitch ProbeRadiusOfCurvature ProbeSerialNumber ProbeType PulseRepetitionFrequency
    PulseSequenceType ReceiveCoilName RepetitionTime SequenceName SoftwareVersions StationName
    TaskDescription TaskName TotalReadoutTime TransmitFrequency TransmitVoltage
"""


def snake_case(key: str) -> str:
    return re.sub("(?<=[a-z])([A-Z])", r"_\1", key).lower()


_ATTRS = {key: snake_case(key) for key in (*_BIDS_KEYS.split(), *_MILLISECONDS)} | {
    "ConfUSIusUnits": "units",
    "ConfUSIusLongName": "long_name",
    "ConfUSIusCmap": "cmap",
}
_KEYS = {attr: key for key, attr in _ATTRS.items()}
_AXIS_KEYS = ("SliceEncodingDirection", "SliceTiming", "VolumeTiming", PHASE_KEY)
_SPELLINGS = {key.lower(): key for key in (*_ATTRS, *_AXIS_KEYS, *PET_KEYS)}
_IDENTIFIERS = {"patientname", "patientid", "patientbirthdate", "accessionnumber"}


def read_sidecar(location: Location) -> dict[str, Any]:
    """The keys that apply to the image. Those of a nearer file override those of a farther."""
    own, merged = beside(location, ".json"), dict[str, Any]()
    for file in [*inherited(location, ".json"), own] if own else []:
        try:
            document = file.read_json()
        except PermissionError as error:
            warn(
                f"{location} opens without a sidecar, since {file.name} is refused ({error}). "
                "If it has none, pass sidecar=False."
            )
            continue
        except ValueError as error:
            raise ValueError(f"{error} Or pass sidecar=False.") from error
        if not isinstance(document, dict | None):
            raise ValueError(
                f"its {file.name} is no JSON object. Repair it, or pass sidecar=False."
            )
        for key, value in (document or {}).items():
            merged[_SPELLINGS.get(key.lower()) or key] = value
    return merged


def inherited(location: Location, ending: str) -> Iterator[Location]:
    """In a BIDS dataset, a file applies if it has our suffix and no entity that we lack."""
    folders = Path(location.address).parents if location.is_local else ()
    marked = (n for n, one in enumerate(folders) if (one / "dataset_description.json").exists())
    if (depth := next(marked, None)) is None:
        return
    *entities, suffix = stem_of(location.name).split("_")
    for folder in folders[depth::-1]:
        stems = [stem.split("_") for stem in _guess_stems(folder, entities, suffix)]
        for parts in sorted(stems, key=lambda parts: (len(parts), parts)):
            if parts[-1] == suffix and set(parts[:-1]) <= set(entities):
                paths = (f"{folder}{os.sep}{'_'.join(parts)}{end}" for end in spell_ending(ending))
                if path := next(filter(os.path.lexists, paths), None):
                    yield Location.of(path)


def _guess_stems(folder: Path, entities: list[str], suffix: str) -> set[str]:
    """List a small folder. In a large one it costs less to try each name that BIDS allows."""
    most = min(max(_SMALL_FOLDER, 2 ** len(entities)), sys.maxsize)
    names = []
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        names = [entry.name for entry in itertools.islice(entries, most)]
    if len(names) < most:
        return {name.rpartition(".")[0] for name in names}
    counts = range(len(entities) + 1)
    subsets = (subset for count in counts for subset in itertools.combinations(entities, count))
    return {"_".join((*subset, suffix)) for subset in subsets}


def convert_to_attrs(keys: Mapping[str, Any]) -> dict[Hashable, Any]:
    return {
        _ATTRS.get(key, key): value / 1000 if _is_milliseconds(key, value) else value
        for key, value in keys.items()
        if key.lower() not in _IDENTIFIERS
    }


def convert_from_attrs(attrs: Mapping[str, Any]) -> dict[str, Any]:
    keys = {_KEYS.get(name, name): value for name, value in attrs.items()}
    if taken := [key for key in keys if key in (*_AXIS_KEYS, AFFINES, KEY)]:
        warn(f"The attributes {taken} are not saved: those keys are made from the coordinates.")
    return {
        key: float(f"{value * 1000:.15g}") if _is_milliseconds(key, value) else value
        for key, value in keys.items()
        if key not in taken
    }


def add_bids_twins(keys: dict[str, Any]) -> dict[str, Any]:
    """Give DICOM's ``modality`` and ``units`` their BIDS keys, and return what is left over."""
    left = {}
    if "Modality" not in keys and re.fullmatch("[A-Z]{2,8}", str(keys.get("modality"))):
        left["modality"] = keys["Modality"] = keys.pop("modality")
    if "Modality" in keys and "ConfUSIusUnits" in keys:
        keys["Units"] = keys["ConfUSIusUnits"]
    return left


def drop_bids_twins(keys: dict[str, Any], kept: Mapping[Hashable, Any]) -> None:
    """Remove the keys that only repeat an attribute. Our own key has the ``kept`` ones."""
    for key, value in (("Modality", kept.get("modality")), ("Units", keys.get("ConfUSIusUnits"))):
        if value is not None and keys.get(key) == value:
            del keys[key]


def _is_milliseconds(key: str, value: Any) -> bool:
    return key in _MILLISECONDS and isinstance(value, int | float) and abs(value) < HUGE
