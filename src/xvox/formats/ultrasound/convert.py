"""Convert AUTC files, which record no geometry, to a store that does."""

import os
from typing import Any

import xarray as xr
from numpy.typing import ArrayLike

from xvox.formats.opening import open


def convert_autc_dats_to_zarr(
    root: str | os.PathLike[str],
    target: str | os.PathLike[str],
    spacing: ArrayLike,
    origin: ArrayLike | None = None,
    *,
    overwrite: bool = False,
    progress: bool = False,
    **options: Any,
) -> xr.DataArray:
    """Save a folder of AUTC DAT files as a ``voxeldata`` Zarr store, and open that.

    Parameters
    ----------
    root, target : path
    spacing : three numbers
        The voxel size in elevation, depth and width (k, j, i), in mm. The files do not record it.
    origin : three numbers, optional
        The first voxel's (z, y, x). By default, depth 0 is its upper edge and x is centred.
    overwrite, progress : bool
        As for ``da.vox.save``.
    **options
        ``compound_sampling_frequency`` (Hz), without which time counts frames; ``block_times``,
        ``skip_first_blocks``, ``skip_last_blocks``, and others that the manual lists.
    """
    from xvox.formats.saving import save

    options |= {"spacing": spacing, "origin": origin}
    iq = open(root, "autc", **options)
    save(iq, target, "voxeldata", overwrite, progress=progress)
    return open(target, "voxeldata")
