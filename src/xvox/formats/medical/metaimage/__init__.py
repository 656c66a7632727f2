"""MetaImage, the .mha and .mhd files of ITK."""
