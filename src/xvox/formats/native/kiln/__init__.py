"""The sharded bricks of the Kiln viewer."""
