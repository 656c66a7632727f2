"""TIFF files, written by tifffile."""

CONTRACT = {}
NO_ANATOMY = set()
