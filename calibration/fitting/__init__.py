"""Fitting thresholds and quality limits, and measuring sensitivity."""
