"""Parse `config.pbtxt` with Triton's protobuf schema."""

import importlib.util
import runpy
from functools import cache
from pathlib import Path

import pytest
from google.protobuf import text_format


@cache
def _load_config_class():
    package = importlib.util.find_spec("tritonclient") or pytest.skip("needs tritonclient")
    try:  # By path, because the enclosing package imports gRPC.
        schema = runpy.run_path(str(Path(package.origin).parent / "grpc/model_config_pb2.py"))
    except Exception as error:
        pytest.skip(f"the schema needs a newer protobuf: {error}")
    return schema["ModelConfig"]


def parse_config(name="model"):
    """Return the configuration of the model `name` in the repository directory `repo`."""
    config = _load_config_class()()
    text_format.Parse(Path("repo", name, "config.pbtxt").read_text(), config)
    assert config.name == name
    return config


def get_backend_shapes(config):
    """Return the shapes that Triton passes to the backend, and assert its rules for `dims`."""
    shapes = {}
    for tensor in (*config.input, *config.output):
        assert tensor.dims and all(size > 0 or size == -1 for size in tensor.dims)
        assert config.max_batch_size or not tensor.HasField("reshape")
        dims = tensor.reshape.shape if tensor.HasField("reshape") else tensor.dims
        shapes[tensor.name] = [-1, *dims] if config.max_batch_size else list(dims)
    return shapes
