"""Follows the sources, and keeps the review database and what is derived from it up to date."""
