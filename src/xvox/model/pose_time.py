"""The index of a (time, pose) coordinate."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NoReturn, Self

import xarray as xr


class PoseTimeIndex(xr.Index):
    """Without it, xarray would combine volumes of different moments by position."""

    def __init__(self, time: xr.Variable) -> None:
        self._time = time.copy()

    def create_variables(
        self, variables: Mapping[Any, xr.Variable] | None = None
    ) -> dict[Hashable, xr.Variable]:
        time = self._time.copy()
        if variables:
            time.attrs = variables["time"].attrs
        return {"time": time}

    def isel(self, indexers: Mapping[Any, Any]) -> "PoseTimeIndex | None":
        picked = self._time.isel(indexers)
        return PoseTimeIndex(picked) if picked.dims == self._time.dims else None

    def roll(self, shifts: Mapping[Any, int]) -> Self:
        return type(self)(self._time.roll(shifts))

    def sel(self, labels: dict[Any, Any], **options: Any) -> NoReturn:
        raise ValueError("Each pose has its own time. Select one first, as in isel(pose=0).")

    def equals(self, other: xr.Index, *, exclude: frozenset[Hashable] | None = None) -> bool:
        if not isinstance(other, PoseTimeIndex):
            return False
        along = not {"time", "pose"}.isdisjoint(exclude or ())
        return along or bool(self._time.equals(other._time))

    def join(self, other: Self, how: str = "inner") -> NoReturn:
        raise ValueError(
            "These arrays' poses have different timestamps. Select the same times and poses in "
            "both, or combine them by position with b.drop_vars('time') for b."
        )

    def reindex_like(self, other: Self, **options: Any) -> dict[Hashable, Any]:
        return {} if self.equals(other) else self.join(other)

    @classmethod
    def concat(
        cls,
        indexes: Sequence[Self],
        dim: Hashable,
        positions: Iterable[Iterable[int]] | None = None,
    ) -> Self:
        if dim not in ("time", "pose"):
            return indexes[0]
        return cls(xr.Variable.concat([one._time for one in indexes], dim, positions))
