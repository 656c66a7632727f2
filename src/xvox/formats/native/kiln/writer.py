"""Write bricks that Kiln's viewer can stream.

A brick's border comes from its neighbours, so the levels first go to a scratch Zarr store in one
pass over the source. Tasks then cut blocks of bricks from it, which are joined into a file a level.
"""

import datetime
import itertools
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from dask.delayed import delayed
from numpy.typing import NDArray
from zlib_ng import zlib_ng

from xvox.containers.compression import GZIP_WBITS
from xvox.containers.zarr.source import ZarrSource
from xvox.errors import warn
from xvox.formats import extension
from xvox.formats.microscopy.ome_zarr.omero import get_stated_windows
from xvox.formats.native.kiln import reader
from xvox.formats.native.kiln.reader import DTYPES, HEADER, KILN_DTYPES, BrickNumber
from xvox.formats.pyramid_writer import PyramidWriter, get_stored_dtype
from xvox.formats.writing import SaveOptions, ValueStats, measure_tilt
from xvox.geometry.window import Padding, Window
from xvox.model.meaning import get_padding
from xvox.model.properties import get_grid
from xvox.multiscale.chunks import BORDER, BRICK, PADDED, count_bricks, split_shape
from xvox.multiscale.downsample import halve_block
from xvox.multiscale.source import VoxelSource
from xvox.multiscale.tasks import run_tasks
from xvox.storage.target import Target

_MAX_BRICKS = 1_250_000  # This keeps the finest index under the reader's size limit.
_GZIP_LEVEL = 6
_SIZES = {"brickSize": BRICK, "physicalSize": PADDED}


