"""Parse version 2 of the SCAN format: a packed binary header, followed by float64 voxels."""

import contextlib
import math
import struct
from collections import Counter
from collections.abc import Hashable
from datetime import UTC, datetime, timedelta
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from xvox.containers.checks import require_sane_shape
from xvox.containers.strided import StridedSource, compute_strides, read_file_size
from xvox.errors import warn
from xvox.formats.ultrasound.common import Recording
from xvox.geometry.affines import VOXEL_DIMS, Floats, compose
from xvox.storage.location import Location

_MAX_HEADER_BYTES = 2**26
_MAX_FILTERS = 2**12
_FIXED = struct.Struct("<32x2Q44x6Q")  # the offset and the size of the voxels, then their shape
_STORED_DIMS = ("dim6", "pose", "time", "j", "k", "i")
_PLANE_MODE, _CUSTOM_MODE, _LAST_MODE = 0, 3, 5
_CLUTTER_FILTER, _VELOCITY_BAND = 0, 2  # what an entry of the sixth dimension is
_BUTTERWORTH = 2  # a type of clutter filter
_PHASED_PROBE = 3


def read(location: Location) -> Recording:
    stamp = location.stamp()
    offset, sizes = _read_layout(location)
    header = _HeaderReader(location.read_exactly(0, offset), _FIXED.size)
    attrs, filters = _read_filters(header, sizes["dim6"])
    steps = header.read_floats(6)[:3]
    times_shape = (sizes["time"], sizes["pose"], sizes["k"])
    times = header.read_floats(math.prod(times_shape)).reshape(times_shape)
    header.read_bytes(4 * times.size)  # unused
    probe_to_lab = _make_poses(*header.read_floats(6 * sizes["pose"]).reshape(2, -1, 3))
    mode, probe = header.unpack("4xI4xI")
    attrs |= _read_probe(header) | _read_sequence(header) | _read_study(header)
    attrs |= {"iconeus_scan_format": "v2", "iconeus_scan_mode": _name_mode(mode, sizes["time"])}
    voxel_to_probe = _make_voxel_to_probe(steps, attrs["imaging_depth"][0], sizes)
    if probe == _PHASED_PROBE:
        warn(f"{location} is from a phased array. Its grid is taken to be Cartesian; check that.")
    always = {*VOXEL_DIMS, "time"} if mode == _PLANE_MODE else {*VOXEL_DIMS}
    dims = tuple(d for d in ("dim6", "time", "pose", *VOXEL_DIMS) if sizes[d] > 1 or d in always)
    window = attrs["power_doppler_integration_duration"]
    return Recording(
        _make_source(location, stamp, offset, sizes, dims),
        dims,
        voxel_to_probe,
        probe_to_lab,
        times,
        window if 0 < window < np.inf else None,
        {key: value for key, value in attrs.items() if value != ""},
        filters,
    )


class _HeaderReader:
    """Reads consecutive fields. A ``layout`` is a little-endian `struct` format."""

    def __init__(self, header: bytes, start: int) -> None:
        self._header, self._position = memoryview(header), start

    def read_bytes(self, size: int) -> memoryview:
        start, self._position = self._position, self._position + size
        if self._position > len(self._header):
            raise ValueError(
                f"a field of {size} bytes at {start} runs past its header of {len(self._header)}. "
                "It is damaged, or of a later version: export it again."
            )
        return self._header[start : self._position]

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self.read_bytes(struct.calcsize(f"<{layout}")))

    def read_value(self, layout: str) -> Any:
        return self.unpack(layout)[0]

    def read_named(self, **layouts: str) -> dict[Hashable, Any]:
        return {name: self.read_value(layout) for name, layout in layouts.items()}

    def read_floats(self, count: int, dtype: str = "<f8") -> Floats:
        with np.errstate(invalid="ignore"):
            return np.frombuffer(self.read_bytes(count * int(dtype[-1])), dtype).astype(np.float64)

    def read_text(self, layout: str = "I") -> str:
        return str(self.read_bytes(self.read_value(layout)), "utf-8", "replace").strip("\0 ")

    def read_texts(self, *names: str) -> dict[Hashable, Any]:
        return {f"iconeus_{name}": self.read_text() for name in names}

    def read_hex_text(self) -> str:
        text = self.read_text()
        with contextlib.suppress(ValueError):
            return bytes.fromhex(text).decode("ascii").strip("\0 ")
        return text

    def read_date(self) -> str:
        seconds = self.read_value("q")
        with contextlib.suppress(OverflowError):
            return (datetime.fromtimestamp(0, UTC) + timedelta(seconds=seconds)).isoformat()
        return ""


def _read_filters(
    header: _HeaderReader, count: int
) -> tuple[dict[Hashable, Any], dict[Hashable, list[float]]]:
    """Return the settings that only one entry of the sixth dimension has, and the shared ones.

    A shared setting has a value for each entry, which is NaN if the entry lacks it.
    """
    intents = header.unpack(f"{count}I")
    entries = [
        _read_filter(intent, _HeaderReader(bytes(header.read_bytes(20)), 0)) for intent in intents
    ]
    uses = Counter(name for entry in entries for name in entry)
    single = {name: entry[name] for entry in entries for name in entry if uses[name] == 1}
    shared = [name for name in uses if name not in single]
    return single, {name: [entry.get(name, np.nan) for entry in entries] for name in shared}


def _read_filter(intent: int, record: _HeaderReader) -> dict[Hashable, Any]:
    if intent == _VELOCITY_BAND:
        return record.read_named(velocity_min="f", velocity_max="f")
    if intent != _CLUTTER_FILTER:
        return {}
    found = record.read_named(clutter_filter_type="I", clutter_filter_window_duration="d")
    if found["clutter_filter_type"] == _BUTTERWORTH:
        return found | record.read_named(butterworth_low_cutoff="f", butterworth_high_cutoff="f")
    return found | record.read_named(svd_low_cutoff="I", svd_high_cutoff="I")


