"""The wire format, ZeroMQ endpoints and CURVE keys."""
