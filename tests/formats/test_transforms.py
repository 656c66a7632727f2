"""Transform files, against SimpleITK, nitransforms and the tools' own definitions."""

import pickle
import warnings
from pathlib import Path

import h5py
import nibabel
import nitransforms
import nrrd
import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage
from scipy.io import savemat

import xvox
from support.fields import (
    make_field,
    make_itk_affine,
    make_itk_field,
    make_itk_image,
    make_waves,
    move_with_itk,
)
from support.volumes import affine, places, shifted, swap_order, volume, write_nifti

FLIP = np.diag([1.0, -1, -1, 1])
POINTS = np.random.default_rng(0).uniform(-12, 12, (60, 3))
MOTION = affine((1.05, 0.95, 1), (1, -0.5, 0.7), (8, -6, 4), shear=0.1)
GRID = affine((2, 2.2, 1.7), (-8, -7, -8), (10, -15, 20))
WAVES = make_waves((9, 8, 10), GRID)
MOVING = volume(np.zeros((4, 5, 6), "f4"), affine((3, 1, 2), degrees=(10, -20, 5)))
FIXED = volume(np.zeros((7, 3, 5), "f4"), affine((1, 2, -1.5), (4, 2, -3), (-5, 8, 12)))
CENTRE = (10.123456789, -20, 30)


def make_linear_types():
    other_order = sitk.Euler3DTransform(CENTRE, 0.3, -0.2, 0.5, (1, 2, 3))
    other_order.SetComputeZYX(True)
    composed = sitk.ComposeScaleSkewVersor3DTransform()
    composed.SetParameters((0.1, 0.2, -0.1, 1, 2, 3, 1.1, 0.9, 1.2, 0.1, 0.2, 0.3))
    return [
        sitk.AffineTransform(MOTION[:3, :3].ravel().tolist(), (1, 2, 3), CENTRE),
        sitk.Euler3DTransform(CENTRE, 0.3, -0.2, 0.5, (1, 2, 3)),
        other_order,
        sitk.VersorRigid3DTransform((0, 0.6, 0.8), 0.4, (1, 2, 3), CENTRE),
        sitk.Similarity3DTransform(1.2, (0, 0.6, 0.8), 0.4, (1, 2, 3), CENTRE),
        sitk.TranslationTransform(3, (1, 2, 3)),
        composed,
    ]


def assert_moves_as_itk(ours, theirs, atol=1e-9):
    expected = move_with_itk(theirs, POINTS)
    assert_allclose(ours.transform_points(POINTS, "LPS"), expected, atol=atol)
    found = ours.transform_points(POINTS * [1, -1, -1], "RAS")
    assert_allclose(found * [1, -1, -1], expected, atol=atol)


@pytest.mark.parametrize("ending", [".tfm", ".txt", ".mat", ".h5"])
def test_every_linear_type_of_itk(ending, tmp_path):
    for theirs in make_linear_types():
        sitk.WriteTransform(theirs, path := tmp_path / f"a{ending}")
        ours = xvox.read_transform(path)
        assert_moves_as_itk(ours, theirs)
        assert_allclose(
            ours.inverse().transform_points(move_with_itk(theirs, POINTS), "LPS"), POINTS
        )
    assert (ours.orientation, ours.units, ours.direction) == ("LPS", "mm", "fixed-to-moving")


@pytest.mark.parametrize("kind", ["AffineTransform_float", "MatrixOffsetTransformBase_double"])
def test_the_matrices_of_ants(kind, tmp_path):
    theirs, dtype = make_linear_types()[0], "f4" if "float" in kind else "f8"
    content = {f"{kind}_3_3": np.array(theirs.GetParameters(), dtype), "fixed": np.array(CENTRE)}
    savemat(tmp_path / "a.mat", content, format="4", oned_as="column")
    assert_moves_as_itk(xvox.read_transform(tmp_path / "a.mat"), theirs, atol=1e-5)


