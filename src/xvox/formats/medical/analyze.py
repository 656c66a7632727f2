"""Read Analyze 7.5, including SPM's origin, scaling and ``.mat`` file.

NIfTI extends Analyze, so the NIfTI package parses the header and reads the voxels.
"""

import io
from collections.abc import Hashable

import numpy as np
import xarray as xr
from nibabel.spm2analyze import Spm2AnalyzeHeader

from xvox.errors import warn
from xvox.formats.base import ImageDescriptor, Reader, derive_report, require_no_image
from xvox.formats.medical.nifti.header import (
    find_companion,
    open_voxels,
    read_header,
    read_shape,
    read_voxel_sizes,
    read_window,
    strip_ending,
    warn_of_voxel_sizes,
)
from xvox.formats.medical.nifti.reader import read_sizes
from xvox.geometry.affines import Floats, as_affine, make_scaling, reverse_axes
from xvox.geometry.units import LENGTHS, to_short_name
from xvox.model.frame import WorldFrame
from xvox.model.time import make_regular_time
from xvox.multiscale.dask_array import StoredLevel, StoredPyramid
from xvox.orientation.report import Evidence, Finding, OrientationReport
from xvox.orientation.vocabulary import RAS
from xvox.storage.location import Location

_MAX_MAT_BYTES = 2**24
_MIRROR = make_scaling((-1, 1, 1), 0)


def read(location: Location, image: str | None) -> ImageDescriptor:
    header = _read_header(location, image)
    affine, frame = _read_geometry(header, location)
    sizes = read_sizes(header, "time")
    with np.errstate(all="ignore"):
        slope, intercept = (float(value or 0) for value in header.get_slope_inter())
    source, colors = open_voxels(location, header, tuple(sizes.values()), slope, intercept)
    dims = tuple(sizes)
    coords: dict[Hashable, xr.Variable] = {}
    if "time" in sizes:
        step = float(str(header["pixdim"][4]))
        coords["time"] = make_regular_time(
            sizes["time"], 0.0, step if 0 < step < np.inf else 1.0, None
        )
    if colors:
        dims = ("channel", *dims)
        coords["channel"] = xr.Variable("channel", list(colors))
    pyramid = StoredPyramid((StoredLevel(source, affine),), windows=(read_window(header),))
    return ImageDescriptor(pyramid, dims, frame, coords, strip_ending(location.name))


def check_orientation(location: Location, image: str | None) -> OrientationReport:
    return derive_report(*_read_geometry(_read_header(location, image), location))


def _read_header(location: Location, image: str | None) -> Spm2AnalyzeHeader:
    require_no_image(image, "an Analyze file")
    header: Spm2AnalyzeHeader = read_header(location, "analyze")
    return header


def _read_geometry(header: Spm2AnalyzeHeader, location: Location) -> tuple[Floats, WorldFrame]:
    basis = "The .mat file beside it is followed."
    if (affine := _read_mat_affine(location)) is None:
        # FSL negates the first voxel size to mark the mirror that SPM assumes anyway.
        header["pixdim"][1] = abs(header["pixdim"][1])
        warn_of_voxel_sizes(header, location)
        affine = _make_default_affine(header)
        basis = "As in SPM, i is taken to run right to left, j to the front and k upwards."
        if (orient := header["orient"].item().strip(b"\0 0")) != b"":
            basis += f" Its orient field, {orient[0]}, says otherwise, but few programs set it."
    message = (
        f"Analyze does not record left and right dependably. {basis} Check against a known "
        "landmark, and correct with da.vox.set_orientation."
    )
    finding = Finding("orientation-assumed", None, message)
    units = to_short_name(header["vox_units"].item().decode("latin-1").strip("\0 ."))
    evidence = Evidence(str(location), "analyze", warnings=(finding,))
    return affine, WorldFrame(units if units in LENGTHS else "mm", RAS, evidence)


def _make_default_affine(header: Spm2AnalyzeHeader) -> Floats:
    """Put the world's zero at SPM's origin, which counts from 1, or else at the centre."""
    sizes = np.array((*read_shape(header), 1, 1)[:3])
    origin = header["origin"][:3].astype(int)
    # Other programs store text in this field, which reads as numbers far outside the volume.
    is_usable = origin.any() and ((-sizes < origin) & (origin < 2 * sizes)).all()
    zero = origin - 1 if is_usable else (sizes - 1) / 2
    steps = read_voxel_sizes(header)
    return reverse_axes(_MIRROR @ make_scaling(steps, -zero * steps)) + 0.0


def _read_mat_affine(location: Location) -> Floats | None:
    """Read SPM's ``mat``, or the older ``M``, which omits the mirror. Both count voxels from 1."""
    file = find_companion(location, ".mat")
    try:
        content = file and file.read_if_present(_MAX_MAT_BYTES)
    except OSError as error:
        warn(f"{location} is placed by its header alone, since its .mat cannot be read ({error}).")
        return None
    if not content:
        return None
    from scipy.io import loadmat

    try:
        variables = loadmat(io.BytesIO(content), variable_names=["mat", "M"])
        matrices, mirror = (
            (variables["mat"], np.eye(4)) if "mat" in variables else (variables["M"], _MIRROR)
        )
        stack = mirror @ np.moveaxis(np.atleast_3d(matrices), 2, 0) @ make_scaling((1, 1, 1), 1)
        affine = as_affine(reverse_axes(stack[0]), "the matrix")
    except Exception as error:  # SciPy raises many classes, and FSL's text matrices end in .mat
        warn(
            f"{location} is placed by its header alone, since {file} holds no matrix of SPM's "
            f"({error!r:.100}). Repair or move that file."
        )
        return None
    if not np.allclose(stack, stack[0]):
        warn(f"{file} has a matrix for each volume. All are placed by the first.")
    return affine


READER = Reader(read, check_orientation)
