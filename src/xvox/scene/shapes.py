"""Points and meshes in an image's world: their trees for 3-D, and their cuts by a slice.

Slices are cut on the CPU, so that a view, a plot and matplotlib all draw the same discs and lines.
"""

import copy
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from xvox.geometry.affines import Floats
from xvox.geometry.grid import UNIT_CUBE_CORNERS, Grid
from xvox.model.frame import WorldFrame
from xvox.render.hierarchy import Hierarchy, build_spheres, build_triangles
from xvox.render.scene import Picture, parse_color
from xvox.scene.overlays import Mesh, Points, place_positions

_DEFAULT_RADIUS = 0.01  # of the image's diagonal
_MIN_DISC_PIXELS = 0.75  # a smaller disc is drawn with this radius, so that it can be seen
_LINE_PIXELS = 1.5
_CUTS_KEPT = 4  # so that a view cuts again only the slices that move
_MAX_SUPERSAMPLED_SIDE = 4096


class Cut(NamedTuple):
    """Where a plane cuts a layer, as lengths to the (right, down) of the plane's origin.

    A row of ``parts`` is a disc's centre and radius, or else the two ends of a line.
    """

    parts: Floats
    colors: NDArray[np.uint8]
    numbers: NDArray[np.intp]  # of the points or faces

    @property
    def is_discs(self) -> bool:
        return bool(self.parts.shape[1] == 3)

    def find_disc(self, at: Floats, pixel: float) -> int | None:
        """Return the number of the topmost point that is drawn at ``at``."""
        if not self.is_discs:
            return None
        reach = np.maximum(self.parts[:, 2], _MIN_DISC_PIXELS * pixel)
        covering = self.numbers[np.linalg.norm(self.parts[:, :2] - at, axis=1) <= reach]
        return int(covering[-1]) if len(covering) else None


class ShapeLayer:
    def __init__(self, shape: Points | Mesh, name: str, image: Grid, frame: WorldFrame) -> None:
        self.shape, self.name, self.positions = shape, name, place_positions(shape, frame)
        self.color: tuple[int, ...] | None = None  # RGB from 0 to 255, in place of its own colours
        self.opacity = shape.opacity if isinstance(shape, Mesh) else 1.0
        # Copies of the layer share these.
        self._cuts: dict[bytes, Cut] = {}
        self._built: list[Hierarchy] = []
        self.token = secrets.token_hex(6)
        if isinstance(shape, Points):
            default = _DEFAULT_RADIUS * np.linalg.norm(image.spacing * image.shape)
            self.count = len(shape.positions)
            self.radii = np.broadcast_to(
                default if shape.radius is None else shape.radius, self.count
            )
        else:
            self.count = len(shape.faces) * (shape.opacity > 0)
            self.radii = np.zeros(len(shape.vertices))

    def rename(self, name: str) -> Self:
        renamed = copy.copy(self)
        renamed.name = name
        return renamed

    def restyle(self, style: Mapping[str, Any]) -> Self:
        """Return the layer with an entry of ``overlay_styles`` applied."""
        layer = copy.copy(self)
        layer.opacity = style.get("opacity", self.opacity) * style.get("visible", True)
        if style.get("color") is not None:
            layer.color = tuple(round(255 * part) for part in parse_color(style["color"])[:3])
        return layer

    @cached_property
    def corners(self) -> Floats:
        margins = self.radii[:, np.newaxis]
        low, high = (self.positions - margins).min(axis=0), (self.positions + margins).max(axis=0)
        return np.asarray(low + UNIT_CUBE_CORNERS * (high - low))

    @property
    def outline(self) -> Floats:
        """Points whose convex hull is about that of the shapes."""
        if isinstance(self.shape, Mesh):
            return self.positions
        arms = np.concatenate([np.eye(3), -np.eye(3)])[:, np.newaxis]
        return np.reshape(self.positions + arms * self.radii[:, np.newaxis], (-1, 3))

    @property
    def hierarchy(self) -> Hierarchy:
        shape = self.shape
        if not self._built:
            self._built.append(
                build_spheres(self.positions, self.radii, shape.color)
                if isinstance(shape, Points)
                else build_triangles(self.positions, shape.faces, shape.color)
            )
        return replace(self._built[0], color=self.color, opacity=self.opacity)

    def cut(self, origin: Floats, right: Floats, up: Floats) -> Cut:
        """``right`` and ``up`` are unit vectors at right angles, which span the plane."""
        key = np.concatenate([origin, right, up]).tobytes()
        self._cuts[key] = cut = self._cuts.pop(key, None) or self._cut(origin, right, up)
        for old in list(self._cuts)[:-_CUTS_KEPT]:
            del self._cuts[old]
        if not self.opacity:
            return Cut(cut.parts[:0], cut.colors[:0], cut.numbers[:0])
        if self.color is not None:
            return cut._replace(colors=np.full_like(cut.colors, (*self.color, 255)))
        return cut

    def _cut(self, origin: Floats, right: Floats, up: Floats) -> Cut:
        shape, normal = self.shape, np.cross(right, up)
        in_plane = np.stack([right, -up], axis=1)
        heights = self.positions @ normal - origin @ normal
        if isinstance(shape, Points):
            numbers = np.flatnonzero(np.abs(heights) < self.radii)
            radii = np.sqrt(self.radii[numbers] ** 2 - heights[numbers] ** 2)
            discs = np.column_stack([(self.positions[numbers] - origin) @ in_plane, radii])
            return Cut(discs, shape.color[numbers], numbers)
        is_above = (heights > 0)[shape.faces]
        crosses = is_above != is_above[:, [1, 2, 0]]
        # A face that the plane cuts has exactly two edges that cross it.
        numbers, edges = np.nonzero(crosses)
        starts, ends = shape.faces[numbers, edges], shape.faces[numbers, (edges + 1) % 3]
        shares = (heights[starts] / (heights[starts] - heights[ends]))[:, np.newaxis]
        points = self.positions[starts] * (1 - shares) + self.positions[ends] * shares
        lines = ((points - origin) @ in_plane).reshape(-1, 4)
        return Cut(lines, shape.color[starts[::2]], numbers[::2])


def draw_cuts(picture: Picture, cuts: Sequence[Cut], pixel: float) -> Picture:
    """Draw over RGB or premultiplied RGBA whose middle is the plane's origin."""
    if not any(len(cut.parts) for cut in cuts):
        return picture
    # Pillow does not smooth edges, so draw a larger image and then reduce it.
    size = np.array(picture.shape[1::-1])
    factor = min(max(_MAX_SUPERSAMPLED_SIDE // int(size.max()), 1), 4)
    layer = Image.new("RGBA", tuple((size * factor).tolist()))
    pen = ImageDraw.Draw(layer)
    for cut in cuts:
        parts = cut.parts
        if cut.is_discs:
            radii = np.maximum(parts[:, 2:], _MIN_DISC_PIXELS * pixel)
            parts = np.hstack([parts[:, :2] - radii, parts[:, :2] + radii])
        ends = np.rint((parts / pixel + np.tile(size, 2) / 2) * factor - 0.5).clip(-1e8, 1e8)
        for box, color in zip(ends.tolist(), map(tuple, cut.colors.tolist()), strict=True):
            if cut.is_discs:
                pen.ellipse(box, color)
            else:
                pen.line(box, color, round(_LINE_PIXELS * factor))
    over = np.asarray(layer.convert("RGBa").reduce(factor), np.float32)
    blended = over[..., : picture.shape[2]] + picture * (1 - over[..., 3:] / 255)
    return np.asarray(np.rint(blended), np.uint8)
