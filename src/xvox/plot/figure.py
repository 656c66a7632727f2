"""The steps of ``da.vox.plot``: choose the tiles, paint them, and write the notes on them.

page.py then lays out the result as an image, or axes.py draws it with matplotlib.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import xarray as xr
from PIL import Image

from xvox.errors import require_extra
from xvox.orientation.vocabulary import RIGHT
from xvox.plot.page import Page, measure_side
from xvox.plot.painting import Painting
from xvox.plot.planes import choose_planes
from xvox.plot.tiles import Cuts, find_plane, list_cuts, make_tiles, resolve_inside
from xvox.scene import annotations, appearance
from xvox.scene.annotations import Note
from xvox.scene.drawing import Ink, make_legible
from xvox.scene.layers import Layers
from xvox.scene.legend import list_entries
from xvox.scene.overlays import Layer
from xvox.scene.panels import resolve_time
from xvox.scene.settings import CONVENTIONS, Setting, Settings
from xvox.scene.volume import VolumeLayer

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from xvox.plot.axes import AxesPage

_AXES_FINENESS = 3  # Axes end up in print, or are zoomed into.


def plot(
    array: xr.DataArray,
    *,
    labels: xr.DataArray | None,
    overlays: Layer | Sequence[Layer] | None,
    cuts: Cuts | None,
    crosshair: bool | None,
    frame: bool,
    panel_size: int,
    ax: "Axes | None",
    **options: Setting | None,
) -> "Image.Image | Axes":
    """Draw the figure. `VoxAccessor.plot` documents the arguments."""
    side, frame = measure_side(panel_size) * (1 if ax is None else _AXES_FINENESS), bool(frame)
    settings = Settings().with_changes(options)
    if cuts is not None and settings.plane:
        raise ValueError("Pass either plane or cuts, since the keys of cuts name the planes.")
    volume = VolumeLayer(array)
    layers = Layers(volume).with_labels(labels).with_overlays(overlays)
    layers.check_label_settings(settings)
    position, time = resolve_inside(layers, settings), resolve_time(layers.clock, settings)
    planes, tilt = choose_planes(volume.grid, volume.frame.terms, settings.convention)
    if cuts is not None:
        places = list_cuts(cuts, planes, layers, position)
    elif settings.plane or ax is not None:
        places = [(find_plane(planes, settings.plane or "axial"), position)]
    else:
        places = [(plane, position) for plane in planes]
    is_three_planes = cuts is None and len(places) == 3
    cross = position if (is_three_planes if crosshair is None else crosshair) else None
    tiles = make_tiles(places, layers, side, is_square=is_three_planes and frame)
    target: Page | AxesPage
    if ax is None:
        target = Page(tiles, panel_size, frame, settings.background_rgba)
    else:
        with require_extra("matplotlib", "plot(ax=...)"):
            from xvox.plot import axes
        target = axes.AxesPage(ax, tiles, frame)
    entries = list_entries(layers, settings)
    painting = Painting(layers, settings, time, tiles)
    is_brief = ax is not None or not frame
    notes = [
        *_list_geometry_notes(layers, settings, time, tilt, target.ink, is_brief),
        *_list_value_notes(volume, settings, painting, target.ink, is_brief),
    ]
    notes = [(annotations.shorten_note(text), color) for text, color in notes]
    shapes = [tile.cut_shapes(layers) for tile in tiles]
    return target.draw(painting.pictures, shapes, cross, notes, painting.list_bars(), entries)


def _list_geometry_notes(
    layers: Layers, settings: Settings, time: int, tilt: float, ink: Ink, is_brief: bool
) -> Iterator[Note]:
    """A brief figure leaves out what its letters already say, but never a doubt."""
    volume = layers.image
    if RIGHT not in volume.body.known:
        yield from [("left and right unknown", ink.alarm)] * any(volume.frame.terms)
    elif not is_brief:
        side = "right" if CONVENTIONS[settings.convention] < 0 else "left"
        yield f"{settings.convention}: subject's left on the {side}", ink.text
    yield from annotations.list_layer_notes(layers, time, ink)
    if min(volume.grid.shape) == 1 and not is_brief:
        yield "a single plane", ink.text
    if tilt:
        yield f"planes tilted {tilt:.1f}° to follow the slices", ink.text


def _list_value_notes(
    volume: VolumeLayer, settings: Settings, painting: Painting, ink: Ink, is_brief: bool
) -> Iterator[Note]:
    """A brief figure names the channels, but not their windows or the level."""
    spans = dict.fromkeys(painting.channels, "labels")
    for channel, look in painting.looks.items():
        spans[channel] = f"{look.window.low:.6g} to {look.window.high:.6g}"
    first, *others = set(spans.values())
    if len(volume.channels) > 1 and (others or not volume.color_parts):
        for channel, span in spans.items():
            name = volume.channels[channel][:40]
            color = appearance.choose_legend_color(volume, settings, channel)
            yield name if is_brief else f"{name}: {span}", make_legible(color, ink)
        if len(spans) < len(volume.channels):
            yield f"{len(spans)} of {len(volume.channels)} channels", ink.text
    elif not is_brief:
        yield f"{volume.color_parts or 'window'} {first}" if painting.looks else first, ink.text
    if painting.level and not is_brief:
        yield f"level {painting.level}", ink.text
    if painting.is_preview:
        yield annotations.PREVIEW_NOTE, ink.text
