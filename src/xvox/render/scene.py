"""The renderer's input: a `Scene` of channels, each with a pyramid and a transfer function."""

import colorsys
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from xvox.geometry.affines import Floats
from xvox.geometry.camera import Projection
from xvox.geometry.window import Window
from xvox.multiscale.chunks import BrickKey
from xvox.multiscale.pyramid import BrickPyramid
from xvox.render.encode import NO_MIRROR, Visibility
from xvox.render.hierarchy import Hierarchy

Picture = NDArray[np.uint8]

ENTRIES = 4096  # of a transfer function's table
_TABLE_WIDTH = 64  # the table is stored as a square, which fits on every device
_MAX_OPACITY = 1 - 1e-12

# The modes in the order of shaders/composite.wgsl. "lod" is "dvr" with a colour for each level.
SHADER_MODES = ("dvr", "mip", "minip", "mean", "iso", "plane")
MAX_CHANNELS = 8
MAX_OVERLAYS = 8
MAX_PLANES = 12
MAX_PICTURE_SIDE = 4096


@dataclass(frozen=True, eq=False)
class Transfer:
    """A transfer function. ``extinction`` is how often light halves along one finest spacing."""

    colors: NDArray[np.uint8]
    extinction: NDArray[np.float32]

    @classmethod
    def from_colormap(cls, cmap: Any, opacity: ArrayLike, gamma: float = 1) -> "Transfer":
        values = np.linspace(0, 1, ENTRIES)
        alpha = np.interp(values, *parse_opacity(opacity).T)
        return cls(sample_colormap(cmap, values**gamma), to_extinction(alpha))

    @property
    def alpha(self) -> NDArray[np.float32]:
        return np.asarray(1 - np.exp2(-self.extinction))

    def scale(self, steps: float) -> "Transfer":
        """Return the function for a path that is ``steps`` times as long."""
        return Transfer(self.colors, self.extinction * np.float32(steps))

    @cached_property
    def table(self) -> NDArray[np.uint32]:
        """The table for the shaders. An entry is two words: packed RGBA, and the extinction."""
        words = [self.colors.view(np.uint32)[:, 0], self.extinction.view(np.uint32)]
        return np.stack(words, axis=-1).reshape(-1, _TABLE_WIDTH, 2)


INVISIBLE = Transfer(np.zeros((ENTRIES, 4), np.uint8), np.zeros(ENTRIES, np.float32))


def get_level_color(level: int) -> tuple[int, ...]:
    """Return a level's colour in "lod" mode. Level 0 is red, and the hues repeat after seven."""
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(level * 2 / 7 % 1, 0.75, 1))


@cache
def get_level_colors() -> Transfer:
    """Return an empty table for labels, whose last entries are the colours of the levels."""
    colors = np.zeros((ENTRIES, 4), np.uint8)
    colors[:-65:-1, :3] = [get_level_color(level) for level in range(64)]
    return Transfer(colors, np.zeros(ENTRIES, np.float32))


def to_extinction(alpha: ArrayLike) -> NDArray[np.float32]:
    return np.asarray(-np.log2(1 - np.minimum(alpha, _MAX_OPACITY)) + 0, np.float32)


def parse_opacity(opacity: ArrayLike) -> Floats:
    try:
        points = np.array(opacity, dtype=np.float64)
    except (TypeError, ValueError):
        points = np.empty(0)
    shaped = points.ndim == 2 and points.shape[1] == 2 and len(points) > 0
    in_range = ((points >= 0) & (points <= 1)).all()
    if not (shaped and in_range and (np.diff(points[:, 0]) >= 0).all()):
        raise ValueError(
            "opacity must list (windowed value, alpha) pairs in rising order of value, with both "
            f"in [0, 1], such as [(0, 0), (1, 0.3)]; got {opacity!r}."
        )
    return points


def sample_colormap(cmap: Any, values: Floats) -> NDArray[np.uint8]:
    from cmap import Colormap

    try:
        rgba = Colormap(cmap)(values, N=ENTRIES)
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"{cmap!r} is not a colour map. Use a name such as 'gray', 'bone', 'magma' or "
            "'viridis', or a list of colours."
        ) from error
    return np.rint(rgba * 255).astype(np.uint8)


def parse_color(color: Any) -> tuple[float, ...]:
    """Return RGBA from 0 to 1."""
    from cmap import Color

    try:
        return tuple(Color(color))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{color!r} is not a colour. Try 'white' or '#203040'.") from error


