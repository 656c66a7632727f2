"""The state of a view, which a browser's session and the public `View` both work on."""

import weakref
from collections.abc import Callable
from typing import Any

import xarray as xr

from xvox.errors import warn
from xvox.render.device import get_device, require_own_driver
from xvox.render.renderer import Renderer
from xvox.scene.annotations import build_annotations
from xvox.scene.drawing import Shape
from xvox.scene.layers import Layers
from xvox.scene.panels import Panel, PanelLayout
from xvox.scene.picking import Pick, find_disc, read_pick
from xvox.scene.settings import Settings
from xvox.scene.volume import VolumeLayer
from xvox.viewer.renderer_pool import RendererLease


class ViewModel:
    """A model must stay out of reference cycles, so that its last reference frees its memory."""

    def __init__(self, array: xr.DataArray, **arguments: Any) -> None:
        # The quick checks come before the levels, which may take a while to build.
        labels, overlays = arguments.pop("labels", None), arguments.pop("overlays", None)
        self.settings = Settings().with_changes(arguments)
        if self.settings.plane and not (self.settings.slices or self.settings.mode == "slices"):
            warn("plane= has no effect on a 3-D view. Pass mode='slices' or slices=True.")
        if self.settings.renderer == "kernel":
            get_device()
        require_own_driver()
        layers = Layers(VolumeLayer(array)).with_labels(labels).with_overlays(overlays)
        self._layers: Layers | None = layers
        self.array: xr.DataArray | None = array
        self._layout: PanelLayout | None = None
        self.lease = RendererLease(self.volume, weakref.WeakMethod(self._forget_layout))
        self.on_change: list[Callable[[], None]] = []
        self.on_release: list[Callable[[], None]] = []  # These must drop any layout they hold.
        self.errors: list[OSError] = []  # one for each brick that the latest picture lacks
        self.levels_drawn: list[int] = []
        self.shows_preview = False  # true if a coarse level stands in for a computed array
        Renderer.require_room(self.layout.panels[0].scene, self.settings.memory_bytes)
        self.lease.touch()
        self.home = self.layout.describe_viewpoint()  # where the viewer's Reset button leads

    @property
    def is_closed(self) -> bool:
        return self._layers is None

    @property
    def layers(self) -> Layers:
        if self._layers is None:
            raise ValueError("This view is closed. Make a new one with da.vox.render().")
        return self._layers

    @property
    def volume(self) -> VolumeLayer:
        return self.layers.image

    @property
    def layout(self) -> PanelLayout:
        if (layout := self._layout) is None:
            self._layout = layout = PanelLayout.build(self.layers, self.settings)
        return layout

    @property
    def stats(self) -> dict[str, Any]:
        network = self.layers.network
        return Renderer.collect_stats(self.lease.renderer) | {
            "levels_drawn": self.levels_drawn,
            "failed_bricks": len(self.errors),
            "errors": list(dict.fromkeys(map(str, self.errors))),
            **{name: getattr(network, name) for name in ("requests", "total_bytes", "throughput")},
        }

    def update(self, *, moves_home: bool = False, **changes: Any) -> None:
        """Apply all of the changes, or none if one is invalid."""
        layers = self.layers
        if "labels" in changes:
            layers = layers.with_labels(changes.pop("labels"))
            if layers.labels is None and not layers.image.is_labels:
                changes.setdefault("show_labels", None)
        if "overlays" in changes:
            layers = layers.with_overlays(changes.pop("overlays"))
            changes.setdefault("overlay_styles", None)
            if layers.clock.time_count == 1:
                changes.setdefault("time", 0)
        layout = PanelLayout.build(layers, self.settings.with_changes(changes))
        Renderer.require_room(layout.panels[0].scene, layout.settings.memory_bytes)
        self.settings, self._layers, self._layout = layout.settings, layers, layout
        if moves_home:
            viewpoint = layout.describe_viewpoint()
            self.home = self.home | {name: viewpoint[name] for name in viewpoint.keys() & changes}
        self.lease.interrupt()
        for listener in self.on_change:
            listener()

    def annotate(self, layout: PanelLayout, is_final: bool = True) -> list[Shape]:
        alarm = f"{len(self.errors)} bricks failed to load" if self.errors else ""
        is_preview = self.shows_preview
        if not is_final:
            is_preview = any(layer[0].pyramid.is_preview for layer in layout.panels[0].scene.layers)
        return build_annotations(layout, self.levels_drawn, alarm, is_preview)

    def pick(self, panel: Panel, column: float, row: float, exact: bool) -> Pick | None:
        """With ``exact``, load the scene and pick from level 0. Otherwise use what is drawn."""
        scene = panel.scene
        ray = scene.projection.select_pixel(column - panel.box[0], row - panel.box[1])
        with self.lease.acquire(self.layout) as renderer:
            while exact and not renderer.is_settled(scene):
                renderer.render_final(scene)
            hit = find_disc(panel, ray.eye, renderer.pick(scene, ray))
            return read_pick(self.layout, panel, hit, ray.forward, exact) if hit else None

    def close(self) -> None:
        self._layers = self._layout = self.array = None
        self.lease.interrupt()
        self.lease.release()
        for listener in self.on_change:
            listener()

    def _forget_layout(self) -> None:
        self._layout = None
        for listener in self.on_release:
            listener()
