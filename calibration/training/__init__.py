"""Training the networks and building the memory bank."""
