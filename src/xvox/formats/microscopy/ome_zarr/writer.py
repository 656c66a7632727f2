"""Write an OME-Zarr pyramid and its labels. All metadata is checked before any voxel is read."""

import contextlib
import json
import shutil
import zipfile
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import xarray as xr

from xvox.errors import warn
from xvox.formats.extension import KEY, attrs_to_json, describe
from xvox.formats.microscopy.ome_zarr import provenance
from xvox.formats.microscopy.ome_zarr.group import as_object, omit, read_group
from xvox.formats.microscopy.ome_zarr.label_images import arrange_like
from xvox.formats.microscopy.ome_zarr.multiscale import describe_geometry
from xvox.formats.microscopy.ome_zarr.omero import plan_omero
from xvox.formats.microscopy.ome_zarr.provenance import StoreRegion, trace_array
from xvox.formats.microscopy.ome_zarr.systems import PREFIX
from xvox.formats.microscopy.ome_zarr.transforms import TRANSFORMS
from xvox.formats.pyramid_writer import PyramidWriter
from xvox.formats.writing import SaveOptions, ValueStats, measure_tilt, warn_uncertain_orientation
from xvox.geometry.affines import VOXEL_DIMS, WORLD_AXES, Floats, make_scaling, unit_columns
from xvox.geometry.grid import Grid
from xvox.geometry.units import to_long_name
from xvox.model.extra_coordinates import COLOR
from xvox.model.frame import WorldFrame
from xvox.model.meaning import LABEL_ATTRIBUTE
from xvox.model.properties import find_uniform_step, get_grid, get_index
from xvox.model.time import DURATION, UNKNOWN_UNITS
from xvox.multiscale.chunks import BRICK
from xvox.multiscale.dask_array import is_stored
from xvox.orientation.rules import check_alignment
from xvox.orientation.vocabulary import derive_anatomy, nearest_world_axes
from xvox.storage.location import ZIP_ENDINGS
from xvox.storage.target import Target

_WORLD = "world"
_ROUNDING = 1e-13


@dataclass(frozen=True, eq=False)
class _Layout:
    """The image as seen by tools that know only axes, positive scales and translations.

    ``plain`` places k, j and i along the stored axes, and ``to_world`` maps those to the world.
    ``rows`` has the world axis nearest to each. ``space`` lacks k for a 2-D image.
    """

    plain: Grid
    to_world: Floats
    rows: tuple[int, ...]
    others: list[dict[str, Any]]
    space: list[dict[str, Any]]

    @classmethod
    def from_array(
        cls, array: xr.DataArray, foreign: dict[str, Any], plain: Grid | None = None
    ) -> "_Layout":
        """Lay out an array in stored order. ``foreign`` has the axes of its earlier store."""
        grid, frame = get_grid(array), get_index(array).frame
        rows = nearest_world_axes(unit_columns(grid.index_to_world))
        plain = plain or _align_to_axes(grid, rows)
        to_world = grid.index_to_world @ np.linalg.inv(plain.index_to_world)
        others = [_describe_axis(array, dim, foreign) for dim in array.dims[:-3]]
        space = _describe_space_axes(grid.index_to_world, frame)
        inherited = [as_object(foreign.get(WORLD_AXES[row])) for row in rows]
        # Name permuted axes after their world axes, unless their terms already identify them.
        if any(inherited) or any("orientation" not in space[n] for n in range(3) if rows[n] != n):
            for axis, row, earlier in zip(space, rows, inherited, strict=True):
                axis |= {"name": WORLD_AXES[row]} | earlier | {"type": "space"}
        was_plane = not inherited[0] and all(inherited[1:])
        if was_plane and grid.shape[0] == 1 and not plain.index_to_world[0, 3]:
            space = space[1:]
        if len({str(axis["name"]) for axis in others + space}) < len(others + space):
            return cls.from_array(array, {}, plain)
        return cls(plain, to_world, rows, others, space)

    @property
    def names(self) -> list[str]:
        return [str(axis["name"]) for axis in self.others + self.space]

    @property
    def axes_by_world(self) -> dict[str, Any]:
        """The spatial axes by world axis, as a label image inherits them."""
        rows = self.rows[-len(self.space) :]
        pairs = zip(rows, self.space, strict=True)
        return {WORLD_AXES[row]: {"name": axis["name"]} for row, axis in pairs}

    @property
    def unnamed_flips(self) -> list[str]:
        """The axes that run against their world axis, and have no term to say so."""
        columns = range(3 - len(self.space), 3)
        return [
            VOXEL_DIMS[column]
            for column, axis in zip(columns, self.space, strict=True)
            if self.to_world[self.rows[column], column] < 0
            and self.plain.shape[column] > 1
            and "orientation" not in axis
        ]


