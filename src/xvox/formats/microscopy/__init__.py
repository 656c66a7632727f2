"""Microscopy formats."""
