"""Write a NIfTI file and its sidecar."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import xarray as xr

from xvox.errors import warn
from xvox.formats import extension
from xvox.formats.fitting import portable_dtype, refuse_poses, warn_of_doubts
from xvox.formats.nifti import (
    asl_context,
    components,
    diffusion,
    frame_lists,
    intents,
    notes,
    sidecar,
    timing,
    timing_keys,
)
from xvox.formats.nifti.companions import plan_companions
from xvox.formats.nifti.forms import Forms, forms_of
from xvox.formats.nifti.header import FORMS, LENGTH_UNITS, read_geometry, shape_of
from xvox.formats.nifti.reader import fingerprint, sizes_of
from xvox.formats.raw_sink import compress, write_raw
from xvox.formats.running import Runner
from xvox.geometry.affines import VOXEL_DIMS, column_norms, reverse_axes
from xvox.geometry.grid import Grid
from xvox.model import vectors
from xvox.model.attach import regular_index, with_index
from xvox.model.meaning import LABEL_MARK
from xvox.model.spaces import ATTRIBUTE
from xvox.model.stored import stored_window
from xvox.orientation.vocabulary import RAS, UNKNOWN
from xvox.storage.atomic import has_content, replacing

_MAX_IN_VERSION_1 = 2**15 - 1
_MAX_ROUNDING = 0.01  # of a voxel, by version 1's float32
_MAX_OTHER_DIMS = 3
_COLOURS = (["R", "G", "B"], ["R", "G", "B", "A"])


@dataclass(frozen=True, eq=False)
class Plan:
    """``data`` is in the file's order, and ``dtype`` that of one of its values there.

    ``tables`` has the text of further files by their ending. ``components`` has the attributes
    of a field's coordinate, in the sform's world.
    """

    data: Any
    dtype: np.dtype[Any]
    header: Any
    extensions: notes.Extensions
    sidecar: dict[str, Any]
    tables: dict[str, str]
    forms: Forms
    components: dict[Any, Any] | None


def plan(array: xr.DataArray, version: str | None, qform: str | None, sform: str | None) -> Plan:
    """Everything but the voxels, so that a refusal comes before any of them is read."""
    refuse_poses(array, "NIfTI")
    forms = forms_of(array, {"qform": qform, "sform": sform})
    array = vectors.sort_components(array)
    array = vectors.turn_directions(array, forms.motion[:3, :3], forms.unit_ratio)
    fourth, keys, held = timing_keys.describe_timing(array)
    colour = ["channel"] if _is_colour(array) else []
    on_fourth, others = _further_dims(array, fourth.name, colour)
    array = array.transpose(*colour, *others, *on_fourth, *VOXEL_DIMS)
    shape = list(array.shape[len(colour) :])[::-1]
    shape[3:3] = [1] if others and not on_fourth else []
    header, dtype = _header(shape, forms, fourth, version), portable_dtype(array.dtype, "NIfTI")
    header.set_data_dtype("".join(array["channel"].values) if colour else dtype)
    affine = forms.matrices["sform"]
    in_header = notes.set_text_fields(header, array.attrs, affine)
    timing_keys.set_slice_fields(header, keys)
    if (window := stored_window(array.data)) is not None:
        header["cal_min"], header["cal_max"] = window.low, window.high
    intents.set_intent(header, array, others, affine)
    implied = components.coordinate_of(header, {str(n): array.sizes[n] for n in others}, dtype)
    held += [str(dim) for dim, labels in implied.items() if labels.identical(array[dim].variable)]
    tables, in_tables = diffusion.describe_gradients(array, header, affine, on_fourth)
    tables |= asl_context.describe_asl_context(array, on_fourth)
    lists, in_lists = frame_lists.describe_frame_lists(array, on_fourth)
    attribute_keys = _attribute_keys(array, in_header, (*shape, 1)[3])
    is_named = array.dims[len(colour) :] != tuple(sizes_of(header, fourth.name))
    is_named |= any(dim not in held and "kind" not in array[dim].attrs for dim in implied)
    held += [*colour, *in_tables, *in_lists]
    own_keys = _own_keys(array, forms, header, held, is_named, attribute_keys)
    if (dim := vectors.component_dim(array)) is not None:
        array = vectors.mix_along(
            array, dim, components.world_to_stored(header, array[dim].variable)
        )
    data, extensions = array.transpose(..., *colour).data, notes.extensions_of(array)
    document = attribute_keys | lists | keys | own_keys
    field = None if dim is None else array[dim].attrs
    return Plan(data, dtype, header, extensions, document, tables, forms, field)


def _further_dims(
    array: xr.DataArray, fourth: str, colour: list[str]
) -> tuple[list[Hashable], list[Hashable]]:
    """Return the dimension for the fourth axis, if there is one, and those for later axes."""
    others = [dim for dim in array.dims if dim not in (*colour, *VOXEL_DIMS)]
    weighted = [dim for dim in others if dim in diffusion.volume_dims(array.coords.variables)]
    volumes = weighted or [dim for dim in others if components.holds_volumes(array, dim)]
    on_fourth: list[Hashable] = [fourth] if fourth in others else volumes[-1:]
    others = [dim for dim in others if dim not in on_fourth]
    if len(others) > _MAX_OTHER_DIMS:
        raise ValueError(
            f"NIfTI has room for {_MAX_OTHER_DIMS} dimensions after its fourth, not for "
            f"{others}. Select from them, or save with format='voxeldata'."
        )
    return on_fourth, others


def save(
    plan: Plan,
    target: Path,
    overwrite: bool,
    progress: bool,
    require_harmless: Callable[[Path], None],
) -> None:
    """Write the image, and replace or remove the files that go with it."""
    companions = plan_companions(target, plan.sidecar, plan.tables, bool(plan.header["slice_code"]))
    for path, content in companions.items():
        if not has_content(path, content):
            require_harmless(path)
    warn_of_hidden_doubts(plan)
    header, after = plan.header.copy(), notes.pack_extensions(plan.extensions)
    header["vox_offset"] = header.sizeof_hdr + len(after)
    is_gzipped = target.name.lower().endswith(".gz")
    with replacing(target.resolve(), overwrite, companions) as draft:
        raw = draft.scratch / "raw" if is_gzipped else draft.result
        runner = Runner(draft.scratch, progress)
        write_raw(raw, header.binaryblock + after, plan.data, plan.dtype, runner)
        if is_gzipped:
            compress(raw, draft.result, runner)


def warn_of_hidden_doubts(plan: Plan) -> None:
    if plan.forms.frame.terms == RAS and _hides_doubts(plan.header, plan.forms):
        warn_of_doubts(plan.forms.frame, "NIfTI")


def _hides_doubts(header: Any, forms: Forms) -> bool:
    """Two forms that conflict show that doubt themselves."""
    if not forms.frame.evidence.doubts:
        return False
    return not read_geometry(header, "the header")[1].has_doubts_of(forms.frame)


def _is_colour(array: xr.DataArray) -> bool:
    fits = array.dtype == np.uint8 and "channel" in array.dims
    return fits and array["channel"].values.tolist() in _COLOURS


def _header(shape: list[int], forms: Forms, fourth: timing.FourthAxis, version: str | None) -> Any:
    if version != "2" and (cause := _beyond_version_1(shape, forms)):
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
    header["xyzt_units"], header["toffset"] = length | fourth.code, fourth.start
    if fourth != timing.FourthAxis():
        header["pixdim"][4] = fourth.step
    return header


def _beyond_version_1(shape: list[int], forms: Forms) -> str | None:
    if max(shape) > _MAX_IN_VERSION_1:
        return f"an axis of {max(shape)} voxels"
    sizes, matrix = tuple(shape[2::-1]), forms.matrices["sform"]
    exact, rounded = Grid(sizes, matrix), Grid(sizes, matrix.astype(np.float32))
    if np.abs(exact.corners - rounded.corners).max() > _MAX_ROUNDING * exact.spacing.min():
        return "the place of voxels this small and this far from the origin"
    return None


def _attribute_keys(array: xr.DataArray, in_header: list[str], volumes: int) -> dict[str, Any]:
    elsewhere = (ATTRIBUTE, LABEL_MARK, "qform_code", "sform_code", intents.INTENT, *in_header)
    attrs, lost = (
        {name: array.attrs[name] for name in array.attrs if name not in elsewhere},
        list[str](),
    )
    keys = sidecar.convert_from_attrs(extension.plain_attrs(attrs, lost))
    if lost:
        warn(f"Not saved, being no numbers, text, lists or dicts: {', '.join(lost)}.")
    superseded = (*timing.VOLUME_KEYS, *sidecar.PET_KEYS) if "time" in array.dims else ()
    keys = {key: value for key, value in keys.items() if key not in superseded}
    return frame_lists.drop_misfits(keys, volumes, array.sizes["k"])


def _own_keys(
    array: xr.DataArray,
    forms: Forms,
    header: Any,
    held: list[str],
    is_named: bool,
    keys: dict[str, Any],
) -> dict[str, Any]:
    """Return what neither the header nor BIDS has a place for, and complete ``keys``."""
    index = regular_index(array.shape[-3:], forms.matrices["sform"], forms.frame, forms.spaces)
    bare = with_index(array, index)
    bare.attrs = {LABEL_MARK: labels} if (labels := array.attrs.get(LABEL_MARK)) else {}
    # An attribute that looks like a list by volume stays an attribute.
    along = {"time": (*shape_of(header), 0)[3]}, {"k": array.sizes["k"]}
    listed = [key for key in keys if frame_lists.is_mistakable(key, keys[key], *along)]
    bare = bare.assign_attrs({key: keys[key] for key in listed} | sidecar.add_bids_twins(keys))
    ours = extension.describe(bare, fingerprint(header), held)
    stated = intents.states_intensities(header, array.attrs | keys, array.dtype)
    implied = forms.frame.terms == (RAS if forms.codes["sform"] else UNKNOWN)
    implied &= forms.frame.units in (None, *LENGTH_UNITS.values())
    implied &= stated == ours.get("intensities", False) and not _hides_doubts(header, forms)
    if implied and not is_named and not any(ours[k] for k in ("spaces", "coords", "attrs", "bool")):
        return {}
    matrices = {name: space["matrix"] for name, space in ours["spaces"].items()}
    return ({sidecar.AFFINES: matrices} if matrices else {}) | {extension.KEY: ours}
