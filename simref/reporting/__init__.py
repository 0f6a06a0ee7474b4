"""HTML, CSV and KLARF output."""
