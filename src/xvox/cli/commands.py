"""The commands. Results go to stdout, and progress to stderr."""

import sys
from argparse import Namespace
from pathlib import Path

import xarray as xr

import xvox

DEMO_STORE = "xvox-demo.ome.zarr"
DEMO_PICTURE = "xvox-demo.png"

_RENDER_OPTIONS = (
    "mode", "window", "cmap", "opacity", "camera", "size", "background", "memory", "shading",
    "annotations",
)  # fmt: skip


def info(arguments: Namespace) -> None:
    """Print a volume's shape, geometry and orientation."""
    _describe(_open(arguments))


def render(arguments: Namespace) -> None:
    """Save a picture of a volume."""
    volume = _open(arguments, arguments.level)
    options = {name: getattr(arguments, name) for name in _RENDER_OPTIONS}
    view = volume.vox.render(
        **{name: value for name, value in options.items() if value is not None}
    )
    output = arguments.output or f"{Path(str(volume.name or 'volume')).name}.png"
    view.save(output)
    print(printable(output))


def demo(arguments: Namespace) -> None:
    """Open, check and render a volume: the one given, or a synthetic head."""
    if arguments.source is None:
        print(f"Writing a synthetic head to {DEMO_STORE} ...", file=sys.stderr)
        xvox.phantom().vox.save(DEMO_STORE, overwrite=True)
        arguments.source = DEMO_STORE
    volume = _open(arguments)
    _describe(volume)
    volume.vox.render().save(DEMO_PICTURE)
    print(f"Saved {printable(str(Path(DEMO_PICTURE).absolute()))}")


def printable(text: str) -> str:
    """Names come from files, and must not be able to steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def _open(arguments: Namespace, level: int = 0) -> xr.DataArray:
    return xvox.open(arguments.source, arguments.format, level, arguments.image)


def _describe(volume: xr.DataArray) -> None:
    from dask.utils import format_bytes

    def pairs(values: dict[object, object]) -> str:
        return "  ".join(f"{key}={value:.6g}" for key, value in values.items() if value is not None)

    stored = volume.data.pyramid.levels
    rows = {
        "shape": "  ".join(f"{dim}={size}" for dim, size in volume.sizes.items()),
        "dtype": f"{volume.dtype} ({format_bytes(volume.nbytes)})",
        "units": volume.vox.affine.units or "unknown",
        "spacing": pairs(volume.vox.spacing),
        "origin": pairs(volume.vox.origin),
        "direction": "\n           ".join(
            f"{axis} " + "".join(f"{cosine:8.4f}" for cosine in row)
            for axis, row in zip("zyx", volume.vox.direction.round(4) + 0, strict=True)
        ),
        "levels": "  ".join("x".join(map(str, level.source.shape[-3:])) for level in stored),
    }
    lines = [f"{name:<11}{text}" for name, text in rows.items()]
    print(printable("\n".join([*lines, repr(volume.vox.validate_orientation())])))
