"""Edit the anatomical terms of a local store in place, for ``xvox orient``.

Only attributes change. Copies of the terms change with them: those in label images, in the
``xvox`` attribute and in consolidated metadata.
"""

import contextlib
import copy
import json
import shutil
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from xvox.formats.extension import KEY, Extension
from xvox.formats.microscopy.ome_zarr import multiscale
from xvox.formats.microscopy.ome_zarr.group import (
    Group,
    as_object,
    check_multiscales,
    get_objects,
    list_label_names,
    open_store,
    read_group,
)
from xvox.formats.microscopy.ome_zarr.multiscale import has_systems, read_extension_ignoring_terms
from xvox.formats.microscopy.ome_zarr.systems import PREFIX
from xvox.formats.microscopy.ome_zarr.validation import require_image
from xvox.geometry.affines import WORLD_AXES, unit_columns
from xvox.orientation.rules import check_declared_axes
from xvox.orientation.vocabulary import nearest_world_axes, opposite, parse_world_terms
from xvox.storage.location import Location
from xvox.storage.staging import rewrite_file

_Terms = Mapping[str, str | None]
_Axes = list[dict[str, Any]]
_Keys = tuple[str, ...]
_Documents = dict[str, Any]  # by address

_LEFT_RIGHT = {"left-to-right", "right-to-left"}


def write_terms(
    location: Location, terms: _Terms, image: str | None = None, system: str | None = None
) -> None:
    """Set terms by the store's axis names, where None removes one. Check all before writing any.

    ``system`` names a coordinate system of 0.6 other than the arrays' own.
    """
    for term in terms.values():
        parse_world_terms({"z": term})
    store = open_store(location)
    group = require_image(location, store, image)
    edits = [] if system else _edit_labels(group, terms)
    # The image is last: while it has its old terms, running the command again finishes the job.
    _write_attributes(location, store, [*edits, _edit_group(group, terms, system)])


def _edit_group(old: Group, terms: _Terms, system: str | None = None) -> Group:
    group = Group(old.location, old.zarr_format, copy.deepcopy(old.attributes))
    lists = [_get_axes(entry, system) for entry in group.ome["multiscales"]]
    names = list(dict.fromkeys(str(axis.get("name")) for axes in lists for axis in axes))
    if unknown := [name for name in terms if name not in names]:
        raise ValueError(f"it has no axis {unknown[0]!r}. Name one of {names}.")
    for axes in lists:
        _set_terms(axes, terms)
        if violations := check_declared_axes(axes).violations:
            raise ValueError(
                f"its terms would be invalid. {violations[0].message} "
                f"{violations[0].axis}=none removes that axis's term."
            )
    if extension := read_extension_ignoring_terms(group):
        if system is None:
            _update_extension(group, extension, terms)
        else:
            _update_space(group, system)
    _resolve_uncertainty(group, lists[0], terms, system)
    return group


def _resolve_uncertainty(group: Group, axes: _Axes, given: _Terms, system: str | None) -> None:
    """Clear ``doubts`` if the left-right axis, which they mostly concern, is among ``given``."""
    if not (given and multiscale.read_uncertainty(group, system and PREFIX + system)):
        return
    stored = group.attributes[KEY]
    declared = check_declared_axes(axes).terms
    frame = stored if system is None else stored["spaces"][PREFIX + system]
    left_right = [name for name, term in declared.items() if term in _LEFT_RIGHT]
    if left_right:
        is_resolved = left_right[0] in given
    else:
        # Only the attribute has the term of an oblique axis.
        applies = read_extension_ignoring_terms(group) is not None
        is_resolved = not applies or _LEFT_RIGHT.isdisjoint(frame["orientation"].values())
    if is_resolved:
        del frame["doubts"]


def _get_axes(entry: Any, system: str | None) -> _Axes:
    if system is not None:
        systems = multiscale.get_systems(entry) if has_systems(entry) else {}
        if system not in systems:
            raise ValueError(f"it has no coordinate system {system!r}; it has {list(systems)}.")
        return systems[system]
    try:
        return multiscale.list_axes(entry, 4) if has_systems(entry) else get_objects(entry, "axes")
    except ValueError as error:
        raise ValueError(
            f"{error} Before OME-Zarr 0.4 axes cannot hold terms; upgrade with xvox convert."
        ) from error


def _set_terms(axes: _Axes, terms: _Terms) -> None:
    for axis in axes:
        if (name := str(axis.get("name"))) not in terms:
            continue
        if terms[name] is None:
            axis.pop("orientation", None)
        else:
            others = as_object(axis.get("orientation"))
            axis["orientation"] = others | {"type": "anatomical", "value": terms[name]}


def _edit_labels(group: Group, terms: _Terms) -> list[Group]:
    """Edit the label images that repeat the image's terms, or they would be mirrored on it."""
    before = _get_orientations(group)
    edited = []
    for name in list_label_names(group):
        try:
            label = read_group(group.location.child(f"labels/{name}"))
            if label is None or check_multiscales(label):
                continue
            own = _get_orientations(label)
            extension = read_extension_ignoring_terms(label)
            if any(own.values()) or (extension and any(extension.frame.terms)):
                alike = [axis for axis in terms if axis in own and own[axis] == before.get(axis)]
                edited.append(_edit_group(label, {axis: terms[axis] for axis in alike}))
        except ValueError as error:
            raise ValueError(f"correct its label image {name!r} first: {error}") from error
    return edited


