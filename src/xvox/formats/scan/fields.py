"""The fields of a version 2 header, which follow each other with no padding."""

import contextlib
import struct
from collections import Counter
from collections.abc import Hashable
from datetime import UTC, datetime, timedelta
from typing import Any

import numpy as np

from xvox.geometry.affines import Floats

_CLUTTER_FILTER, _VELOCITY_BAND, _BUTTERWORTH = 0, 2, 2


class Fields:
    def __init__(self, header: bytes, start: int) -> None:
        self._header, self._position = memoryview(header), start

    def raw(self, size: int) -> memoryview:
        start, self._position = self._position, self._position + size
        if self._position > len(self._header):
            raise ValueError(
                f"a field of {size} bytes at {start} runs past its header of {len(self._header)}. "
                "It is damaged, or of a later version: export it again."
            )
        return self._header[start : self._position]

    def take(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self.raw(struct.calcsize(f"<{layout}")))

    def one(self, layout: str) -> Any:
        return self.take(layout)[0]

    def named(self, **layouts: str) -> dict[Hashable, Any]:
        return {name: self.one(layout) for name, layout in layouts.items()}

    def floats(self, count: int, dtype: str = "<f8") -> Floats:
        with np.errstate(invalid="ignore"):
            return np.frombuffer(self.raw(count * int(dtype[-1])), dtype).astype(np.float64)

    def text(self, layout: str = "I") -> str:
        return str(self.raw(self.one(layout)), "utf-8", "replace").strip("\0 ")

    def texts(self, *names: str) -> dict[Hashable, Any]:
        return {f"iconeus_{name}": self.text() for name in names}

    def hex_text(self) -> str:
        text = self.text()
        with contextlib.suppress(ValueError):
            return bytes.fromhex(text).decode("ascii").strip("\0 ")
        return text

    def date(self) -> str:
        seconds = self.one("q")
        with contextlib.suppress(OverflowError):
            return (datetime.fromtimestamp(0, UTC) + timedelta(seconds=seconds)).isoformat()
        return ""


def read_filters(
    fields: Fields, count: int
) -> tuple[dict[Hashable, Any], dict[Hashable, list[float]]]:
    """Return the settings that one entry of the sixth dimension has, and those that several have.

    The latter have a value for each entry, which is NaN where it lacks the setting.
    """
    intents = fields.take(f"{count}I")
    entries = [_filter(intent, Fields(bytes(fields.raw(20)), 0)) for intent in intents]
    uses = Counter(name for entry in entries for name in entry)
    single = {name: entry[name] for entry in entries for name in entry if uses[name] == 1}
    shared = [name for name in uses if name not in single]
    return single, {name: [entry.get(name, np.nan) for entry in entries] for name in shared}


def _filter(intent: int, record: Fields) -> dict[Hashable, Any]:
    if intent == _VELOCITY_BAND:
        return record.named(velocity_min="f", velocity_max="f")
    if intent != _CLUTTER_FILTER:
        return {}
    found = record.named(clutter_filter_type="I", clutter_filter_window_duration="d")
    if found["clutter_filter_type"] == _BUTTERWORTH:
        return found | record.named(butterworth_low_cutoff="f", butterworth_high_cutoff="f")
    return found | record.named(svd_low_cutoff="I", svd_high_cutoff="I")


def read_probe(fields: Fields) -> dict[Hashable, Any]:
    found = fields.named(
        probe_center_frequency="d",
        probe_pitch="d",
        probe_aperture="d",
        probe_focal_depth="d",
        probe_radius_of_curvature="d",
        probe_number_of_elements="H",
    )
    return found | {"probe_model_number": fields.text("H"), "probe_model": fields.text("H")}


def read_sequence(fields: Fields) -> dict[Hashable, Any]:
    found: dict[Hashable, Any] = {"imaging_depth": list(fields.take("2d"))}
    found |= fields.named(
        transmit_frequency="d", pulse_repetition_frequency="d", ultrafast_sampling_frequency="d8x"
    )
    found["plane_wave_angles"] = fields.floats(fields.one("I")).tolist()
    fields.raw(24 * fields.one("I") + 8)
    found |= fields.named(transmit_voltage="d4x", delay_after_trigger="d")
    fields.raw(8 * fields.one("I"))
    return found | fields.named(is_multiplane="?x", power_doppler_integration_duration="d")


def read_study(fields: Fields) -> dict[Hashable, Any]:
    return {
        **fields.texts("sequence", "project", "project_description"),
        **fields.texts("subject", "session", "species"),
        "iconeus_gender": fields.one("I"),
        "iconeus_transfer_datetime": fields.date(),
        "iconeus_age_at_transfer": fields.one("Q"),
        **fields.texts("subject_description"),
        **fields.named(iconeus_weight_unit="I", iconeus_weight="f"),
        **fields.texts("treatment", "scan", "study_type"),
        **fields.texts("task_name", "task_description", "experimenter"),
        "device_serial_number": fields.hex_text(),
        "iconeus_hardware": fields.hex_text(),
        "iconeus_datetime": fields.date(),
        "iconeus_scan_type": fields.one("I"),
        "stimulation_toggle_times": fields.floats(fields.one("I"), "<f4").tolist(),
        "software_version": ".".join(map(str, fields.take("3I"))),
    }
