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
from xvox.render.encode import Visibility

Picture = NDArray[np.uint8]

ENTRIES = 4096  # of a transfer function's table
_TABLE_WIDTH = 64  # the table is stored as a square, which fits on every device
_MAX_OPACITY = 1 - 1e-12

# The modes in the order of shaders/composite.wgsl. "lod" is "dvr" with a colour for each level.
SHADER_MODES = ("dvr", "mip", "minip", "mean", "iso", "plane")
MAX_CHANNELS = 8
MAX_PLANES = 12
MAX_PICTURE_SIDE = 4096


@dataclass(frozen=True, eq=False)
class Transfer:
    """A transfer function. ``extinction`` is how often light halves along one finest spacing."""

    colors: NDArray[np.uint8]
    extinction: NDArray[np.float32]

    @classmethod
    def from_colormap(cls, cmap: Any, opacity: ArrayLike) -> "Transfer":
        values = np.linspace(0, 1, ENTRIES)
        alpha = np.interp(values, *parse_opacity(opacity).T)
        return cls(_sample_colormap(cmap, values), to_extinction(alpha))

    @cached_property
    def table(self) -> NDArray[np.uint32]:
        """The table for the shaders. An entry is two words: packed RGBA, and the extinction."""
        words = [self.colors.view(np.uint32)[:, 0], self.extinction.view(np.uint32)]
        return np.stack(words, axis=-1).reshape(-1, _TABLE_WIDTH, 2)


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


def _sample_colormap(cmap: Any, values: Floats) -> NDArray[np.uint8]:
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
    from cmap import Color

    try:
        return tuple(Color(color))[:3]
    except (ValueError, TypeError) as error:
        raise ValueError(f"{color!r} is not a colour. Try 'white' or '#203040'.") from error


@dataclass(frozen=True, eq=False)
class Channel:
    """One volume. ``name`` identifies it in the atlas. ``recode`` maps voxels before windowing."""

    name: Hashable
    pyramid: BrickPyramid
    window: Window
    transfer: Transfer
    threshold: float = 0.5
    recode: Callable[[NDArray[Any]], NDArray[Any]] | None = None


class Node(NamedTuple):
    """A brick of a layer, in all of its channels. Layer 0 is the image, and 1 is the labels."""

    layer: int
    key: BrickKey


@dataclass(frozen=True, eq=False)
class Scene:
    """Everything that a picture depends on. The ``channels`` share one grid."""

    mode: str
    projection: Projection
    channels: tuple[Channel, ...]
    labels: Channel | None = None
    rgb: bool = False
    nearest: bool = False  # true if the channels are label images, which are never interpolated
    shading: bool = False
    background: tuple[float, ...] = (0, 0, 0)
    planes: Floats = field(default_factory=lambda: np.empty((0, 4)))  # each keeps its positive side
    level: int | None = None  # the level to draw, in place of the one that suits the pixels

    @property
    def layers(self) -> tuple[tuple[Channel, ...], ...]:
        return (self.channels,) if self.labels is None else (self.channels, (self.labels,))

    @property
    def is_projection(self) -> bool:
        return self.mode in ("mip", "minip", "mean", "plane")

    @property
    def shaded(self) -> bool:
        return self.shading and not self.is_projection

    @property
    def background_bytes(self) -> NDArray[np.uint8]:
        return np.rint(np.multiply([*self.background, 1], 255)).astype(np.uint8)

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
        return np.allclose(np.minimum(floor, 1), self.background, atol=1e-3)

    @cached_property
    def visibilities(self) -> tuple[tuple[Visibility, ...], ...]:
        """The values that are visible, by layer and channel."""
        image = tuple(
            Visibility(channel.window, self._find_visible(channel).tobytes(), self.mode == "minip")
            for channel in self.channels
        )
        if self.labels is None:
            return (image,)
        entries = self.labels.transfer.extinction > 0
        return image, (Visibility(self.labels.window, entries.tobytes()),)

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
