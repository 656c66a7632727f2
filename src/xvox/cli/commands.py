"""The commands other than ``validate``. Results go to stdout, and progress to stderr."""

import inspect
import json
import sys
import warnings
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xarray as xr

import xvox
from xvox.cli.io import print_csv, require_output, require_state_output, say
from xvox.errors import require_extra, warn
from xvox.formats.registry import detect_format
from xvox.geometry.affines import VOXEL_DIMS
from xvox.model.comparison import describe_grid_mismatch
from xvox.model.poses import drop_single_pose
from xvox.model.properties import is_regular
from xvox.storage.location import Location
from xvox.storage.staging import replace_file
from xvox.storage.urls import may_share_options, strip_secrets

if TYPE_CHECKING:
    from xvox.viewer.view import View

DEMO_STORE = "xvox-demo.ome.zarr"
DEMO_PICTURE = "xvox-demo.png"


def info(arguments: Namespace) -> None:
    """Print a volume's shape, geometry and orientation."""
    _describe(_open(arguments), _list_label_images(arguments).values())


def render(arguments: Namespace) -> None:
    """Save a picture of a volume, an animation, or an interactive page."""
    volume = _select(_open(arguments), arguments)
    stem = Path(str(volume.name or "volume")).name
    animation = {name: getattr(arguments, name) for name in ("turntable", "animate", "frames")}
    output = arguments.output or f"{stem}.{'gif' if any(animation.values()) else 'png'}"
    require_output(picture := Path(output).expanduser())
    if arguments.save_state is not None:
        require_state_output(arguments.save_state, picture)
    shown = _make_view(volume, arguments)
    shown.save(output, arguments.samples, budget=arguments.budget, **animation)
    _save_state(shown, arguments)
    say(output)


def view(arguments: Namespace) -> None:
    """Show a volume in a browser tab, until interrupted."""
    from xvox.viewer.server import serve_view

    if arguments.save_state is not None:
        require_state_output(arguments.save_state)
    shown = _make_view(_select(_open(arguments), arguments), arguments)

    def announce(url: str, port: int) -> None:
        say(url)
        say(
            f"Press Ctrl-C to stop. From another computer, run ssh -L {port}:127.0.0.1:{port} to "
            "this one, and open the same address.",
            sys.stderr,
        )

    with suppress(KeyboardInterrupt):
        serve_view(shown._model, arguments.port, arguments.browser, announce)
    _save_state(shown, arguments)


def _make_view(volume: xr.DataArray, arguments: Namespace) -> "View":
    from xvox.scene.settings import Settings

    options: dict[str, Any] = {}
    if arguments.state is not None:
        try:
            options = {**json.loads(Path(arguments.state).read_bytes())}
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"{arguments.state} is not a view's state ({error}). Write one with --save-state."
            ) from error
    given = {field.name: getattr(arguments, field.name, None) for field in fields(Settings)}
    given["clip"] = dict(arguments.clip) or None
    options |= {name: value for name, value in given.items() if value is not None}
    if arguments.labels is not None:
        options["labels"] = _open_beside(arguments, arguments.labels)
    style = dict(arguments.overlay_option)
    layers = [_open_beside(arguments, path) for path in arguments.overlay]
    options["overlays"] = [xvox.Overlay(layer, **style) for layer in layers]
    rendered: View = volume.vox.render(**options)
    return rendered


def _save_state(shown: "View", arguments: Namespace) -> None:
    if arguments.save_state is not None:
        replace_file(arguments.save_state, json.dumps(shown.state, indent=2).encode())


def convert(arguments: Namespace) -> None:
    """Write a volume or a plate as OME-Zarr, or a volume in another format."""
    from xvox.formats.collection import find_collection, save_collection
    from xvox.formats.saving import choose_format

    target, overwrite = arguments.target, arguments.overwrite
    format = choose_format(target, arguments.to)
    names = ("downsample", "qform", "sform", "chunks", "shards", "compression", "levels")
    options = {name: getattr(arguments, name) for name in names}
    options |= {"version": arguments.ome_version, "progress": not arguments.quiet}
    own_storage = dict(arguments.target_storage_option)
    options["storage_options"] = own_storage or _share_storage_options(arguments, target)

    def open_image(image: str | None) -> xr.DataArray:
        chosen = Namespace(**vars(arguments) | {"image": image})
        return _select(_open(chosen, arguments.level), arguments)

    source = Location.parse(arguments.source, dict(arguments.storage_option))
    found = find_collection(source, arguments.format, arguments.image)
    if found and format == "ome-zarr" and not found.is_one_series:
        is_whole = not (arguments.level or arguments.select or arguments.spacing)
        with _connect_cluster(arguments.scheduler):
            save_collection(found, open_image, is_whole, target, overwrite, **options)
    else:
        volume = open_image(arguments.image)
        if found:
            warn(f"Only the image of {source} is converted, without the metadata above it.")
        with _connect_cluster(arguments.scheduler):
            volume = volume if format == "voxeldata" else _regularize(volume, arguments)
            volume.vox.save(target, format, overwrite, **options)
    say(strip_secrets(target))


