"""Find what a pixel shows, starting from the point where the renderer's ray hit."""

import itertools
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from xvox.geometry.affines import Floats, transform_points
from xvox.geometry.grid import Grid
from xvox.multiscale.pyramid import BrickPyramid
from xvox.render.scene import ENTRIES, Channel, Hit, Scene
from xvox.scene.appearance import select_channels
from xvox.scene.overlays import Points
from xvox.scene.panels import Panel, PanelLayout
from xvox.scene.sampling import PlanePyramid, read_voxels

# The search takes these steps along the ray, in voxels of the level drawn. It is needed because
# an interpolated sample may lie in the empty voxel before the one that gave it its value.
_RAY_STEPS = np.array([0, 0.25, -0.25, 0.5, -0.5, 0.75, -0.75, 1, -1, 1.5, -1.5])
_NEIGHBOURS = np.array(sorted(itertools.product((0, 1, -1), repeat=3), key=np.count_nonzero))


@dataclass(frozen=True)
class Pick:
    """The voxel, point or mesh that contributes most to a pixel.

    Attributes
    ----------
    position : (z, y, x)
        The centre of the voxel or the point in the world, or where the ray meets the mesh.
    value : number, or dict by channel
        The image's value there. It is None outside the image.
    label : int or None
        The label that is drawn in the pixel: of ``labels``, or else of an image or an overlay
        that is a label image.
    label_name : str or None
        That label's name, if it has one.
    overlays : dict
        The value of each overlay by its name, or None where it has no voxel.
    layer : str or None
        The name of the overlay, points or mesh that was picked. It is None for the image or labels.
    point, point_name : int and str, or None
        The row of a picked point in its ``positions``, and its entry in ``names``.
    """

    position: tuple[float, ...]
    value: float | dict[str, float | None] | None
    label: int | None
    label_name: str | None = None
    overlays: dict[str, float | None] = field(default_factory=dict)
    layer: str | None = None
    point: int | None = None
    point_name: str | None = None


def find_disc(panel: Panel, at: Floats, hit: Hit | None) -> Hit | None:
    """Return the point that a slice draws at the world position ``at``, or else ``hit``."""
    in_plane = panel.scene.projection.to_view(at)[:2] * (1, -1)
    for number, cut in reversed(list(enumerate(panel.cuts))):
        if (row := cut.find_disc(in_plane, panel.pixel)) is not None:
            return Hit(0, 0, at, hit and hit.label, shape=number, primitive=row)
    return hit


def read_pick(layout: PanelLayout, panel: Panel, hit: Hit, direction: Floats, exact: bool) -> Pick:
    """With ``exact``, read the values from level 0. Otherwise use the level that was drawn."""
    scene, layers = panel.scene, layout.layers
    names = [overlay.name for overlay, _ in layers.list_overlays(layout.time)]
    point = position = hit.point
    level = 0 if exact else hit.level
    found: dict[str, Any] = {}
    if hit.shape is not None:
        layer = layers.shapes[hit.shape]
        found["layer"] = layer.name
        if isinstance(points := layer.shape, Points):
            point = position = layer.positions[hit.primitive]
            found["point"] = hit.primitive
            found["point_name"] = points.names and points.names[hit.primitive]
    else:
        is_overlay = 0 < hit.layer <= len(names)
        if is_overlay:
            found["layer"] = names[hit.layer - 1]
        if (is_overlay or hit.layer == 0) and not panel.is_slice:
            point = _refine_hit(scene, hit, direction, level)
        position = _find_centre(scene.layers[hit.layer][0].pyramid, point, level)
    values = [_read_value(channel.pyramid, position, level) for channel in scene.channels]
    channels = [layers.image.channels[n] for n in select_channels(layers.image, layout.settings)]
    value = dict(zip(channels, values, strict=True)) if channels != [""] else values[0]
    overlays = dict.fromkeys(overlay.name for overlay in layers.overlays)
    for name, channel in zip(names, scene.overlays, strict=True):
        overlays[name] = _read_value(channel.pyramid, point, level)
    pick = Pick(tuple(position.tolist()), value, None, overlays=overlays, **found)
    return _add_label(pick, layout, scene, hit, point, level, values)


