"""Draw one volume, frame by frame."""

from collections.abc import Callable
from typing import Any

import numpy as np
import wgpu
from numpy.typing import NDArray

from xvox.bricks.plan import Plan, plan_bricks
from xvox.bricks.pyramid import BrickPyramid
from xvox.render import page_table, transfer
from xvox.render.atlas import SLOT_BYTES, Atlas
from xvox.render.device import shared_device
from xvox.render.pipeline import raymarcher
from xvox.render.residency import Residency
from xvox.render.scene import FRAME, Scene, frame_uniforms
from xvox.render.tiles import covered_tiles

LONGEST_SIDE = 4096

_MOST_WORKGROUPS = 65535  # along one dimension of a dispatch
_TABLE = wgpu.TextureUsage.TEXTURE_BINDING | wgpu.TextureUsage.COPY_DST


class Renderer:
    def __init__(self, pyramid: BrickPyramid, memory: int) -> None:
        self.pyramid = pyramid
        self.skipping = True  # off only to prove that it changes nothing
        self._device = device = shared_device()
        self._atlas = Atlas(device, pyramid.brick_count, memory)
        self._residency = Residency(pyramid, self._atlas)
        self._plan: Plan | None = None
        self._page_count = page_table.table_size(self._atlas.capacity)
        rows = self._page_count // page_table.TABLE_WIDTH
        self._pages = device.create_texture(
            size=(2 * page_table.TABLE_WIDTH, rows, 1), format="rgba32uint", usage=_TABLE
        )
        rows = transfer.ENTRIES // transfer.TABLE_WIDTH
        self._transfer = device.create_texture(
            size=(transfer.TABLE_WIDTH, rows, 1), format="rg32uint", usage=_TABLE
        )
        self._frame = device.create_buffer(size=FRAME.itemsize, usage="UNIFORM|COPY_DST")
        self._sampler = device.create_sampler(mag_filter="linear", min_filter="linear")

    def load(self, scene: Scene, is_stale: Callable[[], bool]) -> bool:
        """Load what the scene needs, or coarser bricks where that fails. False if it went stale."""
        residency, visibility = self._residency, scene.visibility
        residency.forgive()
        while not is_stale():
            if error := residency.failures.get(self.pyramid.coarsest):
                raise error
            capacity = self._atlas.capacity
            self._plan = plan_bricks(self.pyramid, scene.projection, capacity, residency.failures)
            if residency.load(self._plan, visibility):
                return True
        return False

    def interrupt(self) -> None:
        """Make `load`, on whichever thread, look at ``is_stale`` again."""
        self._residency.loader.interrupt()

    @property
    def failures(self) -> list[str]:
        """The causes for which bricks of the latest `load` are missing."""
        return list(dict.fromkeys(map(str, list(self._residency.failures.values()))))

    def draw(self, scene: Scene) -> NDArray[np.uint8]:
        """The (height, width, 4) picture of the scene that was loaded last."""
        plan = self._plan
        assert plan is not None
        pages = self._residency.pages(plan, scene.visibility)
        self._fill(self._pages, page_table.build_table(pages, self._page_count))
        self._fill(self._transfer, scene.transfer.table())
        tiles = self._tiles(scene, plan)
        frame = frame_uniforms(scene, self.pyramid, plan.base_level, self._page_count, len(tiles))
        self._device.queue.write_buffer(self._frame, 0, frame.tobytes())
        picture = self._march(scene, tiles)
        if not picture[..., 3].all():
            raise ValueError(
                "The graphics driver gave up on rays this long, some 50000 samples. Crop the "
                "volume along the line of sight, or look from another side."
            )
        return picture

    def _tiles(self, scene: Scene, plan: Plan) -> NDArray[np.uint32]:
        corners = self.pyramid.grids[0].corners[np.newaxis]
        if self.skipping and scene.empty_looks_like_background:
            corners = self.pyramid.world_corners(self._residency.visible_boxes(plan))
        return covered_tiles(scene.projection, corners)

    def _fill(self, texture: Any, table: NDArray[Any]) -> None:
        layout = {"bytes_per_row": table.nbytes // texture.height}
        self._device.queue.write_texture(
            {"texture": texture}, table.tobytes(), layout, texture.size
        )

    def _march(self, scene: Scene, tiles: NDArray[np.uint32]) -> NDArray[np.uint8]:
        device, (width, height) = self._device, scene.projection.size
        picture = device.create_texture(
            size=(width, height, 1),
            format="rgba8unorm",
            usage="STORAGE_BINDING|RENDER_ATTACHMENT|COPY_SRC",
        )
        encoder, target = device.create_command_encoder(), picture.create_view()
        clear = {"clear_value": (*scene.background, 1), "load_op": "clear", "store_op": "store"}
        encoder.begin_render_pass(color_attachments=[{"view": target, **clear}]).end()
        if len(tiles):
            pipeline = raymarcher(scene.mode, scene.shaded, self.skipping)
            compute = encoder.begin_compute_pass()
            compute.set_pipeline(pipeline)
            compute.set_bind_group(0, self._bind(pipeline, target, tiles))
            rows = -(-len(tiles) // _MOST_WORKGROUPS)
            compute.dispatch_workgroups(-(-len(tiles) // rows), rows)
            compute.end()
        device.queue.submit([encoder.finish()])
        layout = {"bytes_per_row": 4 * width}
        pixels = device.queue.read_texture({"texture": picture}, layout, picture.size)
        picture.destroy()
        return np.frombuffer(pixels, np.uint8).reshape(height, width, 4)

    def _bind(self, pipeline: Any, target: Any, tiles: NDArray[np.uint32]) -> Any:
        textures = (self._pages, self._atlas.texels, self._atlas.distances, self._transfer)
        resources = [
            self._frame,
            target,
            self._sampler,
            *(texture.create_view() for texture in textures),
            self._device.create_buffer_with_data(data=tiles, usage="STORAGE"),
        ]
        return self._device.create_bind_group(
            layout=pipeline.get_bind_group_layout(0),
            entries=[{"binding": n, "resource": one} for n, one in enumerate(resources)],
        )

    @property
    def stats(self) -> dict[str, Any]:
        plan = self._plan or Plan((), frozenset(), False)
        return {
            "adapter": self._device.adapter.info["device"],
            "atlas_bytes": self._atlas.capacity * SLOT_BYTES,
            "atlas_slots": self._atlas.capacity,
            "resident_bricks": len(self._residency),
            "loaded_bricks": self._residency.loads,
            "evicted_bricks": self._residency.slots.evictions,
            "levels_drawn": sorted({key.level for key in plan.drawn}),
            "limited_by_memory": plan.limited_by_memory,
            "failed_bricks": len(self._residency.failures),
            "errors": self.failures,
        }

    def close(self) -> None:
        self._residency.loader.close()
        self._atlas.close()
