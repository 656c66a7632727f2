"""The arguments of ``render`` and ``update``, checked and turned into a scene."""

import operator
from dataclasses import dataclass
from typing import Any

from dask.utils import parse_bytes

from xvox.geometry.camera import Camera, Projection
from xvox.geometry.window import Window
from xvox.orientation.body import Body
from xvox.render.renderer import LONGEST_SIDE
from xvox.render.scene import MODES, Scene
from xvox.render.transfer import Transfer, parse_color
from xvox.viewer.cameras import resolve_camera
from xvox.viewer.volume import Volume

DEFAULT_OPACITY = ((0.0, 0.0), (0.2, 0.0), (0.6, 0.05), (1.0, 0.8))


@dataclass(frozen=True)
class Settings:
    """As the user gave them. `VoxAccessor.render` documents each."""

    mode: str
    window: tuple[float, float] | str | None
    cmap: Any
    opacity: Any
    camera: Camera | str | None
    size: tuple[int, int]
    shading: bool
    annotations: bool
    background: Any

    def transfer(self) -> Transfer:
        return Transfer.of(self.cmap, DEFAULT_OPACITY if self.opacity is None else self.opacity)

    def scene(self, volume: Volume, transfer: Transfer) -> Scene:
        if self.mode not in MODES:
            raise ValueError(f"mode must be one of {list(MODES)}, not {self.mode!r}.")
        width, height = size = _picture_size(self.size)
        camera = resolve_camera(self.camera, volume.pyramid.grids[0], volume.terms, width / height)
        return Scene(
            self.mode,
            Projection.of(camera, size, Body.of(volume.terms).handedness),
            volume.default_window if self.window is None else Window.of(self.window),
            transfer,
            bool(self.shading),
            parse_color(self.background),
        )


def _picture_size(size: Any) -> tuple[int, int]:
    try:
        width, height = map(operator.index, size)
    except (TypeError, ValueError):
        width = height = 0
    if not (0 < width <= LONGEST_SIDE and 0 < height <= LONGEST_SIDE):
        raise ValueError(f"size must be (width, height), each 1 to {LONGEST_SIDE}, not {size!r}.")
    return width, height


def memory_bytes(memory: int | str) -> int:
    try:
        return parse_bytes(memory)
    except (AttributeError, OverflowError, ValueError):
        raise ValueError(
            f"memory must be bytes, or text such as '512MiB', not {memory!r}."
        ) from None
