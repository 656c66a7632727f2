"""Read DICOM files and folders.

`header` describes each file as a list of planes, and `series` groups the planes into images. Then
`stack` places the slices, and `volumes` arranges the other dimensions. `reader` runs these steps.
"""
