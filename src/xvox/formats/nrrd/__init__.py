"""NRRD."""

import codecs

from xvox.storage.location import Location

ENDINGS = (".nrrd", ".nhdr")


def matches_file(location: Location, start: bytes) -> bool:
    return start.removeprefix(codecs.BOM_UTF8).startswith(b"NRRD000")


def matches_folder(location: Location) -> bool:
    return False
