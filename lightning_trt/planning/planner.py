"""Make a plan from the dataflows of traced calls."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from networkx.utils import UnionFind
from torch import nn

from lightning_trt.capture.dataflow import Dataflow, Op, Value
from lightning_trt.capture.modules import Modules
from lightning_trt.capture.operators import ATTENTION, UNCOUNTED, UNQUANTIZED_WORK_REASONS
from lightning_trt.internals import Conv
from lightning_trt.planning import adapters, relu_fusion, rules
from lightning_trt.planning.boundaries import Use, find_boundaries
from lightning_trt.planning.coupling import pair_mlp_layers
from lightning_trt.planning.plan import OperatorKey, Plan, QuantizationPoint
from lightning_trt.planning.rules import MIN_FEATURE_COUNT
from lightning_trt.quant.formats import INT8, SCHEMES, Scheme

# A layer's scheme (None is float), and the reason if that is not the requested scheme.
Choice = tuple[Scheme | None, str]
Choices = dict[OperatorKey, Choice]

EXCLUDED_REASON = "named in `exclude`"
_NARROW_REASON = f"fewer than {MIN_FEATURE_COUNT} features on one side, where {{}} is no faster"
_PATCH_EMBEDDING_REASON = "a patch embedding, whose few channels TensorRT pads to 32 in {}"
_FLOAT_MLP_REASON = "the first layer of an MLP whose second is float"
# Narrow layers and patch embeddings stay quantized if they exceed this fraction of all MACs.
_NEGLIGIBLE_MAC_FRACTION = 0.05


def make_plan(
    modules: Modules,
    targets: tuple[str, ...],
    flows: Sequence[Dataflow],
    training_flows: Sequence[Dataflow],
    excluded: set[str],
    requested_schemes: Mapping[str, Scheme] | None = None,
    merges_adapters: bool = True,
) -> Plan:
    """Plan the export `targets` from eval-mode `flows` and the same calls' `training_flows`.

    `excluded` and `requested_schemes` hold module paths. The default scheme is INT8. With
    `merges_adapters`, the adapters are first removed from all flows, in place.
    """
    schemes = defaultdict(lambda: SCHEMES["int8"], requested_schemes or {})
    all_flows = [*flows, *training_flows]
    for flow in dict.fromkeys(all_flows) if merges_adapters else ():
        adapters.merge_adapters(flow, excluded)
    merge_scopes = _collect_merge_scopes(all_flows)
    ops = [op for flow in flows for op in flow.ops]
    calls_by_key: dict[OperatorKey, list[Op]] = defaultdict(list)
    for op in ops:
        calls_by_key[op.key].append(op)
    layers = {key: calls for key, calls in calls_by_key.items() if _is_layer(calls)}
    choices = _choose_schemes(layers, excluded, schemes)
    choices |= _find_float_mlp_layers(choices, ops)
    formats = {key: scheme.input_format for key, (scheme, _) in choices.items() if scheme}
    int8_keys = [key for key, format in formats.items() if format and format.has_weightless_kernels]
    context = rules.RuleContext(ops, {op for key in int8_keys for op in layers[key]})
    hidden_keys = _find_hidden_operators(flows, training_flows)
    shared_keys = {op.key for flow in all_flows for op in flow.ops if _has_shared_weight(op)}
    call_counts = (Counter(op.key for op in flow.ops) for flow in flows)
    repeated_keys = {key for counts in call_counts for key in counts if counts[key] > 1}

    namer = _PointNamer({key[0] for key, (op, *_) in layers.items() if op.linear_form is None})
    uses: dict[QuantizationPoint, list[Use]] = {}
    for key, calls in calls_by_key.items():
        path, kind, index = key
        if kind is not None and key in layers:
            operands = {calls[0].data_index}
        elif kind is not None and kind in rules.RULES and path not in excluded:
            operands = set.intersection(*(set(rules.RULES[kind](op, context)) for op in calls))
        else:
            continue
        weight = calls[0].weight
        for operand in sorted(operands):
            point = QuantizationPoint(
                namer.assign_name(path, kind, index, operand, calls[0].linear_form is None),
                *(path, kind, index, operand),
                *_unpack_choice(choices.get(key)),
                weight_shape=weight.shape if weight else (),
                macs=sum(op.macs for op in calls),
                is_hidden_in_training=key in hidden_keys,
                has_exclusive_weight=key in layers and key not in shared_keys,
                is_repeated=key in repeated_keys,
                merge_scopes=merge_scopes.get(key, ()),
            )
            # Attention's operands are internal to it, so they share no group and no boundary.
            uses[point] = [] if kind == ATTENTION else [(op, operand) for op in calls]

    groups = _assign_groups({point: uses[point] for point in uses if point.input_format})
    group_by_use = {use: groups[point] for point in groups for use in uses[point]}
    relu_paths = relu_fusion.find_fusible_relus(modules, all_flows)
    boundaries, covered_uses = find_boundaries(flows, training_flows, group_by_use, relu_paths)
    covered = {point for point in uses if uses[point] and covered_uses.issuperset(uses[point])}
    points = [replace(p, group=groups.get(p, p.name), uses_boundary=p in covered) for p in uses]
    points += _create_unquantized_points(flows, namer)
    traced_paths = {frame.path for flow in flows for frame in flow.root.walk_frames()}
    # The other layers in a merged layer are inactive adapters, which are merged once they run.
    frames = (frame for flow in all_flows for frame in flow.root.walk_frames())
    traced_paths.update(
        modules.get_subtrees(*(x.path for x in frames if adapters.is_merged_layer(x)))
    )
    for path, module in modules.get_subtrees(*targets).items():
        if path not in traced_paths:
            points += _create_untraced_points(path, module, namer, path in excluded, schemes[path])
    return Plan(targets, tuple(points), boundaries)


def make_float_plan(flow: Dataflow) -> Plan | None:
    """Return a plan that only applies the merges of `flow`, or None if it has no merged layer."""
    if not (scopes := _collect_merge_scopes([flow])):
        return None
    layers = {op.key: op for op in flow.ops if op.weight is not None}
    points = []
    for key, op in layers.items():
        path, kind, index = key
        assert kind is not None and op.weight is not None
        name = f"{path}:{kind}{index}"
        point = QuantizationPoint(name, path, kind, index, op.data_index, group=name)
        points.append(
            replace(point, weight_shape=op.weight.shape, merge_scopes=scopes.get(key, ()))
        )
    return Plan((flow.root.path,), tuple(points))


def _collect_merge_scopes(flows: Sequence[Dataflow]) -> dict[OperatorKey, tuple[str, ...]]:
    paths = defaultdict(set)
    for op in (op for flow in flows for op in flow.ops):
        if op.merge_scope is not None:
            paths[op.key].add(op.merge_scope.path)
    return {key: tuple(sorted(paths[key])) for key in paths}


class _PointNamer:
    """Gives a module's path to its first standard layer, or else to its first weighted operator."""

    def __init__(self, standard_layer_paths: set[str]) -> None:
        self._used_names = {""}
        self._reserved_names = standard_layer_paths

    def assign_name(self, path: str, kind: str, index: int, operand: int, is_standard: bool) -> str:
        if kind in rules.RULES:
            return f"{path}:{kind}{index}.{operand}"
        is_used = path in self._used_names or (not is_standard and path in self._reserved_names)
        name = f"{path}:{kind}{index}" if is_used else path
        self._used_names.add(name)
        return name