@pytest.mark.parametrize("ending", [".tfm", ".h5"])
def test_a_composite_of_twelve_keeps_its_order(ending, tmp_path):
    parts = [*make_linear_types(), *make_linear_types()[:3], make_itk_field(WAVES, GRID)]
    theirs = sitk.CompositeTransform([*parts, make_itk_affine(MOTION)])
    sitk.WriteTransform(theirs, path := tmp_path / f"a{ending}")
    ours = pickle.loads(pickle.dumps(xvox.read_transform(path)))
    assert_moves_as_itk(ours, theirs)
    with pytest.raises(ValueError, match="inverse warp"):
        ours.inverse()
    xvox.write_transform(ours, tmp_path / "b.h5")
    assert_moves_as_itk(ours, sitk.ReadTransform(tmp_path / "b.h5"))


def test_the_misspelt_names_of_old_hdf5_files(tmp_path):
    theirs = sitk.CompositeTransform([make_itk_affine(MOTION), make_itk_field(WAVES, GRID)])
    sitk.WriteTransform(theirs, tmp_path / "a.h5")
    with h5py.File(tmp_path / "a.h5", "r+") as root:
        for group in (root["TransformGroup/1"], root["TransformGroup/2"]):
            for name in ("Parameters", "FixedParameters"):
                group.move(f"Transform{name}", f"Tranform{name}")
    assert_moves_as_itk(xvox.read_transform(tmp_path / "a.h5"), theirs)


@pytest.mark.parametrize("ending", [".nii.gz", ".nrrd", ".mha"])
def test_a_field_that_itk_wrote(ending, tmp_path):
    sitk.WriteImage(make_itk_image(WAVES, GRID), tmp_path / f"a{ending}")
    ours = xvox.read_transform(tmp_path / f"a{ending}")
    assert_moves_as_itk(ours, make_itk_field(WAVES, GRID), atol=1e-5)
    assert np.isnan(ours.transform_points([np.nan, 0, 0], "RAS")).all()
    assert ours.transform_points(np.empty((0, 3)), "RAS").shape == (0, 3)


@pytest.mark.parametrize("ending", [".nii.gz", ".nrrd"])
def test_itk_reads_a_written_field(ending, tmp_path):
    field = make_field(WAVES, GRID, "LPS").vox.affine.convert_units("um")
    xvox.write_transform(field, path := tmp_path / f"a{ending}")
    theirs = sitk.DisplacementFieldTransform(sitk.ReadImage(path, sitk.sitkVectorFloat64))
    expected = move_with_itk(make_itk_field(WAVES, GRID), POINTS)
    assert_allclose(move_with_itk(theirs, POINTS), expected, atol=1e-5)
    assert_moves_as_itk(xvox.read_transform(path), theirs, atol=1e-5)


def test_a_transform_follows_the_unit_and_frame_of_its_arrays(tmp_path):
    sitk.WriteTransform(make_itk_affine(shifted(1, 2, 3)), tmp_path / "a.tfm")
    ours = xvox.read_transform(tmp_path / "a.tfm")
    assert_allclose(ours.to_matrix(FIXED.vox.affine.convert_units("um")), shifted(1e3, -2e3, -3e3))
    with pytest.raises(TypeError, match="to_matrix"):
        FIXED.vox.affine.apply(ours)
    values = np.random.default_rng(0).random((6, 7, 8))
    known, unknown = volume(values, orientation="LPS"), volume(values, orientation=None)
    # An unknown frame is the transform's.
    assert_allclose(known.vox.resample_like(unknown, ours)[:5, :-2, :-3], values[1:, 2:, 3:])
    assert_allclose(unknown.vox.resample_like(unknown, ours)[:5, :-2, :-3], values[1:, 2:, 3:])


def move_fsl(matrix, moving, fixed, points):
    """Follow FSL's definition, from (z, y, x) of the fixed file to those of the moving one."""

    def to_fsl(image):
        flip = np.eye(4)
        if np.linalg.det(image.affine) > 0:
            flip[0] = -1, 0, 0, image.shape[0] - 1
        return np.diag([*image.header.get_zooms(), 1]) @ flip @ np.linalg.inv(image.affine)

    pull = np.linalg.inv(matrix @ to_fsl(nibabel.load(moving))) @ to_fsl(nibabel.load(fixed))
    return nibabel.affines.apply_affine(pull, points[:, ::-1])[:, ::-1]