def _share_storage_options(arguments: Namespace, address: str) -> dict[str, Any]:
    return dict(arguments.storage_option if may_share_options([arguments.source], address) else ())


def _open_beside(arguments: Namespace, address: str, **options: Any) -> xr.DataArray:
    """Open a file that goes with the source, such as its labels."""
    return xvox.open(address, storage_options=_share_storage_options(arguments, address), **options)


def measure(arguments: Namespace) -> None:
    """Print the size, place and values of each labelled region, as CSV."""
    from xvox.model.points import DOUBTS

    image, labels = _open(arguments), _open_labels(arguments)
    shared = [(dim, at) for dim, at in arguments.select if labels.sizes.get(dim, 1) > 1]
    image, labels = _select(image, arguments), _select(labels, Namespace(select=shared))
    with _connect_cluster(arguments.scheduler):
        try:
            table = image.vox.measure(labels)
        except (TypeError, ValueError) as error:
            files = " by ".join(map(strip_secrets, (arguments.source, arguments.labels)))
            raise ValueError(f"Cannot measure {files}: {error}") from error
    if DOUBTS in table.attrs:
        warn(
            f"The orientation is uncertain ({table.attrs[DOUBTS]}), so positions and sides may be "
            "wrong. Check both files with xvox validate."
        )
    world = {name: table.attrs.get(name, "unknown") for name in ("units", "orientation")}
    print_csv(table.to_dataframe().reset_index().assign(**world))


def _open_labels(arguments: Namespace) -> xr.DataArray:
    """Labels that have the source's voxels get its --spacing and --units too."""
    given = {"spacing": arguments.spacing and tuple(arguments.spacing), "units": arguments.units}
    if any(given.values()):
        with warnings.catch_warnings(action="ignore"):
            image = _open(Namespace(**vars(arguments) | dict.fromkeys(given)))
            labels = _open_beside(arguments, arguments.labels)
        is_unplaced = not labels.vox.affine.units and labels.shape[-3:] == image.shape[-3:]
        if not is_unplaced and describe_grid_mismatch(labels, image):
            given = {}
    return _open_beside(arguments, arguments.labels, **given)


def _select(volume: xr.DataArray, arguments: Namespace) -> xr.DataArray:
    for dim, position in arguments.select:
        if dim in VOXEL_DIMS:
            raise ValueError(f"--select is not for {dim}. Crop in Python, with da.vox.crop.")
        if not -volume.sizes.get(dim, 0) <= position < volume.sizes.get(dim, 0):
            raise IndexError(f"Cannot select {dim}={position} from {dict(volume.sizes)}.")
    return volume.isel(dict(arguments.select))


def _regularize(volume: xr.DataArray, arguments: Namespace) -> xr.DataArray:
    volume = drop_single_pose(volume)
    if is_regular(volume):
        return volume
    if "pose" in volume.dims:
        # Even steps need no interpolation, and this keeps each slice's time.
        with suppress(ValueError):
            if is_regular(stacked := xvox.consolidate_poses(volume)):
                return stacked
    source = strip_secrets(arguments.source) if "://" in arguments.source else arguments.source
    try:
        regular: xr.DataArray = volume.vox.resample(interpolation=arguments.interpolation)
    except ValueError as error:
        raise ValueError(
            f"Cannot put {source} on one grid. {error} Or pass --select pose=0, or "
            "--to voxeldata, which keeps every pose."
        ) from error
    steps = "  ".join(f"{dim}={regular.vox.spacing[dim]:.6g}" for dim in VOXEL_DIMS)
    warn(
        f"{source} has uneven or missing slices, so it is resampled to the spacing "
        f"{steps}. --to voxeldata keeps them as they are."
    )
    return regular


def serve(arguments: Namespace) -> None:
    """Serve a folder over HTTP, with Range, until interrupted."""
    from xvox.storage.serve import serve_folder

    serve_folder(arguments.folder, arguments.host, arguments.port, say, arguments.cors)


def _list_label_images(arguments: Namespace) -> dict[str, str]:
    from xvox.formats.opening import list_label_images

    options = dict(arguments.storage_option)
    return list_label_images(arguments.source, arguments.format, arguments.image, options)


def _connect_cluster(address: str | None) -> AbstractContextManager[object]:
    if address is None:
        return nullcontext()
    with require_extra("cluster", "--scheduler"):
        from distributed import Client
    try:
        client: AbstractContextManager[object] = Client(address, timeout=10)
    except OSError as error:
        raise OSError(f"No dask scheduler answers at {address}. Check --scheduler.") from error
    return client


