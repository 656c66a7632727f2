"""Describe a view as JSON, with all that a browser needs to draw it and to show its controls.

Names, defaults and anatomy are resolved here, so the browser gets only numbers and text. Nothing
here tells where the voxels are stored. static/types.js documents the fields.
"""

import functools
import json
import weakref
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from xvox.geometry.affines import Floats
from xvox.geometry.units import LENGTHS
from xvox.geometry.window import Window
from xvox.multiscale.pyramid import BrickPyramid
from xvox.render.refinement import measure_refinable_voxel
from xvox.render.scene import ENTRIES, Transfer, get_level_color, parse_opacity, sample_colormap
from xvox.scene import annotations, appearance
from xvox.scene.appearance import CHANNEL_SETTINGS, Appearance, select_channels
from xvox.scene.cameras import list_cameras, orient_camera
from xvox.scene.drawing import Ink, choose_ink, format_color
from xvox.scene.layers import Layers
from xvox.scene.overlay_layer import OverlayLayer
from xvox.scene.overlays import Points
from xvox.scene.palette import Palette
from xvox.scene.panels import PanelLayout
from xvox.scene.sampling import PlanePyramid
from xvox.scene.settings import PRESETS, Settings, split_clip
from xvox.scene.shapes import ShapeLayer
from xvox.scene.volume import VolumeLayer
from xvox.viewer.packets import Source, list_shape_parts, list_sources

Description = dict[str, Any]

_COLOR_MAPS = (
    "gray",
    "gray_r",
    "bone",
    "hot",
    "magma",
    "inferno",
    "viridis",
    "turbo",
    "matplotlib:coolwarm",
)
_COLOR_SAMPLES = 256
_MAX_LISTED_CHANNELS = 64
_AIR = -3100, -500  # A lowest value between these suggests a CT, if the file names no modality.
_COPIED_SETTINGS = (
    *("mode", "perspective", "shading", "annotations", "slices", "zoom", "preset", "renderer"),
    *("show_image", "label_opacity", "label_outlines"),
)

# A long series takes a while to describe, and most changes leave it alone.
_TIMES = weakref.WeakKeyDictionary[Layers, tuple[Ink, dict[str, Any]]]()


def describe_view(layout: PanelLayout, layers: Layers, for_file: bool = False) -> Description:
    """``layers`` are those without ``overlay_styles``. A file lists only the channels shown."""
    settings = layout.settings
    ink = choose_ink(settings.background_rgba)
    if _TIMES.get(layers, (None,))[0] != ink:
        _TIMES[layers] = ink, _describe_times(layers, ink)
    image, *others = list_sources(layout, whole=for_file)
    pairs = zip(layout.layers.overlays, others, strict=False)
    shapes = zip(layers.shapes, layout.layers.shapes, strict=True)
    bottom = max(panel.box[1] + panel.box[3] for panel in layout.panels)
    width, height = settings.picture_size
    return {
        "settings": _describe_settings(layout),
        "camera": asdict(layout.camera),
        "home": layout.describe_viewpoint(),
        "world": _describe_world(layout, ink),
        "times": _TIMES[layers][1],
        "image": _describe_image(layout, image, for_file),
        "overlays": [_describe_overlay(layout, overlay, sources) for overlay, sources in pairs],
        "labels": layers.labels and _describe_labels(layout, others[-1]),
        "shapes": [_describe_shape(own, styled, settings) for own, styled in shapes],
        "point_names": [getattr(layer.shape, "names", None) for layer in layers.shapes],
        "legend": {"shapes": layout.legend, "box": [0, bottom, width, height - bottom]},
        "color_maps": {name: _sample_colors(json.dumps(name)) for name in _COLOR_MAPS},
    }


def _describe_settings(layout: PanelLayout) -> dict[str, Any]:
    settings, labels = layout.settings, layout.layers.labels
    palette = (labels.palette if labels else layout.volume.get_palette(0)).apply(settings)
    shown, colors = palette.shown, palette.stated
    return {name: getattr(settings, name) for name in _COPIED_SETTINGS} | {
        "camera": "given" if isinstance(settings.camera, dict) else settings.camera,
        "size": settings.picture_size,
        "time": layout.time,
        "position": layout.position.tolist(),
        "level": layout.panels[-1].scene.level,
        "memory": settings.memory_bytes,
        "background": settings.background_rgba,
        "clip": split_clip(settings.clip),
        "channels": select_channels(layout.volume, settings),
        "show_labels": None if shown is None else list(map(str, shown)),
        "label_colors": {
            label: "#" + bytes(round(255 * part) for part in colors[int(label)]).hex()
            for label in settings.label_colors or ()
            if int(label) in colors
        },
    }


