from pathlib import Path

import nibabel
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import xvox
from support.other_formats import write_mgh
from support.reading import assert_holds, codes, patch
from support.volumes import OBLIQUE, affine, numbered, restored, swap_order

VALUES = numbered((3, 4, 5), "int16")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.mgh"


@pytest.mark.parametrize("dtype", ["u1", "i2", "i4", "f4"])
def test_an_oblique_coronal_volume_is_where_it_was_put(path, dtype):
    values, matrix = restored(VALUES.astype(dtype), OBLIQUE, (1, 0, 2), (1, -1, -1))
    da = xvox.open(write_mgh(path, values, matrix).rename(path.with_name("unnamed")))
    assert_holds(da, values, matrix, atol=1e-5)  # The header has float32.
    assert (da.dtype, da.vox.affine.units) == (dtype, "mm")
    assert xvox.validate_orientation(path.with_name("unnamed"), expect="LIA").ok


def test_nibabels_own_file():
    image = nibabel.load(path := Path(nibabel.__file__).parent / "tests/data/test.mgz")
    da = xvox.open(path, read_footer=True)
    assert_holds(da, np.asarray(image.dataobj).T, swap_order(image.affine))
    assert da.time[1] == float(image.header["tr"]) / 1000


def test_the_footer_of_a_gzipped_file_is_read_only_on_request(path):
    values, packed = numbered((2, 3, 4, 5)), path.with_suffix(".mgz")
    time = xvox.open(write_mgh(path, values, affine(), tr=2300)).time
    assert (time.values.tolist(), time.attrs["units"]) == ([0, 2.3], "s")
    assert xvox.open(write_mgh(packed, values, affine(), tr=2300)).time.attrs["units"] == "unknown"
    assert_array_equal(xvox.open(packed, read_footer=True).time, time)
    path.write_bytes(path.read_bytes()[: 284 + values.nbytes])
    assert xvox.open(path).time.attrs["units"] == "unknown"


def test_a_geometry_that_is_marked_invalid_stays_unknown(path):
    da = xvox.open(patch(write_mgh(path, VALUES, OBLIQUE), 28, b"\0\0"))
    assert (da.vox.orientation, da.vox.affine.units) == ({}, None)
    assert "orientation-absent" in codes(xvox.validate_orientation(path))


def test_the_intent_marks_labels_and_warps(path):
    assert xvox.open(patch(write_mgh(path, VALUES, OBLIQUE), 2, b"\1")).vox.is_labels
    write_mgh(path, numbered((3, 3, 4, 5), "f4"), OBLIQUE)
    assert xvox.open(patch(path, 2, b"\3")).dims[0] == "channel"


@pytest.mark.parametrize(
    ("offset", "data", "cause"),
    [(3, b"\2", "version"), (23, b"\2", "type 2"), (7, b"\x63", "truncated"), (4, b"\1", "limits")],
)
def test_a_bad_header_is_refused_by_name_and_cause(path, offset, data, cause):
    with pytest.raises(ValueError, match=rf"a\.mgh.*{cause}"):
        xvox.open(patch(write_mgh(path, VALUES, OBLIQUE), offset, data))
