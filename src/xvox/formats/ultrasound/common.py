"""What the readers of functional ultrasound share.
What both versions of SCAN record.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xvox.geometry.affines import Floats
from xvox.model.frame import WorldFrame
from xvox.multiscale.source import VoxelSource
from xvox.orientation.report import Evidence, Finding, OrientationReport, make_report
from xvox.storage.location import Location

_MAX_FIELD_VALUES = 2**24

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


def find_dataset(top: Any, path: str) -> Any:
    """None if it is absent or empty. HDF5 would give zeros for one that was never written."""
    found = top.get(path)
    if getattr(found, "shape", None) is None or not found.size or found.attrs.get("MATLAB_empty"):
        return None
    if found.external or found.is_virtual:
        raise ValueError(f"its {path} is kept in other files. Gather it with h5repack.")
    chunks = found.chunks or found.shape
    count = math.prod(-(-size // chunk) for size, chunk in zip(found.shape, chunks, strict=True))
    if not found.id.get_storage_size() or (found.chunks and found.id.get_num_chunks() < count):
        raise ValueError(f"its {path} was never written in full. Export the file again.")
    if math.prod(found.chunks or ()) * found.dtype.itemsize > 2**31:
        raise ValueError(f"the chunks of its {path} are over the limit of 2 GiB. Use h5repack.")
    return found


def read_field(top: Any, *paths: str) -> NDArray[Any] | None:
    """The first that is there."""
    for path in paths:
        if (found := find_dataset(top, path)) is not None:
            if found.size * max(found.dtype.itemsize // 8, 1) > _MAX_FIELD_VALUES:
                raise ValueError(f"its {path} has over {_MAX_FIELD_VALUES} values. Check the file.")
            return np.asarray(found[()])
    return None


def read_numbers(top: Any, *paths: str) -> NDArray[np.float64]:
    values = read_field(top, *paths)
    if values is None or values.dtype.kind not in "biuf":
        raise ValueError(f"it has no numbers at {' or '.join(paths)}. Check that it is whole.")
    return values.astype(np.float64)


def read_count(top: Any, path: str) -> int:
    values = read_numbers(top, path).ravel()
    if len(values) != 1 or not 1 <= values[0] < 2**31 or values[0] % 1:
        raise ValueError(f"its {path} is {values[:4].tolist()}, not a count. Check the file.")
    return int(values[0])


def read_positive_number(top: Any, *paths: str) -> float | None:
    """None unless it is one positive number."""
    values = read_field(top, *paths)
    if values is None or values.dtype.kind not in "biuf" or values.size != 1:
        return None
    return float(values.item()) if 0 < values.item() < np.inf else None


@dataclass(frozen=True, eq=False)
class Recording:
    """Matrices are in the vendor's terms: X, Y, Z in metres.

    ``voxel_to_probe`` maps (k, j, i), and ``probe_to_lab`` has one matrix for each pose.
    ``times`` is (time, pose, k or 1), and marks the ends of windows that last ``window`` seconds.
    ``filters`` has the settings that several entries of the sixth dimension have.
    """

    source: VoxelSource
    dims: tuple[str, ...]
    voxel_to_probe: Floats
    probe_to_lab: Floats
    times: Floats | None
    window: float | None
    attrs: dict[Hashable, Any]
    filters: dict[Hashable, list[float]] = field(default_factory=dict)
