"""Loading a 512³ .nii.gz beside SimpleITK, and what reading a series frame by frame costs."""

import tempfile
from pathlib import Path

import nibabel
import numpy as np
import SimpleITK
from timing import median_seconds

import xvox

EDGE, FRAME, ROUNDS = 512, 64, 5


def write(path, values):
    nibabel.Nifti1Image(values.T, np.eye(4)).to_filename(path)
    return path


def frame_by_frame(path):
    series = xvox.open(path)
    return [frame.values for frame in series]


def report(title, ways):
    (ours, taken), (peer, needed) = median_seconds(ways, ROUNDS).items()
    print(f"{title}: {ours} {taken:.2f} s, {peer} {needed:.2f} s, ratio {taken / needed:.2f}")


def main():
    noise = np.random.default_rng(0).integers(0, 64, (EDGE,) * 3, dtype=np.uint16)
    values = xvox.phantom(EDGE).values + noise
    with tempfile.TemporaryDirectory() as folder:
        volume = write(Path(folder, "volume.nii.gz"), values)
        series = write(Path(folder, "series.nii.gz"), values.reshape(-1, FRAME, 128, 128))
        np.testing.assert_array_equal(xvox.open(volume), values)
        ways = {
            "xvox": lambda: xvox.open(volume).values,
            "SimpleITK": lambda: SimpleITK.ReadImage(volume),
        }
        report(f"{EDGE}³ uint16, in full", ways)
        ways = {
            "frame by frame": lambda: frame_by_frame(series),
            "at once": lambda: xvox.open(series).values,
        }
        report("128 frames of 2 MiB", ways)


if __name__ == "__main__":
    main()
