"""Measure the latency of exported files on OpenVINO's INT8 kernels or TensorRT, at one batch size.

    python -m benchmarks.latency [NAME ...] [--modelopt] [--backend auto] [--batch-size 1]

Measurements are interleaved, so that system load affects all files equally. The float baseline is
FP16 on TensorRT and FP32 on OpenVINO. Our file is measured twice, to show the measurement noise.
"""

import copy
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch
import torchvision

from benchmarks.common import make_parser, print_header, print_row, select_models, suppress_stdout
from benchmarks.trainers import Classifier, make_loader, make_trainer
from benchmarks.training_cost import quantize_with_modelopt
from lightning_trt import QATCallback, TRTExportCallback
from lightning_trt.artifact import export_store
from lightning_trt.build.selection import select_backend
from tests.models import UNet, Yolo

# Each value is `(make_model, image_size)`.
MODELS = {
    "ResNet-18": (torchvision.models.resnet18, 224),
    "MobileNetV2": (torchvision.models.mobilenet_v2, 224),
    "UNet": (UNet, 128),
    "YOLO-style": (lambda: Yolo(32), 256),
    "SqueezeNet": (torchvision.models.squeezenet1_1, 224),
    "GoogLeNet": (lambda: torchvision.models.googlenet(aux_logits=False, init_weights=False), 224),
    "RegNetY-400MF": (torchvision.models.regnet_y_400mf, 224),
    "MNASNet": (torchvision.models.mnasnet1_0, 224),
    "ResNet-50": (torchvision.models.resnet50, 224),
}


def export_model(net, calibration_images, inputs, directory, *qat_callbacks):
    """Export `net` to `directory`, and return the ONNX path and the partition."""
    export = TRTExportCallback(directory, "onnxruntime", example_input=inputs)
    task = Classifier(net)
    trainer = make_trainer(*qat_callbacks, export)
    for qat in qat_callbacks:
        qat.calibrate(trainer, task, make_loader([(calibration_images,)]))
    export.export(trainer, task)
    return export.onnx_path, export_store.read_manifest(directory).partitions[0]


def export_variants(make_model, image_size, batch_size, directory, use_modelopt):
    """Return `(onnx_path, partition)` by variant name, and an input batch."""
    torch.manual_seed(0)
    net = make_model()
    images = torch.randn(8, 3, image_size, image_size)
    with torch.no_grad():
        # Make the running statistics match the data, as in a trained model.
        torch.optim.swa_utils.update_bn([images], net)
    net.eval()
    inputs = images[torch.arange(batch_size) % len(images)]
    exports = {
        "Float": export_model(net, images, inputs, directory / "float"),
        "Ours": export_model(net, images, inputs, directory / "ours", QATCallback()),
    }
    if use_modelopt:
        _, partition = exports["Float"]
        path = directory / "modelopt.onnx"
        torch.onnx.export(
            quantize_with_modelopt(copy.deepcopy(net), images),
            (images[:1],),
            path,
            dynamo=False,
            opset_version=19,
            input_names=[spec.name for spec in partition.inputs],
            output_names=[spec.name for spec in partition.outputs],
            dynamic_axes={partition.inputs[0].name: {0: "batch"}},
        )
        exports["ModelOpt"] = path, replace(partition, name="modelopt")
    return exports, inputs


def measure_latencies(exports, inputs, backend):
    """Return the median latency of each of `exports`, in milliseconds."""
    runners = {}
    for name, (path, partition) in exports.items():
        if backend.on_gpu:
            backend.build(path, partition)
        runners[name] = backend.open(path, partition)
    inputs = inputs.cuda() if backend.on_gpu else inputs.numpy()
    durations = {name: [] for name in runners}
    for _ in range(20):
        for name, runner in runners.items():
            for _ in range(6):
                start_time = time.perf_counter()
                runner({runner.partition.inputs[0].name: inputs})
                runner.synchronize()
                durations[name].append(time.perf_counter() - start_time)
    return {name: statistics.median(seconds) * 1e3 for name, seconds in durations.items()}


if __name__ == "__main__":
    parser = make_parser(__doc__)
    parser.add_argument("--modelopt", action="store_true", help="also run nvidia-modelopt")
    parser.add_argument("--backend", default="openvino")
    parser.add_argument("--batch-size", type=int, default=1)
    arguments = parser.parse_args()
    backend = select_backend(arguments.backend, torch.cuda.is_available())
    backend = replace(backend, runs_int8=True)  # Only speed is measured, not INT8 accuracy.
    extra_columns = ["ModelOpt's speedup"] if arguments.modelopt else []
    device = "cuda" if backend.on_gpu else "cpu"
    print_header("Model", "Float", "Our speedup", *extra_columns, "Ours again", device=device)
    for name, (make_model, image_size) in select_models(MODELS, arguments.names):
        with tempfile.TemporaryDirectory() as directory, suppress_stdout():
            exports, inputs = export_variants(
                make_model, image_size, arguments.batch_size, Path(directory), arguments.modelopt
            )
            latencies = measure_latencies(exports | {"Again": exports["Ours"]}, inputs, backend)
        float_latency = latencies.pop("Float")
        speedups = (f"{float_latency / latency:.2f}×" for latency in latencies.values())
        print_row(name, f"{float_latency:.2f} ms", *speedups)
