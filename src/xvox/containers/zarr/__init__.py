"""Read and write Zarr arrays chunk by chunk. The zarr library handles their metadata."""
