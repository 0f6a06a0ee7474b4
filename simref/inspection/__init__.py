"""The inspection pipeline, from a frame to its result."""
