"""Detect a step that mutates a deployed module or takes a gradient through its engine."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from lightning_trt.capture.calls import Call
from lightning_trt.capture.members import ABSENT, Reference
from lightning_trt.capture.modules import Modules, format_module_path
from lightning_trt.capture.replica import Replica, open_replica
from lightning_trt.capture.snapshot import Snapshot
from lightning_trt.capture.structure import is_allclose
from lightning_trt.errors import LightningTRTError
from lightning_trt.export.side_effects import select_read_references
from lightning_trt.internals import BatchNorm, Dropout, is_dense_tensor
from lightning_trt.simulation import replay

_CHUNK_BYTES = 64 << 20  # Bounds the temporary copy of the weights.
_ROW_WORDS = 256  # The 32-bit words of each hash.
_CPU_BLOCK_ROWS = 256  # The products of this many rows fit a CPU's cache.


class MutationGuard:
    """Compares a module with its exported state, without synchronizing the device."""

    def __init__(self, modules: Modules, path: str) -> None:
        self._modules = modules
        self._path = path
        self._submodules = modules.get_subtrees(path)
        self._snapshot = Snapshot(modules[path])
        # The Python state that the engine was exported with.
        self._initial_replica = Replica(modules, path)
        # One call and its result, if the module has state that a replica cannot copy.
        self._initial_run: tuple[Call, Any] | None = None
        nodes = [n for n in self._snapshot.list_nodes(Tensor) if not nn.parameter.is_lazy(n.value)]
        self._references = {id(node.value): node.reference for node in nodes}
        tensors = [node.value for node in nodes if is_dense_tensor(node.value)]
        parameter_ids = set(map(id, modules[path].parameters()))
        self._weights = [tensor for tensor in tensors if id(tensor) in parameter_ids]
        self._hashes = list(map(_hash_chunk, _group_tensors(self._weights)))
        self._weight_flags = [hashes.new_zeros((), dtype=torch.bool) for hashes in self._hashes]
        # Other tensors may be counters that the module never reads, so each byte has a change flag.
        self._buffer_chunks = _group_tensors([t for t in tensors if id(t) not in parameter_ids])
        self._initial_bytes = list(map(_concatenate_bytes, self._buffer_chunks))
        self._buffer_flags = [torch.zeros_like(x, dtype=torch.bool) for x in self._initial_bytes]
        self._unread_identities: set[tuple[int, Any]] = set()
        self._last_call: Call | None = None

    def observe_call(self, call: Call) -> None:
        """Compare the module's state at `call`. Only `verify_tensors` reads the flags on a GPU."""
        self._last_call = call
        for path in find_training_modules(self._submodules):
            raise _create_error(f"{format_module_path(path)} is in training mode")
        hashes = list(map(_hash_chunk, _group_tensors(self._weights)))
        if [h.shape for h in hashes] != [h.shape for h in self._hashes]:
            self._reject_weight_change()
        self._weight_flags = [
            flag | (current != initial).any()
            for flag, current, initial in zip(self._weight_flags, hashes, self._hashes, strict=True)
        ]
        for index, initial in enumerate(self._initial_bytes):
            current = _concatenate_bytes(self._buffer_chunks[index])
            is_changed = current.shape != initial.shape or current != initial
            self._buffer_flags[index] = self._buffer_flags[index] | is_changed
        self._check_python_state(call)
        if all(flag.is_cpu for flag in (*self._weight_flags, *self._buffer_flags)):
            self.verify_tensors()

    def verify_tensors(self) -> None:
        """Raise if the module's tensors differed from the exported ones at any observed call."""
        if any(self._weight_flags):
            self._reject_weight_change()
        for chunk, flags in zip(self._buffer_chunks, self._buffer_flags, strict=True):
            if self._last_call is None or not flags.any():
                continue
            sizes = [tensor.numel() * tensor.element_size() for tensor in chunk]
            masks = flags.split(sizes) if sum(sizes) == len(flags) else [flags] * len(chunk)
            changed = [
                self._references[id(t)] for t, mask in zip(chunk, masks, strict=True) if mask.any()
            ]
            for reference in self._select_read_references(changed, self._last_call):
                self._reject_state_change(reference)

    def _check_python_state(self, call: Call) -> None:
        """Raise if changed state changes a result. A cache or an observing hook does not."""
        changes = [change for change in self._snapshot.list_changes() if not change.is_draw]
        external = [change for change in changes if change.is_external]
        run_model = partial(replay.run_call, self._modules, None)
        if self._initial_run is None and self._snapshot.has_external_state():
            # No result reflects the state before this call, so only a filled cache is allowed.
            for change in external:
                if change.previous_value is not ABSENT and change.previous_value is not None:
                    self._reject_state_change(change.reference)
            self._initial_run = call.map_tensors(Tensor.clone), run_model(call)
        initial = self._initial_run
        if external and (initial is None or not is_allclose(run_model(initial[0]), initial[1])):
            self._reject_state_change(external[0].reference)
        internal = [change.reference for change in changes if not change.is_external]
        if read_references := self._select_read_references(internal, call):
            with self._initial_replica.isolate_calls():
                expected = self._initial_replica.run_call(call)
            if not is_allclose(run_model(call), expected):
                self._reject_state_change(read_references[0])

    def _select_read_references(self, references: list[Reference], call: Call) -> list[Reference]:
        """Return the `references` that the module reads. The others are not tested again."""
        references = [x for x in references if x.identity not in self._unread_identities]
        if not references:
            return []
        with open_replica(self._modules, call) as replica:
            copies = {replace(x, holder=replica.get_copy(x.holder)): x for x in references}
            # State that the replica shares with the model cannot be replaced, so it counts as read.
            shared = [copy for copy, original in copies.items() if copy.holder is original.holder]
            private = [copy for copy in copies if copy not in shared]
            run = partial(replica.run_call, call)
            read = [copies[x] for x in (*select_read_references(private, run, run()), *shared)]
        self._unread_identities.update(x.identity for x in references if x not in read)
        return read

    def _reject_weight_change(self) -> NoReturn:
        module_name = format_module_path(self._path)
        raise _create_error(f"The weights of {module_name} have changed during the loop")

    def _reject_state_change(self, reference: Reference) -> NoReturn:
        raise _create_error(
            f"The step changes `{reference.name}` of {format_module_path(self._path)} (an "
            "attribute, a buffer or a hook)",
            "Pass it as an argument, or set it before the test",
        )