def _get_orientations(group: Group) -> dict[str, Any]:
    axes = multiscale.list_axes(group.entry, group.minor_version)
    return {str(axis.get("name")): axis.get("orientation") for axis in axes}


def _update_extension(group: Group, extension: Extension, given: _Terms) -> None:
    """Give the world in the ``xvox`` attribute the axes' new terms. Its affine stays valid."""
    stored = group.attributes[KEY]
    axes = multiscale.list_axes(group.entry, 4)
    declared = check_declared_axes(axes).terms
    # An axis too oblique for a declared term keeps the one that only the attribute has.
    stated = {*given, *declared, *check_declared_axes(stored["written_with"]["axes"]).terms}
    direction = unit_columns(extension.voxel_to_world)
    world = dict(stored["orientation"])
    names = multiscale.Axes.from_json(axes).names
    rows = nearest_world_axes(direction)
    for column, (name, row) in enumerate(zip(names, rows, strict=True)):
        if name in stated:
            term = declared.get(name)
            world[WORLD_AXES[row]] = opposite(term) if term and direction[row, column] < 0 else term
    try:
        parse_world_terms(world)
    except ValueError:
        raise ValueError(
            "one of these terms is already that of an oblique axis, which only its 'xvox' "
            "attribute records. Name all three axes."
        ) from None
    stored["orientation"] = world
    stored["written_with"]["axes"] = copy.deepcopy(axes)
    if has_systems(group.entry) and _find_space_key(stored, "world") is None:
        _set_terms(multiscale.get_systems(group.entry).get("world", []), world)


def _update_space(group: Group, system: str) -> None:
    stored = group.attributes[KEY]
    if (key := _find_space_key(stored, system)) is None:
        raise ValueError(f"its system {system!r} follows the image's axes. Leave --system out.")
    terms = check_declared_axes(multiscale.get_systems(group.entry)[system]).terms
    stored["spaces"][key]["orientation"] = {axis: terms.get(axis) for axis in WORLD_AXES}


def _find_space_key(stored: dict[str, Any], system: str) -> str | None:
    return next((key for key in stored["spaces"] if key.removeprefix(PREFIX) == system), None)


def _write_attributes(source: Location, store: Location, groups: Sequence[Group]) -> None:
    """Replace each file atomically. ``store`` is ``source``, or the inside of that zip file."""
    documents: _Documents = {}
    for group in groups:
        for file, keys in _find_copies(group):
            _update_document(group, file, keys, documents)
    texts = {address: json.dumps(documents[address], indent=2).encode() for address in documents}
    if store.is_local:
        _replace_files(texts)
    elif texts:
        _replace_members(Path(source.address), texts)


def _find_copies(group: Group) -> Iterator[tuple[Location, _Keys]]:
    """Yield each file that may hold the attributes, and the keys to them. The group's is last.

    Readers prefer consolidated metadata, so an old copy there would hide the change.
    """
    is_zarr3 = group.zarr_format == 3
    folder, path = group.location, ""
    while folder.child("zarr.json" if is_zarr3 else ".zgroup").read_json() is not None:
        if not is_zarr3:
            yield folder.child(".zmetadata"), ("metadata", f"{path}.zattrs")
        elif path:
            keys = ("consolidated_metadata", "metadata", path.rstrip("/"), "attributes")
            yield folder.child("zarr.json"), keys
        if folder.address in ("", ".", folder.parent.address):
            break
        folder, path = _get_parent(folder), f"{Path(folder.address).name}/{path}"
    yield group.file, ("attributes",) if is_zarr3 else ()


def _get_parent(folder: Location) -> Location:
    """Return the parent folder. The top of an archive or disk is "", not the working directory."""
    above = folder.parent
    return Location("", above.shown, above.transport) if above.address == "." else above


def _update_document(group: Group, file: Location, keys: _Keys, documents: _Documents) -> None:
    root = {file.address: documents.get(file.address) or file.read_json()}
    holder: Any = root
    *parents, last = (file.address, *keys)
    for key in parents:
        holder = as_object(holder).get(key)
    # Compare as text, since NaN is unequal to itself.
    if last in as_object(holder) and json.dumps(holder[last]) != json.dumps(group.attributes):
        holder[last] = group.attributes
        documents.pop(file.address, None)  # Move it to the end, which is written last.
        documents |= root


def _replace_files(texts: dict[str, bytes]) -> None:
    """Stage every file, then replace them in order. The stack unwinds last in, first out."""
    with contextlib.ExitStack() as stack:
        for address, text in reversed(texts.items()):
            stack.enter_context(rewrite_file(Path(address))).write_bytes(text)


def _replace_members(archive: Path, texts: dict[str, bytes]) -> None:
    with (
        rewrite_file(archive.resolve()) as result,
        zipfile.ZipFile(archive) as old,
        zipfile.ZipFile(result, "w") as new,
    ):
        new.comment = old.comment
        for member in old.infolist():
            if old.getinfo(member.filename) is not member:
                continue  # A later member of the same name replaces it.
            text = texts.get("/" + member.filename.replace("\\", "/"))
            if text is not None or member.is_dir():
                new.writestr(copy.copy(member), text or b"")
                continue
            try:
                with old.open(member) as source, new.open(copy.copy(member), "w") as sink:
                    shutil.copyfileobj(source, sink, 2**20)
            except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
                raise ValueError(f"the archive cannot be copied ({error}). Unpack it.") from error
