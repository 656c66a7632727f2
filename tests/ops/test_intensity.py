"""Windows and the data range."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import xvox
from support.volumes import posed, space_axes, volume, write_ome_zarr
from xvox.ops.intensity import choose_window

FINE = np.random.default_rng(0).integers(-1000, 3000, (2, 16, 16, 16)).astype("i2")
# Unlike any mean of the fine level, so that a test can tell which one was used.
COARSE = FINE[:, ::2, ::2, ::2] // 2


def store(path, **extra):
    axes = [{"name": "c", "type": "channel"}, *space_axes()]
    levels = [(FINE, (1, 1, 1, 1), None), (COARSE, (1, 2, 2, 2), (0, 0.5, 0.5, 0.5))]
    return xvox.open(write_ome_zarr(path / "a.zarr", levels, axes, extra=extra))


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [("lung", -1350, 150), ("Soft tissue", -160, 240), ("bone", -500, 1300)],
)
def test_ct_presets(name, low, high):
    values = np.resize(FINE, (110, 100, 100))
    assert_allclose(volume(values).vox.window(name), np.interp(values, [low, high], [0, 1]), 1e-6)


def test_an_unknown_preset_lists_the_known():
    with pytest.raises(ValueError, match=r"'lung'.*not 'lungs'"):
        volume(FINE[0]).vox.window("lungs")


@pytest.mark.usefixtures("gpu")
def test_the_window_is_the_shaders():
    da = volume(np.broadcast_to(FINE[0, :1], (4, 16, 16)))
    camera = xvox.Camera((50, 7.5, 7.5), (0, 7.5, 7.5), (0, 1, 0), height=16)
    with da.vox.render(
        "mip", window="bone", camera=camera, size=(16, 16), annotations=False
    ) as view:
        assert_allclose(view.snapshot()[::-1, :, 0], da.vox.window("bone")[0] * 255, atol=1)


def test_data_range(tmp_path):
    assert volume(FINE[0].astype("u1")).vox.data_range == (0, 255)
    assert volume(FINE[0].astype(">u2")).vox.data_range == (0, 65535)
    windows = [{"window": {"min": -low, "max": 5000, "start": 0, "end": 1}} for low in (1024, 2000)]
    stated = store(tmp_path / "stated", omero={"channels": windows})
    assert (stated[0].vox.data_range, stated.vox.data_range) == ((-1024, 5000), (-2000, 5000))
    assert_allclose(store(tmp_path).vox.data_range, np.percentile(FINE, [0.1, 99.9]))
    assert_allclose((stated * 2).vox.data_range, np.percentile(FINE * 2, [0.1, 99.9]))
    large = np.random.default_rng(0).normal(size=(128, 128, 128))
    assert_allclose(volume(large).vox.data_range, np.percentile(large, [0.1, 99.9]))
    assert posed([0, 5]).where(lambda da: da == 3).vox.data_range == (3, 3)


def spots(share, shape=(96, 256, 256), background=100):
    """Single voxels from 1000 to 3000 in Poisson noise."""
    rng = np.random.default_rng(0)
    values = rng.poisson(background, shape).astype("i2")
    count = round(share * values.size)
    values.flat[rng.choice(values.size, count, replace=False)] = np.linspace(1000, 3000, count)
    return values


@pytest.mark.parametrize("background", [0, 0.2, 100])
@pytest.mark.parametrize("share", [4e-3, 1e-4, 1e-5])
def test_a_window_spans_sparse_signal_but_no_hot_pixel(share, background):
    values = spots(share, (40, 256, 256), background)
    values[0, 0, 0] = 30000
    low, high = choose_window(values)
    assert 0 <= low <= background
    assert 2700 < high <= 3000


@pytest.mark.parametrize("size", [200, 10**6])
def test_a_hot_pixel_does_not_darken_noise(size):
    values = np.random.default_rng(0).normal(100, 10, size)
    values[7] = 65535
    assert 115 < choose_window(values)[1] < 135


def test_dense_anatomy_with_a_little_metal_keeps_its_percentiles():
    values = xvox.phantom(64).values.astype("f4")
    values[32, 20:30, 20:30] = 30000
    assert_allclose(choose_window(values), np.percentile(values, [0.1, 99.9]))


@pytest.mark.slow
@pytest.mark.parametrize("source", ["memory", "computed", "levels"])
def test_the_range_finds_a_few_beads_in_one_corner(tmp_path, source):
    values = spots(0)
    values[70:90:4, 200:240:8, 10:20:4] = 3000
    da = volume(values)
    if source == "levels":
        da.vox.save(tmp_path / "a.zarr")
        da = xvox.open(tmp_path / "a.zarr").vox.map_levels(lambda block: block + 0)
    assert (da.chunk(64) + 0 if source == "computed" else da).vox.data_range[1] == 3000


@pytest.mark.parametrize(("padding", "dtype"), [((-2000, -1500), "i2"), ((4000.1, 4000.1), "f4")])
def test_padding_and_nan_set_no_range(padding, dtype):
    values = np.pad(FINE[0].astype(dtype), 4, constant_values=padding)
    da = volume(values).assign_attrs(padding_range=list(padding))
    expected = np.percentile(FINE[0], [0.1, 99.9])
    assert_allclose(da.vox.data_range, expected)
    assert_allclose(
        volume(np.pad(FINE[0] * 1.0, 4, constant_values=np.nan)).vox.data_range, expected
    )
    assert "padding_range" not in da.vox.window(0, 1).attrs


def test_deriving_levels_of_a_huge_array_is_refused_with_the_remedies():
    with pytest.raises(ValueError, match=r"map_levels.*save"):
        _ = (xvox.phantom(4096) * 2.0).vox.data_range


@pytest.mark.parametrize("factors", [(), (0,)])
def test_registration_needs_shrink_factors_from_one(factors):
    pytest.importorskip("SimpleITK")
    head = xvox.phantom(8)
    with pytest.raises(ValueError, match="shrink_factors must be"):
        xvox.register_volume(head, head, shrink_factors=factors, smoothing_sigmas=factors)
