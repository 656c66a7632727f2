"""Group a reconstruction's slices into packs, and read their affines and the subject's anatomy."""

import itertools
from dataclasses import dataclass

import numpy as np

from xvox.containers.checks import MAX_AXIS_LENGTH
from xvox.formats.base import report_no_anatomy
from xvox.formats.medical.bruker.parameters import VisuPars
from xvox.geometry.affines import Floats, as_affine, compose, reverse_axes
from xvox.geometry.units import to_short_name
from xvox.model.frame import WorldFrame
from xvox.orientation.report import Evidence, Finding
from xvox.orientation.vocabulary import RAS, UNKNOWN, WorldTerms

_QUADRUPED: WorldTerms = ("caudal-to-rostral", "dorsal-to-ventral", "left-to-right")
_LPS_TO_RAS = np.diag([-1.0, -1, 1, 1])
_TOLERANCE = 1e-4  # in mm, and of a direction cosine
_MAX_PACKS = 4096


@dataclass(frozen=True, eq=False)
class Pack:
    """The ``steps`` of the slice group that lie on one grid, which ParaVision calls a slice pack.

    ``core`` is a frame's shape in C order. ``caveats`` explain why its position is uncertain.
    """

    steps: range
    core: tuple[int, ...]
    affine: Floats
    caveats: tuple[str, ...]


def _is_placed(visu: VisuPars) -> bool:
    return "VisuCorePosition" in visu and "VisuCoreOrientation" in visu


def find_slice_axis(visu: VisuPars) -> int | None:
    """Return the axis of the group FG_SLICE, or else of the first whose frames change position."""
    moving = []
    if _is_placed(visu):
        positions = visu.get_per_frame("VisuCorePosition", 3)
        axes = range(len(visu.groups))
        moving = [n for n in axes if np.ptp(positions, axis=n).max() > _TOLERANCE]
    named = [n for n, group in enumerate(visu.groups) if group.name == "FG_SLICE"]
    return next(iter(named or moving), None)


def read_packs(visu: VisuPars, axis: int | None) -> list[Pack]:
    sizes, spacing = _read_frame_grid(visu)
    count = 1 if axis is None else visu.groups[axis].size
    transpositions = _read_per_slice(visu, axis, "VisuCoreTransposition", 1, 0)[:, 0]
    thickness = _read_per_slice(visu, axis, "VisuCoreFrameThickness", 1, spacing.min())[:, 0]
    if is_placed := _is_placed(visu):
        positions = _read_per_slice(visu, axis, "VisuCorePosition", 3)
        cosines = _read_per_slice(visu, axis, "VisuCoreOrientation", 9)
    else:
        positions = np.outer(np.arange(count), [0, 0, thickness[0]])
        cosines = np.tile(np.eye(3).ravel(), (count, 1))
    orientations = np.column_stack([cosines, transpositions])
    starts = range(count) if len(sizes) == 3 else _find_pack_starts(positions, orientations)
    if len(starts) > _MAX_PACKS:
        raise ValueError(f"its slices lie on over {_MAX_PACKS} grids. Check VisuCorePosition.")
    packs = []
    for first, end in itertools.pairwise([*starts, count]):
        rows = cosines[first].reshape(3, 3)
        if np.abs(rows @ rows.T - np.eye(3)).max() > 0.01:
            raise visu.make_error("VisuCoreOrientation", "three unit vectors at right angles")
        columns = rows.T * [*spacing, thickness[first]][:3]
        if end - first > 1:
            columns[:, 2] = (positions[end - 1] - positions[first]) / (end - first - 1)
        matrix = (_LPS_TO_RAS if is_placed else np.eye(4)) @ compose(columns, positions[first])
        packs.append(_make_pack(visu, range(first, end), sizes, matrix, transpositions[first]))
    return packs


def _read_frame_grid(visu: VisuPars) -> tuple[list[int], Floats]:
    (rank,) = visu.get_counts("VisuCoreDim", 1, 16)
    kinds = visu.get_words("VisuCoreDimDesc")
    if rank not in (2, 3) or {kind.lower() for kind in kinds} - {"spatial"}:
        raise ValueError(
            f"its frames have {rank} axes {kinds}, so they are not 2-D or 3-D images. "
            "Open spectra with brukerapi."
        )
    sizes = visu.get_counts("VisuCoreSize", rank, MAX_AXIS_LENGTH)
    extent = visu.get_numbers("VisuCoreExtent")
    if len(extent) != rank or extent.min() <= 0:
        raise visu.make_error("VisuCoreExtent", f"{rank} positive lengths")
    if set(map(to_short_name, visu.get_words("VisuCoreUnits"))) - {"mm"}:
        raise visu.make_error("VisuCoreUnits", "mm, the unit of its positions")
    return sizes, extent / sizes


