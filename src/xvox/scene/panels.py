"""Lay a picture out as panels (the 3-D view, slices, or both), and join their images.

`PanelLayout` turns the settings into one `Scene` for each panel, which is what the renderer draws.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np
from PIL import Image

from xvox.errors import warn
from xvox.geometry.affines import WORLD_AXES, Floats, transform_points
from xvox.geometry.camera import Camera, Projection, fit_camera
from xvox.render.scene import INVISIBLE, Picture, Scene
from xvox.scene.appearance import Appearance, make_label_channel, select_channels, shows_labels
from xvox.scene.cameras import orient_planes, resolve_camera
from xvox.scene.drawing import Shape, choose_ink, move_down
from xvox.scene.framing import outline_volumes
from xvox.scene.layers import Layers
from xvox.scene.legend import ColorBar, lay_out_legend, list_entries, list_overlay_bars
from xvox.scene.sampling import SlicePlane
from xvox.scene.settings import PLANES, Settings, parse_clip
from xvox.scene.shapes import Cut, draw_cuts
from xvox.scene.volume import VolumeLayer

_Box = tuple[int, int, int, int]  # left, top, width and height in the picture

_GUTTER_COLOR = (40, 40, 40, 255)
_MAX_LEGEND_SHARE = 0.5  # of the picture's height; half as much if nobody asked for a legend
_MIN_FONT_SIZE = 7


@dataclass(frozen=True, eq=False)
class Panel:
    scene: Scene
    camera: Camera
    box: _Box
    page: tuple[int, int]  # the size of the whole picture
    cuts: tuple[Cut, ...] = ()  # a slice's, of each set of points and each mesh
    plane: SlicePlane | None = None  # a slice's, if no 3-D view needs the rest of the volumes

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
        page = np.maximum(np.rint(np.multiply(self.page, factor)).astype(int), low + size)
        return replace(self, scene=scene, box=(*low.tolist(), *size), page=tuple(page.tolist()))


@dataclass(frozen=True, eq=False)
class PanelLayout:
    """The panels that a view's settings describe. The 3-D panel, if there is one, comes last."""

    layers: Layers
    settings: Settings
    time: int
    position: Floats  # the world point where the slices meet
    panels: tuple[Panel, ...] = ()
    legend: Sequence[Shape] = ()

    @classmethod
    def build(cls, layers: Layers, settings: Settings) -> Self:
        layers.check_label_settings(settings)
        layers = layers.restyle(settings.overlay_styles)
        time = resolve_time(layers.clock, settings)
        layout = cls(layers, settings, time, resolve_position(layers.image, settings))
        width, height = settings.picture_size
        # The legend depends on the panels' windows, which may depend on what the slices cut.
        layout = replace(layout, panels=layout._build_panels(width, height))
        legend, taken = layout._lay_out_legend()
        if not taken:
            return layout
        panels = layout._build_panels(width, height - taken)
        return replace(layout, panels=panels, legend=move_down(legend, height - taken))

    @property
    def volume(self) -> VolumeLayer:
        return self.layers.image

    @property
    def camera(self) -> Camera:
        """The camera of the 3-D panel, or the one that it would have."""
        main = self.panels[-1]
        return self.aim_camera(self.layers.corners, main.box) if main.is_slice else main.camera

    def describe_viewpoint(self) -> dict[str, Any]:
        """Return the settings that gestures change, with their defaults resolved."""
        position, zoom = self.position.tolist(), self.settings.zoom
        return {"camera": asdict(self.camera), "position": position, "zoom": zoom}

    def find_panel(self, column: float, row: float) -> Panel | None:
        for panel in self.panels:
            left, top, width, height = panel.box
            if -0.5 <= column - left < width - 0.5 and -0.5 <= row - top < height - 0.5:
                return panel
        return None

    def list_framed_points(self, scene: Scene) -> Floats:
        """The default camera frames what is visible. A named one frames the layers' boxes."""
        if self.settings.camera is None:
            parts = [outline_volumes(scene), *(shape.outline for shape in self.layers.shapes)]
            if len(points := np.concatenate(parts)) and np.ptp(points, axis=0).any():
                return points
        return self.layers.corners

    def aim_camera(self, points: Floats, box: _Box) -> Camera:
        grid, terms, settings = self.volume.grid, self.volume.frame.terms, self.settings
        aspect = box[2] / box[3]
        return resolve_camera(settings.camera, grid, terms, points, aspect, settings.perspective)

    def _build_panels(self, width: int, height: int) -> tuple[Panel, ...]:
        settings, volume = self.settings, self.volume
        has_slices, has_volume = (
            settings.slices or settings.mode == "slices",
            settings.mode != "slices",
        )
        views = self.orient_slices() if has_slices else []
        boxes = _arrange_boxes(width, height, len(views) + has_volume)
        panels = self._build_slices(views, boxes[: len(views)]) if views else []
        camera = self.aim_camera(self.layers.corners, boxes[-1])
        clip_planes = parse_clip(settings.clip)
        if not has_volume:
            return tuple(panels)
        # Light passes through a single plane almost unchanged, so DVR would show nothing.
        is_plane = min(volume.grid.shape) == 1 and settings.opacity is None
        mode = "mip" if is_plane and settings.mode == "dvr" else settings.mode
        scene = replace(self._build_scene(mode, camera, boxes[-1]), planes=clip_planes)
        if settings.camera is None:
            camera = self.aim_camera(self.list_framed_points(scene), boxes[-1])
            view = Projection.from_camera(camera, boxes[-1][2:], volume.body.handedness)
            scene = replace(scene, projection=view)
        return (*panels, Panel(scene, camera, boxes[-1], settings.picture_size))

    def orient_slices(self) -> list[tuple[Floats, Floats]]:
        """Return the direction towards the eye, and up, for each slice that is shown."""
        body, plane = self.volume.body, self.settings.plane
        known = body if any(self.volume.frame.terms) else None
        planes = orient_planes(known, self.settings.convention, z_up=True)
        views = [(body.handedness * np.cross(up, right), up) for right, up in planes]
        if plane in WORLD_AXES:
            return [view for view in views if view[0][WORLD_AXES.index(plane)]]
        return views if plane is None else [views[PLANES.index(plane)]]

    def _build_slices(self, views: list[tuple[Floats, Floats]], boxes: list[_Box]) -> list[Panel]:
        """The slices share one scale. They show all the layers, or zoom in on ``position``."""
        corners, settings = self.layers.corners, self.settings
        fitted = [
            fit_camera(corners, *view, box[2] / box[3])
            for view, box in zip(views, boxes, strict=True)
        ]
        heights = np.array([camera.height for camera in fitted])
        pixel = float((heights / np.array(boxes)[:, 3]).max()) / settings.zoom
        middle = self.position if settings.zoom > 1 else np.array(fitted[0].target)
        planes = []
        for (towards_eye, up), box in zip(views, boxes, strict=True):
            eye = middle + towards_eye * ((self.position - middle) @ towards_eye)
            camera = Camera(eye, eye - towards_eye * np.ptp(corners), up, height=pixel * box[3])
            planes.append(SlicePlane(camera, box[2:], self.volume.body.handedness))
        if is_alone := settings.mode == "slices":
            self.layers.sample_planes(self.time, select_channels(self.volume, settings), planes)
        panels = []
        for plane, box in zip(planes, boxes, strict=True):
            alone = plane if is_alone else None
            scene = self._build_scene("plane", plane.camera, box, alone)
            view = scene.projection
            cuts = tuple(shape.cut(view.eye, view.right, view.up) for shape in self.layers.shapes)
            panels.append(Panel(scene, plane.camera, box, settings.picture_size, cuts, alone))
        return panels

    def _build_scene(
        self, mode: str, camera: Camera, box: _Box, plane: SlicePlane | None = None
    ) -> Scene:
        layers, volume, settings = self.layers, self.volume, self.settings
        time = self.time % volume.time_count
        flat, is_slice = mode in ("plane", "mip", "minip", "mean"), mode == "plane"
        shown = select_channels(volume, settings)
        shading = bool(settings.shading)
        if shows_labels(volume, settings):
            # Labels have no maximum, mean or isosurface, so those modes show the nearest, opaque.
            is_opaque = mode not in ("dvr", "lod")
            own = layers.get_image_settings(settings)
            channels = [make_label_channel(volume, own, time, n, is_opaque, plane) for n in shown]
            mode = mode if mode in ("plane", "lod") else "dvr"
            shading, flat = shading and not flat, is_slice
        else:
            looks = ((n, Appearance.resolve(volume, settings, n, flat)) for n in shown)
            channels = [appearance.to_channel(volume, time, n, plane) for n, appearance in looks]
        if not settings.show_image:
            channels = [replace(each, transfer=INVISIBLE, threshold=1e9) for each in channels]
        level, count = settings.level, len(channels[0].pyramid.grids)
        if level is not None and level not in range(-count, count):
            raise ValueError(f"level must be None or from 0 to {count - 1}, not {level!r}.")
        overlays = layers.list_overlays(self.time)
        return Scene(
            mode,
            Projection.from_camera(camera, box[2:], volume.body.handedness),
            tuple(channels),
            layers.labels.to_channel(time, settings, is_slice, plane) if layers.labels else None,
            tuple(overlay.to_channel(own, volume.grid, mode, plane) for overlay, own in overlays),
            () if is_slice else tuple(shape.hierarchy for shape in layers.shapes),
            label_outlines=bool(settings.label_outlines),
            rgb=bool(volume.color_parts),
            nearest=volume.is_labels,
            shading=shading,
            background=settings.background_rgba,
            level=None if level is None else int(level) % count,
        )

    def _lay_out_legend(self) -> tuple[list[Shape], int]:
        """Return the strip's shapes and its height. It is left out if it does not fit."""
        settings, volume, scene = self.settings, self.volume, self.panels[-1].scene
        bars = []
        if settings.colorbar:
            has_no_scale = (
                scene.rgb or scene.mode in ("iso", "lod") or shows_labels(volume, settings)
            )
            if not has_no_scale and settings.colorbar != "overlays":
                for n, channel in zip(
                    select_channels(volume, settings), scene.channels, strict=True
                ):
                    name = volume.channels[n] or volume.name
                    colors, owner = channel.transfer.colors, ("channel", str(n))
                    bars.append(ColorBar(name, volume.units, channel.window, colors, owner=owner))
            bars += list_overlay_bars(self.layers)
        width, height = settings.picture_size
        ink, entries = choose_ink(scene.background), list_entries(self.layers, settings)
        share = _MAX_LEGEND_SHARE if bars or settings.legend else _MAX_LEGEND_SHARE / 2
        for size in range(max(round(0.62 * min(width, height) ** 0.5), 10), _MIN_FONT_SIZE - 1, -1):
            shapes, taken = lay_out_legend(bars, entries, width, size, ink)
            if taken <= share * height:
                return shapes, taken
        if bars or settings.legend:
            warn(
                f"A picture of {width} by {height} has no room for its legend. Pass a larger size."
            )
        return [], 0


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
    shapes = [(count, 1), (1, count), *([(2, 2)] if count > 2 else [])]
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
    """Stretch each picture over its panel's box, and draw the cuts and the lines between boxes.

    The pictures have premultiplied alpha, and the result has straight alpha.
    """
    first = panels[0]
    pixels = pictures[0]
    if len(panels) > 1 or first.cuts or pixels.shape[1::-1] != first.page:
        width, height = np.max([panel.page for panel in panels], axis=0).tolist()
        pixels = np.full((height, width, 4), first.scene.background_bytes)
        for panel, picture in zip(panels, pictures, strict=True):
            left, top, width, height = panel.box
            image = Image.frombytes("RGBa", picture.shape[1::-1], picture.tobytes())
            picture = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
            place = pixels[top : top + height, left : left + width]
            place[:] = draw_cuts(picture, panel.cuts, panel.pixel)
            place[:, : left > 0] = place[: top > 0] = _GUTTER_COLOR
    if first.scene.background[3] == 1:
        return pixels
    return np.array(Image.frombytes("RGBa", pixels.shape[1::-1], pixels.tobytes()).convert("RGBA"))
