"""Detection operators with fixed shapes. They run in PyTorch, and export with no plugin."""

from lightning_trt.ops.sampling import roi_align
from lightning_trt.ops.suppression import Detections, nms

__all__ = ["Detections", "nms", "roi_align"]
