"""To and from the images of other libraries, in memory. Each library loads on first use."""

from typing import Any

import xarray as xr


def from_nibabel(image: Any) -> xr.DataArray:
    """A nibabel image as a VoxelData array in RAS, with each voxel where ``image.affine`` has it.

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
    image: Any, *, anatomical: bool = True, units: str | None = "mm", vectors: bool | None = None
) -> xr.DataArray:
    """A copy of a SimpleITK image as a VoxelData array, with each voxel in its place.

    Parameters
    ----------
    anatomical : bool
        Take ITK's physical space for LPS, and restate it as RAS, the world of `xvox.open`. With
        False, as for microscopy, or for a 2-D image, its numbers stay and the anatomy is unknown.
    units : str or None
        Of its spacing and origin. ITK records none.
    vectors : bool, optional
        Whether pixels of three floats are directions, which turn with the world, or channels. By
        default they are channels if they vary and none is negative.
    """
    from xvox.interop.simpleitk import read_sitk_image

    return read_sitk_image(image, anatomical, units, vectors)
