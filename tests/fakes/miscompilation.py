"""In-place edits of an ONNX model that simulate a faulty compiler, for `FakeGpu.miscompile`."""

import numpy as np
import onnx
from onnx import numpy_helper


def reverse_channels(model):
    """Reverse the output channels of the middle INT8 weight, if there is one."""
    weights = [
        tensor
        for tensor in model.graph.initializer
        if tensor.data_type == tensor.INT8 and len(tensor.dims) > 1
    ]
    if weights:
        weight = weights[len(weights) // 2]
        reversed_values = numpy_helper.to_array(weight)[::-1].copy()
        weight.CopyFrom(numpy_helper.from_array(reversed_values, weight.name))


def accumulate_in_fp16(model):
    """Make each INT8 MatMul with FP16 scales store its unscaled sums in FP16, then scale them."""
    initializers = {
        tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer
    }
    scale_names = {
        node.output[0]: node.input[1]
        for node in model.graph.node
        if node.op_type == "DequantizeLinear"
    }
    for index, node in reversed(list(enumerate(model.graph.node))):
        if node.op_type != "MatMul" or not set(node.input) <= scale_names.keys():
            continue
        y = node.output[0]
        node.output[0] = f"{y}/product"
        scale = np.multiply(*(initializers[scale_names[name]] for name in node.input))
        model.graph.initializer.append(numpy_helper.from_array(scale, f"{y}/scale"))
        new_nodes = [
            onnx.helper.make_node("Div", [f"{y}/product", f"{y}/scale"], [f"{y}/sums"]),
            onnx.helper.make_node("Mul", [f"{y}/sums", f"{y}/scale"], [y]),
        ]
        for offset, new_node in enumerate(new_nodes, 1):
            model.graph.node.insert(index + offset, new_node)