@pytest.fixture
def files(tmp_path):
    """The first has a positive determinant, and the second a negative one."""
    return [
        write_nifti(tmp_path / name, da.values, da.vox.affine.voxel_to_world)
        for name, da in {"moving.nii": MOVING, "fixed.nii": FIXED}.items()
    ]


@pytest.mark.parametrize("order", [1, -1])
def test_a_flirt_matrix(order, files, tmp_path):
    moving, fixed = files[::order]
    np.savetxt(path := tmp_path / "a.mat", MOTION)
    theirs = nitransforms.linear.load(path, "fsl", reference=fixed, moving=moving)
    expected = move_fsl(MOTION, moving, fixed, POINTS)
    assert_allclose(theirs.map(POINTS[:, ::-1])[:, ::-1], expected, atol=1e-4)
    in_lps = xvox.open(moving).assign_attrs(affines={"lps": FLIP})
    in_lps = in_lps.vox.affine.apply("lps", orientation="LPS")
    for images in [(moving, fixed), (in_lps, xvox.open(fixed)), (MOVING, FIXED)[::order]]:
        ours = xvox.read_transform(path, *images)
        assert_allclose(ours.transform_points(POINTS, "RAS"), expected, atol=1e-4)
        xvox.write_transform(ours, tmp_path / "b.mat", *images, format="fsl", overwrite=True)
        assert_allclose(np.loadtxt(tmp_path / "b.mat"), MOTION, atol=1e-9)


def test_flirt_uses_the_headers_voxel_sizes(files, tmp_path):
    sheared = write_nifti(
        tmp_path / "tilt.nii",
        MOVING.values,
        affine(shear=0.4),
        pixdim=[1, 1.25, 0.5, 2, 1, 1, 1, 1],
    )
    np.savetxt(path := tmp_path / "a.mat", MOTION)
    found = xvox.read_transform(path, xvox.open(sheared), files[1]).transform_points(POINTS, "RAS")
    assert_allclose(found, move_fsl(MOTION, sheared, files[1], POINTS), atol=1e-9)


def test_flirt_does_not_flip_a_file_without_orientation(tmp_path):
    bare = write_nifti(tmp_path / "a.nii", MOVING.values, np.eye(4), sform_code=0, qform_code=0)
    np.savetxt(path := tmp_path / "a.mat", swap_order(shifted(x=2)))
    for image in (xvox.open(bare), xvox.open(bare).compute()):
        assert_allclose(xvox.read_transform(path, image, image).to_matrix(image), shifted(x=-2))


def test_a_flirt_matrix_needs_the_images_as_flirt_saw_them(files, tmp_path):
    np.savetxt(path := tmp_path / "a.mat", MOTION)
    with pytest.raises(ValueError, match=r"a\.mat.*scaled voxels.*moving= and fixed="):
        xvox.read_transform(path, fixed=FIXED)
    opened = xvox.open(files[0])
    changes = [MOVING[1:], MOVING[..., ::-1]]
    for da in (opened, opened.compute()):
        changes += [da[..., :3], da.vox.reorient("LPS"), da.vox.resample(2)]
    for changed in changes:
        with pytest.raises(ValueError, match="counts the voxels of a file"):
            xvox.read_transform(path, changed, FIXED)


def test_a_flirt_matrix_is_refused_if_the_flip_is_not_known(files, tmp_path):
    np.savetxt(path := tmp_path / "a.mat", MOTION)
    mirrored = write_nifti(
        tmp_path / "a.nii", MOVING.values, np.eye(4), qform_code=1, pixdim=[-1, *[1] * 7]
    )
    nibabel.AnalyzeImage(MOVING.values, np.eye(4)).to_filename(tmp_path / "a.img")
    for image, cause in {mirrored: "mirrors its sform", tmp_path / "a.hdr": "Analyze"}.items():
        with warnings.catch_warnings(action="ignore"), pytest.raises(ValueError, match=cause):
            xvox.read_transform(path, image, files[1])


