"""Finalize an exported FP32 graph: add NaN guards, convert to FP16, assign names and validate."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from copy import copy
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from lightning_trt.artifact import checker, editing, nodes
from lightning_trt.artifact.manifest import NON_FINITE, Partition
from lightning_trt.capture.modules import format_module_path
from lightning_trt.errors import LightningTRTError
from lightning_trt.export.passes import half, naming, nans
from lightning_trt.export.probing import Arrays
from lightning_trt.lowering import attention, scales


def add_non_finite_rejections(
    partition: Partition, draft_model: ir.Model, samples: Sequence[Arrays]
) -> Partition:
    """Make each input reject NaN or infinity that would reach a layer, unless `samples` have it."""
    predicates = dict(zip(NON_FINITE, (np.isnan, np.isinf), strict=True))
    inputs = []
    for spec, value in zip(partition.inputs, draft_model.graph.inputs, strict=True):
        kinds = nans.find_unhandled_non_finite(value)
        rejected = (k for k in kinds if not any(predicates[k](x[spec.name]).any() for x in samples))
        inputs.append(replace(spec, rejects=tuple(rejected)))
    return replace(partition, inputs=tuple(inputs))


def copy_draft(draft_model: ir.Model, uses_half: bool = False) -> ir.Model:
    """Return a copy of `draft_model` for `finalize_model`."""
    model = draft_model.clone()
    for value in ir.convenience.create_value_mapping(model.graph).values():
        value.type = copy(value.type)  # A clone shares type objects, and `dtype` mutates them.
    if uses_half:
        # Split first, so that each bias gets its own precision and no small scale is rounded again.
        scales.split_scales(list(filter(nodes.is_quantized_product, model.graph)))
    return model


def finalize_model(
    model: ir.Model,
    partition: Partition,
    half_nodes: Collection[ir.Node] = (),
    should_guard_nans: bool = False,
) -> None:
    """Finalize `model` in place, in FP32 except for `half_nodes`."""
    tensors = [value.const_value for value in model.graph.initializers.values()]
    if should_guard_nans:
        nan_inputs = [spec.name for spec in partition.inputs if "nan" not in spec.rejects]
        nans.add_nan_guards(model.graph, nan_inputs)
    if half_nodes:
        half.convert_to_half(model, set(half_nodes))
    attention.isolate_float_attention(model.graph)
    editing.simplify_model(model)
    input_names = [spec.name for spec in partition.inputs]
    naming.assign_names(model.graph, input_names, [spec.name for spec in partition.outputs])
    if errors := checker.find_qdq_errors(model):
        module_name = format_module_path(partition.module)
        if any(tensor is not None and np.isnan(tensor.numpy()).any() for tensor in tensors):
            raise LightningTRTError(
                f"The weights or ranges of {module_name} hold NaN, so training has diverged. "
                "Check the data and the learning rate, or export an earlier checkpoint."
            )
        raise LightningTRTError(
            f"The graph of {module_name} is not valid Q/DQ: {errors[0]}. Add that layer to "
            "`QATCallback(exclude=[...])`, and please report this."
        )
