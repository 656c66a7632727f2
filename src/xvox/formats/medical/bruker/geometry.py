"""Where the frames of a reconstruction lie, and what is known of the subject."""

import itertools
from dataclasses import dataclass

import numpy as np

from xvox.containers.checks import MAX_AXIS_LENGTH
from xvox.formats.base import no_anatomy
from xvox.formats.medical.bruker.parameters import VisuPars
from xvox.geometry.affines import Floats, as_affine, compose, reverse_axes
from xvox.geometry.units import short_name
from xvox.model.frame import WorldFrame
from xvox.orientation.report import Evidence, Finding
from xvox.orientation.vocabulary import RAS, UNKNOWN, WorldTerms

_QUADRUPED: WorldTerms = ("caudal-to-rostral", "dorsal-to-ventral", "left-to-right")

_LPS_TO_RAS = np.diag([-1.0, -1, 1, 1])
_TOLERANCE = 1e-4  # in mm, and of a direction cosine
_MAX_PACKS = 4096
_PLACE = ("VisuCorePosition", "VisuCoreOrientation")


@dataclass(frozen=True, eq=False)
class Pack:
    """Steps of the slice group that lie on one grid. ``core`` is a frame's shape in C order."""

    steps: range
    core: tuple[int, ...]
    affine: Floats
    doubts: tuple[str, ...]


def find_slice_axis(visu: VisuPars) -> int | None:
    """The group of slices or slabs. Without that name, it is the one along which frames move."""
    moving = []
    if all(name in visu for name in _PLACE):
        positions = visu.per_frame(_PLACE[0], 3)
        moving = [
            n for n in range(len(visu.groups)) if np.ptp(positions, axis=n).max() > _TOLERANCE
        ]
    named = [n for n, group in enumerate(visu.groups) if group.name == "FG_SLICE"]
    return next(iter(named or moving), None)


def read_packs(visu: VisuPars, axis: int | None) -> list[Pack]:
    sizes, spacing = _read_frame_grid(visu)
    count = 1 if axis is None else visu.groups[axis].size
    turns = _read_per_slice(visu, axis, "VisuCoreTransposition", 1, 0)[:, 0]
    thickness = _read_per_slice(visu, axis, "VisuCoreFrameThickness", 1, spacing.min())[:, 0]
    if placed := all(name in visu for name in _PLACE):
        positions, cosines = (
            _read_per_slice(visu, axis, *one) for one in zip(_PLACE, (3, 9), strict=True)
        )
    else:
        positions = np.outer(np.arange(count), [0, 0, thickness[0]])
        cosines = np.tile(np.eye(3).ravel(), (count, 1))
    kinds = np.column_stack([cosines, turns])
    starts = range(count) if len(sizes) == 3 else _find_pack_starts(positions, kinds)
    if len(starts) > _MAX_PACKS:
        raise ValueError(f"its slices lie on over {_MAX_PACKS} grids. Check VisuCorePosition.")
    packs = []
    for first, end in itertools.pairwise([*starts, count]):
        rows = cosines[first].reshape(3, 3)
        if np.abs(rows @ rows.T - np.eye(3)).max() > 0.01:
            raise visu.bad(_PLACE[1], "three unit vectors at right angles")
        columns = rows.T * [*spacing, thickness[first]][:3]
        if end - first > 1:
            columns[:, 2] = (positions[end - 1] - positions[first]) / (end - first - 1)
        matrix = (_LPS_TO_RAS if placed else np.eye(4)) @ compose(columns, positions[first])
        packs.append(_make_pack(visu, range(first, end), sizes, matrix, turns[first]))
    return packs


def _read_frame_grid(visu: VisuPars) -> tuple[list[int], Floats]:
    (rank,), kinds = visu.counts("VisuCoreDim", 1, 16), visu.words("VisuCoreDimDesc")
    if rank not in (2, 3) or {kind.lower() for kind in kinds} - {"spatial"}:
        raise ValueError(
            f"its frames have {rank} axes {kinds}, so they are no 2-D or 3-D images. "
            "Open spectra with brukerapi."
        )
    sizes, extent = (
        visu.counts("VisuCoreSize", rank, MAX_AXIS_LENGTH),
        visu.numbers("VisuCoreExtent"),
    )
    if len(extent) != rank or extent.min() <= 0:
        raise visu.bad("VisuCoreExtent", f"{rank} positive lengths")
    if set(map(short_name, visu.words("VisuCoreUnits"))) - {"mm"}:
        raise visu.bad("VisuCoreUnits", "mm, the unit of its positions")
    return sizes, extent / sizes


