"""Write a NIfTI file and its companions.

The array's world becomes the qform and sform, which are RAS in m, mm or um. Whatever the header
and BIDS cannot hold goes in the sidecar, as xvox's own extension.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import nibabel
import numpy as np
import xarray as xr

from xvox.containers.raw_sink import write_raw
from xvox.errors import warn
from xvox.formats import extension
from xvox.formats.medical.nifti import metadata, sidecar, timing
from xvox.formats.medical.nifti.companions import (
    describe_asl_context,
    describe_gradients,
    find_gradient_dims,
    plan_companions,
)
from xvox.formats.medical.nifti.header import (
    FORMS,
    LENGTH_UNITS,
    read_geometry,
    read_shape,
    strip_ending,
)
from xvox.formats.medical.nifti.reader import make_fingerprint, read_sizes
from xvox.formats.writing import (
    SaveOptions,
    choose_portable_dtype,
    is_sheared,
    refuse_poses,
    warn_uncertain_orientation,
)
from xvox.geometry.affines import VOXEL_DIMS, Floats, column_norms, compose, reverse_axes
from xvox.geometry.grid import Grid
from xvox.geometry.units import LENGTHS, length_ratio, to_short_name
from xvox.model import vectors
from xvox.model.assemble import get_geometry, make_regular_index, with_index
from xvox.model.frame import ATTRIBUTE, Space, WorldFrame, is_same_affine
from xvox.model.meaning import LABEL_ATTRIBUTE
from xvox.model.properties import get_grid
from xvox.multiscale.dask_array import get_stored_window
from xvox.orientation.vocabulary import RAS, UNKNOWN, opposite, to_pair
from xvox.storage.target import Target, has_content

OWN_WORLD = "world"  # the name of the array's own world among its spaces

_CODES = range(1, 6)
_ALIGNED = 2  # the code for a space that has no standard name
_MAX_VERSION_1_SIZE = 2**15 - 1
_MAX_ROUNDING = 0.01  # in voxels, from storing the sform as NIfTI-1's float32
_MAX_OTHER_DIMS = 3
_COLOURS = (["R", "G", "B"], ["R", "G", "B", "A"])


@dataclass(frozen=True, eq=False)
class Forms:
    """The qform and sform to write. ``frame`` is the sform's world, where ``spaces`` start.

    ``motion`` maps the array's world to the sform's, and ``unit_ratio`` is its change of unit.
    """

    matrices: dict[str, Floats]
    codes: dict[str, int]
    frame: WorldFrame
    spaces: dict[str, Space]
    motion: Floats
    unit_ratio: float


def _choose_forms(array: xr.DataArray, asked: dict[str, str | None]) -> Forms:
    """Choose each form's space: the one asked for, else its source's, else the array's world."""
    index = get_geometry(array)
    to_world = get_grid(array).index_to_world
    spaces = {OWN_WORLD: Space(np.eye(4), index.frame)} | dict(index.spaces)
    for form, name in asked.items():
        if name is not None and name not in spaces:
            raise ValueError(f"{form}={name!r} is no space of this array. It has {list(spaces)}.")
    units = _choose_units(index.frame.units)
    # ITK converts the unit of a file's positions to mm, but not that of its displacements.
    if units in LENGTHS and vectors.is_displacement(array):
        units = "mm"
    placed = {name: place_in_file(space, units, to_world) for name, space in spaces.items()}
    defaults = {form: f"world_to_{form}" for form in FORMS if f"world_to_{form}" in spaces}
    if not index.frame.evidence.doubts:
        # set_orientation has settled a conflict, and the form that lost must not bring it back.
        defaults = {form: n for form, n in defaults.items() if not spaces[n].frame.evidence.doubts}
    opened = [
        name
        for form, name in defaults.items()
        if spaces[name].frame.evidence.format == "nifti" or f"{form}_code" in array.attrs
    ]
    # After a registration the world matches neither of the source's forms. Saving must keep it.
    moved = opened and not any(is_same_affine(placed[n][0], placed[OWN_WORLD][0]) for n in opened)
    chosen = {
        form: asked[form] or (OWN_WORLD if moved else defaults.get(form, OWN_WORLD))
        for form in FORMS
    }
    sform, frame = placed[chosen["sform"]]
    elsewhere = not is_same_affine(sform, placed[OWN_WORLD][0])
    if elsewhere and not asked["sform"] and opened:
        warn(
            "The sform, which most tools prefer, keeps the space 'world_to_sform' and not this "
            f"array's world. To have the array's, pass sform={OWN_WORLD!r} (--sform {OWN_WORLD})."
        )
    matrices = {form: placed[chosen[form]][0] for form in FORMS}
    lost = {form for form in FORMS if f"world_to_{form}" in spaces and form not in defaults}
    is_new = {form: bool(moved) or form in lost for form in FORMS}
    codes = {form: _choose_code(array, form, chosen[form], is_new[form]) for form in FORMS}
    if "qform_code" not in array.attrs and chosen["qform"] == OWN_WORLD and not elsewhere:
        codes["qform"] = codes["sform"]
    codes = _clear_false_codes(codes, matrices, frame)
    used = {chosen[form] for form in FORMS if codes[form]} & {OWN_WORLD, *defaults.values()}
    sform_to_world = to_world @ np.linalg.inv(sform)
    kept = {
        _rename_kept_space(name): Space(space.matrix @ sform_to_world, space.frame)
        for name, space in spaces.items()
        if name not in used and (name != OWN_WORLD or elsewhere)
        if name not in defaults.values() or not is_same_affine(placed[name][0], sform)
    }
    if is_same_affine(matrices["qform"], placed[OWN_WORLD][0]) and codes["qform"]:
        kept.pop(_rename_kept_space(OWN_WORLD), None)
    frame = frame.add_uncertainty(index.frame)
    ratio = _get_unit_ratio(index.frame.units, units)
    return Forms(matrices, codes, frame, kept, sform @ np.linalg.inv(to_world), ratio)


