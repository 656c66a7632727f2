"""Synthetic SCAN, EchoFrame, AUTC and ConfUSIus files, written with h5py, struct and xarray."""

import struct

import h5py
import numpy as np
import xarray as xr

# From the vendor's (X, Y, Z) in metres to (z, y, x) in mm; and from (k, j, i) to its voxel.
TO_WORLD = np.array([[0, 1e3, 0, 0], [0, 0, -1e3, 0], [1e3, 0, 0, 0], [0, 0, 0, 1]])
TO_VOXEL = np.array([[0, 0, 1, 1], [1, 0, 0, 1], [0, 1, 0, 1], [0, 0, 0, 1.0]])
VOXELS_TO_PROBE = np.array(
    [[1e-4, 0, 0, -3e-4], [0, 4e-4, 0, -8e-4], [0, 0, -5e-5, -1e-3], [0, 0, 0, 1]]
)
STEPS, NEAR_MM, WINDOW = (1e-4, 4e-4, 5e-5), 1.5, 0.25


def write_hdf5(path, fields, **options):
    """A field that is None is left out."""
    with h5py.File(path, "w", **options) as top:
        for name, value in fields.items():
            if isinstance(value, str | bytes):
                top.create_dataset(name, data=[[value]], dtype=h5py.string_dtype())
            elif value is not None:
                top[name] = np.atleast_2d(value)
    return path


def scan1_fields(values, mode, probe_to_lab=None, blocks=1):
    """``values`` is (time, pose, k, j, i)."""
    count, poses, k, j, i = values.shape
    data = values.reshape(count // blocks, blocks, poses, k, j, i).transpose(0, 2, 1, 4, 3, 5)
    shapes = {"2Dscan": (count,), "4DscanRCA": (count,), "3Dscan": (poses, 1), "3DscanRCA": ()}
    sizes = {"sizeX": i, "sizeY": k, "sizeZ": j, "npose": poses}
    sizes |= {"nscanRepeat": count // blocks, "nblockRepeat": blocks}
    return {
        "Data": data.reshape(*shapes.get(mode, data.shape[:3]), j, k, i),
        "acqMetaData/acquisitionMode": mode,
        **{f"acqMetaData/imgDim/{name}": float(size) for name, size in sizes.items()},
        "acqMetaData/voxDim/dt": WINDOW,
        "acqMetaData/voxelsToProbe": VOXELS_TO_PROBE,
        "acqMetaData/probeToLab": np.eye(4) if probe_to_lab is None else probe_to_lab,
        "acqMetaData/time": 10 + 0.5 * np.arange(count * poses),
        "scanMetaData/Scan_tag": "run é",
        "scanMetaData/Date": "2024-03-05 10:20:30",
    }


def scan2_bytes(values, mode=2, poses=None, times=None, filters=None, window=WINDOW, probe=0):
    """``values`` is (dim6, time, pose, k, j, i). A pose is a translation and three angles."""
    depth, count, npose, k, j, i = values.shape
    poses = np.zeros((npose, 6)) if poses is None else np.asarray(poses, "<f8")
    if times is None:
        times = 10 + 0.5 * np.arange(count * npose * k)
    filters = filters or [(1, bytes(20))] * depth

    def texts(*words, size="I"):
        return b"".join(struct.pack(f"<{size}", len(w.encode())) + w.encode() for w in words)

    rest = b"".join(
        [
            struct.pack(f"<{depth}I", *(intent for intent, _ in filters)),
            *(record for _, record in filters),
            struct.pack("<6d", *STEPS, WINDOW, 0, 0),
            np.asarray(times, "<f8").tobytes() + bytes(4 * np.size(times)),
            poses[:, :3].tobytes() + poses[:, 3:].tobytes(),
            struct.pack("<4xI4xI5dH", mode, probe, 15.6, 0.11, 1.5, 8, 0, 128),
            texts("12", "probe", size="H"),
            struct.pack("<5d8xI2d", NEAR_MM, 9, 15.6, 5500, 62.5, 2, -1, 1),
            struct.pack("<I56xd4xdI24x?xd", 2, 25, 0, 3, False, window),
            texts("seq", "project", "", "mouse", "day", "Mouse"),
            struct.pack("<IqQ", 1, 0, 8) + texts("café") + struct.pack("<If", 1, 25),
            texts("", "run é", "", "", "", "", b"SN1".hex(), "plain"),
            struct.pack("<qIIf3I", 86400, 0, 1, 0.5, 2, 1, 0),
        ]
    )
    payload = values.astype("<f8").transpose(0, 2, 1, 4, 3, 5).tobytes()
    fixed = (b"scan", 140 + len(rest), len(payload), i, k, j, count, npose, depth)
    return struct.pack("<4s28x2Q44x6Q", *fixed) + rest + payload


def echoframe_fields(depth, width, repeats):
    return {
        "ReconSpec/zAxis": 1 + 0.05 * np.arange(depth),
        "ReconSpec/xAxis": -2 + 0.1 * np.arange(width),
        "ReconSpec/cropBF": np.uint8(0),
        "ReconSpec/croppingROI": [0, depth - 1, 0, width - 1],
        "ReceiveSpec/nRepeats": np.int32(repeats),
        "ReceiveSpec/transmitReceiveTimeMus": 250.0,
        "TransmitSpec/steer": [-3.0, 3.0],
        "PDISpec/ensembleSize": 4,
        "PDISpec/shiftSize": 2,
        "PDISpec/cropPDI": np.uint8(0),
    }


def write_parameters(folder, fields):
    folder.mkdir(exist_ok=True)
    return write_hdf5(folder / "ScanParameters.mat", fields, userblock_size=512)


def stream_bytes(values, per_buffer, version=1, padding=0):
    """``values`` is (time, j, i)."""
    buffers = values.transpose(0, 2, 1).reshape(len(values) // per_buffer, -1)
    code = ["int16", "float32", "complex64", "float64", "complex128"].index(values.dtype) + 1
    header = [version, 64, *buffers.shape, padding, code * version, 0, 0]
    return struct.pack("<8Q", *header) + b"".join(b.tobytes() + b"\xff" * padding for b in buffers)


def autc_record(number, frames):
    """``frames`` is (time, j, i)."""
    count, depth, width = frames.shape
    header = struct.pack("<10i", number, frames.size, depth, width, count, 0, 0, 0, 0, 0)
    return header + frames.astype("<c8").T.tobytes()


def write_store(path, values, dims, attrs, coords=None, name="pwd", **options):
    """As ConfUSIus saves an array."""
    array = xr.DataArray(values, dims=dims, attrs=attrs, name=name)
    labels = {dim: np.arange(array.sizes[dim]) for dim in "kji"}
    array.assign_coords(labels | (coords or {})).to_zarr(
        path, **({"consolidated": False} | options)
    )
    return path


def _scan1(path, values, matrix):
    fields = scan1_fields(values[None, None], "3DscanRCA")
    fields["acqMetaData/voxelsToProbe"] = np.linalg.inv(TO_WORLD) @ matrix @ np.linalg.inv(TO_VOXEL)
    return write_hdf5(path, fields)


def _store(path, values, matrix):
    import warnings

    with warnings.catch_warnings(action="ignore"):  # that consolidated metadata is not yet standard
        attrs = {"voxel_to_world": matrix.tolist()}
        return write_store(path, values, tuple("kji"), attrs, consolidated=True)


# These hold the values and the matrix, but no anatomy. The other formats hold no uint16 volume.
CONTRACT = {"one.scan": _scan1, "confusius.zarr": _store}
