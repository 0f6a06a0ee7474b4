"""The service: receives frames over ZeroMQ, and journals and publishes their results."""
