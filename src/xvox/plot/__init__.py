"""Draw planes through a volume and its layers, without a GPU. This is ``da.vox.plot``."""