def test_a_flirt_matrix_keeps_the_doubt_of_its_images(tmp_path):
    np.savetxt(path := tmp_path / "a.mat", np.eye(4))
    doubted = write_nifti(tmp_path / "a.nii", MOVING.values, np.eye(4), qform_code=1, quatern_d=1)
    with warnings.catch_warnings(action="ignore"):
        result = MOVING.vox.resample_like(MOVING, xvox.read_transform(path, doubted, doubted))
    assert any("qform-sform" in found.code for found in result.vox.validate_orientation().warnings)


def test_flirt_pairs_an_image_without_anatomy_with_one_in_lps(tmp_path):
    np.savetxt(path := tmp_path / "a.mat", np.eye(4))
    values = np.random.default_rng(0).random((4, 5, 6))
    moving = volume(values, orientation=None)
    fixed = volume(values, np.diag([1.0, 1, -1, 1]), "LPS")
    # FSL flips neither, so the identity pairs the voxels that have the same indices.
    assert_allclose(
        moving.vox.resample_like(fixed, xvox.read_transform(path, moving, fixed)), values
    )


@pytest.mark.parametrize("name", ["fsnative_to-scanner", "scanner_to-bold", "fsnative_to-bold"])
def test_the_three_forms_that_freesurfer_wrote_of_one_registration_agree(name, tmp_path):
    folder = Path(nitransforms.__file__).parent / "tests" / "data" / "regressions"
    if not (path := folder / f"from-{name}_mode-image.lta").exists():
        pytest.skip("nitransforms is installed without its test data.")
    found = nitransforms.io.lta.FSLinearTransformArray.from_filename(path).xforms[0]
    images = [
        volume(np.zeros(found[role]["volume"][::-1], "u1"), swap_order(found[role].as_affine()))
        for role in ("src", "dst")
    ]
    expected = xvox.read_transform(path.with_suffix(".tfm")).to_matrix("RAS")
    for each in (path, path.with_suffix(".fsl")):
        assert_allclose(xvox.read_transform(each, *images).to_matrix("RAS"), expected, atol=1e-3)


def test_points_are_taken_by_name_and_from_their_own_world(tmp_path):
    sitk.WriteTransform(make_itk_affine(shifted(1, 2, 3)), tmp_path / "a.tfm")
    ours = xvox.read_transform(tmp_path / "a.tfm")
    table = pd.DataFrame({"x": [10.0], "y": [20.0], "z": [30.0]})
    assert_allclose(ours.transform_points(table, "LPS"), [[31, 22, 13]])
    voxel = volume(np.ones((1, 1, 1), bool), shifted(30, 20, 10)).vox.affine.convert_units("um")
    centroids = voxel.vox.measure(voxel)["centroid"].sel(component=["x", "y", "z"])
    assert_allclose(ours.transform_points(centroids, "LPS"), [[31, -18, -7]])


def resample_with_itk(moving, fixed, transform):
    images = sitk.ReadImage(moving), sitk.ReadImage(fixed)
    return sitk.GetArrayFromImage(sitk.Resample(*images, transform, sitk.sitkLinear, np.nan))


def write_centred(path, sform_code=1, sform_shift=0, **header):
    """Write smooth noise around the origin, so that it overlaps itself however it is mirrored."""
    values = ndimage.gaussian_filter(np.random.default_rng(0).random((9, 10, 11)), 1)
    to_world = shifted(-4, -4.5, -5)
    if path.suffix == ".nrrd":
        grid = {"space directions": np.eye(3), "space origin": to_world[:3, 3]}
        nrrd.write(str(path), values, grid | header)
    else:
        image = nibabel.Nifti1Image(values, None)
        image.set_qform(to_world, 1)
        image.set_sform(shifted(sform_shift, 0, 0) @ to_world, sform_code)
        nibabel.save(image, path)
    return path


def assert_same_inside(found, expected):
    inner = (slice(3, -3),) * 3
    assert np.isfinite(expected[inner]).all()
    assert_allclose(found[inner], expected[inner], atol=1e-6)


