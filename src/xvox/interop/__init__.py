"""Convert to and from the in-memory images of other libraries, which load on first use."""

from typing import TYPE_CHECKING

import xarray as xr

if TYPE_CHECKING:
    from nibabel.spatialimages import SpatialImage
    from SimpleITK import Image


def from_nibabel(image: "SpatialImage") -> xr.DataArray:
    """Convert a nibabel image to a VoxelData array in RAS, positioned by ``image.affine``.

    The axes of its values are reversed, to (..., time, k, j, i). An image that is still on disk
    is read; to stay lazy, use `xvox.open`.

    Examples
    --------
    >>> import nibabel, numpy as np
    >>> image = nibabel.Nifti1Image(np.zeros((4, 5, 6)), np.diag([-2, 1, 1, 1]))
    >>> from_nibabel(image).shape, from_nibabel(image).vox.orientation["i"]
    ((6, 5, 4), 'right-to-left')
    """
    from xvox.interop.nibabel import read_nibabel_image

    return read_nibabel_image(image)


def from_sitk(
    image: "Image",
    *,
    anatomical: bool = True,
    units: str | None = "mm",
    vectors: bool | None = None,
) -> xr.DataArray:
    """Copy a SimpleITK image to a VoxelData array, keeping each voxel's position.

    Parameters
    ----------
    anatomical : bool
        Treat ITK's physical space as LPS, and convert it to RAS, as `xvox.open` does. If False, or
        for a 2-D image, the coordinates stay as they are and the anatomy is unknown.
    units : str or None
        The unit of its spacing and origin, which ITK does not record.
    vectors : bool, optional
        Whether pixels of three floats are directions, which turn with the world, or channels. By
        default they are channels if they vary and none is negative.
    """
    from xvox.interop.simpleitk import read_sitk_image

    return read_sitk_image(image, anatomical, units, vectors)
