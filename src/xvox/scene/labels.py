"""The label image that ``labels=`` lays over a volume. It keeps its own grid."""

import secrets
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from xvox.geometry.affines import VOXEL_DIMS
from xvox.geometry.grid import Grid
from xvox.geometry.units import duration_ratio_if_known
from xvox.model.assemble import to_canonical
from xvox.model.frame import frame_to_frame
from xvox.model.meaning import LABEL_ATTRIBUTE, is_labels, require_whole
from xvox.model.properties import get_grid, get_index
from xvox.model.validate import require_dataarray
from xvox.multiscale.pyramid import BrickPyramid
from xvox.ops.levels import list_stored_levels
from xvox.ops.preview import with_preview_levels
from xvox.render.scene import Channel
from xvox.scene.overlay_layer import name_errors
from xvox.scene.palette import Palette
from xvox.scene.sampling import PlanePyramid, SlicePlane, is_computed
from xvox.scene.settings import Settings
from xvox.scene.volume import (
    VolumeLayer,
    as_label_volume,
    choose_level_method,
    list_uncertainty_notes,
    read_times,
)


class LabelLayer:
    def __init__(self, array: xr.DataArray, image: VolumeLayer) -> None:
        require_dataarray(array)
        self.given = array
        exact = to_canonical(array)
        array = with_preview_levels(exact, as_labels=True)
        is_preview = array is not exact
        if array.sizes.get("time", 1) > 1:
            array = _match_times(array, image)
        others = [dim for dim in array.dims[:-3] if dim not in ("pose", "time")]
        if several := [dim for dim in others if array.sizes[dim] > 1]:
            raise ValueError(f"labels has several volumes along {several}. Select one with isel.")
        # The stored levels of any other array may be means, which are not valid labels.
        self._has_label_levels = is_preview or array.dtype == bool or is_labels(array)
        if not (array.dtype == bool or is_labels(array)):
            require_whole(array, "labels")
        self._array = as_label_volume(array.isel(dict.fromkeys(others, 0)))
        self._image = image
        self.is_computed = is_computed(self._array.data)
        self.token = secrets.token_hex(6)
        with name_errors("labels"):
            self._labels_to_image = frame_to_frame(get_index(array).frame, image.frame)
        self.grid = get_grid(self._array).transform(self._labels_to_image)
        self.time_count = self._array.sizes.get("time", 1)
        self.palette = Palette(array.attrs.get(LABEL_ATTRIBUTE))
        self.notes = list_uncertainty_notes(array, "orientation of labels")

    def to_channel(
        self, time: int, settings: Settings, on_slice: bool, plane: SlicePlane | None
    ) -> Channel:
        """``label_opacity`` is the alpha of one finest voxel of the labels, or of their slice."""
        pyramid, palette = self.get_pyramid(time, 0, plane), self.palette.apply(settings)
        steps = self._image.grid.spacing.min() / pyramid.grids[0].spacing.min()
        opacity = 1 if on_slice and settings.label_outlines else settings.label_opacity
        transfer = palette.transfer(opacity).scale(1 if on_slice else steps)
        name = (self._name_pyramid(time, plane), palette.key)
        return Channel(name, pyramid, palette.window, transfer, recode=palette.entries)

    def get_pyramid(self, time: int, channel: int, plane: SlicePlane | None = None) -> BrickPyramid:
        """This is like `VolumeLayer.get_pyramid`, but labels have only one channel."""
        name = self._name_pyramid(time, plane)
        return self._image.cache_pyramid(name, partial(self._build_pyramid, *name[1:]))

    def _name_pyramid(
        self, time: int, plane: SlicePlane | None
    ) -> tuple[str, int, SlicePlane | None]:
        return self.token, time % self.time_count, plane if self.is_computed else None

    def list_levels(self, time: int) -> list[tuple[Any, Grid]]:
        """Return the voxels and grid of each usable stored level, in the image's world."""
        array = self._select(time)
        levels = (
            list_stored_levels(array) if self._has_label_levels else [(array.data, get_grid(array))]
        )
        return [(data, grid.transform(self._labels_to_image)) for data, grid in levels]

    def _build_pyramid(self, time: int, plane: SlicePlane | None) -> BrickPyramid:
        if plane is not None:
            return PlanePyramid(*self.list_levels(time)[0], plane, is_labels=True)

        def choose_method(data: Any) -> str:
            # Only a sample of a lazy array was checked. Once it is loaded, check all of it.
            if not hasattr(data, "dask"):
                require_whole(xr.DataArray(data, dims=VOXEL_DIMS), "labels")
            return choose_level_method(self._select(time), data)

        return BrickPyramid(self.list_levels(time), choose_method, self._image.blocks)

    def _select(self, time: int) -> xr.DataArray:
        return self._array.isel(time=time, missing_dims="ignore").transpose(*VOXEL_DIMS)


def _match_times(array: xr.DataArray, image: VolumeLayer) -> xr.DataArray:
    """Select the volume of labels that was taken at each of the image's times."""
    times, units = read_times(array)
    if image.times is not None and times is not None:
        if (ratio := duration_ratio_if_known(units, image.time_units)) != 1:
            times = times * ratio
        tolerance = 1e-3 * np.abs(np.diff(times)).min() if times.dtype.kind == "f" else 0
        nearest = [int(np.abs(times - time).argmin()) for time in image.times]
        if (np.abs(times[nearest] - image.times) <= tolerance).all():
            return array if nearest == list(range(len(times))) else array.isel(time=nearest)
    raise ValueError(
        f"labels has several volumes, at the times {times}, but the image is at {image.times}. "
        "Select one with isel, or give them the image's times with assign_coords."
    )
