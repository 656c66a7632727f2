"""Threads, cancellation, caches and traffic counts, all of which survive a fork."""
