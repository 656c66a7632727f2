"""Count the right and wrong verdicts of ``validate_orientation(reference=)`` on real heads.

Run it as ``python benchmarks/guard.py held-out``. It prints a table of docs/guard.md, which also
describes the method.
"""

import argparse
import itertools
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

import xvox
from xvox.guard.volume import read_volume
from xvox.model.properties import get_index

CORPUS = Path(__file__).parents[2] / "shared" / "data" / "corpus"
TEMPLATE = "nifti/spm152.nii.gz"
# Each head has a scan to check, and perhaps another scan as its reference.
HEADS = {
    "tuning": {
        "CT, tilted and uneven": ("dicom/ct_head_tilt_uneven", None),
        "Diffusion, Canon": ("nifti/canon_DTI_oblique_20d.nii.gz", "nifti/canon_DTI_axial.nii.gz"),
        "Average T1": ("analyze/avg152T1.hdr", None),
        "T1 with face and neck": ("nrrd/fixed.nrrd", None),
        "Diffusion, thick slices": ("minc/mincex_diff-B0.mnc", None),
        "CT of vessels alone": ("nifti/CT_AVM.nii.gz", None),
        "T1, a slab of 6 slices": ("dicom/mr_decubitus_right", None),
        "Symmetric template, 8 mm": ("minc/small.mnc", None),
    },
    "held-out": {
        "Functional, sagittal": ("dicom/mosaic_sagittal", "dicom/mosaic_axial"),
        "Functional, coronal slab": ("dicom/mosaic_coronal", "dicom/mosaic_jpeg2000"),
        "T1 with a tumour": ("nrrd/brain1_image.nrrd", None),
        "T1 with letters drawn in": ("nifti/air.hdr.gz", None),
        "T1 template": (TEMPLATE, None),
        "Statistical map": ("nifti/zstat1_big_endian.nii.gz", None),
        "CT of a skull phantom": ("nifti/CT_pitch.nii.gz", "nifti/ct_skull_hu.nii.gz"),
        "CT of jaw and neck": ("nrrd/CTHeadAxial.nhdr", None),
        "Colour slab of 4 slices": ("dicom/series_rgb", None),
    },
}
CHANGES = list(
    itertools.product(itertools.permutations(range(3)), itertools.product((1, -1), repeat=3))
)
HEADINGS = (
    *("Head", "Healthy images accused", "Halves accused", "Wrong headers found, same head"),
    *("Wrong fronts and tops found, template", "Repairs that were right"),
)


@cache
def load(path):
    head = xvox.open(CORPUS / path)
    head = head.isel({dim: 0 for dim in head.dims if dim not in ("pose", "k", "j", "i")})
    head = head.vox.resample()
    spacing = [max(head.vox.spacing[dim], 1.4) for dim in "kji"]
    return head.astype("float32").vox.resample(spacing).compute()


def place(values, affine, like):
    terms = dict(zip("zyx", get_index(like).frame.terms, strict=True))
    return xvox.create_voxeldata(
        values, dims="kji", voxel_to_world=affine, units="mm", orientation=terms
    )


def disturb(head, random):
    """Add motion, a bias field and noise, and cut a quarter off one side."""
    values = np.nan_to_num(head.values - np.nanquantile(head.values, 0.01)).clip(0)
    axes = np.ix_(*(np.linspace(-1, 1, size) for size in values.shape))
    bias = sum(random.normal() * axis + random.normal() * axis**2 for axis in axes)
    noise = random.normal(0, values[values > values.mean()].mean() / 20, values.shape)
    values = values * (0.7 + 0.6 * (bias - bias.min()) / np.ptp(bias)) + noise
    affine, axis = head.vox.affine.voxel_to_world, random.normal(size=3)
    turn = Rotation.from_rotvec(20 * axis / np.linalg.norm(axis), degrees=True).as_matrix()
    to_middle = affine[:3, :3] @ (np.array(values.shape) - 1) / 2
    affine[:3, 3] += to_middle - turn @ to_middle + random.uniform(-10, 10, 3)
    affine[:3, :3] = turn @ affine[:3, :3]
    dim = random.choice(["k", "j", "i"])
    cut = head.sizes[dim] // 4
    kept = slice(cut, None) if random.integers(2) else slice(0, -cut)
    return place(values.astype("float32"), affine, head).isel({dim: kept}).vox.reindex_voxels()


