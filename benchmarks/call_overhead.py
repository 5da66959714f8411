"""Measure the per-call overhead of `load` over the backend, for small models at batch size 1.

    python -m benchmarks.call_overhead [--tensorrt]

With `--tensorrt`, on a GPU, measure complete calls with and without a CUDA graph instead.
"""

import argparse
import statistics
import tempfile
import timeit
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.common import print_header, print_row
from lightning_trt.artifact import export_store, minimal_models
from lightning_trt.artifact.manifest import NON_FINITE, Manifest
from lightning_trt.build import openvino
from lightning_trt.build.selection import select_backend
from lightning_trt.pipeline.loading import load
from lightning_trt.runtime import onnxruntime, packages

MODELS = {
    "1 input, 1 output": "(float[n, 64] x) => (float[n, 64] y) { m = MatMul(x, w)  y = Relu(m) }",
    "3 inputs, 2 outputs": """(float[n, 64] x, float[n, 64] mask, int64[n] ids)
        => (float[n, 64] y, float[n, 64] z) { m = MatMul(x, w) y = Mul(m, mask) z = Gather(w, ids) }
    """,
}
CALLS_PER_ROUND = 200
ROUND_COUNT = 100


def write_export(directory, onnx_text, backend):
    """Write an export with a shape condition and finiteness checks. Return its path and inputs."""
    proto = minimal_models.parse_model(onnx_text, w=np.ones((64, 64), "float32"))
    path, partition = minimal_models.save_model(
        directory / "work", proto, conditions=("n % 3 != 0",)
    )
    specs = tuple(replace(spec, rejects=NON_FINITE) for spec in partition.inputs)
    partition = replace(partition, inputs=specs)
    files = {partition.onnx_name: path}
    if backend.on_gpu:
        files |= backend.build(path, partition).files
    export_store.publish_export(directory / "export", Manifest("", (partition,)), files)
    return directory / "export", {spec.name: np.ones(spec.min, spec.dtype) for spec in specs}


def make_direct_call(backend_name, path, inputs):
    """Return a direct call of the backend, with `inputs` already in its fastest input type."""
    if backend_name == "onnxruntime":
        return partial(onnxruntime.create_session(path).run, None, inputs)
    ov = packages.import_package("openvino")
    model = openvino.get_shared_core().compile_model(path, "CPU", openvino.SETTINGS)
    tensors = {name: ov.Tensor(array) for name, array in inputs.items()}
    return partial(model.create_infer_request().infer, tensors)


def measure_microseconds(*calls):
    """Return the median time of each of `calls`, interleaved so that system load affects all."""
    rounds = [
        [timeit.timeit(call, number=CALLS_PER_ROUND) for call in calls] for _ in range(ROUND_COUNT)
    ]
    return [statistics.median(times) / CALLS_PER_ROUND * 1e6 for times in zip(*rounds, strict=True)]


def run_cpu_benchmark(directory):
    print_header("Model", "Backend", "Backend's call, µs", "Added with NumPy", "Added with torch")
    for title, onnx_text in MODELS.items():
        for backend_name in ("onnxruntime", "openvino"):
            backend = select_backend(backend_name, use_cuda=False)
            export_directory, inputs = write_export(directory, onnx_text, backend)
            model = load(export_directory, backend_name)
            direct_time, *total_times = measure_microseconds(
                make_direct_call(backend_name, export_directory / "model.onnx", inputs),
                partial(model, *inputs.values()),
                partial(model, *map(torch.from_numpy, inputs.values())),
            )
            overheads = (f"{total_time - direct_time:.1f}" for total_time in total_times)
            print_row(title, backend_name, f"{direct_time:.1f}", *overheads)


def run_tensorrt_benchmark(directory):
    print_header("Model", "NumPy call, µs", "With a CUDA graph", device="cuda")
    for title, onnx_text in MODELS.items():
        backend = select_backend("tensorrt", use_cuda=True)
        export_directory, inputs = write_export(directory, onnx_text, backend)
        models = (load(export_directory, "tensorrt", cuda_graph=flag) for flag in (False, True))
        times = measure_microseconds(*(partial(model, **inputs) for model in models))
        print_row(title, *(f"{time:.1f}" for time in times))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensorrt", action="store_true")
    run_benchmark = run_tensorrt_benchmark if parser.parse_args().tensorrt else run_cpu_benchmark
    with tempfile.TemporaryDirectory() as directory:
        run_benchmark(Path(directory))
