"""Calibration and the algorithms that reduce quantization error, one per file."""
