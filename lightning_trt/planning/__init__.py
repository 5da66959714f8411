"""Choose the quantization points of a dataflow, and their formats."""
