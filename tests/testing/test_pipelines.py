"""Functions of several images, and scripts and commands on files: faulty ones and their twins."""

import subprocess
import sys

import nibabel as nib
import numpy as np
import pytest
from scipy import ndimage

from xvox.testing import check_storage_invariance
from xvox.testing.strategies import blob_arrays, label_arrays

pytestmark = pytest.mark.usefixtures("no_shrinking")
FEW = {"max_examples": 3, "seed": 0}
IMAGE_AND_MASK = blob_arrays(shape=(20, 20, 20)).map(lambda da: (da, (da > 30).astype("uint8")))


def mean_in_mask(image, mask):
    return image.values[mask.vox.resample_like(image).values > 0].mean()


def multiplies_the_arrays(image, mask):
    return (image.values * mask.values).sum() / mask.values.sum()


def test_each_of_several_images_is_stored_in_its_own_way():
    check_storage_invariance(mean_in_mask, IMAGE_AND_MASK, **FEW)
    check_storage_invariance(mean_in_mask, {"mask": label_arrays(), "image": blob_arrays()}, **FEW)
    with pytest.raises(AssertionError, match=r"when its input [12] is stored with \w reversed.\n"):
        check_storage_invariance(multiplies_the_arrays, IMAGE_AND_MASK, **FEW)


def test_the_message_names_the_input_that_matters():
    def corner(image, mask):
        return image.sum(), mask.values[:8].sum()

    inputs = {"image": blob_arrays(), "mask": label_arrays()}
    with pytest.raises(AssertionError, match=r"when its input 'mask' is stored with [^']*\n"):
        check_storage_invariance(corner, inputs, **FEW)


def save_beside(path, values, affine):
    nib.save(nib.Nifti1Image(values, affine), output := path.with_name("output.nii.gz"))
    return output


def keeps_the_left(path):
    image = nib.load(path)
    x = nib.affines.apply_affine(image.affine, np.moveaxis(np.indices(image.shape), 0, -1))[..., 0]
    return save_beside(path, image.get_fdata() * (x < 0), image.affine)


