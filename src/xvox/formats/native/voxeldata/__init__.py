"""The ``voxeldata`` format, which stores a VoxelData array in Zarr as xarray does."""
