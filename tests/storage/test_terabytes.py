"""Four terabytes, of which only what is looked at is fetched."""

import itertools
import json
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import xvox
from support import terabytes
from support.processes import python

VIEWER = """
import json, sys, xvox
from support.processes import peak_bytes

da = xvox.open(sys.argv[1])
view = da.vox.render(size=(512, 512), window=(128, 256), camera=eval(sys.argv[2]))
lit = float(view.snapshot()[..., 0].mean())
print(json.dumps({"lit": lit, **view.stats, "peak": peak_bytes()}))
"""


@pytest.fixture
def url(server):
    server.fault = terabytes.answer
    return f"{server.url}/huge.zarr"


def test_opening_takes_a_request_a_level_and_a_crop_the_chunks_under_it(url, server):
    da = xvox.open(url)
    assert da.nbytes == 2**42
    assert da.vox.network.requests == len(server.requests) == 1 + terabytes.LEVELS
    server.requests.clear()
    crop = da.vox.crop(z=(9000, 9031), y=(130, 161), x=(16300, 16331))
    expected = terabytes.values_at(0, *np.ogrid[9000:9032, 130:162, 16300:16332])
    assert_array_equal(crop, expected)
    under = itertools.product((140, 141), (2,), (254, 255))
    assert sorted(server.chunks) == ["/huge.zarr/0/c/{}/{}/{}".format(*index) for index in under]
    assert len(server.requests) == len(server.chunks) + 2


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("camera", [None, "anterior"])
def test_a_picture_costs_what_it_shows(url, server, gpu, camera):
    done = python("-c", VIEWER, url, repr(camera))
    assert done.returncode == 0, done.stderr
    settled = json.loads(done.stdout)
    assert settled["lit"] > 10
    assert min(settled["levels_drawn"]) <= 5
    assert settled["total_bytes"] < 200e6
    assert settled["peak"] < 1.5e9
    assert len(server.chunks) == len(set(server.chunks))


@pytest.mark.slow
def test_zooming_in_reaches_level_0(url, gpu):
    with xvox.open(url).vox.render(size=(64, 64), window=(128, 256), memory="128MiB") as view:
        view.snapshot()
        assert min(view.stats["levels_drawn"]) > 5
        view.update(camera=xvox.Camera((8200, 20000, 8200), (8200,) * 3, (1, 0, 0), height=32))
        assert view.snapshot()[..., 0].mean() > 10
        assert min(view.stats["levels_drawn"]) == 0
