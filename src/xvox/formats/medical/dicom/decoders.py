"""Choose the library that decodes a compressed frame, and plug imagecodecs into pydicom.

pydicom's plugin interface looks up `DECODER_DEPENDENCIES` and `is_available` in this module.
"""

import functools
from importlib.util import find_spec

import numpy as np
from pydicom import uid
from pydicom.pixels import get_decoder  # type: ignore[attr-defined]
from pydicom.pixels.decoders.base import Decoder, DecodeRunner  # documented at this path only

from xvox.containers.codestream import Codestream
from xvox.errors import describe_missing_extra

_SYNTAXES = (*uid.JPEGTransferSyntaxes, *uid.JPEGLSTransferSyntaxes, *uid.JPEG2000TransferSyntaxes)
DECODER_DEPENDENCIES = dict.fromkeys(_SYNTAXES, ("imagecodecs",))


def is_available(syntax: str) -> bool:
    return syntax in _SYNTAXES and find_spec("imagecodecs") is not None


def can_decode(syntax: uid.UID) -> bool:
    return bool(_list_plugins(syntax)) or is_available(syntax)


def choose_decoder(syntax: uid.UID, stream: Codestream, allocated: int) -> tuple[Decoder, str]:
    """Return a decoder and its plugin. Pillow comes first, so that extras never change values."""
    plugins = _list_plugins(syntax)
    if "pillow" in plugins and _suits_pillow(syntax, stream, allocated):
        return get_decoder(syntax), "pillow"
    if is_available(syntax):
        return _make_imagecodecs_decoder(syntax), "imagecodecs"
    if others := [plugin for plugin in plugins if plugin != "pillow"]:
        return get_decoder(syntax), others[0]
    raise ValueError(describe_missing_extra("dicom-codecs", "this kind of frame"))


def _list_plugins(syntax: uid.UID) -> list[str]:
    """Leave out GDCM, which ends the process when a frame is damaged."""
    return [plugin for plugin in get_decoder(syntax).available_plugins if plugin != "gdcm"]


def _suits_pillow(syntax: uid.UID, stream: Codestream, allocated: int) -> bool:
    if syntax not in uid.JPEG2000TransferSyntaxes:
        return stream.bits == allocated == 8
    # Pillow fails on some frames in a JP2 wrapper, which DICOM forbids and some writers add.
    is_shallow = stream.bits <= (16 if stream.shape[2] == 1 else 8)
    return is_shallow and not (stream.is_wrapped and is_available(syntax))


@functools.cache
def _make_imagecodecs_decoder(syntax: uid.UID) -> Decoder:
    """Make a separate decoder, so that pydicom's own stay unchanged for the rest of the program."""
    decoder = Decoder(syntax)
    decoder.add_plugin("imagecodecs", (__name__, decode_frame.__name__))
    return decoder


def decode_frame(data: bytes, runner: DecodeRunner) -> bytes:
    """Return the samples as they were encoded. pydicom then corrects their sign and colours."""
    import imagecodecs

    if runner.transfer_syntax in uid.JPEG2000TransferSyntaxes:
        values = imagecodecs.jpeg2k_decode(data)
    elif runner.transfer_syntax in uid.JPEGLSTransferSyntaxes:
        values = imagecodecs.jpegls_decode(data)
    else:
        space = "RGB" if runner.samples_per_pixel == 3 else None
        values = imagecodecs.jpeg8_decode(data, colorspace=space, outcolorspace=space)
    runner.set_option("planar_configuration", 0)
    return np.asarray(values).astype(runner.pixel_dtype, copy=False).tobytes()
