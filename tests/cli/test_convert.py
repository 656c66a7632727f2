"""``xvox convert`` and ``xvox info``, run in this process."""

import nibabel
import numpy as np
import pytest
from numpy.testing import assert_allclose

from support.dicom import write_series
from support.volumes import affine, dense_world, numbered, shifted, swap_order, write_nifti
from xvox.cli.main import main

pytestmark = pytest.mark.filterwarnings("always::xvox.XvoxWarning")

TURNED = affine(degrees=(10, -5, 8))


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return lambda line: (main(line.split()), *capsys.readouterr())


def write_ramp(folder, ks):
    """A series whose values are 100 times their place along k, plus that along i."""
    values = 100 * np.reshape(ks, (-1, 1, 1)) + np.arange(5) + np.zeros((4, 1))
    return write_series(folder, np.rint(values).astype("uint16"), TURNED, ks)


@pytest.mark.parametrize("ks", [[0, 1, 2, 4, 5], [0, 1, 2, 3.4, 4.8, 6.2]], ids=["gap", "uneven"])
def test_uneven_slices_are_resampled_with_a_notice(run, tmp_path, ks):
    write_ramp(tmp_path / "ct", ks)
    code, out, err = run("convert ct a.nii.gz --quiet")
    assert (code, out) == (0, "a.nii.gz\n")
    assert "is resampled to the spacing" in err
    image = nibabel.load("a.nii.gz")
    values = image.get_fdata().T
    to_source = np.linalg.inv(TURNED) @ swap_order(image.affine)
    k, _, i = np.moveaxis(dense_world(values.shape, to_source), -1, 0)
    assert_allclose([k.min(), k.max()], [0, ks[-1]], atol=0.5)
    assert_allclose(values, 100 * k.clip(0, ks[-1]) + i, atol=0.51)


def test_even_slices_are_converted_without_a_word(run, tmp_path):
    write_ramp(tmp_path / "ct", [0, 1, 2])
    assert run("convert ct a.nii --quiet") == (0, "a.nii\n", "")
    assert_allclose(swap_order(nibabel.load("a.nii").affine), TURNED, atol=1e-5)
    assert all(b"Quixote" not in file.read_bytes() for file in tmp_path.glob("a.*"))


@pytest.mark.parametrize(
    ("ks", "fact"), [([0, 1, 2, 4], "k=uneven"), ([0, 1, 2.4, 3.8], "poses      4")]
)
def test_info_describes_uneven_slices(run, tmp_path, ks, fact):
    write_ramp(tmp_path / "ct", ks)
    code, out, _ = run("info ct")
    assert code == 0
    assert all(text in out for text in (fact, "j=0.5  i=1.25", "z=-7  y=10", "i: left-to-right"))


@pytest.fixture
def two_forms(tmp_path):
    image = nibabel.Nifti1Image(numbered((5, 4, 3)), swap_order(affine()))
    image.set_qform(swap_order(shifted(z=100) @ affine()), 1)
    image.to_filename(tmp_path / "two.nii")


def test_a_formats_options_are_passed_on(run, two_forms):
    assert "z=-7 " in run("info two.nii")[1]
    assert "z=93 " in run("info two.nii --option coordinate_affine=qform --option sidecar=false")[1]
    assert run("convert two.nii a.nii --sform world_to_qform")[0] == 0
    assert nibabel.load("a.nii").affine[2, 3] == 93


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("info a.nii --option nope=1", "It has coordinate_affine, sidecar"),
        ("info a.nii --option level=1", "not an option of a format"),
        ("info a.nii --option coordinate_affine=7", "no form 7"),
        ("info a.nii --option sidecar=no", "sidecar must be true or false"),
        ("convert a.nii b.nii --sform moon", "is no space"),
        ("convert a.nii b.zarr --qform world", "for nifti only"),
        ("convert a.nii b.nii --ome-version 0.5", "version 0.5"),
        ("convert a.nii b.hdr --to nifti", "End the name with .nii"),
        ("convert a.nii b.nii --to nifty", "not 'nifty'"),
        ("convert a.nii a.nii --overwrite", "is read from"),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(run, tmp_path, line, cause):
    write_nifti(tmp_path / "a.nii", numbered((3, 4, 5)))
    code, out, err = run(line)
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert cause in err
    assert [file.name for file in tmp_path.iterdir()] == ["a.nii"]
