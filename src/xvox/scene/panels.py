"""The panels of a picture: the 3-D view, three slices, or both.
One picture from several passes, and from the pictures of several panels.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from xvox.geometry.affines import Floats, transform_points
from xvox.geometry.camera import Camera, Projection, framing_camera
from xvox.orientation.vocabulary import FRONT, RIGHT, UP
from xvox.render.scene import Picture, Scene, parse_color
from xvox.scene.appearance import Appearance, label_channel, shown_channels, shows_labels
from xvox.scene.cameras import planes_of, resolve_camera
from xvox.scene.labels import LabelLayer
from xvox.scene.settings import Settings
from xvox.scene.volume import VolumeLayer

Box = tuple[int, int, int, int]

# Axial, coronal and sagittal, as a radiologist hangs them: the eye's side, its sign, and up.
_SLICES = ((UP, -1, FRONT), (FRONT, 1, UP), (RIGHT, -1, UP))
# Without anatomy, as image viewers do: the way to the eye and up, so that x runs right and y down.
_PLAIN_SLICES = np.array(
    [[(-1, 0, 0), (0, -1, 0)], [(0, -1, 0), (1, 0, 0)], [(0, 0, 1), (1, 0, 0)]]
)

_GUTTER = (40, 40, 40, 255)


@dataclass(frozen=True, eq=False)
class Panel:
    """``box`` is its left, top, width and height in the picture."""

    scene: Scene
    camera: Camera
    box: Box

    @property
    def is_slice(self) -> bool:
        return self.scene.mode == "plane"

    @property
    def pixel(self) -> float:
        """The width of a pixel in the world, at the depth of the camera's target."""
        view = self.scene.projection
        return float(view.pixel_at(view.to_view(np.array(self.camera.target))[2]))

    def scaled(self, factor: float) -> "Panel":
        left, top, width, height = self.box
        low, high = (
            np.rint(np.multiply(ends, factor)).astype(int)
            for ends in ((left, top), (left + width, top + height))
        )
        size = tuple(np.maximum(high - low, 1).tolist())
        scene = replace(self.scene, projection=self.scene.projection.resized(size))
        return Panel(scene, self.camera, (*low.tolist(), *size))


@dataclass(frozen=True, eq=False)
class PanelLayout:
    """All that follows from a view's settings. ``position`` is where the slices meet."""

    settings: Settings
    labels: LabelLayer | None
    panels: tuple[Panel, ...]
    position: Floats
    time: int

    @classmethod
    def of(
        cls, subject: VolumeLayer, settings: Settings, labels: LabelLayer | None
    ) -> "PanelLayout":
        width, height = settings.picture_size
        time, position = time_of(subject, settings), position_of(subject, settings)
        planes = planes_of(settings.clip)
        count = 3 if settings.mode == "slices" else 4 if settings.slices else 1
        boxes, panels = _boxes(width, height, count), []

        def add(mode: str, camera: Camera, box: Box) -> None:
            view = Projection.of(camera, box[2:], subject.body.handedness)
            scene = _scene(subject, settings, labels, mode, time, view)
            panels.append(
                Panel(scene if mode == "plane" else replace(scene, planes=planes), camera, box)
            )

        if count > 1:
            cameras = _slice_cameras(subject, position, settings.zoom, boxes[:3])
            for camera, box in zip(cameras, boxes, strict=False):
                add("plane", camera, box)
        aspect = boxes[-1][2] / boxes[-1][3]
        camera = resolve_camera(
            settings.camera, subject.grid, subject.frame.terms, aspect, settings.perspective
        )
        if count != 3:
            # Light passes through a single plane almost unchanged, which would show nothing.
            is_plane = min(subject.grid.shape) == 1 and settings.opacity is None
            add("mip" if is_plane and settings.mode == "dvr" else settings.mode, camera, boxes[-1])
        return cls(settings, labels, tuple(panels), position, time)

    def panel_at(self, column: float, row: float) -> Panel | None:
        for panel in self.panels:
            left, top, width, height = panel.box
            if -0.5 <= column - left < width - 0.5 and -0.5 <= row - top < height - 0.5:
                return panel
        return None


