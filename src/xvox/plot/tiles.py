"""Decide which rectangles of the world a plot shows: three planes, one plane, or a mosaic."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from xvox.geometry.affines import WORLD_AXES, Floats
from xvox.plot.planes import Plane
from xvox.scene.annotations import format_unit
from xvox.scene.layers import Layers
from xvox.scene.panels import resolve_position
from xvox.scene.settings import PLANES, Settings
from xvox.scene.shapes import Cut

Cuts = Mapping[str, int | Sequence[float] | Floats]

_MAX_CUTS = 64
_MAX_PIXELS = 2**24  # Painting takes over 100 bytes for each.


@dataclass(frozen=True, eq=False)
class Tile:
    """A rectangle in a plane. ``point`` lies in that plane, and gives the tile its title."""

    plane: Plane
    point: Floats
    middle: Floats
    size: tuple[int, int]  # width and height in pixels
    pixel: float  # the width of a pixel in the world
    units: str | None

    @property
    def place(self) -> str:
        """Such as "z = 10 mm"."""
        axis, decimals = self.plane.axis, 1 - math.floor(math.log10(self.pixel))
        at = round(float(f"{self.point[axis]:.12g}"), decimals) + 0.0  # Adding 0.0 turns -0 into 0.
        return f"{WORLD_AXES[axis]} = {at:.12g} {format_unit(self.units)}".rstrip()

    @property
    def title(self) -> str:
        return f"{self.plane.name}, {self.place}" if self.plane.name else self.place

    def describe(self) -> str:
        edges = ", ".join(f"{edge} {text}" for edge, text in self.plane.edges.items())
        return f"{self.title}; {edges}"

    def locate_pixels(self) -> Floats:
        """Return the world position of each pixel's centre, row after row, as (n, 3)."""
        across, down = ((np.arange(n) - (n - 1) / 2)[:, np.newaxis] * self.pixel for n in self.size)
        points = self.middle + across * self.plane.right - (down * self.plane.up)[:, np.newaxis]
        return np.reshape(points, (-1, 3))

    def cut_shapes(self, layers: Layers) -> list[Cut]:
        return [shape.cut(self.middle, self.plane.right, self.plane.up) for shape in layers.shapes]


def resolve_inside(layers: Layers, settings: Settings) -> Floats:
    position = resolve_position(layers.image, settings)
    low, high = layers.corners.min(axis=0), layers.corners.max(axis=0)
    if ((position < low) | (position > high)).any():
        spans = ", ".join(f"{axis} {low[n]:g} to {high[n]:g}" for n, axis in enumerate(WORLD_AXES))
        raise ValueError(
            f"position={settings.position} is outside {_name_extent(layers)}. Give (z, y, x) "
            f"within {spans}."
        )
    return position


def _name_extent(layers: Layers) -> str:
    return "the volume and its overlays" if layers.overlays or layers.shapes else "the volume"


def find_plane(planes: list[Plane], name: str) -> Plane:
    """Find a plane by its name in `PLANES`, or by the axis that is perpendicular to it."""
    if name in PLANES:
        return planes[PLANES.index(name)]
    return next(plane for plane in planes if WORLD_AXES[plane.axis] == name)


def list_cuts(
    cuts: Cuts, planes: list[Plane], layers: Layers, position: Floats
) -> list[tuple[Plane, Floats]]:
    """Return each cut's plane, and ``position`` moved along that plane's axis onto the cut."""
    names = [*WORLD_AXES, *PLANES]
    if not isinstance(cuts, Mapping) or not cuts or any(name not in names for name in cuts):
        raise ValueError(
            f"cuts must be a dict such as {{'z': [-10, 0, 10]}} or {{'z': 5}}, with keys from "
            f"{names}; not {cuts!r}."
        )
    found = []
    for name, given in cuts.items():
        plane = find_plane(planes, name)
        normal, step = np.cross(plane.right, plane.up), np.eye(3)[plane.axis]
        # A plane that follows a tilted slab leaves it sooner than it leaves the slab's box.
        reached = position[plane.axis] + (layers.corners - position) @ normal / normal[plane.axis]
        low, high = reached.min(), reached.max()
        for value in _parse_values(name, given, low, high):
            if not low <= value <= high:
                raise ValueError(
                    f"The cut {WORLD_AXES[plane.axis]} = {value:g} is outside "
                    f"{_name_extent(layers)}. Give world coordinates from {low:g} to {high:g}."
                )
            found.append((plane, position * (1 - step) + value * step))
    if len(found) > _MAX_CUTS:
        raise ValueError(f"cuts has {len(found)} cuts, and the limit is {_MAX_CUTS}. Give fewer.")
    return found


def _parse_values(name: str, given: Any, low: float, high: float) -> Floats:
    try:
        values = np.asarray(given)
    except ValueError:
        values = np.empty(0)
    if values.ndim == 0 and values.dtype.kind in "iu" and 0 < values <= _MAX_CUTS:
        return _spread_evenly(int(values), low, high)
    if values.ndim == 1 and values.dtype.kind in "iuf" and values.size:
        return values.astype(np.float64)
    raise ValueError(
        f"cuts[{name!r}] must be a list of world coordinates, or a count from 1 to {_MAX_CUTS}; "
        f"not {given!r}. Put a single coordinate in a list."
    )


def _spread_evenly(count: int, low: float, high: float) -> Floats:
    """The step is rounded down to two digits, so that the titles are round numbers."""
    step = float(f"{(high - low) / (count + 1):.9g}")
    unit = 10.0 ** (math.floor(math.log10(step)) - 1)
    step = math.floor(step / unit + 1e-6) * unit
    first = round(round((low + high - step * (count - 1)) / 2 / unit, 6)) * unit
    return first + step * np.arange(count, dtype=np.float64)


def make_tiles(
    cuts: list[tuple[Plane, Floats]], layers: Layers, side: int, is_square: bool
) -> list[Tile]:
    """The tiles share one scale and hold all the layers. The longest edge has ``side`` pixels."""
    extent = max(np.ptp(plane.project(layers.corners), axis=0).max() for plane, _ in cuts)
    # Round, so that the floating-point errors of one storage order cannot move a pixel.
    pixel = float(f"{extent / side:.9g}")
    tiles = []
    for plane, point in cuts:
        seen = plane.project(layers.corners - point)
        across, down = (seen.min(axis=0) + seen.max(axis=0)) / 2
        # Round down, or else a line of background could run along an edge.
        width, height = np.maximum(np.ptp(seen, axis=0) / pixel + 1e-4, 1).astype(int).tolist()
        size = (side, side) if is_square else (width, height)
        middle = point + across * plane.right - down * plane.up
        tiles.append(Tile(plane, point, middle, size, pixel, layers.image.frame.units))
    if (count := sum(math.prod(tile.size) for tile in tiles)) > _MAX_PIXELS:
        raise ValueError(
            f"These {len(tiles)} cuts have {count} pixels, and the limit is {_MAX_PIXELS}. Give "
            "fewer cuts or a smaller panel_size."
        )
    return tiles
