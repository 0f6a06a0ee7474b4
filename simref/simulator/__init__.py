"""The SEM simulator."""
