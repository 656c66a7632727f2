"""``xvox view`` and ``xvox render -o scene.html``, on a machine that has no graphics driver."""

import contextlib
import json
import os
import signal
import sys
import urllib.error
import urllib.request

import pytest
from playwright.sync_api import expect

import xvox
from support import terabytes
from support.browser import NO_DRIVER, running_chromium
from support.processes import python, started
from support.servers import wait_until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        sys.platform != "linux", reason="drivers are hidden through Linux's loaders"
    ),
]


@contextlib.contextmanager
def viewing(line, folder, monkeypatch):
    """Gives the process and the address that it printed."""
    # A shell's background job ignores Ctrl-C, and its children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch:
        for name, value in NO_DRIVER.items():
            patch.setenv(name, value)
        with started("-m", "xvox", "view", *line.split(), cwd=folder) as process:
            patch.undo()
            yield process, process.stdout.readline().strip()


def test_terabytes_are_flown_through_to_level_0(server, tmp_path, monkeypatch):
    server.fault = terabytes.answer
    line = (
        f"{server.url}/huge.zarr --no-browser --size 96 96 --camera=+z --no-shading "
        "--no-annotations --vmin 0 --vmax 255 --opacity 0:1 --memory 64MiB --save-state state.json"
    )
    with viewing(line, tmp_path, monkeypatch) as (process, url):
        with running_chromium() as open_tab, open_tab(url) as tab:
            tab.rest()
            expect(tab.text("status")).to_contain_text("drawn by the browser")
            for _ in range(4):
                tab.turn_wheel(-1000)
                tab.rest()
            # Only level 0 has values below 59.
            assert 40 <= tab.picture()[..., 0].min() <= tab.picture()[..., 0].max() <= 58
            tab.point_at(0, 0)
            expect(tab.text("readout")).to_contain_text("z 16383.0")
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0
    assert json.loads((tmp_path / "state.json").read_text())["camera"]["height"] < 96
    assert len(server.chunks) * terabytes.CHUNK**3 < 200e6


def read_status(url, data=None):
    try:
        with urllib.request.urlopen(url, data) as response:
            return response.status
    except urllib.error.HTTPError as error:
        with error:
            return error.code


def test_only_the_token_opens_it_and_the_browser_gets_a_ticket(tmp_path, monkeypatch):
    xvox.phantom(8).vox.save(tmp_path / "a.nii")
    (browser := tmp_path / "browser").write_text(
        '#!/bin/sh\necho "$1" > opening; mv opening opened'
    )
    browser.chmod(0o700)
    monkeypatch.setenv("BROWSER", os.fspath(browser))
    with viewing("a.nii", tmp_path, monkeypatch) as (_, url):
        root, _, token = url.rpartition("/")
        assert (root.startswith("http://127.0.0.1:"), len(token)) == (True, 32)
        assert [read_status(f"{root}/{wrong}", b"{}") for wrong in ("", token[:-1])] == [403, 403]
        wait_until((tmp_path / "opened").exists)
        ticket = (tmp_path / "opened").read_text().strip()
        assert token not in ticket
        assert [read_status(each) for each in (ticket, ticket, url)] == [200, 403, 200]


def test_without_webgpu_a_page_shows_a_still_and_a_live_view_says_what_to_do(tmp_path, monkeypatch):
    xvox.phantom(16).vox.save(tmp_path / "a.nii")
    result = python("-m", "xvox", "render", "a.nii", "-o", "a.html", cwd=tmp_path, env=NO_DRIVER)
    assert (result.returncode, result.stdout) == (0, "a.html\n")
    with (
        viewing("a.nii --no-browser", tmp_path, monkeypatch) as (_, url),
        running_chromium(has_webgpu=False) as open_tab,
    ):
        tab = open_tab((tmp_path / "a.html").as_uri())
        expect(tab.text("problem")).to_contain_text("This browser has no WebGPU")
        assert tab.text("still").evaluate("image => image.naturalWidth") > 600
        tab = open_tab(url)
        expect(tab.text("problem")).to_contain_text("apt-get install mesa-vulkan-drivers")
        expect(tab.text("problem")).to_contain_text("This browser has no WebGPU")
