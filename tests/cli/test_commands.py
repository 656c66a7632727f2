"""The command line and the package as a whole, each run in a process of its own."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

import xvox
from support.browser import NO_DRIVER
from support.processes import python
from support.volumes import numbered, write_nifti


@pytest.fixture
def run(tmp_path):
    write_nifti(tmp_path / "scan.nii.gz", numbered((6, 7, 8), "int16"))
    return lambda line, **options: python("-m", "xvox", *line.split(), cwd=tmp_path, **options)


def pixels(path):
    with Image.open(path) as image:
        return np.array(image.convert("RGBA"))


@pytest.mark.slow
def test_importing_loads_nothing_heavy():
    loaded = python("-c", "import sys, xvox; print(*sys.modules)").stdout.split()
    assert "xarray" in loaded
    assert not {"dask", "zarr", "wgpu", "nibabel", "fsspec", "aiohttp", "PIL", "cmap"} & set(loaded)


@pytest.mark.slow
def test_info_prints_the_geometry_and_the_report(run):
    result = run("info scan.nii.gz")
    assert (result.returncode, result.stderr) == (0, "")
    for fact in ("k=6  j=7  i=8", "int16", "k=2  j=0.5  i=1.25", "z=-7  y=10", "i: left-to-right"):
        assert fact in result.stdout


@pytest.mark.slow
def test_render_takes_the_arguments_of_the_library(run, tmp_path, gpu):
    result = run(
        "render scan.nii.gz --window -10 400 --cmap magma --opacity 0:0 1:0.2 --camera left "
        "--size 60 40 --no-shading --background white --memory 8MiB"
    )
    assert (result.returncode, result.stdout) == (0, "scan.png\n")
    view = xvox.open(tmp_path / "scan.nii.gz").vox.render(
        window=(-10, 400),
        cmap="magma",
        opacity=[(0, 0), (1, 0.2)],
        camera="left",
        size=(60, 40),
        shading=False,
        background="white",
    )
    assert_array_equal(pixels(tmp_path / "scan.png"), view.snapshot())


@pytest.mark.slow
@pytest.mark.slow
def test_render_takes_overlays_and_sweeps_through_slices(run, tmp_path, gpu):
    line = (
        "render scan.nii.gz --mode slices --plane z --convention neurological --vmin 0 --vmax 99 "
        "--overlay scan.nii.gz --overlay-option threshold=60 --overlay-option cmap=viridis "
        "--colorbar --size 300 200 --animate z --frames 3"
    )
    assert run(line).stdout == "scan.gif\n"
    scan = xvox.open(tmp_path / "scan.nii.gz")
    options = {"plane": "z", "convention": "neurological", "vmin": 0, "vmax": 99}
    overlay = xvox.Overlay(scan, threshold=60, cmap="viridis")
    view = scan.vox.render("slices", overlays=overlay, colorbar=True, size=(300, 200), **options)
    view.save(tmp_path / "expected.gif", animate="z", frames=3)
    assert (tmp_path / "scan.gif").read_bytes() == (tmp_path / "expected.gif").read_bytes()


@pytest.mark.slow
def test_the_demo_writes_opens_checks_and_renders_the_phantom(run, tmp_path, gpu):
    result = run("demo")
    assert result.returncode == 0, result.stderr
    assert "declared, valid RFC-4" in result.stdout
    assert len(xvox.open(tmp_path / "xvox-demo.ome.zarr").vox.levels) == 3
    assert pixels(tmp_path / "xvox-demo.png")[..., 2].std() > 30


@pytest.mark.slow
def test_the_demo_takes_a_url(run, tmp_path, server, gpu):
    result = run(f"demo {server.url}/scan.nii.gz")
    assert result.returncode == 0, result.stderr
    assert "derived from the affine" in result.stdout
    assert sorted(path.name for path in tmp_path.iterdir()) == ["scan.nii.gz", "xvox-demo.png"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("info absent.nii", "absent.nii does not exist"),
        ("info .", "known format"),
        ("render scan.nii.gz --cmap nope", "not a colour map"),
        ("render scan.nii.gz --opacity 3", "VALUE:ALPHA"),
        ("frobnicate", "invalid choice"),
    ],
)
def test_a_mistake_gets_one_line_and_no_traceback(run, line, cause):
    result = run(line)
    assert result.returncode != 0
    assert (result.stdout, result.stderr.count("\n")) == ("", 1)
    assert cause in result.stderr


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="drivers are hidden through Linux's loaders")
def test_without_an_adapter_rendering_names_the_driver_and_the_rest_works(run):
    assert run("info scan.nii.gz", env=NO_DRIVER).returncode == 0
    result = run("render scan.nii.gz", env=NO_DRIVER)
    assert result.returncode == 1
    assert "apt-get install mesa-vulkan-drivers" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.slow
def test_the_opengl_fallback_draws_the_same_picture(run, tmp_path, gpu):
    xvox.phantom(128).vox.save(tmp_path / "head.zarr")
    result = run("render head.zarr --size 300 300", env={"WGPU_BACKEND_TYPE": "OpenGL"})
    if "no graphics adapter" in result.stderr:
        pytest.skip("wgpu has no OpenGL adapter here")
    expected = xvox.open(tmp_path / "head.zarr").vox.render(size=(300, 300)).snapshot()
    # Half floats keep 11 bits, and lighting magnifies their error.
    assert np.abs(pixels(tmp_path / "head.png").astype(int) - expected).max() <= 4


@pytest.mark.slow
def test_convert_selects_from_labels_that_have_one_volume_for_all_channels(run, tmp_path):
    head = xvox.phantom(8)
    labels = {"bone": (head > 1500).expand_dims("channel")}
    head.expand_dims(channel=["a", "b"]).vox.save(tmp_path / "two.zarr", labels=labels)
    assert run("convert two.zarr one.zarr --select channel=1").returncode == 0
    assert_array_equal(xvox.open(tmp_path / "one.zarr", image="labels/bone"), head > 1500)
    assert "not for k" in run("convert two.zarr plane.zarr --select k=1").stderr


@pytest.mark.slow
def test_a_ct_window_has_a_flag(run, tmp_path, gpu):
    assert run("render scan.nii.gz --ct-window lung --size 9 9 --save-state a").returncode == 0
    assert '"window": "lung"' in (tmp_path / "a").read_text()


@pytest.mark.slow
def test_a_remedy_names_the_flag_and_not_the_keyword(run, tmp_path):
    (tmp_path / "notes.txt").write_text("no image")
    assert " its format with --format, " in run("info notes.txt").stderr
