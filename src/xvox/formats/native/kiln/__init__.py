"""The ``bricks`` format, which the Kiln viewer streams."""
