"""A layer of labels on a grid of its own."""

from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from xvox.geometry.affines import VOXEL_DIMS
from xvox.geometry.grid import Grid
from xvox.geometry.units import duration_ratio_if_known
from xvox.model.assemble import canonical
from xvox.model.frame import frame_to_frame
from xvox.model.meaning import LABEL_MARK, is_labels, require_whole
from xvox.model.properties import grid_of, index_of
from xvox.model.validate import require_dataarray
from xvox.multiscale.pyramid import BrickPyramid
from xvox.ops.levels import stored_levels
from xvox.render.scene import Channel
from xvox.scene.palette import Palette
from xvox.scene.volume import VolumeLayer, as_label_volume, choose_halving, doubt_of, stamps_of


class LabelLayer:
    def __init__(self, array: xr.DataArray, subject: VolumeLayer) -> None:
        require_dataarray(array)
        array = canonical(array)
        if array.sizes.get("time", 1) > 1:
            array = _at_times(array, subject)
        others = [dim for dim in array.dims[:-3] if dim not in ("pose", "time")]
        if several := [dim for dim in others if array.sizes[dim] > 1]:
            raise ValueError(f"labels has several volumes along {several}. Select one with isel.")
        # Stored levels of anything else may be means, which are no labels.
        self._has_true_levels = array.dtype == bool or is_labels(array)
        if not self._has_true_levels:
            require_whole(array, "labels")
        self._array = as_label_volume(array.isel(dict.fromkeys(others, 0)))
        self._subject, self._name = subject, object()
        self._to_image = frame_to_frame(index_of(array).frame, subject.frame)
        self.palette = Palette(array.attrs.get(LABEL_MARK))
        self.notes = [f"orientation of labels {doubt}"] if (doubt := doubt_of(array)) else []

    @property
    def volumes(self) -> int:
        return self._array.sizes.get("time", 1)

    def channel(self, time: int, opacity: float, as_overlay: bool) -> Channel:
        """``opacity`` is that of one finest voxel of the labels, or of the overlay on a slice."""
        pyramid, palette, name = self.pyramid(time), self.palette, (self._name, time % self.volumes)
        steps = self._subject.grid.spacing.min() / pyramid.grids[0].spacing.min()
        transfer = palette.transfer(opacity, 1 if as_overlay else steps)
        return Channel(name, pyramid, palette.window, transfer, recode=palette.entries)

    def pyramid(self, time: int) -> BrickPyramid:
        time %= self.volumes
        return self._subject.cached((self._name, time), partial(self._pyramid, time))

    def _pyramid(self, time: int) -> BrickPyramid:
        def choose_method(data: Any) -> str:
            # A lazy array may be loaded by now, so that all of it can be checked.
            if not hasattr(data, "dask"):
                require_whole(xr.DataArray(data, dims=VOXEL_DIMS), "labels")
            return choose_halving(self._volume(time), data)

        return BrickPyramid(self.levels(time), choose_method, self._subject.blocks)

    def _volume(self, time: int) -> xr.DataArray:
        return self._array.isel(time=time, missing_dims="ignore").transpose(*VOXEL_DIMS)

    def levels(self, time: int) -> list[tuple[Any, Grid]]:
        """The stored ones, placed in the image's world."""
        volume = self._volume(time)
        levels = (
            stored_levels(volume) if self._has_true_levels else [(volume.data, grid_of(volume))]
        )
        return [
            (data, Grid(grid.shape, self._to_image @ grid.index_to_world)) for data, grid in levels
        ]


def _at_times(array: xr.DataArray, subject: VolumeLayer) -> xr.DataArray:
    (own, units), stamps = stamps_of(array), subject.stamps
    if stamps is not None and own is not None:
        if (ratio := duration_ratio_if_known(units, subject.time_units)) != 1:
            own = own * ratio
        tolerance = 1e-3 * np.abs(np.diff(own)).min() if own.dtype.kind == "f" else 0
        nearest = [int(np.abs(own - stamp).argmin()) for stamp in stamps]
        if (np.abs(own[nearest] - stamps) <= tolerance).all():
            return array if nearest == list(range(len(own))) else array.isel(time=nearest)
    raise ValueError(
        f"labels has several volumes, at the times {own}, but the image is at {stamps}. "
        "Select one with isel, or give them the image's times with assign_coords."
    )