def _scene(
    subject: VolumeLayer,
    settings: Settings,
    labels: LabelLayer | None,
    mode: str,
    time: int,
    view: Projection,
) -> Scene:
    flat = mode in ("plane", "mip", "minip", "mean")
    numbers, shading = shown_channels(subject, settings), bool(settings.shading)
    if shows_labels(subject, settings):
        # Labels have no maximum, mean or level, so these modes show the nearest one, opaque.
        is_opaque = mode not in ("dvr", "lod")
        channels = tuple(label_channel(subject, settings, time, n, is_opaque) for n in numbers)
        mode, shading = mode if mode in ("plane", "lod") else "dvr", shading and not flat
    else:
        channels = tuple(
            Appearance.of(subject, settings, n, flat).channel(subject, time, n) for n in numbers
        )
    levels = len(channels[0].pyramid.grids)
    if settings.level is not None and settings.level not in range(-levels, levels):
        raise ValueError(f"level must be None or from 0 to {levels - 1}, not {settings.level!r}.")
    return Scene(
        mode,
        view,
        channels,
        None if labels is None else labels.channel(time, settings.label_opacity, mode == "plane"),
        rgb=bool(subject.color_parts),
        nearest=subject.is_labels,
        shading=shading,
        background=parse_color(settings.background),
        level=None if settings.level is None else int(settings.level) % levels,
    )


def time_of(subject: VolumeLayer, settings: Settings) -> int:
    if not isinstance(settings.time, int) or not -subject.times <= settings.time < subject.times:
        raise ValueError(
            f"time must be a position from 0 to {subject.times - 1}, not {settings.time!r}."
        )
    return settings.time % subject.times


def position_of(subject: VolumeLayer, settings: Settings) -> Floats:
    if settings.position is not None:
        return np.array(settings.position, dtype=np.float64)
    # The middle, moved onto a voxel's centre: the same one, however the array is stored.
    grid = subject.grid
    linear = grid.index_to_world[:3, :3]
    forwards = np.sign(linear[np.abs(linear).argmax(axis=0), range(3)])
    middle = np.rint((np.array(grid.shape) - 1) / 2 + forwards / 4)
    return transform_points(grid.index_to_world, middle)


def _boxes(width: int, height: int, count: int) -> list[Box]:
    shapes = [(count, 1), (1, count), *([(2, 2)] if count > 1 else [])]
    columns, rows = max(shapes, key=lambda shape: min(width // shape[0], height // shape[1]))
    if width < columns or height < rows:
        raise ValueError(f"size {width, height} is too small for {count} panels.")
    lefts, tops = (
        [side * n // parts for n in range(parts + 1)]
        for side, parts in ((width, columns), (height, rows))
    )
    return [
        (lefts[column], tops[row], lefts[column + 1] - lefts[column], tops[row + 1] - tops[row])
        for row, column in np.ndindex(rows, columns)
    ][:count]


def _slice_cameras(
    subject: VolumeLayer, position: Floats, zoom: float, boxes: list[Box]
) -> list[Camera]:
    """All at one scale. They show the whole volume, or if zoomed, what is around ``position``."""
    corners, axes = subject.grid.corners, subject.body.axes
    ways = [(sign * axes[side], axes[up]) for side, sign, up in _SLICES]
    if not any(subject.frame.terms):
        ways = list(map(tuple, _PLAIN_SLICES.astype(float)))
    framed = [
        framing_camera(corners, *way, box[2] / box[3]) for way, box in zip(ways, boxes, strict=True)
    ]
    pixel = max((one.height or 0) / box[3] for one, box in zip(framed, boxes, strict=True)) / zoom
    middle, reach = position if zoom > 1 else corners.mean(axis=0), np.ptp(corners)
    cameras = []
    for (backwards, up), box in zip(ways, boxes, strict=True):
        eye = middle + backwards * ((position - middle) @ backwards)
        cameras.append(Camera(eye, eye - backwards * reach, up, height=pixel * box[3]))
    return cameras


def averaged(pictures: Iterable[Picture]) -> Picture:
    total, count = np.zeros((), np.float32), 0
    for picture in pictures:
        total, count = total + picture, count + 1
    return np.asarray(np.rint(total / count), np.uint8)


def phases(count: int) -> list[float]:
    return [(n + 0.5) / count for n in range(count)]


def composed(panels: Sequence[Panel], pictures: Sequence[Picture]) -> Picture:
    """Each picture is stretched over its panel's box."""
    if len(panels) == 1 and pictures[0].shape[1::-1] == panels[0].box[2:]:
        return pictures[0]
    width, height = np.max([np.add(one.box[:2], one.box[2:]) for one in panels], axis=0).tolist()
    background = (*(round(255 * part) for part in panels[0].scene.background), 255)
    whole = Image.new("RGBA", (width, height), background)
    for panel, picture in zip(panels, pictures, strict=True):
        whole.paste(
            Image.fromarray(picture).resize(panel.box[2:], Image.Resampling.BILINEAR), panel.box[:2]
        )
    pixels = np.array(whole)
    if len(panels) > 1:
        pixels[:, [one.box[0] for one in panels if one.box[0]]] = _GUTTER
        pixels[[one.box[1] for one in panels if one.box[1]]] = _GUTTER
    return pixels