def _clear_false_codes(
    codes: dict[str, int], matrices: dict[str, Floats], frame: WorldFrame
) -> dict[str, int]:
    """Zero the code of a form that would needlessly claim an anatomy, or cannot hold its shear."""
    sform, qform = matrices["sform"], matrices["qform"]
    if not any(frame.terms) and _is_plain(sform) and (qform == sform).all():
        codes = dict.fromkeys(FORMS, 0)
    _warn_of_anatomy(frame, codes)
    if not is_sheared(qform):
        return codes
    warn(
        "A qform cannot hold shear, so only the sform is written. Tools built on ITK refuse a "
        "sheared sform; for them, resample onto a grid with right angles."
    )
    return codes | {"qform": 0}


def _rename_kept_space(name: str) -> str:
    former = {OWN_WORLD: "world", **{f"world_to_{form}": form for form in FORMS}}
    return f"world_to_former_{former[name]}" if name in former else name


def _choose_code(array: xr.DataArray, form: str, space: str, moved: bool) -> int:
    """Return the form's code. The source's code, such as MNI, is valid only for its own space."""
    code = array.attrs.get(f"{form}_code", _ALIGNED)
    if not isinstance(code, int | np.integer) or code not in (0, *_CODES):
        raise ValueError(f"attrs['{form}_code'] is {code!r}. NIfTI has the codes 1 to 5.")
    kept = space == f"world_to_{form}" or (space == OWN_WORLD and not moved)
    return int(code) if code and kept else _ALIGNED


def _choose_units(units: str | None) -> str | None:
    short = units and to_short_name(units)
    if short is None or short in LENGTH_UNITS.values():
        return short
    if short not in LENGTHS:
        warn(f"NIfTI has no unit {units!r}, so other tools will see none, or take it for mm.")
        return units
    return "um" if LENGTHS[short][1] < 1e-6 else "mm"


