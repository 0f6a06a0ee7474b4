"""Inspection of image files."""
