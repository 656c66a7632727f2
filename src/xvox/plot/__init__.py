"""Draw three planes through a point, without a GPU."""
