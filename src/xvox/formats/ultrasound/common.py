"""Parts that the ultrasound readers share. Their world is the probe's, with no known anatomy."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import xarray as xr

from xvox.geometry.affines import Floats
from xvox.model.frame import WorldFrame
from xvox.model.time import DURATION, REFERENCE, UNKNOWN_UNITS
from xvox.multiscale.source import VoxelSource
from xvox.orientation.report import Evidence, Finding, OrientationReport, make_report
from xvox.storage.location import Location

_NO_ANATOMY = Finding(
    "orientation-absent",
    None,
    "The axes are the probe's elevation, depth and width, and the file does not say how the probe "
    "sat on the subject. If you know, state it with da.vox.set_orientation.",
)


def make_probe_frame(location: Location, format: str) -> WorldFrame:
    return WorldFrame("mm", evidence=Evidence(str(location), format, warnings=(_NO_ANATOMY,)))


def make_probe_report(location: Location, format: str) -> OrientationReport:
    return make_report({}, make_probe_frame(location, format).evidence, ("k", "j", "i"))


def make_time_coordinate(starts: Floats, duration: float, is_seconds: bool) -> xr.Variable:
    attrs = {"units": "s" if is_seconds else UNKNOWN_UNITS, "long_name": "Time", REFERENCE: "start"}
    return xr.Variable("time", starts, attrs | {DURATION: duration})


@dataclass(frozen=True, eq=False)
class Recording:
    """The contents of a SCAN file of either version. Matrices use the vendor's X, Y, Z in metres.

    ``voxel_to_probe`` maps (k, j, i), and ``probe_to_lab`` has one matrix for each pose.
    ``times`` is (time, pose, k or 1), and marks the ends of windows that last ``window`` seconds.
    ``filters`` has the settings that take a value for each entry of the sixth dimension.
    """

    source: VoxelSource
    dims: tuple[str, ...]
    voxel_to_probe: Floats
    probe_to_lab: Floats
    times: Floats | None
    window: float | None
    attrs: dict[Hashable, Any]
    filters: dict[Hashable, list[float]] = field(default_factory=dict)
