"""Analyze files, written by nibabel."""

import nibabel
import numpy as np

from support.volumes import swap_order


def write_analyze(path, values, sizes=(1.25, 0.5, 2.0), endianness="<", **fields):
    """A pair without a .mat file. ``values`` is in C order; ``sizes`` are those of i, j and k."""
    header = nibabel.Spm2AnalyzeHeader(endianness=endianness)
    header.set_data_dtype(values.dtype)
    header.set_data_shape(values.shape[::-1])
    header["pixdim"][1:4] = sizes
    path.with_suffix(".img").write_bytes(values.astype(header.get_data_dtype()).tobytes())
    for name, value in fields.items():
        header[name] = value
    path.with_suffix(".hdr").write_bytes(header.binaryblock)
    return path


def write_spm(path, values, matrix):
    """With SPM's .mat file."""
    nibabel.Spm2AnalyzeImage(values.T, swap_order(matrix)).to_filename(path)
    return path


def write_spm_uint16(path, values, matrix):
    """Analyze has no uint16, so NIfTI's code stands for it."""
    write_spm(path, values.view(np.int16), matrix)
    header = nibabel.Spm2AnalyzeHeader(path.with_suffix(".hdr").read_bytes())
    header["datatype"] = 512
    path.with_suffix(".hdr").write_bytes(header.binaryblock)
    return path


CONTRACT = {"analyze.hdr": write_spm_uint16}