def _align_to_axes(grid: Grid, rows: tuple[int, ...]) -> Grid:
    """Return the nearest grid with positive scales, measuring each axis in its own direction."""
    signs = np.copysign(1, grid.index_to_world[rows, range(3)])
    return Grid(grid.shape, make_scaling(grid.spacing, grid.index_to_world[rows, 3] * signs + 0.0))


def _describe_axis(array: xr.DataArray, dim: Hashable, foreign: dict[str, Any]) -> dict[str, Any]:
    """Describe a time, channel or custom axis."""
    inherited = as_object(foreign.get(str(dim)))
    if dim != "time":
        axis = dict(inherited if "name" in inherited else provenance.CHANNEL_AXIS)
        unit = array[dim].attrs.get("units") if _find_custom_step(array, dim, axis) else None
        return axis | _describe_unit(unit and str(unit))
    unit = array.coords["time"].attrs["units"]
    axis = provenance.TIME_AXIS | inherited
    return axis if unit == UNKNOWN_UNITS else axis | _describe_unit(unit)


def _find_custom_step(array: xr.DataArray, dim: Hashable, axis: dict[str, Any]) -> float | None:
    """Return the step of an inherited custom axis, such as wavelength, if it is regular."""
    if axis.get("type") in ("time", "channel") or array[dim].dtype.kind not in "iuf":
        return None
    step = find_uniform_step(array[dim].values.astype(float), 1e-6) if array.sizes[dim] > 1 else 1.0
    return step if step and step > 0 else None


def _describe_unit(unit: str | None) -> dict[str, str]:
    return {} if unit is None else {"unit": to_long_name(unit)}


def _describe_space_axes(to_world: Floats, frame: WorldFrame) -> list[dict[str, Any]]:
    """Describe the spatial axes. RFC-4 allows a term only on an axis roughly aligned with it."""
    anatomy = derive_anatomy(unit_columns(to_world), frame.terms, WORLD_AXES)
    oblique = {found.axis for found in check_alignment(anatomy)}
    axes: list[dict[str, Any]] = []
    for name in WORLD_AXES:
        axes.append({"name": name, "type": "space", **_describe_unit(frame.units)})
        if name in anatomy and name not in oblique:
            axes[-1]["orientation"] = {"type": "anatomical", "value": anatomy[name].term}
    return axes


def _describe_levels(
    array: xr.DataArray,
    layout: _Layout,
    halvings: Sequence[tuple[int, ...]],
    version: str,
    system: str,
) -> dict[str, Any]:
    """Return the keys that place the levels. ``system`` names their coordinate system in 0.6."""
    steps, starts = _place_other_axes(array, layout)
    first = 3 - len(layout.space)
    levels = [layout.plain]
    for factors in halvings:
        levels.append(levels[-1].coarsen(factors))
    system = provenance.DEFAULT_SYSTEM if system == _WORLD and not _is_world(layout) else system
    datasets = []
    for number, level in enumerate(levels):
        translation = [*starts, *level.index_to_world[first:3, 3].tolist()]
        transforms: list[dict[str, Any]] = [
            {"type": "scale", "scale": [*steps, *level.spacing[first:].tolist()]},
            {"type": "translation", "translation": translation},
        ]
        if version == "0.6":
            ends = {"input": {"path": str(number)}, "output": {"name": system}}
            transforms = [{"type": "sequence", **ends, "transformations": transforms}]
        datasets.append({"path": str(number), TRANSFORMS: transforms})
    if version == "0.6":
        return {"datasets": datasets} | _describe_systems(array, layout, system)
    entry = {"datasets": datasets, "axes": layout.others + layout.space}
    return entry | ({"version": version} if version == "0.4" else {})


