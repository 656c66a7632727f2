"""b-values and gradient directions, as each maker states them."""

import nibabel
import numpy as np
import pytest
from numpy.testing import assert_allclose
from pydicom import uid

import xvox
from support.dicom import csa_header, enhanced, geometry, image, item, mosaic_of, write, write_run
from support.volumes import affine

TURNED = affine(degrees=(20, -10, 8))
B_VALUES = [0, 1000, 2000]
LPS = np.array([[0, 0, 0], [2, -3, 6], [-4, 8, 1]]) / [[1], [7], [9]]
RAS = LPS * [-1, -1, 1]


def gradients(da):
    return np.stack([da[f"gradient_{axis}"] for axis in "xyz"], axis=-1)


def siemens(b, g):
    block = (0x19, "SIEMENS MR HEADER")
    return {"private": [(*block, 0x0C, "IS", b), (*block, 0x0E, "FD", g)]}


def siemens_csa(b, g):
    header = csa_header(B_value=(b"IS", [b]), DiffusionGradientDirection=(b"FD", np.round(g, 9)))
    return {"private": [(0x29, "SIEMENS CSA HEADER", 0x10, "OB", header)]}


def philips(b, g):
    """Philips gives the unweighted volume a direction too."""
    parts = [(0x2005, "Philips MR Imaging DD 001", 0xB0 + n, "FL", g[n] or 0.577) for n in range(3)]
    other = (0x2005, "Philips MR Imaging DD 002", 0xB0, "FL", 9)
    return {"private": [(0x2001, "Philips Imaging DD 001", 3, "FL", b), other, *parts]}


def standard(b, g):
    return {"DiffusionBValue": b, "DiffusionGradientOrientation": g} if b else {}


@pytest.mark.parametrize("syntax", [None, uid.ImplicitVRLittleEndian])
@pytest.mark.parametrize("maker", [standard, siemens, siemens_csa, philips])
def test_directions_in_the_patient_do_not_turn_with_the_slices(tmp_path, maker, syntax):
    each = lambda n, k: maker(B_VALUES[n], LPS[n].tolist())  # noqa: E731
    da = xvox.open(write_run(tmp_path, 3, 2, each, TURNED, syntax))
    assert (da.dims[0], da.b_value.values.tolist()) == ("volume", B_VALUES)
    assert_allclose(gradients(da), RAS, atol=1e-6)


def test_elements_that_lost_their_creator_count_only_for_their_maker(tmp_path):
    for maker in ("SIEMENS", "ACME"):
        dataset = image(np.ones((4, 6), "int16"), Manufacturer=maker)
        dataset.add_new(0x0019100C, "IS", 700)
        dataset.add_new(0x0019100E, "FD", LPS[1].tolist())
        da = xvox.open(write(tmp_path / maker, dataset))
        assert da.coords.get("b_value", 0) == 700 * (maker == "SIEMENS")


def test_a_mosaic(tmp_path):
    for n, b in enumerate(B_VALUES):
        direction = np.round(LPS[n], 9) if b else []
        csa = {"B_value": (b"IS", [b]), "DiffusionGradientDirection": (b"FD", direction)}
        write(tmp_path / f"{n}.dcm", mosaic_of(3, csa, InstanceNumber=n))
    assert_allclose(gradients(xvox.open(tmp_path)), RAS, atol=1e-6)


def test_enhanced_frames_with_a_direction_a_b_matrix_or_neither(tmp_path):
    upper = (2000 * np.outer(LPS[2], LPS[2]))[np.triu_indices(3)]
    pairs = ("XX", "XY", "XZ", "YY", "YZ", "ZZ")
    matrix = item(**{f"DiffusionBValue{p}": b for p, b in zip(pairs, upper, strict=True)})
    stated = {"DiffusionGradientDirectionSequence": [item(DiffusionGradientOrientation=[*LPS[1]])]}
    groups = [
        {"DiffusionBValue": 1000, **stated},
        {"DiffusionDirectionality": "BMATRIX", "DiffusionBMatrixSequence": [matrix]},
        {"DiffusionBValue": 1000, "DiffusionDirectionality": "ISOTROPIC", **stated},
    ]
    each = lambda n: {"MRDiffusionSequence": groups[n]}  # noqa: E731
    da = xvox.open(write(tmp_path / "a", enhanced(np.ones((3, 4, 6), "i2"), TURNED, [0] * 3, each)))
    assert_allclose(da.b_value, [1000, 2000, 1000])
    assert_allclose((gradients(da) * RAS[[1, 2, 1]]).sum(axis=1) ** 2, [1, 1, 0], atol=1e-9)


