"""Bruker ParaVision."""

from xvox.storage.location import Location

ENDINGS = ("2dseq", "visu_pars")
# From a reconstruction, the folder of those, a scan and a study.
PATTERNS = ("2dseq", "[0-9]*/2dseq", "pdata/*/2dseq", "[0-9]*/pdata/*/2dseq")


def matches_file(location: Location, start: bytes) -> bool:
    return False


def matches_folder(location: Location) -> bool:
    return location.has(*PATTERNS)
