"""Everything that a view or a plot shows: an image, its labels, overlays, points and meshes.

`Layers` puts them all into the image's world, and on one clock.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import xarray as xr

from xvox.errors import warn
from xvox.geometry.affines import Floats, transform_points
from xvox.geometry.grid import Grid
from xvox.geometry.units import duration_ratio_if_known
from xvox.geometry.window import Window
from xvox.multiscale.dask_array import SourceInfo, find_origins
from xvox.render.encode import NO_MIRROR
from xvox.render.hierarchy import MAX_PRIMITIVES
from xvox.render.scene import ENTRIES, MAX_OVERLAYS, Channel, Transfer, parse_opacity, to_extinction
from xvox.scene.labels import LabelLayer
from xvox.scene.overlays import Layer, Mesh, Overlay, Points
from xvox.scene.palette import Palette
from xvox.scene.sampling import SlicePlane
from xvox.scene.shapes import ShapeLayer
from xvox.scene.volume import DEFAULT_OPACITY, VolumeLayer
from xvox.storage.stats import Network

# Each overlay of a kind takes the next of these, so that they can be told apart.
_SIGNED_MAPS = [f"colorbrewer:{name}_r" for name in ("RdBu", "PiYG", "PuOr", "BrBG")]
_UNSIGNED_MAPS = [f"matlab:{name}" for name in ("hot", "winter", "spring", "summer")]
_MASK_COLORS = ("#FF3030", "#30A0FF", "#FFD030", "#30FFB0")
_MIN_NEGATIVE_SHARE = 0.02  # of the highest value; if the lowest is nearer to 0, it is just noise
# Alpha by strength, for an overlay without a threshold. Anatomy shows through an unsigned one.
_SIGNED_RAMP, _UNSIGNED_RAMP = [(0, 0), (0.5, 1)], [(0, 0), (0.5, 0.7)]
_LABEL_OPACITY = 0.5
_THRESHOLD_TOLERANCE = 1e-5  # in window widths; a value that equals the threshold is shown
_TIME_TOLERANCE = 1e-3  # of a step


@dataclass(frozen=True, eq=False)
class OverlayStyle:
    """An overlay's settings, with the defaults filled in. The transfers are for one voxel."""

    window: Window
    flat: Transfer  # for slices and projections
    solid: Transfer
    threshold: float
    is_signed: bool

    def to_rgba(self, values: Any) -> Floats:
        """Return the colours of values in a slice, from 0 to 1, along a new last axis."""
        values = np.asarray(values, np.float64)
        windowed = np.nan_to_num((values - self.window.low) / self.window.width).clip(0, 1)
        entries = np.rint(windowed * (ENTRIES - 1)).astype(np.intp)
        alpha = self.flat.alpha[entries] * (np.abs(values) >= self.threshold)
        return np.concatenate([self.flat.colors[entries, :3] / 255, alpha[..., np.newaxis]], -1)