def ge(b, g):
    parts = [(0x19, "GEMS_ACQU_01", 0xBB + n, "DS", f"{g[n]:.6f}") for n in range(3)]
    return {"private": [(0x43, "GEMS_PARM_01", 0x39, "IS", [b, 8, 0, 0]), *parts]}


# In RAS, as dcm2niix 1.0.20260724 places the stated direction (2, -3, 6).
@pytest.mark.parametrize(
    ("cosines", "phase", "expected"),
    [
        ((1, 0, 0, 0, 1, 0), "COL", (2, -3, 6)),
        ((1, 0, 0, 0, 1, 0), "ROW", (-3, -2, 6)),
        ((0, 1, 0, 0, 0, -1), "COL", (-6, -2, 3)),
        ((0, 1, 0, 0, 0, -1), "ROW", (-6, 3, 2)),
        ((1, 0, 0, 0, 0, -1), "COL", (2, -6, 3)),
        ((1, 0, 0, 0, 0, -1), "ROW", (3, -6, -2)),
    ],
)
def test_ge_states_directions_along_its_encoding_axes(tmp_path, cosines, phase, expected):
    tags = {"ImageOrientationPatient": list(cosines), "InPlanePhaseEncodingDirection": phase}
    da = xvox.open(write_run(tmp_path, 2, 1, lambda n, k: ge(1000 * n, LPS[n]), **tags))
    assert_allclose(7 * gradients(da), [(0, 0, 0), expected], atol=1e-4)


def test_ge_shortens_the_gradients_of_lower_shells(tmp_path):
    each = lambda n, k: ge(10**9 + 2000, LPS[1] * [1, 0.5][n])  # noqa: E731
    da = xvox.open(write_run(tmp_path, 2, 2, each, TURNED, InPlanePhaseEncodingDirection="COL"))
    assert da.b_value.values.tolist() == [2000, 500]
    voxel_axes = TURNED[2::-1, 2::-1] / np.linalg.norm(TURNED[2::-1, 2::-1], axis=0)
    assert_allclose(np.abs(gradients(da) @ voxel_axes), np.abs(LPS[[1, 1]]), atol=1e-5)


def test_directions_along_unknown_axes_are_left_out(tmp_path):
    with pytest.warns(xvox.XvoxWarning, match="diffusion directions .* are left out"):
        da = xvox.open(write_run(tmp_path, 2, 2, lambda n, k: ge(1000 * n, LPS[n])))
    assert da.b_value.values.tolist() == [0, 1000]
    assert "gradient_x" not in da.coords


def test_united_imaging_states_directions_along_the_image(tmp_path):
    block = (0x65, "Image Private Header")

    def each(n, k):
        return {"private": [(*block, 9, "FD", 990.5 * n), (*block, 0x37, "FD", [0, n, 0])]}

    da = xvox.open(write_run(tmp_path, 2, 2, each, TURNED))
    assert_allclose(
        gradients(da)[1], np.multiply(geometry(TURNED, 0)[1][3:], [-1, -1, 1]), atol=1e-6
    )


def test_zero_b_values_throughout_are_no_diffusion(tmp_path):
    each = lambda n, k: {"TriggerTime": n, **philips(0, [0, 0, 0])}  # noqa: E731
    da = xvox.open(write_run(tmp_path, 2, 2, each))
    assert set(da.coords) == {"time", *"kjizyx"}


def test_a_real_series_is_saved_with_the_directions_of_dcm2niix(shared, tmp_path):
    xvox.open(shared / "corpus/dicom/mr_4d_oblique").vox.save(tmp_path / "a.nii")
    axes = nibabel.load(tmp_path / "a.nii").affine[:3, :3]
    axes /= np.linalg.norm(axes, axis=0)
    ours = np.loadtxt(tmp_path / "a.bvec")[:, 1] * [-np.sign(np.linalg.det(axes)), 1, 1]
    assert_allclose(axes @ ours, [-0.2937, 0.9532, -0.0647], atol=1e-3)
    assert np.loadtxt(tmp_path / "a.bval").tolist() == [0, 1500]