def _is_layer(calls: list[Op]) -> bool:
    return all(op.weight for op in calls) and len({op.data_index for op in calls}) == 1


def _has_shared_weight(op: Op) -> bool:
    if (weight := op.weight) is None:
        return False
    return weight.producer is not None or any(c.weight is not weight for c in weight.consumers)


def _create_unquantized_points(
    flows: Sequence[Dataflow], namer: _PointNamer
) -> Iterator[QuantizationPoint]:
    """Yield a float point per module and kind of unquantizable work, so that its MACs count."""
    totals = {(path, UNCOUNTED): 0 for flow in flows for path in flow.uncounted_modules}
    for op in (op for flow in flows for op in flow.ops):
        if op.unquantized_work is not None:
            key = op.frame.path, op.unquantized_work[0]
            totals[key] = totals.get(key, 0) + op.macs
    for (path, kind), macs in totals.items():
        name = namer.assign_name(path, kind, 0, 0, is_standard=False)
        reason = UNQUANTIZED_WORK_REASONS[kind]
        yield QuantizationPoint(name, path, kind, 0, 0, reason=reason, group=name, macs=macs)


def _unpack_choice(choice: Choice | None) -> tuple[Any, Any, str]:
    """Return a point's input format, weight format and reason. Only a layer has a `choice`."""
    if choice is None:
        return INT8, None, ""
    scheme, reason = choice
    return (scheme.input_format, scheme.weight_format, reason) if scheme else (None, None, reason)


