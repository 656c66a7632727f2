"""Analyze 7.5. It has no magic, and only names join its two files."""

from xvox.formats import nifti
from xvox.formats.gzipped import unpacked
from xvox.storage.location import Location

ENDINGS = (".hdr", ".img")

_HEADER_SIZES = ((348).to_bytes(4, "little"), (348).to_bytes(4, "big"))


def matches_file(location: Location, start: bytes) -> bool:
    named = location.name.lower().removesuffix(".gz").endswith(".hdr")
    sized = unpacked(start)[:4] in _HEADER_SIZES
    return named and sized and not nifti.matches_file(location, start)


def matches_folder(location: Location) -> bool:
    return False