def _describe_world(layout: PanelLayout, ink: Ink) -> dict[str, Any]:
    volume = layout.volume
    terms, units = volume.frame.terms, volume.frame.units
    # The scale bar may use another metric unit. Each has its size in the world's unit.
    is_metric = units in LENGTHS and units != "inch"
    bar_units = [
        (annotations.format_unit(name), LENGTHS[name][1] / LENGTHS[str(units)][1])
        for name in annotations.BAR_UNITS * is_metric
    ]
    cameras = {name: orient_camera(name, volume.grid, terms) for name in list_cameras(terms)}
    return {
        "title": volume.name,
        "corners": layout.layers.corners.tolist(),
        "handedness": volume.body.handedness,
        "to_voxel": np.linalg.inv(volume.grid.index_to_world)[:3].tolist(),
        "finest": float(volume.grid.spacing.min()),
        "longest": max(volume.grid.shape),
        "units": annotations.format_unit(units),
        "bar_units": bar_units or [(units or "(unit unknown)", 1)],
        "sides": [(text, at.tolist()) for text, at in annotations.list_marked_sides(volume)],
        "slices": np.array(layout.orient_slices()).tolist(),
        "cameras": {name: np.array(pair).tolist() for name, pair in cameras.items()},
        "ink": ink._asdict(),
        "level_colors": [format_color(get_level_color(level)) for level in range(7)],
        "preview_note": annotations.PREVIEW_NOTE,
    }


def _describe_times(layers: Layers, ink: Ink) -> dict[str, Any]:
    clock = layers.clock
    times = range(clock.time_count)
    return {
        "stamps": [clock.format_time(time) for time in times],
        "notes": [list(annotations.list_view_notes(layers, time, ink)) for time in times],
        "overlays": [[layer.find_time(clock, time) for time in times] for layer in layers.overlays],
    }


def _describe_sources(sources: list[Source], time: int, channel: int) -> list[dict[str, Any]]:
    return [
        {"name": source.name, **_describe_pyramid(source.get_pyramid(time, channel))}
        for source in sources
    ]


def _describe_pyramid(pyramid: BrickPyramid) -> dict[str, Any]:
    finest = pyramid.grids[0]
    levels = zip(pyramid.grids, pyramid.scales, pyramid.shifts, pyramid.counts, strict=True)
    return {
        "to_world": finest.edge_to_world[:3].tolist(),
        "to_voxel": np.linalg.inv(finest.edge_to_world)[:3].tolist(),
        "is_preview": pyramid.is_preview,
        "is_plane": isinstance(pyramid, PlanePyramid),
        "is_integer": pyramid.dtype.kind != "f",
        "levels": [
            {
                "shape": grid.shape,
                "scale": scale.tolist(),
                "shift": shift.tolist(),
                "counts": counts.tolist(),
                "spacing": grid.spacing.tolist(),
                "refinable": measure_refinable_voxel(grid, finest),
            }
            for grid, scale, shift, counts in levels
        ],
    }


def _describe_image(layout: PanelLayout, sources: list[Source], for_file: bool) -> dict[str, Any]:
    volume, settings = layout.volume, layout.settings
    shown = select_channels(volume, settings)
    listed = range(0 if for_file else min(len(volume.channels), _MAX_LISTED_CHANNELS))
    channels = [
        _describe_channel(volume, settings, number, number in shown or volume.has_stats(number))
        for number in sorted({*listed, *shown})
    ]
    lowest = channels[0].get("histogram", {"low": 0})["low"]
    has_air = _AIR[0] < lowest < _AIR[1] and not volume.has_no_anatomy
    is_ct = len(volume.channels) == 1 and "looks" in channels[0]
    is_ct = is_ct and bool(volume.is_ct or settings.preset or has_air)
    plain = settings.with_changes(dict.fromkeys(CHANNEL_SETTINGS))
    presets = {
        name: _describe_looks(volume, replace(plain, preset=name), 0)
        for name in (PRESETS if is_ct else ())
    }
    return {
        "sources": _describe_sources(sources, layout.time % volume.time_count, shown[0]),
        "time_count": volume.time_count,
        "channel_count": len(volume.channels),
        "channels": channels,
        "is_rgb": bool(volume.color_parts),
        "is_labels": volume.is_labels,
        # Light passes through a single plane almost unchanged, so DVR would show nothing.
        "projects_dvr": min(volume.grid.shape) == 1 and settings.opacity is None,
        "presets": presets,
    }


