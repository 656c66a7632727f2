"""Parse the command line, and turn a user's mistake into one line on stderr."""

import argparse
import json
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import xvox
from xvox.cli import audit, commands
from xvox.cli.commands import add_orient_options, conformance, orient
from xvox.cli.io import expand_inputs, say
from xvox.storage.urls import redact

_USER_ERRORS = (OSError, ValueError, TypeError, LookupError, RuntimeError, MemoryError, ImportError)
_INTERRUPTED = 130
_SWITCHES = (
    *("slices", "perspective", "shading", "annotations"),
    *("colorbar", "legend", "label-outlines", "show-image"),
)
# Where an error advises a keyword such as image=, the command shows the flag instead.
_KEYWORD = re.compile(
    r"(?<= )(image|format|spacing|units|chunks|shards|compression|levels)=(?=[:., ]|$)"
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        say(f"{self.prog}: error: {_join_lines(message)}; see {self.prog} --help", sys.stderr)
        self.exit(2)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _make_parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            expand_inputs(arguments)
            code: int | None = arguments.run(arguments)
    except _USER_ERRORS as error:
        say("xvox: error: " + _KEYWORD.sub(r"--\1", _join_lines(error)), sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    return code or 0


def _join_lines(message: object) -> str:
    """Join lines and drop secrets, also from a URL in which Path has turned // into /."""
    text = re.sub(r"\b(https?):/(?!/)", r"\1://", str(message))
    return " ".join(redact(text, "").split())


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    say(f"xvox: warning: {_join_lines(message)}", sys.stderr)


def _make_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="xvox", description="Open, check, convert and render 3D images.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"xvox {xvox.__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(run: Any) -> argparse.ArgumentParser:
        command = subparsers.add_parser(
            run.__name__, help=run.__doc__, description=run.__doc__, allow_abbrev=False
        )
        command.set_defaults(run=run)
        return command

    _add_source(add(commands.demo), "?")
    _add_source(add(commands.info))
    audit.add_options(add(audit.validate)).add_argument("--storage-option", **_STORAGE_OPTION)
    _add_source(add(conformance), has_options=False)
    add_orient_options(add(orient))
    _add_convert_options(_add_source(add(commands.convert)))
    option = _add_source(add(commands.measure)).add_argument
    option("labels", help="a label image or a mask, on any grid")
    option("--select", **_SELECTION)
    option("--scheduler", metavar="ADDRESS", help="run on this dask cluster")
    option = _add_view_options(_add_source(add(commands.render))).add_argument
    option("-o", "--output", help="a picture or an .html file (default: named after the source)")
    option("--samples", type=int, default=1, help="jittered passes to average, against rings")
    option("--turntable", type=int, metavar="FRAMES", help="write a .gif, .webp or .png of a turn")
    option("--animate", metavar="AXIS", help="animate time, or sweep the slices along z, y or x")
    option("--frames", type=int, help="for --animate (default: one for each volume or slice)")
    option("--budget", default="50MB", help="the size limit of an .html file (default: 50MB)")
    option = _add_view_options(_add_source(add(commands.view))).add_argument
    option("--port", type=int, default=0, help="default: a free one")
    option("--no-browser", dest="browser", action="store_false", help="only print the address")
    option("--renderer", help="auto (default), browser or kernel")
    option = add(commands.serve).add_argument
    option("folder", nargs="?", default=".", help="default: the working directory")
    option("--host", default="127.0.0.1", help="default: 127.0.0.1, this machine only")
    option("--port", type=int, default=8000, help="default: 8000; 0 takes a free one")
    option(
        "--cors",
        action="append",
        default=[],
        metavar="ORIGIN",
        help="let the web pages of this origin read the files; may be repeated",
    )
    return parser


def _add_source(
    command: argparse.ArgumentParser, count: str | None = None, has_options: bool = True
) -> argparse.ArgumentParser:
    option = command.add_argument
    option("source", nargs=count, help="a path or URL")
    option("--format", help="the source's format, if its name does not show it")
    option("--image", help="the image's path in a store that holds several")
    option("--storage-option", **_STORAGE_OPTION)
    if has_options:
        option("--option", **_FORMAT_OPTION)
        option("--spacing", type=float, nargs=3, metavar=("Z", "Y", "X"), help="the voxel size")
        option("--units", help="the unit of the voxel size, such as um")
    return command


def _add_convert_options(command: argparse.ArgumentParser) -> None:
    option = command.add_argument
    option("target", help="a path or URL: .ome.zarr, .ozx, .ome.tif, .nii, .nii.gz or .nrrd")
    option("--to", metavar="FORMAT", help="ome-zarr, bricks, nifti, nrrd, tiff or voxeldata")
    option("--ome-version", metavar="VERSION", help="0.4, 0.5 (default) or 0.6")
    for form in ("qform", "sform"):
        option(f"--{form}", metavar="SPACE", help=f"the space that a NIfTI's {form} leads to")
    option(
        "--interpolation",
        default="auto",
        choices=("auto", "nearest", "linear", "bspline"),
        help="for uneven slices (default: linear for intensities, nearest for labels)",
    )
    option("--overwrite", action="store_true", help="replace the target, once this is complete")
    option("--level", type=int, default=0, help="the stored level to start from")
    option("--select", **_SELECTION)
    option("--downsample", default="auto", help="mean or mode (default: by the values)")
    for name, default in (("chunks", "64"), ("shards", "about 256")):
        help = f"one size in voxels, or three, as in 1,512,512 (default: {default})"
        option(f"--{name}", type=_parse_sizes, metavar="K,J,I", help=help)
    option("--compression", help="for OME-Zarr: zstd (default), blosc, gzip or none")
    option("--levels", type=int, metavar="N", help="the number of pyramid levels to write")
    option("--target-storage-option", **_TARGET_OPTION)
    option("--scheduler", metavar="ADDRESS", help="run on this dask cluster")
    option("--quiet", action="store_true", help="show no progress bar")


def _parse_setting(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError("it is not KEY=VALUE")  # The text may be a secret.
    return key, _parse_value(value)


def _parse_value(text: str) -> Any:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text


def _parse_sizes(text: str) -> list[int]:
    if not re.fullmatch(r"\d+(,\d+,\d+)?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not one size or three, as in 1,512,512")
    return list(map(int, text.split(",")))


def _parse_position(text: str) -> tuple[str, int]:
    dim, position = _parse_setting(text)
    if not isinstance(position, int):
        raise argparse.ArgumentTypeError(f"{text!r} is not DIM=POSITION, as in time=0")
    return dim, position


def _make_repeatable(parse: Callable[[str], object], metavar: str, help: str) -> dict[str, Any]:
    help += "; may be repeated"
    return {"type": parse, "action": "append", "default": [], "metavar": metavar, "help": help}


_SELECTION = _make_repeatable(_parse_position, "DIM=POSITION", "such as time=0")
_STORAGE_OPTION = _make_repeatable(_parse_setting, "KEY=VALUE", "for a URL, such as anon=true")
_TARGET_OPTION = _make_repeatable(
    _parse_setting, "KEY=VALUE", "for the target, if its storage is not the source's"
)
_OVERLAY_OPTION = _make_repeatable(
    _parse_setting, "KEY=VALUE", "for every overlay, such as threshold=3 or cmap=hot"
)
_FORMAT_OPTION = _make_repeatable(
    _parse_setting, "KEY=VALUE", "a format's option, such as coordinate_affine=qform"
)


def _add_view_options(command: argparse.ArgumentParser) -> argparse.ArgumentParser:
    option = command.add_argument
    option("--mode", help="dvr (default), mip, minip, mean, iso, slices or lod")
    option("--preset", help="for CT: bone, soft-tissue, lung or vessels")
    option("--window", type=float, nargs=2, metavar=("CENTER", "WIDTH"))
    option("--ct-window", dest="window", metavar="NAME", help="such as lung, brain or bone")
    option("--vmin", type=float, help="the value at the low end of the colour map")
    option("--vmax", type=float, help="the value at its high end")
    option("--gamma", type=float)
    option("--cmap", help="a colour map, such as bone or magma")
    option("--opacity", type=_parse_opacity_point, nargs="+", metavar="VALUE:ALPHA")
    option("--threshold", type=float, help="the value of the isosurface")
    option("--camera", help="a side, such as anterior or left, or an axis, as in --camera=-z")
    option("--size", type=int, nargs=2, metavar=("WIDTH", "HEIGHT"))
    option("--background", help="a colour, such as white, '#203040' or transparent")
    option("--channels", nargs="+", metavar="NAME", help="labels or positions")
    option("--time", type=int, help="a position along time")
    option("--select", **_SELECTION)
    option("--labels", metavar="SOURCE", help="a label image to show with it")
    option("--label-opacity", type=float)
    option("--show-labels", type=_parse_value, nargs="+", metavar="LABEL", help="values or names")
    option("--overlay", **_make_repeatable(str, "SOURCE", "a volume to lay over it"))
    option("--overlay-option", **_OVERLAY_OPTION)
    option("--clip", type=_parse_span, action="append", default=[], metavar="AXIS=LOW:HIGH")
    option("--position", type=float, nargs=3, metavar=("Z", "Y", "X"), help="where slices meet")
    option("--plane", help="draw one slice: axial, coronal, sagittal, z, y or x")
    option("--convention", help="of slices: radiological (default) or neurological")
    option("--zoom", type=float, help="the magnification of the slices")
    option("--level", type=int, help="the level to draw (default: what the pixels need)")
    option("--memory", help="the atlas's budget (default: 512MiB)")
    for switch in _SWITCHES:
        option(f"--{switch}", action=argparse.BooleanOptionalAction)
    option("--state", metavar="FILE", help="start from a view's state; other flags override it")
    option("--save-state", type=Path, metavar="FILE", help="write the view's state at the end")
    return command


def _parse_span(text: str) -> tuple[str, list[float | None]]:
    try:
        axis, ends = text.split("=")
        low, high = (float(end) if end else None for end in ends.split(":"))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not AXIS=LOW:HIGH, as in x=0:") from None
    return axis, [low, high]


def _parse_opacity_point(text: str) -> tuple[float, float]:
    try:
        value, alpha = map(float, text.split(":"))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not VALUE:ALPHA, as in 0.5:0.1") from None
    return value, alpha
