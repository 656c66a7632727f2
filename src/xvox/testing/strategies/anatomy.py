"""Anatomical terms, and the ``axes`` of OME-Zarr metadata that declare them."""

import copy
from typing import Any

from hypothesis import assume
from hypothesis import strategies as st

from xvox.geometry.affines import WORLD_AXES
from xvox.orientation.vocabulary import RAS, TERMS, opposite, pair_of, parse_world_terms
from xvox.testing.strategies.parts import part

_Axes = list[dict[str, Any]]

_TERM = "left-to-right"
_BROKEN: dict[str, list[Any]] = {
    "bad-value": [
        {"type": "anatomical", "value": value}
        for value in ("RAS", "Left-to-Right", "left_to_right", "left-to-superior", "", 1, [_TERM])
    ],
    "bad-type": [{"type": kind} for kind in ("geographical", "Anatomical", "", 1)],
    "missing-value": [{"type": "anatomical"}, {"type": "anatomical", "value": None}],
    "missing-type": [{}, {"type": None}],
    "orientation-not-object": [_TERM, [_TERM], 1, True],
}
_CODES = (*_BROKEN, "orientation-on-non-space", "duplicate-anatomical-axis")


@st.composite
def orientations(draw: st.DrawFn, *, z: Any = ..., y: Any = ..., x: Any = ...) -> dict[str, str]:
    """Terms for the world's z, y and x: any of the 24, and no pair twice. They shrink to RAS.

    None leaves an axis out, as unknown.
    """
    given = {axis: one for axis, one in zip(WORLD_AXES, (z, y, x), strict=True) if one is not ...}
    terms = {axis: draw(part(one, st.nothing())) for axis, one in given.items()}
    if any(isinstance(one, st.SearchStrategy) for one in given.values()):
        pairs = [pair_of(str(term)) for term in terms.values() if term]
        assume(len(set(pairs)) == len(pairs))
    parse_world_terms(terms)
    for axis, usual in zip(WORLD_AXES, RAS, strict=True):
        if axis not in terms:
            terms[axis] = draw(_unused_terms(list(terms.values()), usual))
    return {axis: terms[axis] for axis in WORLD_AXES if terms[axis]}


def _unused_terms(taken: list[Any], first: str | None = None) -> st.SearchStrategy[str]:
    pairs = {pair_of(term) for term in taken if term}
    free = [term for term in TERMS if pair_of(term) not in pairs]
    return st.sampled_from(sorted(free, key=lambda term: term != first))


@st.composite
def rfc4_axes(draw: st.DrawFn, *, orientation: Any = ..., others: Any = ...) -> _Axes:
    """Valid ``axes`` lists of OME-Zarr metadata, which end with z, y and x.

    Parameters
    ----------
    orientation : code, dict or None
        By default any terms, on any of the three.
    others : sequence of "time" and "channel"
        The types of the axes before them.
    """
    terms = parse_world_terms(draw(part(orientation, partial_orientations())))
    kinds = draw(part(others, st.sampled_from([(), ("channel",), ("time",), ("time", "channel")])))
    axes: _Axes = [{"name": kind[0], "type": kind} for kind in kinds]
    for name, term in zip(WORLD_AXES, terms, strict=True):
        declared = {"orientation": _declared(term)} if term else {}
        axes.append({"name": name, "type": "space", "unit": "millimeter", **declared})
    return axes


def partial_orientations() -> st.SearchStrategy[dict[str, str]]:
    unknown = st.sampled_from(["", "", "", "z", "y", "x", "zy", "zx", "yx", "zyx"])
    return unknown.flatmap(lambda axes: orientations(**dict.fromkeys(axes)))


def _declared(term: str) -> dict[str, str]:
    return {"type": "anatomical", "value": term}


@st.composite
def invalid_rfc4_axes(draw: st.DrawFn, *, code: Any = ..., axes: Any = ...) -> tuple[_Axes, str]:
    """``(axes, code)``: a list with one fault, and the code of the violation that it raises.

    ``axes`` is the valid list to damage.
    """
    code = draw(part(code, st.sampled_from(_CODES)))
    if code not in _CODES:
        raise ValueError(f"code must be one of {_CODES}, not {code!r}.")
    damaged = [dict(axis) for axis in draw(part(axes, rfc4_axes()))]
    spatial = [axis for axis in damaged if axis["type"] == "space"]
    victim, rival, *_ = draw(st.permutations(spatial))
    term = draw(_unused_terms([axis.get("orientation", {}).get("value") for axis in spatial]))
    if code == "duplicate-anatomical-axis":
        rival["orientation"] = _declared(term)
        victim["orientation"] = _declared(draw(st.sampled_from([term, opposite(term)])))
    elif code == "orientation-on-non-space":
        if len(damaged) == len(spatial):
            damaged.insert(0, {"name": "t", "type": "time"})
        victim = draw(st.sampled_from([axis for axis in damaged if axis["type"] != "space"]))
        victim["orientation"] = _declared(term)
    else:
        broken = copy.deepcopy(draw(st.sampled_from(_BROKEN[code])))
        victim["orientation"] = {"value": term} | broken if code.endswith("-type") else broken
    return damaged, code
