"""The members of ``da.vox`` that mix neighbouring voxels."""

from __future__ import annotations

import xarray as xr


class FilteringMethods:
    _array: xr.DataArray
