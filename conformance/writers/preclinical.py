"""ParaVision by brukerapi, Aperio slides by tifffile, and FDF, which no library writes, as text."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tifffile
from brukerapi.dataset import Dataset

from conformance.writers import SPACING, VOXELS

VISU_PARS = """\
##TITLE=Parameter List
##JCAMPDX=4.24
##DATATYPE=Parameter Values
##ORIGIN=Bruker BioSpin MRI GmbH
##OWNER=nobody
##$VisuVersion={visu_version}
##$VisuCreatorVersion=( 65 )
<{version}>
##$VisuCoreFrameCount={slices}
##$VisuCoreDim=2
##$VisuCoreSize=( 2 )
{size}
##$VisuCoreDimDesc=( 2 )
spatial spatial
##$VisuCoreExtent=( 2 )
{extent}
##$VisuCoreFrameThickness=( 1 )
{thickness}
##$VisuCoreUnits=( 2, 65 )
<mm> <mm>
##$VisuCoreOrientation=( {slices}, 9 )
{orientations}
##$VisuCorePosition=( {slices}, 3 )
{positions}
##$VisuCoreDataOffs=( {slices} )
{offsets}
##$VisuCoreDataSlope=( {slices} )
{slopes}
##$VisuCoreWordType=_16BIT_SGN_INT
##$VisuCoreByteOrder=littleEndian
##$VisuFGOrderDescDim=1
##$VisuFGOrderDesc=( 1 )
({slices}, <FG_SLICE>, <>, 0, 2)
##$VisuGroupDepVals=( 2 )
(<VisuCoreOrientation>, 0) (<VisuCorePosition>, 0)
##$VisuSubjectName=( 65 )
<{label}>
{subject_type}##$VisuSubjectPosition={position}
##END=
"""
FDF_HEADER = """\
#!/usr/local/fdf/startup
float  rank = 2;
char  *spatial_rank = "2dfov";
char  *storage = "float";
float  bits = 32;
char  *type = "absval";
float  matrix[] = {{{size}}};
char  *abscissa[] = {{"cm", "cm"}};
float  span[] = {{{span}}};
float  location[] = {{0, 0, 0}};
float  roi[] = {{{span}, {thickness}}};
float  orientation[] = {{{orientation}}};
char  *studyid = "{label}";
{position}int    bigendian = 0;
\f
"""
PLANE_SIZE = np.array(VOXELS.shape[:0:-1])
PLANE_EXTENT_MM = PLANE_SIZE * SPACING[:0:-1]


def _joined(numbers: object, separator: str = " ") -> str:
    return separator.join(f"{number + 0:g}" for number in np.ravel(np.asarray(numbers)))


def write_bruker(
    path: Path,
    label: str,
    version: str,
    cosines: Sequence[float],
    step: Sequence[float],
    position: str,
    subject_type: str | None = None,
) -> None:
    """A scan's folder. brukerapi writes only what it has read, so it starts from a draft."""
    slices = len(VOXELS)
    text = VISU_PARS.format(
        visu_version=1 if version.startswith("5") else 3,
        version=version,
        slices=slices,
        size=_joined(PLANE_SIZE),
        extent=_joined(PLANE_EXTENT_MM),
        thickness=_joined(np.linalg.norm(step)),
        orientations=" \n".join([_joined(cosines)] * slices),
        positions=_joined(np.outer(range(slices), step)),
        offsets=_joined([0] * slices),
        slopes=_joined([1] * slices),
        label=label,
        subject_type=f"##$VisuSubjectType={subject_type}\n" if subject_type else "",
        position=position,
    )
    (path / "pdata/1").mkdir(parents=True)
    with tempfile.TemporaryDirectory() as draft:
        Path(draft, "visu_pars").write_text(text)
        Path(draft, "2dseq").write_bytes(VOXELS.tobytes())
        Dataset(Path(draft, "2dseq")).write(path / "pdata/1/2dseq")


def write_fdf(
    path: Path, label: str, cosines: Sequence[float], position: Sequence[str] = ()
) -> None:
    header = FDF_HEADER.format(
        size=_joined(PLANE_SIZE, ", "),
        span=_joined(PLANE_EXTENT_MM / 10, ", "),
        thickness=SPACING[0] / 10,
        orientation=_joined(cosines, ", "),
        label=label,
        position="".join(f'char  *position{n} = "{one}";\n' for n, one in enumerate(position, 1)),
    )
    padding = "\n" * (-(len(header) + 1) % 8)
    path.write_bytes(f"{header}{padding}\0".encode() + VOXELS[0].astype("<f4").tobytes())


def write_svs(path: Path, label: str) -> None:
    picture = np.resize(VOXELS.astype(np.uint8), (32, 48, 3))
    description = f"Aperio Image Library\r\n{label}|AppMag = 20|MPP = 0.5"
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(picture, tile=(16, 16), description=description, metadata=None)
        tiff.write(picture[::4, ::4], description=description, metadata=None)
