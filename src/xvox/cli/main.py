"""Parse the command line, and turn a user's mistake into one line on stderr."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import xvox
from xvox.cli import commands

_MISTAKES = (OSError, ValueError, TypeError, LookupError, RuntimeError, MemoryError, ImportError)
_INTERRUPTED = 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {_one_line(message)}; see {self.prog} --help\n")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            arguments.run(arguments)
    except _MISTAKES as error:
        print(f"xvox: error: {_one_line(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    return 0


def _one_line(message: object) -> str:
    return commands.printable(" ".join(str(message).split()))


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"xvox: warning: {_one_line(message)}", file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="xvox", description="Open, check and render 3D images.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"xvox {xvox.__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(run: Any, source_count: str | None = None) -> argparse.ArgumentParser:
        command = subparsers.add_parser(
            run.__name__, help=run.__doc__, description=run.__doc__, allow_abbrev=False
        )
        command.set_defaults(run=run)
        command.add_argument("source", nargs=source_count, help="a NIfTI or OME-Zarr path or URL")
        command.add_argument("--format", help="nifti or ome-zarr, if the name does not tell")
        command.add_argument("--image", help="the image's path in a store that holds several")
        return command

    add(commands.demo, "?")
    add(commands.info)
    _add_render_options(add(commands.render))
    return parser


def _add_render_options(command: argparse.ArgumentParser) -> None:
    option = command.add_argument
    option("-o", "--output", help="the picture to write (default: the source's name with .png)")
    option("--level", type=int, default=0, help="the finest stored level to use")
    option("--mode", help="dvr (default) or mip")
    option("--window", type=float, nargs=2, metavar=("CENTER", "WIDTH"))
    option("--cmap", help="a colour map, such as bone or magma (default: gray)")
    option("--opacity", type=_opacity_point, nargs="+", metavar="VALUE:ALPHA")
    option("--camera", help="anterior, posterior, left, right, superior or inferior")
    option("--size", type=int, nargs=2, metavar=("WIDTH", "HEIGHT"))
    option("--background", help="a colour, such as white or '#203040'")
    option("--memory", help="the atlas's budget (default: 512MiB)")
    option("--shading", action=argparse.BooleanOptionalAction)
    option("--annotations", action=argparse.BooleanOptionalAction)


def _opacity_point(text: str) -> tuple[float, float]:
    try:
        value, alpha = map(float, text.split(":"))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not VALUE:ALPHA, as in 0.5:0.1") from None
    return value, alpha
