"""Draw three planes through a point, without a GPU. This is ``da.vox.plot``."""