def _place_other_axes(array: xr.DataArray, layout: _Layout) -> tuple[list[float], list[float]]:
    steps, starts = [1.0] * (array.ndim - 3), [0.0] * (array.ndim - 3)
    for position, (dim, axis) in enumerate(zip(array.dims, layout.others, strict=False)):
        if step := _find_custom_step(array, dim, axis):
            steps[position], starts[position] = step, float(array[dim][0])
    if "time" in array.dims:
        time = array.coords["time"]
        step = find_uniform_step(time.values) if time.size > 1 else time.attrs[DURATION]
        if step is None:
            step = np.ptp(time.values) / (time.size - 1)
            warn(
                f"These times are uneven. xvox keeps them; other tools will see steps of {step:g}."
            )
        steps[0], starts[0] = float(step), float(time[0])
    return steps, starts


def _is_world(layout: _Layout) -> bool:
    """Return whether the stored axes are the world's, taken by name or else by position."""
    names = [WORLD_AXES[row] for row in layout.rows[-len(layout.space) :]]
    is_by_name = [str(axis["name"]).lower() for axis in layout.space] == names
    expected = np.eye(4)[:, [*layout.rows, 3]] if is_by_name else np.eye(4)
    return np.allclose(layout.to_world, expected, rtol=0, atol=_ROUNDING)


def _describe_systems(array: xr.DataArray, layout: _Layout, own: str) -> dict[str, Any]:
    index = get_index(array)
    count = len(layout.others)
    targets = {} if _is_world(layout) else {_WORLD: (layout.to_world, index.frame)}
    for key, space in index.spaces.items():
        name = key.removeprefix(PREFIX)
        while name in ("", own, *targets):
            name += "_"
        targets[name] = space.matrix @ layout.to_world, space.frame
    systems = [{"name": own, "axes": layout.others + layout.space}]
    transforms = []
    for name, (spatial, frame) in targets.items():
        spatial = spatial[:3, 3 - len(layout.space) :]
        axes = _describe_space_axes(np.eye(4), frame)
        if len(layout.space) == 2 and not spatial[0].any():
            spatial, axes = spatial[1:], axes[1:]
        # An inherited time or channel axis may be named x, y or z.
        others = [
            axis | {"name": f"{axis['name']}_"} if axis["name"] in WORLD_AXES else axis
            for axis in layout.others
        ]
        systems.append({"name": name, "axes": others + axes})
        matrix = np.eye(count + len(spatial), count + spatial.shape[1])
        matrix[count:, count:] = spatial
        ends = {"input": {"name": own}, "output": {"name": name}}
        transforms.append({"type": "affine", **ends, "affine": matrix.tolist()})
    return {"coordinateSystems": systems} | ({TRANSFORMS: transforms} if transforms else {})


