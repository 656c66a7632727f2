"""The JSON file beside a NIfTI file, and the attributes that its keys stand for."""

import re
from collections.abc import Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any

from xvox.errors import warn
from xvox.formats.extension import KEY
from xvox.formats.nifti.header import HUGE, beside, stem_of
from xvox.storage.location import Location

AFFINES = "ConfUSIusAffines"
PHASE_KEY = "PhaseEncodingDirection"
PET_KEYS = ("FrameTimesStart", "FrameDuration")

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
_ATTRS = {
    key: re.sub("(?<=.)([A-Z])", r"_\1", key).lower()
    for key in (*_BIDS_KEYS.split(), *_MILLISECONDS)
} | {"ConfUSIusUnits": "units", "ConfUSIusLongName": "long_name", "ConfUSIusCmap": "cmap"}
_KEYS = {attr: key for key, attr in _ATTRS.items()}
_AXIS_KEYS = ("SliceEncodingDirection", "SliceTiming", "VolumeTiming", PHASE_KEY)
_SPELLINGS = {key.lower(): key for key in (*_ATTRS, *_AXIS_KEYS, *PET_KEYS)}
_IDENTIFIERS = {"patientname", "patientid", "patientbirthdate", "accessionnumber"}
_STORE_FILES = ("zarr.json", "dataset_description.json")


def read(location: Location) -> dict[str, Any]:
    """The keys that apply to the image. Those of a nearer file override those of a farther."""
    own, merged = beside(location, ".json"), dict[str, Any]()
    for file in [*_inherited(location), own] if own else []:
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


def _inherited(location: Location) -> Iterator[Location]:
    """In a BIDS dataset, a file applies if it has our suffix and no entity that we lack."""
    folders = Path(location.address).parents if location.is_local else ()
    marked = (n for n, one in enumerate(folders) if (one / "dataset_description.json").exists())
    if (depth := next(marked, None)) is None:
        return
    *entities, suffix = stem_of(location.name).split("_")
    for folder in folders[depth::-1]:
        names = [file.stem.split("_") for file in folder.glob("*.json")]
        for parts in sorted(names, key=lambda parts: (len(parts), parts)):
            if parts[-1] == suffix and set(parts[:-1]) <= set(entities):
                yield Location.of(folder / f"{'_'.join(parts)}.json")


def to_attrs(keys: Mapping[str, Any]) -> dict[Hashable, Any]:
    return {
        _ATTRS.get(key, key): value / 1000 if _is_milliseconds(key, value) else value
        for key, value in keys.items()
        if key.lower() not in _IDENTIFIERS
    }


def from_attrs(attrs: Mapping[str, Any]) -> dict[str, Any]:
    keys = {_KEYS.get(name, name): value for name, value in attrs.items()}
    if taken := [key for key in keys if key in (*_AXIS_KEYS, AFFINES, KEY)]:
        warn(f"The attributes {taken} are not saved: those keys are made from the coordinates.")
    return {
        key: float(f"{value * 1000:.15g}") if _is_milliseconds(key, value) else value
        for key, value in keys.items()
        if key not in taken
    }


def _is_milliseconds(key: str, value: Any) -> bool:
    return key in _MILLISECONDS and isinstance(value, int | float) and abs(value) < HUGE


def to_replace(target: Path, keys: Mapping[str, Any]) -> Path | None:
    """Where the sidecar of ``target`` goes. None if what is there, or nothing, does as well."""
    # The header has a plain RepetitionTime too.
    needless, stem = set(keys) <= {"RepetitionTime"}, stem_of(target.name)
    if stem == target.name or f"{stem}.json" in _STORE_FILES:
        if needless:
            return None
        raise ValueError(f"{target} needs a sidecar. Give it another name that ends with .nii.")
    path = target.with_name(f"{stem}.json")
    endings = (".nii", ".nii.gz", ".hdr", ".hdr.gz")
    others = (target.with_name(stem + case(one)) for one in endings for case in (str, str.upper))
    sharers = [one for one in others if one.exists() and not _is_same(one, target)]
    if not sharers:
        return path
    there = Location.of(path).read_json()
    if isinstance(there, dict) and "SliceTiming" in there:
        there.setdefault("SliceEncodingDirection", "k")
    if there == keys or (there is None and needless):
        return None
    raise FileExistsError(
        f"{target} would share {path.name} with {sharers[0].name}, and needs other content in it. "
        "Save it under another name, or in another folder."
    )


def _is_same(other: Path, target: Path) -> bool:
    """Some disks ignore letter case."""
    return other.name.lower() == target.name.lower() and target.exists() and other.samefile(target)
