"""Serve an export with NVIDIA's Triton Inference Server."""
