"""Gradients and b-values in NIfTI's and NRRD's files."""

import nibabel
import nrrd
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xvox
from support.nrrd_files import write_by_hand
from support.volumes import affine, numbered, swap_order, write_nifti

BVEC = np.array([[0, 0.6, 0.48, -1], [0, 0.8, 0.6, 0], [0, 0, 0.64, 0]])
BVAL = [0, 1000, 2000, 500]
TILTED = affine(degrees=(20, -10, 8))
CLEAN = "0 0.6 0.48 -1\n0 0.8 0.6 0\n0 0 0.64 0\n"


def write_dwi(path, matrix=TILTED, bvec=CLEAN, bval="0 1000 2000 500\n", count=4):
    path.with_suffix(".bvec").write_bytes(bvec if isinstance(bvec, bytes) else bvec.encode())
    path.with_suffix(".bval").write_text(bval)
    return write_nifti(path, numbered((count, 3, 4, 5), "int16"), matrix)


def by_fsl(path):
    axes = nibabel.load(path).affine[:3, :3]
    table = np.loadtxt(path.with_suffix(".bvec"), ndmin=2)
    table[0] *= -1 if np.linalg.det(axes) > 0 else 1
    return (axes / np.linalg.norm(axes, axis=0) @ table).T


def gradients(da):
    return np.column_stack([da[f"gradient_{axis}"] for axis in "xyz"])


def by_namic(path):
    header = nrrd.read_header(str(path))
    rows = [header[f"DWMRI_gradient_{n:04}"].split() for n in range(header["sizes"][-1])]
    table = np.array(rows, float) @ header["measurement frame"] * (-1, -1, 1)
    lengths = np.linalg.norm(table, axis=1)
    return table / np.maximum(lengths, 1e-9)[:, None], float(header["DWMRI_b-value"]) * lengths**2


@pytest.fixture
def path(tmp_path):
    return tmp_path / "dwi.nii"


@pytest.mark.parametrize("matrix", [TILTED, affine((2, 0.5, -1.25), degrees=(5, 40, 0))])
@pytest.mark.parametrize("code", ["RAS", "LAS", "PIR", "SLA"])
def test_directions_stay_in_the_body_through_selection_and_conversion(path, matrix, code):
    da = xvox.open(write_dwi(path, matrix))
    assert_allclose(gradients(da), by_fsl(path), atol=1e-6)
    turn = affine((1, 1, 1), degrees=(0, 30, 10))
    part = da[[0, 1, 3]].vox.reorient(code).vox.affine.apply(turn)
    expected = by_fsl(path)[[0, 1, 3]] @ swap_order(turn)[:3, :3].T
    part.vox.affine.convert_units("um").vox.save(path.with_name("b.nrrd"))
    directions, b_values = by_namic(path.with_name("b.nrrd"))
    assert_allclose(directions, expected, atol=1e-6)
    assert_allclose(b_values, [0, 1000, 500])
    with pytest.warns(xvox.XvoxWarning, match="uneven times"):
        xvox.open(path.with_name("b.nrrd")).vox.save(path.with_name("c.nii"))
    assert_allclose(by_fsl(path.with_name("c.nii")), expected, atol=1e-5)
    assert path.with_name("c.bval").read_text() == "0 1000 500\n"


@pytest.mark.parametrize(
    "text",
    [
        b"\xef\xbb\xbf" + CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.encode("utf-16"),
        CLEAN.replace(" ", "\t").rstrip(),
        CLEAN.replace(" ", ","),
        CLEAN.replace(" ", ", "),
        CLEAN.replace(".", ",").replace(" ", ";"),
        f"# from the scanner\n\n{CLEAN}\n\n",
        "nan nan nan\n0.6 0.8 0\n4.8e-01 0.6 0.64\n-1 0 0\n",
    ],
)
def test_tables_as_users_save_them(path, text):
    expected = by_fsl(write_dwi(path))
    da = xvox.open(write_dwi(path, bvec=text, bval="0\n1000\n2e3\n500.0"))
    assert_allclose(gradients(da), expected, atol=1e-6)
    assert (da.b_value.values.tolist(), da.b_value.units) == (BVAL, "s/mm^2")


@pytest.mark.parametrize("rows", [BVEC[:, 1:], BVEC[:, 1:].T])
def test_three_directions_in_rows_are_told_by_their_lengths(path, rows):
    text = "\n".join(" ".join(map(str, row)) for row in rows)
    da = xvox.open(write_dwi(path, affine((1, 1, -1)), text, "1 1 1", count=3))
    assert_allclose(gradients(da), BVEC[:, 1:].T * (-1, 1, 1))


