"""Map a range of values onto [0, 1]."""

from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from xvox.geometry.window import Window


def apply_window(array: xr.DataArray, window: Window) -> xr.DataArray:
    def windowed(values: NDArray[Any]) -> NDArray[np.float32]:
        # float64 first: in float32 a narrow window on large values would lose its steps.
        scaled = (values.astype(np.float64) - window.low) / window.width
        return scaled.clip(0, 1).astype(np.float32)

    data = array.data
    lazy = hasattr(data, "map_blocks")
    result = array.copy(
        False, data.map_blocks(windowed, dtype=np.float32) if lazy else windowed(data)
    )
    result.attrs.pop("units", None)
    return result
