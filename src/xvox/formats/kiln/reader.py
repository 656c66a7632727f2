"""The reader contract for Kiln's bricks."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from xvox.bricks.layout import BRICK
from xvox.formats import extension
from xvox.formats.chunking import require_sane_shape
from xvox.formats.contract import ImageDescriptor, require_no_image
from xvox.formats.kiln.source import BrickSource
from xvox.formats.reporting import derived_report, with_level_warnings
from xvox.geometry.affines import VOXEL_DIMS, scaling
from xvox.geometry.window import Window
from xvox.model.frame import WorldFrame
from xvox.model.stored import StoredLevel, StoredPyramid
from xvox.orientation.report import Evidence, OrientationReport
from xvox.storage.location import Location

HEADER = "volume.json"
KILN_DTYPES = ("uint8", "uint16")
DTYPES = (*KILN_DTYPES, "int16", "float32")
MAX_EDGE = 512
MAX_BRICKS = 2**24
_COARSEST_LOD = 30
_MAX_VALUE = extension.MAX_NUMBER


def read(location: Location, image: str | None) -> ImageDescriptor:
    require_no_image(image, "a folder of bricks")
    file = location if location.name == HEADER else location.child(HEADER)
    header = file.read_json()
    if header is None:
        raise FileNotFoundError(f"{file} does not exist. Give the folder of a Kiln dataset.")
    try:
        levels = _levels(header, file)
    except (AttributeError, LookupError, TypeError) as error:
        raise ValueError(f"its {HEADER} lacks a field or has a wrong one ({error!r}).") from error
    frame = WorldFrame(evidence=Evidence(str(location), "bricks"))
    found = ImageDescriptor(StoredPyramid(levels), VOXEL_DIMS, frame, name=file.parent.name)
    ours = extension.Extension.of(header.get(extension.KEY), geometry_keys(header), location)
    if ours is None:
        return found
    try:
        windows: dict[str, Any] = {
            kind: (Window.of(stated),)
            for kind in ("windows", "ranges")
            if (stated := header[extension.KEY].get(kind.removesuffix("s")))
        }
    except OverflowError as error:
        raise ValueError(f"the window in its {HEADER} is too large. Correct it.") from error
    return ours.applied(replace(found, pyramid=StoredPyramid(levels, **windows)), location)


def check_orientation(location: Location, image: str | None) -> OrientationReport:
    found = read(location, image)
    levels = found.pyramid.levels
    frame = with_level_warnings(found.frame, levels)
    return derived_report(levels[0].index_to_world, frame, "zyx", order="zyx")


def geometry_keys(header: dict[str, Any]) -> dict[str, Any]:
    return {key: header.get(key) for key in ("originalDimensions", "voxelSpacing")}


def _levels(header: dict[str, Any], file: Location) -> tuple[StoredLevel, ...]:
    if header["format"] not in DTYPES:
        raise ValueError(f"its format is {header['format']!r}, not one of {DTYPES}. Correct it.")
    edge, spacing = _brick_edge(header), _spacing(header)
    full = header["originalDimensions"][::-1]
    require_sane_shape(full[::-1], "its originalDimensions")
    if len(full) != 3 or math.prod(-(-size // edge) for size in full) > MAX_BRICKS:
        raise ValueError(
            f"its originalDimensions are {full[::-1]}, and the limit is three sizes that make "
            f"{MAX_BRICKS} bricks. Correct them."
        )
    lods = [level["lod"] for level in header["levels"]]
    if 0 not in lods or len(set(lods) & set(range(_COARSEST_LOD + 1))) < len(lods):
        raise ValueError(f"its levels are {lods[:40]}, but need 0, and each once. Correct them.")
    levels, common = [], (np.dtype(header["format"]), edge, bool(header.get("compressed")))
    for level in sorted(header["levels"], key=lambda one: one["lod"]):
        factor = 2 ** int(level["lod"])
        shape = tuple(-(-size // factor) for size in full)
        expected = {"dimensions": shape, "bricks": [-(-size // edge) for size in shape]}
        for key, sizes in expected.items():
            if key in level and level[key] != list(reversed(sizes)):
                raise ValueError(
                    f"its level {level['lod']} has the {key} {level[key]}, where "
                    f"originalDimensions makes it {list(reversed(sizes))}. Correct one."
                )
        files = (file.parent.child(level[key]) for key in ("binFile", "indexFile"))
        source = BrickSource(file, file.stamp(), next(files), next(files), shape, *common)
        levels.append(StoredLevel(source, scaling(spacing * factor, spacing * (factor - 1) / 2)))
    return tuple(levels)


def _brick_edge(header: dict[str, Any]) -> int:
    edge = header.get("brickSize", BRICK)
    fits = isinstance(edge, int) and 0 < edge <= MAX_EDGE
    if not fits or header.get("physicalSize", edge + 2) != edge + 2:
        raise ValueError(
            f"its brickSize is {edge!r} and its physicalSize {header.get('physicalSize')!r}. The "
            f"limit is {MAX_EDGE}, and the second must be 2 more. Correct them."
        )
    return int(edge)


def _spacing(header: dict[str, Any]) -> Any:
    spacing = header.get("voxelSpacing") or [1, 1, 1]
    if len(spacing) != 3 or not all(1 / _MAX_VALUE < step < _MAX_VALUE for step in spacing):
        raise ValueError(
            f"its voxelSpacing is {spacing!r}, not three positive numbers. Correct it."
        )
    return np.array(spacing[::-1], dtype=np.float64)
