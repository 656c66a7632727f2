"""The short way through cffi's parser gives the types that the long way does."""

import cffi
import pytest
from pycparser import CParser

from xvox._compat.wgpu import shorten_type_parsing

HEADER = """
typedef unsigned long long Flags;
typedef enum Kind { Flat = 1, Deep = 3 } Kind;
typedef struct Box { Flags flags; Kind kind; struct Box *next; } Box;
typedef void (*Callback)(Box const *, Kind);
typedef int Unrelated;
"""
NAMES = ["Box *", "struct Box", "Box[]", "Kind[Deep]", "Callback", "void(*)(Flags, uint32_t *)"]


@pytest.mark.parametrize("name", NAMES)
def test_a_type_is_the_same_and_other_typedefs_are_not_parsed(name, monkeypatch):
    (ffi := cffi.FFI()).cdef(HEADER)
    parse, texts = CParser.parse, []
    monkeypatch.setattr(CParser, "parse", lambda it, text: texts.append(text) or parse(it, text))
    expected = ffi.typeof(name)
    shorten_type_parsing(ffi)
    assert ffi.typeof(f"{name} ") is expected  # another text, so that it is parsed anew
    assert ["Unrelated" in text for text in texts] == [True, False]
