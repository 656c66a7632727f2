"""Measure the time from `open` to a picture, locally (against VTK) and over a slow link."""

import asyncio
import collections
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import renderers
import samples
from scene import Scene
from table import Row, SoloRow
from timing import in_new_process, median_costs

LATENCY, BYTES_A_SECOND = 0.05, 100e6 / 8
# Imports are not timed. `with_xvox` needs this test helper, which also brings in aiohttp.
OUR_MODULES = (*samples.XVOX_VIEWER, "support.terabytes")


def head(values=None):
    values = np.broadcast_to(0, (samples.EDGE,) * 3) if values is None else values
    return Scene(values, (1, 1, 1), (0, 3000), ((0, 0), (600, 0), (3000, 0.3)), height=samples.EDGE)


def with_xvox(source, settled):
    import xvox
    from support.terabytes import first_picture

    view = renderers.xvox_view(head(), xvox.open(source))
    return (view.snapshot() if settled else first_picture(view))[..., 0]


def with_vtk(source):
    import tensorstore

    store = tensorstore.open({"driver": "zarr3", "kvstore": f"file://{source}/0"}).result()
    return renderers.with_vtk_cpu(head(store.read().result()))(0)


def local(store):
    theirs = ("tensorstore", "vtkmodules.util.numpy_support", *renderers.VTK_MODULES)
    jobs = {
        "first": (OUR_MODULES, with_xvox, store, False),
        "settled": (OUR_MODULES, with_xvox, store, True),
        "vtk": (theirs, with_vtk, store),
    }
    first, settled, vtk = median_costs(jobs, rounds=3).values()
    assert first.result.std() > 10
    assert renderers.difference(settled.result, vtk.result) < 3
    work, peer = "`open` to the first picture", "tensorstore and VTK's CPU ray caster"
    yield Row(work, peer, first.seconds, vtk.seconds, target=4)
    yield Row(
        "Memory added up to the first picture", peer, first.adds, vtk.adds, target=4, unit="MiB"
    )
    yield Row("`open` to the picture at full detail", peer, settled.seconds, vtk.seconds, target=1)
    work = "Memory added up to full detail"
    yield Row(work, peer, settled.adds, vtk.adds, target=1 / 1.25, unit="MiB")


class Link:
    """Simulate a slow link: delay each response, and send one at a time at the link's speed."""

    def __init__(self, root):
        self.root, self.free_at, self.sent = root, 0.0, collections.Counter()

    async def __call__(self, request):
        if (file := self.root / request.match_info["path"]).is_file():
            span = range(file.stat().st_size)[request.http_range]
            self.sent[file, span] += 1
            start = max(self.free_at, time.monotonic() + LATENCY)
            self.free_at = start + len(span) / BYTES_A_SECOND
            await asyncio.sleep(self.free_at - time.monotonic())
        else:
            await asyncio.sleep(LATENCY)

    def total_bytes(self):
        # Ignore metadata, which xvox refetches after reads to detect a replaced store.
        chunks = {key: count for key, count in self.sent.items() if key[0].suffix != ".json"}
        for file in {file for file, _ in chunks}:
            spans = sorted((span.start, span.stop) for path, span in self.sent if path == file)
            assert (np.diff(np.ravel(spans)) >= 0).all(), f"a part of {file} was fetched twice"
        assert set(chunks.values()) == {1}, "a chunk was fetched twice"
        return sum(len(span) for _, span in self.sent)


def remote(store):
    from support import terabytes
    from support.servers import RangeServer

    with RangeServer(store.parent) as server:
        runs = []
        for _ in range(3):
            server.fault = link = Link(store.parent)
            job = (OUR_MODULES, with_xvox, f"{server.url}/{store.name}", True)
            cost = median_costs({"": job}, rounds=1)[""]
            runs.append((cost.seconds, link.total_bytes() / BYTES_A_SECOND))
        assert np.array_equal(cost.result, in_new_process(with_xvox, store, True))
        seconds, at_link_speed = map(statistics.median, zip(*runs, strict=True))
        peer = f"transferring the same {at_link_speed * BYTES_A_SECOND / 1e6:.0f} MB at link speed"
        yield Row("Full detail over a slow link", peer, seconds, at_link_speed, target=1 / 1.1)
        server.fault, trips = terabytes.in_rounds()
        in_new_process(with_xvox, f"{server.url}/huge.zarr", False)
        work = "Sequential round trips to the first picture of a 4 TB store"
        yield SoloRow(work, max(trips), limit=8, unit="")


def rows():
    with tempfile.TemporaryDirectory() as folder:
        store = samples.pyramid(Path(folder, "head.ome.zarr"))
        yield from local(store)
        yield from remote(store)
