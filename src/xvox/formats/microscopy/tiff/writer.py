"""Write a tiled OME-TIFF, with its coarser levels in SubIFDs.

TIFF is written plane after plane, which would compute a lazy array's blocks many times. So the
voxels first go to a raw scratch file, and each level's pass leaves the next level in another.
"""

import contextlib
import itertools
import json
import math
import re
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np
import tifffile
import xarray as xr
from numpy.typing import NDArray
from tqdm import tqdm

from xvox.concurrency.pools import CORES
from xvox.containers.raw import open_raw
from xvox.containers.raw_sink import write_raw
from xvox.errors import require_extra, warn
from xvox.formats import extension
from xvox.formats.microscopy.tiff.ome import make_fingerprint
from xvox.formats.microscopy.tiff.ome_geometry import SYMBOLS
from xvox.formats.writing import (
    SaveOptions,
    choose_portable_dtype,
    measure_tilt,
    refuse_poses,
    to_ome_order,
)
from xvox.geometry.affines import VOXEL_DIMS, unit_columns
from xvox.geometry.units import DURATIONS, LENGTHS, to_short_name
from xvox.geometry.window import Padding
from xvox.model.assemble import to_canonical
from xvox.model.extra_coordinates import COLOR, choose_channel_colors, get_color_parts
from xvox.model.meaning import choose_downsampling, get_padding
from xvox.model.properties import find_uniform_step, get_grid, get_index
from xvox.multiscale.dask_array import StoredLevel, StoredPyramid, make_stored_array
from xvox.multiscale.downsample import halve_block
from xvox.orientation.vocabulary import nearest_world_axes
from xvox.storage.location import MAX_METADATA_BYTES, Location
from xvox.storage.target import Target

