"""Which bricks a view needs, and where their voxels come from."""
