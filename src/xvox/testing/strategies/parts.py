"""Arguments that are a value, a strategy, or ``...`` for the default."""

from collections.abc import Hashable, Mapping
from typing import Any

from hypothesis import strategies as st


def part(given: Any, default: st.SearchStrategy[Any]) -> st.SearchStrategy[Any]:
    if given is ...:
        return default
    return given if isinstance(given, st.SearchStrategy) else st.just(given)


def triples(each: st.SearchStrategy[Any]) -> st.SearchStrategy[tuple[Any, Any, Any]]:
    return st.tuples(each, each, each)


def chunkings(sizes: Mapping[Hashable, int]) -> st.SearchStrategy[dict[Hashable, int]]:
    """At most two chunks along a dimension, so that graphs stay small at any size."""
    return st.fixed_dictionaries(
        {dim: st.sampled_from([size, (size + 1) // 2]) for dim, size in sizes.items()}
    )
