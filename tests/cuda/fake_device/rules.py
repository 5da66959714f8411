"""The CUDA semantics that a CPU lacks: device checks and host synchronization."""

import warnings
from functools import cache

import torch

aten = torch.ops.aten
_INDEXING_OPERATORS = {aten.index, aten.index_put_, aten._index_put_impl_}
# The host reads device values: as the result, or to compute the result's size or bin edges.
_SYNCHRONIZING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_UNTAGGED_SYNCHRONIZING_OPERATORS = {aten.histc}
_SYNC_DEBUG_MODES = ("default", "warn", "error")
_sync_debug_mode = 0


def get_sync_debug_mode():
    return _sync_debug_mode


def set_sync_debug_mode(mode):
    """Choose whether a synchronization is silent, warns or raises, as in `torch.cuda`."""
    global _sync_debug_mode
    _sync_debug_mode = _SYNC_DEBUG_MODES.index(mode) if isinstance(mode, str) else mode


def report_synchronization(device=None):
    message = "called a synchronizing CUDA operation"
    if _SYNC_DEBUG_MODES[_sync_debug_mode] == "error":
        raise RuntimeError(message)
    if _SYNC_DEBUG_MODES[_sync_debug_mode] == "warn":
        warnings.warn(message, stacklevel=2)


def check_call(operator, args, kwargs):
    """Raise if CUDA would reject this call, and report a synchronization if it would cause one."""
    packet = operator.overloadpacket
    if packet is aten.copy_:
        target, source, non_blocking = (*args, False)[:3]
        if target.is_cpu != source.is_cpu and not non_blocking:
            report_synchronization()
    elif packet in _INDEXING_OPERATORS:
        indexed_tensor, indices, *other_args = args
        # Host indices are uploaded, and the true values of a mask are counted.
        if any(i is not None and (i.is_cpu or i.dtype == torch.bool) for i in indices):
            report_synchronization()
        _reject_host_tensors(operator, [indexed_tensor, *other_args], kwargs)
    else:
        _reject_host_tensors(operator, args, kwargs)
        if _is_synchronizing(operator):
            report_synchronization()


@cache
def _is_synchronizing(operator):
    is_tagged = not _SYNCHRONIZING_TAGS.isdisjoint(operator.tags)
    return is_tagged or operator.overloadpacket in _UNTAGGED_SYNCHRONIZING_OPERATORS


def _reject_host_tensors(operator, args, kwargs):
    """Raise for a host tensor, unless it is 0-dimensional and only read, as a scalar."""
    output = kwargs.get("out", args[0]) if operator._schema.is_mutable else None
    for argument in (*args, *kwargs.values()):
        for value in argument if isinstance(argument, list | tuple) else (argument,):
            if isinstance(value, torch.Tensor):
                if value.is_cpu and (value.ndim or value is output):
                    raise RuntimeError(
                        "Expected all tensors to be on the same device, "
                        f"but {operator} got cuda:0 and cpu"
                    )
            elif isinstance(value, torch.Generator):
                raise RuntimeError(f"Expected a 'cuda' device type for the generator of {operator}")
