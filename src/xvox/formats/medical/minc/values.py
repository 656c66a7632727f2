"""Decide whether a MINC image holds labels or intensities, and scale its integers to reals."""

import re
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xvox.errors import warn
from xvox.formats.medical.minc.variables import FILE, Variable, Variables, list_programs
from xvox.geometry.affines import Floats
from xvox.model.meaning import LABEL_ATTRIBUTE
from xvox.multiscale.adapters import ConvertedSource, RearrangedSource
from xvox.multiscale.chunks import Box
from xvox.multiscale.sampling import LabelRoundingSource, round_near_whole
from xvox.multiscale.source import VoxelSource
from xvox.storage.location import Location

_MEASURED_MODALITIES = ("pet", "spect", "gamma", "mri", "mrs", "mra", "ct", "dsa", "dr")
# These programs import or rearrange values, and compute none.
_COPYING_PROGRAMS = re.compile(
    r".*(2mnc|tominc|server.*)|minc(concat|convert|copy|expand|reshape|_modify_header)"
)
# Each MINC tool quantizes its result again, so labels may drift by this share of their range.
_RELATIVE_DRIFT = 2 / 2**16
_MAX_DRIFT = 0.01


def read_meaning(variables: Variables) -> str | None:
    """Return "labels" or "intensities", if the file says so."""
    if "enum" in variables["image"].attrs:
        return "labels"
    # MINC's tools copy the header, so a mask that was made from an MRI still says "MRI".
    if not all(map(_COPYING_PROGRAMS.fullmatch, list_programs(variables))):
        return None
    modality = variables["study"].get_keyword("modality")
    if "label" in (modality, variables[FILE].get_keyword("class")):
        return "labels"
    return "intensities" if modality in _MEASURED_MODALITIES else None


def read_attrs(variables: Variables, meaning: str | None) -> dict[Hashable, Any]:
    units = variables["image-max"].get_text("units") or variables["image"].get_text("units")
    attrs: dict[Hashable, Any] = {"units": units} if units else {}
    if meaning == "labels":
        names = sorted(variables["image"].attrs.get("enum", {}).items(), key=lambda pair: pair[1])
        properties = [{"label-value": int(value), "name": str(name)} for name, value in names]
        attrs[LABEL_ATTRIBUTE] = {"properties": properties} if properties else {}
    return attrs


def open_values(
    variables: Variables, axes: tuple[int | None, ...], meaning: str | None, location: Location
) -> VoxelSource:
    """Return the real values, with the stored axes in the order ``axes``."""
    source = _scale_integers(variables, meaning, location)
    plain = RearrangedSource(source, axes)
    if not isinstance(source, _RescaledSource) or meaning == "intensities":
        return plain
    if meaning == "labels":
        return RearrangedSource(replace(source, tolerance=np.inf), axes)
    # Most atlases are not marked as labels, but their real ranges end at whole numbers.
    ends = np.array([source.intercepts + source.slopes * end for end in source.valid_range])
    drift = min(_RELATIVE_DRIFT * float(np.ptp(ends)), _MAX_DRIFT)
    if np.abs(ends - np.rint(ends)).max() > drift:
        return plain
    return LabelRoundingSource(plain, RearrangedSource(replace(source, tolerance=drift), axes))


def _scale_integers(variables: Variables, meaning: str | None, location: Location) -> VoxelSource:
    """Map the integers in ``valid_range`` onto the reals from ``image-min`` to ``image-max``."""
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
    (valid_min,) = stored.get_numbers("valid_min", limits.min)
    (valid_max,) = stored.get_numbers("valid_max", limits.max)
    first, last = sorted(stored.get_numbers("valid_range", valid_min, valid_max).tolist())
    if not limits.min <= first < last <= limits.max:
        raise ValueError(
            f"its valid_range, {first:g} to {last:g}, is no range of {source.dtype}. Correct it."
        )
    low, high = (_read_scale(variables[name], stored) for name in ("image-min", "image-max"))
    slopes = (high - low) / (last - first)
    if (low == first).all() and (high == last).all():
        return source
    return _RescaledSource(source, (first, last), slopes, low - first * slopes)


def _read_scale(scale: Variable, stored: Variable) -> Floats:
    """Return ``image-min`` or ``image-max`` in a shape that broadcasts against the image."""
    sizes = dict(zip(stored.dims, stored.shape, strict=True))
    expected = tuple(sizes[dim] for dim in stored.dims if dim in scale.dims)
    is_single = np.prod(scale.shape, dtype=float) == 1
    is_in_order = scale.dims == tuple(dim for dim in stored.dims if dim in scale.dims)
    if not (is_single or (is_in_order and expected == scale.shape)):
        raise ValueError(
            f"its {scale.name} of shape {scale.shape} along {scale.dims} does not fit its image, "
            f"{sizes}. Make the file again."
        )
    values = scale.read_values()
    if not (np.abs(values) <= np.finfo(np.float32).max).all():
        raise ValueError(f"its {scale.name} holds NaN or huge numbers. Make the file again.")
    return values.reshape([sizes[n] if n in scale.dims and not is_single else 1 for n in sizes])


@dataclass(frozen=True, eq=False)
class _RescaledSource(ConvertedSource):
    """Scales stored integers by ``slopes`` and ``intercepts``, which broadcast against the image.

    With a ``tolerance``, values within it, or within half a slope, of a whole number are rounded.
    """

    valid_range: tuple[float, float]
    slopes: Floats
    intercepts: Floats
    tolerance: float | None = None

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.result_type(self.stored.dtype, np.float32)

    def read(self, box: Box) -> NDArray[Any]:
        stored = self.stored.read(box)
        slopes = np.broadcast_to(self.slopes, self.shape)[box]
        intercepts = np.broadcast_to(self.intercepts, self.shape)[box]
        values = np.empty(stored.shape, self.dtype)
        # Compute in float64 to lose no digits, and plane by plane to need little memory.
        for plane in np.ndindex(stored.shape[:1] if stored.shape[-1] <= 4 else stored.shape[:-2]):
            valid = stored[plane].astype(np.float64).clip(*self.valid_range)
            real = valid * slopes[plane] + intercepts[plane]
            if self.tolerance is not None:
                tolerance = np.maximum(0.501 * abs(slopes[plane]), self.tolerance)
                real = round_near_whole(real, tolerance)
            values[plane] = real
        return values
