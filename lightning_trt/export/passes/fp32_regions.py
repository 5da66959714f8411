"""Mark as FP32 the nodes between the Enter and Leave placeholders that a rewrite inserted."""

from __future__ import annotations

import onnx_ir as ir

from lightning_trt.artifact import editing

DOMAIN = "lightning_trt.precise"
ENTER = "Enter"
LEAVE = "Leave"


def mark_fp32_regions(model: ir.Model) -> None:
    depths: dict[ir.Node, int] = {}
    for node in model.graph:
        sources = (x for x in node.predecessors() if x.op_type not in ("Shape", "Size"))
        depth = max((depths[source] for source in sources), default=0)
        if node.domain == DOMAIN:
            depth = depth + 1 if node.op_type == ENTER else max(depth - 1, 0)
        elif depth:
            node.metadata_props[editing.KEEP_FP32_KEY] = "true"
        depths[node] = depth
    for node in [node for node in model.graph if node.domain == DOMAIN]:
        assert node.inputs[0] is not None
        editing.bypass_node(node, node.inputs[0])
    model.opset_imports.pop(DOMAIN, None)
