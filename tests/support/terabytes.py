"""A pyramid of 16384³ voxels whose chunks are made up on request. They are not compressed."""

import numpy as np
from aiohttp import web

from support.volumes import space_axes

EDGE, LEVELS, CHUNK = 16384, 9, 64


def values_at(level, k, j, i):
    return (20 * level + 40 + (k * 3 + j * 5 + i * 7) % 19).astype(np.uint8)


def answer(request):
    level, *rest = request.path.split("/")[2:]
    if level == "zarr.json":
        return web.json_response(_group())
    if rest == ["zarr.json"]:
        return web.json_response(_array(int(level)))
    if len(rest) != 4:
        return web.Response(status=404)
    spans = (np.arange(CHUNK, dtype="i4") + int(number) * CHUNK for number in rest[1:])
    return web.Response(body=values_at(int(level), *np.ix_(*spans)).tobytes())


def _group():
    datasets = [
        {
            "path": str(level),
            "coordinateTransformations": [
                {"type": "scale", "scale": [2**level] * 3},
                {"type": "translation", "translation": [(2**level - 1) / 2] * 3},
            ],
        }
        for level in range(LEVELS)
    ]
    ome = {"version": "0.5", "multiscales": [{"axes": space_axes(), "datasets": datasets}]}
    return {"zarr_format": 3, "node_type": "group", "attributes": {"ome": ome}}


def _array(level):
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": [EDGE >> level] * 3,
        "data_type": "uint8",
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [CHUNK] * 3}},
        "chunk_key_encoding": {"name": "default"},
        "fill_value": 0,
        "codecs": [{"name": "bytes"}],
    }
