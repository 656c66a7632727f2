"""Open an array that has no geometry of its own: an HDF5 dataset, or a plain Zarr array."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from xvox.containers.checks import require_sane_shape
from xvox.containers.hdf5 import DatasetSource, find_dataset, open_hdf5
from xvox.formats.base import (
    ImageDescriptor,
    ImageSelectionError,
    Reader,
    derive_report,
    report_no_anatomy,
    select_image,
)
from xvox.formats.calibration import Calibration, Spacing, calibrate
from xvox.geometry.affines import VOXEL_DIMS
from xvox.model.frame import WorldFrame
from xvox.model.time import make_regular_time
from xvox.multiscale.adapters import RearrangedSource
from xvox.multiscale.source import VoxelSource
from xvox.orientation.report import Evidence, OrientationReport
from xvox.storage.location import Location

_NO_ANATOMY = report_no_anatomy("A bare array does not record how its axes lay in the body.")
_DIMS = {"z": "k", "y": "j", "x": "i", "t": "time", "c": "channel"}
_MAX_OBJECTS = 2**14
_ROWS_PER_READ = 64


@dataclass(frozen=True, eq=False)
class BareArray:
    """``names`` are those that the file gives its axes, if any."""

    source: VoxelSource
    names: Sequence[str]
    name: str

    def describe(
        self,
        location: Location,
        format: str,
        spacing: Spacing,
        units: str | None,
        dims: Sequence[str] | None,
    ) -> ImageDescriptor:
        from xvox.multiscale.dask_array import StoredLevel, StoredPyramid

        axes = self._name_axes(dims)
        source = RearrangedSource(self.source, tuple(axes.values()))
        affine, units = calibrate(Calibration(), source.shape[-3], spacing, units, location)
        coords: dict[Hashable, xr.Variable] = {}
        if "time" in axes:
            coords["time"] = make_regular_time(source.shape[[*axes].index("time")], 0.0, 1.0, None)
        pyramid = StoredPyramid((StoredLevel(source, affine),))
        frame = _make_frame(location, format, units)
        return ImageDescriptor(pyramid, tuple(axes), frame, coords, self.name)

    def _name_axes(self, given: Sequence[str] | None) -> dict[str, int | None]:
        """Return the stored axis for each dimension, ending with k, j and i."""
        count = len(self.source.shape)
        if count < 2:
            raise ValueError(f"{self.name} has the shape {self.source.shape}, so it is no image.")
        stated = self.names if given is None else given
        names = [_DIMS.get(str(name).lower(), str(name)) for name in stated]
        if not (len(names) == len(set(names) - {"", "pose"}) == count and {"j", "i"} <= set(names)):
            if given is not None:
                raise ValueError(
                    f"dims must name each of the {count} axes once, with y and x (or j and i) "
                    f"among them, but is {given!r}."
                )
            if {*names} & {*_DIMS.values()}:
                raise ValueError(f"its axes are named only in part, {list(stated)}. Pass dims=.")
            names = [*(f"dim_{n}" for n in range(count - 3)), *VOXEL_DIMS[-count:]]
        axes: dict[str, int | None] = {name: axis for axis, name in enumerate(names)}
        spatial = {dim: axes.pop(dim, None) for dim in VOXEL_DIMS}
        return axes | spatial


def report_bare(location: Location, format: str) -> OrientationReport:
    return derive_report(np.eye(4), _make_frame(location, format, None), "zyx")


def _make_frame(location: Location, format: str, units: str | None) -> WorldFrame:
    return WorldFrame(units, evidence=Evidence(str(location), format, warnings=(_NO_ANATOMY,)))


def read(
    location: Location,
    image: str | None,
    *,
    spacing: Spacing = None,
    units: str | None = None,
    dims: Sequence[str] | None = None,
) -> ImageDescriptor:
    return _open_dataset(location, image).describe(location, "hdf5", spacing, units, dims)


def check_orientation(location: Location, image: str | None) -> OrientationReport:
    _open_dataset(location, image)
    return report_bare(location, "hdf5")


def list_images(location: Location) -> dict[str, str]:
    found, visited = {}, list[str]()

    def visit(path: str, node: Any) -> bool | None:
        if _is_image(node):
            found[path] = f"{node.dtype} {node.shape}"
        visited.append(path)
        return len(visited) > _MAX_OBJECTS or None  # Anything but None stops the visit.

    with open_hdf5(location) as root:
        if root.visititems(visit):
            raise ImageSelectionError(f"it has over {_MAX_OBJECTS} objects. Name one with image=.")
    if not found:
        raise ValueError("it holds no dataset of numbers with two or more axes. Check the file.")
    return found


def _is_image(node: Any) -> bool:
    return len(getattr(node, "shape", None) or ()) > 1 and node.dtype.kind in "biufc"


def _open_dataset(location: Location, image: str | None) -> BareArray:
    stamp = location.stamp()
    with open_hdf5(location) as root:
        path = (image or "").strip("/")
        if not (path and _is_image(root.get(path))):
            path = select_image(list_images(location), image)
        require_sane_shape(root[path].shape, f"the shape of its {path}")
        if (stored := find_dataset(root, path)) is None:
            raise ValueError(f"its {path} is empty. Check the file.")
        *others, rows, columns = stored.shape
        chunks = stored.chunks or (*(1 for _ in others), min(rows, _ROWS_PER_READ), columns)
        dtype = np.dtype(stored.dtype.str).newbyteorder("=")
        source = DatasetSource(location, path, stored.shape, dtype, chunks, stamp)
        return BareArray(source, [axis.label for axis in stored.dims], path.rpartition("/")[2])


READER = Reader(read, check_orientation, list_images)
