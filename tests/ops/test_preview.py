"""A preview is exact at level 0, and applies the same steps to the inputs' coarser levels."""

import pickle

import dask.array  # noqa: F401 (the steps that are evaluated use it)
import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import xvox
from support import terabytes
from support.volumes import numbered, space_axes, write_ome_zarr
from xvox.model.assemble import to_canonical
from xvox.multiscale.block_reader import BlockCache
from xvox.multiscale.dask_array import find_origins, get_network, is_stored
from xvox.multiscale.pyramid import BrickPyramid
from xvox.ops.levels import list_stored_levels
from xvox.ops.preview import with_preview_levels

SHAPE = (16, 24, 32)
GAINS = xr.DataArray([0.5, 2, 3], dims="time")


def write(path, values, factors=(1, 2, 4), chunks=(8, 8, 8), **options):
    """Open a store whose levels are ``values(shape)``, and return it with those levels."""
    levels = [values(np.floor_divide(SHAPE, factor)) for factor in factors]
    extra = levels[0].ndim - 3
    axes = [{"name": "t", "type": "time"}] * extra + space_axes()
    placed = [
        (level, (1,) * extra + (factor,) * 3, (0,) * extra + ((factor - 1) / 2,) * 3)
        for level, factor in zip(levels, factors, strict=True)
    ]
    write_ome_zarr(path, placed, axes, chunks=(2,) * extra + chunks, **options)
    return xvox.open(path), levels


def noise(seed, *others):
    """Levels that have nothing to do with each other, so that none can be derived from another."""
    rng = np.random.default_rng(seed)
    return lambda shape: rng.integers(0, 100, (*others, *shape), "int16")


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("preview")
    return (
        write(folder / "a.zarr", noise(0)),
        write(folder / "b.zarr", noise(1), chunks=(4, 12, 16)),
        write(folder / "s.zarr", noise(2, 3)),
    )


@pytest.fixture(scope="module", params=["one chunk", "many chunks"])
def arrays(stores, request):
    opened = [array for array, _ in stores]
    if request.param == "one chunk":
        return opened
    return [array.chunk(size) for array, size in zip(opened, (7, 12, 2**4), strict=True)]


def read_levels(array):
    return [np.asarray(data) for data, _ in list_stored_levels(to_canonical(array))]


# Each has the steps on DataArrays, and the same in NumPy if that is spelled differently.
# a and b are volumes, and s is a series of three.
VOXELWISE = [
    ("a * 2", None),
    ("100 - a", None),
    ("a > 50", None),
    ("(a > 20) & ~(b >= 70)", None),
    ("a - b", None),
    ("a.astype('f4')", None),
    ("a.clip(10, 60)", None),
    ("np.hypot(np.sqrt(a), b)", None),
    ("np.add(a, 1, dtype='f4')", None),
    ("(a / 7).round(1)", None),
    ("a.where(a > 50)", "np.where(a > 50, a, np.nan)"),
    ("a.where(b > 50, -1)", "np.where(b > 50, a, -1)"),
    ("xr.where(a > b, 1, 2)", "np.where(a > b, 1, 2)"),
    ("a.where(a > 50).fillna(b)", "np.where(a > 50, a, b)"),
    ("a.fillna(0)", "a"),
    ("a + xr.full_like(a, 3)", "a + 3"),
    ("a.vox.window(50, 64)", "np.clip((a - 18) / 64, 0, 1)"),
    ("xr.concat([a, b > 9, a], 'channel')", "np.stack([a, b > 9, a])"),
    ("xr.concat([s, -s[:2]], 'time')", "np.concatenate([s, -s[:2]])"),
    ("xr.concat([s, -s], 'time')[[4, 0, 1, 5]]", "np.concatenate([s, -s])[[4, 0, 1, 5]]"),
    ("xr.concat([a, b], 'channel').isel(channel=1)", "b"),
    ("a.expand_dims('channel')", "a[None]"),
    ("a.expand_dims(channel=2, axis=1)", "np.stack([a, a])"),
    ("s * GAINS", "s * GAINS.values[:, None, None, None]"),
    ("a * GAINS.chunk(1)", "a * GAINS.values[:, None, None, None]"),
    ("a * xr.DataArray(2)", "a * 2"),
    ("s - s[0]", None),
    ("(s > 50)[2]", None),
    ("(s + a)[[2, 0, 2]]", None),
    ("(s + a)[[2, 0], ::-1]", None),
    ("(a + b)[::-1, :, ::-1]", None),
    ("a[::-1] * 2", None),
    ("(a.transpose('i', 'k', 'j') + b).chunk(5)", "a + b"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "twin"), VOXELWISE, ids=[steps for steps, _ in VOXELWISE])