@dataclass(frozen=True)
class _Image:
    """The plan for one image or label image. ``beside`` has the attributes outside ``ome``."""

    array: xr.DataArray
    version: str
    layout: _Layout
    channel: Hashable | None
    halvings: list[tuple[int, ...]]
    ome: dict[str, Any]
    beside: dict[str, Any]

    @classmethod
    def plan(
        cls,
        array: xr.DataArray,
        trace: StoreRegion | None,
        version: str,
        parent: "_Image | None" = None,
        plain: Grid | None = None,
    ) -> "_Image":
        array = _to_stored_order(array)
        foreign = provenance.copy_foreign(array)
        array.attrs = omit(array.attrs, (provenance.FOREIGN_ATTRIBUTE,))
        axes = as_object(foreign.get("axes"))
        if parent is not None and len(axes.keys() & {"z", "y", "x"}) != 2:
            axes = omit(axes, WORLD_AXES) | parent.layout.axes_by_world
        layout = _Layout.from_array(array, axes, plain)
        halvings = _plan_halvings(get_grid(array), None if parent is None else len(parent.halvings))
        system = str(foreign.get("system") or provenance.DEFAULT_SYSTEM)
        entry = as_object(foreign.get("multiscale")) | {"name": _choose_name(array, foreign, trace)}
        entry |= _describe_levels(array, layout, halvings, version, system)
        ome = as_object(foreign.get("ome")) | {"multiscales": [entry]}
        pairs = zip(array.dims, layout.others, strict=False)
        channel = next((dim for dim, axis in pairs if axis.get("type") == "channel"), None)
        held: list[Hashable] = [LABEL_ATTRIBUTE]  # what the standard metadata holds
        inherited: list[str] = [key for key in ("system", "axes") if key in foreign]
        inherited += ["name"] if entry["name"] == foreign.get("name") else []
        notes: dict[str, Any] = {provenance.INHERITED: inherited} if inherited else {}
        if omero := plan_omero(array, channel, foreign.get("omero"), trace):
            ome["omero"] = omero
            channels = omero["channels"]
            held += [channel] if any("label" in entry for entry in channels) else []
            if COLOR in array.coords and set(array[COLOR].dims) <= {channel}:
                held.append(COLOR)
            else:
                notes["default_colors"] = [f"#{entry['color']}".upper() for entry in channels]
        if LABEL_ATTRIBUTE in array.attrs:
            ome[LABEL_ATTRIBUTE] = _describe_label(
                array.attrs[LABEL_ATTRIBUTE], version, parent is not None
            )
        document = describe(array, describe_geometry(entry), held) | notes
        beside = as_object(foreign.get("attributes")) | {KEY: document}
        return cls(array, version, layout, channel, halvings, ome, beside)

    def write_voxels(self, target: Target, title: str, downsample: str, progress: bool) -> None:
        """Write the levels, and complete the metadata that depends on their values."""
        zarr_format: Literal[2, 3] = 2 if self.version == "0.4" else 3
        pyramid = PyramidWriter(target, zarr_format, self.layout.names, self.halvings, progress)
        axis = None if self.channel is None else self.array.dims.index(self.channel)
        channels = self.ome.get("omero", {}).get("channels", ())
        stats = ValueStats.from_array(self.array, axis, target.scratch("stats"))
        method = pyramid.write(self.array, downsample, title, stats if channels else None)
        self.ome["multiscales"][0]["type"] = method
        for number, channel in enumerate(channels):
            channel["window"] = stats.complete(number, channel["window"])
        stats.target.remove()


def write(array: xr.DataArray, target: Target, options: SaveOptions) -> None:
    version = options.version or "0.5"
    image = _Image.plan(array, options.trace, version)
    _warn_of_losses(image, options.trace)
    labels = {name: _plan_label_image(name, label, image) for name, label in options.labels.items()}
    is_zipped = options.path.name.lower().endswith(ZIP_ENDINGS)
    store = target.scratch("store") if is_zipped else target
    # Labels go first, since fractions in lazy labels are found only as they are written.
    for name, label in labels.items():
        group = store.child(f"labels/{name}")
        label.write_voxels(group, "Writing labels", "auto", options.progress)
        _write_group(group, version, label.ome, label.beside)
        for between in Path(name).parents[:-1]:
            _write_group(store.child(f"labels/{between.as_posix()}"), version, {}, {})
    image.write_voxels(store, "Writing", options.downsample, options.progress)
    if labels:
        foreign = _read_labels_foreign(options.trace)
        ome = foreign.get("ome", {}) | {"labels": list(labels)}
        _write_group(store.child("labels"), version, ome, foreign.get("attributes", {}))
    # The root group comes last, so that an interrupted write leaves nothing that opens.
    _write_group(store, version, image.ome, image.beside)
    if is_zipped:
        target.put_file("", _zip_store(store, version))
    target.commit()


def _choose_name(array: xr.DataArray, foreign: dict[str, Any], trace: StoreRegion | None) -> str:
    """Return the store's own name for the image, unless the user has renamed the array."""
    if trace is None:
        # Computed values are a new image. Stored ones are a copy from another format.
        name = foreign.get("name") if is_stored(array.data) else None
    elif array.name != trace.store.array_name:
        name = None
    else:
        name = foreign.get("name") or trace.store.own_name
    return str(name or array.name or provenance.DEFAULT_NAME)


def _warn_of_losses(image: _Image, trace: StoreRegion | None) -> None:
    source = trace.store.group.ome["multiscales"] if trace else [{}]
    if len(source) > 1:
        warn(f"The source has {len(source)} multiscales, and only the first is saved.")
    if any((frame := get_index(image.array).frame).terms):
        warn_uncertain_orientation(frame, "OME-Zarr")
    if image.version == "0.6":
        return
    lost = []
    if degrees := measure_tilt(get_grid(image.array)):
        lost.append(f"without its tilt or shear of {degrees:.2g} degrees")
    elif flips := image.layout.unnamed_flips:
        lost.append(f"mirrored along {' and '.join(flips)}")
    if "coordinateSystems" in source[0] and (spaces := list(get_index(image.array).spaces)):
        lost.append(f"without its spaces {spaces}")
    if lost:
        warn(
            f"In OME-Zarr {image.version}, other tools than xvox will see this image "
            f"{', and '.join(lost)}. "
            'Save with version="0.6" (--ome-version 0.6), which can state that.'
        )


