"""DICOM."""

from xvox.storage.location import Location

ENDINGS = (".dcm", ".dicom", ".ima", "dicomdir")


def matches_file(location: Location, start: bytes) -> bool:
    return has_preamble(start) or _starts_with_element(start)


def matches_folder(location: Location) -> bool:
    """Only the plain cases: the registry also sends here every folder that no format claims."""
    return location.has("DICOMDIR", "*.dcm")


def has_preamble(start: bytes) -> bool:
    return start[128:132] == b"DICM"


def _starts_with_element(start: bytes) -> bool:
    """Old files begin with one of the first tags of group 2 or 8, and then its type or length."""
    if len(start) < 8 or start[:2] not in (b"\2\0", b"\x08\0") or start[2] > 0x20 or start[3]:
        return False
    return start[4:6] in (b"UL", b"OB", b"UI", b"CS", b"DA") or (
        0 < int.from_bytes(start[4:8], "little") < 256
    )