def test_tables_that_do_not_fit_are_named(path):
    with pytest.warns(xvox.XvoxWarning, match=r"4 volumes, and dwi\.bval"):
        assert "b_value" not in xvox.open(write_dwi(path, bval="0 1000")).coords
    with pytest.warns(xvox.XvoxWarning, match="length 1"):
        xvox.open(write_dwi(path, bvec=CLEAN.replace("-1", "-0.5")))
    with pytest.raises(ValueError, match=r"dwi\.bvec is no table.*sidecar=False"):
        xvox.open(write_dwi(path, bvec="x y z"))
    assert "b_value" not in xvox.open(path, sidecar=False).coords


def test_tables_are_inherited_in_a_bids_dataset(path):
    expected = by_fsl(write_dwi(path))
    path.with_name("dataset_description.json").write_text("{}")
    (folder := path.parent / "sub-1/dwi").mkdir(parents=True)
    (folder / "sub-1_dwi.bval").write_text("0 5 6 7")
    da = xvox.open(path.rename(folder / "sub-1_dwi.nii"))
    assert_allclose(gradients(da), expected, atol=1e-6)
    assert da.b_value.values.tolist() == [0, 5, 6, 7]


def test_tables_are_replaced_and_removed_with_their_image(path):
    da = xvox.open(write_dwi(path))
    da.vox.save(path.with_suffix(".nii.gz"))
    assert path.with_suffix(".bvec").read_text() == CLEAN
    with pytest.raises(FileExistsError, match=r"share dwi\.bv"):
        da.vox.reorient("PIR").vox.save(path.with_suffix(".nii.gz"), overwrite=True)
    da[2].vox.save(target := path.with_name("b.nii"))
    assert_allclose(by_fsl(target), by_fsl(path)[2:3], atol=1e-6)
    assert_allclose(gradients(xvox.open(target)), by_fsl(path)[2:3], atol=1e-6)
    target.unlink()
    target.with_suffix(".json").unlink()
    with pytest.raises(FileExistsError, match=r"b\.bval exists"):
        da.mean("time").vox.save(target)
    da.mean("time").vox.save(target, overwrite=True)
    assert [file.name for file in path.parent.glob("b.*")] == ["b.nii"]


def open_nrrd(tmp_path, *keys, count=3, **fields):
    place = {"space": "LPS", "space_directions": "(1,0,0) (0,1,0) (0,0,1) none"}
    fields = {"sizes": f"2 2 2 {count}", "kinds": "space space space vector", **place, **fields}
    pairs = ["modality:=DWMRI", "DWMRI_b-value:=2000", *(f"DWMRI_{key}" for key in keys)]
    data = bytes(32 * count)
    return xvox.open(write_by_hand(tmp_path / "a.nrrd", data, pairs, type="float", **fields))


def test_the_longest_gradient_has_the_nominal_b_value(tmp_path):
    keys = ["gradient_0000:=1 1 0", "NEX_0000:=2", "gradient_0002:=0 0 1"]
    da = open_nrrd(tmp_path, *keys, measurement_frame="(0,1,0) (0,0,1) (1,0,0)")
    assert_allclose(gradients(da), [(0, -(0.5**0.5), 0.5**0.5)] * 2 + [(-1, 0, 0)])
    assert (da.b_value.values.tolist(), da.attrs) == ([2000, 2000, 1000], {})
    da[2:].vox.save(tmp_path / "b.nrrd")
    assert xvox.open(tmp_path / "b.nrrd").b_value.values.tolist() == [1000]


def test_b_matrices_give_directions_and_b_values(tmp_path):
    rows = ["0 0 0 0 0 0", "0.36 0 -0.48 0 0 0.64", "0 0 0 0.25 0 0"]
    da = open_nrrd(tmp_path, *(f"B-matrix_{n:04}:={row}" for n, row in enumerate(rows)))
    assert_allclose(gradients(da), [(0, 0, 0), (0.6, 0, 0.8), (0, -1, 0)], atol=1e-9)
    assert_array_equal(da.b_value, [0, 2000, 500])


def test_missing_gradients_are_named(tmp_path):
    with pytest.warns(xvox.XvoxWarning, match=r"a\.nrrd opens without diffusion gradients"):
        assert "gradient_x" not in open_nrrd(tmp_path, "gradient_0000:=1 0 0").coords


def test_a_weighted_volume_without_a_direction_keeps_its_b_value(path):
    da = xvox.open(write_dwi(path, bval="900 1000 2000 500"))
    with pytest.warns(xvox.XvoxWarning, match="take it for b = 0"):
        da.vox.save(path.with_suffix(".nrrd"))
    copy = xvox.open(path.with_suffix(".nrrd"))
    assert copy.b_value.values.tolist() == [900, 1000, 2000, 500]
    assert_allclose(gradients(copy), gradients(da))