@pytest.mark.parametrize("bare", ["moving", "fixed"])
def test_itk_takes_an_image_without_anatomy_to_be_in_lps(bare, tmp_path):
    paths = {role: write_centred(tmp_path / f"{role}.nii") for role in ("moving", "fixed")}
    paths[bare] = write_centred(tmp_path / "bare.nrrd", **{"space dimension": 3})
    moving, fixed = map(xvox.open, paths.values())
    sitk.WriteTransform(theirs := make_itk_affine(MOTION), tmp_path / "a.tfm")
    found = moving.vox.resample_like(fixed, xvox.read_transform(tmp_path / "a.tfm"))
    assert_same_inside(found, resample_with_itk(*paths.values(), theirs))
    sitk.WriteImage(make_itk_image(WAVES / 4, GRID), tmp_path / "warp.nii")
    found = moving.vox.resample_like(fixed, xvox.read_transform(tmp_path / "warp.nii"))
    warp = make_itk_field(WAVES / 4, GRID)
    assert_same_inside(found, resample_with_itk(*paths.values(), warp))
    xvox.write_transform(MOTION, tmp_path / "b.tfm", moving, fixed)
    expected = resample_with_itk(*paths.values(), sitk.ReadTransform(tmp_path / "b.tfm"))
    assert_same_inside(moving.vox.resample_like(fixed, MOTION), expected)


@pytest.mark.parametrize("name", ["coregistered.nii", "microns.nrrd"])
def test_an_image_that_itk_places_elsewhere_is_refused_with_a_remedy_that_works(name, tmp_path):
    header = {"space": "left-posterior-superior", "space units": ["microns"] * 3}
    path, fixed = write_centred(tmp_path / name, 2, 3, **header), write_centred(tmp_path / "f.nii")
    sitk.WriteTransform(theirs := make_itk_affine(MOTION), tmp_path / "a.tfm")
    ours, moving = xvox.read_transform(tmp_path / "a.tfm"), xvox.open(path)
    for use in (
        lambda: moving.vox.resample_like(xvox.open(fixed), ours),
        lambda: xvox.open(fixed).vox.resample_like(moving[1:], ours.inverse()),
        lambda: ours.transform_points(POINTS, moving),
        lambda: xvox.write_transform(MOTION, tmp_path / "b.tfm", path, fixed),
    ):
        with pytest.raises(ValueError, match=f"{name}.*(qform|set_units)"):
            use()
    if name.endswith(".nii"):
        moving = xvox.open(path, coordinate_affine="qform")
    else:
        moving = moving.vox.affine.set_units("mm")
    found = moving.vox.resample_like(xvox.open(fixed), ours)
    assert_same_inside(found, resample_with_itk(path, fixed, theirs))


def test_itk_and_xvox_both_prefer_the_scanners_sform(tmp_path):
    path, fixed = write_centred(tmp_path / "m.nii", 1, 1), write_centred(tmp_path / "f.nii")
    sitk.WriteTransform(theirs := make_itk_affine(MOTION), tmp_path / "a.tfm")
    ours = xvox.read_transform(tmp_path / "a.tfm")
    found = xvox.open(path).vox.resample_like(xvox.open(fixed), ours)
    assert_same_inside(found, resample_with_itk(path, fixed, theirs))


def test_the_inverse_warp_of_slicer_is_not_applied_forwards(tmp_path):
    field = sitk.GetImageFromArray(np.ones((2, 2, 2, 3)), isVector=True)
    sitk.WriteTransform(sitk.DisplacementFieldTransform(field), path := tmp_path / "a.h5")
    with h5py.File(path, "r+") as file:
        kind = file["TransformGroup/0/TransformType"]
        kind[0] = b"Inverse" + kind[0]
    with pytest.raises(ValueError, match="stores the opposite warp"):
        xvox.read_transform(path)


