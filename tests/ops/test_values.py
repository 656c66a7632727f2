"""Windows, the data range, and functions mapped over levels."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xvox
from support.volumes import block_means, numbered, posed, space_axes, volume, write_ome_zarr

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
    assert_allclose(store(tmp_path).vox.data_range, np.percentile(COARSE, [0.1, 99.9]))
    assert_allclose((stated * 2).vox.data_range, np.percentile(FINE * 2, [0.1, 99.9]))
    large = np.random.default_rng(0).normal(size=(128, 128, 128))
    assert_allclose(volume(large).vox.data_range, np.percentile(block_means(large), [0.1, 99.9]))
    assert posed([0, 5]).where(lambda da: da == 3).vox.data_range == (3, 3)


@pytest.mark.parametrize(
    "func",
    [
        lambda a: a * 0.5,
        lambda a: a > 0,
        lambda a: np.where(a > 0, a, 0),
        lambda a: a.where(a.x > 6),
        lambda a: a.vox.window("lung"),
    ],
)
def test_map_levels_maps_the_stored_levels(tmp_path, func):
    da = store(tmp_path)[:, ::-1, 4:]
    mapped = pickle.loads(pickle.dumps(da.vox.map_levels(func)))
    assert len(mapped.vox.levels) == 2
    for level, original in zip(mapped[1, :, 2:].vox.levels, da[1, :, 2:].vox.levels, strict=True):
        assert level.z.variable.equals(original.z.variable)
        assert level.dtype == level.values.dtype
        assert_array_equal(level, func(original.compute()))


def test_map_levels_takes_the_function_as_it_is_now(tmp_path):
    da, masks = store(tmp_path), []
    for threshold in (0, 2000):
        masks.append(da.vox.map_levels(lambda a: a > threshold))  # noqa: B023
    assert_array_equal(masks[0], FINE > 0)


@pytest.mark.parametrize(
    "func", [lambda a: a - a.mean(), lambda a: a / a.max(), lambda a: a.shift(i=1), lambda a: a[0]]
)
def test_map_levels_refuses_a_function_that_is_not_voxel_wise(tmp_path, func):
    with pytest.raises(ValueError, match="map_levels needs a function"):
        store(tmp_path).vox.map_levels(func)


@pytest.mark.parametrize("size", [8, 128], ids=["one level", "stored levels"])
def test_map_levels_shows_the_function_the_attributes_and_the_name(size):
    head = xvox.phantom(size).assign_attrs(slope=2, units="HU")
    mapped = head.vox.map_levels(lambda a: a * a.attrs.get("slope", 1) + (a.name == "phantom"))
    assert_array_equal(mapped[size // 2], head[size // 2] * 2 + 1)
    assert "units" not in mapped.attrs
    with pytest.raises(ValueError, match="no voxels"):
        head[:0].vox.map_levels(abs)


def test_map_levels_without_stored_levels():
    assert_array_equal(
        volume(numbered((2, 3, 4))).vox.map_levels(np.negative), -numbered((2, 3, 4))
    )


def test_deriving_levels_of_a_huge_array_is_refused_with_the_remedies():
    with pytest.raises(ValueError, match=r"map_levels.*save"):
        _ = (xvox.phantom(4096) * 2.0).vox.data_range


def test_map_levels_refuses_labels_and_takes_places():
    head = xvox.phantom(256)
    for by_label in (lambda block: block.where(block.k > 100, 0), lambda block: block + block.i):
        with pytest.raises(ValueError, match="does not use k, j or i"):
            head.vox.map_levels(by_label)
    left = head.vox.map_levels(lambda block: block.where(block.x < 0, 0)).vox.levels[-1]
    assert left.values[..., :32].any()
    assert not left.values[..., 32:].any()


@pytest.mark.parametrize("factors", [(), (0,)])
def test_registration_needs_shrink_factors_from_one(factors):
    pytest.importorskip("SimpleITK")
    head = xvox.phantom(8)
    with pytest.raises(ValueError, match="shrink_factors must be"):
        xvox.register_volume(head, head, shrink_factors=factors, smoothing_sigmas=factors)
