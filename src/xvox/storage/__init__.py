"""Bytes from local and remote places, and writes that cannot half succeed."""