def _read_probe(header: _HeaderReader) -> dict[Hashable, Any]:
    found = header.read_named(
        probe_center_frequency="d",
        probe_pitch="d",
        probe_aperture="d",
        probe_focal_depth="d",
        probe_radius_of_curvature="d",
        probe_number_of_elements="H",
    )
    return found | {name: header.read_text("H") for name in ("probe_model_number", "probe_model")}


def _read_sequence(header: _HeaderReader) -> dict[Hashable, Any]:
    found: dict[Hashable, Any] = {"imaging_depth": list(header.unpack("2d"))}
    found |= header.read_named(
        transmit_frequency="d", pulse_repetition_frequency="d", ultrafast_sampling_frequency="d8x"
    )
    found["plane_wave_angles"] = header.read_floats(header.read_value("I")).tolist()
    header.read_bytes(24 * header.read_value("I") + 8)
    found |= header.read_named(transmit_voltage="d4x", delay_after_trigger="d")
    header.read_bytes(8 * header.read_value("I"))
    return found | header.read_named(is_multiplane="?x", power_doppler_integration_duration="d")


def _read_study(header: _HeaderReader) -> dict[Hashable, Any]:
    return {
        **header.read_texts("sequence", "project", "project_description"),
        **header.read_texts("subject", "session", "species"),
        "iconeus_gender": header.read_value("I"),
        "iconeus_transfer_datetime": header.read_date(),
        "iconeus_age_at_transfer": header.read_value("Q"),
        **header.read_texts("subject_description"),
        **header.read_named(iconeus_weight_unit="I", iconeus_weight="f"),
        **header.read_texts("treatment", "scan", "study_type"),
        **header.read_texts("task_name", "task_description", "experimenter"),
        "device_serial_number": header.read_hex_text(),
        "iconeus_hardware": header.read_hex_text(),
        "iconeus_datetime": header.read_date(),
        "iconeus_scan_type": header.read_value("I"),
        "stimulation_toggle_times": header.read_floats(header.read_value("I"), "<f4").tolist(),
        "software_version": ".".join(map(str, header.unpack("3I"))),
    }


def _read_layout(location: Location) -> tuple[int, dict[str, int]]:
    """Return the offset of the voxels, and the size of each dimension."""
    if (size := read_file_size(location)) < _FIXED.size:
        raise ValueError(f"it is cut short: {size} bytes hold no header. Copy it again.")
    offset, stated, *counts = _FIXED.unpack(location.read_exactly(0, _FIXED.size))
    require_sane_shape(counts, "its shape")
    sizes = dict(zip(("i", "k", "j", "time", "pose", "dim6"), counts, strict=True))
    if not _FIXED.size <= offset <= _MAX_HEADER_BYTES or sizes["dim6"] > _MAX_FILTERS:
        raise ValueError(
            f"its header claims {offset} bytes and {sizes['dim6']} filters, and the limits are "
            f"{_MAX_HEADER_BYTES >> 20} MiB and {_MAX_FILTERS}. Export it again."
        )
    needed = 8 * math.prod(counts)
    if stated in (0, needed) and size < offset + needed:
        raise ValueError(f"it is cut short: {size} of {offset + needed} bytes. Copy it again.")
    if (stated := stated or size - offset) != needed:
        raise ValueError(
            f"it has {stated} bytes of voxels, where its shape {sizes} needs {needed}. Export it "
            "again."
        )
    return offset, sizes


def _make_poses(translations: Floats, angles: Floats) -> Floats:
    if not ((np.abs(translations) < 1).all() and (np.abs(angles) <= 2 * np.pi).all()):
        raise ValueError(
            "a pose has a translation of 1 m or more, or an angle beyond a full turn, so its "
            "header is damaged. Export it again."
        )
    matrices = np.tile(np.eye(4), (len(angles), 1, 1))
    matrices[:, :3, :3] = Rotation.from_euler("xyz", angles).as_matrix()
    matrices[:, :3, 3] = translations
    return matrices


def _make_voxel_to_probe(steps: Floats, near_mm: float, sizes: dict[str, int]) -> Floats:
    if not (((steps > 1e-9) & (steps < 1)).all() and abs(near_mm) < 1000):
        raise ValueError(
            f"its voxel size is {steps.tolist()} m and its near depth {near_mm} mm, so its header "
            "is damaged. Export it again."
        )
    dx, dy, dz = steps
    corner = (-dx * (sizes["i"] - 1) / 2, -dy * (sizes["k"] - 1) / 2, -near_mm / 1000)
    return compose([[0, 0, dx], [dy, 0, 0], [0, -dz, 0]], corner)


def _name_mode(code: int, volumes: int) -> str:
    if code > _LAST_MODE:
        raise ValueError(f"its mode is {code}; xvox reads 0 to {_LAST_MODE}. Export it as NIfTI.")
    if code == _PLANE_MODE:
        return "2Dscan"
    return "3Dscan" if volumes == 1 else "4DscanCustom" if code == _CUSTOM_MODE else "4Dscan"


def _make_source(
    location: Location, stamp: object, offset: int, sizes: dict[str, int], dims: tuple[str, ...]
) -> StridedSource:
    return StridedSource(
        (location,),
        (stamp,),
        np.array([[0, offset]]),
        tuple(sizes[dim] for dim in dims),
        compute_strides(_STORED_DIMS, sizes, dims, 8),
        np.dtype(np.float64),
        tuple(sizes[dim] if dim in VOXEL_DIMS else 1 for dim in dims),
    )