def find_training_modules(modules: Mapping[str, nn.Module]) -> list[str]:
    """Return the paths of the dropouts and batch norms whose training mode changes their output."""
    training = (item for item in modules.items() if item[1].training)
    return [p for p, m in training if isinstance(m, Dropout | BatchNorm) and getattr(m, "p", True)]


def _group_tensors(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    """Group `tensors` into chunks of one dtype and device, to minimize kernel launches."""
    chunks: dict[Any, list[Tensor]] = defaultdict(list)
    byte_counts: dict[Any, int] = defaultdict(int)
    for tensor in tensors:
        key = tensor.dtype, tensor.device
        chunks[key, byte_counts[key] // _CHUNK_BYTES].append(tensor)
        byte_counts[key] += tensor.numel() * tensor.element_size()
    return list(chunks.values())


@torch.no_grad()
def _concatenate_bytes(chunk: list[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in chunk]).view(torch.uint8)


def _hash_chunk(chunk: list[Tensor]) -> Tensor:
    """Return a hash for each row of words, which any single edit, bit flip or swap changes."""
    data = _concatenate_bytes(chunk)
    if padding := -len(data) % (4 * _ROW_WORDS):
        data = nn.functional.pad(data, (0, padding))
    rows = data.view(torch.int32).view(-1, _ROW_WORDS)
    multipliers = torch.arange(1, 2 * _ROW_WORDS, 2, device=rows.device) ** 2
    # The products take twice the memory of their words.
    blocks = rows.split(_CPU_BLOCK_ROWS if rows.is_cpu else _CHUNK_BYTES // (4 * _ROW_WORDS))
    return torch.cat([(block * multipliers).sum(1) for block in blocks])


def attach_gradient_guard(outputs: list[Tensor], call: Call, module: nn.Module) -> list[Tensor]:
    """Make a backward pass through `outputs` raise, where it would silently omit their gradient."""
    if not torch.is_grad_enabled() or torch.is_inference_mode_enabled():
        return outputs
    sources = [t for t in (*call.tensors, *module.parameters()) if t.requires_grad]
    if not sources:
        return outputs
    zero = torch.stack([t.flatten()[:0].sum().to(sources[0]) for t in sources]).sum()
    zero.register_hook(lambda _: reject_gradient(call.path))
    return [t + zero.to(t) if t.is_floating_point() else t for t in outputs]


def reject_gradient(path: str) -> NoReturn:
    module_name = format_module_path(path)
    cause = f"The step takes a gradient through {module_name}, or calls it under `torch.func`"
    raise _create_error(cause, "Detach its results")


def _create_error(cause: str, fix: str = "Do not modify the model in a loop") -> LightningTRTError:
    return LightningTRTError(
        f'{cause}, which an engine does not support. {fix}, or use `run_on="simulated"`.'
    )
