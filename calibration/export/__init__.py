"""Writing a recipe's graphs, weights, probes and manifest."""
