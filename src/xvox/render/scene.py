"""All that a frame depends on."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xvox.bricks.layout import BrickKey
from xvox.bricks.pyramid import BrickPyramid
from xvox.geometry.affines import Floats
from xvox.geometry.camera import Projection
from xvox.geometry.window import Window
from xvox.render.distance import Visibility
from xvox.render.transfer import ENTRIES, Transfer

# As shaders/composite.wgsl numbers them. "lod" is the first, in the colours of the levels.
SHADER_MODES = ("dvr", "mip", "minip", "mean", "iso", "plane")
MAX_CHANNELS = 8
MAX_PLANES = 12
MAX_PICTURE_SIDE = 4096


@dataclass(frozen=True, eq=False)
class Channel:
    """``name`` stands for the voxels in the atlas. ``recode`` turns them into what is windowed."""

    name: Hashable
    pyramid: BrickPyramid
    window: Window
    transfer: Transfer
    threshold: float = 0.5
    recode: Callable[[NDArray[Any]], NDArray[Any]] | None = None


class Node(NamedTuple):
    """One brick of all the channels of a layer."""

    layer: int
    key: BrickKey


@dataclass(frozen=True, eq=False)
class Scene:
    """``channels`` share one grid. ``planes`` keep the world points on their positive side."""

    mode: str
    projection: Projection
    channels: tuple[Channel, ...]
    labels: Channel | None = None
    rgb: bool = False
    nearest: bool = False  # whether the channels are labels, which are never interpolated
    shading: bool = False
    background: tuple[float, ...] = (0, 0, 0)
    planes: Floats = field(default_factory=lambda: np.empty((0, 4)))
    level: int | None = None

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
    def floor_shows(self) -> bool:
        """Whether what a projection skips stands for the colour map's end, and cannot be NaN."""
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
        """For each layer and channel."""
        image = tuple(
            Visibility(channel.window, self._visible(channel).tobytes(), self.mode == "minip")
            for channel in self.channels
        )
        if self.labels is None:
            return (image,)
        return image, (
            Visibility(self.labels.window, (self.labels.transfer.extinction > 0).tobytes()),
        )

    def _visible(self, channel: Channel) -> NDArray[np.bool_]:
        """The entries of the transfer table that can change a pixel."""
        entries = np.arange(ENTRIES)
        if self.mode == "iso":
            return entries >= min(int(channel.threshold * (ENTRIES - 1)), ENTRIES - 1)
        if not self.is_projection:
            return channel.transfer.extinction > 0
        if self.mode in ("mip", "minip") and (self.floor_shows or self.empty_looks_like_background):
            return entries > 0 if self.mode == "mip" else entries < ENTRIES - 1
        return entries >= 0
