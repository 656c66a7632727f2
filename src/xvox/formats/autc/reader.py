"""The reader contract for AUTC. Its files have no geometry or timing, so the caller gives them."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from xvox.formats.autc import PATTERN
from xvox.formats.autc.records import DIMS, blocks_of, without_ends
from xvox.formats.contract import ImageDescriptor, require_no_image
from xvox.formats.packed import PackedSource
from xvox.formats.ultrasound import probe_frame, probe_report
from xvox.geometry.affines import Floats, scaling
from xvox.model.stored import StoredLevel, StoredPyramid
from xvox.model.timing import DURATION, REFERENCE, UNKNOWN_UNITS
from xvox.orientation.report import OrientationReport
from xvox.storage.location import Location


def read(
    location: Location,
    image: str | None,
    *,
    spacing: ArrayLike | None = None,
    origin: ArrayLike | None = None,
    dats_pattern: str = PATTERN,
    skip_first_blocks: int = 0,
    skip_last_blocks: int = 0,
    block_times: ArrayLike | None = None,
    compound_sampling_frequency: float | None = None,
    pulse_repetition_frequency: float | None = None,
    plane_wave_angles: ArrayLike | None = None,
    transmit_frequency: float | None = None,
    beamforming_sound_velocity: float | None = None,
    beamforming_method: str | None = None,
    probe_n_elements: int | None = None,
    probe_pitch: float | None = None,
) -> ImageDescriptor:
    require_no_image(image, "an AUTC recording")
    source = without_ends(blocks_of(location, dats_pattern), skip_first_blocks, skip_last_blocks)
    attrs = _positive(
        compound_sampling_frequency=compound_sampling_frequency,
        pulse_repetition_frequency=pulse_repetition_frequency,
        transmit_frequency=transmit_frequency,
        beamforming_sound_velocity=beamforming_sound_velocity,
        probe_pitch=probe_pitch,
    )
    if probe_n_elements is not None:
        attrs["probe_number_of_elements"] = int(_numbers(probe_n_elements, "probe_n_elements", ()))
    if plane_wave_angles is not None:
        angles = np.ravel(plane_wave_angles)
        attrs["plane_wave_angles"] = _numbers(angles, "plane_wave_angles", angles.shape).tolist()
    if beamforming_method is not None:
        attrs["beamforming_method"] = beamforming_method
    pyramid = StoredPyramid((StoredLevel(source, _matrix(spacing, origin, source.shape[-1])),))
    time = _time(source, skip_first_blocks, block_times, attrs)
    frame = probe_frame(location, "autc")
    return ImageDescriptor(
        pyramid, DIMS, frame, {"time": time}, "iq", attrs=attrs, is_intensities=True
    )


def check_orientation(location: Location, image: str | None) -> OrientationReport:
    require_no_image(image, "an AUTC recording")
    blocks_of(location, PATTERN)
    return probe_report(location, "autc")


def _numbers(given: Any, name: str, shape: tuple[int, ...]) -> Floats:
    values = np.asarray(given)
    if values.dtype.kind not in "iuf" or values.shape != shape or not np.isfinite(values).all():
        wanted = f"{shape[0]} numbers" if shape else "a number"
        raise ValueError(f"{name}= must be {wanted}, not {np.array2string(values, threshold=6)}.")
    return values.astype(np.float64)


def _positive(**given: Any) -> dict[Hashable, Any]:
    found: dict[Hashable, Any] = {
        key: float(_numbers(one, key, ())) for key, one in given.items() if one is not None
    }
    for key, value in found.items():
        if value <= 0:
            raise ValueError(f"{key}= must be positive, not {value}.")
    return found


def _matrix(spacing: ArrayLike | None, origin: ArrayLike | None, width: int) -> Floats:
    if spacing is None:
        raise ValueError(
            "AUTC files do not record their voxel size. Pass spacing=(elevation, depth, lateral), "
            "in mm."
        )
    if not ((steps := _numbers(spacing, "spacing", (3,))) > 0).all():
        raise ValueError(f"spacing= must be positive, not {steps.tolist()}.")
    if origin is None:
        origin = (0, steps[1] / 2, -steps[2] * (width - 1) / 2)
    return scaling(steps, _numbers(origin, "origin", (3,)))


def _time(
    source: PackedSource, skipped: int, block_times: ArrayLike | None, attrs: dict[Hashable, Any]
) -> xr.Variable:
    """Without a frame rate it counts frames."""
    rate, frames = attrs.get("compound_sampling_frequency"), source.block[0]
    if block_times is None:
        times = (skipped * frames + np.arange(source.shape[0])) / (rate or 1)
    elif rate is None:
        raise ValueError("block_times= needs compound_sampling_frequency= too, to time each frame.")
    else:
        starts = _numbers(block_times, "block_times", (len(source.starts),))
        times = np.add.outer(starts, np.arange(frames) / rate).ravel()
        if not (np.diff(times) > 0).all():
            raise ValueError(
                f"block_times= must rise by about {frames / rate:g} s a block or more."
            )
    angles, pulses = attrs.get("plane_wave_angles"), attrs.get("pulse_repetition_frequency")
    duration = len(angles) / pulses if rate and angles and pulses else 1 / (rate or 1)
    described = {"units": "s" if rate else UNKNOWN_UNITS, "long_name": "Time", REFERENCE: "start"}
    return xr.Variable("time", times, described | {DURATION: duration})