def _read_per_slice(
    visu: VisuPars, axis: int | None, name: str, width: int, default: float | None = None
) -> Floats:
    values = visu.get_per_frame(name, width, default)
    values = values[np.newaxis] if axis is None else np.moveaxis(values, axis, 0)
    values = values.reshape(len(values), -1, width)
    if np.ptp(values, axis=1).max() > _TOLERANCE:
        raise visu.make_error(name, "the same in all frames of one slice")
    return np.broadcast_to(values[:, 0], (1 if axis is None else visu.groups[axis].size, width))


def _find_pack_starts(positions: Floats, orientations: Floats) -> list[int]:
    """Start a new pack wherever the slices stop being parallel and evenly spaced."""
    starts = [0]
    for n in range(1, len(positions)):
        first = starts[-1]
        step = positions[n] - positions[n - 1]
        is_even = np.abs(step - (positions[first + 1] - positions[first])).max() <= _TOLERANCE
        is_parallel = np.abs(orientations[n] - orientations[first]).max() <= _TOLERANCE
        if not (is_even and is_parallel and abs(step @ orientations[n, 6:9]) > _TOLERANCE):
            starts.append(n)
        if len(starts) > _MAX_PACKS:
            break
    return starts


def _make_pack(
    visu: VisuPars, steps: range, sizes: list[int], matrix: Floats, transposition: float
) -> Pack:
    """``matrix`` maps the axes of VisuCoreSize to (x, y, z). The file may flip or swap them."""
    rank = len(sizes)
    order = [0, 1, 2, 3]
    caveats = []
    if visu.get_text("VisuCoreDiskSliceOrder").lower() == "disk_reverse_slice_order":
        if rank == 3:
            matrix = matrix @ compose(np.diag([1, 1, -1]), [0, 0, sizes[2] - 1])
        elif len(steps) > 1:
            caveats.append(
                "Its 2-D slices are marked as stored in reverse. xvox, like brukerapi, gives the "
                "first stored slice the first position; SimpleITK gives it the last."
            )
    if len(steps) > 1 and not _is_placed(visu):
        caveats.append("Its slices have no positions, so they are taken to touch each other.")
    if transposition not in range(rank + 1):
        raise visu.make_error("VisuCoreTransposition", f"among 0 to {rank}")
    if transposition:
        # The value n swaps axes n - 1 and n, where the first axis follows the last.
        a, b = int(transposition) - 1, int(transposition) % rank
        order[a], order[b] = (a, b) if sizes[a] == sizes[b] else (b, a)
        caveats.append(
            "Its frames are marked as transposed. xvox, like brukerapi, swaps the two axes if "
            "they differ in length; SimpleITK never does."
        )
    affine = as_affine(reverse_axes(matrix[:, order]) + 0.0, "the matrix of its visu_pars")
    core = tuple(sizes[n] for n in order[:rank])[::-1]
    return Pack(steps, core, affine, tuple(f"{text} Check against a landmark." for text in caveats))


def make_world_frame(visu: VisuPars, pack: Pack, source: str) -> WorldFrame:
    terms, finding = _read_anatomy(visu)
    caveats = (Finding("orientation-assumed", None, caveat) for caveat in pack.caveats)
    return WorldFrame("mm", terms, Evidence(source, "bruker", warnings=(finding, *caveats)))


def _read_anatomy(visu: VisuPars) -> tuple[WorldTerms, Finding]:
    position = visu.get_text("VisuSubjectPosition")
    kind = visu.get_text("VisuSubjectType")
    terms = {"": RAS, "biped": RAS, "quadruped": _QUADRUPED}.get(kind.lower())
    if not _is_placed(visu):
        return UNKNOWN, report_no_anatomy(
            "visu_pars has no position or orientation, so slices are placed by their thickness."
        )
    if not position:
        return UNKNOWN, report_no_anatomy("No subject position is recorded.")
    if terms is None:
        return UNKNOWN, report_no_anatomy(f"The subject's type is {kind!r}.")
    subject = f"a {kind.lower()}" if kind else "a subject of no recorded type, taken for a biped,"
    message = (
        f"The terms hold if {subject} lay {position}, as entered at the scanner. Readers disagree: "
        "xvox follows brukerapi; SimpleITK is half a voxel off in plane, and brkraw turns the "
        "image by position and type. Check against a landmark; da.vox.set_orientation corrects it."
    )
    return terms, Finding("orientation-assumed", None, message)
