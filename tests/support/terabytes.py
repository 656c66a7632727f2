"""A pyramid of 16384³ voxels whose chunks are made up on request. They are not compressed."""

import asyncio

import numpy as np
from aiohttp import web

from support.volumes import space_axes
from xvox.viewer.progressive import ProgressiveRenderer

EDGE, LEVELS, CHUNK = 16384, 9, 64


def values_at(level, k, j, i):
    return (20 * level + 40 + (k * 3 + j * 5 + i * 7) % 19).astype(np.uint8)


def answer(request, edge=EDGE):
    level, *rest = request.path.split("/")[2:]
    if level == "zarr.json":
        return web.json_response(_group(edge))
    if rest == ["zarr.json"]:
        return web.json_response(_array(int(level), edge))
    if len(rest) != 4:
        return web.Response(status=404)
    spans = (np.arange(CHUNK, dtype="i4") + int(number) * CHUNK for number in rest[1:])
    return web.Response(body=values_at(int(level), *np.ix_(*spans)).tobytes())


def in_rounds(latency=0.1):
    """A slow `answer`, and a list of the longest chain of round trips up to each reply."""
    trips = []

    async def slowly(request):
        before = max(trips, default=0)
        await asyncio.sleep(latency)
        trips.append(before + 1)
        return answer(request)

    return slowly, trips


def first_picture(view):
    """The first that a widget would show."""
    live = ProgressiveRenderer(view._model)
    while (picture := live.frame().picture) is None:
        pass
    return picture


def _group(edge):
    datasets = [
        {
            "path": str(level),
            "coordinateTransformations": [
                {"type": "scale", "scale": [2**level] * 3},
                {"type": "translation", "translation": [(2**level - 1) / 2] * 3},
            ],
        }
        for level in range((edge // CHUNK).bit_length())
    ]
    ome = {"version": "0.5", "multiscales": [{"axes": space_axes(), "datasets": datasets}]}
    return {"zarr_format": 3, "node_type": "group", "attributes": {"ome": ome}}


def _array(level, edge):
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": [edge >> level] * 3,
        "data_type": "uint8",
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [CHUNK] * 3}},
        "chunk_key_encoding": {"name": "default"},
        "fill_value": 0,
        "codecs": [{"name": "bytes"}],
    }
