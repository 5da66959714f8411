"""Triton batches requests only for a model that computes its samples independently."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from lightning_trt.artifact import export_store
from lightning_trt.build.triton.independence import find_batching_obstacle
from lightning_trt.cli import main
from tests.artifact import graphs
from tests.build.triton_config import get_backend_shapes, parse_config
from tests.harness import fit_model, make_image_batches
from tests.models import Encoder, Lambda, SEResNet, Yolo

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"


def find_obstacle_in_export():
    (partition,) = export_store.read_manifest("export").partitions
    return find_batching_obstacle(
        partition, Path("export", partition.onnx_name), partition.inputs[0].max[0]
    )


def find_obstacle_in_text(text, **initializers):
    path, partition = graphs.save_model(
        Path("work"), graphs.make_model(text, **initializers), high=16
    )
    return find_batching_obstacle(partition, path, 16)


def make_network(function):
    """Return a network that applies `function` between two linear layers."""
    layers = {"first": nn.Linear(16, 16), "last": nn.Linear(16, 16)}
    return Lambda(lambda self, x: self.last(function(self.first(x))), **layers)


MIXING_FUNCTIONS = {
    "mean": (lambda y: y - y.mean(0), "not proportional"),
    "mean below one quantization step": (lambda y: y + 1e-6 * y.mean(0), "not proportional"),
    "inactive maximum": (lambda y: y / y.abs().max().clamp(min=1000), "not proportional"),
    "pairwise product": (lambda y: (y @ y.T).softmax(1) @ y, "not proportional"),
    "roll": (lambda y: y + y.roll(1, 0), "not proportional"),
    "first sample": (lambda y: y - y[:1], "not proportional"),
    "softmax": (lambda y: y.softmax(0), "mixes the samples"),
    "softmax below one quantization step": (lambda y: y + 1e-6 * y.softmax(0), "mixes the samples"),
    "flip": (lambda y: y.flip(0), "mixes the samples"),
    "inactive flip": (lambda y: y + (y.flip(0) - 1000).relu(), "mixes the samples"),
    "cumulative sum": (lambda y: y.cumsum(0), "mixes the samples"),
    "wrong reshape": (lambda y: y.T.reshape(-1, 16), "mixes the samples"),
    "batch size": (lambda y: y / y.shape[0], "alone and in a batch"),
    "index": (lambda y: y + torch.arange(y.shape[0])[:, None], "alone and in a batch"),
}


@pytest.mark.parametrize("name", MIXING_FUNCTIONS)
def test_sample_mixing_is_detected_in_quantized_export(name):
    function, expected = MIXING_FUNCTIONS[name]
    fit_model(
        make_network(function), make_image_batches(4, 4, shape=(16,)), qat={"sensitivity": False}
    )
    assert expected in find_obstacle_in_export()


def make_token_batches():
    padding = torch.arange(8) >= torch.tensor([8, 6, 7, 5])[:, None]
    return [(torch.randint(50, (4, 8)), padding)] * 2


def make_recurrent_network():
    layers = {"first": nn.Linear(16, 16), "lstm": nn.LSTM(16, 16, batch_first=True)}
    return Lambda(lambda self, x: self.lstm(self.first(x))[0], **layers)


INDEPENDENT_NETWORKS = {
    "squeeze-excite": lambda: (SEResNet(), make_image_batches(4, 4)),
    "yolo": lambda: (Yolo(), make_image_batches(4, 4, shape=(3, 32, 32))),
    "masked transformer": lambda: (Encoder(), make_token_batches()),
    "lstm": lambda: (make_recurrent_network(), make_image_batches(4, 4, shape=(5, 16))),
}


@pytest.mark.parametrize("name", INDEPENDENT_NETWORKS)
def test_sample_independent_network_keeps_dynamic_batching(name, capsys):
    fit_model(*INDEPENDENT_NETWORKS[name]())
    assert main(["triton", "export", "repo", "--onnx"]) == 0
    assert "will not batch" not in capsys.readouterr().err
    assert (parse_config().max_batch_size, parse_config().HasField("dynamic_batching")) == (4, True)


def test_loop_with_batch_wide_condition_prevents_batching():
    text = """(float[n, 8] x) => (float[n, 8] y) {
        maximum = ReduceMax<keepdims = 0>(x)  exceeds = Greater(maximum, limit)
        y = Loop("", exceeds, x) <
            body = halve(int64 i, bool c, float[n, 8] a) => (bool repeat, float[n, 8] b) {
                b = Mul(a, half)  p = ReduceMax<keepdims = 0>(b)  repeat = Greater(p, limit)
            }
        >
    }"""
    constants = {"limit": np.float32(1000), "half": np.float32(0.5)}
    assert "not proportional" in find_obstacle_in_text(text, **constants)


def test_transformer_without_batch_first_prevents_batching():
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0)
    fit_model(nn.Sequential(layer), make_image_batches(4, 4, shape=(5, 16)))
    assert find_obstacle_in_export() is not None


@pytest.mark.parametrize("dtype", ["bool", "int64", "float16"])
def test_sample_mixing_is_detected_in_second_input(dtype):
    text = f"""(float[n, 8] x, {dtype}[n, 8] mask) => (float[n, 8] y) {{
        f = Cast<to = 1>(mask)  g = CumSum(f, axis)  y = Mul(x, g)
    }}"""
    assert "mixes the samples" in find_obstacle_in_text(text, axis=np.int64(0))
    assert find_obstacle_in_text(text, axis=np.int64(1)) is None


def test_sample_mixing_at_larger_batch_size_is_detected():
    text = """(float[n, 8] x) => (float[n, 8] y) {
        a = Slice(x, zero, split, zero)  b = Slice(x, split, end, zero)  y = Concat<axis = 0>(b, a)
    }"""
    bounds = {"zero": np.int64([0]), "split": np.int64([8]), "end": np.int64([1 << 40])}
    assert "not proportional" in find_obstacle_in_text(text, **bounds)


@pytest.mark.parametrize(
    "body",
    ["y = custom.Plugin(x)", "a = Abs(x)  b = Neg(a)  y = Sqrt(b)"],
    ids=["plugin", "nan"],
)
def test_untestable_file_prevents_batching(body):
    text = f"(float[n, 8] x) => (float[n, 8] y) {{ {body} }}"
    assert "could not be tested" in find_obstacle_in_text(text)


@pytest.mark.parametrize("options", [[], ["--onnx"]], ids=["engine", "onnx"])
def test_unbatched_model_declares_batch_dimension(gpu, options, capsys):
    fit_model(make_network(lambda y: y - y.mean(0)), make_image_batches(4, 4, shape=(16,)))
    assert main(["build", "export"]) == main(["triton", "export", "repo", *options]) == 0
    config = parse_config()
    assert (config.max_batch_size, config.HasField("dynamic_batching")) == (0, False)
    assert list(get_backend_shapes(config).values()) == [[-1, 16], [-1, 16]]
    message = capsys.readouterr().err
    assert "Triton will not batch requests to model" in message and "ReduceMean" in message


@pytest.mark.parametrize(
    "source", sorted(STORED_DIRECTORY.glob("**/export")), ids=lambda path: path.parent.name
)
def test_stored_export_keeps_dynamic_batching(source):
    shutil.copytree(source, "export")
    assert find_obstacle_in_export() is None