def place_in_file(space: Space, units: str | None, to_world: Floats) -> tuple[Floats, WorldFrame]:
    """Return the matrix from voxels to ``space`` in the file's axes and unit, and its frame.

    Axes with a term of RAS, or its opposite, go to that term's row. The others fill the rest.
    """
    terms = space.frame.terms
    pairs = [to_pair(str(term)) for term in RAS]
    rows = {n: pairs.index(to_pair(t)) for n, t in enumerate(terms) if t and to_pair(t) in pairs}
    for column in sorted(set(range(3)) - set(rows), key=lambda column: column in rows.values()):
        free = set(range(3)) - set(rows.values())
        rows[column] = column if column in free else min(free)
    ratio = _get_unit_ratio(space.frame.units, units)
    linear = np.zeros((3, 3))
    new_terms = list(terms)
    for column, row in rows.items():
        flipped = terms[column] == opposite(str(RAS[row]))
        linear[row, column] = -ratio if flipped else ratio
        new_terms[row] = RAS[row] if flipped else terms[column]
    matrix = compose(linear, 0) @ space.matrix @ to_world + 0.0
    return matrix, WorldFrame(units, tuple(new_terms), space.frame.evidence)


def _get_unit_ratio(own: str | None, units: str | None) -> float:
    is_known = own and units and to_short_name(own) in LENGTHS and units in LENGTHS
    return length_ratio(str(own), str(units)) if is_known else 1.0


def _is_plain(matrix: Floats) -> bool:
    """Return whether the matrix is a positive scaling, which voxel sizes alone can state."""
    return bool((matrix == np.diag(np.abs(np.diag(matrix)))).all())


def _warn_of_anatomy(frame: WorldFrame, codes: dict[str, int]) -> None:
    if codes["sform"] and frame.terms != RAS:
        state = f"run {frame.terms}" if any(frame.terms) else "have no known anatomy"
        warn(
            f"NIfTI's world is RAS, and other tools will take this one for that, but its z, y, x "
            f"{state}. The sidecar records this for xvox. See da.vox.set_orientation."
        )


@dataclass(frozen=True, eq=False)
class Plan:
    """The content of a file. ``data`` is in the file's order, and is written as ``dtype``.

    ``tables`` has the text of further files by their ending. ``components`` has the attributes
    of a field's coordinate, in the sform's world.
    """

    data: Any
    dtype: np.dtype[Any]
    header: Any
    extensions: metadata.Extensions
    sidecar: dict[str, Any]
    tables: dict[str, str]
    forms: Forms
    components: dict[Any, Any] | None


def plan_file(
    array: xr.DataArray, version: str | None, qform: str | None, sform: str | None
) -> Plan:
    """Decide everything except the voxels, so that any error comes before they are read."""
    refuse_poses(array, "NIfTI")
    forms = _choose_forms(array, {"qform": qform, "sform": sform})
    array = vectors.sort_components(array)
    array = vectors.transform_directions(array, forms.motion[:3, :3], forms.unit_ratio)
    fourth, keys, held = timing.describe_timing(array)
    colour = ["channel"] if _is_colour(array) else []
    on_fourth, others = _assign_further_dims(array, fourth.name, colour)
    array = array.transpose(*colour, *others, *on_fourth, *VOXEL_DIMS)
    shape = list(array.shape[len(colour) :])[::-1]
    if others and not on_fourth:
        shape.insert(3, 1)
    header = _make_header(shape, forms, fourth, version)
    dtype = choose_portable_dtype(array.dtype, "NIfTI")
    header.set_data_dtype("".join(array["channel"].values) if colour else dtype)
    affine = forms.matrices["sform"]
    in_header = metadata.set_text_fields(header, array.attrs, affine)
    timing.set_slice_fields(header, keys)
    if (window := get_stored_window(array.data)) is not None:
        header["cal_min"], header["cal_max"] = window.low, window.high
    metadata.set_intent(header, array, others, affine)
    implied = metadata.read_components(header, {str(n): array.sizes[n] for n in others}, dtype)
    held += [str(dim) for dim, labels in implied.items() if labels.identical(array[dim].variable)]
    tables, in_tables = describe_gradients(array, header, affine, on_fourth)
    tables |= describe_asl_context(array, on_fourth)
    lists, in_lists = sidecar.describe_frame_lists(array, on_fourth)
    attribute_keys = _make_attribute_keys(array, in_header, (*shape, 1)[3])
    is_named = array.dims[len(colour) :] != tuple(read_sizes(header, fourth.name))
    is_named |= any(dim not in held and "kind" not in array[dim].attrs for dim in implied)
    held += [*colour, *in_tables, *in_lists]
    own_keys = _make_own_keys(array, forms, header, held, is_named, attribute_keys)
    if (dim := vectors.find_component_dim(array)) is not None:
        array = vectors.mix_along(
            array, dim, metadata.make_world_to_stored(header, array[dim].variable)
        )
    data = array.transpose(..., *colour).data
    document = attribute_keys | lists | keys | own_keys
    field = None if dim is None else array[dim].attrs
    extensions = metadata.collect_extensions(array)
    return Plan(data, dtype, header, extensions, document, tables, forms, field)