def make_lta(kind, matrix, valid=1):
    def join(numbers):
        return " ".join(f"{number:.9e}" for number in numbers)

    lines = ["# by hand", f"type      = {kind} # a name", "nxforms   = 1", "mean      = 0 0 0"]
    lines += ["sigma     = 1", "1 4 4", *map(join, matrix)]
    for name, da in {"src": MOVING, "dst": FIXED}.items():
        to_ras, size = swap_order(da.vox.affine.voxel_to_world), np.array(da.shape[::-1])
        zooms = np.linalg.norm(to_ras[:3, :3], axis=0)
        lines += [f"{name} volume info", f"valid = {valid}", "filename = /My Data/a = b.mgz"]
        lines += ["volume = {} {} {}".format(*size), f"voxelsize = {join(zooms)}"]
        lines += [f"{n}ras   = {join(to_ras[:3, i] / zooms[i])}" for i, n in enumerate("xyz")]
        lines += [f"cras   = {join((to_ras @ [*size / 2, 1])[:3])}"]
    return "\n".join([*lines, "subject sub 01", "fscale 0.1", ""])


def test_an_lta_between_worlds_or_voxels(tmp_path):
    src, dst = (swap_order(da.vox.affine.voxel_to_world) for da in (MOVING, FIXED))
    ras = np.linalg.inv(swap_order(MOTION))
    voxels, path = np.linalg.solve(dst, ras @ src), tmp_path / "a.lta"
    for text in (make_lta(1, ras), make_lta(0, voxels)):
        path.write_text(text)
        assert_allclose(xvox.read_transform(path).to_matrix("RAS"), MOTION, atol=1e-5)
    path.write_text(make_lta(0, voxels, valid=0))
    assert_allclose(xvox.read_transform(path, MOVING, FIXED).to_matrix("RAS"), MOTION, atol=1e-5)
    with pytest.raises(ValueError, match="not valid"):
        xvox.read_transform(path)


def test_a_written_lta_has_the_moving_image_as_its_source(tmp_path):
    xvox.write_transform(MOTION, path := tmp_path / "a.lta", MOVING, FIXED)
    found = nitransforms.io.lta.FSLinearTransformArray.from_filename(path).xforms[0]
    assert_allclose(found["m_L"], np.linalg.inv(swap_order(MOTION)), atol=1e-6)
    for name, da in {"src": MOVING, "dst": FIXED}.items():
        assert_allclose(
            found[name].as_affine(), swap_order(da.vox.affine.voxel_to_world), atol=1e-6
        )


@pytest.mark.parametrize("ending", [".tfm", ".lta", ".fsl"])
def test_text_as_windows_saves_it(ending, tmp_path):
    xvox.write_transform(MOTION, path := tmp_path / f"a{ending}", MOVING, FIXED)
    text = "\n" + path.read_text().replace("\n", " \n\n").replace("0 ", "0\t")
    for newline in ("\r\n", "\r"):
        path.write_text(text, "utf-8-sig", newline=newline)
        found = xvox.read_transform(path, MOVING, FIXED)
        assert_allclose(found.to_matrix("RAS"), MOTION, atol=1e-6)


