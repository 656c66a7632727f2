"""Describe what a picture shows: layers, colours, cameras and panels. No GUI here."""
