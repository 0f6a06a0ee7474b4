"""Finds repeaters, clusters and excursions among defects."""
