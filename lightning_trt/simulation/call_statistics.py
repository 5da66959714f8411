"""The statistics of real calls that an export needs, in a form that a checkpoint may store."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_trt.artifact.comparator import FP16_CHANNEL, FP16_RESULT, compute_rms
from lightning_trt.capture import tensor_statistics
from lightning_trt.capture.calls import Call
from lightning_trt.capture.dataflow import Value
from lightning_trt.capture.modules import Modules
from lightning_trt.capture.patching import Args, Function, Kwargs, Patches
from lightning_trt.capture.replica import open_replica
from lightning_trt.capture.structure import flatten_value
from lightning_trt.capture.tracer import Tracer
from lightning_trt.internals import get_view_base, is_in_func_transform
from lightning_trt.simulation import replay
from lightning_trt.simulation.simulation import Simulation

_MAX_BATCH_SIZE = 4
_SAMPLED_ELEMENT_COUNT = 251
# A lower value is the fill value of an attention mask.
_MIN_DATA_VALUE = -1e8
# At this ratio of a value to its variation, FP16 rounding is about 1% of the variation.
_SENSITIVE_MAGNITUDE_RATIO = 50


@dataclass
class Statistics:
    # By module path, then by tensor name.
    inputs: dict[str, tensor_statistics.NamedStatistics] = field(default_factory=dict)
    # By module path: the range of the absolute maxima of the tensors in the module's own code.
    abs_max_ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    # Modules that compute with coordinates or large offsets, which FP16 cannot resolve.
    precision_sensitive_modules: set[str] = field(default_factory=set)

    def to_dict(self) -> dict[str, Any]:
        return {
            "inputs": {path: tensor_statistics.to_tuples(x) for path, x in self.inputs.items()},
            "peaks": self.abs_max_ranges,
            "coarse": sorted(self.precision_sensitive_modules),
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Statistics:
        inputs = {path: tensor_statistics.from_tuples(x) for path, x in stored["inputs"].items()}
        return cls(inputs, stored["peaks"], set(stored["coarse"]))

    def map_paths(self, map_path: Callable[[str], str]) -> Statistics:
        return Statistics(
            {map_path(path): inputs for path, inputs in self.inputs.items()},
            {map_path(path): bounds for path, bounds in self.abs_max_ranges.items()},
            set(map(map_path, self.precision_sensitive_modules)),
        )


def measure_statistics(
    modules: Modules, calls: Sequence[Call], simulation: Simulation | None
) -> Statistics:
    """Measure a few samples of `calls` in float. A call that raises adds only input statistics.

    FP16 errors that are smaller than the quantization error of `simulation` are ignored.
    """

    def simulate_call(call: Call) -> list[Tensor]:
        return _list_float_tensors(replay.run_call(modules, simulation, call))

    statistics = Statistics()
    for path in sorted({call.path for call in calls}):
        module_calls = [call for call in calls if call.path == path]
        tensors = defaultdict(list)
        for name, tensor in (item for call in module_calls for item in call.named_tensors.items()):
            tensors[name].append(tensor)
        statistics.inputs[path] = tensor_statistics.summarize_tensors(tensors)
        for first, second in _iterate_call_pairs(module_calls):
            try:
                probes = [_Probe(modules, call) for call in (first, second)]
            except Exception:
                continue
            for module_path, abs_max in (item for p in probes for item in p.list_abs_maxima()):
                low, high = statistics.abs_max_ranges.get(module_path, (abs_max, abs_max))
                statistics.abs_max_ranges[module_path] = min(low, abs_max), max(high, abs_max)
            if candidates := _find_low_variation_modules(*probes):
                results = [p.results for p in (*probes, _Probe(modules, first, is_rounding=True))]
                # The float result as the baseline comes first, since it needs no simulation.
                if any(map(_exceeds_tolerance, *results, results[0])) and any(
                    map(_exceeds_tolerance, *results, simulate_call(first))
                ):
                    statistics.precision_sensitive_modules |= candidates
            break
    return statistics


def _iterate_call_pairs(calls: Sequence[Call]) -> Iterator[tuple[Call, Call]]:
    """Yield pairs of calls with equal shapes and different data, the smallest batch first."""
    first = calls[0]
    last = next(call for call in reversed(calls) if call.tensor_signature == first.tensor_signature)
    size = min(first.batch_size, last.batch_size, _MAX_BATCH_SIZE)
    small_pair = first.resize_batch(size), last.resize_batch(size, 1 if last is first else 0)
    for a, b in (small_pair, (first, last)):
        shapes = {k: tuple(map(min, x, b.named_shapes[k])) for k, x in a.named_shapes.items()}
        yield a.resize_inputs(shapes), b.resize_inputs(shapes)


class _Probe(Tracer):
    """Runs `call` on a replica, and samples each float tensor that depends on the input.

    With `is_rounding`, each of these tensors is rounded to the precision of FP16.
    """

    def __init__(self, modules: Modules, call: Call, is_rounding: bool = False) -> None:
        # For each use of a tensor: the module's path, the absolute maximum, and sampled elements.
        self.records: list[tuple[str, Tensor, Tensor]] = []
        self._is_rounding = is_rounding
        self._summaries: dict[Value, tuple[Tensor, Tensor]] = {}
        with open_replica(modules, call) as replica:
            super().__init__(replica.modules.get_subtrees(call.path), Patches())
            self.results = _list_float_tensors(replica.run_call(call))

    def handle_operator(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        ops = self.flows[-1].ops
        previous_count = len(ops)
        result = super().handle_operator(function, args, kwargs)
        if len(ops) == previous_count or is_in_func_transform():
            return result
        op = ops[-1]
        for value, tensor in zip(op.outputs, flatten_value(result)[0] or args[:1], strict=False):
            if value.is_floating and not value.is_static and value.shape and tensor.numel():
                is_float32 = tensor.dtype is torch.float32
                if self._is_rounding and is_float32 and get_view_base(tensor) is None:
                    mantissa, exponent = tensor.frexp()  # So that FP16's range does not apply.
                    tensor.copy_(mantissa.half().float().ldexp(exponent))
                flat = tensor.detach().to_dense().flatten().float()
                abs_max = flat.where(flat > _MIN_DATA_VALUE, 0).abs().nan_to_num(0.0, 0.0).amax()
                stride = len(flat) // _SAMPLED_ELEMENT_COUNT | 1
                self._summaries[value] = abs_max, flat[::stride].clone()
        summaries = (self._summaries[v] for v in (*op.inputs, *op.outputs) if v in self._summaries)
        self.records += [(op.frame.path, *summary) for summary in summaries]
        return result

    def list_abs_maxima(self) -> list[tuple[str, float]]:
        """Return each record's module path and nonzero maximum. Two digits reveal no data."""
        if not self.records:
            return []
        paths, tensors, _ = zip(*self.records, strict=True)
        maxima = torch.stack([tensor.to(tensors[0].device) for tensor in tensors]).tolist()
        return [(path, float(f"{x:.1e}")) for path, x in zip(paths, maxima, strict=True) if x]


