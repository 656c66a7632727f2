"""Preview a voxel-wise result of stored arrays from their stored levels, for display only."""

import xarray as xr


def with_preview_levels(array: xr.DataArray) -> xr.DataArray:
    """Return an equal array that has preview levels, or ``array`` itself if it can have none."""
    return array
