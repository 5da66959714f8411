"""Export a module and its quantization state as Q/DQ ONNX that TensorRT runs efficiently."""
