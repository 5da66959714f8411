"""The configurations of NVIDIA's ModelOpt that the accuracy benchmarks compare with.

A setting is a function of a model and a `Task` that converts the model to ModelOpt's simulation in
place. A layer named `lm_head` stays in float, except with `auto_quantize`.
"""

import copy
from collections import Counter
from functools import partial

import modelopt.torch.quantization as mtq
import torch
from torch import nn
from torch.nn.utils import parametrize

from benchmarks.pretrained import select_labeled_rows


def copy_with_untied_weights(net):
    """Return a copy of `net` in which no layer's weight is tied or parametrized.

    ModelOpt fails on wav2vec2's parametrized weight, and smoothing corrupts SmolLM2's tied head.
    """
    net = copy.deepcopy(net)
    for layer in list_layers(net):
        weight = nn.Parameter(layer.weight.detach().clone())
        if parametrize.is_parametrized(layer):
            # `remove_parametrizations` would modify the class, which the original layer shares.
            layer.__class__ = parametrize.type_before_parametrizations(layer)
            del layer.parametrizations
        layer.weight = weight
    return net


@torch.no_grad()
def run_batches(net, batches):
    for inputs, _ in batches:
        net(*inputs)


def quantize_model(net, batches, config=mtq.INT8_DEFAULT_CFG):
    mtq.quantize(net, copy.deepcopy(config), partial(run_batches, batches=batches))


def make_setting(config):
    return lambda net, task: quantize_model(net, task.calibration_batches, config)


def apply_percentile(net, task):
    quantize_model(net, task.calibration_batches)
    quantizers = {
        name: module
        for name, module in net.named_modules()
        if name.endswith("_quantizer") and module.is_enabled
    }
    input_quantizers = [quantizers[name] for name in quantizers if name.endswith("input_quantizer")]
    for quantizer in input_quantizers:
        quantizer._calibrator = mtq.calib.HistogramCalibrator(8, None, False)
    mtq.model_calib.enable_stats_collection(net)
    run_batches(net, task.calibration_batches)
    for quantizer in input_quantizers:
        quantizer.load_calib_amax("percentile", percentile=99.99, strict=False)
    for quantizer in quantizers.values():
        quantizer.enable_quant()
        quantizer.disable_calib()


def apply_auto_quantize(net, task):
    """Quantize with up to 10% of the weights in float, and with SmoothQuant except in CNNs."""

    def compute_loss(output, batch):
        # ModelOpt weights a layer's error by the gradient of this loss. A random projection makes
        # that an estimate of the metric, needs no labels, and was no worse than cross-entropy.
        features = task.metric.feature_map(select_labeled_rows(output, batch[1]))
        return (features * torch.randn_like(features)).sum()

    is_cnn = compute_mac_fraction(net, task, is_convolution) > 0.5
    torch.manual_seed(0)
    mtq.auto_quantize(
        net,
        constraints={"effective_bits": 8.8},
        quantization_formats=["INT8_DEFAULT_CFG" if is_cnn else "INT8_SMOOTHQUANT_CFG"],
        data_loader=task.calibration_batches,
        forward_step=lambda net, batch: net(*batch[0]),
        loss_func=compute_loss,
    )


def apply_awq(net, task):
    """Apply AWQ with block size 64: SmolLM2's width of 576 is not divisible by the default 128."""
    config = copy.deepcopy(mtq.INT4_AWQ_CFG)
    rules = config["quant_cfg"]
    weight_rule = next(rule for rule in rules if rule["quantizer_name"] == "*weight_quantizer")
    weight_rule["cfg"]["block_sizes"][-1] = 64
    quantize_model(net, task.calibration_batches, config)


CNN_SETTINGS = {
    "percentile": apply_percentile,
    "MSE": make_setting(mtq.INT8_DEFAULT_CFG | {"algorithm": "mse"}),
}
SETTINGS = {
    "int8": {
        "default": make_setting(mtq.INT8_DEFAULT_CFG),
        "SmoothQuant": make_setting(mtq.INT8_SMOOTHQUANT_CFG),
        "`auto_quantize`": apply_auto_quantize,
        **CNN_SETTINGS,
    },
    "fp8": {"FP8": make_setting(mtq.FP8_DEFAULT_CFG)},
    "int4-weights": {"AWQ": apply_awq},
}


def is_applicable(setting, task):
    return (
        setting not in CNN_SETTINGS or compute_mac_fraction(task.net, task, is_convolution) > 0.25
    )


def compute_mac_fraction(net, task, predicate):
    """Return the fraction of the convolution and linear MACs in layers that satisfy `predicate`."""
    macs = Counter()

    def count_macs(layer, _, output):
        macs[layer] += output.numel() * layer.weight[0].numel()

    hooks = [layer.register_forward_hook(count_macs) for layer in list_layers(net)]
    run_batches(net, task.calibration_batches[:1])
    for hook in hooks:
        hook.remove()
    return sum(macs[layer] for layer in macs if predicate(layer)) / macs.total()


def list_layers(net):
    return [
        layer for layer in net.modules() if isinstance(layer, nn.Linear) or is_convolution(layer)
    ]


def is_convolution(layer):
    return isinstance(layer, nn.Conv1d | nn.Conv2d)


def is_quantized(layer):
    return hasattr(layer, "weight_quantizer") and layer.weight_quantizer.is_enabled
