"""A conformance suite for OME-Zarr RFC-4 that tests any tool. It imports nothing of xvox."""
