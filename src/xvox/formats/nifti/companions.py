"""The files of the same stem that are replaced or removed together with a NIfTI file."""

import glob
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from xvox.formats.nifti import asl_context, diffusion
from xvox.formats.nifti.header import spell_ending, stem_of
from xvox.formats.registry import holds_bricks
from xvox.storage.location import Location

_STORE_FILES = ("zarr.json", "dataset_description.json")


def plan_companions(
    target: Path, keys: Mapping[str, Any], tables: Mapping[str, str], has_slice_code: bool
) -> dict[Path, bytes | None]:
    """Return the new content of each file; None for one that must not be there."""
    # The header has a plain RepetitionTime too, and slice times that follow a known order.
    in_header = {"RepetitionTime", *("SliceTiming", "SliceEncodingDirection") * has_slice_code}
    is_needless, stem = set(keys) <= in_header, stem_of(target.name)
    is_taken = stem.lower() == "volume" and holds_bricks(Location.of(target.parent))
    if stem == target.name or f"{stem}.json".lower() in _STORE_FILES or is_taken:
        if is_needless and not tables.keys() & {diffusion.BVAL, diffusion.BVEC}:
            return {}
        raise ValueError(f"{target} needs a sidecar. Give it another name that ends with .nii.")
    texts = {".json": json.dumps(keys, indent=2, allow_nan=False) + "\n" if keys else ""}
    texts |= {ending: tables.get(ending, "") for ending in (diffusion.BVAL, diffusion.BVEC)}
    if asl_context.is_asl_image(stem):
        texts[asl_context.ASL_CONTEXT_ENDING] = tables.get(asl_context.ASL_CONTEXT_ENDING, "")
    files: dict[Path, bytes | None] = {}
    other = find_image(target.parent, stem, besides=target)
    for ending, text in texts.items():
        path, *shadowed = _find_spellings(target.parent, stem, ending)
        if path.is_dir():
            raise FileExistsError(f"{path} is a folder, so no sidecar can go there. Move it.")
        is_orphan = other is None and path.exists() and not target.exists()
        if is_orphan and (owner := _find_namesake(target.parent, stem)):
            raise FileExistsError(
                f"{path} may belong to {owner.name}, so it is not replaced, and {target.name} "
                "would read it. Save under another name."
            )
        if other is None:
            files |= {path: text.encode() or None} | dict.fromkeys(shadowed)
        elif not (_has_keys(path, keys, is_needless) if ending == ".json" else _has(path, text)):
            raise FileExistsError(
                f"{target} would share {path.name} with {other.name}, and needs other content in "
                "it. Save it under another name, or in another folder."
            )
    return files


def _find_namesake(folder: Path, stem: str) -> Path | None:
    """Return a file of another format, such as a NRRD, that has this stem."""
    own = (".json", diffusion.BVAL, diffusion.BVEC, ".partial", ".old")
    named = folder.glob(f"{glob.escape(stem)}.*")
    return next((path for path in named if path.suffix.lower() not in own), None)


def _find_spellings(folder: Path, stem: str, ending: str) -> list[Path]:
    """Return the files with this ending in any letter case, or else the name for a new one."""
    paths = [folder / (stem + spelling) for spelling in spell_ending(ending)]
    found: list[Path] = []
    for path in filter(os.path.lexists, paths):
        if not any(_is_same(path, earlier) for earlier in found):
            found.append(path)
    return found or paths[:1]


def find_image(folder: Path, stem: str, besides: Path | None = None) -> Path | None:
    """Return an image that reads the companions with this stem."""
    endings = (".nii", ".nii.gz", ".hdr", ".hdr.gz")
    spellings = (new for end in endings for old in (end, end.upper()) for new in spell_ending(old))
    images = filter(Path.exists, (folder / (stem + spelling) for spelling in spellings))
    return next((image for image in images if not (besides and _is_same(image, besides))), None)


def _is_same(first: Path, second: Path) -> bool:
    """Some disks ignore letter case."""
    is_alike = first.name.lower() == second.name.lower()
    return is_alike and first.exists() and second.exists() and first.samefile(second)


def _has_keys(path: Path, keys: Mapping[str, Any], is_needless: bool) -> bool:
    there = Location.of(path).read_json()
    if isinstance(there, dict) and "SliceTiming" in there:
        there.setdefault("SliceEncodingDirection", "k")
    return bool(there == keys or (there is None and is_needless))


def _has(path: Path, text: str) -> bool:
    if not (text and path.exists()):
        return not (text or path.exists())
    if path.name.lower().endswith(asl_context.ASL_CONTEXT_ENDING):
        return path.read_bytes().split() == text.encode().split()
    return diffusion.has_same_numbers(path.read_bytes(), text, path.suffix.lower())
