"""Manifests and schemas, and where the inputs of cases lie."""

import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jsonschema
import yaml

Json = dict[str, Any]

HERE = Path(__file__).parent
CASES = HERE / "manifest.yaml"
STAND_INS = HERE / "stand-ins.yaml"
# The generator leaves one of these in each folder that it fills.
LABELS = {"stand-in": "STAND-INS.txt", "generated": "GENERATED.txt"}


@functools.cache
def schema(name: str) -> Json:
    loaded: Json = json.loads((HERE / "schemas" / f"{name}.schema.json").read_bytes())
    return loaded


def schema_fault(name: str, document: object) -> str | None:
    errors = jsonschema.Draft202012Validator(schema(name)).iter_errors(document)
    error = jsonschema.exceptions.best_match(errors)
    return None if error is None else f"at {error.json_path}, {error.message[-200:]}"


def load(path: Path) -> Json:
    try:
        manifest: Json = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not YAML: {' '.join(str(error).split())}") from error
    if fault := schema_fault("manifest", manifest):
        raise ValueError(f"{path} is not a manifest: {fault}. See manifest.schema.json.")
    return manifest


def search_path(path: Path, manifest: Json, data_dirs: Sequence[Path]) -> list[Path]:
    """Upstream names its own small cases from the folder above its manifest."""
    folder = path.resolve().parent
    if "data_dir" in manifest:
        return list(data_dirs) or [folder / manifest["data_dir"]]
    return [*data_dirs, folder, folder.parent]


def origin_of(folder: Path) -> str:
    return next((origin for origin, name in LABELS.items() if (folder / name).exists()), "supplied")
