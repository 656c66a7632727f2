"""The state of a view, which the widget, the desktop window and the public `View` all work on."""

import weakref
from collections.abc import Callable
from typing import Any

import xarray as xr

from xvox.render.device import get_device
from xvox.render.renderer import Renderer
from xvox.scene.annotations import Shape, build_overlay
from xvox.scene.appearance import select_channels
from xvox.scene.labels import LabelLayer
from xvox.scene.panels import Panel, PanelLayout
from xvox.scene.picking import Pick, read_pick, refine_hit
from xvox.scene.settings import Settings
from xvox.scene.volume import VolumeLayer
from xvox.viewer.renderer_pool import RendererLease


class ViewModel:
    """A model must stay out of reference cycles, so that its last reference frees its memory."""

    def __init__(self, array: xr.DataArray, **arguments: Any) -> None:
        # The quick checks come before the levels, which may take a while to build.
        labels = arguments.pop("labels", None)
        self.settings = Settings().with_changes(arguments)
        get_device()
        self._volume: VolumeLayer | None = VolumeLayer(array)
        self._labels = None if labels is None else LabelLayer(labels, self.volume)
        self._layout: PanelLayout | None = None
        self.lease = RendererLease(self.volume, weakref.WeakMethod(self._forget_layout))
        self.on_change: list[Callable[[], None]] = []
        self.on_release: list[Callable[[], None]] = []  # These must drop any layout they hold.
        self.errors: list[OSError] = []  # one for each brick that the latest picture lacks
        self.levels_drawn: list[int] = []
        with self.lease.acquire(self.layout):
            pass

    @property
    def is_closed(self) -> bool:
        return self._volume is None

    @property
    def volume(self) -> VolumeLayer:
        if self._volume is None:
            raise ValueError("This view is closed. Make a new one with da.vox.render().")
        return self._volume

    @property
    def layout(self) -> PanelLayout:
        if (layout := self._layout) is None:
            self._layout = layout = PanelLayout.build(self.volume, self.settings, self._labels)
        return layout

    @property
    def stats(self) -> dict[str, Any]:
        network = self.volume.network
        return Renderer.collect_stats(self.lease.renderer) | {
            "levels_drawn": self.levels_drawn,
            "failed_bricks": len(self.errors),
            "errors": list(dict.fromkeys(map(str, self.errors))),
            **{name: getattr(network, name) for name in ("requests", "total_bytes", "throughput")},
        }

    def update(self, **changes: Any) -> None:
        """Apply all of the changes, or none if one is invalid."""
        labels = self._labels
        if "labels" in changes:
            given = changes.pop("labels")
            labels = None if given is None else LabelLayer(given, self.volume)
        layout = PanelLayout.build(self.volume, self.settings.with_changes(changes), labels)
        Renderer.require_room(layout.panels[0].scene, layout.settings.memory_bytes)
        self.settings, self._labels, self._layout = layout.settings, labels, layout
        self.lease.interrupt()
        for listener in self.on_change:
            listener()

    def build_overlay(self, layout: PanelLayout) -> list[Shape]:
        alarm = f"{len(self.errors)} bricks failed to load" if self.errors else ""
        return build_overlay(layout, self.levels_drawn, alarm)

    def pick(self, panel: Panel, column: float, row: float, exact: bool) -> Pick | None:
        """With ``exact``, load the scene and pick from level 0. Otherwise use what is drawn."""
        scene = panel.scene
        ray = scene.projection.select_pixel(column - panel.box[0], row - panel.box[1])
        with self.lease.acquire(self.layout) as renderer:
            while exact and not renderer.is_settled(scene):
                renderer.render_final(scene)
            if (hit := renderer.pick(scene, ray)) is None:
                return None
            point, level = hit.point, 0 if exact else hit.level
            if not hit.layer and not panel.is_slice:
                point = refine_hit(scene, point, ray.forward, hit.level, level)
            names = [self.volume.channels[n] for n in select_channels(self.volume, self.settings)]
            return read_pick(scene, hit.layer, point, level, names)

    def close(self) -> None:
        self._volume = self._layout = self._labels = None
        self.lease.interrupt()
        self.lease.release()
        for listener in self.on_change:
            listener()

    def _forget_layout(self) -> None:
        self._layout = None
        for listener in self.on_release:
            listener()
