"""3D images as lazy xarray DataArrays that know where they are.

Importing xvox registers the accessor ``da.vox``. The names here are the public ones; every
submodule but ``xvox.testing`` is private.
"""

import importlib as _importlib
import typing as _typing

from xvox.accessor import vox as _vox  # noqa: F401
from xvox.errors import XvoxWarning
from xvox.formats.adding_labels import add_labels
from xvox.formats.opening import open
from xvox.formats.transforms.files import read_transform, write_transform
from xvox.formats.ultrasound.convert import convert_autc_dats_to_zarr
from xvox.geometry.camera import Camera
from xvox.guard.checks import validate_orientation
from xvox.interop import from_nibabel, from_sitk
from xvox.model.create import create_voxeldata
from xvox.model.index import VoxelToWorldIndex
from xvox.model.poses import consolidate_poses, stack_poses
from xvox.model.validate import ensure_voxeldata, validate_voxeldata
from xvox.ops.fuse import fuse
from xvox.ops.phantom import phantom
from xvox.ops.register import register_volume
from xvox.ops.slice_timing import correct_slice_timings
from xvox.orientation.report import OrientationReport
from xvox.scene.overlays import Mesh, Overlay, Points

if _typing.TYPE_CHECKING:
    from xvox import testing as testing

__version__ = "0.2.0"

__all__ = [
    "Camera",
    "Mesh",
    "OrientationReport",
    "Overlay",
    "Points",
    "VoxelToWorldIndex",
    "XvoxWarning",
    "add_labels",
    "consolidate_poses",
    "convert_autc_dats_to_zarr",
    "correct_slice_timings",
    "create_voxeldata",
    "ensure_voxeldata",
    "from_nibabel",
    "from_sitk",
    "fuse",
    "open",
    "phantom",
    "read_transform",
    "register_volume",
    "stack_poses",
    "validate_orientation",
    "validate_voxeldata",
    "write_transform",
]


def __getattr__(name: str) -> object:
    if name == "testing":
        return _importlib.import_module("xvox.testing")
    raise AttributeError(f"module 'xvox' has no attribute {name!r}")
