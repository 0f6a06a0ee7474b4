"""Builds TensorRT engines from ONNX graphs, and caches them. It is independent of frames and recipes."""
