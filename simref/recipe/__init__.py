"""The stored model: its manifest, graphs and thresholds."""