def _list_float_tensors(result: Any) -> list[Tensor]:
    return [tensor.cpu() for tensor in flatten_value(result)[0] if tensor.is_floating_point()]


def _find_low_variation_modules(first: _Probe, second: _Probe) -> set[str]:
    """Return the modules with a tensor that varies little between calls, relative to its size."""
    paths = set()
    for (path, _, x), (other_path, _, y) in zip(first.records, second.records, strict=False):
        if path == other_path and path not in paths and x.shape == y.shape:
            variation = (x.cpu() - y.cpu()).abs()
            is_varying = variation > 0
            is_sensitive = x.cpu().abs() > _SENSITIVE_MAGNITUDE_RATIO * variation
            if (is_varying & is_sensitive).sum() > is_varying.sum() / 4:
                paths.add(path)
    return paths


def _exceeds_tolerance(exact: Tensor, other: Tensor, rounded: Tensor, baseline: Tensor) -> bool:
    """Whether `rounded` is far from `exact`, compared with an `other` call and with `baseline`."""
    if not exact.shape == other.shape == rounded.shape == baseline.shape or not exact.numel():
        return False
    differences = ((x - exact).nan_to_num(0.0, 0.0, 0.0) for x in (rounded, other, baseline))
    arrays = [difference.double().numpy(force=True) for difference in differences]
    for axis in (None, *({1, exact.ndim - 1} if exact.ndim > 1 else ())):
        error, distance, noise = (compute_rms(array, axis) for array in arrays)
        variation = distance / 2**0.5  # Both calls vary, so their distance has twice the variance.
        tolerance = FP16_RESULT if axis is None else FP16_CHANNEL
        is_large = error > tolerance.relative * variation
        is_exceeded = is_large & (error > tolerance.noise_factor * noise)
        if (is_exceeded & (variation > 0)).any():
            return True
    return False
