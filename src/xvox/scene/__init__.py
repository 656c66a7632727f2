"""Describe what a picture shows: layers, colours, cameras and panels. It needs no GPU or GUI."""
