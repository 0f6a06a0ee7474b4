"""Image quality checks: whether a frame can be inspected."""
