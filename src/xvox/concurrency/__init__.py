"""Thread pools, cancellation and caches, all safe to use after a fork."""
