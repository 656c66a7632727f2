"""Affines, grids, units and cameras on plain NumPy."""
