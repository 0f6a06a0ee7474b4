"""Metrics of a recipe against labels."""