SHIFT = "Transform: TranslationTransform_double_3_3\nParameters: 1 2 3\nFixedParameters:\n"
EULER = "Transform: Euler3DTransform_double_3_3\nParameters: 1 2 3 4 5 6\nFixedParameters: 1 2 3\n"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "four lines"),
        ("1,5 0 0 0\n" * 4, "decimal point"),
        ("0 0 0 1\n" * 4, "singular"),
        (SHIFT * 2, "2 separate"),
        (SHIFT[:-20], "lacks"),
        (SHIFT.replace("2 3", "2 3 4"), "4 parameters"),
        (SHIFT.replace("2 3", "2"), "2 parameters"),
        (EULER[:-3], "2 fixed"),
        (EULER[:-7], "0 fixed"),
        (SHIFT.replace("3_3", "2_2"), "3-D"),
        (SHIFT.replace("Translation", "BSpline"), "TransformToDisplacementField"),
        (make_lta(21, MOTION), "lta_convert"),
        (make_lta(1, MOTION)[:400], "cut short"),
        ("1 " * 2**20, "limit"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_named_with_its_fault(text, cause, tmp_path):
    (tmp_path / "a.txt").write_text(text)
    with pytest.raises(ValueError, match=rf"a\.txt.*{cause}"):
        xvox.read_transform(tmp_path / "a.txt", MOVING, FIXED)


def test_a_write_that_fails_changes_nothing(tmp_path):
    xvox.write_transform(MOTION, path := tmp_path / "a.mat", fixed=FIXED)
    before = path.read_bytes()
    with pytest.raises(FileExistsError, match="overwrite=True"):
        xvox.write_transform(np.eye(4), path, fixed=FIXED)
    with pytest.raises(ValueError, match="Pass fixed="):
        xvox.write_transform(np.eye(4), path, overwrite=True)
    with pytest.raises(ValueError, match="moving= and fixed="):
        xvox.write_transform(np.eye(4), path, fixed=FIXED, format="fsl", overwrite=True)
    with pytest.raises(ValueError, match="displacement field"):
        xvox.write_transform(make_field(WAVES, GRID), path, overwrite=True)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == before


@pytest.mark.parametrize("ending", [".mat", ".tfm", ".h5"])
def test_simpleitk_gives_the_picture_of_a_written_registration(ending, tmp_path):
    fixed = xvox.phantom(20).astype("f4").compute()
    moving = fixed.vox.affine.apply(affine((1, 1, 1), (3, -5, 7), (4, -3, 5)))
    fixed = fixed.vox.affine.convert_units("um")
    found = xvox.register_volume(moving, fixed, fill_value=0, resample_interpolation="linear")
    xvox.write_transform(found, path := tmp_path / f"a{ending}", moving, fixed)
    theirs = sitk.Resample(moving.vox.to_sitk(), fixed.vox.to_sitk(), sitk.ReadTransform(path))
    assert_allclose(sitk.GetArrayFromImage(theirs), found.registered, atol=1e-2)


@pytest.mark.slow
def test_a_real_head_is_warped_as_simpleitk_scipy_and_nitransforms_warp_it(shared, tmp_path):
    folder = shared / "corpus" / "nifti"
    moving = xvox.open(folder / "canon_DTI_oblique_20d.nii.gz").astype("f4")
    moving = moving.isel(dict.fromkeys(moving.dims[:-3], 0)).compute()
    fixed = xvox.open(template := folder / "avg152T1_RL_nifti.nii.gz")
    in_lps = FLIP @ fixed.vox.affine.voxel_to_world
    waves = make_waves(fixed.shape, in_lps, height=4)
    sitk.WriteImage(make_itk_image(waves, in_lps), tmp_path / "1Warp.nii")
    sitk.WriteTransform(make_itk_affine(MOTION), tmp_path / "0GenericAffine.mat")
    paths = [tmp_path / "1Warp.nii", tmp_path / "0GenericAffine.mat"]
    chain = list(map(xvox.read_transform, paths))
    found = moving.vox.resample_like(fixed, chain, "linear", smooth=False).values
    assert (found > 100).mean() > 0.1
    tolerance = 1e-4 * float(moving.max())

    theirs = sitk.CompositeTransform([make_itk_affine(MOTION), make_itk_field(waves, in_lps)])
    images = moving.vox.to_sitk(), sitk.ReadImage(template)
    truth = sitk.GetArrayFromImage(sitk.Resample(*images, theirs, sitk.sitkLinear, np.nan))
    assert_allclose(found, truth, atol=tolerance)

    field = nitransforms.nonlinear.DenseFieldTransform.from_filename(paths[0], fmt="ITK")
    points = places(fixed)[::3, ::3, ::3].reshape(-1, 3)[:, ::-1]
    points = nitransforms.linear.load(paths[1], "itk").map(field.map(points))[:, ::-1]
    at = nibabel.affines.apply_affine(np.linalg.inv(moving.vox.affine.voxel_to_world), points)
    inside = (np.abs(at - (np.array(moving.shape) - 1) / 2) < np.array(moving.shape) / 2).all(1)
    truth = ndimage.map_coordinates(moving.values, at.T, order=1, mode="nearest")
    assert_array_equal(np.isnan(found[::3, ::3, ::3].ravel()), ~inside)
    assert_allclose(found[::3, ::3, ::3].ravel()[inside], truth[inside], atol=tolerance)