def _choose_schemes(
    layers: dict[OperatorKey, list[Op]], excluded: set[str], schemes: Mapping[str, Scheme]
) -> Choices:
    after_gelu = {r.key for op, *_ in layers.values() for r in rules.find_gelu_readers(op)}
    macs = {key: sum(op.macs for op in calls) for key, calls in layers.items()}
    choices: Choices = {}
    slow_layers = defaultdict(list)
    for key, calls in layers.items():
        op = calls[0]
        assert op.kind is not None and op.weight is not None
        if op.frame.path in excluded:
            choices[key] = None, EXCLUDED_REASON
        elif not all(call.weight and call.weight.is_static for call in calls):
            choices[key] = None, "its weight is computed from the input"
        else:
            groups = _count_conv_groups(op, op.weight)
            choices[key] = schemes[op.frame.path].select_for_layer(op.kind, op.weight.shape, groups)
            scheme = choices[key][0]
            # After a quantized product and a GELU, a float layer is reported to give NaN.
            if scheme and rules.is_narrow_layer(op.kind, op.weight.shape) and key not in after_gelu:
                slow_layers[_NARROW_REASON].append(key)
            elif scheme and scheme.input_format and rules.is_patch_embedding(op):
                slow_layers[_PATCH_EMBEDDING_REASON].append(key)
    for reason, keys in slow_layers.items():
        if sum(macs[key] for key in keys) <= _NEGLIGIBLE_MAC_FRACTION * sum(macs.values()):
            choices |= {key: (None, reason.format(choices[key][0])) for key in keys}
    return choices


def _find_float_mlp_layers(choices: Choices, ops: Sequence[Op]) -> Choices:
    """Make float the first layer of each MLP whose second is, unless no layer would remain."""
    quantized = {key for key, (scheme, _) in choices.items() if scheme and scheme.input_format}
    pairs = pair_mlp_layers(ops).items()
    keys = quantized & {first for second, first in pairs if second not in quantized}
    return dict.fromkeys(keys, (None, _FLOAT_MLP_REASON)) if keys < quantized else {}


def _count_conv_groups(op: Op, weight: Value) -> int:
    if op.kind not in ("conv", "conv_transpose"):
        return 1
    features = op.inputs[0] if op.kind == "conv" else op.outputs[0]
    return features.shape[1 - len(weight.shape)] // weight.shape[1]


def _find_hidden_operators(
    flows: Sequence[Dataflow], training_flows: Sequence[Dataflow]
) -> set[OperatorKey]:
    """Return the operators that a function mode would miss or misidentify in a training step."""
    counts = {f.path: f.kind_counts for flow in training_flows for f in flow.root.walk_frames()}
    keys = {op.key for flow in (*flows, *training_flows) for op in flow.ops if op.is_recomputed}
    for op in (op for flow in flows for op in flow.ops):
        eval_counts = op.frame.kind_counts
        if op.kind and counts.get(op.frame.path, eval_counts).get(op.kind) != eval_counts[op.kind]:
            keys.add(op.key)
    return keys


def _assign_groups(uses: dict[QuantizationPoint, list[Use]]) -> dict[QuantizationPoint, str]:
    """Name each point's group after the first point that reads the same values in its format."""
    groups = UnionFind()
    for point, point_uses in uses.items():
        pending = [op.operands[operand] for op, operand in point_uses]
        visited = set()
        while pending:
            value = pending.pop()
            if value is None or value.is_static or value in visited:
                continue
            visited.add(value)
            if value.producer is not None and value.producer.name in rules.COMMUTING_OPS:
                pending += value.producer.inputs
        groups.union(point, *((value, point.input_format) for value in visited))
    names: dict[object, str] = {}
    return {point: names.setdefault(groups[point], point.name) for point in uses}


def _create_untraced_points(
    path: str, module: nn.Module, namer: _PointNamer, excluded: bool, scheme: Scheme
) -> Iterator[QuantizationPoint]:
    """Yield the points of a layer that has not run. Each is calibrated alone once it runs."""
    kind = "linear"
    if isinstance(module, Conv):
        kind = "conv_transpose" if module.transposed else "conv"
        shape = (module.out_channels, module.in_channels // module.groups, *module.kernel_size)
    elif isinstance(module, nn.Linear):
        shape = (module.out_features, module.in_features)
    elif isinstance(module, nn.MultiheadAttention):
        shape = (module.embed_dim, module.embed_dim)
    else:
        return
    groups = module.groups if isinstance(module, Conv) else 1
    choice = (None, EXCLUDED_REASON) if excluded else scheme.select_for_layer(kind, shape, groups)
    if choice[0] and rules.is_narrow_layer(kind, shape):
        choice = None, _NARROW_REASON.format(choice[0])
    fields = _unpack_choice(choice)
    for index in range(4 if isinstance(module, nn.MultiheadAttention) else 1):
        name = namer.assign_name(path, kind, index, 0, is_standard=True)
        yield QuantizationPoint(name, path, kind, index, 0, *fields, group=name, is_untraced=True)
