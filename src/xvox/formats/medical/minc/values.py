"""What a MINC file's values are, and the real numbers that its integers stand for."""

import math
import re
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xvox.errors import warn
from xvox.formats.medical.minc.variables import (
    FILE,
    Variable,
    Variables,
    list_programs,
    variable_of,
)
from xvox.geometry.affines import Floats
from xvox.model.meaning import LABEL_MARK
from xvox.multiscale.adapters import ConvertedSource, RearrangedSource
from xvox.multiscale.chunks import Box
from xvox.multiscale.sampling import classify_values
from xvox.multiscale.source import VoxelSource
from xvox.storage.location import Location

_MEASURED = ("pet", "spect", "gamma", "mri", "mrs", "mra", "ct", "dsa", "dr")
# These programs import or rearrange values, and compute none.
_COPYING = re.compile(
    r".*(2mnc|tominc|server.*)|minc(concat|convert|copy|expand|reshape|_modify_header)"
)
# Each MINC tool packs its result anew, so labels may have drifted by this share of their range.
_DRIFT, _MAX_DRIFT = 2 / 2**16, 0.01


def read_meaning(variables: Variables) -> str | None:
    """Return "labels" or "intensities", if the file says so."""
    if "enum" in variables["image"].attrs:
        return "labels"
    # MINC's tools copy the header, so a mask that was made from an MRI still says "MRI".
    if not all(map(_COPYING.fullmatch, list_programs(variables))):
        return None
    modality = variable_of(variables, "study").text("modality")
    if "label" in (modality, variables[FILE].text("class")):
        return "labels"
    return "intensities" if modality in _MEASURED else None


def read_attrs(variables: Variables, meaning: str | None) -> dict[Hashable, Any]:
    stated = (variable_of(variables, name).string("units") for name in ("image-max", "image"))
    attrs: dict[Hashable, Any] = (
        {"units": units} if (units := next(filter(None, stated), "")) else {}
    )
    if meaning == "labels":
        names = sorted(variables["image"].attrs.get("enum", {}).items(), key=lambda pair: pair[1])
        properties = [{"label-value": int(value), "name": str(name)} for name, value in names]
        attrs[LABEL_MARK] = {"properties": properties} if properties else {}
    return attrs


def open_values(
    variables: Variables, axes: tuple[int | None, ...], meaning: str | None, location: Location
) -> VoxelSource:
    """Return the real values, with the stored axes in the order ``axes``."""
    source = _scale_integers(variables, meaning, location)
    plain = RearrangedSource(source, axes)
    if not isinstance(source, _Rescaled) or meaning == "intensities":
        return plain
    if meaning == "labels":
        return RearrangedSource(replace(source, slack=np.inf), axes)
    ends = np.array([source.intercepts + source.slopes * end for end in source.valid])
    drift = min(_DRIFT * float(np.ptp(ends)), _MAX_DRIFT)
    if np.abs(ends - np.rint(ends)).max() > drift:
        return plain
    return _WholeIfLabels(plain, RearrangedSource(replace(source, slack=drift), axes))


def _scale_integers(variables: Variables, meaning: str | None, location: Location) -> VoxelSource:
    """Integers in ``valid_range`` stand for the reals from ``image-min`` to ``image-max``."""
    stored = variables["image"]
    source = stored.source()
    if source.dtype.kind not in "iuf":
        raise ValueError("its image holds no numbers. Check it with mincinfo.")
    if source.dtype.kind == "f" or "enum" in stored.attrs:
        return source
    if not {"image-min", "image-max"} <= set(variables):
        if meaning != "labels":
            warn(f"{location} lacks image-min or image-max, so its stored integers are not scaled.")
        return source
    limits = np.iinfo(source.dtype)
    ends = stored.numbers("valid_min", limits.min)[0], stored.numbers("valid_max", limits.max)[0]
    first, last = sorted(stored.numbers("valid_range", *ends).tolist())
    if not limits.min <= first < last <= limits.max:
        raise ValueError(
            f"its valid_range, {first:g} to {last:g}, is no range of {source.dtype}. Correct it."
        )
    low, high = (_spread(variables[name], stored) for name in ("image-min", "image-max"))
    slopes = (high - low) / (last - first)
    if (low == first).all() and (high == last).all():
        return source
    return _Rescaled(source, (first, last), slopes, low - first * slopes)


