"""Write or correct a store's terms, and the copies of them that it keeps.
Replace the attributes of groups in a local store, and nothing else.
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

from xvox.formats import extension
from xvox.formats.microscopy.ome_zarr.extension import (
    extension_despite_terms,
    missing_multiscales,
    stored_doubts,
)
from xvox.formats.microscopy.ome_zarr.group import Group, label_names, read_group, store_at
from xvox.formats.microscopy.ome_zarr.multiscale import listed_axes, systems_of
from xvox.formats.microscopy.ome_zarr.systems import PREFIX
from xvox.formats.microscopy.ome_zarr.transforms import Axes, objects
from xvox.formats.microscopy.ome_zarr.validation import required_image
from xvox.geometry.affines import WORLD_AXES, unit_columns
from xvox.orientation.rules import check_declared_axes
from xvox.orientation.vocabulary import nearest_world_axes, opposite, parse_world_terms
from xvox.storage.location import Location
from xvox.storage.staging import rewriting

Terms = Mapping[str, str | None]
_Axes = list[dict[str, Any]]
_SIDEWAYS = {"left-to-right", "right-to-left"}

_Documents = dict[str, Any]  # by address


def write_terms(
    location: Location, terms: Terms, image: str | None = None, system: str | None = None
) -> None:
    """``terms`` are by the store's axis names; None removes one. All is checked before a write.

    ``system`` names a coordinate system of 0.6 other than the arrays' own.
    """
    for term in terms.values():
        parse_world_terms({"z": term})
    store = store_at(location)
    group = required_image(location, store, image)
    edits = [] if system else _edited_labels(group, terms)
    # The image is last: while it has its old terms, running the command again finishes the job.
    write_attributes(location, store, [*edits, _edited(group, terms, system)])


def _edited(old: Group, terms: Terms, system: str | None = None) -> Group:
    group = Group(old.location, old.zarr_format, copy.deepcopy(old.attributes))
    lists = [_axes_of(entry, system) for entry in group.ome["multiscales"]]
    names = list(dict.fromkeys(str(axis.get("name")) for axes in lists for axis in axes))
    if strangers := [name for name in terms if name not in names]:
        raise ValueError(f"it has no axis {strangers[0]!r}. Name one of {names}.")
    for axes in lists:
        _set_terms(axes, terms)
        if violations := check_declared_axes(axes).violations:
            raise ValueError(
                f"its terms would be invalid. {violations[0].message} "
                f"{violations[0].axis}=none removes that axis's term."
            )
    if ours := extension_despite_terms(group):
        if system is None:
            _follow_in_extension(group, ours, terms)
        else:
            _follow_in_space(group, system)
    _settle_doubts(group, lists[0], terms, system)
    return group


def _settle_doubts(group: Group, axes: _Axes, given: Terms, system: str | None) -> None:
    """Doubt is mostly about left and right, so stating only another axis does not settle it."""
    if not (given and stored_doubts(group, system and PREFIX + system)):
        return
    stored, declared = group.attributes[extension.KEY], check_declared_axes(axes).terms
    frame = stored if system is None else stored["spaces"][PREFIX + system]
    sideways = [name for name, term in declared.items() if term in _SIDEWAYS]
    if sideways:
        is_settled = sideways[0] in given
    else:
        # Only the attribute has the term of an oblique axis.
        is_settled = not extension_despite_terms(group) or _SIDEWAYS.isdisjoint(
            frame["orientation"].values()
        )
    if is_settled:
        del frame["doubts"]


def _axes_of(entry: Any, system: str | None) -> _Axes:
    has_systems = isinstance(entry, dict) and "coordinateSystems" in entry
    if system is not None:
        systems = systems_of(entry) if has_systems else {}
        if system not in systems:
            raise ValueError(f"it has no coordinate system {system!r}; it has {list(systems)}.")
        return systems[system]
    try:
        return listed_axes(entry, 4) if has_systems else objects(entry, "axes")
    except ValueError as error:
        raise ValueError(
            f"{error} Before OME-Zarr 0.4 axes cannot hold terms; upgrade with xvox convert."
        ) from error


def _set_terms(axes: _Axes, terms: Terms) -> None:
    for axis in axes:
        if (name := str(axis.get("name"))) not in terms:
            continue
        if terms[name] is None:
            axis.pop("orientation", None)
        else:
            others = old if isinstance(old := axis.get("orientation"), dict) else {}
            axis["orientation"] = others | {"type": "anatomical", "value": terms[name]}


def _edited_labels(group: Group, terms: Terms) -> list[Group]:
    """Labels that repeat the image's terms follow it, or they would be mirrored on it."""
    before = _orientations(group)
    edited = []
    for name in label_names(group):
        try:
            label = read_group(group.location.child(f"labels/{name}"))
            if label is None or missing_multiscales(label):
                continue
            own, ours = _orientations(label), extension_despite_terms(label)
            if any(own.values()) or (ours and any(ours.frame.terms)):
                alike = [axis for axis in terms if axis in own and own[axis] == before.get(axis)]
                edited.append(_edited(label, {axis: terms[axis] for axis in alike}))
        except ValueError as error:
            raise ValueError(f"correct its label image {name!r} first: {error}") from error
    return edited


