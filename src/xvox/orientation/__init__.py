"""The anatomical terms of OME-Zarr RFC-4, the rules that check them, and the resulting report."""
