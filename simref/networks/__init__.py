"""All per-pixel computation, defined once as torch modules. Back ends run the modules or their ONNX exports."""
