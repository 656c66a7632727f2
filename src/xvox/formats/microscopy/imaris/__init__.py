"""The HDF5 files of Imaris 5.5 and later."""