def _describe_channel(
    volume: VolumeLayer, settings: Settings, number: int, may_read: bool
) -> dict[str, Any]:
    """A hidden channel gets no look if choosing its defaults would read voxels."""
    color = appearance.choose_legend_color(volume, settings, number)
    about = {"number": number, "name": volume.channels[number], "color": color}
    if appearance.shows_labels(volume, settings):
        curve = appearance.split_by_channel(volume, settings, "opacity").get(number)
        alpha = None if curve is None else float(parse_opacity(curve)[:, 1].max())
        return about | {"palette": _describe_palette(volume.get_palette(number)), "alpha": alpha}
    if not may_read:
        return about
    histogram = volume.get_stats(number).histogram
    return about | {"looks": _describe_looks(volume, settings, number), "histogram": histogram}


def _describe_looks(volume: VolumeLayer, settings: Settings, number: int) -> dict[str, Any]:
    looks = {}
    for kind in ("flat", "solid"):
        look = Appearance.resolve(volume, settings, number, kind == "flat")
        looks[kind] = _describe_colors(look.window, look.cmap, look.gamma) | {
            "opacity": np.array(look.opacity, np.float64).tolist(),
            "threshold": look.threshold,
        }
    return looks


def _describe_colors(window: Window, cmap: Any, gamma: float) -> dict[str, Any]:
    if callable(cmap):
        cmap = Transfer.from_colormap(cmap, [(0, 1)]).colors[:: ENTRIES // _COLOR_SAMPLES] / 255
    return {
        "window": [window.low, window.high],
        "cmap": cmap if isinstance(cmap, str) else None,
        "colors": _sample_colors(json.dumps(cmap, default=np.ndarray.tolist)),
        "gamma": gamma,
    }


@functools.lru_cache(64)
def _sample_colors(cmap_json: str) -> str:
    """Return the RGB of a colour map at even steps, in hexadecimal."""
    colors = sample_colormap(json.loads(cmap_json), np.linspace(0, 1, _COLOR_SAMPLES))
    return colors[:, :3].tobytes().hex()


def _describe_palette(palette: Palette) -> dict[str, Any]:
    """Labels are text, since JavaScript's numbers end at 2**53."""
    return {
        "colors": np.rint(palette.rgba * 255).astype(np.uint8).tobytes().hex(),
        "stated": list(map(str, palette.stated)),
        "names": {str(label): name for label, name in palette.names.items()},
    }


def _describe_overlay(
    layout: PanelLayout, layer: OverlayLayer, sources: list[Source]
) -> dict[str, Any]:
    style, volume = layer.style, layer.volume
    given = (layout.settings.overlay_styles or {}).get(layer.name, {})
    about = {
        "name": layer.name,
        "sources": _describe_sources(sources, 0, 0),
        "visible": given.get("visible", True),
        "opacity": given.get("opacity", 1),
        "alphas": list(map(_find_knots, style.alphas)),
        "finest": float(volume.grid.spacing.min()),
        "threshold": layer.threshold,
        "may_be_signed": layer.may_be_signed,
        "is_nearest": bool(volume.is_labels or volume.dtype == bool),
    }
    if layer.shows_labels:
        return about | {"palette": _describe_palette(volume.get_palette(0))}
    look = _describe_colors(style.window, style.cmap, layer.overlay.gamma)
    return about | {"look": look, "is_diverging": style.is_signed and layer.overlay.cmap is None}


def _find_knots(alphas: Floats) -> list[list[float]]:
    """Return the (windowed value, alpha) points between which the table is linear."""
    bends = np.flatnonzero(np.abs(np.diff(alphas, 2)) > 1e-9) + 1
    return [[n / (ENTRIES - 1), float(alphas[n])] for n in (0, *bends.tolist(), ENTRIES - 1)]


def _describe_labels(layout: PanelLayout, sources: list[Source]) -> dict[str, Any]:
    labels = layout.layers.labels
    assert labels is not None
    return {
        "sources": _describe_sources(sources, layout.time % layout.volume.time_count, 0),
        "time_count": labels.time_count,
        "finest": float(labels.grid.spacing.min()),
        "palette": _describe_palette(labels.palette),
    }


def _describe_shape(own: ShapeLayer, styled: ShapeLayer, settings: Settings) -> dict[str, Any]:
    given = (settings.overlay_styles or {}).get(own.name, {})
    tree = own.hierarchy
    return {
        "name": own.name,
        "parts": [name for name, _ in list_shape_parts(own)],
        "is_points": isinstance(own.shape, Points),
        "visible": given.get("visible", True),
        "opacity": given.get("opacity", own.opacity),
        "color": styled.color and format_color(styled.color),
        "own_color": format_color(own.shape.color[0]),
        "leaves": tree.leaves,
        "leaf_size": tree.leaf_size,
        "center": tree.center.tolist(),
        "scale": tree.scale,
    }
