"""Operations on VoxelData arrays."""