def _assign_further_dims(
    array: xr.DataArray, fourth: str, colour: list[str]
) -> tuple[list[Hashable], list[Hashable]]:
    """Return the dimension for the fourth axis, if there is one, and those for later axes."""
    others = [dim for dim in array.dims if dim not in (*colour, *VOXEL_DIMS)]
    weighted = [dim for dim in others if dim in find_gradient_dims(array.coords.variables)]
    volumes = weighted or [dim for dim in others if metadata.holds_volumes(array, dim)]
    on_fourth: list[Hashable] = [fourth] if fourth in others else volumes[-1:]
    others = [dim for dim in others if dim not in on_fourth]
    if len(others) > _MAX_OTHER_DIMS:
        raise ValueError(
            f"NIfTI has room for {_MAX_OTHER_DIMS} dimensions after its fourth, not for "
            f"{others}. Select from them, or save with format='voxeldata'."
        )
    return on_fourth, others


def warn_of_hidden_uncertainty(plan: Plan) -> None:
    if plan.forms.frame.terms == RAS and _hides_uncertainty(plan.header, plan.forms):
        warn_uncertain_orientation(plan.forms.frame, "NIfTI")


def _hides_uncertainty(header: Any, forms: Forms) -> bool:
    """Return whether the header omits an uncertainty. Two conflicting forms show theirs."""
    if not forms.frame.evidence.doubts:
        return False
    return not read_geometry(header, "the header")[1].is_as_uncertain(forms.frame)


def _is_colour(array: xr.DataArray) -> bool:
    fits = array.dtype == np.uint8 and "channel" in array.dims
    return fits and array["channel"].values.tolist() in _COLOURS


def _make_header(
    shape: list[int], forms: Forms, fourth: timing.FourthAxis, version: str | None
) -> Any:
    if version != "2" and (cause := _find_version_1_obstacle(shape, forms)):
        if version:
            raise ValueError(f"NIfTI-1 cannot hold {cause}. Leave version= out, for NIfTI-2.")
        version = "2"
    header: Any = nibabel.Nifti2Header() if version == "2" else nibabel.Nifti1Header()
    header.set_data_shape(shape)
    header["vox_offset"] = header.single_vox_offset
    header["pixdim"][1:4] = column_norms(forms.matrices["sform"])[::-1]
    for form in FORMS:
        if forms.codes[form]:
            getattr(header, f"set_{form}")(reverse_axes(forms.matrices[form]), forms.codes[form])
    length = next((code for code in LENGTH_UNITS if LENGTH_UNITS[code] == forms.frame.units), 0)
    header["xyzt_units"] = length | fourth.code
    header["toffset"] = fourth.start
    if fourth != timing.FourthAxis():
        header["pixdim"][4] = fourth.step
    return header


