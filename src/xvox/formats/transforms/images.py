"""The grids of the two images that a matrix of FSL or FreeSurfer relates."""

import functools
from collections.abc import Iterable

import numpy as np
import xarray as xr

from xvox.geometry.affines import VOXEL_DIMS, Floats, as_affine, reverse_axes
from xvox.geometry.grid import Grid
from xvox.model.assemble import to_canonical
from xvox.model.frame import WorldFrame, frame_to_frame
from xvox.model.properties import get_grid, get_index
from xvox.ops.transforms import RAS_MM, Transform


def require_images(
    moving: xr.DataArray | None, fixed: xr.DataArray | None, why: str
) -> tuple[xr.DataArray, xr.DataArray]:
    if moving is None or fixed is None:
        raise ValueError(f"{why} Pass the two images that were registered, as moving= and fixed=.")
    return to_canonical(moving), to_canonical(fixed)


def get_ras_grids(moving: xr.DataArray, fixed: xr.DataArray) -> list[Grid]:
    """Return both grids in RAS and mm. As in resampling, an unknown unit is the other's."""
    grids = []
    for image, other in ((moving, fixed), (fixed, moving)):
        frame = get_index(image).frame.fill_from(WorldFrame(get_index(other).frame.units))
        grids.append(get_grid(image).transform(frame_to_frame(frame, RAS_MM)))
    return grids


def make_transform(matrix: Floats, images: Iterable[xr.DataArray]) -> Transform:
    """``matrix`` is in RAS and mm, and is only as certain as the images that placed it there."""
    frames = (get_index(image).frame for image in images)
    return Transform((matrix,), functools.reduce(WorldFrame.add_uncertainty, frames, RAS_MM))


def require_whole(image: xr.DataArray) -> None:
    """A matrix between voxels would shift or mirror a selection, were it made for the whole."""
    if any((image[dim].values != np.arange(image.sizes[dim])).any() for dim in VOXEL_DIMS):
        raise ValueError(
            "This matrix counts the voxels of a file, but moving= or fixed= is cropped or flipped. "
            "Pass the file that was registered, or its array as it was opened."
        )


def parse_matrix(numbers: Floats) -> Floats:
    """Return a matrix for (x, y, z) in xvox's order. The tools round its last row like the rest."""
    is_rounded = np.allclose(numbers[3], (0, 0, 0, 1), atol=1e-5)
    matrix = np.vstack([numbers[:3], (0, 0, 0, 1)]) if is_rounded else numbers
    return reverse_axes(as_affine(matrix, "Its matrix"))
