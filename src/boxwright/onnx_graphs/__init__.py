"""Rewriting ONNX graphs. Needs the `onnx` package, but not PyTorch."""
