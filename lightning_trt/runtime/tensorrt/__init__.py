"""TensorRT 10, 11 and RTX, and the CUDA memory that their engines run on."""
