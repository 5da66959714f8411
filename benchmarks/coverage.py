"""Run standard architectures through fit, export, a TensorRT-RTX build and an engine test.

    python -m benchmarks.coverage [NAME ...]

Weights are random. Each test uses batch sizes 8, 3 and 1. A new process then calls the export with
a batch size, a sequence length and detector image sizes that occurred in no step.
"""

import tempfile
import time
import traceback
from collections import Counter
from functools import partial

import timm
import torch
import torchvision
import transformers

from benchmarks.common import make_parser, print_header, print_row, select_models, suppress_stdout
from benchmarks.serving import call_in_subprocess
from benchmarks.trainers import Classifier, make_loader, make_trainer
from lightning_trt import QATCallback, TRTExportCallback
from lightning_trt.artifact import matching
from lightning_trt.capture.structure import flatten_value

IMAGE_SHAPE = 3, 64, 64
TEXT_CONFIG = {
    "vocab_size": 500,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def make_image_batch(batch_size, sample_shape=IMAGE_SHAPE):
    return [torch.randn(batch_size, *sample_shape)]


def make_transformers_model(name, auto_class, **options):
    config = transformers.AutoConfig.for_model(name, **options)
    return getattr(transformers, auto_class).from_config(config)


def make_torchvision_case(name, sample_shape=IMAGE_SHAPE, **options):
    make_model = partial(torchvision.models.get_model, name, **options)
    return make_model, partial(make_image_batch, sample_shape=sample_shape)


def make_timm_case(name, **options):
    return partial(timm.create_model, name, **options), make_image_batch


def make_text_case(name, auto_class="AutoModelForSequenceClassification", **options):
    def make_batch(batch_size):
        tokens = torch.randint(3, 500, (batch_size, 10 + batch_size))
        is_classifier = "Classification" in auto_class
        labels = torch.randint(2, (batch_size,)) if is_classifier else tokens.clone()
        return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": labels}

    return partial(make_transformers_model, name, auto_class, pad_token_id=0, **options), make_batch


def make_pixel_case(name, auto_class, **options):
    make_model = partial(make_transformers_model, name, auto_class, **options)
    return make_model, lambda batch_size: {"pixel_values": torch.randn(batch_size, *IMAGE_SHAPE)}


def make_detector_case(name, **options):
    def make_batch(batch_size):
        target = {"boxes": torch.tensor([[8.0, 8, 40, 40]]), "labels": torch.tensor([1])}
        images = [torch.rand(3, 60 + batch_size, 56 + batch_size + i) for i in range(batch_size)]
        return [images, [target] * batch_size]

    make_model, _ = make_torchvision_case(name, weights_backbone=None, num_classes=3, **options)
    return make_model, make_batch


# Each case is `(make_model, make_batch)`. The first seven were used to develop the quantization
# rules; the rest were selected afterwards.
ARCHITECTURES = {
    "torchvision resnet18": make_torchvision_case("resnet18"),
    "torchvision mobilenet_v2": make_torchvision_case("mobilenet_v2"),
    "torchvision fasterrcnn_mobilenet_v3_large_fpn": make_detector_case(
        "fasterrcnn_mobilenet_v3_large_fpn", min_size=64, max_size=64, box_batch_size_per_image=16
    ),
    "timm tf_efficientnet_b0": make_timm_case("tf_efficientnet_b0"),
    "timm mobilenetv3_large_100": make_timm_case("mobilenetv3_large_100"),
    "timm vit_tiny_patch16_224": make_timm_case("vit_tiny_patch16_224", img_size=64),
    "transformers distilbert": make_text_case(
        "distilbert", vocab_size=500, dim=64, n_layers=2, n_heads=2
    ),
    "torchvision squeezenet1_1": make_torchvision_case("squeezenet1_1"),
    "torchvision shufflenet_v2_x0_5": make_torchvision_case("shufflenet_v2_x0_5"),
    "torchvision googlenet": make_torchvision_case("googlenet", init_weights=False),
    "torchvision regnet_y_400mf": make_torchvision_case("regnet_y_400mf"),
    "torchvision mnasnet0_5": make_torchvision_case("mnasnet0_5"),
    "torchvision convnext_tiny": make_torchvision_case("convnext_tiny"),
    "torchvision swin_t": make_torchvision_case("swin_t"),
    "torchvision lraspp_mobilenet_v3_large": make_torchvision_case(
        "lraspp_mobilenet_v3_large", weights_backbone=None
    ),
    "torchvision ssdlite320_mobilenet_v3_large": make_detector_case(
        "ssdlite320_mobilenet_v3_large"
    ),
    "torchvision r2plus1d_18": make_torchvision_case("r2plus1d_18", (3, 4, 32, 32)),
    "timm seresnext26d_32x4d": make_timm_case("seresnext26d_32x4d"),
    "timm densenet121": make_timm_case("densenet121", block_config=(2, 2, 2, 2)),
    "timm ghostnet_050": make_timm_case("ghostnet_050"),
    "timm repvgg_a0": make_timm_case("repvgg_a0"),
    "timm nf_resnet26": make_timm_case("nf_resnet26"),
    "timm mobilevit_xxs": make_timm_case("mobilevit_xxs"),
    "timm levit_128s": make_timm_case("levit_128s", img_size=64),
    "timm pvt_v2_b0": make_timm_case("pvt_v2_b0"),
    "timm resnest14d": make_timm_case("resnest14d"),
    "transformers bert": make_text_case("bert", intermediate_size=128, **TEXT_CONFIG),
    "transformers gpt2": make_text_case("gpt2", "AutoModelForCausalLM", **TEXT_CONFIG),
    "transformers llama": make_text_case(
        "llama", "AutoModelForCausalLM", intermediate_size=128, **TEXT_CONFIG
    ),
    "transformers t5": make_text_case(
        "t5",
        "AutoModelForSeq2SeqLM",
        vocab_size=500,
        d_model=64,
        d_ff=128,
        num_layers=2,
        decoder_start_token_id=0,
    ),
    "transformers deberta-v2": make_text_case(
        "deberta-v2", intermediate_size=128, pooler_hidden_size=64, **TEXT_CONFIG
    ),
    "transformers segformer": make_pixel_case(
        "segformer", "AutoModelForSemanticSegmentation", depths=[1] * 4
    ),
}


class GenericTask(Classifier):
    def run_net(self, batch):
        return self.net(**batch) if isinstance(batch, dict) else self.net(*batch)

    def training_step(self, batch):
        outputs = flatten_value(self.run_net(batch))[0]
        return sum(output.square().mean() for output in outputs if output.requires_grad)

    def test_step(self, batch):
        self.last_output = self.run_net(batch)


def run_case(make_model, make_batch):
    """Train, export, test and load one architecture, and return its table cells."""
    torch.manual_seed(0)
    task = GenericTask(make_model(), lr=1e-5)
    # A cumulative average makes the running statistics match the data, as in a trained model.
    for module in task.modules():
        if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
            module.momentum = None
    with tempfile.TemporaryDirectory() as directory, suppress_stdout():
        export = TRTExportCallback(directory, baseline=False)
        trainer = make_trainer(QATCallback(), export, default_root_dir=directory)
        trainer.fit(task, make_loader([make_batch(size) for size in (8, 8, 7, 8)]))
        trainer.test(task, make_loader([make_batch(size) for size in (8, 3, 1)]), verbose=False)
        report = export.report
        unseen_batch = make_batch(5)
        export.run_on = "simulated"
        trainer.test(task, make_loader([unseen_batch]), verbose=False)
        (actual,) = call_in_subprocess(directory, [remove_labels(task.net, unseen_batch)])
    return *summarize_report(report), f"{compute_output_error(actual, task.last_output):.2f}"


def remove_labels(net, batch):
    if not isinstance(batch, dict):
        return batch[:1]
    inputs = {name: tensor for name, tensor in batch.items() if name != "labels"}
    if net.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = net.prepare_decoder_input_ids_from_labels(batch["labels"])
    return inputs


def compute_output_error(actual, expected):
    """Return the relative error of the main output, or a detector's fraction of unmatched boxes."""
    if isinstance(expected, list):
        return matching.match_detections(actual, expected).error
    if isinstance(expected, dict):
        actual, expected = (
            output.get("logits", output.get("out")) for output in (actual, expected)
        )
    assert actual.shape == expected.shape and actual.isfinite().all()
    return float((actual - expected).norm() / expected.norm())


def summarize_report(report):
    """Return the engine count, the INT8 MAC fraction, the errors and the reasons for other MACs."""
    layers = [layer for layer in report["layers"] if layer["macs"]]
    total_macs = sum(layer["macs"] for layer in layers)
    int8_fraction = 0
    fraction_by_reason = Counter()
    for layer in layers:
        if layer["precision"] == "int8" or layer["lowered"]:
            int8_fraction += layer["macs"] / total_macs
        else:
            reason = layer["reason"] or f"compiled as {layer['precision']}"
            fraction_by_reason[reason.partition(":")[0]] += layer["macs"] / total_macs
    reasons = "; ".join(
        f"{fraction:.0%} {reason}"
        for reason, fraction in fraction_by_reason.most_common()
        if fraction > 0.02
    )
    errors = " / ".join(f"{error['relative_error']:.2f}" for error in report["closeness"].values())
    return len(report["parts"]), f"{int8_fraction:.1%}", errors, reasons


if __name__ == "__main__":
    arguments = make_parser(__doc__).parse_args()
    print_header(
        "Architecture",
        "Seconds",
        "Engines",
        "INT8 multiply-accumulates",
        "Error against simulated / float",
        "Not INT8",
        "Error of `load` against simulated",
    )
    has_failure = False
    for name, case in select_models(ARCHITECTURES, arguments.names):
        start_time = time.perf_counter()
        try:
            cells = run_case(*case)
        except Exception:
            traceback.print_exc()
            cells = "failed", "", "", "", ""
        has_failure |= cells[0] != 1  # Each architecture must export as exactly one engine.
        print_row(name, round(time.perf_counter() - start_time), *cells)
    raise SystemExit(has_failure)
