"""Lay a picture out as panels (the 3-D view, three slices, or both), and join their images.

`PanelLayout` turns the settings into one `Scene` for each panel, which is what the renderer draws.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from PIL import Image

from xvox.geometry.affines import Floats, transform_points
from xvox.geometry.camera import Camera, Projection, fit_camera
from xvox.render.scene import Picture, Scene, parse_color
from xvox.scene.appearance import Appearance, make_label_channel, select_channels, shows_labels
from xvox.scene.cameras import orient_planes, resolve_camera
from xvox.scene.labels import LabelLayer
from xvox.scene.settings import Settings, parse_clip
from xvox.scene.volume import VolumeLayer

_Box = tuple[int, int, int, int]  # left, top, width and height in the picture

_GUTTER_COLOR = (40, 40, 40, 255)


@dataclass(frozen=True, eq=False)
class Panel:
    scene: Scene
    camera: Camera
    box: _Box

    @property
    def is_slice(self) -> bool:
        return self.scene.mode == "plane"

    @property
    def pixel(self) -> float:
        """The width of a pixel in the world, at the depth of the camera's target."""
        projection = self.scene.projection
        return float(projection.pixel_at(projection.to_view(np.array(self.camera.target))[2]))

    def rescale(self, factor: float) -> "Panel":
        left, top, width, height = self.box
        corners = [(left, top), (left + width, top + height)]
        low, high = np.rint(np.multiply(corners, factor)).astype(int)
        size = tuple(np.maximum(high - low, 1).tolist())
        scene = replace(self.scene, projection=self.scene.projection.resize(size))
        return Panel(scene, self.camera, (*low.tolist(), *size))


@dataclass(frozen=True, eq=False)
class PanelLayout:
    """The panels that a view's settings describe. The 3-D panel, if there is one, comes last."""

    volume: VolumeLayer
    settings: Settings
    labels: LabelLayer | None
    time: int
    position: Floats  # the world point where the slices meet
    panels: tuple[Panel, ...] = ()

    @classmethod
    def build(cls, volume: VolumeLayer, settings: Settings, labels: LabelLayer | None) -> Self:
        size = settings.picture_size
        time, position = resolve_time(volume, settings), resolve_position(volume, settings)
        layout = cls(volume, settings, labels, time, position)
        clip_planes = parse_clip(settings.clip)
        count = 3 if settings.mode == "slices" else 4 if settings.slices else 1
        boxes = _arrange_boxes(*size, count)
        panels = layout._build_slices(boxes[:3]) if count > 1 else []
        aspect = boxes[-1][2] / boxes[-1][3]
        camera = resolve_camera(
            settings.camera, volume.grid, volume.frame.terms, aspect, settings.perspective
        )
        if count != 3:
            # Light passes through a single plane almost unchanged, so DVR would show nothing.
            is_plane = min(volume.grid.shape) == 1 and settings.opacity is None
            mode = "mip" if is_plane and settings.mode == "dvr" else settings.mode
            scene = layout._build_scene(mode, camera, boxes[-1])
            panels.append(Panel(replace(scene, planes=clip_planes), camera, boxes[-1]))
        return replace(layout, panels=tuple(panels))

    def find_panel(self, column: float, row: float) -> Panel | None:
        for panel in self.panels:
            left, top, width, height = panel.box
            if -0.5 <= column - left < width - 0.5 and -0.5 <= row - top < height - 0.5:
                return panel
        return None

    def _build_slices(self, boxes: list[_Box]) -> list[Panel]:
        """The slices share one scale. They show the whole volume, or zoom in on ``position``."""
        body, corners = self.volume.body, self.volume.grid.corners
        planes = orient_planes(
            body if any(self.volume.frame.terms) else None, "radiological", z_up=True
        )
        views = [(body.handedness * np.cross(up, right), up) for right, up in planes]
        pixel = max(
            (fit_camera(corners, towards_eye, up, width / height).height or 0) / height
            for (towards_eye, up), (_, _, width, height) in zip(views, boxes, strict=True)
        )
        pixel /= self.settings.zoom
        middle = self.position if self.settings.zoom > 1 else corners.mean(axis=0)
        panels = []
        for (towards_eye, up), box in zip(views, boxes, strict=True):
            eye = middle + towards_eye * ((self.position - middle) @ towards_eye)
            camera = Camera(eye, eye - towards_eye * np.ptp(corners), up, height=pixel * box[3])
            panels.append(Panel(self._build_scene("plane", camera, box), camera, box))
        return panels

    def _build_scene(self, mode: str, camera: Camera, box: _Box) -> Scene:
        volume, settings, labels, time = self.volume, self.settings, self.labels, self.time
        flat = mode in ("plane", "mip", "minip", "mean")
        shown = select_channels(volume, settings)
        shading = bool(settings.shading)
        if shows_labels(volume, settings):
            # Labels have no maximum, mean or isosurface, so those modes show the nearest, opaque.
            is_opaque = mode not in ("dvr", "lod")
            channels = [make_label_channel(volume, settings, time, n, is_opaque) for n in shown]
            mode = mode if mode in ("plane", "lod") else "dvr"
            shading = shading and not flat
        else:
            looks = ((n, Appearance.resolve(volume, settings, n, flat)) for n in shown)
            channels = [appearance.to_channel(volume, time, n) for n, appearance in looks]
        level, count = settings.level, len(channels[0].pyramid.grids)
        if level is not None and level not in range(-count, count):
            raise ValueError(f"level must be None or from 0 to {count - 1}, not {level!r}.")
        return Scene(
            mode,
            Projection.from_camera(camera, box[2:], volume.body.handedness),
            tuple(channels),
            labels.to_channel(time, settings.label_opacity, mode == "plane") if labels else None,
            rgb=bool(volume.color_parts),
            nearest=volume.is_labels,
            shading=shading,
            background=parse_color(settings.background),
            level=None if level is None else int(level) % count,
        )


