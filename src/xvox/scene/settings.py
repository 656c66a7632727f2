"""The arguments of ``render`` and ``update``: their types, their checks and their stored form.

A view keeps its arguments as plain values, so that its state can be written as JSON.
"""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from dask.utils import parse_bytes
from numpy.typing import ArrayLike

from xvox.geometry.affines import WORLD_AXES, Floats
from xvox.geometry.camera import Camera
from xvox.render.scene import MAX_PICTURE_SIDE, MAX_PLANES, parse_color

T = TypeVar("T")

Vector = Sequence[float] | Floats
ChannelKey = str | int  # a channel's label or position
PerChannel: TypeAlias = Mapping[str, T] | Mapping[int, T] | T
ColorLike = str | Vector
ColormapLike = str | Sequence[ColorLike] | Callable[[Floats], ArrayLike]
WindowLike = str | Vector  # the name of a CT window, or (center, width)
WindowsLike = PerChannel[WindowLike] | Sequence[WindowLike]
OpacityLike = Sequence[Vector] | Floats  # (windowed value, alpha) pairs
CameraLike = Camera | str | Mapping[str, Vector | float | None]
ChannelsLike = ChannelKey | Sequence[ChannelKey]
LabelsLike = int | str | Sequence[int | str]  # labels by value or by name
ClipPart = Mapping[str, Sequence[float | None] | slice] | Sequence[Vector]  # a box or a plane
ClipLike = ClipPart | Sequence[ClipPart]
Setting = PerChannel[ColormapLike | OpacityLike | float] | CameraLike | ChannelsLike | ClipLike

MODES = ("dvr", "mip", "minip", "mean", "iso", "slices", "lod")
RENDERERS = ("auto", "browser", "kernel")
STYLE_KEYS = ("visible", "opacity", "cmap", "vmin", "vmax", "color")
PLANES = ("axial", "coronal", "sagittal")
# The value is +1 if the subject's right is on the picture's right, and -1 if it is on the left.
CONVENTIONS = {"radiological": -1, "neurological": 1}


class Preset(NamedTuple):
    """The look of a tissue in a CT. A preset also selects the CT window of the same name."""

    cmap: list[str]
    opacity: list[tuple[float, float]]
    threshold: float


PRESETS = {
    "bone": Preset(
        ["#000000", "#7a3b1e", "#e3c9a0", "#fff6e0", "#ffffff"],
        [(0, 0), (0.36, 0), (0.5, 0.3), (1, 0.9)],
        300,
    ),
    "soft-tissue": Preset(
        ["#e8b48c", "#dca078", "#b8483c", "#e08868", "#fff4e0"],
        [(0, 0), (0.1, 0), (0.3, 0.04), (0.55, 0.25), (1, 0.7)],
        -100,
    ),
    "lung": Preset(
        ["#000000", "#4a78b4", "#dca0a8", "#ffe4dc", "#ffffff"],
        [(0, 0), (0.28, 0), (0.36, 0.006), (0.55, 0.06), (0.7, 0.06), (0.78, 0), (1, 0)],
        -500,
    ),
    "vessels": Preset(
        ["#400000", "#b01810", "#f04828", "#ffb890", "#fff8ec"],
        [(0, 0), (0.22, 0), (0.42, 0.35), (1, 0.9)],
        180,
    ),
}


