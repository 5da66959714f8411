"""Compile ONNX files into engines, and open them. Does not import torch."""
