"""Sidecar lists with an entry for each volume or slice are coordinates, so they follow a crop."""

from collections.abc import Collection, Hashable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from xvox.errors import warn
from xvox.formats.nifti.sidecar import snake_case
from xvox.geometry.affines import VOXEL_DIMS
from xvox.geometry.units import DURATIONS, duration_ratio

# These are lists also for one volume. The last two are dcm2niix's, and all others BIDS's.
_ALWAYS_LISTS = """
    DecayCorrectionFactor PromptRate RandomRate ScaleFactor ScatterFraction SinglesRate
    DecayFactor FrameReferenceTime
""".split()  # noqa: SIM905
_NUMBERS_OR_LISTS = """
    BigDelta EchoTime FlipAngle InversionTime LabelingDuration PostLabelingDelay
    RepetitionTimePreparation SmallDelta VascularCrushingVENC
""".split()  # noqa: SIM905
# Lists of numbers whose length can match that of an axis by chance.
_OTHER_LISTS = """
    AcquisitionMatrix AcquisitionVoxelSize BackgroundSuppressionPulseTime BolusCutOffDelayTime
    ImageOrientationPatient ImageOrientationPatientDICOM ImagePositionPatient LabelingOrientation
    MatrixSize NumberShots PixelSpacing PlaneWaveAngles ProbeAperture ReconFilterSize
    ReconMethodParameterValues Resolution ShimSetting TablePosition WindowCenter WindowWidth
    FrameDuration FrameTimesStart
""".split()  # noqa: SIM905
_NAMES = {key: snake_case(key) for key in (*_ALWAYS_LISTS, *_NUMBERS_OR_LISTS)}
_UNITS = dict.fromkeys(_NUMBERS_OR_LISTS, "s") | {
    "FlipAngle": "degree",
    "VascularCrushingVENC": "cm/s",
}
_LIST_KEYS = {name: key for key, name in _NAMES.items()}


def _is_numbers(value: Any) -> bool:
    return isinstance(value, list) and all(type(entry) in (int, float) for entry in value)


def _is_unknown_key(key: str) -> bool:
    return key[:1].isupper() and key not in (*_NAMES, *_OTHER_LISTS)


def _dim_of(key: str, value: Any, volumes: Mapping[str, int], slices: Mapping[str, int]) -> str:
    """Return the dimension that a key's list runs along, or "" if it has none."""
    if not _is_numbers(value) or not (key in _NAMES or _is_unknown_key(key)):
        return ""
    if "Slice" in key:
        sizes = {**slices, **volumes}
    else:
        sizes = {**volumes, **slices} if key in _ALWAYS_LISTS else dict(volumes)
    return next((dim for dim, size in sizes.items() if size == len(value)), "")


def is_mistakable(
    key: str, value: Any, volumes: Mapping[str, int], slices: Mapping[str, int]
) -> bool:
    """Return whether an attribute of the user's would be read back as a coordinate."""
    return key not in _NAMES and bool(_dim_of(key, value, volumes, slices))


def take_coordinates(
    keys: dict[str, Any],
    volumes: Mapping[str, int],
    slices: Mapping[str, int],
    kept: Collection[Hashable],
    attributes: Collection[Hashable],
) -> dict[Hashable, xr.Variable]:
    """Remove the lists from ``keys``. Our own key has the ``kept`` ones, and the ``attributes``."""
    coords: dict[Hashable, xr.Variable] = {}
    for key in list(keys):
        name = _NAMES.get(key, key)
        if name in kept and (key in _NAMES or _is_unknown_key(key)):
            del keys[key]
        elif key not in attributes and (dim := _dim_of(key, keys[key], volumes, slices)):
            coords[name] = xr.Variable(dim, np.array(keys.pop(key), float), _attrs_of(key))
    return coords


def _attrs_of(key: str) -> dict[str, str]:
    return {"units": _UNITS[key]} if key in _UNITS else {}


def describe_frame_lists(
    array: xr.DataArray, fourth: list[Hashable]
) -> tuple[dict[str, Any], list[str]]:
    """Return the keys, and the coordinates that they hold whole."""
    keys, held = {}, []
    for name, coordinate in array.coords.variables.items():
        key = _LIST_KEYS.get(str(name), str(name))
        is_along_axis = coordinate.ndim == 1 and coordinate.dims[0] in (*fourth, *VOXEL_DIMS)
        if not (key in _NAMES or _is_unknown_key(key)) or coordinate.dtype.kind not in "iuf":
            continue
        if (is_along_axis or not coordinate.ndim) and np.isfinite(coordinate.values).all():
            values, units = coordinate.values, str(coordinate.attrs.get("units"))
            if _UNITS.get(key) == "s" and units in DURATIONS and units != "s":
                values = np.round(values * duration_ratio(units, "s"), 12)
            keys[key] = np.array(values, ndmin=int(key not in _UNITS))
            is_plain = coordinate.attrs == _attrs_of(key) and coordinate.dtype == float
            is_plain &= name not in array.dims
            if is_plain and fourth and coordinate.dims == tuple(fourth) and "Slice" not in key:
                held.append(str(name))
    return {key: values.tolist() for key, values in keys.items()}, held


def drop_misfits(keys: dict[str, Any], count: int, slices: int) -> dict[str, Any]:
    """Leave out the lists among attributes, which a selection of volumes has made wrong."""
    stale = [
        key
        for key in _NAMES
        if _is_numbers(keys.get(key)) and len(keys[key]) not in (1, count, slices)
        if count > 1 or key in _ALWAYS_LISTS
    ]
    if stale:
        warn(
            f"The attributes {stale} are not saved, since they have no entry for exactly each of "
            f"the {count} volumes. As coordinates, such lists follow a selection."
        )
    return {key: value for key, value in keys.items() if key not in stale}
