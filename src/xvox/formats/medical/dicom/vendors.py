"""The vendors' private elements that xvox reads, and the CSA header inside one of Siemens'."""

import struct
from functools import partial

from xvox.formats.medical.dicom.tags import Numbers, PrivateTag, Tags

_GE_ACQUISITION = partial(PrivateTag, "GE", "GEMS_ACQU_01")
_GE_PARAMETERS = partial(PrivateTag, "GE", "GEMS_PARM_01")
GE_GRADIENT = tuple(_GE_ACQUISITION(tag, "DS") for tag in (0x001910BB, 0x001910BC, 0x001910BD))
GE_GROUP_DELAY = _GE_PARAMETERS(0x0043107C, "FL")
GE_MULTIBAND = _GE_PARAMETERS(0x004310B6, "LO")
GE_PROTOCOL = PrivateTag("GE", "GEMS_SERS_01", 0x0025101B, "OB")
GE_TIMER = PrivateTag("GE", "GEMS_RELA_01", 0x0021105E, "DS")

_PHILIPS = partial(PrivateTag, "PHILIPS", "PHILIPS IMAGING DD 001")
_PHILIPS_MR_1 = partial(PrivateTag, "PHILIPS", "PHILIPS MR IMAGING DD 001")
_PHILIPS_MR_5 = partial(PrivateTag, "PHILIPS", "PHILIPS MR IMAGING DD 005")
PHILIPS_FRAME = _PHILIPS_MR_5(0x2005140F, "SQ")
PHILIPS_GRADIENT = tuple(_PHILIPS_MR_1(tag, "FL") for tag in (0x200510B0, 0x200510B1, 0x200510B2))
PHILIPS_LABEL_TYPE = _PHILIPS_MR_5(0x20051429, "CS")
PHILIPS_TECHNIQUE = _PHILIPS(0x20011020, "LO")

_SIEMENS = partial(PrivateTag, "SIEMENS", "SIEMENS MR HEADER")
SIEMENS_B_MATRIX = _SIEMENS(0x00191027, "FD")
SIEMENS_CSA = PrivateTag("SIEMENS", "SIEMENS CSA HEADER", 0x00291010, "OB")
SIEMENS_GRADIENT = _SIEMENS(0x0019100E, "FD")
SIEMENS_SLICE_TIMES = _SIEMENS(0x00191029, "FD")

_UIH = partial(PrivateTag, "UIH", "IMAGE PRIVATE HEADER")
UIH_GRADIENT = _UIH(0x00651037, "FD")
UIH_TILES = _UIH(0x00651051, "SQ")

B_VALUES = (
    _SIEMENS(0x0019100C, "IS"),
    _PHILIPS(0x20011003, "FL"),
    _GE_PARAMETERS(0x00431039, "IS"),
    _UIH(0x00651009, "FD"),
)
DIRECTIONALITIES = (_SIEMENS(0x0019100D, "CS"), _PHILIPS(0x20011004, "CS"))
_CSA_COUNT = slice(76, 80)  # the bytes of an entry that give its number of items


def read_csa(tags: Tags, *names: str) -> list[Numbers]:
    """Return the numbers of each named entry of Siemens' CSA image header."""
    data = tags.get_bytes(SIEMENS_CSA)
    starts = (data.find(name.encode() + b"\0") for name in names)
    # Parsing takes longer than reading the file, and most files have none of these entries.
    if not any(start >= 0 and any(data[start:][_CSA_COUNT]) for start in starts):
        return [() for _ in names]
    from nibabel.nicom import csareader

    try:
        entries = csareader.read(data)["tags"]
        return [tuple(map(float, entries.get(name, {}).get("items", ()))) for name in names]
    except (AssertionError, ValueError, csareader.CSAError, struct.error):
        return [() for _ in names]  # an anonymiser has overwritten parts of it
