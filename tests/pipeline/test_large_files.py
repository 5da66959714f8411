"""The size of exported files, and external data for files over 2 GB, with the limits lowered."""

from pathlib import Path

import pytest
import torch
import transformers

import lightning_trt
from lightning_trt.artifact import export_store, nodes
from lightning_trt.cli import main
from lightning_trt.runtime.tensorrt import cuda
from tests.harness import compute_relative_error, make_image_batches
from tests.models import SmallResNet
from tests.stages import enable_stages


def test_file_with_external_data_is_exported_built_and_loaded(monkeypatch):
    net = SmallResNet().eval()
    batches = make_image_batches(4, 4)
    (x,) = batches[0]
    lightning_trt.quantize(net, batches, "embedded", baseline=False)
    expected = lightning_trt.load("embedded", backend="onnxruntime")(x)

    monkeypatch.setattr(cuda, "is_available", lambda: False)
    monkeypatch.setattr(nodes, "_PROTOBUF_LIMIT_BYTES", 0)
    monkeypatch.setattr(export_store, "_LARGE_FILE_BYTES", 0)
    with enable_stages("rtx_compile", "reference"):
        lightning_trt.quantize(net, batches, "large")
    main(["build", "large", "--backend", "tensorrt_rtx"])
    files = export_store.read_manifest("large").files
    assert {"model.onnx.data", "model.reference.json"} <= files.keys()
    assert Path("large/model.engine").stat().st_size > Path("large/model.onnx.data").stat().st_size
    actual = lightning_trt.load("large", backend="onnxruntime")(x)
    quantization_error = compute_relative_error(expected, net(x).detach())
    assert compute_relative_error(actual, expected) < quantization_error / 2


@pytest.mark.rtx_compile
def test_causal_language_model_is_one_file_of_under_half_its_fp32_size():
    config = transformers.LlamaConfig(
        vocab_size=2048,
        hidden_size=256,
        intermediate_size=1024,
        num_hidden_layers=1,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    net = transformers.LlamaForCausalLM(config)
    batches = [{"input_ids": torch.randint(2048, (3, 8)), "use_cache": False} for _ in range(2)]
    lightning_trt.quantize(net, batches, "export", baseline=False, sensitivity=False)
    (partition,) = export_store.read_manifest("export").partitions
    assert partition.inputs[0].min == (1, 8)
    fp32_bytes = sum(parameter.nbytes for parameter in net.parameters())
    assert Path("export", partition.onnx_name).stat().st_size < fp32_bytes / 2
