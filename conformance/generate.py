"""Write the suite's small cases, and a stand-in for each image of the upstream suite."""

import argparse
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from conformance import manifests
from conformance.writers import medical, ome_zarr, preclinical

WRITERS: dict[str, Callable[..., None]] = {
    "ome-zarr": ome_zarr.write,
    "nifti": medical.write_nifti,
    "analyze": medical.write_analyze,
    "dicom": medical.write_dicom,
    "nrrd": medical.write_nrrd,
    "minc": medical.write_minc,
    "bruker": preclinical.write_bruker,
    "fdf": preclinical.write_fdf,
    "svs": preclinical.write_svs,
}
SETS = {"cases": (manifests.CASES, "generated"), "stand-ins": (manifests.STAND_INS, "stand-in")}
NOTICE = """\
Every image here is synthetic: a few voxels under a header that {manifest} describes.
None is a real scan, whatever its name. `python -m conformance.generate` replaces this folder.
"""


def generate(manifest: Path, origin: str, folder: Path) -> int:
    """Fill ``folder`` with the inputs of ``manifest``, each labelled inside with its origin."""
    if folder.exists() and manifests.origin_of(folder) != origin and any(folder.iterdir()):
        raise FileExistsError(f"{folder} holds files that were not generated. Choose another.")
    cases = manifests.load(manifest)["cases"]
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch) / folder.name
        for case in cases:
            path = draft / case["input"]
            path.parent.mkdir(parents=True, exist_ok=True)
            WRITERS[case["format"]](path, f"{origin} for {case['id']}", **case.get("build", {}))
        (draft / manifests.LABELS[origin]).write_text(NOTICE.format(manifest=manifest.name))
        if folder.exists():
            shutil.rmtree(folder)
        draft.rename(folder)
    return len(cases)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m conformance.generate", description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=manifests.HERE / "data")
    root = parser.parse_args(argv).folder
    try:
        for name, (manifest, origin) in SETS.items():
            print(f"{root / name}: {generate(manifest, origin, root / name)} inputs")
    except OSError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
