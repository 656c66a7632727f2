"""Run the shaders on a scene: bind their inputs, cast the rays, and read back the results."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from importlib import resources
from typing import Any

import numpy as np
import wgpu
from numpy.typing import NDArray

from xvox.geometry.affines import Floats
from xvox.geometry.camera import Projection
from xvox.multiscale.chunks import BORDER, BRICK
from xvox.render.atlas import Atlas
from xvox.render.device import (
    MAX_FENCE_INCREMENT,
    NORM16,
    DroppedWorkError,
    Fence,
    log_software_notice,
)
from xvox.render.encode import CELL
from xvox.render.hierarchy import TEXELS_IN_ROW, Hierarchy
from xvox.render.page_table import PAGES_IN_ROW, PageTable
from xvox.render.prune import prune_branches
from xvox.render.scene import (
    MAX_CHANNELS,
    MAX_OVERLAYS,
    MAX_PLANES,
    SHADER_MODES,
    Hit,
    Node,
    Scene,
    get_level_colors,
)
from xvox.render.tiles import BatchScheduler, Tiles, Workload, find_covered_tiles

_HEADER_WORDS = 6  # the results start with these words, which shaders/page_table.wgsl describes
_MAX_LEVELS = 64
_MAX_LAYERS = MAX_OVERLAYS + 2
_PIXELS_PER_OUTLINE = 400  # a slice's outlines get a pixel wider for each this many of its side
_STORAGE = "STORAGE|COPY_SRC|COPY_DST"
_TABLE = "TEXTURE_BINDING|COPY_DST"

# The shaders' bindings, in the order of their numbers. `Marcher._bind` supplies them.
_BINDINGS: list[dict[str, Any]] = [
    {"buffer": {"type": "uniform"}},
    {"buffer": {"type": "storage"}},
    {"sampler": {"type": "filtering"}},
    {"texture": {"sample_type": "uint"}},
    {"texture": {"sample_type": "float", "view_dimension": "3d"}},
    {"texture": {"sample_type": "uint", "view_dimension": "3d"}},
    {"texture": {"sample_type": "uint"}},
    {"buffer": {"type": "storage"}},
    {"texture": {"sample_type": "uint"}},
]

# These mirror the structs in shaders/frame.wgsl, whose voxel vectors are ordered (i, j, k).
_LEVEL = [("scale", "f4", 4), ("shift", "f4", 4), ("last_brick", "f4", 4)]
_LAYER = [
    ("view_to_voxel", "f4", (3, 4)),
    ("eye", "f4", 3),
    ("base_level", "u4"),
    ("shape", "f4", 3),
    ("coarsest_level", "u4"),
    ("hidden", "f4", 2),
    ("mirror", "f4"),
    ("padding", "u4"),
    ("levels", _LEVEL, _MAX_LEVELS),
]
_SHAPE = [
    ("view_to_shape", "f4", (3, 4)),
    ("eye", "f4", 3),
    *((name, "u4") for name in ("is_spheres", "nodes", "primitives", "leaves", "leaf_size")),
    ("color", "f4", 3),
    ("opacity", "f4"),
]
_FRAME = np.dtype(
    [
        ("background", "f4", 4),
        ("size", "u4", 2),
        ("pixel", "f4"),
        ("pixel_growth", "f4"),
        ("jitter", "f4"),
        ("page_mask", "u4"),
        ("plane_count", "u4"),
        ("fills_skipped", "u4"),
        ("shape_count", "u4"),
        ("lights_shapes", "u4"),
        ("outline", "f4"),
        ("padding", "u4"),
        ("visible", "f4", (2, 4)),
        ("thresholds", "f4", (MAX_CHANNELS, 4)),
        ("planes", "f4", (MAX_PLANES, 4)),
        ("shapes", _SHAPE, MAX_OVERLAYS),
        ("layers", _LAYER, _MAX_LAYERS),
    ]
)


@dataclass(frozen=True, eq=False)
class Trace:
    picture: NDArray[np.uint8]
    entered: list[Node]  # the bricks that some ray entered, loaded or not
    hit: Hit | None  # the sample that a picking ray found


class Marcher:
    def __init__(self, atlas: Atlas) -> None:
        self.skipping = True  # tests turn this off, to prove that skipping changes no pixel
        self.converged = False  # true takes eight samples a voxel, to measure the usual error
        self._atlas = atlas
        self._device = device = atlas.device
        self._scheduler = BatchScheduler()
        self._fence = Fence(device)
        self._batch = device.create_buffer(size=4 + 4 * MAX_FENCE_INCREMENT, usage=_STORAGE)
        self._frame = device.create_buffer(size=_FRAME.itemsize, usage="UNIFORM|COPY_DST")
        self._sampler = device.create_sampler(mag_filter="linear", min_filter="linear")
        self._tables: dict[str, tuple[wgpu.GPUTexture, wgpu.GPUTextureView, bytes]] = {}
        self._shapes: tuple[tuple[Hierarchy, ...], wgpu.GPUTextureView] | None = None
        self._results: wgpu.GPUBuffer | None = None
        self._bound: tuple[list[object], wgpu.GPUBindGroup | None] = [], None

    def trace(
        self,
        scene: Scene,
        view: Projection,
        table: PageTable,
        jitter: float | None = None,
        picking: bool = False,
    ) -> Trace:
        """Cast a ray for each pixel of ``view``, which has a single pixel for ``picking``."""
        corners = scene.boxes
        if self.skipping and scene.empty_looks_like_background:
            corners = np.concatenate([table.boxes, corners[len(scene.layers) :]])
        tiles = find_covered_tiles(view, corners)
        background = scene.background_bytes.view(np.uint32)
        words = np.zeros(_HEADER_WORDS + len(table.texels), np.uint32)
        pixels = np.empty(math.prod(view.size), np.uint32)
        if len(tiles):
            log_software_notice(self._device)
            self._atlas.flush()
            frame = _build_uniforms(scene, view, table, jitter, corners)
            self._device.queue.write_buffer(self._frame, 0, frame.tobytes())
            pipeline = _get_pipeline(
                self._device,
                scene,
                ANY_NAN=table.has_nan,
                SKIPPING=self.skipping,
                CONVERGED=self.converged,
                PICKING=picking,
            )
            size = words.nbytes + pixels.nbytes
            group = self._bind(scene, table, size)
            workload = None
            if not (picking or scene.mode == "plane"):
                content = (pipeline, self._fingerprint(scene, table))
                workload = Workload.from_view(content, view, scene.boxes)

            def consume(results: memoryview) -> None:
                found = np.frombuffer(results, np.uint32)
                words[:] = found[: len(words)]
                np.bitwise_xor(found[len(words) :], background, out=pixels)

            def draw(batch: Tiles, is_first: bool, is_last: bool) -> bool:
                return self._draw(pipeline, group, batch, size * is_first, size * is_last, consume)

            self._scheduler.run(tiles, workload, draw)
        else:
            pixels[:] = background
        if words[0]:
            raise ValueError(
                "The graphics driver gave up on rays this long, some 50000 samples. Crop the "
                "volume along the line of sight, or look from another side."
            )
        entered = [table.nodes[row] for row in np.flatnonzero(words[_HEADER_WORDS:]).tolist()]
        hit = _read_hit(scene, view, words[1:_HEADER_WORDS])
        return Trace(pixels.view(np.uint8).reshape(*view.size[::-1], 4), entered, hit)

    def _bind(self, scene: Scene, table: PageTable, size: int) -> wgpu.GPUBindGroup:
        if self._results is None or self._results.size < size:
            self._results = self._device.create_buffer(size=size, usage=_STORAGE)
        transfers = [channel.transfer for channel in scene.channels]
        transfers.append(get_level_colors() if scene.labels is None else scene.labels.transfer)
        transfers += [overlay.transfer for overlay in scene.overlays]
        entries = np.concatenate([transfer.table for transfer in transfers])
        pages = table.texels.reshape(-1, PAGES_IN_ROW * table.texels.shape[1], 4)
        resources = [
            self._frame,
            self._results,
            self._sampler,
            self._upload("rgba32uint", pages),
            *self._atlas.views,
            self._upload("rg32uint", entries),
            self._batch,
            self._upload_shapes(scene.shapes),
        ]
        if resources != self._bound[0]:
            bound = [{"binding": n, "resource": resource} for n, resource in enumerate(resources)]
            layout = _create_layout(self._device)
            self._bound = resources, self._device.create_bind_group(layout=layout, entries=bound)
        return self._bound[1]

    def _fingerprint(self, scene: Scene, table: PageTable) -> object:
        """Return a value that changes with all that affects rays, except camera and pipeline."""
        # The order of the pages depends on the camera, so sort them.
        pages = np.sort(table.texels[list(table.nodes)], axis=0).tobytes()
        thresholds = [(part.threshold, part.hidden) for layer in scene.layers for part in layer]
        transfers = self._tables["rg32uint"][2]
        return (
            self._atlas.writes,
            pages,
            transfers,
            thresholds,
            scene.planes.tobytes(),
            [(id(shape.texels), shape.opacity) for shape in scene.shapes],
        )

    def _upload(self, format: str, texels: NDArray[np.uint32]) -> wgpu.GPUTextureView:
        """Return a view of a texture with these texels, and upload them only if they changed."""
        size = (texels.shape[1], len(texels), 1)
        data = texels.tobytes()
        texture, view, held = self._tables.get(format, (None, None, b""))
        if texture is None or texture.size != size:
            texture = self._device.create_texture(size=size, format=format, usage=_TABLE)
            view, held = texture.create_view(), b""
        if data != held:
            layout = {"bytes_per_row": texels[0].nbytes}
            self._device.queue.write_texture({"texture": texture}, data, layout, size)
        self._tables[format] = texture, view, data
        return view

    def _upload_shapes(self, shapes: tuple[Hierarchy, ...]) -> wgpu.GPUTextureView:
        """Keep the texture while a slice is drawn, which has no shapes."""
        parts = [shape.texels for shape in shapes]
        held = self._shapes and [id(shape.texels) for shape in self._shapes[0]]
        if self._shapes is None or (parts and list(map(id, parts)) != held):
            rows, used = divmod(sum(map(len, parts)), TEXELS_IN_ROW)
            texels = np.concatenate([*parts, np.zeros((TEXELS_IN_ROW - used, 4), np.uint32)])
            size = (TEXELS_IN_ROW, rows + 1, 1)
            texture = self._device.create_texture(size=size, format="rgba32uint", usage=_TABLE)
            layout = {"bytes_per_row": texels[:TEXELS_IN_ROW].nbytes}
            self._device.queue.write_texture({"texture": texture}, texels, layout, size)
            self._shapes = shapes, texture.create_view()
        return self._shapes[1]

    def _draw(
        self,
        pipeline: wgpu.GPUComputePipeline,
        group: wgpu.GPUBindGroup,
        tiles: Tiles,
        cleared: int,
        read: int,
        consume: Callable[[memoryview], None],
    ) -> bool:
        """Submit one batch, and return whether all of its tiles were finished.

        ``cleared`` and ``read`` count the bytes of the results to clear before and to read after.
        """
        number = self._fence.next_number()
        batch = number.to_bytes(4, "little") + tiles.tobytes()
        self._device.queue.write_buffer(self._batch, 0, batch)
        encoder = self._device.create_command_encoder()
        if cleared:
            encoder.clear_buffer(self._results, 0, cleared)
        compute = encoder.begin_compute_pass()
        compute.set_pipeline(pipeline)
        compute.set_bind_group(0, group)
        compute.dispatch_workgroups(len(tiles))
        compute.end()
        finished = self._fence.submit(encoder, self._batch, self._results, read, consume) - number
        if cleared and not 0 <= finished <= len(tiles):
            # The fence number was not written, so the frame's other writes may be missing too.
            raise DroppedWorkError("The graphics driver dropped an upload.")
        return finished == len(tiles)


def _get_pipeline(device: wgpu.GPUDevice, scene: Scene, **flags: bool) -> wgpu.GPUComputePipeline:
    is_nearest = [scene.nearest, *(overlay.nearest for overlay in scene.overlays)]
    return _build_pipeline(
        device,
        MODE=SHADER_MODES.index(scene.mode.replace("lod", "dvr")),
        BY_LEVEL=scene.mode == "lod",
        CHANNELS=len(scene.channels),
        RGB=scene.rgb,
        NEAREST=sum(flag << layer for layer, flag in enumerate(is_nearest)),
        OVERLAYS=len(scene.overlays),
        MIXED=bool(scene.overlays) and not scene.is_projection,
        SHAPES=bool(scene.shapes),
        LABELS=1 + len(scene.overlays),
        LABELLED=scene.labels is not None,
        SHADING=scene.shaded,
        **flags,
    )


@functools.cache
def _create_layout(device: wgpu.GPUDevice) -> wgpu.GPUBindGroupLayout:
    entries = [{"binding": n, "visibility": "COMPUTE", **kind} for n, kind in enumerate(_BINDINGS)]
    return device.create_bind_group_layout(entries=entries)


def read_shaders() -> str:
    folder = resources.files("xvox.render") / "shaders"
    # Declarations may come in any order in WGSL.
    files = sorted((file for file in folder.iterdir() if file.name.endswith(".wgsl")), key=str)
    return "\n".join(file.read_text(encoding="utf-8") for file in files)


def describe_uniforms(dtype: np.dtype[Any] = _FRAME) -> dict[str, Any]:
    """Return the size of a struct and the offsets of its fields, in words, for the browser."""
    fields = {}
    for name, (field, offset, *_) in (dtype.fields or {}).items():
        inner = describe_uniforms(field.base) if field.base.names else {}
        fields[name] = {"offset": offset // 4, "is_float": field.base.kind == "f", **inner}
    return {"size": dtype.itemsize // 4, "fields": fields}


@functools.cache
def _build_pipeline(device: wgpu.GPUDevice, **constants: float) -> wgpu.GPUComputePipeline:
    constants |= {"BRICK": BRICK, "BORDER": BORDER, "CELL": CELL}
    constants["HALF_FLOATS"] = NORM16 not in device.features
    module = device.create_shader_module(code=prune_branches(read_shaders(), constants))
    return device.create_compute_pipeline(
        layout=device.create_pipeline_layout(bind_group_layouts=[_create_layout(device)]),
        compute={"module": module, "entry_point": "march", "constants": constants},
    )


def _get_length_unit(scene: Scene) -> float:
    """Return the world length that the shaders count as 1: the image's finest spacing."""
    return float(scene.channels[0].pyramid.grids[0].spacing.min())


