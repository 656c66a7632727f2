"""Zarr arrays, chunk by chunk. zarr itself reads and writes their metadata."""
