"""Selects the recipe for a frame that names none."""
