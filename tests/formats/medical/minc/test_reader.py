import gzip
import itertools
import pickle
import sys
import warnings

import h5py
import nibabel
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xvox
from support.minc import CONTRACT, SPACE, dimensions_of, write_minc1, write_minc2
from support.volumes import OBLIQUE, affine, dense_world, numbered, restored, world_of

VALUES = numbered((3, 4, 5), "int16")
PLAIN = dimensions_of(affine())


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.mnc"


@pytest.fixture(params=[write_minc1, write_minc2])
def write(request, path):
    return lambda *arguments, **options: request.param(path, *arguments, **options)


def change_attrs(name, **attrs):
    return PLAIN | {name: PLAIN[name] | attrs}


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_axis_names_steps_and_oblique_cosines_place_it(write, order):
    values, matrix = restored(VALUES, OBLIQUE, order, (1, -1, -1))
    path = write(np.ascontiguousarray(values), dimensions_of(matrix, [SPACE[n] for n in order]))
    da = xvox.open(path)
    assert_array_equal(da, values)
    assert_allclose(world_of(da), dense_world(VALUES.shape, OBLIQUE).reshape(-1, 3)[values])
    assert_allclose(da.vox.affine.voxel_to_world, nibabel.load(path).affine[[2, 1, 0, 3]])


def test_cosines_default_to_the_axes_and_the_step_carries_a_flip(write):
    path = write(VALUES, {"zspace": {}, "yspace": {"step": 3.0}, "xspace": {"step": -2.0}})
    assert_array_equal(xvox.open(path).vox.affine.voxel_to_world, np.diag([1, 3, -2, 1]))
    assert xvox.open(path).vox.orientation["i"] == "right-to-left"
    assert xvox.validate_orientation(path).axes["k"] == "right-to-left"  # as the suite names it


@pytest.mark.parametrize("scales", [(-1, 7), ([0, -5, 2], [1, 5, 2])])
def test_integers_stand_for_reals_through_the_valid_range(write, scales):
    path = write(VALUES, PLAIN, scales, valid_range=np.array([0.0, 100.0]))
    low, high = (np.reshape(end, (-1, 1, 1)) for end in scales)
    da = xvox.open(path)
    assert da.dtype == da.values.dtype == np.float32
    assert_allclose(da[::-2, 1:, ::2], (low + VALUES / 100 * (high - low))[::-2, 1:, ::2], 1e-6)
    assert_allclose(da, nibabel.load(path).get_fdata(), 1e-6)


def test_floats_are_not_scaled(write):
    assert_array_equal(xvox.open(write(VALUES.astype("f4"), PLAIN, (0, 7))), VALUES)


def test_units_are_those_of_the_fastest_axis(write):
    da = xvox.open(write(VALUES, change_attrs("zspace", units="cm")))
    assert (da.vox.affine.units, da.vox.spacing["k"], da.vox.origin["z"]) == ("mm", 20, -70)


def test_time_and_vectors_may_be_stored_anywhere(write):
    values, time = numbered((3, 2, 4, 5, 3), "uint8"), {"start": 1.0, "step": 2.5, "units": "s"}
    dimensions = {"zspace": {}, "time": time, "yspace": {}, "xspace": {}, "vector_dimension": {}}
    da = xvox.open(write(values, dimensions))
    assert_array_equal(da.transpose("k", "time", "j", "i", "channel"), values)
    assert (da.time.values.tolist(), da.time.attrs["units"]) == ([1, 3.5], "s")


def test_uneven_times_are_kept(write):
    time = {"spacing": "irregular", "values": [0, 1, 5], "units": "s"}
    da = xvox.open(write(numbered((3, 3, 4, 5), "int16"), {"time": time} | PLAIN))
    assert da.time.values.tolist() == [0, 1, 5]


@pytest.mark.parametrize("version", [1, 2])
def test_records_are_interleaved_along_an_unlimited_dimension(path, version):
    values, scales = numbered((2, 3, 3, 5), "uint8"), ([0, 0], [255, 510])
    write_minc1(path, values, {"time": {}} | PLAIN, scales, unlimited=True, version=version)
    assert_array_equal(xvox.open(path), values * np.reshape([1, 2], (2, 1, 1, 1)))


