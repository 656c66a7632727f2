"""The members of ``da.vox`` that read values off an array."""

from __future__ import annotations

import xarray as xr


class MeasuringMethods:
    _array: xr.DataArray
