"""Workarounds that rely on undocumented parts of wgpu, and of cffi, which wgpu is built on."""

import contextlib
import copy
import ctypes
import re

import wgpu


def patch_type_parser() -> None:
    """Save the first picture of a process over a second of parsing C declarations."""
    from wgpu.backends import wgpu_native

    shorten_type_parsing(getattr(wgpu_native, "ffi", None))


def shorten_type_parsing(ffi: object) -> None:
    """Make cffi parse only the typedefs that a new type name mentions, not all 400 of wgpu's.

    The patch is only a shortcut: if it cannot be installed or fails later, cffi's own code runs.
    """
    with contextlib.suppress(AttributeError):
        parser = ffi._parser  # type: ignore[attr-defined]
        parse = type(parser).parse_type

        def parse_type(text: str, *args: object, **kwargs: object) -> object:
            with contextlib.suppress(Exception):
                words = set(re.findall(r"\w+", text))
                names = {name for name in parser._declarations if name.split()[-1] in words}
                narrow = copy.copy(parser)
                narrow._declarations = {name: parser._declarations[name] for name in names}
                parsed = parse(narrow, text, *args, **kwargs)
                if narrow._declarations.keys() == names:  # the copy would lose a new declaration
                    return parsed
            return parse(parser, text, *args, **kwargs)

        parser.parse_type = parse_type


def prevent_release(device: wgpu.GPUDevice) -> None:
    """Leak the device. Its finalizer waits for it, which aborts after a loss and hangs a fork."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(device))


def is_lost(device: wgpu.GPUDevice) -> bool:
    """Probe the device with a cheap call, because wgpu does not implement ``device.lost``."""
    try:
        device.create_buffer(size=4, usage="COPY_DST")
    except wgpu.GPUError as error:
        return is_loss_error(error)
    return False


def is_loss_error(error: Exception) -> bool:
    return _has_message(error, r"device (is |was )?lost")


def is_memory_error(error: Exception) -> bool:
    return isinstance(error, wgpu.GPUOutOfMemoryError) or _has_message(error, "not enough memory")


def _has_message(error: Exception, pattern: str) -> bool:
    # wgpu-native raises these faults as validation errors, so only the text identifies them.
    from_wgpu = isinstance(error, wgpu.GPUError | RuntimeError)
    return from_wgpu and re.search(pattern, str(error), re.IGNORECASE) is not None
