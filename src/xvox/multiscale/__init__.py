"""Chunked voxel sources, the dask array that wraps them, and pyramids. No xarray here."""
