"""Invalid input values raise on the host, and any other failure is a `LightningTRTError`."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from lightning_trt import LightningTRTError, load
from lightning_trt.artifact.indices import IndexUse
from lightning_trt.runtime import timing
from tests.artifact import graphs

FULL_SLICE = (None, None, 1)
GATHER_GRAPH = "(float[n] table, int64[2] i) => (float[2] y) { y = Gather(table, i) }"


@pytest.mark.parametrize("allows_negative", [False, True])
def test_index_bounds_follow_input_shape_on_every_backend(case, allows_negative):
    if case.tensor_kind == "cuda":
        pytest.skip("a device tensor is not read")
    index_use = IndexUse("i", "table_0", allows_negative, (FULL_SLICE,))
    runner = case.open_runner(graphs.make_model(GATHER_GRAPH), indices=(index_use,))
    for size in (4, 2):
        table = np.arange(size, dtype="float32")
        min_index = -size if allows_negative else 0
        inputs = {"table": case.to_input(table), "i": case.to_input([min_index, size - 1])}
        assert case.to_numpy(runner(inputs)["y"]).tolist() == [0, size - 1]
        for index in (min_index - 1, size):
            message = rf"'i' holds the index {index} at \[1\].*from {min_index} to {size - 1}"
            with pytest.raises(LightningTRTError, match=message):
                runner(inputs | {"i": case.to_input([0, index])})


def test_generated_inputs_contain_valid_indices():
    partition = graphs.make_partition(graphs.make_model(GATHER_GRAPH))
    partition = replace(
        partition, indices=(IndexUse("i", "3", False, (FULL_SLICE,), offset=[-5, 2]),)
    )
    assert timing.generate_example_inputs(partition)["i"].tolist() == [5, 0]


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_third_party_errors_are_wrapped(tmp_path, backend):
    text = "(float[n] x) => (float[2, ?] y) { y = Reshape(x, shape) }"
    saved_model = graphs.save_model(
        tmp_path / "work", graphs.make_model(text, shape=np.array([2, -1]))
    )
    loaded = load(graphs.publish_export(tmp_path / "out", saved_model), backend)
    x = torch.ones(2)
    for invalid_input in (
        torch.ones(3),
        x.to_sparse(),
        x.to("meta"),
        torch.nested.nested_tensor([x]),
    ):
        with pytest.raises(LightningTRTError, match="Cannot run 'model'") as error_info:
            loaded(invalid_input)
        assert not isinstance(error_info.value.__cause__, LightningTRTError | None)
    assert loaded(x).shape == (2, 1)
