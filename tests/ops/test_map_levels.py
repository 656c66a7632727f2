"""A function that is mapped over levels gives the whole array's result, or is refused."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

import xvox
from support.volumes import block_means, numbered, space_axes, volume, write_ome_zarr
from xvox.model.meaning import is_intensities, is_labels, mark_intensities, mark_labels

NOISE = np.random.default_rng(0).integers(-1000, 3000, (2, 16, 16, 16)).astype("i2")


def store(path, values=NOISE, chunks=None):
    """A time series with a level of means."""
    axes = [{"name": "t", "type": "time", "unit": "second"}, *space_axes()]
    coarse = np.stack([block_means(frame) for frame in values]).astype(values.dtype)
    levels = [(values, (1, 1, 1, 1), None), (coarse, (1, 2, 2, 2), (0, 0.5, 0.5, 0.5))]
    written = write_ome_zarr(path / "a.zarr", levels, axes, chunks=(1, 16, 16, 16))
    return xvox.open(written, chunks=chunks) if chunks else xvox.open(written)


def objects(dtype, level):
    """Three cubes of one value in noise. Blocks of 16 cut them into pieces two voxels thick."""
    values = (np.random.default_rng(0).uniform(0, 0.2, (3, 16, 48, 48)) * level).astype(dtype)
    for corner in (14, 30):
        values[:, 4:12, corner : corner + 4, 18:30] = level
    values[:, 4:12, 2:10, 30:34] = level
    return values


@pytest.mark.slow
@pytest.mark.parametrize(
    "func",
    [
        lambda a: a * 0.5,
        lambda a: a > 0,
        lambda a: np.where(a > 0, a, 0),
        lambda a: a.where(a.x > 6),
        lambda a: a.vox.window("lung"),
        lambda a: np.exp(a / 1000) * (a.time + 1),
        lambda a: np.arange(4000.0)[::-1][a.values],
        lambda a: np.clip(a.values, 0, 500, out=a.values),
    ],
)
def test_the_stored_levels_are_mapped(tmp_path, func):
    da = store(tmp_path)[:, ::-1, 4:]
    mapped = pickle.loads(pickle.dumps(da.vox.map_levels(func)))
    assert len(mapped.vox.levels) == 2
    for level, original in zip(mapped[1:, :, 2:].vox.levels, da[1:, :, 2:].vox.levels, strict=True):
        assert level.z.variable.equals(original.z.variable)
        assert level.dtype == level.values.dtype
        assert_array_equal(level, func(original.compute()))


def test_the_function_is_taken_as_it_is_now(tmp_path):
    da, masks = store(tmp_path), []
    for threshold in (0, 2000):
        masks.append(da.vox.map_levels(lambda a: a > threshold))  # noqa: B023
    assert_array_equal(masks[0], NOISE > 0)


@pytest.mark.parametrize(
    "func",
    [
        lambda a: a - a.mean(),
        lambda a: a / a.max(),
        lambda a: a.shift(i=1),
        lambda a: a[0],
        lambda a: a.cumsum("time"),
        lambda a: ndimage.label(a > 2500)[0],
        lambda a: ndimage.binary_erosion(a[0] < -900, iterations=6) & (a < 0),
        lambda a: ndimage.median_filter(a.values, (1, 1, 1, 3)),
    ],
)
def test_a_function_that_plainly_mixes_voxels_is_refused_at_once(tmp_path, func):
    with pytest.raises(ValueError, match="map_levels needs a function"):
        store(tmp_path).vox.map_levels(func)


IN_SPACE = np.ones((1, 3, 3, 3), bool)
MIXERS = {
    "label": lambda found: ndimage.label(found)[0],
    "erode": lambda found: ndimage.binary_erosion(found, IN_SPACE),
    "dilate": lambda found: ndimage.binary_dilation(found, IN_SPACE),
    "smooth": lambda found: ndimage.gaussian_filter(found * 1.0, (0, 1, 1, 1)),
    "count in time": lambda found: found.cumsum(0),
    "share of all": lambda found: found / max(found.sum(), 1),
}


@pytest.mark.slow
@pytest.mark.parametrize("mixer", MIXERS)
@pytest.mark.parametrize(("dtype", "level"), [("u2", 517), ("i4", -70001), ("f4", 3e-5)])
def test_mixing_only_some_values_is_refused_when_they_are_read(tmp_path, mixer, dtype, level):
    da = store(tmp_path, objects(dtype, level), chunks={"time": 1, "j": 16, "i": 16})

    def func(block):
        return MIXERS[mixer](np.isclose(block.values, level, rtol=1e-3, atol=0))

    with pytest.raises(ValueError, match="each voxel by itself"):
        da.vox.map_levels(func).compute()


def test_mixing_only_in_one_place_is_refused_when_that_is_read(tmp_path):
    da = store(tmp_path, objects("u2", 517), chunks={"j": 16, "i": 16})
    with pytest.raises(ValueError, match="each voxel by itself"):
        da.vox.map_levels(lambda a: a.where(a.y < 36, a.max())).compute()


def test_without_stored_levels_any_function_gets_the_whole_array():
    values = numbered((2, 3, 4))
    assert_allclose(volume(values).vox.map_levels(lambda a: a / a.max()), values / values.max())


@pytest.mark.parametrize("size", [8, 128], ids=["one level", "stored levels"])
def test_the_function_sees_the_attributes_and_the_name(size):
    head = xvox.phantom(size).assign_attrs(slope=2, units="HU", padding_range=[0, 0])
    mapped = head.vox.map_levels(lambda a: a * a.attrs.get("slope", 1) + (a.name == "phantom"))
    assert_array_equal(mapped[size // 2], head[size // 2] * 2 + 1)
    assert mapped.attrs == {"slope": 2}
    with pytest.raises(ValueError, match="no voxels"):
        head[:0].vox.map_levels(abs)


@pytest.mark.parametrize("size", [8, 128], ids=["one level", "stored levels"])
def test_the_result_is_neither_labels_nor_stated_intensities(size):
    head = xvox.phantom(size).astype("f4") if size == 8 else xvox.phantom(size)
    for marked in (mark_labels(head), mark_intensities(head)):
        for result in (marked.vox.map_levels(lambda a: a * 2), marked.vox.window(1, 2)):
            assert not is_labels(result)
            assert not is_intensities(result)
            assert "image-label" not in result.attrs


def test_a_function_of_an_unmarked_atlas_does_not_see_its_means(tmp_path):
    values = np.full((1, 16, 80, 80), 10, "u1")
    values[..., 41:], values[..., :4, :] = 30, 0
    mapped = store(tmp_path, values).vox.map_levels(lambda a: a == 20)
    assert len(mapped.vox.levels) > 1
    assert not any(level.any() for level in mapped.vox.levels)


def test_k_j_and_i_are_refused_and_places_are_taken():
    head = xvox.phantom(256)
    for by_label in (
        lambda block: block.where(block.k > 100, 0),
        lambda block: block + block.i,
        lambda block: (block > 1500) & (block.j > 100),
    ):
        with pytest.raises(ValueError, match="does not use k, j or i"):
            head.vox.map_levels(by_label)
    left = head.vox.map_levels(lambda block: block.where(block.x < 0, 0)).vox.levels[-1]
    assert left.values[..., :32].any()
    assert not left.values[..., 32:].any()


def test_a_cast_that_made_up_values_overflow_is_not_taken_for_mixing():
    halved = xvox.phantom(128).vox.map_levels(lambda block: block.astype("f4") / 2)
    whole = halved.vox.map_levels(lambda block: block.astype("u4"))
    assert (whole.vox.levels[1] == xvox.phantom(128).vox.levels[1] // 2).all()
