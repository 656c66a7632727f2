"""A write that is killed, runs out of room or loses a worker destroys nothing."""

import os
import signal
import sys
from pathlib import Path

import dask.array
import distributed
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import xvox
from support.processes import NO_DASHBOARD, files_of, python
from support.volumes import affine, volume

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it forks and sends signals")

TARGETS = [("a.zarr", "ome-zarr"), ("a.ozx", "ome-zarr"), ("a", "bricks")]

# Kills a writer before its first change to the disk, then before its second, and so on.
KILLING = """
import itertools, os, signal, sys, numpy as np, xvox
from pathlib import Path
from support.volumes import volume

target, format = Path(sys.argv[1]), sys.argv[2]
old, new = (np.full((3, 70, 3), value, "u1") for value in (1, 2))
EVENTS = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "ctypes.dlopen")

def is_whole(path, *allowed):
    levels = xvox.open(path, format).vox.levels
    return any(all((level == one.flat[0]).all() for level in levels) for one in allowed)

for moment in itertools.count():
    volume(old).vox.save(target, format, overwrite=True)
    if not (child := os.fork()):
        count = itertools.count()
        def hook(event, arguments):
            ours = event == "ctypes.dlopen" or str(target.parent) in str(arguments[:1])
            if event in EVENTS and ours and next(count) == moment:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(hook)
        volume(new).vox.save(target, format, overwrite=True)
        os._exit(0)
    killed = os.waitpid(child, 0)[1]
    assert killed in (0, signal.SIGKILL) and is_whole(target, old, new), moment
    for leftover in target.parent.glob("*.partial/result"):
        try:
            assert is_whole(leftover, old, new), moment
        except (OSError, ValueError):
            pass
    if not killed:
        assert is_whole(target, new)
        left = filter(Path.is_file, target.parent.glob("*.partial/**/*"))
        print(moment, sum(file.stat().st_size for file in left))
        break
"""

# Past this size a write fails, as it does on a full disk.
FILLING = """
import resource, sys
from xvox.cli.main import main
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.slow
@pytest.mark.parametrize(("name", "format"), TARGETS)
def test_a_kill_at_any_moment_leaves_the_old_or_the_new(tmp_path, name, format):
    done = python("-c", KILLING, tmp_path / name, format)
    assert done.returncode == 0, done.stderr
    moments, bytes_left_behind = map(int, done.stdout.split())
    assert moments > 20
    assert bytes_left_behind == 0


@pytest.mark.slow
@pytest.mark.parametrize(("name", "format"), TARGETS)
def test_a_full_disk_is_named_and_changes_nothing(tmp_path, name, format):
    noise = np.random.default_rng(0).integers(0, 2**16, (40, 70, 70), dtype="u2")
    volume(noise).vox.save(tmp_path / "in.zarr")
    volume(noise[:1]).vox.save(tmp_path / name, format)
    before = files_of(tmp_path)
    line = f"convert in.zarr {name} --to {format} --overwrite --quiet"
    done = python("-B", "-c", FILLING, *line.split(), cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert f"Cannot write {name}" in done.stderr
    assert "Make room" in done.stderr
    assert files_of(tmp_path) == before


@pytest.mark.parametrize(("name", "format"), TARGETS)
def test_a_source_is_never_replaced(tmp_path, name, format):
    volume(np.ones((2, 2, 2), "u1")).vox.save(tmp_path / name, format)
    (tmp_path / f"link-{name}").symlink_to(tmp_path / name)
    with pytest.raises(ValueError, match="read from"):
        (xvox.open(tmp_path / name) + 1).vox.save(tmp_path / f"link-{name}", format, True)


@pytest.fixture(scope="module")
def cluster():
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "memory_limit": None}
    with distributed.LocalCluster(**options, **NO_DASHBOARD, silence_logs=60) as running:
        yield running


@pytest.fixture
def source(server):
    values = np.random.default_rng(0).integers(0, 9, (300, 280, 270), dtype="u1")
    volume(values, affine()).vox.save(server.root / "in.zarr")
    return xvox.open(f"{server.url}/in.zarr")


def comparable(folder):
    files = files_of(folder)
    if "volume.json" in files:
        lines = files["volume.json"].splitlines()
        files["volume.json"] = [line for line in lines if b"createdAt" not in line]
    return files


@pytest.mark.slow
@pytest.mark.parametrize("format", ["ome-zarr", "bricks"])
def test_a_cluster_writes_what_one_process_does_even_if_a_worker_dies(
    cluster, source, tmp_path, format
):
    def dying(block, block_id=None, marker=str(tmp_path / "died")):
        if block_id == (1, 1, 0) and not Path(marker).exists():
            Path(marker).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return block

    source.vox.save(tmp_path / "alone/a", format)
    data = source.chunk(256).data
    fragile = source.copy(data=dask.array.map_blocks(dying, data, meta=data._meta))
    with distributed.Client(cluster):
        fragile.vox.save(tmp_path / "shared/a", format)
    assert (tmp_path / "died").exists()
    assert comparable(tmp_path / "shared/a") == comparable(tmp_path / "alone/a")
    assert [path.name for path in (tmp_path / "shared").iterdir()] == ["a"]


@pytest.mark.slow
def test_reading_resampling_and_the_command_run_on_a_cluster(cluster, source, server):
    coarse = source.vox.resample(4, "linear")
    expected = coarse.values
    source.vox.save(server.root / "alone.zarr")
    with distributed.Client(cluster) as client:
        assert_array_equal(coarse, expected)
        with distributed.get_task_stream(client) as stream:
            line = f"convert in.zarr out.zarr --scheduler {cluster.scheduler_address}"
            done = python("-m", "xvox", *line.split(), cwd=server.root)
    assert (done.returncode, "100%" in done.stderr) == (0, True)
    assert len(stream.data) >= 8
    assert files_of(server.root / "out.zarr") == files_of(server.root / "alone.zarr")
