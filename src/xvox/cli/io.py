"""Expand wildcards in a command's inputs, check its outputs, and print text safely."""

import contextlib
import csv
import glob
import json
import os
import re
import sys
from argparse import Namespace
from dataclasses import fields
from pathlib import Path
from typing import TextIO

import pandas as pd

from xvox.formats.registry import detect_by_content, detect_by_name
from xvox.storage.location import MAX_METADATA_BYTES, Location
from xvox.storage.staging import is_within

_SINGLE_INPUTS = ("source", "store", "labels", "state")
# What a spreadsheet may take for a formula, a number, a date or a truth value: text that does not
# start with a letter, and names such as SEPT2, May 3 and true.
_MONTHS = (
    "jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|oct(ober)?"
    "|nov(ember)?|dec(ember)?"
)
_NOT_TEXT = re.compile(
    rf"[\W\d]|(true|false|({_MONTHS})[\W\d]*\d[\W\d]*([ap]m)?)\s*$", re.IGNORECASE
)


def expand_inputs(arguments: Namespace) -> None:
    """Expand wildcards, which the shells of Windows leave to the program."""
    if hasattr(arguments, "paths"):
        arguments.paths = [path for pattern in arguments.paths for path in _expand(pattern)]
    for name in _SINGLE_INPUTS:
        if (pattern := getattr(arguments, name, None)) is not None:
            first, *others = _expand(pattern)
            if (
                others
                and name == "source"
                and {*map(_detect_by_name, (first, *others))} == {"tiff"}
            ):
                continue  # The TIFF reader stacks the planes that match a pattern.
            if others:
                raise ValueError(
                    f"{pattern} matches {len(others) + 1} paths, such as {first} and {others[0]}, "
                    "and this command takes one. Name it."
                )
            setattr(arguments, name, first)


def _detect_by_name(path: str) -> str | None:
    return detect_by_name(Location.parse(path))


def _expand(pattern: str) -> list[str]:
    """A path that exists is never a pattern, and brackets are first taken as part of a name."""
    text = os.path.expanduser(pattern)  # noqa: PTH111
    if "://" in text or os.path.lexists(text):
        return [pattern]
    for spelling in dict.fromkeys([text.replace("[", "[[]"), text]):
        if matches := glob.glob(spelling, recursive=True):  # noqa: PTH207
            return sorted(matches)
    return [pattern]


def require_output(path: Path) -> None:
    """Refuse to let a picture, a page or a state replace a volume, whatever its name or link."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot save {path}: there is no such folder. Make it first.")
    if path.is_dir():
        raise FileExistsError(f"{path} is a folder, so it is not replaced. Name a file.")
    format = path.is_file() and detect_by_content(Location.parse(path.absolute()))
    if format and not (format == "tiff" and _is_our_picture(path)):
        raise FileExistsError(f"{path} is {format} data, so it is not replaced. Name another file.")


def _is_our_picture(path: Path) -> bool:
    import tifffile

    from xvox.viewer.view import PICTURE_SOFTWARE

    with contextlib.suppress(ValueError, IndexError), tifffile.TiffFile(path) as file:
        return file.pages.first.software == PICTURE_SOFTWARE
    return False


def require_state_output(path: Path, picture: Path | None = None) -> None:
    """Let a state replace only an earlier state, since any other JSON file may be metadata."""
    from xvox.formats.medical.nifti.companions import find_image

    require_output(path)
    remedy = "Name another file for --save-state."
    if picture and (path.resolve() == picture.resolve() or is_within(path.absolute(), picture)):
        raise ValueError(f"{path} is the picture's name too. {remedy}")
    if path.suffix.lower() == ".json" and (image := find_image(path.parent, path.stem)):
        raise FileExistsError(f"{path} is the name of the sidecar of {image.name}. {remedy}")
    if path.is_file() and path.stat().st_size and not _is_state(path):
        raise FileExistsError(f"{path} is not a view's state, so it is not replaced. {remedy}")


def _is_state(path: Path) -> bool:
    from xvox.scene.settings import Settings

    with contextlib.suppress(ValueError, RecursionError):
        state = json.loads(path.read_bytes()) if path.stat().st_size < MAX_METADATA_BYTES else None
        keys = set(state) if isinstance(state, dict) else set()
        return bool(keys) and keys <= {field.name for field in fields(Settings)}
    return False


def escape_controls(text: str) -> str:
    """Escape control characters, so that a name from a file cannot control the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def say(text: str, stream: TextIO | None = None) -> None:
    """Print text, escaping what the stream cannot encode, as happens in a pipe on Windows."""
    stream, text = stream or sys.stdout, escape_controls(text)
    try:
        print(text, file=stream, flush=True)
    except UnicodeEncodeError:
        encoding = getattr(stream, "encoding", None) or "ascii"
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def print_csv(table: pd.DataFrame) -> None:
    """Print UTF-8 CSV. An apostrophe goes before text that a spreadsheet would convert or run."""
    is_terminal = sys.stdout.isatty()

    def protect(cell: object) -> object:
        if not isinstance(cell, str):
            return cell
        text = escape_controls(cell) if is_terminal else cell
        return f"'{text}" if _NOT_TEXT.match(text) else text

    table = table.rename(columns=protect)
    for name in table.select_dtypes(exclude=["number", "bool"]):
        table[name] = table[name].map(protect)
    # The reader of a pipe, such as head, may stop early.
    with contextlib.suppress(BrokenPipeError):
        table.to_csv(sys.stdout.buffer, index=False, quoting=csv.QUOTE_NONNUMERIC, mode="wb")
        sys.stdout.buffer.flush()
