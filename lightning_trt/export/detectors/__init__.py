"""Export torchvision's detectors as one graph, with fixed-shape pre- and post-processing.

The layers are called as torchvision calls them, so each quantization point keeps its trained amax.
This package imports torchvision only after a model has imported it.
"""
