"""Spare the first picture of a process over a second of parsing C."""

import contextlib
import copy
import re
from typing import Any


def shorten_type_parsing(ffi: Any) -> None:
    """For each new type name, cffi parses all of wgpu's 400 typedefs again. One would do.

    cffi has no public way to say so. If its parser changes, it is left as it is.
    """
    with contextlib.suppress(AttributeError):
        parser, parse = ffi._parser, type(ffi._parser).parse_type
        declarations = parser._declarations

        def parse_type(text: str) -> Any:
            words, narrow = set(re.findall(r"\w+", text)), copy.copy(parser)
            narrow._declarations = {
                name: one for name, one in declarations.items() if name.split()[-1] in words
            }
            return parse(narrow, text)

        parser.parse_type = parse_type
