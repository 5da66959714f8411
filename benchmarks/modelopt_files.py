"""Write ModelOpt's INT8 ONNX files, for `benchmarks.plans` to compile.

    python -m benchmarks.modelopt_files IMAGES SST2 DIRECTORY [NAME ...]

Run this in a separate environment with ModelOpt's `onnx` extra. It uses the ONNX quantizer with max
calibration and FP16 for the rest. Hugging Face models are exported with eager attention, which
that quantizer writes as a fused INT8 kernel.
"""

import tempfile

import torch
from modelopt.onnx.quantization import quantize
from torch.nn import functional as F

from benchmarks.pretrained import MODELS, parse_plan_arguments

BATCH_SIZE = 5


def concatenate_batches(tensors):
    """Pad `tensors` to the longest, concatenate, and truncate to a multiple of `BATCH_SIZE`."""
    max_length = max(x.shape[-1] for x in tensors)
    samples = torch.cat([F.pad(x, (0, max_length - x.shape[-1])) for x in tensors])
    return samples[: len(samples) // BATCH_SIZE * BATCH_SIZE]


def write_modelopt_file(task, path):
    for module in task.net.modules():
        if hasattr(module, "set_attn_implementation"):
            module.set_attn_implementation("eager")
    columns = zip(*(inputs for inputs, _ in task.calibration_batches), strict=True)
    inputs = {f"input_{index}": concatenate_batches(column) for index, column in enumerate(columns)}
    dynamic_axes = {
        name: {0: "batch", 1: "tokens"} if x.ndim == 2 else {0: "batch"}
        for name, x in inputs.items()
    }
    example_inputs = tuple(x[:BATCH_SIZE] for x in inputs.values())
    shapes = (
        f"{name}:{'x'.join(map(str, x.shape))}"
        for name, x in zip(inputs, example_inputs, strict=True)
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as directory:
        float_path = f"{directory}/float.onnx"
        torch.onnx.export(
            task.net,
            example_inputs,
            float_path,
            dynamo=False,
            opset_version=19,
            input_names=list(inputs),
            dynamic_axes=dynamic_axes,
        )
        quantize(
            float_path,
            "int8",
            calibration_data={name: x.numpy() for name, x in inputs.items()},
            calibration_method="max",
            calibration_shapes=",".join(shapes),
            calibration_eps=["cpu"],
            high_precision_dtype="fp16",
            output_path=str(path),
        )


if __name__ == "__main__":
    datasets, directories = parse_plan_arguments(__doc__)
    for name, directory in directories.items():
        write_modelopt_file(MODELS[name](datasets), directory / "modelopt.onnx")