def _plan_label_image(name: str, array: xr.DataArray, parent: _Image) -> _Image:
    try:
        array = arrange_like(array, parent.array).rename(Path(name).name)
    except ValueError as error:
        raise ValueError(f"The labels {name!r} cannot be placed on the image. {error}") from error
    grid = get_grid(array)
    seen = Grid(grid.shape, np.linalg.solve(parent.layout.to_world, grid.index_to_world))
    if degrees := measure_tilt(seen):
        warn(
            f"The labels {name!r} are {degrees:.2g} degrees off their image's axes, so other tools "
            "than xvox will misplace them. Put them on its grid first, with resample_like."
        )
    # Other tools take a label image to be in its image's coordinates.
    plain = Grid(grid.shape, make_scaling(seen.spacing, seen.index_to_world[:3, 3] + 0.0))
    if np.array_equal(grid.index_to_world, get_grid(parent.array).index_to_world):
        plain = Grid(grid.shape, parent.layout.plain.index_to_world)
    return _Image.plan(array, trace_array(array), parent.version, parent, plain)


def _read_labels_foreign(trace: StoreRegion | None) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError):
        if trace and (group := read_group(trace.store.group.location.child("labels"))):
            return provenance.read_foreign(group)
    return {}


def _describe_label(given: Any, version: str, has_parent: bool) -> dict[str, Any]:
    keys = attrs_to_json(given if isinstance(given, Mapping) else {}, [])
    keys = omit(keys, ("source", "version"))
    keys |= {"source": {"image": "../../"}} if has_parent else {}
    return keys | ({"version": version} if version == "0.4" else {})


def _to_stored_order(array: xr.DataArray) -> xr.DataArray:
    get_grid(array)  # This raises a helpful error for an array with poses.
    extra = [dim for dim in array.dims if dim not in ("time", *VOXEL_DIMS)]
    if len(extra) > 1:
        raise ValueError(
            f"OME-Zarr holds time and one channel axis, not {extra}. Select from them with isel."
        )
    return array.transpose("time", *extra, *VOXEL_DIMS, missing_dims="ignore")


def _plan_halvings(grid: Grid, count: int | None) -> list[tuple[int, ...]]:
    """Halve until one brick is left, or ``count`` times to give labels their image's levels."""
    halvings: list[tuple[int, ...]] = []
    while max(grid.shape) > BRICK if count is None else len(halvings) < count:
        halvings.append(grid.choose_halving_factors(1) or (1, 1, 1))
        grid = grid.coarsen(halvings[-1])
    return halvings


def _write_group(target: Target, version: str, ome: dict[str, Any], beside: dict[str, Any]) -> None:
    files: dict[str, Any] = {".zgroup": {"zarr_format": 2}, ".zattrs": beside | ome}
    if version != "0.4":
        attributes = beside | ({"ome": ome | {"version": version}} if ome else {})
        files = {"zarr.json": {"zarr_format": 3, "node_type": "group", "attributes": attributes}}
    for name, document in files.items():
        target.put(name, json.dumps(document, indent=2).encode())


def _zip_store(store: Target, version: str) -> Path:
    """Zip a store as RFC-9 recommends. Each file is removed once it is packed, to save room."""
    keys = [key.split("/") for key in store.location.list_files()]
    keys.sort(key=lambda parts: (parts[-1] != "zarr.json", len(parts), parts))
    with zipfile.ZipFile(path := store.make_temporary_path(), "w") as archive:
        archive.comment = json.dumps({"ome": {"version": version}}).encode()
        for key in map("/".join, keys):
            member = zipfile.ZipInfo(key)
            member.external_attr = 0o644 << 16
            with (
                store.location.child(key).open() as source,
                archive.open(member, "w", force_zip64=True) as sink,
            ):
                shutil.copyfileobj(source, sink, 2**20)
            store.remove(key)
    return path