def _spread(scale: Variable, stored: Variable) -> Floats:
    """Its values, with an axis for each of the image's."""
    sizes = dict(zip(stored.dims, stored.shape, strict=True))
    own = tuple(sizes[dim] for dim in stored.dims if dim in scale.dims)
    single = np.prod(scale.shape, dtype=float) == 1
    in_order = scale.dims == tuple(dim for dim in stored.dims if dim in scale.dims)
    if not (single or (in_order and own == scale.shape)):
        raise ValueError(
            f"its {scale.name} of shape {scale.shape} along {scale.dims} does not fit its image, "
            f"{sizes}. Make the file again."
        )
    values = scale.small_values()
    if not (np.abs(values) <= np.finfo(np.float32).max).all():
        raise ValueError(f"its {scale.name} holds NaN or huge numbers. Make the file again.")
    return values.reshape([1 if single or dim not in scale.dims else sizes[dim] for dim in sizes])


@dataclass(frozen=True, eq=False)
class _Rescaled(ConvertedSource):
    """``slopes`` and ``intercepts`` have the image's axes, of length 1 where they do not vary.

    With ``slack``, a value within that, or within half a slope, of a whole number becomes it.
    """

    valid: tuple[float, float]
    slopes: Floats
    intercepts: Floats
    slack: float | None = None

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.result_type(self.stored.dtype, np.float32)

    def read(self, box: Box) -> NDArray[Any]:
        stored = self.stored.read(box)
        slopes, intercepts = (
            np.broadcast_to(one, self.shape)[box] for one in (self.slopes, self.intercepts)
        )
        values = np.empty(stored.shape, self.dtype)
        # In float64, so that no digit is lost, and by planes, so that it takes no room.
        for plane in np.ndindex(stored.shape[:1] if stored.shape[-1] <= 4 else stored.shape[:-2]):
            valid = stored[plane].astype(np.float64).clip(*self.valid)
            real = valid * slopes[plane] + intercepts[plane]
            if self.slack is not None:
                whole, slack = np.rint(real), np.maximum(0.501 * abs(slopes[plane]), self.slack)
                real = np.where(np.abs(real - whole) <= slack, whole + 0.0, real)
            values[plane] = real
        return values


@dataclass(frozen=True, eq=False)
class _WholeIfLabels(ConvertedSource):
    """Most MINC atlases are unmarked and scaled slice by slice, so that 2 comes back as 1.9997.

    The first read takes a bounded sample of ``rounded``, and that decides for all reads.
    """

    rounded: VoxelSource

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.stored.dtype

    @cached_property
    def _chosen(self) -> VoxelSource:
        return self.stored if classify_values(_Patches(self.rounded)) == "other" else self.rounded

    def read(self, box: Box) -> NDArray[Any]:
        return self._chosen.read(box)


class _Patches:
    """Lets `classify_values` index a source as it does an array."""

    def __init__(self, source: VoxelSource) -> None:
        self._source, self.shape, self.dtype = source, source.shape, source.dtype
        self.size = math.prod(source.shape)

    def __getitem__(self, key: tuple[Any, ...]) -> NDArray[Any]:
        volume = [slice(number, number + 1, 1) for number in key[:-3]]
        cuts = zip(key[-3:], self.shape[-3:], strict=True)
        values = self._source.read((*volume, *(slice(*cut.indices(size)) for cut, size in cuts)))
        return values.reshape(values.shape[-3:])
