"""Formats of functional ultrasound."""
