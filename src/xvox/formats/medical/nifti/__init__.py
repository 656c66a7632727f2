"""NIfTI-1 and NIfTI-2, with BIDS sidecars."""

# Other readers make these coordinates too, and can import the names without loading nibabel.
FRAME_DURATION = "frame_duration"
ASL_CONTEXT = "asl_context"