def _orientations(group: Group) -> dict[str, Any]:
    axes = listed_axes(group.ome["multiscales"][0], group.minor_version)
    return {str(axis.get("name")): axis.get("orientation") for axis in axes}


def _follow_in_extension(group: Group, ours: extension.Extension, given: Terms) -> None:
    """The exact affine stays valid, and its world gets the terms that the axes now have."""
    entry, stored = group.ome["multiscales"][0], group.attributes[extension.KEY]
    axes = listed_axes(entry, 4)
    declared = check_declared_axes(axes).terms
    # An axis too oblique for a declared term keeps the one that only the attribute has.
    stated = {*given, *declared, *check_declared_axes(stored["written_with"]["axes"]).terms}
    direction, world = unit_columns(ours.voxel_to_world), dict(stored["orientation"])
    rows = nearest_world_axes(direction)
    for column, (name, row) in enumerate(zip(Axes.of(axes).names, rows, strict=True)):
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
    stored["orientation"], stored["written_with"]["axes"] = world, copy.deepcopy(axes)
    if "coordinateSystems" in entry and _space_key(stored, "world") is None:
        _set_terms(systems_of(entry).get("world", []), world)


def _follow_in_space(group: Group, system: str) -> None:
    entry, stored = group.ome["multiscales"][0], group.attributes[extension.KEY]
    if (key := _space_key(stored, system)) is None:
        raise ValueError(f"its system {system!r} follows the image's axes. Leave --system out.")
    terms = check_declared_axes(systems_of(entry)[system]).terms
    stored["spaces"][key]["orientation"] = {axis: terms.get(axis) for axis in WORLD_AXES}


def _space_key(stored: dict[str, Any], system: str) -> str | None:
    return next((key for key in stored["spaces"] if key.removeprefix(PREFIX) == system), None)


def write_attributes(source: Location, store: Location, groups: Sequence[Group]) -> None:
    """``store`` is ``source``, or the inside of that zip file. Each file changes in one step."""
    documents: _Documents = {}
    for group in groups:
        for file, keys in _places_of(group):
            _put(group, file, keys, documents)
    texts = {address: json.dumps(one, indent=2).encode() for address, one in documents.items()}
    if store.is_local:
        _replace_files(texts)
    elif texts:
        _replace_members(Path(source.address), texts)


def _places_of(group: Group) -> Iterator[tuple[Location, tuple[str, ...]]]:
    """Each file that may hold the attributes, and the keys that lead there; its own is last.

    Readers prefer consolidated metadata, so an old copy there would hide the change.
    """
    folder, path, is_3 = group.location, "", group.zarr_format == 3
    while folder.child("zarr.json" if is_3 else ".zgroup").read_json() is not None:
        if not is_3:
            yield folder.child(".zmetadata"), ("metadata", f"{path}.zattrs")
        elif path:
            keys = ("consolidated_metadata", "metadata", path.rstrip("/"), "attributes")
            yield folder.child("zarr.json"), keys
        if folder.address in ("", ".", folder.parent.address):
            break
        folder, path = _above(folder), f"{Path(folder.address).name}/{path}"
    yield group.location.child("zarr.json" if is_3 else ".zattrs"), ("attributes",) if is_3 else ()


def _above(folder: Location) -> Location:
    """The top of an archive or a disk is "", and not the working directory."""
    above = folder.parent
    return Location("", above.shown, above.transport) if above.address == "." else above


def _put(group: Group, file: Location, keys: tuple[str, ...], documents: _Documents) -> None:
    root = {file.address: documents.get(file.address) or file.read_json()}
    holder: Any = root
    *way, last = (file.address, *keys)
    for key in way:
        holder = holder.get(key) if isinstance(holder, dict) else None
    # As text, since NaN is unequal to itself.
    if (
        isinstance(holder, dict)
        and last in holder
        and json.dumps(holder[last]) != json.dumps(group.attributes)
    ):
        holder[last] = group.attributes
        documents.pop(file.address, None)
        documents |= root


def _replace_files(texts: dict[str, bytes]) -> None:
    """All are written before the first takes its place. A stack unwinds from its end."""
    with contextlib.ExitStack() as stack:
        for address, text in reversed(texts.items()):
            stack.enter_context(rewriting(Path(address))).write_bytes(text)


def _replace_members(archive: Path, texts: dict[str, bytes]) -> None:
    with (
        rewriting(archive.resolve()) as result,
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
