"""Compare ONNX files and engines with the simulation and with stored reference outputs."""
