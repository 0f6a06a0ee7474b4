"""Reads, converts and writes KLARF files, and keeps the records and columns that simref does not interpret."""
