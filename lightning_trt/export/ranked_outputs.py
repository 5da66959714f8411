"""Find the outputs that derive from `ops.nms`, which are compared by matching their boxes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from lightning_trt.artifact.matching import NmsOutputs
from lightning_trt.capture.dataflow import Dataflow, Value
from lightning_trt.ops import nms


def find_ranked_outputs(flow: Dataflow, outputs: Mapping[str, Value]) -> Iterator[NmsOutputs]:
    """Group `outputs` by the last NMS operator that each depends on."""
    for op in reversed(flow.ops):
        if op.name != nms.__name__ or len(op.outputs) != 4:
            continue
        downstream = [flow.find_downstream(value)[1] for value in op.outputs]
        dependent = [(name, y) for name, y in outputs.items() if any(y in x for x in downstream)]
        boxes, scores, labels, count = fields = [
            next((name for name, y in dependent if y in values and _has_layout(y, source)), None)
            for source, values in zip(op.outputs, downstream, strict=True)
        ]
        if boxes is not None:
            per_box = (name for name, y in dependent if y.shape[:2] == op.outputs[1].shape)
            extras = tuple(name for name in per_box if name not in fields)
            yield (group := NmsOutputs(boxes, scores, labels, count, extras))
            outputs = {name: y for name, y in outputs.items() if name not in group.names}


def _has_layout(value: Value, source: Value) -> bool:
    """Whether `value` has the type and shape of `source`. Boxes may have 4 or more columns."""
    is_same = (value.is_floating, len(value.shape)) == (source.is_floating, len(source.shape))
    return is_same and value.shape[:2] == source.shape[:2] and min(value.shape[2:], default=4) >= 4
