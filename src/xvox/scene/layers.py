"""Everything that a view or a plot shows: an image, its labels, overlays, points and meshes.

`Layers` puts them all into the image's world, and on one clock.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import xarray as xr

from xvox.errors import warn
from xvox.geometry.affines import Floats, transform_points
from xvox.multiscale.dask_array import SourceInfo, find_origins
from xvox.render.hierarchy import MAX_PRIMITIVES
from xvox.render.scene import MAX_OVERLAYS
from xvox.scene.labels import LabelLayer
from xvox.scene.overlay_layer import OverlayLayer, name_errors
from xvox.scene.overlays import Layer, Mesh, Overlay, Points
from xvox.scene.sampling import SlicePlane
from xvox.scene.settings import Settings
from xvox.scene.shapes import ShapeLayer
from xvox.scene.volume import VolumeLayer
from xvox.storage.stats import Network


@dataclass(frozen=True, eq=False)
class Layers:
    image: VolumeLayer
    labels: LabelLayer | None = None
    overlays: tuple[OverlayLayer, ...] = ()
    shapes: tuple[ShapeLayer, ...] = ()  # Those with nothing to draw are left out.

    @property
    def clock(self) -> VolumeLayer:
        """The layer whose times ``time=`` counts: the image, or else the first series over it."""
        volumes = (self.image, *(overlay.volume for overlay in self.overlays))
        return next((volume for volume in volumes if volume.time_count > 1), self.image)

    @cached_property
    def corners(self) -> Floats:
        """The corners of the image's box, and of the box of each overlay and shape."""
        grids = [self.image.grid, *(overlay.volume.grid for overlay in self.overlays)]
        boxes = [grid.corners for grid in grids] + [shape.corners for shape in self.shapes]
        return np.concatenate(boxes)

    @cached_property
    def sources(self) -> set[SourceInfo]:
        """The files and stores that any layer is read from."""
        volumes = (self.image, *(overlay.volume for overlay in self.overlays))
        labels = find_origins(self.labels.given.data) if self.labels else set()
        return labels.union(*(volume.sources for volume in volumes))

    @property
    def network(self) -> Network:
        return Network(source.meter for source in self.sources)

    def list_overlays(self, time: int) -> list[tuple[OverlayLayer, int]]:
        """List the overlays that have a volume at this time, each with that volume's position."""
        found = ((overlay, overlay.find_time(self.clock, time)) for overlay in self.overlays)
        return [(overlay, own) for overlay, own in found if own is not None]

    def sample_planes(self, time: int, channels: list[int], planes: Sequence[SlicePlane]) -> None:
        for channel in channels:
            self.image.sample_planes(time % self.image.time_count, channel, planes)
        for overlay, own in self.list_overlays(time):
            overlay.volume.sample_planes(own, 0, planes)

    def with_labels(self, array: xr.DataArray | None) -> Self:
        if self.labels is not None and self.labels.given is array:
            return self
        if array is None:
            return replace(self, labels=None)
        labels = LabelLayer(array, self.image)
        self._warn_if_apart(labels.grid.corners, "labels")
        return replace(self, labels=labels)

    def get_image_settings(self, settings: Settings) -> Settings:
        """The settings for labels apply to the image only if there is no layer of labels."""
        return replace(settings, show_labels=None, label_colors=None) if self.labels else settings

    def restyle(self, styles: Mapping[str, Mapping[str, Any]] | None) -> Self:
        """Apply the setting ``overlay_styles``. It may name layers that are not here."""
        if not styles:
            return self
        overlays = tuple(layer.restyle(styles.get(layer.name, {})) for layer in self.overlays)
        shapes = tuple(layer.restyle(styles.get(layer.name, {})) for layer in self.shapes)
        return replace(self, overlays=overlays, shapes=shapes)

    def check_label_settings(self, settings: Settings) -> None:
        if self.labels:
            return
        if settings.show_labels is not None and not self.image.is_labels:
            raise ValueError("show_labels needs labels=, or an image that is a label image.")
        if settings.label_outlines and self.image.is_labels:
            raise ValueError("label_outlines outlines labels=, not the image. Pass it as labels.")

    def with_overlays(self, given: Layer | Sequence[Layer] | None) -> Self:
        """Replace the overlays and shapes. An array or a shape that stays keeps what it loaded."""
        listed = list(given) if isinstance(given, Sequence) else [] if given is None else [given]
        if len(listed) > MAX_OVERLAYS:
            raise ValueError(
                f"overlays takes at most {MAX_OVERLAYS} layers, not {len(listed)}. Join points or "
                "meshes into one layer, and masks into a label image."
            )
        spare_volumes = {id(layer.overlay.array): layer.volume for layer in self.overlays}
        spare_shapes = {id(layer.shape): layer for layer in self.shapes}
        overlays: list[OverlayLayer] = []
        shapes: list[ShapeLayer] = []
        for layer, name in _name_layers(listed):
            with name_errors(name):
                if isinstance(layer, Overlay):
                    volume = spare_volumes.pop(id(layer.array), None)
                    volume = volume or VolumeLayer(layer.array, self.image, len(overlays))
                    overlays.append(OverlayLayer(layer, name, len(overlays), volume))
                    self._warn_if_apart(volume.grid.corners, name)
                    continue
            shape = spare_shapes.pop(id(layer), None) or ShapeLayer(
                layer, name, self.image.grid, self.image.frame
            )
            if shape.count:
                shapes.append(shape.rename(name))
                self._warn_if_apart(shape.corners, name)
        if (count := sum(shape.count for shape in shapes)) > MAX_PRIMITIVES:
            raise ValueError(
                f"The layers {[shape.name for shape in shapes]} have {count} points and triangles, "
                f"and the limit is {MAX_PRIMITIVES}. Simplify the meshes."
            )
        layers = replace(self, overlays=tuple(overlays), shapes=tuple(shapes))
        layers._check_times()
        return layers

    def _warn_if_apart(self, corners: Floats, name: str) -> None:
        grid = self.image.grid
        voxels = transform_points(np.linalg.inv(grid.edge_to_world), corners)
        sides = [voxels < 0, voxels > grid.shape]
        sides += [corners < grid.corners.min(axis=0), corners > grid.corners.max(axis=0)]
        if any(side.all(axis=0).any() for side in sides):
            warn(
                f"The layer {name!r} does not overlap the image: it spans {_format_box(corners)}, "
                f"and the image {_format_box(grid.corners)}. Check its unit, that it is registered "
                "to the image, and that positions are ordered (z, y, x)."
            )

    def _check_times(self) -> None:
        clock = self.clock
        for overlay in self.overlays:
            with name_errors(overlay.name):
                if all(overlay.find_time(clock, n) is None for n in range(clock.time_count)):
                    raise ValueError(
                        f"Its times {overlay.volume.times} do not overlap those of the picture, "
                        f"{clock.times}. Select one volume, or set its times with assign_coords."
                    )


