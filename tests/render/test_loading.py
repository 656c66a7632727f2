"""Which bricks are loaded, and how much a view holds on to."""

import numpy as np
import pytest
from aiohttp import web
from numpy.testing import assert_allclose, assert_array_equal

import xvox
from support import terabytes
from support.volumes import volume
from xvox.render.atlas import Atlas
from xvox.viewer.renderer_pool import MAX_ATLASES

PLAIN = {"annotations": False, "shading": False}


@pytest.mark.slow
def test_bricks_behind_an_opaque_shell_are_not_fetched(server):
    """1024³ voxels, so 4096 bricks, of which all are in view and none is empty."""
    edge, fetched = 1024, set()

    def shell(request):
        level, *rest = request.path.split("/")[2:]
        if len(rest) != 4:
            return terabytes.answer(request, edge)
        if level == "0":
            fetched.add(tuple(rest))
        spans = ((np.arange(64) + 64 * int(n) + 0.5) * 2 ** int(level) for n in rest[1:])
        k, j, i = (np.minimum(span, edge - span) < 32 for span in np.ix_(*spans))
        return web.Response(body=np.where(k | j | i, 250, 120).astype(np.uint8).tobytes())

    server.fault = shell
    camera = xvox.Camera((511.5, 3000, 511.5), (511.5,) * 3, (1, 0, 0), height=edge)
    options = {"window": (128, 256), "opacity": [(0, 0), (0.5, 0.01), (0.9, 0.9)], "level": 0}
    view = xvox.open(f"{server.url}/a.zarr").vox.render(
        camera=camera, size=(128, 128), **PLAIN | options
    )
    assert view.snapshot()[..., 0].min() > 240
    assert (view.stats["levels_drawn"], view.stats["limited_by_memory"]) == ([0], False)
    # A brick's ghost border takes the chunks around it too.
    assert 256 <= len(fetched) <= 0.2 * 4096


@pytest.mark.slow
@pytest.mark.parametrize("slots", [1, 2, 5, 12])
def test_a_full_atlas_gives_no_holes_and_does_not_thrash(slots):
    fog = volume(np.full((150, 150, 150), 200, np.uint8))
    options = {"window": (127.5, 255), "size": (300, 300), "camera": "left", **PLAIN}
    view = fog.vox.render("mean", memory=slots * 584000, **options)
    picture = view.snapshot()
    assert view.stats["limited_by_memory"]
    assert_array_equal(picture, fog.vox.render("mean", **options).snapshot())
    view.update(background="black")
    view.snapshot()
    assert view.stats["loaded_bricks"] <= slots


def test_the_page_table_follows_the_view_and_not_the_volume():
    sizes = []
    for edge in (256, 2**16):
        view = xvox.phantom(edge).vox.render(size=(96, 96), memory="16MiB", **PLAIN)
        assert view.snapshot().std() > 10
        sizes.append(view.stats["page_table_entries"])
    assert sizes[0] == sizes[1] <= 64


@pytest.mark.slow
def test_a_volume_longer_than_any_texture_is_drawn_to_its_end():
    rod = np.zeros((2, 2, 20000), np.uint8)
    rod[..., -8:] = np.arange(8) * 30
    camera = xvox.Camera((0.5, -9, 19995.5), (0.5, 0, 19995.5), (1, 0, 0), height=1)
    view = volume(rod).vox.render("mip", camera=camera, size=(8, 1), window=(127.5, 255), **PLAIN)
    assert_array_equal(view.snapshot()[0, :, 0], np.arange(8) * 30)


@pytest.mark.slow
def test_fifty_views_that_are_all_kept_hold_a_few_atlases_and_still_draw():
    da, views = xvox.phantom(16).compute(), []
    for _ in range(50):
        views.append(da.vox.render(size=(24, 24)))
        views[-1].snapshot()
    assert sum(view.stats["atlas_bytes"] > 0 for view in views) == MAX_ATLASES
    assert_array_equal(views[0].snapshot(), views[-1].snapshot())


@pytest.mark.slow
def test_terabytes_show_a_first_picture_within_eight_round_trips(server):
    server.fault, trips = terabytes.in_rounds()
    view = xvox.open(f"{server.url}/huge.zarr").vox.render(size=(256, 256))
    assert terabytes.first_picture(view).std() > 5
    assert max(trips) <= 8
    view.close()


@pytest.mark.slow
def test_the_atlas_starts_small_and_keeps_its_bricks_as_it_grows(tmp_path, monkeypatch):
    head = xvox.phantom(256).compute()
    head.vox.save(tmp_path / "a.zarr")
    sizes, allocate = [], Atlas._allocate
    monkeypatch.setattr(Atlas, "_allocate", lambda it, n: sizes.append(n) or allocate(it, n))
    options = PLAIN | {"size": (96, 96), "window": (1000, 2000), "camera": "left"}
    view = xvox.open(tmp_path / "a.zarr").vox.render(level=1, **options)
    coarse = view.snapshot()
    assert np.prod(sizes, axis=1).tolist() == [9]
    view.update(level=0)
    assert_allclose(view.snapshot(), head.vox.render(level=0, **options).snapshot(), atol=1)
    assert np.prod(sizes[1]) == view.stats["atlas_slots"] >= 73
    loaded = view.stats["loaded_bricks"]
    view.update(level=1)
    assert_allclose(view.snapshot(), coarse, atol=1)
    assert view.stats["loaded_bricks"] == loaded