def resolve_time(volume: VolumeLayer, settings: Settings) -> int:
    count = volume.time_count
    if not isinstance(settings.time, int) or not -count <= settings.time < count:
        raise ValueError(f"time must be a position from 0 to {count - 1}, not {settings.time!r}.")
    return settings.time % count


def resolve_position(volume: VolumeLayer, settings: Settings) -> Floats:
    if settings.position is not None:
        return np.array(settings.position, dtype=np.float64)
    # Take the middle voxel. Ties are broken in the world, so every storage order gives the same.
    linear = volume.grid.index_to_world[:3, :3]
    forwards = np.sign(linear[np.abs(linear).argmax(axis=0), range(3)])
    middle = np.rint((np.array(volume.grid.shape) - 1) / 2 + forwards / 4)
    return transform_points(volume.grid.index_to_world, middle)


def _arrange_boxes(width: int, height: int, count: int) -> list[_Box]:
    """Arrange panels in a row, a column or a square, whichever makes them largest."""
    shapes = [(count, 1), (1, count), *([(2, 2)] if count > 1 else [])]
    columns, rows = max(shapes, key=lambda shape: min(width // shape[0], height // shape[1]))
    if width < columns or height < rows:
        raise ValueError(f"size {width, height} is too small for {count} panels.")
    lefts = [width * n // columns for n in range(columns + 1)]
    tops = [height * n // rows for n in range(rows + 1)]
    return [
        (lefts[column], tops[row], lefts[column + 1] - lefts[column], tops[row + 1] - tops[row])
        for row, column in np.ndindex(rows, columns)
    ][:count]


def join_panels(panels: Sequence[Panel], pictures: Sequence[Picture]) -> Picture:
    """Stretch each picture over its panel's box, and draw lines between the boxes."""
    if len(panels) == 1 and pictures[0].shape[1::-1] == panels[0].box[2:]:
        return pictures[0]
    boxes = [panel.box for panel in panels]
    width, height = np.max([np.add(box[:2], box[2:]) for box in boxes], axis=0).tolist()
    whole = Image.new("RGBA", (width, height), tuple(panels[0].scene.background_bytes.tolist()))
    for box, picture in zip(boxes, pictures, strict=True):
        whole.paste(Image.fromarray(picture).resize(box[2:], Image.Resampling.BILINEAR), box[:2])
    pixels = np.array(whole)
    if len(panels) > 1:
        pixels[:, [left for left, _, _, _ in boxes if left]] = _GUTTER_COLOR
        pixels[[top for _, top, _, _ in boxes if top]] = _GUTTER_COLOR
    return pixels
