"""Decompose the operators that TensorRT or ONNX lacks into supported ones, during tracing."""
