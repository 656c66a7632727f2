"""TIFF: OME-TIFF, ImageJ hyperstacks, plain stacks and folders of planes."""
