"""Compare the memory traffic of compiled plans at batch size 32 with FP16's and ModelOpt's.

    python -m benchmarks.plans IMAGES SST2 DIRECTORY [NAME ...]

IMAGES, SST2 and NAME are as in `benchmarks.accuracy`. DIRECTORY caches each model's files, which
are written only if they are missing. `benchmarks.modelopt_files` writes ModelOpt's files.

Traffic is the bytes read and written by the kernels of TensorRT-RTX's plan for SM 8.9, excluding
constants. Our file gets the lowerings of `lightning-trt build --backend tensorrt_rtx`; ModelOpt's
gets none. The error is the mean squared error over the output variance, on the test samples.
"""

import copy
import json
from dataclasses import replace

import onnx
import torch
from torch.nn import functional as F

from benchmarks.accuracy import OutputCollector
from benchmarks.common import print_header, print_row, suppress_stdout
from benchmarks.pretrained import MODELS, parse_plan_arguments
from benchmarks.trainers import make_loader, make_trainer
from lightning_trt import QATCallback, TRTExportCallback
from lightning_trt.artifact import minimal_models, nodes
from lightning_trt.build import traffic
from lightning_trt.build.baseline import RTX_BASELINE_LOWERINGS
from lightning_trt.calibration.cost_model import CostModel, trace_flows
from lightning_trt.lowering import RTX_LOWERINGS
from lightning_trt.report.contents import find_float_islands
from lightning_trt.report.explanation import explain_file
from lightning_trt.runtime import onnxruntime

BATCH_SIZE = 32
TOKEN_COUNT = 128
ERROR_SAMPLE_COUNT = 64


def make_full_batch(task):
    """Return the first calibration inputs, repeated to `BATCH_SIZE` and padded to `TOKEN_COUNT`."""
    inputs = (x[torch.arange(BATCH_SIZE) % len(x)] for x in task.calibration_batches[0][0])
    return tuple(F.pad(x, (0, TOKEN_COUNT - x.shape[1])) if x.ndim == 2 else x for x in inputs)


def write_our_files(task, directory):
    model = OutputCollector(copy.deepcopy(task.net))
    qat = QATCallback()
    export = TRTExportCallback(directory / "ours", baseline=False)
    trainer = make_trainer(qat, export)
    qat.calibrate(trainer, model, make_loader(task.calibration_batches))
    qat.save_ranges(directory / "ranges.json")
    trainer.test(model, make_loader(task.test_batches[:1]), verbose=False)


def estimate_traffic(task, ranges_path, inputs):
    """Return the cost model's traffic estimate for our plan, in bytes."""
    qat = QATCallback(ranges=ranges_path)
    batch = tuple(x[:2] for x in inputs), torch.zeros(2)
    qat.calibrate(make_trainer(qat), OutputCollector(task.net), make_loader([batch]))
    controller = qat.controller
    flows = trace_flows(controller.modules, controller.samples.training_calls)
    return CostModel(controller.run_state.state, flows).estimate_rtx_traffic()


def compile_plan(path, inputs, lowerings):
    """Return the traffic in bytes, and the kernels."""
    partition = minimal_models.describe_partition(onnx.load(path, load_external_data=False))
    specs = (
        replace(spec, opt=tuple(x.shape)) for spec, x in zip(partition.inputs, inputs, strict=True)
    )
    layers = traffic.compile_pinned_layers(path, replace(partition, inputs=tuple(specs)), lowerings)
    kernels = [layer for layer in layers if layer.traffic_bytes]
    return traffic.sum_traffic_bytes(layers), kernels


@torch.no_grad()
def measure_error(task, path):
    session = onnxruntime.create_session(path)
    input_names = [value.name for value in session.get_inputs()]
    actual = []
    expected = []
    for inputs, _ in task.test_batches:
        input_feed = {name: x.numpy() for name, x in zip(input_names, inputs, strict=True)}
        actual.append(torch.from_numpy(session.run(None, input_feed)[0]))
        expected.append(task.net(*inputs))
        if sum(map(len, actual)) >= ERROR_SAMPLE_COUNT:
            break
    actual, expected = map(torch.cat, (actual, expected))
    return float((actual - expected).square().mean() / expected.var(0).mean())


def count_unfused_operators(graph):
    """Count the smoothing, shift and token-scale operators that precede a QuantizeLinear node."""
    unfused_nodes = set()
    for quantizer in (node for node in graph if node.op_type == nodes.Q):
        node = nodes.get_producer(quantizer.inputs[0])
        while node is not None and is_transform(node):
            unfused_nodes.add(node)
            node = nodes.get_producer(node.inputs[0])
    return len(unfused_nodes)


def is_transform(node):
    if node.op_type == "Div":
        max_node = nodes.get_producer(node.inputs[1], through=("Max",))
        return max_node is not None and max_node.op_type == "ReduceMax"
    if node.op_type not in ("Mul", "Add") or nodes.get_constant(node.inputs[1]) is None:
        return False
    # A layer's output scales and bias are fused into its kernel.
    producer = nodes.get_producer(node.inputs[0])
    return producer is None or not (
        producer.op_type in nodes.WEIGHTED_OPS or is_channel_ratio(producer)
    )


def is_channel_ratio(node):
    producer = nodes.get_producer(node.inputs[0]) if node.op_type == "Mul" else None
    return producer is not None and producer.op_type in nodes.WEIGHTED_OPS


def describe_file(task, path, inputs, lowerings):
    """Return a file's traffic in bytes, and its table cells."""
    traffic_bytes, kernels = compile_plan(path, inputs, lowerings)
    graph = nodes.load_model(path).graph
    return traffic_bytes, (
        f"{traffic_bytes / 1e6:,.0f} ({len(kernels)})",
        f"{measure_error(task, path):.2g}",
        len(find_float_islands(graph, explain_file(path))),
        count_unfused_operators(graph),
    )


def compare_plans(name, task, directory):
    inputs = make_full_batch(task)
    path = directory / "ours/model.onnx"
    with suppress_stdout():
        if not path.exists():
            write_our_files(task, directory)
        estimated_bytes = estimate_traffic(task, directory / "ranges.json", inputs)
    baseline_bytes, baseline_kernels = compile_plan(path, inputs, RTX_BASELINE_LOWERINGS)
    our_bytes, our_cells = describe_file(task, path, inputs, RTX_LOWERINGS)
    modelopt_cells = [""] * len(our_cells)
    if (modelopt_path := directory / "modelopt.onnx").exists():
        modelopt_cells = describe_file(task, modelopt_path, inputs, ())[1]
    layers = json.loads((directory / "ours/report.json").read_text())["layers"]
    quantized_macs = sum(layer["macs"] for layer in layers if layer["planned"] != "float")
    print_row(
        name,
        f"{baseline_bytes / 1e6:,.0f} ({len(baseline_kernels)})",
        our_cells[0],
        modelopt_cells[0],
        *map("{} / {}".format, our_cells[1:], modelopt_cells[1:]),
        f"{quantized_macs / sum(layer['macs'] for layer in layers):.0%}",
        f"{estimated_bytes / our_bytes - 1:+.0%}",
    )


if __name__ == "__main__":
    datasets, directories = parse_plan_arguments(__doc__)
    print_header(
        *("Model", "FP16, MB (kernels)", "Ours", "ModelOpt", "Error, ours / ModelOpt"),
        *("Float islands", "Unfused operators", "Our INT8 work", "Cost model's error"),
    )
    for name, directory in directories.items():
        compare_plans(name, MODELS[name](datasets), directory)