@pytest.mark.parametrize("name", CONTRACT)
def test_it_is_known_by_content_and_read_over_http(tmp_path, server, name):
    values = VALUES.astype("uint16") + 40000
    CONTRACT[name](tmp_path / name, values, OBLIQUE).rename(tmp_path / "scan")
    for source in (tmp_path / "scan", f"{server.url}/scan"):
        da = pickle.loads(pickle.dumps(xvox.open(source)))
        assert da.dtype == values.dtype
        assert_array_equal(da[1:, ::-2, 1::3], values[1:, ::-2, 1::3])
        assert_allclose(da.vox.affine.voxel_to_world, OBLIQUE, atol=1e-12)


@pytest.mark.parametrize(
    ("dimensions", "options", "cause"),
    [
        (change_attrs("zspace", spacing="irregular"), {}, "zspace has irregular spacing"),
        (change_attrs("xspace", step=0.0), {}, "steps and direction cosines"),
        (change_attrs("xspace", step="1,5"), {}, "xspace:step"),
        (change_attrs("xspace", direction_cosines=np.zeros(3)), {}, "direction cosines"),
        ({"a": {}, "b": {}, "xspace": {}}, {}, "dimensions"),
        (PLAIN, {"valid_range": np.array([0, 1e6])}, "valid_range"),
        (PLAIN, {"complete": "false"}, "incomplete"),
        (PLAIN, {"scales": (0, np.nan)}, "image-max holds NaN"),
    ],
)
def test_a_contradiction_is_refused_by_name_and_cause(write, dimensions, options, cause):
    with pytest.raises(ValueError, match=rf"a\.mnc.*{cause}"):
        xvox.open(write(VALUES, dimensions, **options))


@pytest.mark.parametrize("share", [0, 0.01, 0.3, 0.9])
def test_a_truncated_file_is_refused(write, share):
    path = write(VALUES, PLAIN)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(ValueError, match=r"a\.mnc.*(complete|cut short|truncated)"):
        xvox.open(path)


def test_other_hdf5_is_named(path):
    h5py.File(path, "w").close()
    with pytest.raises(ValueError, match="it is not MINC"):
        xvox.open(path)


@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_gzipped_minc2_is_read_in_any_order_and_its_checksum_is_verified(path, libver):
    values = np.random.default_rng(0).random((12, 256, 256), "f4")
    other = write_minc2(path.with_name("b.mnc"), values, PLAIN)
    with h5py.File(other) as old, h5py.File(path, "w", libver=libver) as new:
        old.copy("minc-2.0", new)
    packed = gzip.compress(path.read_bytes(), 0)
    path.write_bytes(packed)
    da = xvox.open(path)
    for k in (11, 0, 6):
        assert_array_equal(da[k], values[k])
    path.write_bytes(packed.replace(values[5, 0, :2].tobytes(), bytes(8)))
    with pytest.raises((OSError, ValueError), match=r"a\.mnc.*gzip stream is damaged"):
        xvox.open(path).compute()
    path.write_bytes(packed[: len(packed) // 2])
    with pytest.raises((OSError, ValueError), match=r"a\.mnc.*cut short"):
        xvox.open(path).compute()


def test_a_missing_extra_names_its_command(path, monkeypatch):
    write_minc2(path, VALUES, PLAIN)
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ImportError, match=r"xvox\[hdf5\]"):
        xvox.open(path)


def test_a_fuzzed_netcdf_header_opens_or_is_refused_by_name(path):
    whole, rng = write_minc1(path, VALUES, PLAIN).read_bytes(), np.random.default_rng(0)
    refusals = []
    for _ in range(150):
        damaged = np.frombuffer(whole, np.uint8).copy()
        damaged[rng.integers(len(whole), size=2)] = rng.choice([0, 1, 2, 6, 127, 255], 2)
        path.write_bytes(damaged)
        try:
            with warnings.catch_warnings(action="ignore", category=xvox.XvoxWarning):
                xvox.open(path).compute()
        except (OSError, ValueError) as error:
            refusals.append(str(error))
    assert refusals
    assert all("a.mnc" in message for message in refusals)
