"""Formats made for the VoxelData model and for streaming to a renderer."""
