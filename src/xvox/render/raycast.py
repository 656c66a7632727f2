"""Cast a scene's rays on the device, and read back what they found.
The raymarcher's compute pipeline, specialised for a kind of scene.
``Frame`` of shaders/frame.wgsl, where vectors are ordered (i, j, k).
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from importlib import resources
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xvox.geometry.affines import Floats
from xvox.geometry.camera import Projection
from xvox.multiscale.chunks import BORDER, BRICK
from xvox.render import page_table
from xvox.render.atlas import Atlas
from xvox.render.device import (
    MAX_FENCE_INCREMENT,
    NORM16,
    DroppedWorkError,
    Fence,
    log_software_notice,
)
from xvox.render.encode import CELL
from xvox.render.page_table import PageTable
from xvox.render.scene import MAX_CHANNELS, MAX_PLANES, SHADER_MODES, Node, Scene, level_colors
from xvox.render.tiles import BatchScheduler, Tiles, Workload, find_covered_tiles

_NOTES = 4  # words before the pages' flags, as in shaders/page_table.wgsl
_STORAGE = "STORAGE|COPY_SRC|COPY_DST"

# In voxels. Lighting turns the error of whole steps into visible rings.
_STEP, _FINE_STEP = 1.0, 0.5

# What each binding holds, in the order of their numbers.
_BINDINGS: list[dict[str, Any]] = [
    {"buffer": {"type": "uniform"}},
    {"buffer": {"type": "storage"}},
    {"sampler": {"type": "filtering"}},
    {"texture": {"sample_type": "uint"}},
    {"texture": {"sample_type": "float", "view_dimension": "3d"}},
    {"texture": {"sample_type": "uint", "view_dimension": "3d"}},
    {"texture": {"sample_type": "uint"}},
    {"buffer": {"type": "storage"}},
]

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
        self._batches, self._receipt = BatchScheduler(), Fence(device)
        self._batch = device.create_buffer(size=4 + 4 * MAX_FENCE_INCREMENT, usage=_STORAGE)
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
        tiles, first_pixel = find_covered_tiles(view, corners), _NOTES + len(table.texels)
        background, pixel_count = scene.background_bytes.view(np.uint32), math.prod(view.size)
        words, pixels = np.zeros(first_pixel, np.uint32), np.empty(pixel_count, np.uint32)
        if len(tiles):
            log_software_notice(self._device)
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
        transfers.append(level_colors() if scene.labels is None else scene.labels.transfer)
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


def raymarcher(device: Any, scene: Scene, has_nan: bool, skipping: bool, picking: bool) -> Any:
    return _specialised(
        device,
        MODE=SHADER_MODES.index(scene.mode.replace("lod", "dvr")),
        BY_LEVEL=scene.mode == "lod",
        CHANNELS=len(scene.channels),
        RGB=scene.rgb,
        NEAREST=scene.nearest,
        LABELLED=scene.labels is not None,
        SHADING=scene.shaded,
        STEP=_FINE_STEP if scene.shaded or scene.nearest or scene.mode == "iso" else _STEP,
        ANY_NAN=has_nan,
        SKIPPING=skipping,
        PICKING=picking,
    )


@functools.cache
def bindings(device: Any) -> Any:
    entries = [{"binding": n, "visibility": "COMPUTE", **one} for n, one in enumerate(_BINDINGS)]
    return device.create_bind_group_layout(entries=entries)


@functools.cache
def _module(device: Any) -> Any:
    folder = resources.files("xvox.render") / "shaders"
    # Declarations may come in any order in WGSL.
    files = sorted((file for file in folder.iterdir() if file.name.endswith(".wgsl")), key=str)
    code = "\n".join(file.read_text(encoding="utf-8") for file in files)
    return device.create_shader_module(code=code)


@functools.cache
def _specialised(device: Any, **constants: float) -> Any:
    constants |= {"BRICK": BRICK, "BORDER": BORDER, "CELL": CELL}
    constants["HALF_FLOATS"] = NORM16 not in device.features
    return device.create_compute_pipeline(
        layout=device.create_pipeline_layout(bind_group_layouts=[bindings(device)]),
        compute={"module": _module(device), "entry_point": "march", "constants": constants},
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
