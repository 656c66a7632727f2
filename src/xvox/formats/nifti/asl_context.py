"""BIDS's table beside an ``_asl`` image, which says what each volume is."""

from collections.abc import Hashable

import xarray as xr

from xvox.errors import warn
from xvox.formats.nifti.header import beside, stem_of
from xvox.storage.location import MAX_METADATA_BYTES, Location

COORDINATE = "asl_context"
ASL_CONTEXT_ENDING = "context.tsv"

_COLUMN = "volume_type"


def is_asl_image(stem: str) -> bool:
    return stem.rpartition("_")[2] == "asl"


def read_asl_context(
    location: Location, dim: str | None, count: int
) -> dict[Hashable, xr.Variable]:
    file = beside(location, ASL_CONTEXT_ENDING)
    if file is None or dim is None or not is_asl_image(stem_of(location.name)):
        return {}
    if (content := file.read_if_present(MAX_METADATA_BYTES)) is None:
        return {}
    words = content.decode("utf-8-sig", "replace").replace('"', "").split()
    if words[:1] != [_COLUMN] or len(words) != count + 1:
        warn(
            f"{location} has {count} volumes, and {file.name} is not one column {_COLUMN!r} with a "
            "row for each, so it is ignored. Correct or remove that file."
        )
        return {}
    return {COORDINATE: xr.Variable(dim, words[1:])}


def describe_asl_context(array: xr.DataArray, fourth: list[Hashable]) -> dict[str, str]:
    """Return the table's text by its ending; nothing if the volumes have no such coordinate."""
    if COORDINATE not in array.coords or not set(array[COORDINATE].dims) <= set(fourth):
        return {}
    column = array[COORDINATE].variable.set_dims({dim: array.sizes[dim] for dim in fourth})
    words = [str(word).lower() or "n/a" for word in column.values.ravel()]
    return {ASL_CONTEXT_ENDING: "\n".join([_COLUMN, *words, ""])}
