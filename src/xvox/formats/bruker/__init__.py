"""Bruker ParaVision."""

from xvox.storage.location import Location

ENDINGS = ("2dseq", "visu_pars")


def matches_file(location: Location, start: bytes) -> bool:
    return False


def matches_folder(location: Location) -> bool:
    return location.has("2dseq", "pdata")
