"""Checks that readers share: the encoding of headers, the size of shapes, and failed reads."""

import codecs
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from xvox.errors import warn
from xvox.storage.location import Location, get_builtin_error

MAX_AXIS_LENGTH = 2**24
MAX_VOXELS = 2**50


def decode_header(data: bytes) -> str:
    """Decode UTF-8. Invalid bytes are kept, since most are in text that nothing reads."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise ValueError("its header is UTF-16. Save it as UTF-8.")
    return data.decode("utf-8-sig", "surrogateescape")


def escape_undecoded(text: str) -> str:
    r"""Spell each byte that is not UTF-8 as in ``\xe4``."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def check_text(text: str, source: object) -> str:
    """Return a part of a decoded header for use, and warn if it is not UTF-8."""
    if (escaped := escape_undecoded(text)) != text:
        warn(
            f"{source} has text that is not UTF-8, whose bytes are kept as escapes: "
            f"'{escaped[:80]}'. Save the header as UTF-8."
        )
    return escaped


def require_sane_shape(shape: Sequence[object], what: str) -> None:
    sizes = [size for size in shape if isinstance(size, int) and 0 < size <= MAX_AXIS_LENGTH]
    if len(sizes) < len(shape) or math.prod(sizes) > MAX_VOXELS:
        raise ValueError(
            f"{what} is {list(shape)}, but the limits are 1 to {MAX_AXIS_LENGTH} voxels an axis "
            "and 2**50 in all. Correct the metadata."
        )


@contextmanager
def explain_read_errors(
    location: Location, remedy: str = "Check that the store is whole and can be reached."
) -> Iterator[None]:
    """Add the location and a remedy to any error that is raised while voxels are read."""
    try:
        yield
    except (OSError, ValueError) as error:
        kind = get_builtin_error(error)
        raise (OSError if kind is FileNotFoundError else kind)(
            f"Cannot read the voxels of {location} ({error}). {remedy}"
        ) from error
