"""A VoxelData array in a Zarr store, laid out as xarray does."""