def change_voxels(head, change, keeps_place):
    """Flip and swap the voxels, and either change the affine to match, or leave it as it is."""
    order, signs = change
    values = head.values.transpose(order)[tuple(slice(None, None, sign) for sign in signs)]
    to_old = np.eye(4)
    to_old[:3, :3] = np.eye(3)[:, order] * signs
    to_old[:3, 3] = (to_old[:3, :3] < 0) @ (np.array(values.shape) - 1)
    affine = head.vox.affine.voxel_to_world
    return place(values, affine @ to_old if keeps_place else affine, head)


def spoil(head, change, is_of_voxels):
    """Return the head with a wrong header, and the terms that it should have."""
    if is_of_voxels:
        return change_voxels(head, change, False), change_voxels(head, change, True).vox.orientation
    matrix = np.eye(4)
    matrix[:3, :3] = np.eye(3)[:, change[0]] * change[1]
    return head.vox.affine.apply(matrix), head.vox.orientation


def drop_sides(terms):
    return {dim: term for dim, term in terms.items() if "left" not in term}


def check_storages(head):
    """The check sees only a coarse copy, so an equal copy means an equal verdict."""
    first, *others = (read_volume(change_voxels(head, one, True), "image") for one in CHANGES)
    for other in others:
        assert np.array_equal(other.values, first.values)
        assert np.allclose(other.grid.index_to_world, first.grid.index_to_world)


def list_halves(head):
    """Yield each half of the head, along each axis, with the other half."""
    is_body = head > head.mean()
    for dim in "kji":
        volumes = is_body.sum([other for other in "kji" if other != dim]).values.cumsum()
        middle = volumes.searchsorted(volumes[-1] / 2) + 1
        yield from itertools.permutations(head[{dim: cut}] for cut in np.s_[:middle, middle:])


def run_trials(trials, number, paths):
    warnings.simplefilter("ignore", xvox.XvoxWarning)
    (path, same), random, counts = paths, np.random.default_rng(number), Counter()
    faults = list(itertools.product(CHANGES[1:], (True, False)))
    faults = itertools.cycle([faults[n] for n in random.permutation(len(faults))])
    storages = itertools.cycle([CHANGES[n] for n in random.permutation(len(CHANGES))])
    check_storages(disturb(load(path), random))
    for half, other in list_halves(load(path)):
        report = half.vox.validate_orientation(reference=other)
        counts.update({"halves": 1, "halves accused": not report.ok})
        if not report.ok:
            print(path, "half", report, file=sys.stderr)
    for reference, _ in itertools.product(("same", "template"), range(trials)):
        trusted = load(TEMPLATE if reference == "template" else same or path)
        shown = drop_sides if reference == "template" else dict
        healthy = change_voxels(disturb(load(path), random), next(storages), True)
        report = healthy.vox.validate_orientation(reference=trusted)
        counts.update(healthy=1, accused=not report.ok)
        if not report.ok:
            print(path, reference, report, file=sys.stderr)
        healthy = change_voxels(disturb(load(path), random), next(storages), True)
        for fault in faults:
            wrong, truth = spoil(healthy, *fault)
            if shown(truth) != shown(wrong.vox.orientation):
                break
        report = wrong.vox.validate_orientation(reference=trusted)
        counts.update({reference: 1, f"found by {reference}": not report.ok})
        for found in report.violations:
            repaired = eval(found.message.partition("Repair it with ")[2], {"da": wrong})
            is_right = all(repaired.vox.orientation[dim] == truth[dim] for dim in report.proposed)
            counts.update(repairs=1, right=is_right)
            if not is_right:
                print(path, reference, "wrong repair", truth, report, file=sys.stderr)
    return counts


def format_row(name, counts):
    pairs = (
        *(("accused", "healthy"), ("halves accused", "halves"), ("found by same", "same")),
        *(("found by template", "template"), ("right", "repairs")),
    )
    cells = [f"{counts[part]} of {counts[whole]}" for part, whole in pairs]
    return f"| {name} | {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("half", choices=HEADS)
    parser.add_argument("--trials", type=int, default=12, help="for each head and reference")
    options = parser.parse_args()
    heads, total = HEADS[options.half], Counter()
    print(f"| {' | '.join(HEADINGS)} |\n{'|---' * len(HEADINGS)}|")
    with ProcessPoolExecutor() as pool:
        results = pool.map(partial(run_trials, options.trials), range(len(heads)), heads.values())
        for name, counts in zip(heads, results, strict=True):
            print(format_row(name, counts), flush=True)
            total += counts
    print(format_row("**All**", total))


if __name__ == "__main__":
    main()