def _name_layers(layers: list[Any]) -> Iterator[tuple[Overlay | Points | Mesh, str]]:
    """Yield each layer with a name that no other has."""
    taken: set[str] = set()
    for number, layer in enumerate(layers, 1):
        layer = Overlay(layer) if isinstance(layer, xr.DataArray) else layer
        if not isinstance(layer, Overlay | Points | Mesh):
            raise TypeError(
                f"Layer {number} of overlays is a {type(layer).__name__}. Pass a VoxelData array, "
                "an xvox.Overlay, xvox.Points or an xvox.Mesh."
            )
        own = layer.name
        if isinstance(layer, Overlay) and own is None:
            own = _name_array(layer.array)
        name = f"{type(layer).__name__.lower()} {number}" if own is None else str(own)
        while name in taken:
            name = f"{name} ({number})"
        taken.add(name)
        yield layer, name


def _name_array(array: xr.DataArray) -> Any:
    """One channel of an image goes by the channel's label."""
    label = array.coords.get("channel")
    is_named = label is not None and label.size == 1 and isinstance(label.item(), str)
    return array["channel"].item() if is_named else array.name


def _format_box(corners: Floats) -> str:
    ends = zip("zyx", corners.min(axis=0), corners.max(axis=0), strict=True)
    return ", ".join(f"{axis} {low:.4g} to {high:.4g}" for axis, low, high in ends)