def _add_label(
    pick: Pick, layout: PanelLayout, scene: Scene, hit: Hit, point: Floats, level: int, values: Any
) -> Pick:
    layers, settings = layout.layers, layout.settings
    if scene.labels is not None and layers.labels is not None:
        palette, pyramid = layers.labels.palette.apply(settings), scene.labels.pyramid
        if hit.label is not None:
            # A ray's last sample may lie just outside the volume.
            point, level = _find_centre(pyramid, hit.label.point, hit.label.level), hit.label.level
        label = _read_value(pyramid, point, level)
    elif scene.nearest and pick.layer is None:
        palette, label = layers.image.get_palette(0).apply(settings), next(filter(None, values), 0)
    elif named := [overlay for overlay in layers.overlays if overlay.shows_labels]:
        # The topmost atlas that has a label there is the one that is drawn.
        top = next((each for each in named[::-1] if pick.overlays[each.name]), named[-1])
        palette, label = top.volume.get_palette(0), pick.overlays[top.name]
    else:
        return pick
    if label is None or not np.isfinite(label):
        return pick
    label = round(label) if palette.shown is None or round(label) in palette.shown else 0
    return replace(pick, label=label, label_name=palette.names.get(label))


def _refine_hit(scene: Scene, hit: Hit, direction: Floats, level: int) -> Floats:
    """Move a hit to the most visible voxel near it, from the level drawn down to ``level``."""
    grids = scene.layers[hit.layer][0].pyramid.grids
    density = np.linalg.norm(np.linalg.solve(grids[hit.level].index_to_world[:3, :3], direction))
    points = hit.point + np.outer(_RAY_STEPS, direction) / density
    point = _find_most_visible(scene, hit.layer, points, hit.level)
    # A coarse voxel may owe its brightness to any of the finer voxels in it.
    for finer in range(hit.level - 1, level - 1, -1):
        neighbours = point + _NEIGHBOURS @ grids[finer].index_to_world[:3, :3].T
        point = _find_most_visible(scene, hit.layer, neighbours, finer)
    return point


def _locate(pyramid: BrickPyramid, point: Floats, level: int) -> tuple[Grid, Any]:
    """Return a level's grid, and the index in it of the voxel that contains ``point``."""
    grid = pyramid.grids[min(level, pyramid.coarsest.level)]
    grid = pyramid.grid if isinstance(pyramid, PlanePyramid) else grid
    return grid, np.floor(transform_points(np.linalg.inv(grid.edge_to_world), point)).astype(int)


def _find_centre(pyramid: BrickPyramid, point: Floats, level: int) -> Floats:
    grid, index = _locate(pyramid, point, level)
    return transform_points(grid.index_to_world, index.clip(0, np.subtract(grid.shape, 1)))


def _read_value(pyramid: BrickPyramid, point: Floats, level: int) -> Any:
    grid, index = _locate(pyramid, point, level)
    if not ((index >= 0) & (index < grid.shape)).all():
        return None
    if isinstance(pyramid, PlanePyramid):
        return read_voxels(pyramid.data, index[:, np.newaxis]).item()
    return pyramid.read_voxel(min(level, pyramid.coarsest.level), index.tolist())


def _find_most_visible(scene: Scene, layer: int, points: Floats, level: int) -> Floats:
    """Clipped points are skipped, and the first point wins a tie."""
    mode = scene.mode if layer == 0 else "mip" if scene.is_projection else "dvr"

    def score(point: Floats) -> float:
        return max(_score(mode, channel, point, level) for channel in scene.layers[layer])

    kept = [point for point in points if (scene.planes @ [*point, 1] >= 0).all()]
    return np.asarray(max(kept or [points[0]], key=score))


def _score(mode: str, channel: Channel, point: Floats, level: int) -> float:
    """Rate how strongly the voxel at ``point`` shows in this mode."""
    value = _read_value(channel.pyramid, point, level)
    if value is None or value != value:
        return -np.inf
    if channel.recode is not None:
        value = channel.recode(np.array(value))
    windowed = float(value - channel.window.low) / channel.window.width
    if channel.hidden[0] < windowed < channel.hidden[1]:
        return -np.inf
    if mode == "iso":
        return float(windowed >= channel.threshold)
    if mode in ("dvr", "lod") or channel.nearest:
        entry = round(min(max(windowed, 0), 1) * (ENTRIES - 1))
        return float(channel.transfer.extinction[entry] > 0)
    return -windowed if mode == "minip" else max(windowed, channel.mirror - windowed)
