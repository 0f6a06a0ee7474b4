"""Builds a recipe from clean frames. Requires the `calibrate` extra."""
