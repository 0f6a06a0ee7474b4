"""Assigns a class to each detected defect."""
