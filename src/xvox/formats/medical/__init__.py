"""Formats of clinical and preclinical scanners."""