@dataclass(frozen=True, eq=False)
class Channel:
    """One volume. ``name`` identifies it in the atlas. ``recode`` maps voxels before windowing.

    The last three fields are for overlays. Windowed values strictly between the ends of ``hidden``
    are invisible. In a projection, a windowed value ``w`` is as strong as ``mirror - w``.
    """

    name: Hashable
    pyramid: BrickPyramid
    window: Window
    transfer: Transfer
    threshold: float = 0.5
    recode: Callable[[NDArray[Any]], NDArray[Any]] | None = None
    hidden: tuple[float, float] = (0, 0)
    mirror: float = NO_MIRROR
    nearest: bool = False


class Node(NamedTuple):
    """A brick of a layer, in all of its channels. ``layer`` counts in `Scene.layers`."""

    layer: int
    key: BrickKey


@dataclass(frozen=True, eq=False)
class Hit:
    """What a picking ray found: a sample of a layer or, if ``shape`` is set, a primitive."""

    layer: int
    level: int
    point: Floats
    label: "Hit | None" = None  # the label that colours the pixel most
    shape: int | None = None
    primitive: int = 0


@dataclass(frozen=True, eq=False)
class Scene:
    """Everything that a picture depends on. The ``channels`` share one grid."""

    mode: str
    projection: Projection
    channels: tuple[Channel, ...]
    labels: Channel | None = None
    overlays: tuple[Channel, ...] = ()
    shapes: tuple[Hierarchy, ...] = ()
    label_outlines: bool = False  # in a slice
    rgb: bool = False
    nearest: bool = False  # true if the channels are label images, which are never interpolated
    shading: bool = False
    background: tuple[float, ...] = (0, 0, 0, 1)
    planes: Floats = field(default_factory=lambda: np.empty((0, 4)))  # each keeps its positive side
    level: int | None = None  # the level to draw, in place of the one that suits the pixels

    @cached_property
    def layers(self) -> tuple[tuple[Channel, ...], ...]:
        """The channels of the image, of each overlay, and of the labels."""
        others = (*self.overlays, self.labels) if self.labels else self.overlays
        return (self.channels, *((channel,) for channel in others))

    @cached_property
    def boxes(self) -> Floats:
        """The world corners of each layer's box and then of each shape's, as (box, 8, 3)."""
        volumes = [layer[0].pyramid.grids[0].corners for layer in self.layers]
        return np.array(volumes + [shape.corners for shape in self.shapes])

    @property
    def is_projection(self) -> bool:
        return self.mode in ("mip", "minip", "mean", "plane")

    @property
    def shaded(self) -> bool:
        return self.shading and not self.is_projection

    @property
    def background_bytes(self) -> NDArray[np.uint8]:
        """The background as RGBA. Like the renderer's pictures, it has premultiplied alpha."""
        *rgb, alpha = self.background
        return np.rint(np.multiply([*rgb, 1], 255 * alpha)).astype(np.uint8)

    @property
    def fills_skipped(self) -> bool:
        """True for MIP and MinIP of integers (no NaN): skipped voxels get the map's end colour."""
        return self.mode in ("mip", "minip") and self.channels[0].pyramid.dtype.kind != "f"

    @cached_property
    def empty_looks_like_background(self) -> bool:
        if self.mode not in ("mip", "minip"):
            return not self.is_projection
        end = 0 if self.mode == "mip" else -1
        floor = sum(channel.transfer.colors[end, :3] / 255 for channel in self.channels)
        return np.allclose([*np.minimum(floor, 1), 1], self.background, atol=1e-3)

    @cached_property
    def visibilities(self) -> tuple[tuple[Visibility, ...], ...]:
        """The values that are visible, by layer and channel."""
        image = tuple(
            Visibility(channel.window, self._find_visible(channel).tobytes(), self.mode == "minip")
            for channel in self.channels
        )
        return image, *((self._make_visibility(channel),) for (channel,) in self.layers[1:])

    def _make_visibility(self, channel: Channel) -> Visibility:
        """Return what can change a pixel in an overlay or in the labels."""
        visible = channel.transfer.extinction > 0
        if self.is_projection and channel is not self.labels:
            # A transparent sample still matters if it may be the strongest on its ray.
            values = np.linspace(0, 1, ENTRIES)
            strengths = np.maximum(values, channel.mirror - values)
            visible = strengths >= strengths[visible].min(initial=np.inf)
        return Visibility(channel.window, visible.tobytes(), False, channel.hidden, channel.mirror)

    def _find_visible(self, channel: Channel) -> NDArray[np.bool_]:
        """Return a flag for each entry of the transfer table that can change a pixel."""
        entries = np.arange(ENTRIES)
        if self.mode == "iso":
            return entries >= min(int(channel.threshold * (ENTRIES - 1)), ENTRIES - 1)
        if not self.is_projection:
            return channel.transfer.extinction > 0
        if self.fills_skipped or self.empty_looks_like_background:
            return entries > 0 if self.mode == "mip" else entries < ENTRIES - 1
        return entries >= 0