@dataclass(frozen=True, eq=False)
class _Packer:
    """Pack one level's bricks. Coarse ones are cut from the finer level, whose edge they repeat."""

    source: VoxelSource
    lod: int
    counts: tuple[int, ...]
    method: str
    scratch: Target
    padding: Padding

    @property
    def span(self) -> int:
        """The number of bricks along a block's edge."""
        return 2 if self.lod else 4

    def list_blocks(self) -> list[list[range]]:
        """Return each block as its brick numbers along each axis."""
        boxes = split_shape(self.counts, (self.span,) * 3)
        return [[range(cut.start, cut.stop) for cut in box] for box in boxes]

    def name_block_file(self, brick: BrickNumber) -> str:
        return "_".join(map(str, (self.lod, *(n // self.span for n in brick))))

    def __call__(self, block: list[range]) -> dict[BrickNumber, dict[str, Any]]:
        """Write the block's file, and return index entries with offsets in it."""
        values = self._read_block(block)
        entries, payloads = {}, []
        offset = 0
        for number in itertools.product(*block):
            starts = (n % self.span * BRICK for n in number)
            cuts = tuple(slice(start, start + PADDED) for start in starts)
            brick = np.ascontiguousarray(values[cuts], values.dtype.newbyteorder("<"))
            payloads.append(zlib_ng.compress(brick.data.cast("B"), _GZIP_LEVEL, GZIP_WBITS))
            core = brick[(slice(BORDER, -BORDER),) * 3]
            entries[number] = {"offset": offset, "size": len(payloads[-1]), **_measure_brick(core)}
            offset += len(payloads[-1])
        self.scratch.put(self.name_block_file(min(entries)), *payloads)
        return entries

    def _read_block(self, block: list[range]) -> NDArray[Any]:
        factor = 2 if self.lod else 1
        box, margins = [], []
        for along, size in zip(block, self.source.shape, strict=True):
            start = (along.start * BRICK - BORDER) * factor
            stop = (along.stop * BRICK + BORDER) * factor
            box.append(slice(max(start, 0), min(stop, size)))
            margins.append((max(-start, 0), max(stop - size, 0)))
        values = np.pad(self.source.read(tuple(box)), margins, "edge")
        return halve_block(values, (2, 2, 2), self.method, self.padding) if self.lod else values


def _measure_brick(core: NDArray[Any]) -> dict[str, Any]:
    if core.dtype.kind != "f":
        rounded = (2 * int(core.sum(dtype=np.int64)) + core.size) // (2 * core.size)
        return {"min": int(core.min()), "max": int(core.max()), "avg": rounded}
    if not np.isfinite(core).all():
        return dict.fromkeys(("min", "max", "avg"))
    mean = float(core.mean(dtype=float))
    return {"min": float(core.min()), "max": float(core.max()), "avg": mean}


def write(array: xr.DataArray, target: Target, options: SaveOptions) -> None:
    array = _select_volume(array)
    shapes = [array.shape]
    while max(shapes[-1]) > BRICK:
        shapes.append(tuple(-(-size // 2) for size in shapes[-1]))
    header = _make_header(array, shapes, options.path.name)
    levels, bricks = target.scratch("levels"), target.scratch("bricks")
    halvings = [(2, 2, 2)] * max(len(shapes) - 2, 0)
    pyramid = PyramidWriter(levels, 3, "zyx", halvings, options.progress, "mean-up")
    [stated] = get_stated_windows(array, 1)
    stats = ValueStats.from_array(array, None, target.scratch("stats"))
    method = pyramid.write(array, options.downsample, "Reading", stats if stated else None)
    method = method.replace("mean", pyramid.mean)
    if stated:
        ends = stats.complete(0, stated)
        for key, low, high in (("window", "start", "end"), ("range", "min", "max")):
            window = Window.between(ends[low], ends[high])
            header[extension.KEY][key] = [window.center, window.width]
    packers, tasks = [], []
    for lod, shape in enumerate(shapes):
        parent = ZarrSource(levels.location.child(str(max(lod - 1, 0))), 3)
        packers.append(
            _Packer(parent, lod, count_bricks(shape), method, bricks, get_padding(array))
        )
        pack = delayed(packers[-1], name=f"xvox-packer-{lod}-{bricks.location}")
        tasks.append([pack(block) for block in packers[-1].list_blocks()])
    entries = run_tasks(tasks, "Writing bricks", options.progress)
    levels.remove()
    for packer, level, parts in zip(packers, header["levels"], entries, strict=True):
        joined = target.make_temporary_path()
        index = _join_blocks(packer, parts, joined)
        target.put_file(level["binFile"], joined)
        target.put(level["indexFile"], _to_json(index))
    # The header comes last, so that an interrupted write leaves nothing that opens.
    target.put(HEADER, _to_json(header))
    target.commit()


def _select_volume(array: xr.DataArray) -> xr.DataArray:
    get_grid(array)  # This raises a helpful error for an array with poses.
    if several := [dim for dim in array.dims[:-3] if array.sizes[dim] > 1]:
        raise ValueError(
            f"Bricks hold one volume. Select one first, as in isel({several[0]}=0), or with "
            f"xvox convert --select {several[0]}=0."
        )
    dtype = get_stored_dtype(array.dtype).name
    if dtype not in DTYPES:
        raise TypeError(f"Bricks hold {', '.join(DTYPES)}, not {dtype}. Convert it with astype.")
    if dtype not in KILN_DTYPES:
        warn(f"Kiln cannot read {dtype} bricks; xvox can. For Kiln, convert to uint8 or uint16.")
    if math.prod(count_bricks(array.shape[-3:])) > _MAX_BRICKS:
        raise ValueError(f"This is over the limit of {_MAX_BRICKS} bricks. Use OME-Zarr.")
    return array.isel(dict.fromkeys(array.dims[:-3], 0))


def _make_header(array: xr.DataArray, shapes: list[tuple[int, ...]], name: str) -> dict[str, Any]:
    if ".zarr" in name:
        warn(f"Kiln's viewer takes a URL with '.zarr' for OME-Zarr. Rename {name} for it.")
    if degrees := measure_tilt(get_grid(array)):
        warn(
            f"Kiln will see this image without its tilt or shear of {degrees:.2g} degrees; xvox "
            'keeps it. OME-Zarr can state it, with version="0.6" (--ome-version 0.6).'
        )
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
    spacing = get_grid(array).spacing[::-1].tolist()
    header = {
        "name": name,
        "originalDimensions": list(array.shape[::-1]),
        "voxelSpacing": [int(step) if step.is_integer() else step for step in spacing],
        **_SIZES,
        "maxLod": len(shapes) - 1,
        "levels": [
            {
                "lod": lod,
                "dimensions": shape[::-1],
                "bricks": count_bricks(shape[::-1]),
                "brickCount": math.prod(count_bricks(shape)),
                "binFile": f"lod{lod}.bin",
                "indexFile": f"lod{lod}_index.json",
            }
            for lod, shape in enumerate(shapes)
        ],
        "format": get_stored_dtype(array.dtype).name,
        "packed": True,
        "compressed": True,
        "createdAt": now.replace("+00:00", "Z"),
    }
    return header | {extension.KEY: extension.describe(array, reader.get_geometry(header))}


def _join_blocks(
    packer: _Packer, parts: list[dict[BrickNumber, dict[str, Any]]], path: Path
) -> dict[str, Any]:
    """Copy the bricks from their blocks' files into one, x fastest, and return its index."""
    found = {number: entry for part in parts for number, entry in part.items()}
    entries = {}
    with path.open("wb") as joined:
        for name, numbers in itertools.groupby(np.ndindex(*packer.counts), packer.name_block_file):
            with packer.scratch.location.child(name).open() as file:
                for number in numbers:
                    file.seek((entry := found[number])["offset"])
                    entries[reader.format_key(number)] = entry | {"offset": joined.tell()}
                    joined.write(file.read(entry["size"]))
                was_last = not file.read(1)
            if was_last:
                packer.scratch.remove(name)
        return {
            "lod": packer.lod,
            **_SIZES,
            "bricks": packer.counts[::-1],
            "totalBricks": len(entries),
            "totalBytes": joined.tell(),
            "compressed": True,
            "entries": entries,
        }


def _to_json(document: dict[str, Any]) -> bytes:
    return json.dumps(document, indent=2).encode()