def _find_version_1_obstacle(shape: list[int], forms: Forms) -> str | None:
    if max(shape) > _MAX_VERSION_1_SIZE:
        return f"an axis of {max(shape)} voxels"
    sizes, matrix = tuple(shape[2::-1]), forms.matrices["sform"]
    exact, rounded = Grid(sizes, matrix), Grid(sizes, matrix.astype(np.float32))
    if np.abs(exact.corners - rounded.corners).max() > _MAX_ROUNDING * exact.spacing.min():
        return "the place of voxels this small and this far from the origin"
    return None


def _make_attribute_keys(array: xr.DataArray, in_header: list[str], volumes: int) -> dict[str, Any]:
    elsewhere = (
        ATTRIBUTE,
        LABEL_ATTRIBUTE,
        "qform_code",
        "sform_code",
        metadata.INTENT,
        *in_header,
    )
    attrs = {name: value for name, value in array.attrs.items() if name not in elsewhere}
    lost: list[str] = []
    keys = sidecar.convert_from_attrs(extension.attrs_to_json(attrs, lost))
    extension.warn_unsaved(lost)
    superseded = (*timing.VOLUME_KEYS, *sidecar.PET_KEYS) if "time" in array.dims else ()
    keys = {key: value for key, value in keys.items() if key not in superseded}
    return sidecar.drop_stale_lists(keys, volumes, array.sizes["k"])


def _make_own_keys(
    array: xr.DataArray,
    forms: Forms,
    header: Any,
    held: list[str],
    is_named: bool,
    keys: dict[str, Any],
) -> dict[str, Any]:
    """Return the keys for what neither the header nor BIDS can hold, and complete ``keys``."""
    index = make_regular_index(array.shape[-3:], forms.matrices["sform"], forms.frame, forms.spaces)
    bare = with_index(array, index)
    bare.attrs = {LABEL_ATTRIBUTE: labels} if (labels := array.attrs.get(LABEL_ATTRIBUTE)) else {}
    # Record the attributes that look like lists by volume, so that they stay attributes.
    along = {"time": (*read_shape(header), 0)[3]}, {"k": array.sizes["k"]}
    listed = [key for key in keys if sidecar.looks_like_coordinate(key, keys[key], *along)]
    bare = bare.assign_attrs({key: keys[key] for key in listed} | sidecar.add_bids_aliases(keys))
    ours = extension.describe(bare, make_fingerprint(header), held)
    stated = metadata.states_intensities(header, array.attrs | keys, array.dtype)
    implied = forms.frame.terms == (RAS if forms.codes["sform"] else UNKNOWN)
    implied &= forms.frame.units in (None, *LENGTH_UNITS.values())
    implied &= stated == ours.get("intensities", False) and not _hides_uncertainty(header, forms)
    if implied and not is_named and not any(ours[k] for k in ("spaces", "coords", "attrs", "bool")):
        return {}
    matrices = {name: space["matrix"] for name, space in ours["spaces"].items()}
    return ({sidecar.AFFINES: matrices} if matrices else {}) | {extension.KEY: ours}


def write(array: xr.DataArray, target: Target, options: SaveOptions) -> None:
    """Write the image, and replace or remove its companions."""
    file = plan_file(array, options.version, options.qform, options.sform)
    has_slice_code = bool(file.header["slice_code"])
    target.fetch_neighbours(strip_ending(options.path.name))
    companions = plan_companions(options.path, file.sidecar, file.tables, has_slice_code)
    for path, content in companions.items():
        if not has_content(path, content):
            options.check_overwrite(path)
    warn_of_hidden_uncertainty(file)
    header = file.header.copy()
    extensions = metadata.pack_extensions(file.extensions)
    header["vox_offset"] = header.sizeof_hdr + len(extensions)
    gzip = options.path.name.lower().endswith(".gz")
    start = header.binaryblock + extensions
    write_raw(target, start, file.data, file.dtype, options.progress, gzip)
    target.commit(companions)