class OverlayLayer:
    """``number`` counts the overlays before this one. ``volume`` is in the image's world."""

    def __init__(self, overlay: Overlay, name: str, number: int, volume: VolumeLayer) -> None:
        if len(volume.channels) > 1:
            raise ValueError(
                f"It has {len(volume.channels)} channels. Select one with isel, or pass each as a "
                "layer of its own."
            )
        self.overlay, self.name, self.volume, self._number = overlay, name, volume, number
        self.units = volume.units if overlay.units is None else overlay.units
        asked = (overlay.cmap, overlay.vmin, overlay.vmax, overlay.window, overlay.threshold)
        self.shows_labels = volume.is_labels and all(option is None for option in asked)

    @cached_property
    def style(self) -> OverlayStyle:
        with _name_errors(self.name):
            return self._resolve_style()

    def _resolve_style(self) -> OverlayStyle:
        overlay, volume = self.overlay, self.volume
        opacity: Any = overlay.opacity
        opacity = [(0, opacity)] if isinstance(opacity, float) else opacity
        if self.shows_labels:
            alpha = _LABEL_OPACITY if opacity is None else parse_opacity(opacity)[:, 1].max()
            transfer = volume.get_palette(0).transfer(alpha)
            return OverlayStyle(Palette.window, transfer, transfer, 0.5, False)
        is_mask = volume.dtype == bool
        window, is_signed = (Window.between(0, 1), False) if is_mask else self._choose_window()
        maps = _SIGNED_MAPS if is_signed else _UNSIGNED_MAPS
        default: Any = [_MASK_COLORS[self._number % 4]] * 2 if is_mask else maps[self._number % 4]
        cmap = default if overlay.cmap is None else overlay.cmap
        colors = Transfer.from_colormap(cmap, [(0, 1)], overlay.gamma).colors
        windowed = np.linspace(0, 1, ENTRIES)
        if opacity is None and (is_mask or overlay.threshold is not None):
            opacity = [(0, _LABEL_OPACITY if is_mask else 1)]
        if opacity is None:
            magnitudes = np.abs(window.low + windowed * window.width)
            strengths = magnitudes / magnitudes.max() if is_signed else windowed
            curves = (_SIGNED_RAMP if is_signed else _UNSIGNED_RAMP, DEFAULT_OPACITY)
            alphas = [np.interp(strengths, *np.transpose(curve)) for curve in curves]
        else:
            alphas = [np.interp(windowed, *parse_opacity(opacity).T)] * 2
        flat, solid = (Transfer(colors, to_extinction(a * colors[:, 3] / 255)) for a in alphas)
        threshold = 0.5 if is_mask else overlay.threshold or 0
        return OverlayStyle(window, flat, solid, threshold, is_signed)

    def _choose_window(self) -> tuple[Window, bool]:
        """Return the window, and whether negative values are as strong as positive ones."""
        overlay, volume = self.overlay, self.volume
        low, high = overlay.vmin, overlay.vmax
        # Air is negative in a CT, but it is not a signal.
        may_be_signed = not (volume.is_ct or isinstance(overlay.window, str))
        if overlay.window is not None:
            window = Window.parse(overlay.window)
        elif low is not None and high is not None:
            window = Window.between(0, 1)
        else:
            with volume.batch_reads():
                window = volume.choose_window(0)
            if may_be_signed:
                window = _center_if_signed(window, low, high, overlay.threshold or 0)
        window = window.with_ends(low, high)
        return window, may_be_signed and window.low < 0

    def find_time(self, clock: VolumeLayer, time: int) -> int | None:
        """Return the overlay's latest volume that has begun at ``time``, or None if it has none."""
        volume = self.volume
        if volume.time_count == 1 or volume is clock:
            return time % volume.time_count
        if volume.times is None or clock.times is None:
            return time if volume.time_count == clock.time_count else None
        ratio = duration_ratio_if_known(volume.time_units, clock.time_units)
        starts = volume.times if ratio == 1 else volume.times * ratio
        steps = np.diff(np.sort(starts)).astype(np.float64)
        ages = (clock.times[time] - starts).astype(np.float64) + _TIME_TOLERANCE * steps.min()
        if ages.max() < 0 or ages.min() > steps[-1]:
            return None
        return int(np.where(ages < 0, np.inf, ages).argmin())

    def to_channel(
        self, time: int, image: Grid, is_flat: bool, plane: SlicePlane | None
    ) -> Channel:
        style, volume = self.style, self.volume
        window = style.window
        steps = image.spacing.min() / volume.grid.spacing.min()
        low, zero, high = (np.array([-1, 0, 1]) * style.threshold - window.low) / window.width
        return Channel(
            (volume.name_pyramid(time, 0, plane), self.shows_labels),
            volume.get_pyramid(time, 0, plane),
            window,
            style.flat if is_flat else style.solid.scale(steps),
            recode=volume.get_palette(0).entries if self.shows_labels else None,
            hidden=(low + _THRESHOLD_TOLERANCE, high - _THRESHOLD_TOLERANCE),
            mirror=2 * zero if style.is_signed else NO_MIRROR,
            nearest=volume.is_labels or volume.dtype == bool,
        )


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
        return replace(self, labels=None if array is None else LabelLayer(array, self.image))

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
            with _name_errors(name):
                if isinstance(layer, Overlay):
                    volume = spare_volumes.pop(id(layer.array), None)
                    volume = volume or VolumeLayer(layer.array, self.image, len(overlays))
                    overlays.append(OverlayLayer(layer, name, len(overlays), volume))
                    self._warn_if_apart(volume.grid.corners, name)
                    continue
            shape = spare_shapes.pop(id(layer), None) or ShapeLayer(layer, name, self.image.grid)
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
            with _name_errors(overlay.name):
                if all(overlay.find_time(clock, n) is None for n in range(clock.time_count)):
                    raise ValueError(
                        f"Its times {overlay.volume.times} do not overlap those of the picture, "
                        f"{clock.times}. Select one volume, or set its times with assign_coords."
                    )


def _center_if_signed(
    found: Window, vmin: float | None, vmax: float | None, threshold: float
) -> Window:
    """Centre the window of signed values on 0. One end that the user gave sets both."""
    if vmin is None and found.low >= -_MIN_NEGATIVE_SHARE * abs(found.high):
        return found.with_ends(0, None) if found.low < 0 else found
    if vmin is not None and vmin >= 0:
        return found
    reach = max(-found.low, found.high, threshold)
    reach = -vmin if vmin is not None else vmax if vmax is not None and vmax > 0 else reach
    return Window.between(-reach, reach)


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
        own = layer.array.name if isinstance(layer, Overlay) and layer.name is None else layer.name
        name = f"{type(layer).__name__.lower()} {number}" if own is None else str(own)
        while name in taken:
            name = f"{name} ({number})"
        taken.add(name)
        yield layer, name


@contextlib.contextmanager
def _name_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"Cannot show the layer {name!r}. {error}") from error


def _format_box(corners: Floats) -> str:
    ends = zip("zyx", corners.min(axis=0), corners.max(axis=0), strict=True)
    return ", ".join(f"{axis} {low:.4g} to {high:.4g}" for axis, low, high in ends)
