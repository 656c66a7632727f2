"""All that a frame depends on, apart from the voxels."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from xvox.bricks.pyramid import BrickPyramid
from xvox.geometry.camera import Projection
from xvox.geometry.window import Window
from xvox.render.distance import Visibility
from xvox.render.transfer import ENTRIES, Transfer

MODES = ("dvr", "mip")
MOST_LEVELS = 64

# ``Frame`` in shaders/frame.wgsl, where vectors are ordered (i, j, k).
FRAME = np.dtype(
    [
        ("view_to_voxel", "f4", (3, 4)),
        ("eye", "f4", 3),
        ("pixel", "f4"),
        ("shape", "f4", 3),
        ("pixel_growth", "f4"),
        ("background", "f4", 3),
        ("base_level", "u4"),
        ("size", "u4", 2),
        ("page_mask", "u4"),
        ("tile_count", "u4"),
        ("levels", [("scale", "f4", 4), ("shift", "f4", 4), ("last_brick", "f4", 4)], MOST_LEVELS),
    ]
)


@dataclass(frozen=True, eq=False)
class Scene:
    mode: str
    projection: Projection
    window: Window
    transfer: Transfer
    shading: bool
    background: tuple[float, ...]

    @property
    def shaded(self) -> bool:
        return self.shading and self.mode == "dvr"

    @property
    def empty_looks_like_background(self) -> bool:
        """In MIP, an empty ray through the volume has the colour map's first colour."""
        first_color = self.transfer.colors[0, :3] / 255
        return self.mode == "dvr" or np.allclose(first_color, self.background, atol=1e-3)

    @property
    def visibility(self) -> Visibility:
        entries = np.arange(ENTRIES) > 0 if self.mode == "mip" else self.transfer.extinction > 0
        return Visibility(self.window, entries.tobytes())


def frame_uniforms(
    scene: Scene, pyramid: BrickPyramid, base_level: int, page_count: int, tile_count: int
) -> NDArray[np.void]:
    """Lengths along rays are world lengths, counted in finest spacings."""
    grid, view = pyramid.grids[0], scene.projection
    finest = grid.spacing.min()
    world_to_voxel = np.linalg.inv(grid.edge_to_world)[2::-1]
    eye = view.eye
    if not view.pixel_growth:
        # Parallel rays may start anywhere before the volume, and float32 wants that to be near.
        eye = eye + view.forward * max(view.to_view(grid.corners)[:, 2].min() - finest, 0)
    frame = np.zeros((), FRAME)
    axes = np.stack([view.right, view.up, view.forward]) * finest
    frame["view_to_voxel"][:, :3] = axes @ world_to_voxel[:, :3].T
    frame["eye"] = world_to_voxel @ [*eye, 1]
    frame["pixel"], frame["pixel_growth"] = view.pixel / finest, view.pixel_growth
    frame["shape"], frame["size"] = grid.shape[::-1], view.size
    frame["background"], frame["tile_count"] = scene.background, tile_count
    frame["base_level"], frame["page_mask"] = base_level, page_count - 1
    per_level = {"scale": pyramid.scales, "shift": pyramid.shifts, "last_brick": pyramid.counts - 1}
    for name, values in per_level.items():
        frame["levels"][name][: len(values), :3] = values[:, ::-1]
    return frame
