"""Imitate GPU drivers that are slow, drop work, run out of memory, get lost or are forked."""

import math
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import wgpu
from numpy.testing import assert_array_equal
from wgpu.backends import wgpu_native as native

import xvox
from support.processes import python
from xvox.render import tiles as batches
from xvox.render.atlas import SLOT_BYTES, choose_slot_counts
from xvox.render.device import get_device
from xvox.viewer import renderer_pool
from xvox.viewer.session import Session

HEAD = xvox.phantom(32).compute()
PLAIN = {"size": (96, 96), "shading": False, "annotations": False}
SOLID, FOG = [(0, 1), (1, 1)], [(0, 0.001), (1, 0.01)]


def picture(samples=1, **options):
    with HEAD.vox.render(**PLAIN | options) as view:
        return view.snapshot(samples)


def camera(degrees=0, distance=900):
    turn = math.radians(degrees)
    eye = (0, distance * math.cos(turn), distance * math.sin(turn))
    return xvox.Camera(eye, (0, 0, 0), (1, 0, 0), height=300)


@pytest.fixture
def driver(monkeypatch):
    """A dispatch takes ``cost`` seconds a tile on a clock of its own, and runs ``runs(tiles)``."""
    driver = SimpleNamespace(cost=0.0, runs=lambda tiles: tiles, seconds=[], tiles=[])
    dispatch = native.GPUComputePassEncoder.dispatch_workgroups

    def dispatch_workgroups(encoder, tiles):
        driver.tiles.append(tiles)
        driver.seconds.append(tiles * driver.cost + 1e-4)
        dispatch(encoder, driver.runs(tiles))

    monkeypatch.setattr(native.GPUComputePassEncoder, "dispatch_workgroups", dispatch_workgroups)
    monkeypatch.setattr(batches, "time", SimpleNamespace(perf_counter=lambda: sum(driver.seconds)))
    return driver


def once(fault, at):
    """Return a ``runs`` that calls ``fault`` for the dispatch with this number."""
    calls = iter(range(10**6))
    return lambda tiles: fault(tiles) if next(calls) == at else tiles


@pytest.mark.slow
@pytest.mark.parametrize("samples", [1, 2])
def test_a_slow_device_gets_short_batches_and_draws_the_same(driver, samples):
    expected = picture(samples, size=(200, 200))
    driver.cost, driver.seconds = 0.03, []
    assert_array_equal(picture(samples, size=(200, 200)), expected)
    assert sum(driver.seconds) > 4
    assert max(driver.seconds) < 0.5


@pytest.mark.parametrize(
    "change",
    [
        {"opacity": FOG},
        {"window": (5000, 10)},
        {"mode": "mean"},
        {"clip": {"y": (None, 0)}},
        {"camera": camera(90)},
        {"camera": camera(distance=10)},
    ],
    ids=lambda change: next(iter(change)),
)
def test_batches_stay_short_after_a_change_that_makes_rays_dear(driver, change):
    with HEAD.vox.render(**PLAIN, opacity=SOLID, camera=camera()) as view:
        view.snapshot()
        view.snapshot()
        driver.cost, driver.seconds = 0.05, []
        view.update(**change)
        view.snapshot()
    assert sum(driver.seconds) > 2
    assert max(driver.seconds) < 1


