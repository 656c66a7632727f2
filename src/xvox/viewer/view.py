"""A view of a volume."""

import io
import os
import weakref
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from PIL import Image

from xvox.errors import warn
from xvox.multiscale.dask_array import origins_of
from xvox.render.device import shared_device
from xvox.render.renderer import Renderer
from xvox.render.scene import Picture
from xvox.scene.annotations import Shape, draw_overlay, overlay_of
from xvox.scene.appearance import shown_channels
from xvox.scene.cameras import turntable_cameras
from xvox.scene.labels import LabelLayer
from xvox.scene.panels import Panel, PanelLayout, averaged, composed, phases
from xvox.scene.picking import Pick, resolve_pick
from xvox.scene.settings import Settings
from xvox.scene.volume import VolumeLayer
from xvox.storage.staging import is_within, replace_file
from xvox.viewer.renderer_pool import RendererLease

MAX_SAMPLES, MAX_FRAMES = 1024, 3600

_ANIMATED = ("GIF", "PNG", "WEBP")
_TURN_SECONDS = 6


class View:
    """What ``da.vox.render()`` returns. A notebook shows it as a live widget."""

    def __init__(self, array: xr.DataArray, **arguments: Any) -> None:
        # Whatever can fail quickly comes before the levels, which may take a while.
        labels = arguments.pop("labels", None)
        self._settings = Settings().changed(arguments)
        shared_device()
        self._open: VolumeLayer | None = VolumeLayer(array)
        self._sources = [Path(origin.address) for origin in origins_of(array.data)]
        self._labels = None if labels is None else LabelLayer(labels, self._open)
        self._cached: PanelLayout | None = None
        self._stage = RendererLease(self._open, _weakly(self._forget_layout))
        self._listeners: list[Callable[[], None]] = []
        self._widget: Any = None
        self._live: Any = None
        self._errors: list[OSError] = []
        self._levels: list[int] = []
        with self._stage.using(self._layout):
            pass

    @property
    def _subject(self) -> VolumeLayer:
        if self._open is None:
            raise ValueError("This view is closed. Make a new one with da.vox.render().")
        return self._open

    @property
    def _layout(self) -> PanelLayout:
        if (layout := self._cached) is None:
            self._cached = layout = PanelLayout.of(self._subject, self._settings, self._labels)
        return layout

    def _forget_layout(self) -> None:
        self._cached = None
        if self._live is not None:
            self._live.rest()

    def update(self, **changes: Any) -> None:
        """Change any arguments of ``render``. Loaded bricks are kept, and a live view follows."""
        labels = self._labels
        if "labels" in changes:
            given = changes.pop("labels")
            labels = None if given is None else LabelLayer(given, self._subject)
        layout = PanelLayout.of(self._subject, self._settings.changed(changes), labels)
        Renderer.require_room(layout.panels[0].scene, layout.settings.memory_bytes)
        self._settings, self._labels, self._cached = layout.settings, labels, layout
        self._stage.interrupt()
        for listener in self._listeners:
            listener()

    @property
    def state(self) -> dict[str, Any]:
        """The arguments of ``render``, but ``labels``, that give this picture. JSON can hold it."""
        return asdict(self._settings)

    def snapshot(self, samples: int = 1) -> NDArray[np.uint8]:
        """Load what the view needs, and return its picture as (height, width, 4) RGBA.

        More ``samples`` average that many jittered passes, which removes rings.
        """
        if not isinstance(samples, int | np.integer) or not 0 < samples <= MAX_SAMPLES:
            raise ValueError(f"samples must be from 1 to {MAX_SAMPLES}, not {samples!r}.")
        while (picture := self._settled(layout := self._layout, int(samples))) is None:
            pass
        if self._errors:
            warn(f"Parts of the picture are coarser than they should be. {self._errors[0]}")
        return draw_overlay(picture, self._overlay(layout))

    def _settled(self, layout: PanelLayout, samples: int) -> Picture | None:
        """None if another thread has changed or closed the view meanwhile."""
        pictures, errors, levels = [], list[OSError](), set[int]()
        with self._stage.using(layout) as renderer:
            renderer.forget_failures()
            for panel in layout.panels:
                while (picture := renderer.render_final(panel.scene)) is None:
                    if self._settings is not layout.settings or self._open is None:
                        return None
                if samples > 1 and not panel.is_slice:
                    passes = (renderer.jittered(panel.scene, one) for one in phases(samples))
                    picture = averaged(passes)
                pictures.append(picture)
                errors += renderer.failures
                levels.update(renderer.levels_drawn)
        self._errors, self._levels = errors, sorted(levels)
        return composed(layout.panels, pictures)

    def _overlay(self, layout: PanelLayout) -> list[Shape]:
        alarm = f"{len(self._errors)} bricks failed to load" if self._errors else ""
        return overlay_of(self._subject, layout, self._levels, alarm)

    def pick(self, column: float, row: float) -> Pick | None:
        """The voxel that a pixel shows most of, with its ``position``, ``value`` and ``label``.

        None if the pixel shows nothing.
        """
        if (panel := self._layout.panel_at(column, row)) is None:
            width, height = self._settings.picture_size
            if -0.5 <= column < width - 0.5 and -0.5 <= row < height - 0.5:
                return None
            raise IndexError(f"({column}, {row}) is outside a picture of {width} by {height}.")
        with self._stage.using(self._layout) as renderer:
            while not renderer.is_settled(panel.scene):
                renderer.render_final(panel.scene)
            return self._pick(renderer, panel, column, row, exact=True)

    def _pick(
        self, renderer: Renderer, panel: Panel, column: float, row: float, exact: bool
    ) -> Pick | None:
        ray = panel.scene.projection.through(column - panel.box[0], row - panel.box[1])
        if (hit := renderer.pick(panel.scene, ray)) is None:
            return None
        subject = self._subject
        names = [subject.channels[n] for n in shown_channels(subject, self._settings)]
        return resolve_pick(panel.scene, hit, ray.forward, names, exact)

    def save(
        self, path: str | os.PathLike[str], samples: int = 1, *, turntable: int | None = None
    ) -> None:
        """Write the picture in the format that the name ends with, such as ``.png``.

        ``turntable`` is a number of frames of a full turn, for ``.gif``, ``.webp`` or ``.png``.
        """
        target = Path(path).expanduser()
        format = Image.registered_extensions().get(target.suffix.lower())
        if format not in (Image.SAVE if turntable is None else _ANIMATED):
            endings = ".png" if turntable is None else ".gif, .webp or .png"
            raise ValueError(
                f"Cannot tell a picture format from {path}. End the name with {endings}."
            )
        if not target.parent.is_dir():
            raise FileNotFoundError(f"Cannot save {path}: there is no such folder. Make it first.")
        if any(is_within(source, target) for source in self._sources):
            raise ValueError(f"This view is read from {path}. Save it under another name.")
        first, *rest = (
            self._turn(turntable, samples) if turntable is not None else [self._image(samples)]
        )
        options = {"save_all": True, "append_images": rest, "loop": 0} if rest else {}
        file = io.BytesIO()
        first.save(
            file, format, duration=max(1000 * _TURN_SECONDS // (turntable or 1), 20), **options
        )
        replace_file(target, file.getvalue())

    def _image(self, samples: int) -> Image.Image:
        return Image.fromarray(self.snapshot(samples)).convert("RGB")

    def _turn(self, frames: int, samples: int) -> list[Image.Image]:
        if not isinstance(frames, int) or not 1 < frames <= MAX_FRAMES:
            raise ValueError(f"turntable must be 2 to {MAX_FRAMES} frames, not {frames!r}.")
        if (panel := self._layout.panels[-1]).is_slice:
            raise ValueError("Slices do not turn. Choose another mode for a turntable.")
        before, images = self._settings.camera, []
        corners = None if isinstance(before, dict) else self._subject.grid.corners
        try:
            for camera in turntable_cameras(panel.camera, panel.scene.projection, frames, corners):
                self.update(camera=camera)
                images.append(self._image(samples))
        finally:
            self.update(camera=before)
        return images

    @property
    def stats(self) -> dict[str, Any]:
        """The adapter, the atlas, the network, and the latest picture's levels and failures."""
        network = self._subject.network
        return Renderer.stats_of(self._stage.renderer) | {
            "levels_drawn": self._levels,
            "failed_bricks": len(self._errors),
            "errors": list(dict.fromkeys(map(str, self._errors))),
            **{name: getattr(network, name) for name in ("requests", "total_bytes", "throughput")},
        }

    def close(self) -> None:
        """Free the atlas and the cached voxels now."""
        self._open = self._cached = self._labels = None
        self._stage.interrupt()
        self._stage.release()
        for listener in self._listeners:
            listener()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        width, height = self._settings.picture_size
        closed = "" if self._open else ", closed"
        return f"<xvox view: {self._settings.mode}, {width}x{height}{closed}>"

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        if self._open is None:
            return {"text/plain": repr(self)}
        from xvox.viewer.notebook import bundle_of

        return bundle_of(self)


def _weakly(method: Callable[[], None]) -> Callable[[], None]:
    """So that a view's memory is freed when its last reference goes, with no cycle to wait for."""
    reference = weakref.WeakMethod(method)

    def call() -> None:
        if (alive := reference()) is not None:
            alive()

    return call
