"""MINC 1 (netCDF) and MINC 2 (HDF5)."""
