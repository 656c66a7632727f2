"""``Frame`` of shaders/frame.wgsl, where vectors are ordered (i, j, k)."""

import numpy as np
from numpy.typing import NDArray

from xvox.geometry.affines import Floats
from xvox.geometry.camera import Projection
from xvox.render.page_table import PageTable
from xvox.render.scene import MAX_CHANNELS, MAX_PLANES, Scene

MAX_LEVELS = 64

_LEVEL = np.dtype([("scale", "f4", 4), ("shift", "f4", 4), ("last_brick", "f4", 4)])
_LAYER = np.dtype(
    [
        ("view_to_voxel", "f4", (3, 4)),
        ("eye", "f4", 3),
        ("base_level", "u4"),
        ("shape", "f4", 3),
        ("coarsest_level", "u4"),
        ("levels", _LEVEL, MAX_LEVELS),
    ]
)
FRAME = np.dtype(
    [
        ("background", "f4", 3),
        ("pixel", "f4"),
        ("size", "u4", 2),
        ("pixel_growth", "f4"),
        ("jitter", "f4"),
        ("page_mask", "u4"),
        ("plane_count", "u4"),
        ("floor_shows", "u4"),
        ("padding", "u4"),
        ("thresholds", "f4", (MAX_CHANNELS, 4)),
        ("planes", "f4", (MAX_PLANES, 4)),
        ("layers", _LAYER, 2),
    ]
)


def unit_of(scene: Scene) -> float:
    """Lengths along rays are world lengths, counted in the image's finest spacings."""
    return float(scene.channels[0].pyramid.grids[0].spacing.min())


def ray_start(scene: Scene, view: Projection) -> Floats:
    """Parallel rays may start anywhere before the volume, and float32 wants that to be near."""
    if view.pixel_growth or scene.mode == "plane":
        return view.eye
    corners = np.concatenate([layer[0].pyramid.grids[0].corners for layer in scene.layers])
    ahead = max(float(view.to_view(corners)[:, 2].min()) - unit_of(scene), 0)
    return view.eye + view.forward * ahead


def frame_uniforms(
    scene: Scene, view: Projection, table: PageTable, jitter: float | None
) -> NDArray[np.void]:
    unit, eye, frame = unit_of(scene), ray_start(scene, view), np.zeros((), FRAME)
    axes = np.stack([view.right, view.up, view.forward])
    frame["pixel"], frame["pixel_growth"] = view.pixel / unit, view.pixel_growth
    frame["background"], frame["size"] = scene.background_bytes[:3] / 255, view.size
    frame["page_mask"] = len(table.texels) - 1
    frame["jitter"], frame["floor_shows"] = -1 if jitter is None else jitter, scene.floor_shows
    frame["thresholds"][: len(scene.channels), 0] = [one.threshold for one in scene.channels]
    frame["plane_count"] = count = len(scene.planes)
    frame["planes"][:count, :3] = scene.planes[:, :3] @ axes.T
    frame["planes"][:count, 3] = (scene.planes @ [*eye, 1] / unit).clip(-1e15, 1e15)
    for number, (channel, *_) in enumerate(scene.layers):
        layer, pyramid = frame["layers"][number], channel.pyramid
        world_to_voxel = np.linalg.inv(pyramid.grids[0].edge_to_world)[2::-1]
        layer["view_to_voxel"][:, :3] = unit * axes @ world_to_voxel[:, :3].T
        layer["eye"], layer["shape"] = world_to_voxel @ [*eye, 1], pyramid.grids[0].shape[::-1]
        layer["base_level"], layer["coarsest_level"] = (
            table.base_levels[number],
            pyramid.coarsest.level,
        )
        levels = {
            "scale": pyramid.scales,
            "shift": pyramid.shifts,
            "last_brick": pyramid.counts - 1,
        }
        for name, values in levels.items():
            layer["levels"][name][: len(values), :3] = values[:, ::-1]
    return frame
