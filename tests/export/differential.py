"""Export many functions as the outputs of one graph, without a Trainer, and compare with torch."""

import torch
from torch import nn

from lightning_trt import internals
from lightning_trt.artifact import editing, nodes, operators
from lightning_trt.artifact.manifest import Input, Output, Partition
from lightning_trt.build.selection import select_backend
from lightning_trt.capture.structure import flatten_value
from lightning_trt.export import kernels
from lightning_trt.export.passes import canonicalize, fold, fp32_regions, naming, narrow_integers
from lightning_trt.export.rewrites.mode import apply_rewrites, get_module_tensors
from lightning_trt.export.translations import translate_program
from lightning_trt.lowering import LOWERINGS, lower_file


def call_function(function, inputs):
    """Call `function` with the `inputs` that its parameters name, and list the output tensors."""
    code = function.__code__
    names = code.co_varnames[: code.co_argcount - len(function.__defaults__ or ())]
    return flatten_value(function(*(inputs[name] for name in names)))[0]


class _FunctionModule(nn.Module):
    def __init__(self, functions, input_names):
        super().__init__()
        self.functions = functions
        self.input_names = input_names

    def forward(self, *tensors):
        inputs = dict(zip(self.input_names, tensors, strict=True))
        with apply_rewrites(self, get_module_tensors(self)):
            return [y for function in self.functions for y in call_function(function, inputs)]


def export_graph(functions, inputs, dynamic_axes=(0,)):
    """Return the FP32 model of `functions`, after the passes that an export applies to it."""
    shapes = tuple(
        {axis: torch.export.Dim.AUTO for axis in dynamic_axes if axis < x.ndim}
        for x in inputs.values()
    )
    with kernels.disable_kernel_libraries():
        module = _FunctionModule(functions, list(inputs)).eval()
        program = internals.export_program(module, tuple(inputs.values()), (shapes,))
        model = translate_program(program, 20).model
    naming.assign_modules(model.graph, {}, "")
    fp32_regions.mark_fp32_regions(model)
    narrow_integers.widen_integers(model.graph)
    fold.fold_constants(model.graph)
    canonicalize.canonicalize_operators(model.graph)
    editing.simplify_model(model)
    assert not operators.find_unsupported_nodes(model, plugins=False)
    return model


def save_graph(model, inputs, directory):
    """Save `model`, and return its path and a partition with the static shapes of `inputs`."""
    graph = model.graph
    naming.assign_names(graph, list(inputs), [f"y{i}" for i in range(len(graph.outputs))])
    specs = tuple(
        Input(name, value.dtype.numpy().name, *[tuple(x.shape)] * 3, (None,) * x.ndim)
        for value, (name, x) in zip(graph.inputs, inputs.items(), strict=True)
    )
    outputs = tuple(Output(value.name, value.dtype.numpy().name) for value in graph.outputs)
    partition = Partition("model", "", arguments={}, result={}, inputs=specs, outputs=outputs)
    path = directory / partition.onnx_name
    nodes.save_model(model, path)
    return path, partition


class Comparison:
    """The outputs of a dict of `functions`, exported with `examples` and run on `inputs`."""

    def __init__(self, functions, examples, inputs, directory, dynamic_axes=(0,)):
        model = export_graph(list(functions.values()), examples, dynamic_axes)
        self.path, self.partition = save_graph(model, inputs, directory)
        self.inputs = inputs
        self.expected = {name: call_function(f, inputs) for name, f in functions.items()}
        self._actual = {}

    def get_actual(self, backend, name):
        """Return the outputs of the function `name` on `backend`.

        If `backend` is the name of a lowering, the lowered file runs on ONNX Runtime.
        """
        if backend not in self._actual:
            lowerings = [backend] if backend in LOWERINGS else []
            with lower_file(self.path, lowerings) as (path, applied):
                assert list(applied) == lowerings
                runtime = select_backend("onnxruntime" if lowerings else backend, False)
                outputs = iter(runtime.open(path, self.partition)(self.inputs).values())
            self._actual[backend] = {
                key: [next(outputs) for _ in tensors] for key, tensors in self.expected.items()
            }
        return self._actual[backend][name]

    def assert_close(self, backend, name, rtol, atol, mask=None):
        """Compare the outputs of the function `name` with torch's, where `mask` is true if set."""
        pairs = zip(self.get_actual(backend, name), self.expected[name], strict=True)
        for actual, expected in pairs:
            tolerances = {"rtol": rtol, "atol": atol} if expected.is_floating_point() else {}
            if mask is not None:
                actual = actual.where(mask, expected)
            torch.testing.assert_close(actual, expected, equal_nan=True, **tolerances)