@dataclass(frozen=True)
class Settings:
    """The arguments of `VoxAccessor.render`, except ``labels`` and ``overlays``, as JSON values."""

    mode: str = "dvr"
    window: Any = None
    cmap: Any = None
    opacity: Any = None
    threshold: Any = None
    preset: str | None = None
    camera: Any = None
    perspective: bool = False
    size: Any = (640, 640)
    shading: bool = True
    annotations: bool = True
    background: Any = "black"
    channels: Any = None
    time: int = 0
    label_opacity: float = 0.5
    clip: Any = None
    slices: bool = False
    position: Any = None
    zoom: float = 1.0
    level: int | None = None
    memory: int | str = "512MiB"
    vmin: Any = None
    vmax: Any = None
    gamma: Any = 1.0
    colorbar: bool | str = False
    legend: bool | None = None
    show_labels: Any = None
    label_outlines: bool = False
    convention: str = "radiological"
    plane: str | None = None
    show_image: bool = True
    label_colors: Any = None
    overlay_styles: Any = None
    renderer: str = "auto"

    def with_changes(self, changes: Mapping[str, object]) -> "Settings":
        known = [field.name for field in fields(self)]
        if unknown := [name for name in changes if name not in known]:
            raise TypeError(f"update takes {[*known, 'labels', 'overlays']}, not {unknown}.")
        if "window" in changes:
            # Otherwise ends that were given earlier would override the new window.
            changes = {"vmin": None, "vmax": None, **changes}
        settings = replace(self, **{name: _to_json(value) for name, value in changes.items()})
        settings._check()
        return settings

    def _check(self) -> None:
        if self.mode not in MODES:
            raise ValueError(f"mode must be one of {list(MODES)}, not {self.mode!r}.")
        if self.renderer not in RENDERERS:
            raise ValueError(f"renderer must be one of {list(RENDERERS)}, not {self.renderer!r}.")
        styles = self.overlay_styles or {}
        if not (isinstance(styles, dict) and all(map(_is_style, styles.values()))):
            raise ValueError(
                f"overlay_styles must give each layer's name a dict with keys from "
                f"{list(STYLE_KEYS)}, and an opacity from 0 to 1; not {styles!r}."
            )
        if self.preset not in (None, *PRESETS):
            raise ValueError(f"preset must be one of {list(PRESETS)}, not {self.preset!r}.")
        if self.convention not in list(CONVENTIONS):
            raise ValueError(
                f"convention must be one of {list(CONVENTIONS)}, not {self.convention!r}."
            )
        if self.plane not in (None, *PLANES, *WORLD_AXES):
            raise ValueError(f"plane must be one of {[*PLANES, *WORLD_AXES]}, not {self.plane!r}.")
        if self.colorbar not in (None, False, True, "overlays"):
            raise ValueError(f"colorbar must be True, False or 'overlays', not {self.colorbar!r}.")
        if not _is_number(self.label_opacity, 0, 1):
            raise ValueError(f"label_opacity must be from 0 to 1, not {self.label_opacity!r}.")
        if not _is_number(self.zoom, 1e-3, 1e9):
            raise ValueError(f"zoom must be a positive number, not {self.zoom!r}.")
        if self.position is not None and not (
            isinstance(self.position, list)
            and len(self.position) == 3
            and all(_is_number(value, -1e300, 1e300) for value in self.position)
        ):
            raise ValueError(f"position must be three numbers (z, y, x), not {self.position!r}.")

    @property
    def picture_size(self) -> tuple[int, int]:
        try:
            width, height = map(operator.index, self.size)
        except (TypeError, ValueError):
            width = height = 0
        if not (0 < width <= MAX_PICTURE_SIDE and 0 < height <= MAX_PICTURE_SIDE):
            raise ValueError(
                f"size must be (width, height), each 1 to {MAX_PICTURE_SIDE}, not {self.size!r}."
            )
        return width, height

    @property
    def background_rgba(self) -> tuple[float, ...]:
        return parse_color("transparent" if self.background is None else self.background)

    @property
    def memory_bytes(self) -> int:
        try:
            return parse_bytes(self.memory)
        except (AttributeError, OverflowError, ValueError):
            raise ValueError(
                f"memory must be bytes, or text such as '512MiB', not {self.memory!r}."
            ) from None


def _is_number(value: object, low: float, high: float) -> bool:
    return isinstance(value, int | float) and low <= value <= high


def _is_style(style: object) -> bool:
    if not isinstance(style, dict):
        return False
    return style.keys() <= set(STYLE_KEYS) and _is_number(style.get("opacity", 1), 0, 1)


def _to_json(value: Any) -> Any:
    if isinstance(value, Camera):
        value = asdict(value)
    elif isinstance(value, slice):
        value = value.start, value.stop
    elif hasattr(value, "color_stops") or hasattr(value, "get_under"):  # cmap, matplotlib
        value = value(np.linspace(0, 1, 256))
    if hasattr(value, "__array__"):
        return np.asarray(value).tolist()
    if isinstance(value, Mapping):
        return {str(key): _to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range | set):
        return list(map(_to_json, value))
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(f"A view's settings are numbers, text, lists and dicts; not {value!r}.")


def split_clip(clip: Any) -> list[Any]:
    """List the boxes and planes of ``clip``, which may also be a single box or plane."""
    if not clip:
        return []
    if isinstance(clip, Mapping):
        return [clip]
    is_plane = isinstance(clip[0], list) and clip[0] and isinstance(clip[0][0], int | float)
    return [clip] if is_plane else list(clip)


def parse_clip(clip: Any) -> Floats:
    """Return planes as (n, 4). A point is kept if ``plane @ (z, y, x, 1) >= 0`` for them all."""
    try:
        rows = [plane for part in split_clip(clip) for plane in _to_planes(part)]
        planes = np.reshape(rows, (-1, 4))
        if np.isfinite(planes).all() and len(planes) <= MAX_PLANES:
            return planes.astype(np.float64)
    except (LookupError, TypeError, ValueError):
        pass
    raise ValueError(
        "clip must be a box such as {'z': (0, 40)}, a plane as (point, normal), or a list of "
        f"them with up to {MAX_PLANES} faces; not {clip!r}."
    )


def _to_planes(part: Any) -> Iterator[list[float]]:
    if not isinstance(part, Mapping):
        point, normal = np.array(part, dtype=np.float64).reshape(2, 3)
        normal = normal / (np.linalg.norm(normal) or np.nan)
        yield [*normal, -float(normal @ point)]
        return
    for axis, ends in part.items():
        normal = np.eye(3)[WORLD_AXES.index(axis)]
        low, high = ends if None in ends else sorted(ends)
        if low is not None:
            yield [*normal, -low]
        if high is not None:
            yield [*-normal, high]
