"""Measure the time and memory of a QAT step relative to a float step, with real Trainers.

    python -m benchmarks.training_cost [NAME ...] [--small] [--modelopt] [--device cuda]
        [--batch N ...] [--channels-last]

Each variant trains a separate copy of the model. Their steps run round-robin, so that system load
affects all equally. A step is timed from the first hook of its batch to the last.
"""

import contextlib
import copy
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytorch_lightning as pl
import timm
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

from benchmarks.common import make_parser, print_header, print_row, select_models, suppress_stdout
from benchmarks.trainers import Classifier, make_loader, make_trainer
from lightning_trt import QATCallback
from lightning_trt.calibration.schedule import UPDATE_INTERVAL_BATCHES

CALIBRATION_BATCHES = 2
WARMUP_STEPS = 5


class EncoderLayer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.qkv = nn.Linear(width, 3 * width)
        self.projection = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        heads = self.qkv(self.norms[0](x)).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.projection(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        return x + self.mlp(self.norms[1](x))


class Encoder(nn.Module):
    def __init__(self, width=256):
        super().__init__()
        self.layers = nn.Sequential(*(EncoderLayer(width) for _ in range(4)))

    def forward(self, x):
        return self.layers(x).mean(1)


def get_image_shape(image_size):
    return 3, image_size, image_size


# Each value is `(make_model, get_shape)`, where `get_shape` maps an image size to a sample shape.
# The last three models were not used to optimize the library.
MODELS = {
    "ResNet-18": (torchvision.models.resnet18, get_image_shape),
    "MobileNetV2": (torchvision.models.mobilenet_v2, get_image_shape),
    "Encoder": (Encoder, lambda image_size: (image_size // 2, 256)),
    "RegNetY-400MF": (torchvision.models.regnet_y_400mf, get_image_shape),
    "EfficientNet-B0": (lambda: timm.create_model("efficientnet_b0"), get_image_shape),
    "ViT-Tiny": (
        lambda: timm.create_model("vit_tiny_patch16_224", dynamic_img_size=True),
        get_image_shape,
    ),
}
GPU_MODELS = {
    "ResNet-50": (torchvision.models.resnet50, get_image_shape),
    "ViT-B": (torchvision.models.vit_b_16, get_image_shape),
}


def quantize_with_modelopt(net, inputs):
    import modelopt.torch.quantization as mtq

    return mtq.quantize(net, mtq.INT8_DEFAULT_CFG, lambda net: net(inputs))


def attach_fused_observers(net, device):
    """Attach torch's fused observer and fake quantizer to the input and weight of each layer."""
    from torch.ao import quantization as ao

    for layer in [module for module in net.modules() if isinstance(module, nn.Conv2d | nn.Linear)]:
        weight_quantizer = ao.default_fused_per_channel_wt_fake_quant().to(device)
        nn.utils.parametrize.register_parametrization(layer, "weight", weight_quantizer)
        layer.observer = ao.default_fused_act_fake_quant().to(device)
        layer.register_forward_pre_hook(lambda layer, args: layer.observer(args[0].float()))
    return net


class StepTimer(pl.Callback):
    """Waits on `semaphore` before each step, times the step, then releases `next_timer`."""

    def __init__(self, device):
        self.device = device
        self.semaphore = threading.Semaphore(0)
        self.next_timer = None
        self.durations = []
        self.saved_bytes_by_address = {}

    def read_clock(self):
        if self.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def on_train_batch_start(self, trainer, task, batch, batch_index):
        self.semaphore.acquire()
        self.exit_stack = contextlib.ExitStack()
        if batch_index == WARMUP_STEPS - 1:
            self.weight_addresses = {p.untyped_storage().data_ptr() for p in task.parameters()}
            self.exit_stack.enter_context(
                torch.autograd.graph.saved_tensors_hooks(self.record_saved_tensor, lambda x: x)
            )
        self.start_time = self.read_clock()

    def record_saved_tensor(self, tensor):
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self.weight_addresses:
            self.saved_bytes_by_address[storage.data_ptr()] = storage.nbytes()
        return tensor

    def finish_step(self, *_):
        self.durations.append(self.read_clock() - self.start_time)
        self.exit_stack.close()
        self.next_timer.semaphore.release()

    @property
    def saved_bytes(self):
        """The size of the tensors saved for the backward pass, excluding parameters."""
        return sum(self.saved_bytes_by_address.values())

    @property
    def step_seconds(self):
        """The weighted mean of the median durations of steps with and without a scale update.

        One median would hide the update, which runs once in `UPDATE_INTERVAL_BATCHES` steps.
        """
        update_durations = []
        other_durations = []
        for index, seconds in enumerate(self.durations[WARMUP_STEPS:], WARMUP_STEPS):
            is_update = index % UPDATE_INTERVAL_BATCHES == CALIBRATION_BATCHES - 1
            (update_durations if is_update else other_durations).append(seconds)
        other_seconds = (UPDATE_INTERVAL_BATCHES - 1) * statistics.median(other_durations)
        return (statistics.median(update_durations) + other_seconds) / UPDATE_INTERVAL_BATCHES


def time_variants(
    make_model,
    input_shape,
    interval_count,
    use_modelopt,
    device="cpu",
    memory_format=torch.preserve_format,
):
    """Train for `interval_count` update intervals. Return the float timer and the rest by name."""
    torch.manual_seed(0)
    net = make_model().to(device, memory_format=memory_format)
    inputs = torch.randn(input_shape, device=device).to(memory_format=memory_format)
    step_count = WARMUP_STEPS + interval_count * UPDATE_INTERVAL_BATCHES
    batches = [(inputs, torch.randint(100, (len(inputs),)))] * step_count
    qat = QATCallback(calibration_batches=CALIBRATION_BATCHES)
    frozen_qat = QATCallback(calibration_batches=CALIBRATION_BATCHES, freeze=CALIBRATION_BATCHES)
    variants = {
        "Float": (copy.deepcopy(net), []),
        "Float again": (copy.deepcopy(net), []),
        "Ranges moving": (copy.deepcopy(net), [qat]),
        "Frozen": (copy.deepcopy(net), [frozen_qat]),
    }
    if use_modelopt:
        variants["ModelOpt"] = quantize_with_modelopt(copy.deepcopy(net), inputs), []
    if device == "cuda":
        variants["Fused observer"] = attach_fused_observers(copy.deepcopy(net), device), []
    timers = {name: StepTimer(device) for name in variants}
    ring = list(timers.values())
    for timer, next_timer in zip(ring, ring[1:] + ring[:1], strict=True):
        timer.next_timer = next_timer

    def fit_variant(name):
        model, callbacks = variants[name]
        timer = timers[name]
        precision = "bf16-mixed" if device == "cuda" else "32-true"
        end_hook = pl.callbacks.LambdaCallback(on_train_batch_end=timer.finish_step)
        trainer = make_trainer(timer, *callbacks, end_hook, accelerator=device, precision=precision)
        try:
            trainer.fit(Classifier(model, lr=1e-6), make_loader(batches))
        finally:
            timer.next_timer.semaphore.release(step_count)

    ring[0].semaphore.release()
    with ThreadPoolExecutor(len(timers)) as pool:
        list(pool.map(fit_variant, timers))
    baseline = timers.pop("Float")
    assert timers["Ranges moving"].saved_bytes > baseline.saved_bytes, "QAT quantized no step."
    return baseline, timers


if __name__ == "__main__":
    parser = make_parser(__doc__)
    parser.add_argument("--small", action="store_true", help="batch 2 at 32×32, not 16 at 128×128")
    parser.add_argument("--modelopt", action="store_true", help="also run nvidia-modelopt")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--batch", type=int, nargs="+", help="override the batch sizes")
    parser.add_argument("--channels-last", action="store_true", help="use torch.channels_last")
    arguments = parser.parse_args()
    device = arguments.device
    models, batch_sizes, image_size, interval_count = (
        (MODELS, [2], 32, 5)
        if arguments.small
        else {"cuda": (GPU_MODELS, [32, 128], 224, 3), "cpu": (MODELS, [16], 128, 2)}[device]
    )
    columns = ["Batch", "Float step", "Float again", "Ranges moving", "Frozen"]
    if arguments.modelopt:
        columns.append("ModelOpt")
    if device == "cuda":
        columns.append("Fused observer")
    print_header("Time, bytes saved", *columns, device=device)
    memory_format = torch.channels_last if arguments.channels_last else torch.preserve_format
    for name, (make_model, get_shape) in select_models(models, arguments.names):
        for batch_size in arguments.batch or batch_sizes:
            shape = batch_size, *get_shape(image_size)
            with suppress_stdout():
                baseline, timers = time_variants(
                    make_model, shape, interval_count, arguments.modelopt, device, memory_format
                )
            ratios = (
                f"{timer.step_seconds / baseline.step_seconds:.3f}, "
                f"{timer.saved_bytes / baseline.saved_bytes:.2f}"
                for timer in timers.values()
            )
            print_row(name, batch_size, f"{baseline.step_seconds * 1e3:.0f} ms", *ratios)
