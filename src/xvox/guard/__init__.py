"""Check an image against what a script expects, its labels, and the voxels of another image."""
