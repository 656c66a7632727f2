"""Convert the keys of a NIfTI file's BIDS sidecar to and from attributes and coordinates.

A list with one entry per volume or slice becomes a coordinate, so that it follows a selection.
``volumes`` and ``slices`` map the dimension of each to its length. `timing` handles the time keys.
"""

import contextlib
import itertools
import os
import re
import sys
from collections.abc import Collection, Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from xvox.errors import warn
from xvox.formats.extension import KEY
from xvox.formats.medical.nifti.header import MAX_NUMBER, find_companion, spell_ending, strip_ending
from xvox.geometry.affines import VOXEL_DIMS
from xvox.geometry.units import DURATIONS, duration_ratio
from xvox.storage.location import Location

_Sizes = Mapping[str, int]

AFFINES = "ConfUSIusAffines"
PHASE_KEY = "PhaseEncodingDirection"
PET_KEYS = ("FrameTimesStart", "FrameDuration")

_MAX_LISTED_ENTRIES = 256
# These keys are in milliseconds, and their attributes in seconds.
_MILLISECONDS = {
    "ClutterFilterWindowDuration",
    "ClutterFilterWindowStride",
    "PowerDopplerIntegrationDuration",
    "PowerDopplerIntegrationStride",
}
# These keys become attributes in snake case. Adding one changes the names that users see.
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

# These are lists even for one volume. The last two are dcm2niix's, and all others BIDS's.
_ALWAYS_LISTS = """
    DecayCorrectionFactor PromptRate RandomRate ScaleFactor ScatterFraction SinglesRate
    DecayFactor FrameReferenceTime
""".split()  # noqa: SIM905
_NUMBERS_OR_LISTS = """
    BigDelta EchoTime FlipAngle InversionTime LabelingDuration PostLabelingDelay
    RepetitionTimePreparation SmallDelta VascularCrushingVENC
""".split()  # noqa: SIM905
# These lists are never coordinates, although their length can match that of an axis by chance.
_OTHER_LISTS = """
    AcquisitionMatrix AcquisitionVoxelSize BackgroundSuppressionPulseTime BolusCutOffDelayTime
    ImageOrientationPatient ImageOrientationPatientDICOM ImagePositionPatient LabelingOrientation
    MatrixSize NumberShots PixelSpacing PlaneWaveAngles ProbeAperture ReconFilterSize
    ReconMethodParameterValues Resolution ShimSetting TablePosition WindowCenter WindowWidth
    FrameDuration FrameTimesStart
""".split()  # noqa: SIM905


def _to_snake_case(key: str) -> str:
    return re.sub("(?<=[a-z])([A-Z])", r"_\1", key).lower()


_ATTRS = {key: _to_snake_case(key) for key in (*_BIDS_KEYS.split(), *_MILLISECONDS)} | {
    "ConfUSIusUnits": "units",
    "ConfUSIusLongName": "long_name",
    "ConfUSIusCmap": "cmap",
}
_KEYS = {attr: key for key, attr in _ATTRS.items()}
_AXIS_KEYS = ("SliceEncodingDirection", "SliceTiming", "VolumeTiming", PHASE_KEY)
_SPELLINGS = {key.lower(): key for key in (*_ATTRS, *_AXIS_KEYS, *PET_KEYS)}
_IDENTIFIERS = {"patientname", "patientid", "patientbirthdate", "accessionnumber"}
_LIST_NAMES = {key: _to_snake_case(key) for key in (*_ALWAYS_LISTS, *_NUMBERS_OR_LISTS)}
_LIST_KEYS = {name: key for key, name in _LIST_NAMES.items()}
_UNITS = dict.fromkeys(_NUMBERS_OR_LISTS, "s")
_UNITS |= {"FlipAngle": "degree", "VascularCrushingVENC": "cm/s"}


def read_sidecar(location: Location) -> dict[str, Any]:
    """Return the keys that apply to the image. A nearer file overrides a farther one."""
    own = find_companion(location, ".json")
    merged: dict[str, Any] = {}
    for file in [*find_inherited(location, ".json"), own] if own else []:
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


def find_inherited(location: Location, ending: str) -> Iterator[Location]:
    """Yield the BIDS files with the image's suffix and no entity that it lacks, farthest first."""
    folders = Path(location.address).parents if location.is_local else ()
    roots = (n for n, path in enumerate(folders) if (path / "dataset_description.json").exists())
    if (depth := next(roots, None)) is None:
        return
    *entities, suffix = strip_ending(location.name).split("_")
    for folder in folders[depth::-1]:
        stems = [stem.split("_") for stem in _guess_stems(folder, entities, suffix)]
        for parts in sorted(stems, key=lambda parts: (len(parts), parts)):
            if parts[-1] == suffix and set(parts[:-1]) <= set(entities):
                paths = (f"{folder}{os.sep}{'_'.join(parts)}{end}" for end in spell_ending(ending))
                if path := next(filter(os.path.lexists, paths), None):
                    yield Location.parse(path)


def _guess_stems(folder: Path, entities: list[str], suffix: str) -> set[str]:
    """List a small folder. In a large one it costs less to try each name that BIDS allows."""
    limit = min(max(_MAX_LISTED_ENTRIES, 2 ** len(entities)), sys.maxsize)
    names = []
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        names = [entry.name for entry in itertools.islice(entries, limit)]
    if len(names) < limit:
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


