"""`load`: argument binding, and the routing of a call to a partition."""

import subprocess
import sys
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from lightning_trt.build.onnxruntime import OnnxRuntimeBackend
from lightning_trt.errors import LightningTRTError
from lightning_trt.pipeline.loading import load
from tests.artifact import graphs

A = np.full((2, 3), 5, "float32")
B = np.ones((2, 3), "float32")
PAIR = {"left": A, "right": B}


@dataclass
class Pair:
    left: object
    right: object


def save_unary_model(tmp_path, name, op, shape="n, 3", **fields):
    proto = graphs.make_model(f"(float[{shape}] x) => (float[{shape}] y) {{ y = {op}(x) }}")
    return graphs.save_model(tmp_path / "work", proto, name, **fields)


@pytest.fixture
def nested_model(tmp_path):
    proto = graphs.make_model("(float[n, 3] a, float[n, 3] b) => (float[n, 3] y) { y = Sub(a, b) }")
    arguments = {
        "pair": {"dict": [["left", {"tensor": "a"}], ["right", {"tensor": "b"}]]},
        "mask": {"constant": None},
        "size": {"tuple": [{"constant": 2}, {"constant": "wide"}]},
        "unused": {"tensor": "optimised_away"},
    }
    result = {"dict": [["out", {"tuple": [{"tensor": "y"}, {"constant": 7}]}]]}
    saved_model = graphs.save_model(tmp_path / "work", proto, arguments=arguments, result=result)
    return load(str(graphs.publish_export(tmp_path / "out", saved_model)), "onnxruntime")


@pytest.mark.parametrize(
    ("args", "kwargs"),
    [
        ((PAIR,), {}),
        ((PAIR, None, [2, "wide"], np.zeros(9)), {}),
        ((), {"size": (2, "wide"), "pair": {"right": B, "left": A}}),
        ((Pair(A, B),), {}),
        ((namedtuple("Named", "right left")(B, A),), {}),
        (({"left": torch.from_numpy(A), "right": torch.from_numpy(B)},), {}),
    ],
)
def test_nested_arguments_and_results_keep_their_structure(nested_model, args, kwargs):
    result = nested_model(*args, **kwargs)
    assert (type(result), type(result["out"]), result["out"][1]) == (dict, tuple, 7)
    assert (result["out"][0] == 4).all()


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((), {}, "pair is missing"),
        (({"left": A},), {}, r"pair\['right'\] is missing"),
        ((A,), {}, "pair must be a dict"),
        (({"left": A, "right": 1},), {}, r"pair\['right'\] must be a torch tensor"),
        ((PAIR, B), {}, "mask was exported as None, not a ndarray"),
        ((PAIR,), {"size": (3, "wide")}, r"size\[0\] was exported as 2, not 3"),
        ((PAIR,), {"size": (2,)}, "size must hold 2 items"),
        ((PAIR,), {"labels": B}, "labels was not exported"),
        ((PAIR,), {"pair": PAIR}, "both by position and by name"),
        ((PAIR, None, (2, "wide"), A, A), {}, "5 were given"),
    ],
)
def test_call_that_was_not_exported_is_rejected(nested_model, args, kwargs, message):
    # Valid calls fill the signature cache, which must not admit the invalid one.
    nested_model(PAIR)
    nested_model(PAIR, None)
    nested_model(PAIR, size=(2, "wide"))
    with pytest.raises(LightningTRTError, match=message):
        nested_model(*args, **kwargs)


def test_constants_select_partition_and_ambiguity_raises(tmp_path):
    partitions = [
        save_unary_model(
            tmp_path, op, op, arguments={"x": {"tensor": "x"}, "flip": {"constant": flip}}
        )
        for op, flip in (("Neg", True), ("Abs", False))
    ]
    loaded = load(graphs.publish_export(tmp_path / "out", *partitions), "onnxruntime")
    assert (loaded(A, True)[0, 0], loaded(A, flip=False)[0, 0]) == (-5, 5)
    with pytest.raises(LightningTRTError, match="matches both 'Neg' and 'Abs'"):
        loaded(A)


def test_aliased_tensor_and_opaque_constant_are_validated(tmp_path):
    arguments = {"x": {"tensor": "x"}, "key": {"tensor": "x"}, "to": {"opaque": "torch.float16"}}
    saved_model = save_unary_model(tmp_path, "model", "Neg", arguments=arguments)
    loaded = load(graphs.publish_export(tmp_path / "out", saved_model), "onnxruntime")
    assert loaded(A, A)[0, 0] == loaded(A, A, torch.float16)[0, 0] == -5
    with pytest.raises(LightningTRTError, match="key must be the same object as x"):
        loaded(A, B)
    with pytest.raises(LightningTRTError, match=r"to was exported with another value"):
        loaded(A, A, torch.int8)


