"""Read the voxels of a DICOM image from the frames of its files."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xvox.concurrency.cancellation import for_each
from xvox.containers.checks import explain_read_errors
from xvox.errors import warn
from xvox.formats.medical.dicom.pixels import Pixels
from xvox.formats.medical.dicom.planes import Plane
from xvox.multiscale.chunks import Box, get_box_shape

_Rescale = tuple[float, float]  # the slope and the intercept


class _PlaneRef(NamedTuple):
    file: int
    frame: int
    corner: tuple[int, int]
    rescale: _Rescale


class PlaneSource:
    """A `VoxelSource` that decodes and rescales frames. Colour images get an extra first axis.

    ``cells`` lists the planes of each slice, in C order over the shape ``outer``. A cell has one
    plane, except in a segmentation, where it has any number and reads as ``background`` if empty.
    """

    def __init__(
        self,
        cells: list[list[Plane]],
        outer: tuple[int, ...],
        slice_axis: int,
        dtype: np.dtype[Any] | None = None,
        background: int = 0,
    ) -> None:
        planes = [plane for cell in cells for plane in cell]
        files = {id(plane.pixels): plane.pixels for plane in planes}
        numbers = {key: n for n, key in enumerate(files)}
        self._files = list(files.values())
        self._outer = outer
        self._background = background

        def make_ref(plane: Plane) -> _PlaneRef:
            number = numbers[id(plane.pixels)]
            return _PlaneRef(number, plane.frame, plane.corner, plane.values.rescale)

        self._cells = [tuple(map(make_ref, cell)) for cell in cells]
        first = planes[0]
        self._colors = (3,) * (first.pixels.channels > 1)
        self.shape = (*self._colors, *outer, *first.shape)
        self.dtype = _choose_dtype(planes) if dtype is None else dtype
        is_tiled = first.shape != (first.pixels.rows, first.pixels.columns)
        along = [size if is_tiled and axis == slice_axis else 1 for axis, size in enumerate(outer)]
        self.chunks = (*self._colors, *along, *first.shape)

    def read(self, box: Box) -> NDArray[Any]:
        values = np.empty(get_box_shape(box, self.shape), self.dtype)
        colors, outer = box[: len(self._colors)], box[len(self._colors) : -2]
        wanted: dict[int, dict[int, list[Any]]] = defaultdict(lambda: defaultdict(list))
        numbers = np.arange(len(self._cells)).reshape(self._outer)[outer]
        for place, number in np.ndenumerate(numbers):
            cell = self._cells[number]
            target = values[(*(slice(None),) * len(colors), *place)]
            if len(cell) != 1:
                target[...] = self._background
            for ref in cell:
                wanted[ref.file][ref.frame].append((ref, target, len(cell) > 1))

        def read_file(number: int) -> None:
            file = self._files[number]
            frames = wanted[number]
            with explain_read_errors(file.location):
                for frame, targets in zip(file.decode(frames), frames.values(), strict=True):
                    for ref, target, is_shared in targets:
                        part = self._cut_tile(frame, ref)[(*colors, *box[-2:])]
                        write = _paint_segment if is_shared else _write_rescaled
                        write(part, ref.rescale, target, file)

        for_each(read_file, list(wanted), self._files[0].location.transport.threads)
        return values

    def _cut_tile(self, frame: NDArray[Any], ref: _PlaneRef) -> NDArray[Any]:
        top, left = ref.corner
        rows, columns = self.shape[-2:]
        tile = frame[top : top + rows, left : left + columns]
        return np.moveaxis(tile, -1, 0) if self._colors else tile


def _paint_segment(
    stored: NDArray[Any], rescale: _Rescale, target: NDArray[Any], file: Pixels
) -> None:
    """Add one segment to a slice of labels. The slope in ``rescale`` is the segment's number."""
    inside = stored != 0
    if (previous := target[inside]).any():
        warn(
            f"{file.location} says that its segments do not overlap, but some do. The higher "
            "number is kept. Set its SegmentsOverlap to YES to open each segment whole."
        )
    target[inside] = np.maximum(previous, int(rescale[0]))


def _write_rescaled(
    stored: NDArray[Any], rescale: _Rescale, target: NDArray[Any], file: Pixels
) -> None:
    slope, intercept = rescale
    if target.dtype.kind == "f":
        target[...] = stored if rescale == (1, 0) else stored * np.float64(slope) + intercept
        return
    if file.is_compressed or file.table_bits:
        # Decoded values may have more bits than the header says, and must not wrap around.
        ends = [int(end) * int(slope) + int(intercept) for end in (stored.min(), stored.max())]
        if min(ends) < np.iinfo(target.dtype).min or max(ends) > np.iinfo(target.dtype).max:
            raise ValueError("its values have more bits than its header says")
    target[...] = stored
    if slope != 1:
        target *= int(slope)
    if intercept:
        target += int(intercept)


def _choose_dtype(planes: list[Plane]) -> np.dtype[Any]:
    """Return the stored dtype if nothing is rescaled, else the smallest that holds every result."""
    kinds = {(plane.pixels.dtype, plane.pixels.limits, plane.values.rescale) for plane in planes}
    stored = np.result_type(*{dtype for dtype, _, _ in kinds})
    if all(rescale == (1, 0) for _, _, rescale in kinds):
        return stored
    factors = [float(factor) for _, _, rescale in kinds for factor in rescale]
    ends = [end * slope + intercept for _, limits, (slope, intercept) in kinds for end in limits]
    if stored.kind != "f" and all(factor.is_integer() for factor in factors):
        for dtype in map(np.dtype, ("i2", "i4", "i8")):
            if all(np.iinfo(dtype).min <= value <= np.iinfo(dtype).max for value in ends + factors):
                return dtype
    fits = max(map(abs, ends + factors)) < 1e38
    return np.result_type(stored, np.float32 if fits else np.float64)
