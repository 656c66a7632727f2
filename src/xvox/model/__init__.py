"""The VoxelData model: a DataArray whose index gives each voxel a world position."""
