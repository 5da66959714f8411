"""Name nodes after the user's modules, and remove the rest of the exporter's metadata.

That metadata contains source lines and file paths from the training machine.
"""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from lightning_trt.artifact import nodes
from lightning_trt.artifact.editing import KEEP_FP32_KEY, MODULE_KEY
from lightning_trt.artifact.operators import SMALL_SCATTER_KEY
from lightning_trt.export.passes.lower import POINT_METADATA_KEY

# The suffix in the name of the tensor that a quantization point's Q node outputs.
QUANTIZED_SUFFIX = "/codes"


def assign_modules(graph: ir.Graph, scope_paths: Mapping[str, str], default_path: str) -> None:
    """Tag each node with the path of its innermost module, given the paths by exporter scope."""
    for node in graph.all_nodes():
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
        if node.op_type in nodes.WEIGHTED_OPS and scopes and "batch_norm" in scopes[-1]:
            # After fusion with its BatchNorm, only the name of its weight identifies a layer.
            scopes.append((node.inputs[1].name or "").rpartition(".")[0])  # type: ignore[union-attr]
        paths = [scope_paths.get(scope) for scope in reversed(scopes)]
        if not scopes:  # A node that the optimizer created inherits the module of a predecessor.
            paths = [source.metadata_props.get(MODULE_KEY) for source in node.predecessors()]
        _filter_metadata(node, KEEP_FP32_KEY, SMALL_SCATTER_KEY)
        node.metadata_props[MODULE_KEY] = next(filter(None, paths), default_path)


def assign_names(graph: ir.Graph, input_names: Sequence[str], output_names: Sequence[str]) -> None:
    counts: Counter[str] = Counter()
    names: dict[ir.Value, str] = {}
    for node in graph.all_nodes():
        stem = f"{node.metadata_props.get(MODULE_KEY, '')}/{node.op_type}"
        node.name = f"{stem}_{counts[stem]}"
        counts[stem] += 1
        for index, value in enumerate(node.inputs):
            if value is not None and value.is_initializer():
                names.setdefault(value, f"{node.name}.input{index}")
        names.update({value: f"{node.name}.{index}" for index, value in enumerate(node.outputs)})
        if node.op_type == nodes.Q and POINT_METADATA_KEY in node.metadata_props:
            names[node.outputs[0]] = node.metadata_props[POINT_METADATA_KEY] + QUANTIZED_SUFFIX
        is_layer = node.op_type in nodes.WEIGHTED_OPS
        _filter_metadata(node, nodes.LAYER_KEY if is_layer else SMALL_SCATTER_KEY)
        node.doc_string = None
    names.update(zip(graph.outputs, output_names, strict=True))
    names.update(zip(graph.inputs, input_names, strict=True))
    for value, name in names.items():
        value.name = name
        value.metadata_props.clear()
    graph.metadata_props.clear()


def _filter_metadata(node: ir.Node, *retained_keys: str) -> None:
    for key in node.metadata_props.keys() - retained_keys:
        del node.metadata_props[key]
