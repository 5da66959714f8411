"""Group the points that must fall back to float together, because TensorRT fuses them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from lightning_trt.capture.dataflow import Op
from lightning_trt.capture.operators import ATTENTION
from lightning_trt.planning import rules
from lightning_trt.planning.plan import OperatorKey, QuantizationPoint


def pair_mlp_layers(ops: Sequence[Op]) -> dict[OperatorKey, OperatorKey]:
    """Map the second matrix product of each `product, GELU, product` to the first.

    A quantized first layer with a float second one is reported to give NaN on TensorRT 10.16 and
    11.3. Longer chains are omitted, since another float layer would only move that pattern.
    """
    layers = [op for op in ops if op.weight is not None]
    pairs = {r.key: op.key for op in layers for r in rules.find_gelu_readers(op) if r.weight}
    return {second: first for second, first in pairs.items() if first not in pairs}


def group_sibling_products(ops: Sequence[Op]) -> list[list[Op]]:
    """Group the matrix products of one module that read one tensor, such as Q, K and V.

    TensorRT fuses a group into one kernel if all its members have the same format.
    """
    groups = defaultdict(list)
    for op in ops:
        if op.weight is not None and not (op.kind or "").startswith("conv"):
            groups[op.operands[op.data_index], op.frame.path.rpartition(".")[0]].append(op)
    return list(groups.values())


def _group_squeeze_excite_ops(ops: Sequence[Op]) -> list[list[Op]]:
    """Group the pools and multiplies of one tensor, which is written once if they agree."""
    groups = defaultdict(list)
    for op in (op for op in ops if op.kind in ("pool", "mul")):
        for value in (value for value in op.inputs if not value.is_static):
            groups[value].append(op)
    return [group for group in groups.values() if any(op.kind == "pool" for op in group)]


def find_projections(ops: Sequence[Op]) -> dict[OperatorKey, OperatorKey]:
    """Map each attention to the layer that reads its output."""
    readers = {op: rules.find_data_readers(op.outputs[0]) for op in ops if op.kind == ATTENTION}
    return {op.key: reader.key for op in readers for reader in readers[op] if reader.weight}


def group_float_points(
    points: Iterable[QuantizationPoint], ops: Sequence[Op]
) -> list[tuple[QuantizationPoint, ...]]:
    """Return each operator's `points`, then those that must be float with them. Groups overlap."""
    points_by_key = defaultdict(list)
    for point in points:
        points_by_key[point.key].append(point)
    dependents = defaultdict(list)
    for second, first in pair_mlp_layers(ops).items():
        dependents[second].append(first)
    for attention, projection in find_projections(ops).items():
        dependents[projection].append(attention)
    for siblings in (*group_sibling_products(ops), *_group_squeeze_excite_ops(ops)):
        for op in siblings:
            dependents[op.key] += [sibling.key for sibling in siblings]
    groups: dict[frozenset[OperatorKey], tuple[QuantizationPoint, ...]] = {}
    for key in points_by_key:
        keys = [key]
        for member in keys:
            keys += [other for other in dict.fromkeys(dependents[member]) if other not in keys]
        group = tuple(point for member in keys for point in points_by_key.get(member, ()))
        groups.setdefault(frozenset(keys), group)
    return list(groups.values())
