"""Classify frames that stay in device memory, with pycuda and without torch.

    python examples/pycuda_frames.py EXPORT_DIRECTORY

It needs a GPU, TensorRT, the `pycuda` extra, and the export of an image classifier, such as that of
`quickstart.py`. Random frames stand in for those of a camera.
"""

import sys

import numpy as np
import pycuda.autoprimaryctx  # noqa: F401  Unlike `autoinit`, it shares the engine's CUDA context.
from pycuda import gpuarray

import lightning_trt

model = lightning_trt.load(sys.argv[1])
frame_shape = (1, *model.manifest.parts[0].inputs[0].opt[1:])
generator = np.random.default_rng(0)

for frame_index in range(5):
    frame = gpuarray.to_gpu(generator.integers(0, 256, frame_shape, dtype=np.uint8))
    output = model(frame.astype(np.float32) * np.float32(1 / 255))
    # A view of the output's memory, which `base` keeps allocated.
    logits = gpuarray.GPUArray(output.shape, output.dtype, gpudata=output.address, base=output)
    print(f"Frame {frame_index} is class {logits.get().argmax()}")
