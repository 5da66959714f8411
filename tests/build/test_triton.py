"""`lightning-trt triton`. Configurations are parsed with Triton's protobuf schema."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

from lightning_trt.artifact import export_store
from lightning_trt.build.selection import select_backend
from lightning_trt.cli import main
from lightning_trt.pipeline.loading import load
from lightning_trt.runtime import onnxruntime, timing
from tests.artifact import graphs
from tests.build.triton_config import get_backend_shapes, parse_config
from tests.harness import fit_model, make_image_batches
from tests.models import make_conv_block

MASKED_SUM_GRAPH = """(float[n, t] x, int64[n, t] mask) => (float[n, t] y, float[n] score) {
    f = Cast<to = 1>(mask)  y = Mul(x, f)  score = ReduceSum<keepdims = 0>(y, last)
}"""


def save_graph(text=MASKED_SUM_GRAPH, name="model", **fields):
    return graphs.save_model(
        Path("work"), graphs.make_model(text, last=np.int64([-1])), name, **fields
    )


def publish_engines(*saved_model):
    graphs.publish_export("out", *saved_model, backend=select_backend("tensorrt", use_cuda=True))


def run_triton(*arguments):
    return main(["triton", "out", "repo", *arguments])


def read_repository_files():
    return {
        path.as_posix(): path.read_bytes() for path in Path("repo").rglob("*") if path.is_file()
    }


def test_config_shapes_match_runner_shapes(gpu):
    fit_model(make_conv_block(3, 4), make_image_batches(4, 4))
    assert main(["build", "export"]) == main(["triton", "export", "repo", "--name=net"]) == 0
    config = parse_config("net")
    (runner,) = next(iter(load("export").modules.values())).runners
    inputs = timing.generate_example_inputs(runner.partition)
    tensors = inputs | runner(inputs)
    assert get_backend_shapes(config) == {
        name: [-1, *array.shape[1:]] for name, array in tensors.items()
    }
    assert (config.platform, config.max_batch_size) == ("tensorrt_plan", 4)
    assert (
        read_repository_files()["repo/net/1/model.plan"] == Path("export/model.engine").read_bytes()
    )


@pytest.mark.parametrize(
    ("fields", "max_batch_size"),
    [({}, 4), ({"conditions": ("t > 0",)}, 4), ({"conditions": ("n != 3",)}, 0), ({"low": 2}, 0)],
)
def test_dynamic_batching_requires_every_batch_size_to_be_valid(gpu, fields, max_batch_size):
    publish_engines(save_graph(**fields))
    assert run_triton() == 0
    config = parse_config()
    assert (config.max_batch_size, config.HasField("dynamic_batching")) == (
        max_batch_size,
        max_batch_size > 0,
    )
    assert get_backend_shapes(config) == {
        "x": [-1, -1],
        "mask": [-1, -1],
        "y": [-1, -1],
        "score": [-1],
    }
    data_types = config.input[0].DESCRIPTOR.fields_by_name["data_type"].enum_type.values_by_number
    assert [data_types[tensor.data_type].name for tensor in config.input] == [
        "TYPE_FP32",
        "TYPE_INT64",
    ]


def test_output_without_leading_batch_axis_disables_batching(gpu):
    publish_engines(save_graph("(double[n, 3] x) => (double[3, n] y) { y = Transpose(x) }"))
    assert run_triton() == run_triton("--onnx", "--name=file") == 0
    assert (parse_config().max_batch_size, get_backend_shapes(parse_config())) == (
        0,
        {"x": [-1, 3], "y": [3, -1]},
    )
    assert (
        parse_config().input[0].data_type == parse_config("file").input[0].data_type - 1
    )  # FP32, and FP64.


def test_names_are_escaped(capsys):
    name = 'é" }\nbackend: "python" # \\\x1b[31m'
    proto = graphs.make_model("(float[n, 3] x) => (float[n, 3] y) { y = Neg(x) }")
    proto.graph.input[0].name = proto.graph.node[0].input[0] = name
    graphs.publish_export("out", graphs.save_model(Path("work"), proto))
    assert run_triton("--onnx", '--name=a"b') == 0
    config = parse_config('a"b')
    assert (config.input[0].name, config.backend, config.platform) == (name, "", "onnxruntime_onnx")
    assert "\x1b" not in capsys.readouterr().out


def test_constraints_that_triton_cannot_enforce_are_printed(gpu, capsys):
    path, partition = save_graph(conditions=("t % 2 == 0",))
    inputs = replace(partition.inputs[0], rejects=("nan",)), partition.inputs[1]
    publish_engines((path, replace(partition, inputs=inputs)))
    assert run_triton() == 0
    text = capsys.readouterr().out
    for constraint in "x.shape[1] % 2 == 0", "x[1] and mask[1] have one size", "x holds no nan":
        assert constraint in text
    assert "within" not in text
    assert run_triton("--onnx") == 0
    assert "x has a shape within [1..4, 1..4]" in capsys.readouterr().out


def test_missing_or_rtx_engine_suggests_build_or_onnx(capsys):
    path, partition = graphs.save_model(Path("work"), graphs.make_block(), "net")
    onnx.save(graphs.make_block(), path, save_as_external_data=True, location="net.onnx.data")
    graphs.publish_export("out", (path, partition))
    assert run_triton() == 1
    assert "`lightning-trt build out --backend tensorrt`" in capsys.readouterr().err
    assert main(["build", "out", "--backend=tensorrt_rtx"]) == 0
    assert run_triton() == 1
    assert "whose engines Triton does not load" in capsys.readouterr().err
    assert {path.name for path in Path().iterdir()} == {"work", "out"}

    assert run_triton("--onnx") == 0
    x = np.ones((1, 32, 8, 8), "float32")
    (y,) = onnxruntime.create_session(Path("repo/net/1/model.onnx")).run(None, {"x": x})
    np.testing.assert_allclose(y, graphs.compute_block_output(x), atol=0.02)


def test_scalar_output_is_rejected_for_engine(gpu, capsys):
    publish_engines(save_graph("(float[n] x) => (float y) { y = ReduceSum<keepdims = 0>(x) }"))
    assert (run_triton(), read_repository_files()) == (1, {})
    assert "The output 'y' of model.onnx is a scalar" in capsys.readouterr().err


def test_new_export_adds_version_and_preserves_config_edits(gpu, capsys):
    publish_engines(save_graph())
    assert run_triton() == run_triton() == 0
    publish_engines(save_graph(high=8))
    assert run_triton() == 0
    config = Path("repo/model/config.pbtxt")
    assert "max_batch_size: 8" in config.read_text()
    config.write_text(edited_config := config.read_text() + "instance_group { count: 2 }\n")
    publish_engines(save_graph(MASKED_SUM_GRAPH.replace("Mul", "Add"), high=8))
    assert run_triton() == 0
    assert config.read_text() == edited_config
    assert {*read_repository_files()} == {
        config.as_posix(),
        *(f"repo/model/{n}/model.plan" for n in (1, 2, 3)),
    }

    original_files = read_repository_files()
    publish_engines(save_graph(high=9))
    assert (run_triton(), read_repository_files()) == (1, original_files)
    assert "config.pbtxt was edited" in capsys.readouterr().err


@pytest.mark.parametrize("foreign_path", ["b/config.pbtxt", "b/1/model.plan", "b"])
def test_foreign_model_prevents_writing_any_partition(gpu, foreign_path, capsys):
    publish_engines(save_graph(name="a"), save_graph(name="b"))
    export_store.write_file(Path("repo", foreign_path).parent, Path(foreign_path).name, b"foreign")
    assert (run_triton(), read_repository_files()) == (1, {f"repo/{foreign_path}": b"foreign"})
    assert "was not written by lightning-trt" in capsys.readouterr().err
    assert run_triton("--name=../up") == 1
    assert run_triton("--name=net") == 0
    assert {path.name for path in Path("repo").iterdir()} == {"b", "net-a", "net-b"}
