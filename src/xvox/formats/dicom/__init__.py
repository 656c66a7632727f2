"""DICOM."""

from xvox.storage.location import Location

ENDINGS = (".dcm", ".ima", "dicomdir")


def matches_file(location: Location, start: bytes) -> bool:
    return start[128:132] == b"DICM"


def matches_folder(location: Location) -> bool:
    return True
