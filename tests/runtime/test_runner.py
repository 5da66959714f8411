"""The contract of every backend's runner, for NumPy arrays and torch tensors."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch

from lightning_trt.artifact import arrays
from lightning_trt.build.selection import select_backend
from lightning_trt.errors import LightningTRTError
from lightning_trt.pipeline.loading import load
from tests.artifact import graphs

NEGATE = "(float[n, 3] x) => (float[n, 3] y) { y = Neg(x) }"


def test_quantized_block_is_correct_at_every_batch_size(case):
    runner = case.open_runner(graphs.make_block())
    for batch_size in (1, 4, 3):
        x = np.random.default_rng(batch_size).standard_normal(
            (batch_size, 32, 8, 8), dtype="float32"
        )
        x = np.rint(x * 32) / 32 + 0.01  # Avoids ties, which backends may round differently.
        y = case.to_numpy(runner({"x": case.to_input(x)})["y"])
        assert y.dtype == "float32"
        np.testing.assert_allclose(y, graphs.compute_block_output(x), atol=0.02)


@pytest.mark.parametrize(
    ("onnx_type", "dtype"),
    [
        ("float16", "float16"),
        ("bfloat16", "bfloat16"),
        ("double", "float64"),
        ("int64", "int64"),
        ("int32", "int32"),
        ("bool", "bool"),
    ],
)
def test_input_and_output_dtypes_round_trip(case, onnx_type, dtype):
    type_code = onnx.TensorProto.DataType.Value(onnx_type.upper())
    text = f"""({onnx_type}[n, 3] x, float k) => ({onnx_type}[3, n] y, float total) {{
        f = Cast<to = 1>(x)  m = Mul(f, k)  t = Transpose(m)  y = Cast<to = {type_code}>(t)
        total = ReduceSum<keepdims = 0>(m)
    }}"""
    x = np.arange(6).reshape(2, 3).astype(dtype)
    runner = case.open_runner(graphs.make_model(text))
    outputs = runner({"x": case.to_input(x), "k": case.to_input(np.float32(2))})
    y = case.to_numpy(outputs["y"])
    total = case.to_numpy(outputs["total"])
    assert (y.dtype, total.shape) == (dtype, ())
    assert y.tolist() == (x.astype("float32") * 2).T.astype(dtype).tolist()
    assert total == x.astype("float32").sum() * 2


def test_outputs_do_not_alias_inputs_or_later_outputs(case):
    text = "(float[n, 3] x) => (float[n, 3] y, float[n, 3] same) { y = Neg(x) same = Identity(x) }"
    runner = case.open_runner(graphs.make_model(text))
    x = case.to_input(np.ones((2, 3), "float32"))
    first_outputs = runner({"x": x})
    x += 1
    runner({"x": x})
    assert (case.to_numpy(first_outputs["y"]) == -1).all()
    assert (case.to_numpy(first_outputs["same"]) == 1).all()


def test_sliced_and_strided_inputs_are_accepted(case):
    runner = case.open_runner(graphs.make_model(NEGATE))
    data = case.to_input(np.arange(24, dtype="float32").reshape(8, 3))
    for x in (data[1:3], data[::2], data[:3].T):
        np.testing.assert_array_equal(case.to_numpy(runner({"x": x})["y"]), -case.to_numpy(x))


def test_empty_batch_inside_profile_returns_empty_output(case):
    runner = case.open_runner(graphs.make_model(NEGATE), low=0)
    assert case.to_numpy(runner({"x": case.to_input(np.ones((0, 3), "float32"))})["y"]).shape == (
        0,
        3,
    )


def test_empty_batch_below_profile_returns_empty_outputs(case):
    text = """(float[n, t] x, float[n, t] mask) => (float[n, t] y, int32[t, ?] z) {
        y = Mul(x, mask)  c = Concat<axis = 0>(x, x)  f = Transpose(c)  z = Cast<to = 6>(f)
    }"""
    runner = case.open_runner(graphs.make_model(text), conditions=("n != 1",))
    for length in (3, 2, 3):
        x = case.to_input(np.ones((0, length), "float32"))
        actual = [
            (y.shape, y.dtype) for y in map(case.to_numpy, runner({"x": x, "mask": x}).values())
        ]
        assert actual == [((0, length), "float32"), ((length, 0), "int32")]
    with pytest.raises(LightningTRTError, match=r"has shape \[2, 0\], outside"):
        runner(dict.fromkeys(["x", "mask"], case.to_input(np.ones((2, 0), "float32"))))


@pytest.mark.parametrize("body", ["y = ReduceMean(x)", "y = Concat<axis = 0>(x, w)"])
def test_empty_batch_is_rejected_if_output_has_no_batch_axis(case, body):
    text = f"(float[n] x) => (float[?] y) {{ {body} }}"
    runner = case.open_runner(graphs.make_model(text, w=np.ones(1, "float32")))
    with pytest.raises(LightningTRTError, match="output 'y' is not proportional to the batch size"):
        runner({"x": case.to_input(np.ones(0, "float32"))})


@pytest.mark.parametrize("convert_input", [np.asarray, arrays.to_torch], ids=["numpy", "torch"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("rejects", [(), ("nan",), ("inf",), ("nan", "inf")], ids=str)
def test_non_finite_input_raises_only_if_listed_in_rejects(tmp_path, convert_input, dtype, rejects):
    path, partition = graphs.save_model(tmp_path, graphs.make_model(NEGATE))
    partition = replace(partition, inputs=(replace(partition.inputs[0], rejects=rejects),))
    runner = select_backend("onnxruntime", False).open(path, partition)
    for value, description in ("3e38", None), ("nan", "NaN"), ("-inf", "an infinity"):
        x = np.full((2, 3), 1e38).astype(dtype)
        x[1, 2] = float(value)
        if value.lstrip("-") in rejects:
            with pytest.raises(LightningTRTError, match=f"input 'x' holds {description}"):
                runner({"x": convert_input(x)})
        else:
            np.testing.assert_array_equal(
                runner({"x": convert_input(x)})["y"], -x.astype("float32")
            )


def test_mutating_output_does_not_affect_later_call(case):
    text = "(float[3] x) => (float[3] y, float[3] table) { y = Neg(x)  table = Identity(w) }"
    runner = case.open_runner(graphs.make_model(text, w=np.ones(3, "float32")))
    inputs = {"x": case.to_input(np.ones(3, "float32"))}
    runner(inputs)["table"][:] = 7
    assert case.to_numpy(runner(inputs)["table"]).tolist() == [1, 1, 1]


def test_data_dependent_output_shape_is_supported(case):
    if case.backend.name == "tensorrt_rtx":
        pytest.skip("TensorRT-RTX cannot build NonZero")
    runner = case.open_runner(
        graphs.make_model("(float[n] x) => (int64[1, ?] y) { y = NonZero(x) }")
    )
    for x, expected in ([0, 5, 0, 7], [1, 3]), ([0, 0], []), ([1, 1, 1], [0, 1, 2]):
        y = runner({"x": case.to_input(np.array(x, "float32"))})["y"]
        assert case.to_numpy(y).tolist() == [expected]


def test_concurrent_calls_return_separate_results(case):
    runner = case.open_runner(graphs.make_model(NEGATE))

    def is_result_correct(index):
        x = np.full((1 + index % 4, 3), index, "float32")
        return np.array_equal(case.to_numpy(runner({"x": case.to_input(x)})["y"]), -x)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_result_correct, range(40)))


def test_safe_casts_are_applied_and_unused_arguments_ignored(case):
    text = "(float[n] x, int64[n] i) => (float[n] y) { f = Cast<to = 1>(i) y = Add(x, f) }"
    inputs = {"x": np.array([0.5]), "i": np.array([2], "int32"), "unused": np.zeros(9)}
    runner = case.open_runner(graphs.make_model(text))
    outputs = runner({name: case.to_input(array) for name, array in inputs.items()})
    assert case.to_numpy(outputs["y"]).tolist() == [2.5]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"x": np.ones(5, "float32")}, r"'x' has shape \[5\], outside \[1..4\].*`shapes=`"),
        ({"x": np.ones(3, "float32")}, "'n' is 3 in input 'x' but 2 in input 'i'"),
        ({"x": np.ones(2, "uint8")}, "'x' is uint8. Convert it to float32"),
        ({"i": np.ones(2, "int64")}, "'i' is int64. Convert it to int32"),
        ({"x": [1.0, 2.0]}, "'x' is a list"),
        ({"x": torch.ones(2)}, r"\['i'\] are NumPy arrays among torch tensors"),
    ],
)
def test_invalid_input_is_named(tmp_path, overrides, message):
    text = "(float[n] x, int32[n] i) => (float[n] y) { y = Gather(x, i) }"
    saved_model = graphs.save_model(tmp_path, graphs.make_model(text))
    runner = select_backend("onnxruntime", False).open(*saved_model)
    valid_inputs = {"x": np.ones(2, "float32"), "i": np.ones(2, "int32")}
    runner(valid_inputs)  # Fills the signature cache, which must not admit the next call.
    with pytest.raises(LightningTRTError, match=message):
        runner(valid_inputs | overrides)


def test_external_data_is_loaded(case, tmp_path):
    path, partition = graphs.save_model(tmp_path / "work", graphs.make_block())
    onnx.save(graphs.make_block(), path, save_as_external_data=True, location="model.onnx.data")
    assert path.stat().st_size < 2000
    export_directory = graphs.publish_export(
        tmp_path / "out", (path, partition), backend=case.backend
    )
    x = np.ones((1, 32, 8, 8), "float32")
    y = load(export_directory, case.backend.name)(case.to_input(x))
    np.testing.assert_allclose(case.to_numpy(y), graphs.compute_block_output(x), atol=0.02)