def test_shapes_and_conditions_select_partition(tmp_path):
    partitions = (
        save_unary_model(tmp_path, "even", "Neg", conditions=("n % 2 == 0",)),
        save_unary_model(tmp_path, "single", "Abs", shape="1, 3"),
    )
    loaded = load(graphs.publish_export(tmp_path / "out", *partitions), "onnxruntime")
    assert (loaded(A)[0, 0], loaded(A[:1])[0, 0]) == (-5, 5)
    with pytest.raises(
        LightningTRTError, match=r"'even'.*shape\[0\] % 2 == 0.*'single'.*outside \[1, 3\]"
    ):
        loaded(np.ones((3, 3)))


@pytest.mark.parametrize(
    ("partition_count", "fallback_modules"), [(2, {}), (1, {"net": "it branches on the data"})]
)
def test_partial_export_is_called_by_module_path(tmp_path, partition_count, fallback_modules):
    partitions = [
        save_unary_model(tmp_path, path, "Neg", module=path)
        for path in ("net.body", "net.head")[:partition_count]
    ]
    loaded = load(
        graphs.publish_export(tmp_path / "out", *partitions, fallback_modules=fallback_modules),
        "onnxruntime",
    )
    assert loaded["net.body"](A)[0, 0] == -5
    with pytest.raises(LightningTRTError, match=r"partial.*loaded\['net.body'\]"):
        loaded(A)
    with pytest.raises(LightningTRTError, match=r"no module 'body'.*net\.body"):
        loaded["body"]


def test_cpu_fallback_is_logged(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("lightning_trt.runtime.tensorrt.cuda.is_available", lambda: False)
    load(graphs.publish_export(tmp_path / "out", save_unary_model(tmp_path, "model", "Neg")))
    assert "on the CPU with onnxruntime: no CUDA device" in caplog.text


@pytest.mark.parametrize("names", ["ab", "ac"])
def test_concurrent_publish_during_load_yields_consistent_export(tmp_path, monkeypatch, names):
    def publish_modules(op, names):
        partitions = [save_unary_model(tmp_path, name, op, module=name) for name in names]
        return graphs.publish_export(tmp_path / "out", *partitions)

    def open_then_publish(*args, **kwargs):
        patch.undo()
        runner = OnnxRuntimeBackend.open(*args, **kwargs)
        publish_modules("Abs", names)
        return runner

    with monkeypatch.context() as patch:
        patch.setattr(OnnxRuntimeBackend, "open", open_then_publish)
        loaded = load(publish_modules("Neg", "ab"), "onnxruntime")
    assert {path: module(A)[0, 0] for path, module in loaded.modules.items()} == dict.fromkeys(
        names, 5
    )


def test_repeated_call_binds_its_current_tensors(nested_model):
    for left, right in (A, B), (B, A), (A, A), (A, B), (B[:1], A[:1]):
        for pair in {"left": left, "right": right}, {"right": right, "left": left}:
            assert (nested_model(pair)["out"][0] == left - right).all()


def test_constant_array_is_compared_on_every_call(tmp_path):
    arguments = {"x": {"tensor": "x"}, "size": {"opaque": "[1, 2]"}}
    loaded = load(
        graphs.publish_export(
            tmp_path / "out", save_unary_model(tmp_path, "m", "Neg", arguments=arguments)
        )
    )
    assert loaded(A, np.array([1, 2]))[0, 0] == -5
    with pytest.raises(LightningTRTError, match="size was exported with another"):
        loaded(A, np.array([1, 3]))


def test_empty_batch_is_routed_to_dynamic_partition(tmp_path):
    partitions = (
        save_unary_model(tmp_path, "single", "Abs", shape="1, 3"),
        save_unary_model(tmp_path, "many", "Neg", low=2),
    )
    loaded = load(graphs.publish_export(tmp_path / "out", *partitions), "onnxruntime")
    assert loaded(A[:0]).shape == loaded(torch.zeros(0, 3)).shape == (0, 3)
    with pytest.raises(LightningTRTError, match=r"\[0, 4\], outside"):
        loaded(np.zeros((0, 4)))


SIGINT_SCRIPT = """
import signal, sys, lightning_trt
signal.signal(signal.SIGINT, signal.default_int_handler)
first, second = (lightning_trt.load(sys.argv[1], "openvino") for _ in range(2))
del first, second
try:
    signal.raise_signal(signal.SIGINT)
except KeyboardInterrupt:
    sys.exit(130)
"""


def test_sigint_after_freeing_two_openvino_models_does_not_crash(tmp_path):
    export_directory = graphs.publish_export(
        tmp_path / "out", graphs.save_model(tmp_path / "work", graphs.make_block())
    )
    assert subprocess.run([sys.executable, "-c", SIGINT_SCRIPT, export_directory]).returncode == 130
