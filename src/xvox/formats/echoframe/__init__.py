"""EchoFrame recordings."""

import struct

from xvox.storage.location import Location

ENDINGS = ("_acq.dat",)
PARAMETERS = "ScanParameters.mat"


def matches_file(location: Location, start: bytes) -> bool:
    if len(start) < 40 or not location.name.lower().endswith(".dat"):
        return False
    version, header_bytes, _, elements = struct.unpack_from("<4Q", start)
    return bool(version <= 1 and 40 <= header_bytes < 2**32 and elements)


def matches_folder(location: Location) -> bool:
    return location.has(PARAMETERS)
