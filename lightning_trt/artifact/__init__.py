"""The export directory: its manifest, atomic writes and ONNX checks. Does not import torch."""