def test_each_level_is_the_steps_applied_to_the_stored_level(stores, arrays, steps, twin):
    array = eval(steps, globals(), dict(zip("abs", arrays, strict=True)))
    preview = with_preview_levels(array)
    assert is_stored(preview.data)
    assert preview.data.pyramid.is_preview
    assert (preview.dtype, preview.encoding) == (array.dtype, array.encoding)
    xr.testing.assert_identical(preview.compute(), array.compute())
    stored = zip(*(levels for _, levels in stores), strict=True)
    for found, level in zip(read_levels(preview), stored, strict=True):
        expected = eval(twin or steps, globals(), dict(zip("abs", level, strict=True)))
        assert_array_equal(found, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "steps",
    [
        "a",
        "a.compute() * 2",
        "(a * 2).persist()",
        "dask.optimize((a * 2)[2:])[0]",
        "(a * 2)[:0]",
        "(a * 2)[3]",
        "(a * 2)[[0, 1, 5]]",
        "a - a.mean()",
        "a / a.max('k')",
        "a - a.isel(k=0, drop=True).variable",
        "a.cumsum('j')",
        "a.roll(k=4)",
        "a.shift(i=4)",
        "a.diff('k')",
        "a.rolling(k=3).mean()",
        "a * a.z",
        "a * a.k",
        "a * np.ones(SHAPE)",
        "a * b.compute()",
        "a.copy(data=a.data + dask.array.random.random(SHAPE))",
        "a.copy(data=a.data.map_blocks(np.flip))",
        "a.copy(data=a.data.map_blocks(lambda block: block - block.min()))",
        "a.copy(data=a.data.map_overlap(np.negative, 1, boundary='reflect'))",
        "a.copy(data=a.data.rechunk(8).map_blocks(np.transpose, axes=(1, 0, 2), dtype='i2'))",
        "a.copy(data=a.data.rechunk(8).map_blocks(np.add, np.arange(8), dtype='i8'))",
        "a.copy(data=a.data.rechunk(8).map_blocks(np.add, list(range(8)), dtype='i8'))",
        "a.copy(data=a.data.rechunk(8).map_blocks(np.add, b.data[:8, :8, :8].rechunk(8)))",
        "a.copy(data=a.data.rechunk(8).map_blocks(np.matmul, a.data.rechunk(8), dtype='i2'))",
        "a.copy(data=a.data.rechunk(8).map_blocks(np.add, dask.delayed(1), dtype='i2'))",
        "a.copy(data=a.data.rechunk(-1).reshape(SHAPE[::-1]).T)",
        "a.copy(data=a.data[dask.array.arange(16)[::-1]])",
        "xr.DataArray((s * 2).data, dims=('k', 'time', 'j', 'i'))",
        "xr.DataArray(a.data.ravel() * 2)",
        "xr.zeros_like(a) + 1",
        "a.vox.resample(spacing=2) * 2",
        "sum([a] * 200)",
    ],
)
def test_anything_else_is_returned_as_it_is(arrays, steps):
    array = eval(steps, globals() | dict(zip("abs", arrays, strict=True)))
    assert with_preview_levels(array) is array


def test_an_assignment_has_no_preview(arrays):
    array = arrays[0] * 2
    array[:4] = 0
    assert with_preview_levels(array) is array


