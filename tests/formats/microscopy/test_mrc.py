import itertools
import struct

import mrcfile
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xvox
from support.other_formats import write_mrc
from support.reading import assert_holds, codes, patch
from support.volumes import affine, numbered, world_of

VALUES = numbered((3, 4, 5), "float32")
PLAIN = affine(origin=(0, 0, 0))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.mrc"


def stamp_as_imod(path, flags):
    return patch(path, 152, struct.pack("<2i", 1146047817, flags))


@pytest.mark.parametrize("dtype", ["i1", "<i2", ">i2", "<f4", ">f4", "<c8", "<u2", "<f2"])
def test_modes_and_byte_orders(path, dtype):
    values = (VALUES - 9 * (dtype != "<u2")).astype(dtype)
    da = xvox.open(write_mrc(path, values))
    assert_holds(da, mrcfile.read(path), PLAIN)
    assert (da.dtype, da.vox.affine.units) == (values.dtype.newbyteorder("="), "angstrom")
    assert_holds(xvox.open(patch(path, 212, b"\x44\x44\0\0")), values, PLAIN)  # a wrong stamp


@pytest.mark.parametrize("axes", list(itertools.permutations((1, 2, 3))))
def test_start_indices_follow_the_axis_order_and_the_origin_does_not(path, axes):
    fields = dict(zip(("mapc", "mapr", "maps"), axes, strict=True))
    da = xvox.open(write_mrc(path, VALUES, nxstart=10, nystart=-20, nzstart=30, **fields))
    indices = np.zeros(3)
    indices[np.subtract(axes, 1)] = 10 + 4, -20 + 1, 30 + 2
    assert_array_equal(da, VALUES)
    assert_allclose(world_of(da[2, 1, 4])[::-1], indices * (1.25, 0.5, 2))
    da = xvox.open(write_mrc(path, VALUES, origin=(7, 8, 9), **fields))
    assert da.vox.origin == {"x": 7, "y": 8, "z": 9}


def test_a_triclinic_cell_has_its_angles(path):
    matrix = xvox.open(write_mrc(path, VALUES, (1, 1, 1), cellb=(70, 100, 115))).vox.affine
    c, b, a = matrix.voxel_to_world[:3, :3].T
    assert_allclose(np.degrees(np.arccos([b @ c, a @ c, a @ b])), (70, 100, 115))
    assert (a.tolist(), b[0]) == ([0, 0, 1], 0)
    assert min(b[1], c[0]) > 0


def test_the_origin_wins_with_a_warning_if_the_start_indices_disagree(path):
    assert xvox.open(write_mrc(path, VALUES, origin=(5, 0, 0), nxstart=4)).vox.origin["x"] == 5
    with pytest.warns(xvox.XvoxWarning, match="by its start indices"):
        assert xvox.open(write_mrc(path, VALUES, origin=(6, 0, 0), nxstart=4)).vox.origin["x"] == 6
    with pytest.warns(xvox.XvoxWarning, match="unusable origin"):
        da = xvox.open(write_mrc(path, VALUES, origin=(np.nan, 0, 0), nxstart=4))
    assert da.vox.origin["x"] == 5


@pytest.mark.parametrize(("flags", "x", "dtype"), [(0, -6, "u1"), (5, 6, "i1")])
def test_imods_flags_give_the_signs_of_the_origin_and_of_bytes(path, flags, x, dtype):
    write_mrc(path, VALUES.astype("i1"), origin=(6, 0, 0), nversion=0)
    da = xvox.open(stamp_as_imod(path, flags))
    assert (da.vox.origin["x"], da.dtype) == (x, dtype)


def test_bytes_whose_stated_range_passes_127_are_unsigned(path):
    values = VALUES.astype("u1") + 150
    assert_array_equal(xvox.open(write_mrc(path, values.view("i1"), dmin=150, dmax=209)), values)


def test_colours_are_channels(path):
    values = numbered((3, 4, 5, 3), "uint8")
    da = xvox.open(write_mrc(path, values.reshape(3, 4, 15).view("i1"), mode=16, nx=5))
    assert_array_equal(da.sel(channel="G"), values[..., 1])


def test_stacks_are_not_taken_for_volumes(path):
    da = xvox.open(write_mrc(path, numbered((2, 3, 4, 5), "int16")))
    assert da.dims == ("volume", "k", "j", "i")
    assert_holds(da, mrcfile.read(path), PLAIN)
    with mrcfile.new(path, VALUES, overwrite=True) as file:
        file.set_image_stack()
        file.voxel_size = 1.25, 0.5, 2
    assert xvox.open(path).dims == ("section", "k", "j", "i")
    assert_holds(xvox.open(path), VALUES[:, None], PLAIN)
    assert_holds(xvox.open(path, stack=False), VALUES, PLAIN)
    assert xvox.open(write_mrc(path, VALUES, ispg=0)).ndim == 3  # an older tomogram
    assert xvox.open(path, stack=True).ndim == xvox.open(path.rename(f"{path}s")).ndim == 4


def test_an_absent_voxel_size_stays_unknown_until_it_is_stated(path):
    with pytest.warns(xvox.XvoxWarning, match="no voxel size"):
        assert xvox.open(write_mrc(path, VALUES, (0, 0, 0), nxstart=3)).vox.affine.units is None
    da = xvox.open(path, spacing=2, units="nm")
    assert (da.vox.affine.units, da.vox.origin["x"]) == ("nm", 6)
    da = xvox.open(write_mrc(path, VALUES, origin=(70, 0, 0)), units="nm")
    assert_holds(da, VALUES, affine((0.2, 0.05, 0.125), (0, 0, 7)))


def test_a_gzipped_map_with_an_extended_header_is_known_by_content(tmp_path, server):
    with mrcfile.new(tmp_path / "emd_1.map.gz", VALUES, "gzip") as file:
        file.set_extended_header(np.ones(80, "u1"))
        file.voxel_size = 1.25, 0.5, 2
    for source in (tmp_path / "emd_1.map.gz", f"{server.url}/emd_1.map.gz"):
        assert_holds(xvox.open(source), VALUES, PLAIN)
        assert codes(xvox.validate_orientation(source)) == ["orientation-absent"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"mode": 101}, "4-bit"),
        ({"mode": 7}, "no known mode"),
        ({"mapr": 1}, "order of axes"),
        ({"nz": 4}, "truncated"),
        ({"nx": 2**30}, "limits"),
        ({"nsymbt": -4}, "nsymbt"),
        ({"ispg": 401, "mz": 2}, "volumes of 2"),
        ({"cellb": (10, 10, 170)}, "angles"),
        ({"extra1": b"\xa0\xc0" + bytes(6)}, "DeltaVision"),
    ],
)
def test_a_bad_header_is_refused_by_name_and_cause(path, fields, cause):
    with pytest.raises(ValueError, match=rf"a\.mrc.*{cause}"):
        xvox.open(write_mrc(path, VALUES, **fields))
    assert not xvox.validate_orientation(path).ok