def test_the_first_batches_sample_the_whole_picture():
    rows, batch_rows = np.arange(4096, dtype=np.uint32) // 64, []
    view = SimpleNamespace(outline=None)
    batches.BatchScheduler().run(rows, view, lambda batch, *_: batch_rows.append(batch) or True)
    assert set(batch_rows[0] // 8) == set(range(8))
    assert_array_equal(np.sort(np.concatenate(batch_rows)), rows)


def test_a_quick_frame_of_a_steady_turn_is_one_submission(driver):
    with HEAD.vox.render(**PLAIN, camera=camera()) as view:
        view.snapshot()
        driver.tiles = []
        for degrees in (7, 14, 21):
            view.update(camera=camera(degrees))
            view.snapshot()
    assert len(driver.tiles) == 3


@pytest.mark.parametrize(
    "runs",
    [
        once(lambda tiles: 0, at=0),
        once(lambda tiles: tiles - 1, at=1),
        lambda tiles: min(tiles, 5),
    ],
    ids=["first", "one tile", "watchdog"],
)
def test_dropped_tiles_are_drawn_again(driver, runs):
    expected = picture()
    driver.runs = runs
    assert_array_equal(picture(), expected)


def test_work_that_is_always_dropped_is_an_error_and_the_view_recovers(driver):
    with HEAD.vox.render(**PLAIN) as view:
        expected, runs = view.snapshot(), driver.runs
        driver.runs = lambda tiles: 0
        for draw in (lambda: view.pick(48, 48), view.snapshot):
            with pytest.raises(RuntimeError, match="dropped the work"):
                draw()
        driver.runs = runs
        assert_array_equal(view.snapshot(), expected)


@pytest.mark.parametrize("at", range(6))
def test_a_dropped_submission_does_not_show_the_last_frame(monkeypatch, at):
    expected, submit = picture(opacity=FOG, camera=camera(90)), native.GPUQueue.submit
    kept = once(lambda buffers: [], at)
    with HEAD.vox.render(**PLAIN, camera=camera()) as view:
        view.snapshot()
        monkeypatch.setattr(native.GPUQueue, "submit", lambda it, work: submit(it, kept(work)))
        view.update(opacity=FOG, camera=camera(90))
        assert_array_equal(view.snapshot(), expected)


def test_dropped_uploads_are_made_again(monkeypatch):
    expected, submit = picture(), native.GPUQueue.submit

    def resume(queue, work):
        monkeypatch.undo()
        submit(queue, work)

    for name in ("write_texture", "write_buffer"):
        monkeypatch.setattr(native.GPUQueue, name, lambda *_: None)
    monkeypatch.setattr(native.GPUQueue, "submit", resume)
    assert_array_equal(picture(), expected)


def lose(tiles=0):
    get_device().destroy()
    return tiles


@pytest.mark.slow
def test_views_outlive_a_lost_device(driver):
    with HEAD.vox.render(**PLAIN) as view, HEAD.vox.render(**PLAIN) as idle:
        expected, seen, first = view.snapshot(2), idle.pick(48, 48), get_device()
        assert seen is not None
        driver.runs = once(lose, at=2)  # in the middle of the jittered passes
        assert_array_equal(view.snapshot(2), expected)
        assert get_device() is not first
        assert_array_equal(idle.pick(48, 48).position, seen.position)
    expected = picture()
    lose()
    assert_array_equal(picture(), expected)


def test_a_device_that_is_always_lost_is_an_error(monkeypatch):
    write = native.GPUQueue.write_texture
    monkeypatch.setattr(native.GPUQueue, "write_texture", lambda *given: (lose(), write(*given)))
    with pytest.raises(RuntimeError, match=r"lost repeatedly.*driver"):
        picture()


@pytest.fixture
def memory(monkeypatch):
    """The device has ``room`` for so many 3-D textures, of which an atlas takes two."""
    renderer_pool._release_others(lambda: None)
    memory = SimpleNamespace(room=math.inf, held=set(), most=0)
    create, destroy = native.GPUDevice.create_texture, native.GPUTexture.destroy

    def create_texture(device, **options):
        if options.get("dimension") != "3d":
            return create(device, **options)
        if len(memory.held) >= memory.room:
            raise wgpu.GPUValidationError("Not enough memory left.")
        memory.held.add(texture := create(device, **options))
        memory.most = max(memory.most, len(memory.held))
        return texture

    monkeypatch.setattr(native.GPUDevice, "create_texture", create_texture)
    monkeypatch.setattr(
        native.GPUTexture, "destroy", lambda it: (memory.held.discard(it), destroy(it))
    )
    return memory


@pytest.mark.slow
@pytest.mark.parametrize(("most_bytes", "atlases"), [(2**30, 4), (2 * SLOT_BYTES, 2)])
def test_idle_atlases_go_before_a_new_one_is_made(memory, monkeypatch, most_bytes, atlases):
    monkeypatch.setattr(renderer_pool, "MAX_ATLAS_BYTES", most_bytes)
    views = [HEAD.vox.render(**PLAIN) for _ in range(6)]
    for view in views:
        view.pick(0, 0)
    assert memory.most == 2 * atlases
    assert views[-1].stats["atlas_bytes"] == SLOT_BYTES


@pytest.mark.parametrize("room", [2, 3])
def test_views_take_turns_on_a_device_with_room_for_one(memory, room):
    expected, memory.room = picture(), room
    with HEAD.vox.render(**PLAIN) as first, HEAD.vox.render(**PLAIN) as second:
        for view in (first, second, first):
            assert_array_equal(view.snapshot(), expected)
    assert not memory.held


def test_idle_atlases_go_when_a_picture_has_no_room(memory, monkeypatch):
    expected, create = picture(), native.GPUDevice.create_buffer

    def create_buffer(device, **options):
        if options["size"] > 96 * 96 and len(memory.held) > 2:
            raise wgpu.GPUOutOfMemoryError("")
        return create(device, **options)

    with HEAD.vox.render(**PLAIN) as idle, HEAD.vox.render(**PLAIN) as view:
        idle.snapshot()
        monkeypatch.setattr(native.GPUDevice, "create_buffer", create_buffer)
        assert_array_equal(view.snapshot(), expected)
        assert idle.stats["atlas_bytes"] == 0


def test_a_full_device_is_an_error_with_the_remedy_and_leaks_nothing(memory):
    memory.room = 1
    with pytest.raises(MemoryError, match="smaller memory="):
        picture()
    assert not memory.held


@pytest.mark.parametrize("slots", [1, 47, 57, 241, 920, 7919])
def test_the_atlas_is_compact_where_textures_may_be_long(slots):
    fitted = choose_slot_counts(slots, 2**40, 16384)
    filled = choose_slot_counts(10**9, slots * SLOT_BYTES, 16384)
    assert slots <= math.prod(fitted) <= 1.1 * slots
    assert 0.95 * slots <= math.prod(filled) <= slots
    assert max(*fitted, *filled) <= 2.5 * slots ** (1 / 3)


def test_a_widget_shows_the_notice_in_place_of_the_log(monkeypatch, caplog):
    monkeypatch.setattr("xvox.render.device._is_announced", False)
    monkeypatch.setitem(get_device().adapter.info, "adapter_type", "CPU")
    with HEAD.vox.render(**PLAIN) as view:
        view._repr_mimebundle_()
        request = {"frame": {"ratio": 1, "moving": False, "playing": False}}
        assert b"WGPUPY_WGPU_ADAPTER_NAME" in Session(view._model).answer(request)
    assert "WGPUPY_WGPU_ADAPTER_NAME" not in caplog.text


def test_a_gpu_is_not_announced(monkeypatch, caplog):
    monkeypatch.setattr("xvox.render.device._is_announced", False)
    monkeypatch.setitem(get_device().adapter.info, "adapter_type", "DiscreteGPU")
    monkeypatch.setitem(get_device().adapter.info, "device", "A card")
    picture()
    assert "A card" not in caplog.text


SCRIPT = """
import logging, os, signal, threading, xvox

def render():
    return xvox.phantom(16).vox.render(size=(16, 16), shading=False, annotations=False)

def fork(*jobs):
    if child := os.fork():
        return print("status", os.waitpid(child, 0)[1], flush=True)
    signal.alarm(60)
    logging.disable()
    for job in jobs:
        try:
            job()
            print("done", flush=True)
        except RuntimeError as error:
            print("spawn" if "spawn" in str(error) else error, flush=True)
    os._exit(0)

from xvox.render.device import get_device
fork(lambda: render().snapshot())
view = render()
view.snapshot()
get_device().destroy()
view.snapshot()
holder = threading.Thread(target=view._model.lease._lock.acquire)  # as a drawing thread does
holder.start()
holder.join()
fork(render, lambda: view.update(mode="mip"), view.snapshot, lambda: view.pick(8, 8), view.close)
"""


@pytest.fixture(scope="module")
def process():
    if sys.platform != "linux":
        pytest.skip("only Linux forks safely")
    # Python 3.12 and later warn of any fork beside threads.
    return python("-W", "error", "-W", "ignore:This process:DeprecationWarning", "-c", SCRIPT)


@pytest.mark.slow
def test_a_fork_renders_unless_its_parent_has_and_then_names_the_remedy(process):
    before, after = ["done", "status 0"], ["spawn", "done", "spawn", "spawn", "done", "status 0"]
    assert process.stdout.splitlines() == before + after, process.stderr


@pytest.mark.slow
def test_a_software_adapter_is_announced_once_on_stderr(process, gpu):
    assert process.returncode == 0, process.stderr
    is_software = gpu.adapter.info["adapter_type"] == "CPU"
    assert process.stderr.count("WGPUPY_WGPU_ADAPTER_NAME") == is_software
