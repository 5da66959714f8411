"""CUDA graph capture and replay, on the fake GPU, which enforces NVIDIA's call order."""

from pathlib import Path

import numpy as np
import pytest
import torch

import lightning_trt
from lightning_trt.build.selection import select_backend
from lightning_trt.errors import LightningTRTError
from tests.artifact import graphs

NEGATE = "(float[n, 3] x) => (float[n, 3] y) { y = Neg(x) }"
parametrize_input_kinds = pytest.mark.parametrize(
    "convert_input", [np.asarray, torch.from_numpy], ids=["numpy", "torch"]
)


def load_engine(text=NEGATE, high=4, **options):
    saved_model = graphs.save_model(Path("work"), graphs.make_model(text), high=high)
    backend = select_backend("tensorrt", use_cuda=True)
    return lightning_trt.load(graphs.publish_export("out", saved_model, backend=backend), **options)


def assert_negates(model, batch_sizes, convert_input=np.asarray):
    """Check all outputs after the last call, to detect one that a later call overwrote."""
    inputs = [np.full((size, 3), index + 1, "float32") for index, size in enumerate(batch_sizes)]
    for x, y in zip(inputs, [model(convert_input(x)) for x in inputs], strict=True):
        np.testing.assert_array_equal(y, -x)


def test_repeated_calls_are_correct_on_every_backend(case):
    runner = case.open_runner(graphs.make_model(NEGATE))
    assert_negates(lambda x: case.to_numpy(runner({"x": x})["y"]), [2] * 5 + [4] * 8, case.to_input)


@parametrize_input_kinds
def test_repeated_shapes_replay_and_capture_backs_off(gpu, convert_input):
    model = load_engine()
    assert_negates(model, [2] * 5, convert_input)
    assert (gpu.execution_count, gpu.capture_count, gpu.replay_count) == (3, 1, 2)
    assert_negates(model, [4] * 5 + [2] * 7, convert_input)
    assert (gpu.execution_count, gpu.capture_count, gpu.replay_count) == (14, 2, 3)
    del model
    assert (gpu.live_resources, gpu.context_depth) == ({}, 0)
    assert not [name for name in gpu.destroyed if "outside" in name]


def test_graph_is_shared_by_numpy_and_torch_without_synchronization(gpu):
    model = load_engine()
    assert_negates(model, [2] * 4)
    gpu.synchronization_count = 0
    assert_negates(model, [2] * 4, torch.from_numpy)
    assert (gpu.capture_count, gpu.replay_count, gpu.synchronization_count) == (1, 5, 0)


@parametrize_input_kinds
@pytest.mark.parametrize(
    "failing_function", [None, "cuStreamBeginCapture_v2", "cuGraphInstantiateWithFlags"]
)
def test_failed_capture_is_not_retried_and_outputs_stay_correct(
    gpu, convert_input, failing_function
):
    gpu.supports_capture = failing_function is not None
    gpu.error_codes[failing_function] = 900
    model = load_engine()
    assert_negates(model, [2] * 8 + [3] * 8, convert_input)
    assert gpu.capture_count <= 1 and (gpu.execution_count, gpu.replay_count) == (16, 0)
    del model
    assert gpu.live_resources == {}


def test_execution_failure_before_capture_raises(gpu):
    model = load_engine()
    assert_negates(model, [2, 2])
    gpu.failing_method = "execute_async_v3"
    with pytest.raises(LightningTRTError, match="could not run"):
        assert_negates(model, [2])
    gpu.failing_method = None
    assert_negates(model, [2, 2])
    assert gpu.replay_count == 1


def test_capture_is_skipped_if_shapes_vary_or_disabled_or_too_large(gpu):
    assert_negates(load_engine(), [1, 2, 2] * 4)
    assert_negates(load_engine(cuda_graph=False), [2] * 4)
    assert_negates(load_engine(high=1 << 20), [1 << 20] * 4)
    assert (gpu.execution_count, gpu.capture_count) == (20, 0)


@pytest.mark.parametrize(
    "body",
    [
        "i = NonZero(x)  y = Neg(x)",
        """c = Constant<value = bool {1}>()
        y = If<then_branch = a () => (float[n, 3] t) { t = Neg(x) },
               else_branch = b () => (float[n, 3] e) { e = Abs(x) }>(c)""",
    ],
    ids=["data-dependent", "branch"],
)
def test_engine_that_synchronizes_is_not_captured(gpu, body):
    assert_negates(load_engine(NEGATE.replace("y = Neg(x)", body)), [2] * 4)
    assert (gpu.execution_count, gpu.capture_count) == (4, 0)
