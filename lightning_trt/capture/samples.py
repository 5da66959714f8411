"""Host copies of a sample of the real calls, for calibration and export."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import cycle
from typing import Any, Generic, TypeVar

import torch

from lightning_trt.capture import tensor_statistics
from lightning_trt.capture.calls import Call
from lightning_trt.capture.tensor_statistics import NamedStatistics

# Together they are the documented limit of 256 MB.
_MAX_TRAINING_BYTES = 192_000_000
_MAX_EVALUATION_BYTES = 64_000_000
_MAX_SAMPLE_COUNT = 192
_MAX_BATCH_COUNT = 16
_EXAMPLE_BATCH_COUNT = 4

Batch = list[Call]
# What a checkpoint stores of a batch: the statistics of each call's float tensors.
BatchStatistics = list[NamedStatistics]
T = TypeVar("T")


class SpacedSample(Generic[T]):
    """Up to `max_count` evenly spaced items of a stream, from the first, and also its last item."""

    def __init__(self, max_count: int) -> None:
        self._max_count = max_count
        self._items_by_index: dict[int, T] = {}
        self._seen_count = 0

    @property
    def items(self) -> list[T]:
        return list(self._items_by_index.values())

    def add_item(self, item: T) -> None:
        stride = 1 << (self._seen_count // self._max_count).bit_length()
        spaced = {index: x for index, x in self._items_by_index.items() if index % stride == 0}
        self._items_by_index = spaced | {self._seen_count: item}
        self._seen_count += 1


@dataclass
class _Reservoir:
    """Evenly spaced batches, since unshuffled data may drift. When full, it doubles `stride`."""

    max_bytes: int
    # The batches from before a resume, which precede `batches` and have only their statistics.
    restored: list[BatchStatistics] = field(default_factory=list)
    batches: list[Batch] = field(default_factory=list)
    seen_count: int = 0
    stride: int = 1

    def sample_batch(self, calls: Batch) -> None:
        self.seen_count += 1
        if self.batches and (self.seen_count - 1) % self.stride:
            return
        self.batches.append([_move_to_host(call, self.max_bytes // len(calls)) for call in calls])
        count = len(self.restored) + len(self.batches)
        max_count = 2 if count * calls[0].batch_size > _MAX_SAMPLE_COUNT else _MAX_BATCH_COUNT
        is_full = count > max_count
        while len(self.batches) > 1 and (is_full or _count_bytes(self.batches) > self.max_bytes):
            self.batches = self.batches[len(self.restored) % 2 :: 2]
            self.restored = self.restored[::2]
            self.stride *= 2
            is_full = False


class Samples:
    """Sampled batches of the last training epoch and of the last evaluation."""

    def __init__(self) -> None:
        self._pending_devices: set[torch.device] = set()
        self._is_evaluating = False
        self._training = _Reservoir(_MAX_TRAINING_BYTES)
        self._evaluation = _Reservoir(_MAX_EVALUATION_BYTES)

    def clear_training_batches(self) -> None:
        self._training = _Reservoir(_MAX_TRAINING_BYTES)

    def sample_batch(self, calls: Batch, training: bool) -> None:
        if not training and not self._is_evaluating:
            self._evaluation = _Reservoir(_MAX_EVALUATION_BYTES)
        self._is_evaluating = not training
        self._pending_devices.update(t.device for c in calls for t in c.tensors if not t.is_cpu)
        (self._training if training else self._evaluation).sample_batch(calls)

    def has_batches(self, training: bool) -> bool:
        return bool((self._training if training else self._evaluation).batches)

    @property
    def training_calls(self) -> list[Call]:
        """The sampled calls. For each restored batch, a new one is rescaled to its statistics."""
        batches = self._read_batches(self._training)
        synthetic_calls = [
            _match_statistics(call, statistics)
            for restored, batch in zip(self._training.restored, cycle(batches), strict=False)
            for statistics, call in zip(restored, batch, strict=False)
        ]
        return synthetic_calls + [call for batch in batches for call in batch]

    @property
    def evaluation_calls(self) -> list[Call]:
        return [call for batch in self._read_batches(self._evaluation) for call in batch]

    def get_examples(self, path: str) -> list[Call]:
        """Return a few calls of module `path`, preferring evaluation's, which have no labels."""
        for reservoir in (self._evaluation, self._training):
            batches = _select_examples(self._read_batches(reservoir))
            if calls := [call for batch in batches for call in batch if call.path == path]:
                return calls
        return []

    def release_batches(self) -> None:
        """Free all but the example batches, once a run has ended."""
        for reservoir in (self._training, self._evaluation):
            reservoir.batches = _select_examples(reservoir.batches)
            reservoir.restored = []

    def dump_statistics(self) -> dict[str, Any]:
        """Serialize the statistics of this epoch's batches, for a resumed run."""
        reservoir = self._training
        measured = [list(map(_summarize_call, batch)) for batch in self._read_batches(reservoir)]
        batches = [list(map(tensor_statistics.to_tuples, b)) for b in reservoir.restored + measured]
        return {"outlines": batches, "offered": reservoir.seen_count, "stride": reservoir.stride}

    def load_statistics(self, stored: dict[str, Any]) -> None:
        restored = [list(map(tensor_statistics.from_tuples, batch)) for batch in stored["outlines"]]
        counts = stored["offered"], stored["stride"]
        self._training = _Reservoir(_MAX_TRAINING_BYTES, restored, [], *counts)

    def _read_batches(self, reservoir: _Reservoir) -> list[Batch]:
        while self._pending_devices:  # The copies to the host are non-blocking.
            device = self._pending_devices.pop()
            arguments = [device] if device.type == "cuda" else []
            torch.get_device_module(device).synchronize(*arguments)
        return reservoir.batches


def _select_examples(batches: list[Batch]) -> list[Batch]:
    return batches[:: -(-len(batches) // _EXAMPLE_BATCH_COUNT) or 1]


def _count_bytes(batches: list[Batch]) -> int:
    tensors = (t for batch in batches for call in batch for t in call.named_tensors.values())
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def _move_to_host(call: Call, max_bytes: int) -> Call:
    # In a list of tensors, axis 0 of each may not be the batch, unless the model has confirmed it.
    keys = (key for path in call.structure.iterate_tensor_paths() for key in path)
    can_truncate = call.batch_axes is not None or int not in map(type, keys)
    if can_truncate and (byte_count := _count_bytes([[call]])) > max_bytes:
        call = call.resize_batch(max(1, call.batch_size * max_bytes // byte_count))
    return call.map_tensors(lambda tensor: tensor.to("cpu", non_blocking=True))


def _summarize_call(call: Call) -> NamedStatistics:
    floats = {name: [t] for name, t in call.named_tensors.items() if t.is_floating_point()}
    return tensor_statistics.summarize_tensors(floats)


def _match_statistics(call: Call, expected: NamedStatistics) -> Call:
    tensors = call.named_tensors
    for name, actual in _summarize_call(call).items():
        if name in expected and actual.std:
            standardized = (tensors[name] - actual.mean) / actual.std
            tensors[name] = expected[name].scale_standardized(standardized)
    return call.replace_tensors([tensors[name] for name in call.tensor_names])
