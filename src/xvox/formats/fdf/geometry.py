"""Where an FDF image lies in the magnet. How the subject lay there is not known."""

import numpy as np

from xvox.errors import warn
from xvox.formats.fdf.header import Header
from xvox.formats.reporting import no_anatomy
from xvox.geometry.affines import Floats, as_affine, compose, reverse_axes
from xvox.geometry.units import LENGTHS, length_ratio, short_name
from xvox.model.frame import WorldFrame
from xvox.orientation.report import Evidence

MM_PER_CM = 10


def centre_of(header: Header) -> Floats:
    """In mm along the image's own i, j and k."""
    return MM_PER_CM * header.numbers("location", 3, np.zeros(3))


def affine_of(header: Header, slice_step: float | None = None) -> Floats:
    sizes, rows = np.array(header.shape[::-1]), header.numbers("orientation", 9, np.eye(3))
    rows = rows.reshape(3, 3)
    if np.abs(rows @ rows.T - np.eye(3)).max() > 0.01:
        raise header.bad("orientation", "three unit vectors at right angles")
    columns = rows.T / np.linalg.norm(rows, axis=1)  # they have four decimals
    steps = _extent(header) / sizes
    steps[2] = slice_step or steps[2]
    first = centre_of(header) - steps * (sizes - 1) / 2
    matrix = reverse_axes(compose(columns * steps, columns @ first)) + 0.0
    return as_affine(matrix, f"the matrix from the span and roi of {header.location.name}")


def _extent(header: Header) -> Floats:
    """Signed, in mm. ``span`` covers the stored axes, and ``roi`` the slice's thickness too."""
    (rank,), name = header.whole("rank"), header.location
    units = [short_name(unit).lower() for unit in header.words("abscissa")] or ["cm"] * rank
    if len(units) != rank or not set(units) <= set(LENGTHS):
        raise header.bad("abscissa", f"{rank} units of length, as an image has")
    if "span" not in header.fields:
        return MM_PER_CM * header.numbers("roi", 3)
    span = header.numbers("span", rank) * [length_ratio(unit, "mm") for unit in units]
    finest = np.abs(span / header.shape[::-1][:rank]).min()
    roi = MM_PER_CM * header.numbers("roi", 3, np.abs([*span, finest][:3]) / MM_PER_CM)
    if not np.allclose(np.abs(span), np.abs(roi[:rank]), rtol=1e-3):
        warn(
            f"{name} has a span of {span.tolist()} mm, but a roi of {roi.tolist()} mm. xvox takes "
            "voxel sizes from the span, ITK from the roi. Correct the one that is wrong."
        )
    return np.array([*span, *roi[rank:]])


def frame_of(header: Header, source: str) -> WorldFrame:
    lay = ", ".join(filter(None, (header.word(f"position{n}") for n in (1, 2))))
    cause = (
        f"The header says that the subject lay {lay!r}, but FDF does not say how that turns the "
        "magnet's axes, which are the world's."
        if lay
        else "The header does not record how the subject lay in the magnet."
    )
    return WorldFrame("mm", evidence=Evidence(source, "fdf", warnings=(no_anatomy(cause),)))
