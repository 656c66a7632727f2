"""What ``ScanParameters.mat`` says of a stream."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from xvox.formats.hdf5 import hdf5_file
from xvox.formats.ultrasound import count_at, numbers, optional_number, read_field
from xvox.geometry.affines import Floats
from xvox.storage.location import Location

# In voxels. Positions may have been stored in single precision.
_UNEVENNESS = 0.1


@dataclass(frozen=True)
class Axis:
    size: int
    start: float
    step: float


@dataclass(frozen=True, eq=False)
class Parameters:
    """A buffer spans ``repeats`` frames; each of its images ``ensemble``, ``shift`` apart."""

    depth: Axis
    lateral: Axis
    repeats: int
    ensemble: int
    shift: int
    attrs: dict[Hashable, Any]

    @property
    def images(self) -> int:
        return (self.repeats - self.ensemble) // self.shift + 1

    @classmethod
    def of(cls, file: Location, is_doppler: bool) -> "Parameters":
        try:
            with file.open() as opened:
                if opened.read(10) == b"MATLAB 5.0":
                    raise ValueError("it is not of MATLAB 7.3. Save it again with -v7.3.")
            with hdf5_file(file) as top:
                return cls._within(top, is_doppler)
        except FileNotFoundError:
            raise FileNotFoundError(
                f"{file} does not exist, and an EchoFrame stream has no geometry without it. Put "
                "it there, or pass meta_path=."
            ) from None
        except ValueError as error:
            raise ValueError(f"{file.name} cannot be used: {error}") from error

    @classmethod
    def _within(cls, top: Any, is_doppler: bool) -> "Parameters":
        cropped = optional_number(top, "PDISpec/cropPDI" if is_doppler else "ReconSpec/cropBF")
        region = numbers(top, "ReconSpec/croppingROI").ravel() if cropped else None
        depth, lateral = (
            _axis(top, name, None if region is None else region[cut])
            for name, cut in (("z", slice(2)), ("x", slice(2, None)))
        )
        repeats, ensemble, shift = count_at(top, "ReceiveSpec/nRepeats"), 1, 1
        if is_doppler:
            ensemble, shift = (count_at(top, f"PDISpec/{n}Size") for n in ("ensemble", "shift"))
        return cls(depth, lateral, repeats, ensemble, shift, _attrs(top))


def _axis(top: Any, name: str, ends: Floats | None) -> Axis:
    places = numbers(top, f"ReconSpec/{name}Axis", f"ReconSpec/{name}_axis").ravel()
    count = len(places)
    step = (places[-1] - places[0]) / (count - 1) if count > 1 and _are_mm(places) else 0.0
    if abs(step) < 1e-9 or np.ptp(places - step * np.arange(count)) > _UNEVENNESS * abs(step):
        raise ValueError(f"its {name}Axis is not two or more evenly spaced positions. Correct it.")
    if ends is None:
        return Axis(count, float(places[0]), float(step))
    if len(ends) != 2 or not 0 <= ends[0] <= ends[1] < count or (ends % 1).any():
        raise ValueError(
            f"its croppingROI has {ends[:4].tolist()} for {name}, which are not a first and a last "
            f"voxel from 0 to {count - 1}. If it counts from 1, subtract 1."
        )
    return Axis(int(ends[1] - ends[0]) + 1, float(places[int(ends[0])]), float(step))


def _are_mm(places: Floats) -> bool:
    return bool((np.abs(places) < 1e6).all())


def _attrs(top: Any) -> dict[Hashable, Any]:
    elements = optional_number(top, "ProbeSpec/nElementsX", "ProbeSpec/nElements")
    pitch = optional_number(top, "ProbeSpec/pitchX", "ProbeSpec/pitch")
    pulse = optional_number(top, "ReceiveSpec/transmitReceiveTimeMus")
    steer = read_field(top, "TransmitSpec/steerX", "TransmitSpec/steer")
    angles = steer.ravel().tolist() if steer is not None and steer.dtype.kind in "iuf" else None
    pulses = 1e6 / pulse if pulse and 1e-6 < pulse < 1e12 else None
    method = read_field(top, "ReconSpec/method")
    codes = method.astype("<u2").tobytes() if method is not None and method.dtype == "u2" else b""
    found = {
        "probe_number_of_elements": elements and int(elements),
        "probe_pitch": pitch and 1000 * pitch,
        "plane_wave_angles": angles,
        "pulse_repetition_frequency": pulses,
        "compound_sampling_frequency": pulses / len(angles) if pulses and angles else None,
        "beamforming_method": codes.decode("utf-16-le", "replace"),
        "transmit_frequency": optional_number(top, "ProbeSpec/Fc"),
        "beamforming_sound_velocity": optional_number(top, "ReconSpec/c0"),
    }
    return {key: value for key, value in found.items() if value}
