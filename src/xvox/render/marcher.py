"""Cast a scene's rays on the device, and read back what they found."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xvox.geometry.affines import Floats
from xvox.geometry.camera import Projection
from xvox.render import page_table, transfer
from xvox.render.atlas import Atlas
from xvox.render.device import shared_device
from xvox.render.page_table import PageTable
from xvox.render.pipeline import bindings, raymarcher
from xvox.render.scene import Node, Scene
from xvox.render.tiles import covered_tiles
from xvox.render.uniforms import FRAME, frame_uniforms, ray_start, unit_of

_MOST_WORKGROUPS = 65535  # along one dimension of a dispatch
_NOTES = 4  # words before the pages' flags, as in shaders/page_table.wgsl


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
        self._device = device = shared_device()
        self._atlas_views = [texture.create_view() for texture in (atlas.texels, atlas.cells)]
        self._frame = device.create_buffer(size=FRAME.itemsize, usage="UNIFORM|COPY_DST")
        self._sampler = device.create_sampler(mag_filter="linear", min_filter="linear")
        self._tables: dict[str, tuple[Any, Any, bytes]] = {}
        self._results: Any = None
        self._readable: Any = None

    def trace(
        self,
        scene: Scene,
        view: Projection,
        table: PageTable,
        jitter: float | None = None,
        picking: bool = False,
    ) -> Trace:
        """For picking, ``view`` is of one pixel."""
        corners = table.boxes
        if not (self.skipping and scene.empty_looks_like_background):
            corners = np.array([layer[0].pyramid.grids[0].corners for layer in scene.layers])
        tiles, first_pixel = covered_tiles(view, corners), _NOTES + len(table.texels)
        background, pixel_count = scene.background_bytes.view(np.uint32), math.prod(view.size)
        words, pixels = np.zeros(first_pixel, np.uint32), np.empty(pixel_count, np.uint32)
        if len(tiles):
            frame = frame_uniforms(scene, view, table, len(tiles), jitter)
            self._device.queue.write_buffer(self._frame, 0, frame.tobytes())
            pipeline = raymarcher(scene, table.has_nan, self.skipping, picking)
            size = words.nbytes + pixels.nbytes
            self._run(pipeline, self._resources(scene, table, tiles, size), size, len(tiles))
            self._read_back(words, pixels, background)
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

    def _resources(
        self, scene: Scene, table: PageTable, tiles: NDArray[np.uint32], size: int
    ) -> list[Any]:
        if self._results is None or self._results.size < size:
            usage = "STORAGE|COPY_SRC|COPY_DST"
            self._results = self._device.create_buffer(size=size, usage=usage)
            self._readable = self._device.create_buffer(size=size, usage="MAP_READ|COPY_DST")
        transfers = [one.transfer for one in scene.channels]
        transfers.append(transfer.level_colors() if scene.labels is None else scene.labels.transfer)
        entries = np.concatenate([one.table for one in transfers])
        pages = table.texels.reshape(-1, page_table.TABLE_WIDTH * table.texels.shape[1], 4)
        return [
            self._frame,
            self._results,
            self._sampler,
            self._table("rgba32uint", pages),
            *self._atlas_views,
            self._table("rg32uint", entries),
            self._device.create_buffer_with_data(data=tiles, usage="STORAGE"),
        ]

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

    def _run(self, pipeline: Any, resources: list[Any], size: int, tiles: int) -> None:
        device = self._device
        entries = [{"binding": n, "resource": one} for n, one in enumerate(resources)]
        encoder = device.create_command_encoder()
        encoder.clear_buffer(self._results, 0, size)
        compute = encoder.begin_compute_pass()
        compute.set_pipeline(pipeline)
        compute.set_bind_group(0, device.create_bind_group(layout=bindings(), entries=entries))
        rows = -(-tiles // _MOST_WORKGROUPS)
        compute.dispatch_workgroups(-(-tiles // rows), rows)
        compute.end()
        encoder.copy_buffer_to_buffer(self._results, 0, self._readable, 0, size)
        device.queue.submit([encoder.finish()])

    def _read_back(
        self, words: NDArray[np.uint32], pixels: NDArray[np.uint32], background: NDArray[np.uint32]
    ) -> None:
        """Straight from the device's memory, so that a picture is copied only once."""
        read = functools.partial(self._readable.read_mapped, copy=False)
        try:
            self._readable.map_sync("READ", 0, words.nbytes + pixels.nbytes)
            words[:] = np.frombuffer(read(0, words.nbytes), np.uint32)
            np.bitwise_xor(np.frombuffer(read(words.nbytes), np.uint32), background, out=pixels)
            self._readable.unmap()
        except BaseException:
            self._results = None  # new buffers, since an interrupt may leave this one mapped
            raise