def _read_per_slice(
    visu: VisuPars, axis: int | None, name: str, width: int, default: float | None = None
) -> Floats:
    values = visu.per_frame(name, width, default)
    values = values[np.newaxis] if axis is None else np.moveaxis(values, axis, 0)
    values = values.reshape(len(values), -1, width)
    if np.ptp(values, axis=1).max() > _TOLERANCE:
        raise visu.bad(name, "the same in all frames of one slice")
    return np.broadcast_to(values[:, 0], (1 if axis is None else visu.groups[axis].size, width))


def _find_pack_starts(positions: Floats, kinds: Floats) -> list[int]:
    """A pack goes on while its slices are parallel and evenly spaced."""
    starts = [0]
    for n in range(1, len(positions)):
        first, step = starts[-1], positions[n] - positions[n - 1]
        even = np.abs(step - (positions[first + 1] - positions[first])).max() <= _TOLERANCE
        parallel = np.abs(kinds[n] - kinds[first]).max() <= _TOLERANCE
        if not (even and parallel and abs(step @ kinds[n, 6:9]) > _TOLERANCE):
            starts.append(n)
        if len(starts) > _MAX_PACKS:
            break
    return starts


def _make_pack(visu: VisuPars, steps: range, sizes: list[int], matrix: Floats, turn: float) -> Pack:
    """``matrix`` is (x, y, z) by the axes of VisuCoreSize, which may be stored otherwise."""
    rank, order, doubts = len(sizes), [0, 1, 2, 3], []
    if visu.word("VisuCoreDiskSliceOrder").lower() == "disk_reverse_slice_order":
        if rank == 3:
            matrix = matrix @ compose(np.diag([1, 1, -1]), [0, 0, sizes[2] - 1])
        elif len(steps) > 1:
            doubts.append(
                "Its 2-D slices are marked as stored in reverse. xvox, like brukerapi, gives the "
                "first stored slice the first position; SimpleITK gives it the last."
            )
    if len(steps) > 1 and not all(name in visu for name in _PLACE):
        doubts.append("Its slices have no positions, so they are taken to touch each other.")
    if turn not in range(rank + 1):
        raise visu.bad("VisuCoreTransposition", f"among 0 to {rank}")
    if turn:
        a, b = (0, rank - 1) if turn == rank else (int(turn) - 1, int(turn))
        order[a], order[b] = (a, b) if sizes[a] == sizes[b] else (b, a)
        doubts.append(
            "Its frames are marked as transposed. xvox, like brukerapi, swaps the two axes if "
            "they differ in length; SimpleITK never does."
        )
    affine = as_affine(reverse_axes(matrix[:, order]) + 0.0, "the matrix of its visu_pars")
    return Pack(steps, tuple(sizes[n] for n in order[:rank])[::-1], affine, tuple(doubts))


def make_world_frame(visu: VisuPars, pack: Pack, source: str) -> WorldFrame:
    terms, finding = _read_anatomy(visu)
    doubts = (
        Finding("orientation-assumed", None, f"{doubt} Check against a landmark.")
        for doubt in pack.doubts
    )
    return WorldFrame("mm", terms, Evidence(source, "bruker", warnings=(finding, *doubts)))


def _read_anatomy(visu: VisuPars) -> tuple[WorldTerms, Finding]:
    position, kind = visu.word("VisuSubjectPosition"), visu.word("VisuSubjectType")
    terms = {"": RAS, "biped": RAS, "quadruped": _QUADRUPED}.get(kind.lower())
    if not all(name in visu for name in _PLACE):
        return UNKNOWN, no_anatomy(
            "visu_pars has no position or orientation, so slices are placed by their thickness."
        )
    if not position or terms is None:
        cause = (
            f"The subject's type is {kind!r}." if position else "No subject position is recorded."
        )
        return UNKNOWN, no_anatomy(cause)
    subject = f"a {kind.lower()}" if kind else "a subject of no recorded type, taken for a biped,"
    message = (
        f"The terms hold if {subject} lay {position}, as entered at the scanner. Readers disagree: "
        "xvox follows brukerapi; SimpleITK is half a voxel off in plane, and brkraw turns the "
        "image by position and type. Check against a landmark; da.vox.set_orientation corrects it."
    )
    return terms, Finding("orientation-assumed", None, message)