_SCHEMA = "http://www.openmicroscopy.org/Schemas/OME/2016-06"
_TYPES = {"f4": "float", "f8": "double", "c8": "complex", "c16": "double-complex"}
_CODECS = {"deflate": "zlib", "zlib": "zlib", "gzip": "zlib", "zstd": "zstd", "lzw": "lzw"}
_TILE, _TILE_STEP, _MAX_TILE = 256, 16, 2048
_MAX_PLANES = 2**18
_BUFFER_BYTES = 2**24
_RAW_HEADER = b"xvox raw"  # Without one, the first voxels could pass for gzip's signature.
_NOT_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def write(array: xr.DataArray, target: Target, options: SaveOptions) -> None:
    refuse_poses(array, "OME-TIFF")
    array = to_ome_order(array, "OME-TIFF")
    dtype = choose_portable_dtype(array.dtype, "OME-TIFF")
    if dtype.kind in "iu" and dtype.itemsize == 8:
        raise TypeError(f"OME-TIFF has no {dtype}. Convert the voxels with astype('uint32').")
    channel = next((dim for dim in array.dims[:-3] if dim != "time"), None)
    is_rgb = dtype == "u1" and channel is not None and get_color_parts(array, channel) == "RGB"
    stored = array.transpose(..., channel) if is_rgb else array
    *others, rows, columns = stored.shape[: -1 if is_rgb else None]
    if (planes := math.prod(others)) > _MAX_PLANES:
        raise ValueError(f"xvox saves {_MAX_PLANES} planes in OME-TIFF at most. Use OME-Zarr.")
    tile, codec = _choose_tile(options), _choose_codec(options)
    sizes = [(rows, columns)]
    while np.greater(sizes[-1], tile).any() and len(sizes) != options.levels:
        sizes.append((-(-sizes[-1][0] // 2), -(-sizes[-1][1] // 2)))
    description = _describe(array, dtype, channel, is_rgb)
    _warn_of_losses(array)

    write_raw(target, _RAW_HEADER, stored.data, dtype, options.progress)
    raw = target.staged.result.replace(target.make_temporary_path())
    method = options.downsample
    if method == "auto" and len(sizes) > 1:
        source = open_raw(Location.parse(raw), len(_RAW_HEADER), stored.shape, dtype)
        data = make_stored_array(StoredPyramid((StoredLevel(source, np.eye(4)),)))
        written = stored if array.dtype == bool else stored.copy(deep=False, data=data)
        method = choose_downsampling(to_canonical(written))
    total = planes * sum(rows for rows, _ in sizes)
    with (
        tifffile.TiffWriter(path := target.make_temporary_path(), bigtiff=True, ome=False) as tiff,
        tqdm(None, "Tiling", total, unit="row", disable=not options.progress) as bar,
    ):
        for number, size in enumerate(sizes):
            shape = (planes, *size, *(3,) * is_rgb)
            edges = np.minimum(tile, -(np.negative(size) // _TILE_STEP) * _TILE_STEP).tolist()
            level = _Level(shape, dtype, edges, method, get_padding(array))
            coarser = target.make_temporary_path() if number + 1 < len(sizes) else None
            first: dict[str, Any] = {"description": description, "subifds": len(sizes) - 1}
            tiles = level.cut_tiles(raw, coarser, bar)
            tiff.write(
                tiles,
                shape=shape,
                dtype=dtype,
                photometric="rgb" if is_rgb else "minisblack",
                tile=edges,
                compression=codec,
                compressionargs={"level": 1} if codec in ("zlib", "zstd") else None,
                metadata=None,
                software="xvox",
                maxworkers=CORES,
                buffersize=_BUFFER_BYTES,
                **({"subfiletype": 1} if number else first),
            )
            next(tiles, None)  # This closes its files.
            raw.unlink()
            raw = coarser or raw
    target.put_file("", path)
    target.commit()


@dataclass(frozen=True)
class _Level:
    """``shape`` is (planes, rows, columns), and then 3 for colour."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    tile: list[int]
    method: str
    padding: Padding

    def cut_tiles(self, raw: Path, coarser: Path | None, bar: Any) -> Iterator[NDArray[Any]]:
        """Yield the tiles, reading one row of them at a time, and write its half to ``coarser``."""
        planes, rows, *row = self.shape
        with raw.open("rb") as source, contextlib.ExitStack() as stack:
            sink = coarser and stack.enter_context(coarser.open("wb"))
            source.seek(len(_RAW_HEADER))
            if sink:
                sink.write(_RAW_HEADER)
            for _, top in itertools.product(range(planes), range(0, rows, self.tile[0])):
                count = min(self.tile[0], rows - top)
                data = source.read(count * math.prod(row) * self.dtype.itemsize)
                band = np.frombuffer(data, self.dtype).reshape(count, *row)
                if sink:
                    samples = np.moveaxis(np.atleast_3d(band), -1, 0)
                    half = halve_block(samples, (1, 2, 2), self.method, self.padding)
                    sink.write(np.moveaxis(half, 0, -1).tobytes())
                bar.update(count)
                for left in range(0, row[0], self.tile[1]):
                    yield band[:, left : left + self.tile[1]]


def _choose_tile(options: SaveOptions) -> tuple[int, ...]:
    tile = options.chunks[1:] if options.chunks else (_TILE, _TILE)
    if any(edge % _TILE_STEP or edge > _MAX_TILE for edge in tile):
        raise ValueError(
            f"The chunks of OME-TIFF are tiles, whose sizes along j and i must be multiples of "
            f"{_TILE_STEP} up to {_MAX_TILE}, not {tile}."
        )
    return tile


def _choose_codec(options: SaveOptions) -> str | None:
    name = options.compression or "deflate"
    if name not in (*_CODECS, "none"):
        raise ValueError(f"OME-TIFF has the compressions {[*_CODECS, 'none']}, not {name!r}.")
    if name in ("zstd", "lzw"):
        with require_extra("slides", f"A TIFF file with {name}"):
            import imagecodecs  # noqa: F401
    return _CODECS.get(name)


def _describe(array: xr.DataArray, dtype: np.dtype[Any], channel: Any, is_rgb: bool) -> bytes:
    """Return the OME-XML. It is ASCII, as TIFF requires."""
    root = Element("OME", xmlns=_SCHEMA, UUID=uuid.uuid4().urn, Creator="xvox")
    image = _add(root, "Image", ID="Image:0", Name="image" if array.name is None else array.name)
    dims = dict(zip("TCZYX", ("time", channel, *VOXEL_DIMS), strict=True))
    sizes = {f"Size{axis}": array.sizes.get(dim, 1) for axis, dim in dims.items()}
    kind = _TYPES.get(dtype.str[1:], dtype.name)
    pixels = _add(image, "Pixels", ID="Pixels:0", DimensionOrder="XYZCT", Type=kind, **sizes)
    if is_rgb:
        pixels.set("Interleaved", "true")
    channels = [{"SamplesPerPixel": 3}] if is_rgb else _describe_channels(array, channel)
    for number, keys in enumerate(channels):
        _add(pixels, "Channel", ID=f"Channel:0:{number}", **keys)
    counts = sizes["SizeT"], len(channels), sizes["SizeZ"]
    _add(pixels, "TiffData", IFD=0, PlaneCount=math.prod(counts))
    times, depths = _describe_times(array, pixels), _describe_depths(array, pixels)
    for t, c, z in itertools.product(*map(range, counts)):
        _add(pixels, "Plane", TheT=t, TheC=c, TheZ=z, **times[t], **depths[z])
    # A dimension of length 1 would otherwise be dropped on opening.
    kept = "T" * ("time" in array.dims) + "C" * (channel is not None and not is_rgb)
    ours = extension.describe(array, make_fingerprint(pixels)) | {"axes": kept}
    _add(image, "AnnotationRef", ID="Annotation:0")
    annotations = _add(root, "StructuredAnnotations")
    comment = _add(annotations, "CommentAnnotation", ID="Annotation:0", Namespace=extension.KEY)
    _add(comment, "Value").text = json.dumps(ours, allow_nan=False, separators=(",", ":"))
    text = b'<?xml version="1.0" encoding="UTF-8"?>' + tostring(root, "us-ascii")
    if len(text) > MAX_METADATA_BYTES:
        raise ValueError(
            f"The OME-XML would take over {MAX_METADATA_BYTES >> 20} MiB. Drop coordinates or "
            "attributes, or save as OME-Zarr."
        )
    return bytes(text)


def _add(parent: Element, tag: str, **keys: object) -> Element:
    return SubElement(parent, tag, {key: _NOT_XML.sub("?", str(keys[key])) for key in keys})


def _describe_channels(array: xr.DataArray, dim: Any) -> list[dict[str, Any]]:
    channels: list[dict[str, Any]] = [
        {"SamplesPerPixel": 1} for _ in range(array.sizes.get(dim, 1))
    ]
    named = "channel" if dim is None else dim
    names = array[named].values.ravel().tolist() if named in array.coords else []
    if len(names) == len(channels):
        for channel, name in zip(channels, names, strict=True):
            channel |= {"Name": name} if isinstance(name, str) else {}
    if COLOR in array.coords and set(array[COLOR].dims) <= {dim}:
        for channel, color in zip(channels, choose_channel_colors(array, dim), strict=True):
            channel["Color"] = int.from_bytes(bytes.fromhex(f"{color[1:]}FF"), signed=True)
    return channels


def _describe_times(array: xr.DataArray, pixels: Element) -> list[dict[str, Any]]:
    """Return each frame's keys. Times in no known unit are left out, since OME assumes seconds."""
    time = array.coords["time"] if "time" in array.dims else None
    if time is None or (unit := to_short_name(time.attrs["units"])) not in DURATIONS:
        return [{}] * array.sizes.get("time", 1)
    symbol = SYMBOLS.get(unit, unit)
    if time.size > 1 and (step := find_uniform_step(time.values)):
        pixels.attrib |= {"TimeIncrement": str(float(step)), "TimeIncrementUnit": symbol}
    return [{"DeltaT": start, "DeltaTUnit": symbol} for start in time.values.tolist()]


def _describe_depths(array: xr.DataArray, pixels: Element) -> list[dict[str, Any]]:
    """Return each plane's keys. Sizes in no known unit are left out, since OME assumes microns."""
    grid, unit = get_grid(array), to_short_name(get_index(array).frame.units or "")
    if unit not in LENGTHS:
        return [{}] * grid.shape[0]
    symbol = SYMBOLS.get(unit, unit)
    for axis, size in zip("ZYX", grid.spacing.tolist(), strict=True):
        pixels.attrib |= {f"PhysicalSize{axis}": str(size), f"PhysicalSize{axis}Unit": symbol}
    z, y, x = grid.index_to_world[:3, 3].tolist()
    step = math.copysign(grid.spacing[0], grid.index_to_world[0, 0])
    shared = {"PositionY": y, "PositionX": x} | {f"Position{axis}Unit": symbol for axis in "ZYX"}
    return [{"PositionZ": z + step * k, **shared} for k in range(grid.shape[0])]


def _warn_of_losses(array: xr.DataArray) -> None:
    grid, units = get_grid(array), get_index(array).frame.units
    columns, lost = unit_columns(grid.index_to_world), []
    rows = nearest_world_axes(columns)
    if degrees := measure_tilt(grid):
        lost.append(f"without its tilt of {degrees:.2g} degrees")
    if tuple(rows) != (0, 1, 2):
        lost.append("with its axes exchanged")
    if flips := [
        dim for n, dim in enumerate(VOXEL_DIMS) if columns[rows[n], n] < 0 < grid.shape[n] - 1
    ]:
        lost.append(f"mirrored along {' and '.join(flips)}")
    if units and to_short_name(units) not in LENGTHS:
        lost.append(f"without its sizes in {units!r}")
    if lost:
        warn(
            f"In OME-TIFF, other tools than xvox will see this image {', and '.join(lost)}. "
            'OME-Zarr with version="0.6" can state that.'
        )
