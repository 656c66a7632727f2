"""The ``xvox`` attribute: what OME-Zarr 0.5 has no place for. docs/formats.md describes it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from xvox.errors import warn
from xvox.formats.ome_zarr.group import Group
from xvox.geometry.affines import WORLD_AXES, Floats, as_affine
from xvox.model.frame import WorldFrame
from xvox.model.spaces import Space
from xvox.orientation.vocabulary import WorldTerms, parse_world_terms

KEY = "xvox"
VERSION = 1


@dataclass(frozen=True, eq=False)
class Extension:
    """``coords`` has the ``values`` and ``attrs`` of each dimension that is not spatial."""

    voxel_to_world: Floats
    terms: WorldTerms
    coords: dict[str, dict[str, Any]]
    spaces: Mapping[str, Space]

    def to_json(self, multiscale: dict[str, Any]) -> dict[str, Any]:
        return {
            "version": VERSION,
            "voxel_to_world": self.voxel_to_world.tolist(),
            "orientation": dict(zip(WORLD_AXES, self.terms, strict=True)),
            "coords": [{"dim": dim, **coord} for dim, coord in self.coords.items()],
            "spaces": {
                name: {
                    "matrix": space.matrix.tolist(),
                    "units": space.frame.units,
                    "orientation": dict(zip(WORLD_AXES, space.frame.terms, strict=True)),
                }
                for name, space in self.spaces.items()
            },
            "written_with": _geometry_keys(multiscale),
        }


def read_extension(group: Group, multiscale: dict[str, Any]) -> Extension | None:
    stored = group.attributes.get(KEY)
    if stored is None:
        return None
    version = stored.get("version") if isinstance(stored, dict) else None
    if version != VERSION:
        raise ValueError(f"its {KEY!r} attribute has version {version!r}. Upgrade xvox.")
    try:
        # Other tools copy unknown attributes, so this one can outlive an edit of the geometry.
        if stored["written_with"] != _geometry_keys(multiscale):
            warn(
                f"{group.location}: its axes or transforms were changed after xvox wrote it, so "
                "the exact affine that xvox kept is ignored. A tilt, if it had one, is lost."
            )
            return None
        return Extension(
            as_affine(np.reshape(stored["voxel_to_world"], (4, 4)), "voxel_to_world"),
            parse_world_terms(dict(stored["orientation"])),
            {
                one["dim"]: {"values": one["values"], "attrs": one["attrs"]}
                for one in stored["coords"]
            },
            {name: _space(name, one) for name, one in dict(stored.get("spaces", {})).items()},
        )
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"its {KEY!r} attribute is damaged ({error!r}). Restore it.") from error


def _space(name: str, stored: dict[str, Any]) -> Space:
    frame = WorldFrame(stored["units"], parse_world_terms(dict(stored["orientation"])))
    return Space(as_affine(np.reshape(stored["matrix"], (4, 4)), name), frame)


def _geometry_keys(multiscale: dict[str, Any]) -> dict[str, Any]:
    return {
        "axes": multiscale["axes"],
        "coordinateTransformations": [
            *multiscale["datasets"][0]["coordinateTransformations"],
            *(multiscale.get("coordinateTransformations") or []),
        ],
    }
