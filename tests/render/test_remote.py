"""What a view asks of a server, and what it shows when the server fails."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from aiohttp import web
from numpy.testing import assert_allclose, assert_array_equal

import xvox
from support.servers import until_dropped, wait_until
from support.volumes import block_means, volume, write_ome_zarr
from xvox.render.raycast import Marcher

PLAIN = {"size": (200, 200), "annotations": False, "shading": False, "window": (1000, 2000)}


def looking_at(k, j, i, height):
    return xvox.Camera((k, j + 1000, i), (k, j, i), (1, 0, 0), height=height)


def pyramid(path, values, chunks=(64, 64, 64)):
    levels = [(values, (1, 1, 1), None)]
    while max(values.shape) > 64:
        even = np.pad(values, [(0, size % 2) for size in values.shape], "edge")
        values, factor = np.rint(block_means(even)).astype(values.dtype), 2 ** len(levels)
        levels.append((values, (factor,) * 3, ((factor - 1) / 2,) * 3))
    return write_ome_zarr(path, levels, chunks=chunks)


@pytest.fixture(scope="module")
def values():
    return xvox.phantom(128).values + 1


@pytest.mark.slow
@pytest.mark.parametrize("chunks", [(64, 64, 64), (1, 128, 128), (50, 17, 90), (128, 128, 128)])
def test_no_chunk_is_fetched_twice_whatever_its_shape(values, server, chunks):
    pyramid(server.root / "a.zarr", values, chunks)
    view = xvox.open(f"{server.url}/a.zarr").vox.render(**PLAIN)
    assert_array_equal(
        view.snapshot(), volume(values, orientation=None).vox.render(**PLAIN).snapshot()
    )
    assert len(server.chunks) == len(set(server.chunks))
    assert len(server.requests) == view.stats["requests"]
    assert view.stats["total_bytes"] > 0 < view.stats["throughput"]


@pytest.mark.slow
def test_coarse_bricks_come_first_and_then_near_ones(server):
    pyramid(server.root / "a.zarr", np.full((32, 4096, 32), 900, "u2"))
    da = xvox.open(f"{server.url}/a.zarr")
    server.requests.clear()
    da.vox.render(
        **PLAIN, camera=looking_at(16, 4096, 16, 40), opacity=[(0, 0), (1, 1e-4)]
    ).snapshot()
    # Sixteen are under way at a time, so only the trend is certain.
    levels, rows = np.array([(p.split("/")[2][1:], p.split("/")[5]) for p in server.chunks], int).T
    assert (levels[:32] > 0).all()
    assert (levels[-32:] == 0).all()
    assert np.corrcoef(rows[levels == 0], np.arange(64))[0, 1] < -0.8


@pytest.mark.slow
@pytest.mark.parametrize("memory", ["512MiB", "60MiB"])
def test_rays_are_cast_while_bricks_load_and_the_picture_waits_for_all(server, monkeypatch, memory):
    rod = np.random.default_rng(0).integers(800, 1000, (8, 4096, 8), "u2")
    store = pyramid(server.root / "a.zarr", rod)
    options = PLAIN | {"camera": looking_at(4, 4096, 4, 40), "opacity": [(0, 0), (1, 1e-3)]}
    expected = xvox.open(store).vox.render(memory=memory, **options).snapshot()
    view = xvox.open(f"{server.url}/a.zarr").vox.render(memory=memory, **options)
    loading, trace = [], Marcher.trace

    def count_and_trace(*arguments):
        loading.append(view.stats["loading_bricks"])
        return trace(*arguments)

    monkeypatch.setattr(Marcher, "trace", count_and_trace)
    server.fault = lambda request: asyncio.sleep(0.02)
    assert_array_equal(view.snapshot(), expected)
    assert max(loading) > 0 == loading[-1]
    assert len(server.chunks) == len(set(server.chunks))
    assert view.stats["limited_by_memory"] == (memory == "60MiB")
    if not view.stats["limited_by_memory"]:
        loading.clear()
        view.update(window=(1000, 1900))
        view.snapshot()
        assert loading == [0]


def test_requests_for_a_view_that_is_left_are_broken_off(server):
    pyramid(server.root / "a.zarr", np.full((32, 32, 1024), 900, "u2"))
    waiting, dropped = set(), set()

    async def never(request):
        waiting.add(request.path)
        response = await until_dropped(request)
        dropped.add(request.path)
        return response

    def at_the_start(request):
        return "/s0/c/" in request.path and int(request.path.rpartition("/")[2]) < 4

    server.fault = lambda request: never(request) if at_the_start(request) else None
    da = xvox.open(f"{server.url}/a.zarr", storage_options={"timeout": 600})
    view = da.vox.render(**PLAIN, camera=looking_at(16, 16, 32, 40))
    with ThreadPoolExecutor(1) as thread:
        picture = thread.submit(view.snapshot)
        wait_until(lambda: waiting)
        view.update(camera=looking_at(16, 16, 900, 40))
        assert picture.result(60)[100, 100, 0] > 0
    wait_until(lambda: dropped == waiting)
    assert (view.stats["levels_drawn"], view.stats["failed_bricks"]) == ([0], 0)


def test_after_a_failure_the_coarser_data_stays_and_the_picture_says_so(values, server):
    store = pyramid(server.root / "a.zarr", values)
    server.fault = lambda request: web.Response(status=500) if "s0/c" in request.path else None
    da = xvox.open(f"{server.url}/a.zarr", storage_options={"retries": 0})
    options = PLAIN | {"camera": looking_at(64, 64, 64, 140)}
    view = da.vox.render("mip", **options)
    with pytest.warns(xvox.XvoxWarning, match="HTTP 500"):
        picture = view.snapshot()
    coarse = xvox.open(store, level=1).vox.render("mip", **options).snapshot()
    assert_allclose(picture, coarse, atol=1)
    assert (view.stats["levels_drawn"], view.stats["failed_bricks"]) == ([1], 8)
    assert "HTTP 500" in view.stats["errors"][0]
    view.update(annotations=True)
    with pytest.warns(xvox.XvoxWarning):
        noted = view.snapshot()
    server.fault = lambda request: None
    assert (noted != view.snapshot())[:40, :20].any()
    assert (view.stats["levels_drawn"], view.stats["errors"]) == ([0], [])


def test_a_failure_behind_an_opaque_surface_spoils_nothing(server):
    pyramid(server.root / "a.zarr", np.full((64, 256, 64), 2000, "u2"))
    far = "s0/c/0/0/0"
    server.fault = lambda request: web.Response(status=500) if far in request.path else None
    da = xvox.open(f"{server.url}/a.zarr", storage_options={"retries": 0})
    options = PLAIN | {"camera": looking_at(32, 128, 32, 80), "opacity": [(0, 0), (1, 1)]}
    view = da.vox.render(**options)
    assert_array_equal(view.snapshot()[100, 100], 255)
    assert any(far in path for path in server.requests)
    assert (view.stats["failed_bricks"], view.stats["errors"]) == (0, [])


@pytest.mark.slow
def test_a_server_that_is_down_is_not_asked_for_every_brick(server):
    pyramid(server.root / "a.zarr", np.full((32, 1024, 1024), 900, "u2"))
    server.fault = lambda request: web.Response(status=500) if "s0/c" in request.path else None
    da = xvox.open(f"{server.url}/a.zarr", storage_options={"retries": 0})
    with pytest.warns(xvox.XvoxWarning, match="HTTP 500"):
        da.vox.render(**PLAIN | {"size": (1400, 1400)}).snapshot()
    assert 0 < sum("s0/c" in path for path in server.requests) < 64


def test_without_even_the_coarsest_level_it_is_an_error(values, server):
    pyramid(server.root / "a.zarr", values)
    da = xvox.open(f"{server.url}/a.zarr", storage_options={"retries": 0})
    server.fault = lambda request: web.Response(status=500)
    with pytest.raises(OSError, match="HTTP 500"):
        da.vox.render(**PLAIN).snapshot()


def bricks_fetched(server):
    entries = json.loads((server.root / "a/lod0_index.json").read_text())["entries"]
    names = {
        f"bytes={e['offset']}-{e['offset'] + e['size'] - 1}": key for key, e in entries.items()
    }
    return sorted(names[span] for path, span in server.ranges if path.endswith("lod0.bin"))


@pytest.mark.slow
@pytest.mark.parametrize("cut", [np.s_[:, :, :], np.s_[5:, ::-1, 30:250]])
@pytest.mark.parametrize("mode", ["dvr", "mip"])
def test_constant_and_invisible_bricks_cost_no_request_and_change_nothing(server, mode, cut):
    # Along x: constant, bright, dim, dim.
    noise = np.random.default_rng(0).integers(0, 400, (40, 40, 256), dtype="u2")
    values = noise + np.repeat([0, 1500, 0, 0], 64).astype("u2")
    values[..., :64] = 20
    volume(values).vox.save(server.root / "a", "bricks")
    options = PLAIN | {"size": (400, 400), "window": (1250, 1500), "camera": "anterior"}
    remote = xvox.open(f"{server.url}/a")[cut].vox.render(mode, **options)
    local = volume(values)[cut].vox.render(mode, **options)
    assert_allclose(remote.snapshot(), local.snapshot(), atol=1)
    assert bricks_fetched(server) == ["1/0/0"]
    for view in (remote, local):
        view.update(window=(300, 600))
    assert_allclose(remote.snapshot(), local.snapshot(), atol=1)
    assert bricks_fetched(server) == ["1/0/0", "2/0/0", "3/0/0"]


def test_what_shows_only_between_two_invisible_bricks_is_drawn(server):
    noise = np.random.default_rng(0).integers(0, 400, (40, 40, 128), dtype="u2")
    values = noise + np.repeat([0, 1600], 64).astype("u2")
    volume(values).vox.save(server.root / "a", "bricks")
    band = {"opacity": [(0.3, 0), (0.5, 0.9), (0.7, 0)], "size": (400, 400)}
    expected = volume(values).vox.render(**PLAIN | band).snapshot()
    assert expected[..., 0].max() > 50
    assert_allclose(
        xvox.open(f"{server.url}/a").vox.render(**PLAIN | band).snapshot(), expected, atol=1
    )


def test_a_store_that_was_replaced_is_not_drawn(server):
    first, second = xvox.phantom(32).compute(), xvox.phantom(32).vox.reorient("LPS")
    first.vox.save(server.root / "a.zarr")
    opened = xvox.open(f"{server.url}/a.zarr")
    second.vox.save(server.root / "a.zarr", overwrite=True)
    with pytest.raises(OSError, match="open it again"):
        opened.vox.render(size=(32, 32)).snapshot()
