"""The journal: the daemon's persistent store of results."""