def keeps_low_indices(path):
    image = nib.load(path)
    values = image.get_fdata()
    values[len(values) // 2 :] = 0
    return save_beside(path, values, image.affine)


def reorients(path):
    return nib.as_closest_canonical(nib.load(path))


def reorients_under_the_old_affine(path):
    return str(save_beside(path, reorients(path).get_fdata(), nib.load(path).affine))


def centroid_in_metres(path):
    image = nib.load(path)
    return nib.affines.apply_affine(image.affine, ndimage.center_of_mass(image.get_fdata())) / 1000


def centroid_off_by_half_a_voxel(path):
    return centroid_in_metres(path) + nib.load(path).affine[:3, :3].sum(axis=1) / 2000


@pytest.mark.parametrize(
    ("correct", "faulty", "message"),
    [
        (keeps_the_left, keeps_low_indices, "The voxels are in the same places, but"),
        (reorients, reorients_under_the_old_affine, "The image is mirrored left to right.\n"),
        (centroid_in_metres, centroid_off_by_half_a_voxel, "1 of 3 values differ"),
    ],
)
def test_nibabel_scripts(correct, faulty, message):
    check_storage_invariance(correct, files=".nii.gz", **FEW)
    with pytest.raises(AssertionError, match=message):
        check_storage_invariance(faulty, files=".nii.gz", **FEW)


@pytest.fixture
def sitk():
    return pytest.importorskip("SimpleITK")


@pytest.mark.parametrize("ending", [".nii", ".nrrd"])
def test_a_simpleitk_segmentation(ending, sitk):
    def segment(path):
        smooth = sitk.DiscreteGaussian(sitk.ReadImage(path), 1.0)
        sitk.WriteImage(sitk.ConnectedComponent(smooth > 20), path.with_stem("labels"))
        return path.with_stem("labels")

    def drops_the_direction(path):
        labels = sitk.ReadImage(segment(path))
        labels.SetDirection(np.eye(3).ravel())
        return labels

    check_storage_invariance(segment, files=ending, compare="labels", **FEW)
    with pytest.raises(AssertionError, match=r"The image is (mirrored|transposed|rotated)"):
        check_storage_invariance(drops_the_direction, files=ending, compare="labels", **FEW)


def test_a_simpleitk_script_with_two_files(sitk):
    def apply_mask(image, mask):
        image = sitk.ReadImage(image)
        mask = sitk.Resample(sitk.ReadImage(mask), image, interpolator=sitk.sitkNearestNeighbor)
        return sitk.Mask(image, mask)

    def copies_the_header(image, mask):
        image, mask = sitk.ReadImage(image), sitk.ReadImage(mask)
        mask.CopyInformation(image)
        return sitk.Mask(image, mask)

    check_storage_invariance(apply_mask, IMAGE_AND_MASK, files=".nii", **FEW)
    with pytest.raises(AssertionError, match="values differ"):
        check_storage_invariance(copies_the_header, IMAGE_AND_MASK, files=".nii", **FEW)


# It mirrors a NIfTI file left to right. With no library to import, it starts quickly.
MIRROR = """
import struct, sys
source, target, method = sys.argv[1:]
data = bytearray(open(source, "rb").read())
if method == "--world":
    struct.pack_into("<h", data, 252, 0)  # qform_code
    srow_x = struct.unpack_from("<4f", data, 280)
    struct.pack_into("<4f", data, 280, *(-n for n in srow_x))
else:
    length, start = struct.unpack_from("<h", data, 42)[0], struct.unpack_from("<f", data, 108)[0]
    values = memoryview(data)[int(start) :].cast("f")
    for row in range(0, len(values), length):
        values[row : row + length] = values[row : row + length][::-1]
open(target, "wb").write(data)
"""


def test_a_command():
    def mirror(path, method="--world"):
        output = path.with_name("mirrored.nii")
        subprocess.run([sys.executable, "-S", "-c", MIRROR, path, output, method], check=True)
        return output

    check_storage_invariance(mirror, files=".nii", **FEW)
    with pytest.raises(AssertionError, match=r"the order j, i, k.\nThe image is mirrored"):
        check_storage_invariance(lambda path: mirror(path, "--rows"), files=".nii", **FEW)


def writes_a_table(path):
    path.with_name("table.csv").write_text("a,b")
    return path.with_name("table.csv")


def test_a_bare_name_stands_for_the_file_beside_the_input():
    def zeroes_half(path):
        image = nib.load(path)
        values = image.get_fdata()
        values[: len(values) // 2] = 0
        nib.save(nib.Nifti1Image(values, image.affine), path.with_name("out.nii"))
        return "out.nii"

    with pytest.raises(AssertionError, match="changes when"):
        check_storage_invariance(zeroes_half, files=".nii", **FEW)


def test_a_script_cannot_pass_on_nothing(tmp_path):
    stale = tmp_path / "stale.nii"
    nib.save(nib.Nifti1Image(np.ones((2, 2, 2)), np.eye(4)), stale)
    for result, error, message in [
        (lambda path: str(stale), ValueError, "an earlier call may have left it"),
        (lambda path: str(path.with_name("absent.nii")), FileNotFoundError, "absent.nii"),
        (lambda path: 0, ValueError, "like an exit status"),
        (lambda path: 1, ValueError, "like an exit status"),
        (lambda path: True, ValueError, "like an exit status"),
        (lambda path: (0, b""), ValueError, "like an exit status"),
        (lambda path: "mistyped.nii", FileNotFoundError, "mistyped.nii"),
        (lambda path: object(), TypeError, "cannot be compared"),
        (writes_a_table, ValueError, "not an image. Read it"),
        (lambda path: b"", ValueError, "no text"),
        (lambda path: None, TypeError, "returned None"),
    ]:
        with pytest.raises(error, match=message):
            check_storage_invariance(result, files=".nii", max_examples=1)
    with pytest.raises(TypeError, match="pass files="):
        check_storage_invariance(lambda da: stale)
    with pytest.raises(ValueError, match="files takes a file ending"):
        check_storage_invariance(reorients, files=True)


@pytest.mark.parametrize("result", [{}, [], np.zeros((0, 3))], ids=["dict", "list", "array"])
def test_a_result_that_is_always_empty_cannot_pass(result):
    with pytest.raises(ValueError, match="always empty"):
        check_storage_invariance(lambda da: result, max_examples=2)


def test_a_mistyped_option_is_named():
    with pytest.raises(TypeError, match=r"no option 'flip'.*'flips'"):
        check_storage_invariance(lambda da: da, flip="i")
