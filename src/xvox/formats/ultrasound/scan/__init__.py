"""Iconeus SCAN, versions 1 and 2."""
