"""Units of length and time: the short names that xvox uses, and their long spellings."""

# Short name: (spelling in OME-Zarr, metres or seconds).
LENGTHS = {
    "pm": ("picometer", 1e-12),
    "angstrom": ("angstrom", 1e-10),
    "nm": ("nanometer", 1e-9),
    "um": ("micrometer", 1e-6),
    "mm": ("millimeter", 1e-3),
    "cm": ("centimeter", 1e-2),
    "dm": ("decimeter", 1e-1),
    "m": ("meter", 1.0),
    "km": ("kilometer", 1e3),
    "inch": ("inch", 0.0254),
}
DURATIONS = {
    "ns": ("nanosecond", 1e-9),
    "us": ("microsecond", 1e-6),
    "ms": ("millisecond", 1e-3),
    "s": ("second", 1.0),
    "min": ("minute", 60.0),
    "h": ("hour", 3600.0),
}

_SPELLED = {short: spelled for short, (spelled, _) in (LENGTHS | DURATIONS).items()}
_SHORT = {spelled: short for short, spelled in _SPELLED.items()} | {
    "micron": "um",
    "\N{GREEK SMALL LETTER MU}m": "um",
    "sec": "s",
    "msec": "ms",
    "usec": "us",
}


def to_short_name(unit: str) -> str:
    """Return the short name of a unit. A unit that xvox does not know stays as written.

    >>> [to_short_name(unit) for unit in ("Micrometres", "micron", "mm", "parsec")]
    ['um', 'um', 'mm', 'parsec']
    """
    if not isinstance(unit, str):
        raise TypeError(f"units must be text such as 'mm', not {unit!r}.")
    singular = unit.strip().casefold().replace("metre", "meter").removesuffix("s")
    return _SHORT.get(singular, unit.strip())


def to_long_name(unit: str) -> str:
    short = to_short_name(unit)
    return _SPELLED.get(short, short)


def length_ratio(source: str, target: str) -> float:
    """Return the factor that converts a length from ``source`` units to ``target`` units."""
    return _compute_ratio(source, target, LENGTHS)


def duration_ratio(source: str, target: str) -> float:
    return _compute_ratio(source, target, DURATIONS)


def duration_ratio_if_known(source: object, target: object) -> float:
    """Return the conversion factor, or 1 if either unit is missing or is not a unit of time."""
    units = [to_short_name(str(unit)) for unit in (source, target)]
    return duration_ratio(*units) if set(units) <= set(DURATIONS) else 1.0


def _compute_ratio(source: str, target: str, known: dict[str, tuple[str, float]]) -> float:
    source, target = to_short_name(source), to_short_name(target)
    if source == target:
        return 1.0
    if source not in known or target not in known:
        raise ValueError(
            f"Cannot convert {source!r} to {target!r}; the known units are {', '.join(known)}."
        )
    # Round the result, because division can miss a power of ten in the last bit.
    return float(f"{known[source][1] / known[target][1]:.14e}")
