"""Minimal ONNX models and exports, written in ONNX's text syntax."""

import numpy as np
import onnx
import onnx_ir as ir

from lightning_trt.artifact import export_store, minimal_models
from lightning_trt.artifact.manifest import Manifest

make_partition = minimal_models.describe_partition
save_model = minimal_models.save_model


def make_model(text, opset=20, **initializers):
    """Parse `text`, which starts at the graph signature and may use the domain `custom`."""
    proto = minimal_models.parse_model(text, opset, **initializers)
    if "custom." in text:
        proto.opset_import.add(domain="custom", version=1)
    return proto


def to_ir(proto):
    return ir.from_proto(onnx.shape_inference.infer_shapes(proto))


def make_quantizer_parameters(dtype="float16", channels=32, kernel=3):
    """Return the initializers of a quantized convolution.

    `s` and `z` are the input's scale and zero point. `w`, `ws` and `wz` are the INT8 weight, its
    scales and its zero points.
    """
    generator = np.random.default_rng(0)
    return {
        "s": np.array(1 / 32, dtype),
        "z": np.int8(0),
        "w": generator.integers(-127, 128, (channels, channels, kernel, kernel), dtype=np.int8),
        "ws": generator.uniform(5e-4, 1e-3, channels).astype(dtype),
        "wz": np.zeros(channels, np.int8),
    }


def make_block(**initializer_overrides):
    """Return a residual block as the exporter writes it: INT8 weights, other operators in FP16."""
    text = """(float[batch, 32, 8, 8] x) => (float[batch, 32, 8, 8] y) {
        ["/Cast_0"] half = Cast<to = 10>(x)
        ["net/QuantizeLinear_0"] q = QuantizeLinear(half, s, z)
        ["net/DequantizeLinear_0"] d = DequantizeLinear(q, s, z)
        ["net.conv/DequantizeLinear_0"] weight = DequantizeLinear<axis = 0>(w, ws, wz)
        ["net.conv/Conv_0"] c = Conv<pads = [1, 1, 1, 1]>(d, weight)
        ["net/Add_0"] sum = Add(c, d)
        ["net.act/Relu_0"] r = Relu(sum)
        ["/Cast_1"] y = Cast<to = 1>(r)
    }"""
    return make_model(text, **make_quantizer_parameters() | initializer_overrides)


def compute_block_output(x):
    """Compute the output of the model of `make_block` with NumPy."""
    parameters = make_quantizer_parameters()
    scale = np.float32(parameters["s"])
    dequantized = np.clip(np.rint(x.astype("float16") / scale), -128, 127) * scale
    padded = np.pad(dequantized, [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(2, 3))
    weight = parameters["w"] * parameters["ws"].astype("float32")[:, None, None, None]
    convolved = np.einsum("nchwij,ocij->nohw", windows, weight, optimize=True)
    return np.maximum(convolved + dequantized, 0)


def publish_export(directory, *saved_models, backend=None, **manifest_fields):
    """Publish the results of `save_model` in `directory`, with the engines of `backend`, if any."""
    files = {}
    plugins = manifest_fields.get("plugins", ())
    for path, partition in saved_models:
        files |= export_store.list_onnx_files(path)
        if backend is not None:
            files |= backend.build(path, partition, plugins=plugins).files
    partitions = tuple(partition for _, partition in saved_models)
    export_store.publish_export(
        directory, Manifest("weights", partitions, **manifest_fields), files
    )
    return directory
