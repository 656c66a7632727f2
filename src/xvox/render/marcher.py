"""Cast a scene's rays on the device, and read back what they found."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xvox.geometry.affines import Floats
from xvox.geometry.camera import Projection
from xvox.render import page_table, transfer
from xvox.render.atlas import Atlas
from xvox.render.batches import Batches, Tiles, Workload
from xvox.render.device import announce_software
from xvox.render.page_table import PageTable
from xvox.render.pipeline import bindings, raymarcher
from xvox.render.receipt import MAX_COUNTED, DroppedWorkError, Receipt
from xvox.render.scene import Node, Scene
from xvox.render.tiles import covered_tiles
from xvox.render.uniforms import FRAME, frame_uniforms, ray_start, unit_of

_NOTES = 4  # words before the pages' flags, as in shaders/page_table.wgsl
_STORAGE = "STORAGE|COPY_SRC|COPY_DST"


@dataclass(frozen=True, eq=False)
class Hit:
    layer: int
    level: int
    point: Floats


@dataclass(frozen=True, eq=False)
class Trace:
    picture: NDArray[np.uint8]
    entered: list[Node]
    hit: Hit | None


class Marcher:
    def __init__(self, atlas: Atlas) -> None:
        self.skipping = True  # off only to prove that it changes nothing
        self._atlas, self._device = atlas, (device := atlas.device)
        self._batches, self._receipt = Batches(), Receipt(device)
        self._batch = device.create_buffer(size=4 + 4 * MAX_COUNTED, usage=_STORAGE)
        self._atlas_views = [texture.create_view() for texture in (atlas.texels, atlas.cells)]
        self._frame = device.create_buffer(size=FRAME.itemsize, usage="UNIFORM|COPY_DST")
        self._sampler = device.create_sampler(mag_filter="linear", min_filter="linear")
        self._tables: dict[str, tuple[Any, Any, bytes]] = {}
        self._results: Any = None
        self._bound: tuple[list[Any], Any] = [], None

    def trace(
        self,
        scene: Scene,
        view: Projection,
        table: PageTable,
        jitter: float | None = None,
        picking: bool = False,
    ) -> Trace:
        """For picking, ``view`` is of one pixel."""
        volumes = np.array([layer[0].pyramid.grids[0].corners for layer in scene.layers])
        corners = table.boxes if self.skipping and scene.empty_looks_like_background else volumes
        tiles, first_pixel = covered_tiles(view, corners), _NOTES + len(table.texels)
        background, pixel_count = scene.background_bytes.view(np.uint32), math.prod(view.size)
        words, pixels = np.zeros(first_pixel, np.uint32), np.empty(pixel_count, np.uint32)
        if len(tiles):
            announce_software(self._device)
            self._atlas.flush()
            frame = frame_uniforms(scene, view, table, jitter)
            self._device.queue.write_buffer(self._frame, 0, frame.tobytes())
            pipeline = raymarcher(self._device, scene, table.has_nan, self.skipping, picking)
            size = words.nbytes + pixels.nbytes
            group = self._bind_group(scene, table, size)
            workload = None
            if not (picking or scene.mode == "plane"):
                workload = Workload.of((pipeline, self._content(scene, table)), view, volumes)

            def take(results: memoryview) -> None:
                found = np.frombuffer(results, np.uint32)
                words[:] = found[:first_pixel]
                np.bitwise_xor(found[first_pixel:], background, out=pixels)

            def draw(batch: Tiles, is_first: bool, is_last: bool) -> bool:
                return self._draw(pipeline, group, batch, size * is_first, size * is_last, take)

            self._batches.run(tiles, workload, draw)
        else:
            pixels[:] = background
        if words[0]:
            raise ValueError(
                "The graphics driver gave up on rays this long, some 50000 samples. Crop the "
                "volume along the line of sight, or look from another side."
            )
        entered = [table.nodes[row] for row in np.flatnonzero(words[_NOTES:]).tolist()]
        hit = None
        if words[3]:
            along = float(words[1:2].view(np.float32)[0]) * unit_of(scene)
            hit = Hit(
                int(words[3]) - 1, int(words[2]), ray_start(scene, view) + along * view.forward
            )
        return Trace(pixels.view(np.uint8).reshape(*view.size[::-1], 4), entered, hit)

    def _bind_group(self, scene: Scene, table: PageTable, size: int) -> Any:
        if self._results is None or self._results.size < size:
            self._results = self._device.create_buffer(size=size, usage=_STORAGE)
        transfers = [one.transfer for one in scene.channels]
        transfers.append(transfer.level_colors() if scene.labels is None else scene.labels.transfer)
        entries = np.concatenate([one.table for one in transfers])
        pages = table.texels.reshape(-1, page_table.TABLE_WIDTH * table.texels.shape[1], 4)
        resources = [
            self._frame,
            self._results,
            self._sampler,
            self._table("rgba32uint", pages),
            *self._atlas_views,
            self._table("rg32uint", entries),
            self._batch,
        ]
        if resources != self._bound[0]:
            bound = [{"binding": n, "resource": resource} for n, resource in enumerate(resources)]
            group = self._device.create_bind_group(layout=bindings(self._device), entries=bound)
            self._bound = resources, group
        return self._bound[1]

    def _content(self, scene: Scene, table: PageTable) -> object:
        """All that decides where rays go and stop, but for the camera and the pipeline."""
        # The order of the pages follows the camera.
        pages = np.sort(table.texels[list(table.nodes)], axis=0).tobytes()
        thresholds = [channel.threshold for channel in scene.channels]
        transfers = self._tables["rg32uint"][2]
        return self._atlas.writes, pages, transfers, thresholds, scene.planes.tobytes()

    def _table(self, format: str, texels: NDArray[np.uint32]) -> Any:
        """The view of a texture that holds ``texels``."""
        size, data = (texels.shape[1], len(texels), 1), texels.tobytes()
        texture, view, held = self._tables.get(format, (None, None, b""))
        if texture is None or texture.size != size:
            usage = "TEXTURE_BINDING|COPY_DST"
            texture = self._device.create_texture(size=size, format=format, usage=usage)
            view, held = texture.create_view(), b""
        if data != held:
            layout = {"bytes_per_row": texels[0].nbytes}
            self._device.queue.write_texture({"texture": texture}, data, layout, size)
        self._tables[format] = texture, view, data
        return view

    def _draw(
        self,
        pipeline: Any,
        group: Any,
        tiles: Tiles,
        cleared: int,
        read: int,
        take: Callable[[memoryview], None],
    ) -> bool:
        """Submit one batch, and return whether all of its tiles were finished.

        So many bytes of the results are ``cleared`` before, and ``read`` afterwards.
        """
        number = self._receipt.next_number()
        self._device.queue.write_buffer(
            self._batch, 0, number.to_bytes(4, "little") + tiles.tobytes()
        )
        encoder = self._device.create_command_encoder()
        if cleared:
            encoder.clear_buffer(self._results, 0, cleared)
        compute = encoder.begin_compute_pass()
        compute.set_pipeline(pipeline)
        compute.set_bind_group(0, group)
        compute.dispatch_workgroups(len(tiles))
        compute.end()
        finished = self._receipt.submit(encoder, self._batch, self._results, read, take) - number
        if cleared and not 0 <= finished <= len(tiles):
            # The number is missing, so the frame's other writes may be missing too.
            raise DroppedWorkError("The graphics driver dropped an upload.")
        return finished == len(tiles)