def add_bids_aliases(keys: dict[str, Any]) -> dict[str, Any]:
    """Add the BIDS keys for DICOM's ``modality`` and ``units``. Return the replaced attributes."""
    replaced = {}
    if "Modality" not in keys and re.fullmatch("[A-Z]{2,8}", str(keys.get("modality"))):
        replaced["modality"] = keys["Modality"] = keys.pop("modality")
    if "Modality" in keys and "ConfUSIusUnits" in keys:
        keys["Units"] = keys["ConfUSIusUnits"]
    return replaced


def drop_bids_aliases(keys: dict[str, Any], kept: Mapping[Hashable, Any]) -> None:
    """Remove the keys that only repeat an attribute. ``kept`` has the extension's attributes."""
    for key, value in (("Modality", kept.get("modality")), ("Units", keys.get("ConfUSIusUnits"))):
        if value is not None and keys.get(key) == value:
            del keys[key]


def _is_milliseconds(key: str, value: Any) -> bool:
    return key in _MILLISECONDS and isinstance(value, int | float) and abs(value) < MAX_NUMBER


def _is_numbers(value: Any) -> bool:
    return isinstance(value, list) and all(type(entry) in (int, float) for entry in value)


def _may_be_coordinate(key: str) -> bool:
    """Return true for the known lists by volume, and for unknown keys in BIDS's style."""
    return key in _LIST_NAMES or (key[:1].isupper() and key not in _OTHER_LISTS)


def _find_list_dim(key: str, value: Any, volumes: _Sizes, slices: _Sizes) -> str:
    """Return the dimension that a key's list runs along, or "" if it has none."""
    if not _is_numbers(value) or not _may_be_coordinate(key):
        return ""
    if "Slice" in key:
        sizes = {**slices, **volumes}
    else:
        sizes = {**volumes, **slices} if key in _ALWAYS_LISTS else dict(volumes)
    return next((dim for dim, size in sizes.items() if size == len(value)), "")


def looks_like_coordinate(key: str, value: Any, volumes: _Sizes, slices: _Sizes) -> bool:
    """Return whether an attribute of the user's would be read back as a coordinate."""
    return key not in _LIST_NAMES and bool(_find_list_dim(key, value, volumes, slices))


def take_list_coordinates(
    keys: dict[str, Any],
    volumes: _Sizes,
    slices: _Sizes,
    kept: Collection[Hashable],
    attributes: Collection[Hashable],
) -> dict[Hashable, xr.Variable]:
    """Remove the lists from ``keys``, and return them as coordinates.

    The extension already has the coordinates in ``kept``, and marks ``attributes`` as such.
    """
    coords: dict[Hashable, xr.Variable] = {}
    for key in list(keys):
        name = _LIST_NAMES.get(key, key)
        if name in kept and _may_be_coordinate(key):
            del keys[key]
        elif key not in attributes and (dim := _find_list_dim(key, keys[key], volumes, slices)):
            coords[name] = xr.Variable(dim, np.array(keys.pop(key), float), _make_list_attrs(key))
    return coords


def _make_list_attrs(key: str) -> dict[str, str]:
    return {"units": _UNITS[key]} if key in _UNITS else {}


def describe_frame_lists(
    array: xr.DataArray, fourth: list[Hashable]
) -> tuple[dict[str, Any], list[str]]:
    """Return the keys for lists by volume or slice, and the coordinates that they hold exactly."""
    keys, held = {}, []
    for name, coordinate in array.coords.variables.items():
        key = _LIST_KEYS.get(str(name), str(name))
        is_along_axis = coordinate.ndim == 1 and coordinate.dims[0] in (*fourth, *VOXEL_DIMS)
        if not _may_be_coordinate(key) or coordinate.dtype.kind not in "iuf":
            continue
        if (is_along_axis or not coordinate.ndim) and np.isfinite(coordinate.values).all():
            values, units = coordinate.values, str(coordinate.attrs.get("units"))
            if _UNITS.get(key) == "s" and units in DURATIONS and units != "s":
                values = np.round(values * duration_ratio(units, "s"), 12)
            keys[key] = np.array(values, ndmin=int(key not in _UNITS))
            is_plain = coordinate.attrs == _make_list_attrs(key) and coordinate.dtype == float
            is_plain &= name not in array.dims
            if is_plain and fourth and coordinate.dims == tuple(fourth) and "Slice" not in key:
                held.append(str(name))
    return {key: values.tolist() for key, values in keys.items()}, held


def drop_stale_lists(keys: dict[str, Any], count: int, slices: int) -> dict[str, Any]:
    """Leave out the lists among the attributes that a selection of volumes has made stale."""
    stale = [
        key
        for key in _LIST_NAMES
        if _is_numbers(keys.get(key)) and len(keys[key]) not in (1, count, slices)
        if count > 1 or key in _ALWAYS_LISTS
    ]
    if stale:
        warn(
            f"The attributes {stale} are not saved, since they do not have one entry for each of "
            f"the {count} volumes. As coordinates, such lists follow a selection."
        )
    return {key: value for key, value in keys.items() if key not in stale}
