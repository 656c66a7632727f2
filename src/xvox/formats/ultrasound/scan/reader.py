"""The reader contract for Iconeus SCAN."""

import os
from collections.abc import Hashable

import numpy as np
import xarray as xr

from xvox.containers.hdf5 import HDF5_MAGIC, hdf5_file
from xvox.errors import warn
from xvox.formats.base import ImageDescriptor, Reader, require_no_image
from xvox.formats.extension import stored_affine
from xvox.formats.ultrasound.common import (
    Recording,
    make_probe_frame,
    make_probe_report,
    read_numbers,
)
from xvox.formats.ultrasound.scan import version1, version2
from xvox.geometry.affines import Floats, as_affine, compose
from xvox.model.frame import Space, WorldFrame
from xvox.model.index import VoxelToWorldIndex
from xvox.model.indexing import AxisCoordinates
from xvox.model.time import DURATION, REFERENCE, default_duration, regular_time
from xvox.multiscale.dask_array import StoredLevel, StoredPyramid
from xvox.orientation.report import OrientationReport
from xvox.storage.location import Location

# The vendor's X is lateral, Y is elevation, and Z points out of the tissue, in metres.
_VENDOR_TO_WORLD = compose([[0, 1000, 0], [0, 0, -1000], [1000, 0, 0]], 0)
_BPS_MATRIX = slice(12, 12 + 16 * 8)
# In seconds. Far from any clock, and safe to subtract.
_LATEST = 1e15


def read(
    location: Location, image: str | None, *, bps_path: str | os.PathLike[str] | None = None
) -> ImageDescriptor:
    require_no_image(image, "a SCAN file")
    found = _recording(location)
    sizes = dict(zip(found.dims, found.source.shape, strict=True))
    index = _index(found, sizes, make_probe_frame(location, "scan"), bps_path)
    coords = _timing(found, location)
    if "dim6" in sizes:
        coords["dim6"] = xr.Variable("dim6", np.arange(sizes["dim6"]))
        coords |= {key: xr.Variable("dim6", values) for key, values in found.filters.items()}
    level = StoredLevel(found.source, index.voxel_to_world.reshape(-1, 4, 4)[0])
    name = found.attrs.get("iconeus_scan") or location.name.rpartition(".")[0] or location.name
    pyramid = StoredPyramid((level,))
    return ImageDescriptor(
        pyramid, found.dims, index.frame, coords, name, {}, found.attrs, index, is_intensities=True
    )


def check_orientation(location: Location, image: str | None) -> OrientationReport:
    require_no_image(image, "a SCAN file")
    _recording(location)
    return make_probe_report(location, "scan")


def _start_of(location: Location) -> bytes:
    if location.is_folder:
        raise ValueError("it is a folder. Name a file in it.")
    with location.open() as file:
        return file.read(_BPS_MATRIX.stop)


def _recording(location: Location) -> Recording:
    start = _start_of(location)
    if start.startswith(b"scan"):
        return version2.read(location)
    if start.startswith(HDF5_MAGIC):
        return version1.read(location)
    fault = "starts with neither 'scan' nor HDF5's mark" if start else "is empty"
    raise ValueError(f"it {fault}, so it is no SCAN file. Check that it was copied whole.")


def _index(
    found: Recording,
    sizes: dict[str, int],
    frame: WorldFrame,
    bps_path: str | os.PathLike[str] | None,
) -> VoxelToWorldIndex:
    """The world is the probe's at the first pose."""
    to_lab = _VENDOR_TO_WORLD @ _rigid(found.probe_to_lab) @ np.linalg.inv(_VENDOR_TO_WORLD)
    moves = np.linalg.inv(to_lab[0]) @ to_lab
    moves[0] = np.eye(4)
    affines = as_affine(moves @ _VENDOR_TO_WORLD @ found.voxel_to_probe + 0.0, "its geometry")
    lab = np.repeat(to_lab[:1], len(to_lab), axis=0) if "pose" in sizes else to_lab[0]
    spaces = {"world_to_lab": Space(lab, WorldFrame("mm"))}
    if bps_path is not None:
        to_brain = np.linalg.inv(_VENDOR_TO_WORLD @ _brain_to_lab(Location.of(bps_path)))
        spaces["world_to_brain"] = Space(to_brain @ to_lab[0], WorldFrame())
    placed = (dim for dim in sizes if dim not in ("dim6", "time"))
    labels = {dim: AxisCoordinates.along(dim, np.arange(sizes[dim])) for dim in placed}
    return VoxelToWorldIndex(affines if "pose" in sizes else affines[0], labels, frame, spaces)


def _rigid(moves: Floats) -> Floats:
    """Rounded rotations would give each pose another voxel size."""
    left, stretches, right = np.linalg.svd(moves[:, :3, :3])
    if not np.allclose(stretches, 1, rtol=0, atol=1e-3):
        raise ValueError("its probeToLab stretches space, which no motor does. Export it again.")
    rigid = moves.copy()
    if not np.allclose(stretches, 1, rtol=0, atol=1e-9):
        rigid[:, :3, :3] = left @ right
    return rigid


def _brain_to_lab(file: Location) -> Floats:
    try:
        start = _start_of(file)
        if start.startswith(HDF5_MAGIC):
            with hdf5_file(file) as top:
                matrix = read_numbers(top, "BrainToLab")
        elif start.startswith(b"bps_") and len(start) == _BPS_MATRIX.stop:
            matrix = np.frombuffer(start[_BPS_MATRIX], "<f8").reshape(4, 4)
        else:
            raise ValueError("it is cut short, or no BPS file. Export it again.")
        if matrix.shape != (4, 4):
            raise ValueError(f"its BrainToLab has the shape {matrix.shape}. Export it again.")
        return stored_affine(matrix, "BrainToLab")
    except ValueError as error:
        raise ValueError(f"its bps_path {file} cannot be used: {error}") from error


def _timing(found: Recording, location: Location) -> dict[Hashable, xr.Variable]:
    times, has_time = found.times, "time" in found.dims
    has_slices = times is not None and times.shape[1] == 1 and times.shape[2] > 1
    if times is None or not (has_time or has_slices):
        return {}
    dims = ("time", "pose") if "pose" in found.dims else ("time",)
    ends = times.max(axis=2) if "pose" in dims else times.max(axis=(1, 2))
    usable = (np.abs(times) < _LATEST).all() and (np.diff(ends, axis=0) > 0).all()
    window = (found.window or default_duration(ends)) if usable else None
    if window is None or window > _LATEST:
        warn(f"{location} has unusable timestamps, so time only counts volumes.")
        counted = regular_time(len(ends), 0, 1, None).set_dims(
            dict(zip(dims, ends.shape, strict=True))
        )
        return {"time": counted} if has_time else {}
    if found.window is None:
        warn(f"{location} has no integration window, so that is taken to be {window:g} s.")

    def stamps(dims: tuple[str, ...], values: Floats, duration: float) -> xr.Variable:
        return xr.Variable(dims, values, {"units": "s", REFERENCE: "end", DURATION: duration})

    coords: dict[Hashable, xr.Variable] = {}
    if has_time:
        coords["time"] = stamps(dims, ends, float(np.ptp(times, axis=2).max()) + window)
    if has_slices:
        slices = stamps(("time", "k"), times[:, 0], window)
        coords["slice_time"] = slices if has_time else slices[0]
    return coords


READER = Reader(read, check_orientation)