def draw_step(data, array, others):
    dim = data.draw(st.sampled_from(array.dims))
    size = array.sizes[dim]
    cut = data.draw(st.slices(size).filter(lambda cut: len(range(size)[cut]) > 0))
    index = st.integers(0, size - 1)
    new = f"new{array.ndim}{'_' * sum(map(len, array.dims))}"
    other = data.draw(st.sampled_from(others))
    fits = all(array.sizes.get(name, length) == length for name, length in other.sizes.items())
    other = other if fits else array
    steps = [
        lambda: array * 1.5,
        lambda: (array > 40).astype("i2"),
        lambda: array.where(other > 30, 7),
        lambda: other - array,
        lambda: array.isel({dim: cut}),
        lambda: array.isel({dim: slice(None, None, -1)}),
        lambda: array.isel({dim: data.draw(st.lists(index, min_size=1, max_size=4))}),
        lambda: array.isel({dim: data.draw(index)}) if array.ndim > 3 else array,
        lambda: array.transpose(*data.draw(st.permutations(array.dims))),
        lambda: array.chunk({dim: data.draw(st.integers(size // 3 + 1, size))}),
        lambda: array.roll({dim: data.draw(index)}),
        lambda: array.shift({dim: 1}, fill_value=0) if size > 1 else array,
        lambda: array + xr.DataArray(np.arange(size), dims=dim),
        lambda: array.expand_dims({new: 2}) if array.ndim < 5 else array,
        lambda: xr.concat([array, -array], dim),
        lambda: xr.concat([array, array + 1], new) if array.ndim < 5 else array,
    ]
    return steps[data.draw(st.integers(0, len(steps) - 1))]()


@pytest.mark.slow
@settings(max_examples=150)
@given(data=st.data())
def test_level_0_always_equals_the_computed_array(arrays, data):
    bare = [xr.DataArray(array.data, dims=array.dims) for array in arrays]
    array = data.draw(st.sampled_from(bare)) + 1
    for _ in range(data.draw(st.integers(1, 5))):
        array = draw_step(data, array, bare)
    preview, expected = with_preview_levels(array), array.compute()
    assert preview.dtype == expected.dtype
    assert_array_equal(preview, expected)
    box = tuple(data.draw(st.slices(size).filter(lambda cut: cut.step)) for size in array.shape)
    if preview is not array:
        assert_array_equal(preview.data[box], expected.values[box])


@pytest.mark.slow
@given(data=st.data())
def test_crops_and_strides_leave_coarse_voxels_where_they_are(tmp_path_factory, data):
    array, levels = write(tmp_path_factory.mktemp("placed") / "a.zarr", numbered, chunks=SHAPE)
    cuts = {
        dim: slice(data.draw(st.integers(0, 4)), size - data.draw(st.integers(0, 4)))
        for dim, size in array.sizes.items()
    }
    strides = {dim: slice(None, None, data.draw(st.sampled_from([1, -1, -2]))) for dim in "kji"}
    computed = (array.isel(cuts) + 1).isel(strides).transpose(*data.draw(st.permutations("kji")))
    found = list_stored_levels(to_canonical(with_preview_levels(computed)))
    assert len(found) > 1
    # A stride may leave out level 1, so count from the coarsest.
    for (values, grid), level, factor in zip(found[:0:-1], levels[::-1], (4, 2), strict=False):
        index = np.stack(np.unravel_index(np.asarray(values) - 1, level.shape), -1)
        positions = np.stack([*np.indices(grid.shape), np.ones(grid.shape)], -1)
        world = (positions @ grid.index_to_world.T)[..., :3]
        assert_allclose(world, index * factor + (factor - 1) / 2)


def test_two_stores_use_the_levels_that_both_have(stores, tmp_path):
    a, a_levels = stores[0]
    b, b_levels = write(tmp_path / "b.zarr", noise(3), factors=(1, 4, 8))
    _, coarse = read_levels(with_preview_levels(a - b))
    assert_array_equal(coarse, a_levels[2] - b_levels[1])
    for factors in [(1,), (1, 8)]:
        difference = a - write(tmp_path / f"{len(factors)}.zarr", noise(4), factors)[0]
        assert with_preview_levels(difference) is difference


def test_labels_never_come_from_means(arrays, stores):
    a = arrays[0]
    for labels in (a // 10, a.where(a > 50, 0), xr.concat([a > 50, a], "time")):
        labels = labels.vox.as_labels()
        assert with_preview_levels(labels) is labels
    classes = with_preview_levels(xr.where(a > 50, 2, 1).vox.as_labels())
    assert classes.vox.is_labels
    assert_array_equal(read_levels(classes)[1], np.where(stores[0][1][1] > 50, 2, 1))
    # as_labels has discarded these levels.
    mask = a.vox.as_labels() == 17
    assert with_preview_levels(mask) is mask


def test_a_mask_of_an_atlas_uses_its_stored_levels(tmp_path):
    atlas, levels = write(tmp_path / "a.zarr", noise(5), extra={"image-label": {}})
    assert atlas.vox.is_labels
    for found, level in zip(read_levels(with_preview_levels(atlas == 17)), levels, strict=True):
        assert_array_equal(found, level == 17)


def test_the_array_itself_keeps_exact_levels():
    array = xvox.phantom(128) // 1000
    preview = with_preview_levels(array)
    exact = array.compute().vox.levels[1]
    assert (read_levels(preview)[1] != exact).any()
    assert_array_equal(array.vox.levels[1], exact)


def test_a_pyramid_says_whether_it_is_a_preview():
    def is_preview(array):
        return BrickPyramid(list_stored_levels(array), "mean", BlockCache(2**20)).is_preview

    stored = xvox.phantom(128)
    assert is_preview(with_preview_levels(stored > 5)[::-1, 3:])
    assert not is_preview(stored)
    assert not is_preview(stored[:70] > 5)


def test_a_preview_can_be_pickled(arrays):
    preview = with_preview_levels(arrays[0].where(arrays[1] > 50).vox.window(50, 64))
    assert_array_equal(read_levels(pickle.loads(pickle.dumps(preview)))[1], read_levels(preview)[1])


def test_shared_steps_are_traced_and_evaluated_once(stores):
    array, levels = stores[0]
    for _ in range(60):
        array = np.maximum(array, array)
    assert_array_equal(read_levels(with_preview_levels(array))[2], levels[2])


@pytest.fixture
def huge(server):
    server.fault = terabytes.answer
    return xvox.open(f"{server.url}/huge.zarr")


def test_a_box_reads_and_counts_only_the_chunks_under_it(huge, server):
    other = xvox.open(f"{server.url}/other.zarr")
    array = huge.where(huge > 45, 0) + other
    preview = with_preview_levels(array)
    assert not server.chunks
    assert find_origins(preview[5:].data) == find_origins(array.data)
    assert len(find_origins(preview.data)) == 2
    before = get_network(preview.data).total_bytes
    values = terabytes.values_at(0, *np.ogrid[640:650, 0:10, 70:80])
    assert_array_equal(preview[640:650, :10, 70:80], np.where(values > 45, values, 0) + values)
    assert sorted(server.chunks) == ["/huge.zarr/0/c/10/0/1", "/other.zarr/0/c/10/0/1"]
    assert get_network(preview.data).total_bytes - before >= 2 * 64**3


def test_the_blocks_of_a_crop_are_the_stored_chunks(huge, server):
    preview = with_preview_levels((huge[10:1000, 300:20:-1, 70:700] > 45)[5:])
    pyramid = BrickPyramid(list_stored_levels(preview), "max", BlockCache(2**24))
    for level in (0, 1):
        server.requests.clear()
        pyramid.read_voxel(level, (100, 100, 100))
        assert len(server.chunks) == 1


@pytest.mark.slow
def test_tracing_terabytes_builds_no_tasks(huge):
    array = (xr.concat([huge, huge * 2], "channel") > 45).isel(channel=[1, 0], k=slice(9, None))
    lazy = [layer for layer in array.data.dask.layers.values() if not layer.is_materialized()]
    assert with_preview_levels(array) is not array
    assert lazy
    assert not any(layer.is_materialized() for layer in lazy)


@pytest.mark.slow
@pytest.mark.parametrize("picture", ["render", "plot"])
def test_a_threshold_of_terabytes_is_drawn_from_megabytes(huge, picture, request):
    if picture == "render":
        request.getfixturevalue("gpu")
        view = (huge > 50).vox.render()
        assert view.snapshot()[320, 320, :3].any()
        texts = [shape.get("text") for shape in view._model.annotate(view._model.layout)]
    else:
        texts = (huge > 50).vox.plot().info["description"].splitlines()
    assert "preview, computed from a coarse level" in texts
    assert 0 < huge.vox.network.total_bytes < 200e6


@pytest.mark.slow
def test_whole_numbers_made_from_a_mask_are_previewed_as_labels(huge):
    picture = huge.vox.plot(plane="z", labels=xr.where(huge > 50, 2, 0))
    assert "preview" in picture.info["description"]
    assert huge.vox.network.total_bytes < 200e6


def test_a_result_whose_coarse_levels_are_all_nan_takes_its_window_from_level_0(huge):
    description = huge.where(huge < 59).vox.plot(plane="z").info["description"]
    assert "window 40 to 58" in description
