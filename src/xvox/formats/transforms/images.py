"""The grids of the two images that a matrix of FSL or FreeSurfer relates."""

import numpy as np
import xarray as xr

from xvox.geometry.affines import VOXEL_DIMS, Floats, as_affine, reverse_axes
from xvox.geometry.grid import Grid
from xvox.model.assemble import to_canonical
from xvox.model.frame import frame_to_frame
from xvox.model.properties import get_grid, get_index
from xvox.ops.transforms import RAS_MM


def require_images(
    moving: xr.DataArray | None, fixed: xr.DataArray | None, why: str
) -> tuple[xr.DataArray, xr.DataArray]:
    if moving is None or fixed is None:
        raise ValueError(f"{why} Pass the two images that were registered, as moving= and fixed=.")
    return to_canonical(moving), to_canonical(fixed)


def get_ras_grid(image: xr.DataArray) -> Grid:
    return get_grid(image).transform(frame_to_frame(get_index(image).frame, RAS_MM))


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
