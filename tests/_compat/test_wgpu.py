"""The undocumented behaviour of wgpu and cffi that xvox relies on, and the guards around it."""

import gc
import weakref
from pathlib import Path

import cffi
import pytest
import wgpu
from pycparser import CParser
from wgpu.backends import wgpu_native

from xvox._compat.wgpu import (
    is_loss_error,
    is_lost,
    is_memory_error,
    patch_type_parser,
    prevent_release,
    shorten_type_parsing,
)
from xvox.render.device import find_adapter

HEADER = """
typedef unsigned long long Flags;
typedef enum Kind { Flat = 1, Deep = 3 } Kind;
typedef struct Box { Flags flags; Kind kind; struct Box *next; } Box;
typedef void (*Callback)(Box const *, Kind);
typedef int Unrelated;
"""
NAMES = ["Box *", "struct Box", "Box[]", "Kind[Deep]", "Callback", "void(*)(Flags, uint32_t *)"]


@pytest.fixture
def ffi():
    ffi = cffi.FFI()
    ffi.cdef(HEADER)
    return ffi


@pytest.fixture
def parsed(monkeypatch):
    """Collect the C source that cffi parses."""
    parse = CParser.parse
    texts = []
    monkeypatch.setattr(CParser, "parse", lambda it, text: texts.append(text) or parse(it, text))
    return texts


@pytest.fixture
def spare_device(gpu):
    device = find_adapter().request_device_sync()
    prevent_release(device)
    return device


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_type_is_the_same_and_other_typedefs_are_not_parsed(name, ffi, parsed):
    expected = ffi.typeof(name)
    shorten_type_parsing(ffi)
    # The space makes it another text, so that it is parsed again.
    assert ffi.typeof(f"{name} ") is expected, "The patched cffi parser gives a different type."
    assert ["Unrelated" in text for text in parsed] == [True, False], (
        "cffi's private `_parser.parse_type` or `_declarations` has changed. The first picture now "
        "takes a second longer. Update shorten_type_parsing, or remove it if cffi is fast."
    )


def test_the_patch_reaches_the_parser_that_wgpu_uses(parsed):
    assert hasattr(wgpu_native, "ffi"), "wgpu no longer exports `wgpu_native.ffi` to be patched."
    patch_type_parser()
    wgpu_native.ffi.typeof("WGPUColor[17]")
    assert ["WGPUBuffer" in text for text in parsed] == [False], (
        "wgpu no longer parses its types through `wgpu_native.ffi._parser`. Update "
        "patch_type_parser, or remove it if the first picture is as fast without it."
    )


def test_an_ffi_without_the_private_parser_is_left_alone():
    shorten_type_parsing(object())


def test_cffi_parses_by_itself_if_the_patch_fails_while_running(ffi, monkeypatch):
    expected = ffi.typeof("Box *")
    shorten_type_parsing(ffi)
    monkeypatch.setattr(type(ffi._parser), "__copy__", lambda _: 1 / 0, raising=False)
    assert ffi.typeof("Box*") is expected
    with pytest.raises(cffi.CDefError, match="Missing"):
        ffi.typeof("Missing *")


def test_a_struct_that_a_type_name_declares_is_remembered(ffi):
    shorten_type_parsing(ffi)
    assert ffi.typeof("struct New *") is ffi.typeof("struct New*")


def test_a_device_is_never_finalized(gpu):
    device = find_adapter().request_device_sync()
    prevent_release(device)
    reference = weakref.ref(device)
    del device
    gc.collect()
    assert reference() is not None, "Py_IncRef no longer keeps a device from being finalized."


def test_a_lost_device_is_recognized(spare_device):
    assert not is_lost(spare_device)
    spare_device.destroy()
    assert is_lost(spare_device), (
        "wgpu's `create_buffer` no longer raises 'device is lost' on a lost device. Update is_lost "
        "and is_loss_error, or use `device.lost` if wgpu now implements it."
    )


def test_finishing_commands_raises_on_a_lost_device(spare_device):
    encoder = spare_device.create_command_encoder()
    spare_device.destroy()
    cause = "wgpu's `finish` no longer reports a lost device, so Fence.submit may abort Python."
    try:
        encoder.finish()
    except wgpu.GPUError as error:
        raised = error
    else:
        pytest.fail(cause)
    assert is_loss_error(raised), cause


def test_the_words_for_a_full_device_are_those_of_wgpu_native():
    # A test cannot safely fill the device, so it looks for the message in the library.
    message = "Not enough memory left"
    assert message.encode() in Path(wgpu_native.lib_path).read_bytes(), (
        "wgpu-native has reworded its out-of-memory error. Update is_memory_error."
    )
    assert is_memory_error(wgpu.GPUValidationError(message))
    assert not is_memory_error(ValueError(message))
