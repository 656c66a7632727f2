"""Read, write, check and repair OME-Zarr stores.

`group`, `transforms`, `multiscale` and `systems` parse the metadata for `reader`, `validation` and
`repair`. `provenance`, `omero` and `label_images` carry a store's contents over to `writer`.
"""
