"""Turn stored bytes into arrays: raw, compressed, HDF5, TIFF and Zarr. No geometry here."""
