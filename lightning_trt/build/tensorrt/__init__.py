"""The TensorRT backend: the builder, its startup check and the record of each engine."""
