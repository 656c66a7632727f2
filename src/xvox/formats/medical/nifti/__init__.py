"""NIfTI-1 and NIfTI-2, with BIDS sidecars."""
