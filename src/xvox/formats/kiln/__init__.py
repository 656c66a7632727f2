"""The sharded bricks of the Kiln volume renderer."""
