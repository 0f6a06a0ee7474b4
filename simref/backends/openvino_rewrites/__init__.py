"""Rewrites a recipe's graphs, when they are loaded, into equivalent ones that OpenVINO's CPU kernels run faster."""