def _move_eye(scene: Scene, view: Projection) -> Floats:
    """Return the eye, moved up to the volume if rays are parallel, to keep float32 precise."""
    if view.pixel_growth or scene.mode == "plane":
        return view.eye
    ahead = max(float(view.to_view(scene.boxes)[..., 2].min()) - _get_length_unit(scene), 0)
    return view.eye + view.forward * ahead


def _read_hit(scene: Scene, view: Projection, words: NDArray[np.uint32]) -> Hit | None:
    _, level, layer, _, label_level = words.tolist()
    if not layer:
        return None
    lengths = words.view(np.float32)[[0, 3]].astype(np.float64) * _get_length_unit(scene)
    point, label_point = _move_eye(scene, view) + np.outer(lengths, view.forward)
    label = Hit(len(scene.layers) - 1, label_level - 1, label_point) if label_level else None
    if layer > _MAX_LAYERS:
        return Hit(0, 0, point, label, shape=layer - 1 - _MAX_LAYERS, primitive=level)
    return Hit(layer - 1, level, point, label)


def _build_uniforms(
    scene: Scene, view: Projection, table: PageTable, jitter: float | None, corners: Floats
) -> NDArray[np.void]:
    """``corners`` are those of boxes around all that is visible."""
    unit = _get_length_unit(scene)
    eye = _move_eye(scene, view)
    frame = np.zeros((), _FRAME)
    axes = np.stack([view.right, view.up, view.forward])
    frame["pixel"], frame["pixel_growth"] = view.pixel / unit, view.pixel_growth
    frame["background"] = scene.background_bytes / 255
    frame["size"] = view.size
    frame["page_mask"] = len(table.texels) - 1
    frame["jitter"] = -1 if jitter is None else jitter
    frame["fills_skipped"] = scene.fills_skipped
    for number, channel in enumerate(scene.channels):
        frame["thresholds"][number, 0] = channel.threshold
    if scene.label_outlines:
        frame["outline"] = frame["pixel"] * (1 + min(view.size) // _PIXELS_PER_OUTLINE)
    frame["shape_count"], frame["lights_shapes"] = len(scene.shapes), scene.shading
    first_texel = 0
    for shape, entry in zip(scene.shapes, frame["shapes"], strict=False):
        entry["view_to_shape"][:, :3] = axes * unit / shape.scale
        entry["eye"] = (eye - shape.center) / shape.scale
        entry["is_spheres"] = shape.is_spheres
        entry["nodes"], entry["primitives"] = first_texel, first_texel + 4 * shape.leaves
        entry["leaves"], entry["leaf_size"] = shape.leaves, shape.leaf_size
        entry["color"] = -1 if shape.color is None else np.divide(shape.color, 255)
        entry["opacity"] = shape.opacity
        first_texel += len(shape.texels)
    frame["plane_count"] = count = len(scene.planes)
    frame["planes"][:count, :3] = scene.planes[:, :3] @ axes.T
    frame["planes"][:count, 3] = (scene.planes @ [*eye, 1] / unit).clip(-1e15, 1e15)
    for number, (channel, *_) in enumerate(scene.layers):
        layer, pyramid = frame["layers"][number], channel.pyramid
        world_to_voxel = np.linalg.inv(pyramid.grids[0].edge_to_world)[2::-1]
        layer["view_to_voxel"][:, :3] = unit * axes @ world_to_voxel[:, :3].T
        layer["eye"] = world_to_voxel @ [*eye, 1]
        if number == 0:
            voxels = corners.reshape(-1, 3) @ world_to_voxel[:, :3].T + world_to_voxel[:, 3]
            frame["visible"][:, :3] = voxels.min(axis=0) - 1, voxels.max(axis=0) + 1
        layer["shape"] = pyramid.grids[0].shape[::-1]
        layer["base_level"] = table.base_levels[number]
        layer["coarsest_level"] = pyramid.coarsest.level
        layer["hidden"], layer["mirror"] = channel.hidden, channel.mirror
        levels = layer["levels"][: len(pyramid.scales)]
        levels["scale"][:, :3] = pyramid.scales[:, ::-1]
        levels["shift"][:, :3] = pyramid.shifts[:, ::-1]
        levels["last_brick"][:, :3] = pyramid.counts[:, ::-1] - 1
    return frame
