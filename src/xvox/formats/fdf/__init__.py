"""Varian FDF."""

from xvox.storage.location import Location

ENDINGS = (".fdf",)


def matches_file(location: Location, start: bytes) -> bool:
    return start.startswith(b"#!/usr/local/fdf/startup")


def matches_folder(location: Location) -> bool:
    return location.has("*.fdf")
