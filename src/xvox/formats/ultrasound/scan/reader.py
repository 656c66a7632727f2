"""Read Iconeus SCAN files: parse either version, then build the geometry and the timing."""

import os
from collections.abc import Hashable

import numpy as np
import xarray as xr

from xvox.containers.hdf5 import HDF5_MAGIC, open_hdf5, read_numbers
from xvox.errors import warn
from xvox.formats.base import ImageDescriptor, Reader, require_no_image
from xvox.formats.extension import parse_affine
from xvox.formats.ultrasound.common import Recording, make_probe_frame, make_probe_report
from xvox.formats.ultrasound.scan import version1, version2
from xvox.geometry.affines import Floats, as_affine, compose
from xvox.model.frame import Space, WorldFrame
from xvox.model.index import VoxelToWorldIndex
from xvox.model.indexing import AxisCoordinates
from xvox.model.time import DURATION, REFERENCE, infer_duration, make_regular_time
from xvox.multiscale.dask_array import StoredLevel, StoredPyramid
from xvox.orientation.report import OrientationReport
from xvox.storage.location import Location

# The vendor's X is lateral, Y is elevation, and Z points out of the tissue, in metres.
_VENDOR_TO_WORLD = compose([[0, 1000, 0], [0, 0, -1000], [1000, 0, 0]], 0)
_BPS_MATRIX = slice(12, 12 + 16 * 8)
_MAX_SECONDS = 1e15  # far beyond any real timestamp, but still safe to subtract


def read(
    location: Location, image: str | None, *, bps_path: str | os.PathLike[str] | None = None
) -> ImageDescriptor:
    require_no_image(image, "a SCAN file")
    recording = _read_recording(location)
    sizes = dict(zip(recording.dims, recording.source.shape, strict=True))
    index = _make_index(recording, sizes, make_probe_frame(location, "scan"), bps_path)
    coords = _make_time_coords(recording, location)
    if "dim6" in sizes:
        coords["dim6"] = xr.Variable("dim6", np.arange(sizes["dim6"]))
        coords |= {key: xr.Variable("dim6", values) for key, values in recording.filters.items()}
    level = StoredLevel(recording.source, index.voxel_to_world.reshape(-1, 4, 4)[0])
    attrs = recording.attrs
    name = attrs.get("iconeus_scan") or location.name.rpartition(".")[0] or location.name
    pyramid = StoredPyramid((level,))
    return ImageDescriptor(
        pyramid, tuple(sizes), index.frame, coords, name, {}, attrs, index, is_intensities=True
    )


def check_orientation(location: Location, image: str | None) -> OrientationReport:
    require_no_image(image, "a SCAN file")
    _read_recording(location)
    return make_probe_report(location, "scan")


def _read_start(location: Location) -> bytes:
    if location.is_folder:
        raise ValueError("it is a folder. Name a file in it.")
    with location.open() as file:
        return file.read(_BPS_MATRIX.stop)


def _read_recording(location: Location) -> Recording:
    start = _read_start(location)
    if start.startswith(b"scan"):
        return version2.read(location)
    if start.startswith(HDF5_MAGIC):
        return version1.read(location)
    fault = "starts with neither 'scan' nor the HDF5 signature" if start else "is empty"
    raise ValueError(f"it {fault}, so it is not a SCAN file. Check that the copy is complete.")


def _make_index(
    recording: Recording,
    sizes: dict[str, int],
    frame: WorldFrame,
    bps_path: str | os.PathLike[str] | None,
) -> VoxelToWorldIndex:
    """Use the probe's frame at the first pose as the world."""
    to_lab = (
        _VENDOR_TO_WORLD @ _make_rigid(recording.probe_to_lab) @ np.linalg.inv(_VENDOR_TO_WORLD)
    )
    moves = np.linalg.inv(to_lab[0]) @ to_lab
    moves[0] = np.eye(4)
    affines = as_affine(moves @ _VENDOR_TO_WORLD @ recording.voxel_to_probe + 0.0, "its geometry")
    lab = np.repeat(to_lab[:1], len(to_lab), axis=0) if "pose" in sizes else to_lab[0]
    spaces = {"world_to_lab": Space(lab, WorldFrame("mm"))}
    if bps_path is not None:
        to_brain = np.linalg.inv(_VENDOR_TO_WORLD @ _read_brain_to_lab(Location.parse(bps_path)))
        spaces["world_to_brain"] = Space(to_brain @ to_lab[0], WorldFrame())
    indexed = (dim for dim in sizes if dim not in ("dim6", "time"))
    labels = {dim: AxisCoordinates.along(dim, np.arange(sizes[dim])) for dim in indexed}
    return VoxelToWorldIndex(affines if "pose" in sizes else affines[0], labels, frame, spaces)


def _make_rigid(moves: Floats) -> Floats:
    """Make the rotations exact, since rounded ones would give each pose another voxel size."""
    left, stretches, right = np.linalg.svd(moves[:, :3, :3])
    if not np.allclose(stretches, 1, rtol=0, atol=1e-3):
        raise ValueError("its probeToLab stretches space, which no motor does. Export it again.")
    rigid = moves.copy()
    if not np.allclose(stretches, 1, rtol=0, atol=1e-9):
        rigid[:, :3, :3] = left @ right
    return rigid


def _read_brain_to_lab(file: Location) -> Floats:
    try:
        start = _read_start(file)
        if start.startswith(HDF5_MAGIC):
            with open_hdf5(file) as root:
                matrix = read_numbers(root, "BrainToLab")
        elif start.startswith(b"bps_") and len(start) == _BPS_MATRIX.stop:
            matrix = np.frombuffer(start[_BPS_MATRIX], "<f8").reshape(4, 4)
        else:
            raise ValueError("it is cut short, or not a BPS file. Export it again.")
        if matrix.shape != (4, 4):
            raise ValueError(f"its BrainToLab has the shape {matrix.shape}. Export it again.")
        return parse_affine(matrix, "BrainToLab")
    except ValueError as error:
        raise ValueError(f"its bps_path {file} cannot be used: {error}") from error


def _make_time_coords(recording: Recording, location: Location) -> dict[Hashable, xr.Variable]:
    times = recording.times
    has_time = "time" in recording.dims
    has_slices = times is not None and times.shape[1] == 1 and times.shape[2] > 1
    if times is None or not (has_time or has_slices):
        return {}
    dims = ("time", "pose") if "pose" in recording.dims else ("time",)
    ends = times.max(axis=2) if "pose" in dims else times.max(axis=(1, 2))
    usable = (np.abs(times) < _MAX_SECONDS).all() and (np.diff(ends, axis=0) > 0).all()
    window = (recording.window or infer_duration(ends)) if usable else None
    if window is None or window > _MAX_SECONDS:
        warn(f"{location} has unusable timestamps, so time only counts volumes.")
        sizes = dict(zip(dims, ends.shape, strict=True))
        return (
            {"time": make_regular_time(len(ends), 0, 1, None).set_dims(sizes)} if has_time else {}
        )
    if recording.window is None:
        warn(f"{location} has no integration window, so that is taken to be {window:g} s.")
    attrs = {"units": "s", REFERENCE: "end", DURATION: window}
    coords: dict[Hashable, xr.Variable] = {}
    if has_time:
        duration = float(np.ptp(times, axis=2).max()) + window
        coords["time"] = xr.Variable(dims, ends, attrs | {DURATION: duration})
    if has_slices:
        slices = xr.Variable(("time", "k"), times[:, 0], attrs)
        coords["slice_time"] = slices if has_time else slices[0]
    return coords


READER = Reader(read, check_orientation)
