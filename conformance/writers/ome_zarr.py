"""OME-Zarr by ngff-zarr. It writes no invalid store, so faults go into its JSON afterwards."""

import copy
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ngff_zarr

from conformance.manifests import Json
from conformance.writers import SPACING, VOXELS

UNITS = {"t": "second", "z": "millimeter", "y": "millimeter", "x": "millimeter"}


def write(
    path: Path,
    label: str,
    terms: Mapping[str, str] | None = None,
    dims: str = "zyx",
    version: str = "0.5",
    **faults: Any,
) -> None:
    values = VOXELS.reshape((1,) * (len(dims) - 3) + VOXELS.shape) if "z" in dims else VOXELS[0]
    image = ngff_zarr.to_ngff_image(
        values,
        dims=list[Any](dims),
        scale={dim: float(step) for dim, step in zip("zyx", SPACING, strict=True) if dim in dims},
        axes_units={dim: UNITS[dim] for dim in dims if dim in UNITS},
        name="image",
    )
    image.axes_orientations = {
        dim: ngff_zarr.AnatomicalOrientation(value=ngff_zarr.AnatomicalOrientationValues(term))
        for dim, term in (terms or {}).items()
    }
    multiscales = ngff_zarr.to_multiscales(image, scale_factors=[])
    multiscales.metadata.name = label
    ngff_zarr.to_ngff_zarr(path, multiscales, version=version, consolidate_metadata=False)
    if faults:
        _spoil(path / (".zattrs" if version == "0.4" else "zarr.json"), **faults)


def _spoil(
    file: Path,
    orientations: Json | None = None,
    in_second_image: bool = False,
    without: str | None = None,
    multiscales: Any = None,
    cut_short: bool = False,
) -> None:
    """``orientations`` gives, by axis name, the JSON that is written as that axis's own."""
    document = json.loads(file.read_bytes())
    ome = document["attributes"]["ome"] if "attributes" in document else document
    if in_second_image:
        ome["multiscales"].append(copy.deepcopy(ome["multiscales"][0]) | {"name": "second"})
    entry = ome["multiscales"][-1]
    axes = {axis["name"]: axis for axis in entry.get("coordinateSystems", [entry])[0]["axes"]}
    for name, orientation in (orientations or {}).items():
        axes[name]["orientation"] = orientation
    if multiscales is not None:
        ome["multiscales"] = multiscales
    if without is not None:
        del (ome if without in ome else entry)[without]
    text = json.dumps(document, indent=2)
    file.write_text(text[: len(text) // 2] if cut_short else text)
