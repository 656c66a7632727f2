"""The xarray backend behind ``xr.open_dataarray(source, engine="xvox")``."""

import os
from collections.abc import Iterable
from typing import Any

import xarray as xr
from xarray.backends import BackendEntrypoint

from xvox._compat.xarray import NAME_ATTRIBUTE, UNNAMED_VARIABLE, UncachedVariable
from xvox.formats.opening import open
from xvox.formats.registry import FORMATS, WRITERS

# Other engines read files with these endings too (MINC is netCDF or HDF5), so they are not claimed.
_SHARED_ENDINGS = {".zarr", ".zattrs", ".zip", ".mnc", ".mnc2", ".hdr", ".img"}
_SHARED_ENDINGS |= {".tif", ".tiff"}  # GeoTIFF is for rasterio's engine
_KNOWN_ENDINGS = {ending for format in FORMATS.values() for ending in format.endings}
_KNOWN_ENDINGS |= {ending for writer in WRITERS.values() for ending in writer.endings}
_ENDINGS = tuple(ending for ending in _KNOWN_ENDINGS - _SHARED_ENDINGS if ending.startswith("."))


class XvoxEngine(BackendEntrypoint):
    description = "Open 3D images as lazy arrays that know where they are"
    open_dataset_parameters = ("filename_or_obj", "drop_variables")

    def guess_can_open(self, filename_or_obj: Any) -> bool:
        is_path = isinstance(filename_or_obj, str | os.PathLike)
        return is_path and str(filename_or_obj).lower().endswith(_ENDINGS)

    def open_dataset(
        self,
        filename_or_obj: Any,
        *,
        drop_variables: str | Iterable[str] | None = None,
        **options: Any,
    ) -> xr.Dataset:
        """``options`` are those of `xvox.open`."""
        array = open(filename_or_obj, **options)
        clashes = array.name in (*array.coords, *array.dims)
        name = UNNAMED_VARIABLE if array.name is None or clashes else array.name
        lazy = {key: var for key, var in array.coords.variables.items() if var.chunks is not None}
        variables = {}
        for key, var in {name: array.variable, **lazy}.items():
            encoding = {"preferred_chunks": dict(var.chunksizes)}
            variables[key] = UncachedVariable(var.dims, var.data, var.attrs, encoding)
        variables[name].encoding |= array.encoding  # This says whether the values are labels.
        attrs = {NAME_ATTRIBUTE: array.name} if clashes else {}
        dataset = xr.Dataset(variables, array.drop_vars(lazy).coords, attrs).set_coords(lazy)
        return dataset.drop_vars(drop_variables or [], errors="ignore")
