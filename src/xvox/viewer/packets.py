"""What travels to a browser: packets of JSON and bytes, and the compressed bricks in them.

A packet is the length of its JSON (four bytes, little-endian), the JSON, and the bytes of its
``items`` one after another. static/link.js reads it. An item is a brick, or a part of a shape.

A brick is named ``source/time/channel/level/k/j/i``. Each voxel is a whole number, its *code*. The
differences between neighbouring codes are split into planes of bytes, which are then deflated.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from zlib_ng import zlib_ng

from xvox.geometry.window import Window
from xvox.model.meaning import describe_fractions
from xvox.multiscale.chunks import PADDED, BrickKey
from xvox.multiscale.pyramid import BrickPyramid
from xvox.multiscale.sampling import is_whole
from xvox.render.encode import CLIP_MARGIN, encode
from xvox.scene.appearance import select_channels, shows_labels
from xvox.scene.labels import LabelLayer
from xvox.scene.palette import Palette
from xvox.scene.panels import PanelLayout
from xvox.scene.shapes import ShapeLayer
from xvox.scene.volume import VolumeLayer

TEXELS_IN_PART = 2**17  # of a shape; 2 MiB

_MAX_CODE = 2**16 - 1
_COMPRESSION_LEVEL = 2


class Item(NamedTuple):
    header: dict[str, Any]
    data: bytes


class Source(NamedTuple):
    """The voxels of one layer. ``get_pyramid`` takes a time and a channel."""

    name: str
    title: str  # for messages
    get_pyramid: Callable[[int, int], BrickPyramid]
    is_labels: bool

    def select(self, time: int, channel: int, window: Window) -> "Volume":
        return Volume(self, self.name, time, channel, window)


@dataclass(frozen=True)
class Volume:
    """One time and channel of a source. ``window`` decides how floats are rounded."""

    source: Source = field(compare=False)
    name: str
    time: int
    channel: int
    window: Window = field(compare=False)

    @property
    def pyramid(self) -> BrickPyramid:
        return self.source.get_pyramid(self.time, self.channel)

    def read_brick(self, key: BrickKey) -> Item:
        voxels, _ = self.pyramid.read_brick(key)
        is_labels = self.source.is_labels
        header, data = _pack_labels(voxels) if is_labels else _pack_values(voxels, self.window)
        return Item({"name": self._name_brick(key), **header}, data)

    def make_blank(self) -> Item:
        """Return a coarsest brick in which nothing was measured."""
        header, data = _pack_values(np.full((PADDED,) * 3, np.nan), self.window)
        return Item({"name": self._name_brick(self.pyramid.coarsest), **header}, data)

    def _name_brick(self, key: BrickKey) -> str:
        return "/".join(map(str, (self.name, self.time, self.channel, *key)))


def list_sources(layout: PanelLayout, whole: bool = False) -> list[list[Source]]:
    """List the sources of the image, of each overlay, and of the labels.

    A layer has one, but the slices of a computed array have one each, unless ``whole`` is true.
    """
    layers = layout.layers
    volumes: list[tuple[VolumeLayer | LabelLayer, str, bool]] = [
        (
            layers.image,
            layers.image.name or "the image",
            shows_labels(layers.image, layout.settings),
        ),
        *((overlay.volume, overlay.name, overlay.shows_labels) for overlay in layers.overlays),
        *([(layers.labels, "labels", True)] if layers.labels else []),
    ]
    planes = [] if whole else [panel.plane for panel in layout.panels if panel.plane]
    return [
        [
            Source(
                f"{volume.token}{'L' * is_labels}{hash(plane) if plane else ''}",
                title,
                partial(volume.get_pyramid, plane=plane),
                is_labels,
            )
            for plane in (planes if planes and volume.is_computed else [None])
        ]
        for volume, title, is_labels in volumes
    ]


def list_volumes(layout: PanelLayout, time: int, whole: bool = False) -> list[Volume]:
    """List what the view shows at one time."""
    layers, scene = layout.layers, layout.panels[-1].scene
    image, *others = list_sources(layout, whole)
    own = time % layers.image.time_count
    channels = zip(select_channels(layers.image, layout.settings), scene.channels, strict=True)
    volumes = [source.select(own, n, each.window) for n, each in channels for source in image]
    for overlay, sources in zip(layers.overlays, others, strict=False):
        if (found := overlay.find_time(layers.clock, time)) is not None:
            volumes += [source.select(found, 0, overlay.style.window) for source in sources]
    if layers.labels:
        found = own % layers.labels.time_count
        volumes += [source.select(found, 0, Palette.window) for source in others[-1]]
    return volumes


def list_shape_parts(layer: ShapeLayer) -> Iterator[tuple[str, Callable[[], Item]]]:
    """Yield the name of each part of a shape's texels, and a function that packs it."""
    texels = layer.hierarchy.texels

    def pack(name: str, start: int) -> Item:
        data = texels[start : start + TEXELS_IN_PART].tobytes()
        return Item({"name": name}, zlib_ng.compress(data, _COMPRESSION_LEVEL))

    for number, start in enumerate(range(0, len(texels), TEXELS_IN_PART)):
        name = f"{layer.token}/{number}"
        yield name, partial(pack, name, start)


def _pack_labels(voxels: NDArray[Any]) -> Item:
    """A code is a position in the list of the brick's labels, which follows the codes."""
    if not is_whole(voxels):
        raise ValueError(describe_fractions("labels"))
    labels, codes = np.unique(np.nan_to_num(voxels).astype("<i8"), return_inverse=True)
    return _pack_codes(codes, {"is_labels": True}, labels.tobytes())


def _pack_values(voxels: NDArray[Any], window: Window) -> Item:
    """A code stands for ``offset + code * scale``. Whole numbers stay exact if they fit."""
    low, high = float(voxels.min()), float(voxels.max())
    if high - low <= _MAX_CODE and max(-low, high) < 2**53 and is_whole(voxels):
        codes = np.subtract(voxels, low, dtype=np.float64)
        return _pack_codes(codes, {"offset": low, "scale": 1, "is_exact": True})
    codes, encoding = encode(voxels, window, norm16=True)
    header: dict[str, Any] = {"offset": encoding.offset, "scale": encoding.scale / _MAX_CODE}
    if encoding.only_for is not None:
        margin = CLIP_MARGIN * window.width
        header["clipped"] = [window.low - margin, window.high + margin]
    return _pack_codes(codes, header | {"has_nan": encoding.has_nan})


def _pack_codes(codes: NDArray[Any], header: dict[str, Any], tail: bytes = b"") -> Item:
    top = int(codes.max())
    dtype = np.min_scalar_type(top).newbyteorder("<")
    differences = np.diff(codes.astype(dtype).ravel(), prepend=np.zeros(1, dtype))
    planes = differences.view(np.uint8).reshape(-1, dtype.itemsize).T
    data = zlib_ng.compress(planes.tobytes() + tail, _COMPRESSION_LEVEL)
    return Item(header | {"top": top, "width": dtype.itemsize}, data)


def make_packet(message: dict[str, Any], items: Sequence[Item] = ()) -> bytes:
    headers = [header | {"bytes": len(data)} for header, data in items]
    text = json.dumps(message | {"items": headers}, allow_nan=False, default=_to_list).encode()
    return b"".join([len(text).to_bytes(4, "little"), text, *(data for _, data in items)])


def _to_list(value: Any) -> Any:
    return value.tolist()
