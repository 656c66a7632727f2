"""The VoxelData model: a DataArray whose index knows where each voxel is."""
