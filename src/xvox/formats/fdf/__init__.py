"""Varian FDF."""

import codecs

from xvox.storage.location import Location

ENDINGS = (".fdf",)
PATTERN = "[!.]*.[fF][dD][fF]"  # macOS leaves a hidden ._ file beside each one


def matches_file(location: Location, start: bytes) -> bool:
    return start.removeprefix(codecs.BOM_UTF8).startswith(b"#!/usr/local/fdf/startup")


def matches_folder(location: Location) -> bool:
    return location.has(PATTERN)
