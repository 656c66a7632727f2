"""The attributes that place a store's voxels. docs/voxeldata.md describes them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from xvox.errors import warn
from xvox.formats.extension import frame_from_json, frame_json, stored_affine
from xvox.formats.voxeldata.store import AFFINE
from xvox.geometry.affines import Floats
from xvox.geometry.units import short_name
from xvox.model.frame import WorldFrame
from xvox.model.index import VoxelToWorldIndex
from xvox.model.labels import AxisCoordinates
from xvox.model.spaces import ATTRIBUTE, Space
from xvox.orientation.report import Evidence, Finding

UNITS = "voxel_to_world_units"
# Those of the voxeldata package.
_NAMED, _STACKED_ALONG = "voxel_to_world_named_affines", "voxel_to_world_geometry_dims"
GEOMETRY_KEYS = (AFFINE, UNITS, ATTRIBUTE, _NAMED, _STACKED_ALONG)

# Other readers take a missing unit for millimetres.
_UNKNOWN = "unknown"
_NO_ANATOMY = Finding(
    "orientation-absent",
    None,
    "The store does not say which way its axes run. If you know, state it with "
    "da.vox.set_orientation.",
)


def describe_geometry(index: VoxelToWorldIndex) -> dict[str, Any]:
    spaces = {name: one.matrix.tolist() for name, one in index.spaces.items()}
    placed = {AFFINE: index.voxel_to_world.tolist(), UNITS: index.frame.units or _UNKNOWN}
    return placed | ({ATTRIBUTE: spaces} if spaces else {})


def frames_of(index: VoxelToWorldIndex) -> dict[str, Any]:
    warnings = index.frame.evidence.warnings
    return {
        **frame_json(index.frame),
        # The world's entry is always there, and has the source's lesser warnings too.
        "doubts": [[found.code, found.axis, found.message] for found in warnings],
        "spaces": {name: frame_json(one.frame) for name, one in index.spaces.items()},
        "written_with": describe_geometry(index),
    }


def read_index(
    attrs: Mapping[Any, Any],
    labels: dict[str, AxisCoordinates],
    ours: Mapping[str, Any] | None,
    source: str,
) -> VoxelToWorldIndex:
    poses = len(labels["pose"].values) if "pose" in labels and labels["pose"].dims else None
    along = attrs.get(_STACKED_ALONG) or ["pose"]
    affines = _matrices(attrs[AFFINE], f"its {AFFINE}", along, poses)
    if poses is not None:
        affines = np.broadcast_to(affines, (poses, 4, 4))
    world, frames = _frames(attrs, ours, source)
    spaces = {
        name: Space(
            _matrices(matrix, f"its space {name!r}", along, poses),
            frames.get(name, WorldFrame(world.units)),
        )
        for name, matrix in _named(attrs, source).items()
    }
    return VoxelToWorldIndex(affines, labels, world, spaces)


def _named(attrs: Mapping[Any, Any], source: str) -> dict[str, Any]:
    named = dict(attrs.get(_NAMED, attrs.get(ATTRIBUTE)) or {})
    if stale := sorted(set(attrs.get(ATTRIBUTE) or ()) - set(named)):
        warn(f"{source}: {stale} in {ATTRIBUTE!r} are left out, since {_NAMED!r} replaces that.")
    return named


def _matrices(stored: Any, what: str, along: list[str], poses: int | None) -> Floats:
    matrices = np.array(stored, dtype=np.float64)
    if matrices.ndim > 2 and along != ["pose"]:
        if not (matrices == matrices[(0,) * (matrices.ndim - 2)]).all():
            raise ValueError(
                f"{what} varies along {along}, and xvox lets it vary along 'pose' only. Rename "
                "that dimension, or select from it, and save again."
            )
        matrices = matrices[(0,) * (matrices.ndim - 2)]
    if (checked := stored_affine(matrices, what)).ndim == 3 and len(checked) != poses:
        raise ValueError(f"{what} has {len(checked)} matrices for {poses or 0} poses. Correct it.")
    return checked


def _frames(
    attrs: Mapping[Any, Any], ours: Mapping[str, Any] | None, source: str
) -> tuple[WorldFrame, dict[str, WorldFrame]]:
    """Those of the world, and of the spaces that still have the matrix that xvox wrote."""
    units = attrs.get(UNITS, "mm")
    if not isinstance(units, str | None):
        raise ValueError(f"its {UNITS} is {units!r}, not text. Correct it.")
    units = short_name(units) if units and units != _UNKNOWN else None
    unknown = WorldFrame(units, evidence=Evidence(source, "voxeldata", warnings=(_NO_ANATOMY,)))
    if ours is None:
        return unknown, {}
    written = ours["written_with"]
    if written[AFFINE] != attrs[AFFINE]:
        warn(f"{source}: its {AFFINE} was changed after xvox wrote it, so its anatomy is unknown.")
        return unknown, {}
    spaces = {
        name: frame_from_json(one)
        for name, one in ours["spaces"].items()
        if (attrs.get(ATTRIBUTE) or {}).get(name) == written[ATTRIBUTE][name]
    }
    stored = frame_from_json(ours)
    if not any(stored.terms):
        return unknown.with_doubts_of(stored), spaces
    evidence = Evidence(source, "voxeldata", warnings=stored.evidence.warnings)
    return WorldFrame(units, stored.terms, evidence), spaces
