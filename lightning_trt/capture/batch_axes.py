"""Find the batch axis of each tensor of a call, by running the model at two batch sizes.

A layout, which is one axis for each tensor, is the batch if repeating a sample along those axes
repeats its outputs and changes no others. A time axis fails that test, since its steps interact,
and the model rejects another size for an axis of layers or features.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import islice, product

import torch
from torch import Tensor

from lightning_trt.artifact import images
from lightning_trt.capture.calls import BatchAxes, Call, TensorSignature
from lightning_trt.capture.modules import Modules
from lightning_trt.capture.replica import Replica, open_replica
from lightning_trt.capture.sharding import is_sharded
from lightning_trt.capture.structure import flatten_value

# The samples of the larger batch, as indices into the smaller. Their order is kept, since a packed
# sequence may need sorted lengths.
_REPEATED_INDICES = [0, 0, 1]
_SMALL_BATCH_SIZE = 2
_LARGE_BATCH_SIZE = len(_REPEATED_INDICES)
# The error, relative to an output's norm, that another kernel for another batch size may cause.
_RELATIVE_TOLERANCE = 2e-3
# These limit the layouts that are listed for one size, tried in all, and run to completion.
_MAX_LISTED_COUNT = 4096
_MAX_TRIED_COUNT = 48
_MAX_COMPLETED_COUNT = 8


class BatchAxisFinder:
    """Sets `Call.batch_axes`. The model runs only for the first call of each tensor signature."""

    def __init__(self, modules: Modules) -> None:
        self._modules = modules
        self._layouts: dict[TensorSignature, BatchAxes | None] = {}

    def annotate_call(self, call: Call) -> Call:
        signature = call.tensor_signature
        if signature not in self._layouts:
            if not call.batch_size or is_sharded(self._modules):
                return call
            self._layouts[signature] = find_batch_axes(self._modules, call)
        layout = self._layouts[signature]
        return call if layout == call.batch_axes else replace(call, batch_axes=layout)


def find_batch_axes(modules: Modules, call: Call) -> BatchAxes | None:
    """Return the layout that the most outputs confirm, or None if the model mixes its samples."""
    first_argument = next(iter(call.arguments.values()), None)
    if isinstance(first_argument, list) and images.is_image_list(first_argument):
        return None  # The list is the batch.
    best_layout = None
    best_score = 0.0
    completed_count = 0
    with suppress(Exception), open_replica(modules, call) as replica:
        for layout in islice(_iterate_layouts(call), _MAX_TRIED_COUNT):
            try:
                score = _score_layout(replica, replace(call, batch_axes=layout))
            except Exception:  # The model rejects other sizes on these axes.
                continue
            if score > best_score:
                best_layout = layout
                best_score = score
            completed_count += 1
            if score == 1 or completed_count == _MAX_COMPLETED_COUNT:
                break
    return best_layout


def _iterate_layouts(call: Call) -> Iterator[BatchAxes]:
    """Yield the layouts whose axes have one size, most plausible first. The first is axis 0."""
    default = replace(call, batch_axes=None).batched_axes
    if default:
        yield {}
    shapes = call.named_shapes
    # The items of a sequence that have equal shapes, as the states of an LSTM do, share an axis.
    groups = defaultdict(list)
    paths = dict(zip(call.tensor_names, call.structure.iterate_tensor_paths(), strict=True))
    for name, path in paths.items():
        groups[tuple(type(key) is int or key for key in path), shapes[name]].append(name)
    layouts: list[dict[str, int]] = []
    for size in {size for shape in shapes.values() for size in shape if size}:
        options = [[*(i for i, n in enumerate(shape) if n == size), None] for _, shape in groups]
        for axes in islice(product(*options), _MAX_LISTED_COUNT):
            pairs = zip(groups.values(), axes, strict=True)
            layouts.append({n: axis for names, axis in pairs if axis is not None for n in names})
    for layout in sorted(layouts, key=_rank_layout):
        if layout and layout != default:
            yield dict.fromkeys(shapes) | layout


def _rank_layout(layout: Mapping[str, int]) -> tuple[bool, int, int, list[int]]:
    """Return a sort key that prefers the first two axes, many tensors, and then early axes."""
    axes = list(layout.values())
    return max(axes, default=0) > 1, -len(axes), sum(axes), axes


def _score_layout(replica: Replica, call: Call) -> float:
    """Return the fraction of the outputs that confirm the `batch_axes` of `call`.

    An output that does not change counts too, unless no output follows the batch.
    """
    # Unlike `resize_batch`, this clamps integers that may index the truncated axis.
    small_call = call.resize_inputs(call.get_batch_shapes(_SMALL_BATCH_SIZE))
    small = _run_call(replica, small_call)
    large = _run_call(replica, small_call.select_samples(_REPEATED_INDICES))
    if not small or len(small) != len(large):  # It returns only losses, or a list of samples.
        return float(len(small) * _LARGE_BATCH_SIZE == len(large) * _SMALL_BATCH_SIZE)
    expected = [_repeat_samples(x, y.shape) for x, y in zip(small, large, strict=True)]
    matches = [
        any(is_close_in_norm(x, y) for x in xs) for xs, y in zip(expected, large, strict=True)
    ]
    if not all(matches):  # Of a random output, only the shape can be compared.
        triples = zip(expected, small, _run_call(replica, small_call), strict=True)
        is_random = (
            bool(xs) and not is_close_in_norm(first, second) for xs, first, second in triples
        )
        matches = list(map(max, matches, is_random))
    results = zip(matches, small, large, strict=True)
    has_batched_output = any(is_match and x.shape != y.shape for is_match, x, y in results)
    return sum(matches) / len(matches) if has_batched_output else 0.0


def _run_call(replica: Replica, call: Call) -> list[Tensor]:
    return [tensor for tensor in flatten_value(replica.run_call(call))[0] if tensor.ndim]


def _repeat_samples(small: Tensor, shape: torch.Size) -> list[Tensor]:
    """Return what the output `small` may be for the larger batch, where it has `shape`."""
    if small.ndim != len(shape):
        return []
    axes = [axis for axis, size in enumerate(shape) if size != small.shape[axis]]
    if not axes:
        return [small]
    if any(
        small.shape[axis] * _LARGE_BATCH_SIZE != shape[axis] * _SMALL_BATCH_SIZE for axis in axes
    ):
        return []
    indices = torch.tensor(_REPEATED_INDICES, device=small.device)
    candidates = []
    # The batch may be merged with another axis, as the outer or as the inner one.
    for offset, sizes in enumerate([(_SMALL_BATCH_SIZE, -1), (-1, _SMALL_BATCH_SIZE)]):
        repeated = small
        for axis in axes:
            repeated = repeated.unflatten(axis, sizes).index_select(axis + offset, indices)
            repeated = repeated.flatten(axis, axis + 1)
        candidates.append(repeated)
    return candidates


def is_close_in_norm(actual: Tensor, expected: Tensor) -> bool:
    """Whether two tensors are equal, up to the rounding of another kernel or a scalar's type."""
    if actual.shape != expected.shape:
        return False
    actual, expected = (x.float().nan_to_num(0.0, 0.0, 0.0) for x in (actual, expected))
    return bool((actual - expected).norm() <= _RELATIVE_TOLERANCE * expected.norm())