def demo(arguments: Namespace) -> None:
    """Open, check and render a volume: the one given, or a synthetic head."""
    if arguments.source is None:
        print(f"Writing a synthetic head to {DEMO_STORE} ...", file=sys.stderr)
        xvox.phantom().vox.save(DEMO_STORE, overwrite=True)
        arguments.source = DEMO_STORE
    volume = _open(arguments)
    _describe(volume)
    volume.vox.render().save(DEMO_PICTURE)
    say(f"Saved {Path(DEMO_PICTURE).absolute()}")


def _open(arguments: Namespace, level: int = 0) -> xr.DataArray:
    image, storage = arguments.image, dict(arguments.storage_option)
    options = dict(arguments.option)
    if own := sorted(options.keys() & inspect.signature(xvox.open).parameters):
        raise ValueError(f"{own[0]} is not an option of a format. See --help for its own flag.")
    options |= {"spacing": arguments.spacing and tuple(arguments.spacing), "units": arguments.units}
    return xvox.open(arguments.source, arguments.format, level, image, "auto", storage, **options)


def _describe(volume: xr.DataArray, labels: Iterable[str] = ()) -> None:
    from dask.utils import format_bytes

    def format_pairs(values: dict[object, object]) -> str:
        return "  ".join(
            f"{key}=uneven" if value is None else f"{key}={value:.6g}"
            for key, value in values.items()
            if value is not None or key in VOXEL_DIMS
        )

    stored, poses = volume.data.pyramid.levels, volume.sizes.get("pose")
    first = volume.isel(pose=0) if poses else volume
    rows = {
        "shape": "  ".join(f"{dim}={size}" for dim, size in volume.sizes.items()),
        "dtype": f"{volume.dtype} ({format_bytes(volume.nbytes)})",
        "units": volume.vox.affine.units or "unknown",
        "spacing": format_pairs(
            {dim: step for dim, step in volume.vox.spacing.items() if dim != "pose"}
        ),
        "poses": poses and f"{poses}; spacing, origin and direction are those of the first",
        "origin": format_pairs(first.vox.origin),
        "direction": "\n           ".join(
            f"{axis} " + "".join(f"{cosine:8.4f}" for cosine in row)
            for axis, row in zip("zyx", first.vox.direction.round(4) + 0, strict=True)
        ),
        "levels": "  ".join("x".join(map(str, level.source.shape[-3:])) for level in stored),
        "spaces": "  ".join(volume.vox.affine.spaces),
        "labels": "  ".join(labels),
    }
    lines = [f"{name:<11}{text}" for name, text in rows.items() if text]
    say("\n".join([*lines, repr(volume.vox.validate_orientation())]))


def conformance(arguments: Namespace) -> None:
    """Print the canonical JSON of the RFC-4 conformance suite. Invalid data exits with 0 too."""
    options = dict(arguments.storage_option)
    report = xvox.validate_orientation(arguments.source, arguments.format, arguments.image, options)
    print(json.dumps(report.to_dict(), indent=2))
    # The JSON has no messages and omits some codes, so print the findings too.
    for found in (*report.violations, *report.warnings):
        say(f"{found.code}: {' '.join(found.message.split())}", sys.stderr)


def orient(arguments: Namespace) -> None:
    """Write or correct the anatomical terms of a local OME-Zarr. No voxel changes."""
    from xvox.formats.microscopy.ome_zarr.repair import write_terms

    location, terms = Location.parse(arguments.store), dict(arguments.terms)
    try:
        if len(terms) < len(arguments.terms):
            raise ValueError("an axis is named twice. Name each once.")
        if not location.is_local:
            raise ValueError("only a local store can be changed in one step. Download it first.")
        if detect_format(location) != "ome-zarr":
            raise ValueError("it is not an OME-Zarr. Make one with xvox convert.")
        write_terms(location, terms, arguments.image, arguments.system)
    except ValueError as error:
        raise ValueError(f"{location} is left as it was: {error}") from error
    say(repr(xvox.validate_orientation(arguments.store, image=arguments.image)))


def add_orient_options(command: ArgumentParser) -> None:
    option = command.add_argument
    option("store", help="a folder, an .ozx or a .zip")
    option(
        "terms",
        type=_parse_term,
        nargs="+",
        metavar="AXIS=TERM",
        help="such as z=inferior-to-superior; the term none removes one",
    )
    option("--image", help="the image's path in a store that holds several")
    option("--system", help="in 0.6, a coordinate system other than the arrays' own")


def _parse_term(text: str) -> tuple[str, str | None]:
    axis, _, term = text.rpartition("=")
    if not (axis and term):
        raise ArgumentTypeError(f"{text!r} is not AXIS=TERM, as in z=inferior-to-superior")
    return axis, None if term.lower() == "none" else term
