"""Loading a 500-slice CT series beside SimpleITK, and the files that one slice costs."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from pydicom import dcmread, uid
from pydicom.data import get_testdata_file
from timing import median_seconds

import xvox

SLICES, EDGE, TARGET = 500, 512, 1.2


def write_series(folder):
    """With the header of a real CT slice, private tags included, and names out of order."""
    dataset, rng = dcmread(get_testdata_file("CT_small.dcm")), np.random.default_rng(0)
    dataset.Rows = dataset.Columns = EDGE
    for k, name in enumerate(rng.permutation(SLICES)):
        dataset.SOPInstanceUID, dataset.InstanceNumber = uid.generate_uid(), k + 1
        dataset.ImagePositionPatient = [-158.1, -179.0, 0.625 * k]
        dataset.PixelData = rng.integers(0, 4096, (EDGE, EDGE), dtype=np.int16).tobytes()
        dataset.save_as(folder / f"{name}.dcm")


def with_simpleitk(folder):
    return sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder)))


def files_opened_by(job):
    opened = []
    sys.addaudithook(lambda event, details: event == "open" and opened.append(str(details[0])))
    job()
    return len({name for name in opened if name.endswith(".dcm")})


def main():
    with tempfile.TemporaryDirectory() as name:
        write_series(folder := Path(name))
        theirs = with_simpleitk(folder)
        assert np.array_equal(xvox.open(folder).values, sitk.GetArrayViewFromImage(theirs))
        del theirs
        ways = {
            "xvox": lambda: xvox.open(folder).values,
            "SimpleITK": lambda: with_simpleitk(folder),
            "xvox, headers only": lambda: xvox.open(folder),
        }
        seconds = median_seconds(ways, rounds=5)
        files = files_opened_by(xvox.open(folder)[SLICES // 2].compute)
    for way, taken in seconds.items():
        print(f"{way}: {taken:.2f} s")
    ratio = seconds["xvox"] / seconds["SimpleITK"]
    print(f"xvox takes {ratio:.2f} of SimpleITK's time; the target is {TARGET}")
    print(f"one slice opens {files} file")
    return ratio > TARGET or files != 1


if __name__ == "__main__":
    sys.exit(main())
