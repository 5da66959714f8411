"""Tensors whose device is `cuda:0` and whose data is in host memory.

Their type is `torch.Tensor`, so views, version counters and autograd work unchanged. CPU kernels
run on a *host alias*: a CPU tensor over the same bytes.
"""

from functools import cache

import torch

DEVICE = torch.device("cuda", 0)
aten = torch.ops.aten
_CPU_DISPATCH_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def run_metadata_operator(operator, *args, **kwargs):
    """Run an operator that reads no data, such as a view. Its CPU kernel suits every device."""
    return operator.redispatch(_CPU_DISPATCH_KEYS, *args, **kwargs)


def make_host_alias(tensor):
    """Return a CPU tensor that shares the memory of the device tensor `tensor`."""
    alias = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return alias.set_(tensor.untyped_storage().host_storage, *_get_geometry(tensor))


def make_device_alias(host_tensor):
    """Return a device tensor that shares the memory of `host_tensor`."""
    tensor = run_metadata_operator(aten.alias.default, _make_empty_wrapper(host_tensor.dtype))
    _set_storage(tensor, host_tensor)
    return tensor


def update_device_alias(tensor, host_alias):
    """Give `tensor` the storage and geometry of `host_alias`, which a kernel may have resized."""
    has_moved = tensor.untyped_storage().data_ptr() != host_alias.untyped_storage().data_ptr()
    if has_moved or _get_geometry(tensor) != _get_geometry(host_alias):
        _set_storage(tensor, host_alias)


def install_storage_hooks():
    """Let `deepcopy` and `torch.load` create device storages, for which they call no operator."""
    original_clone = torch.UntypedStorage.clone

    def clone_storage(storage):
        if storage.device == DEVICE:
            return _make_device_storage(original_clone(storage.host_storage))
        return original_clone(storage)

    def restore_storage(storage, location):
        return _make_device_storage(storage) if location.startswith("cuda") else None

    torch.UntypedStorage.clone = clone_storage
    torch.serialization.register_package(0, lambda storage: None, restore_storage)


class _Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return NotImplemented


@cache
@torch.inference_mode(False)  # Every alias of an inference tensor is one too.
def _make_empty_wrapper(dtype):
    # Only a wrapper subclass can be created without an allocator. Its alias is a `torch.Tensor`.
    return torch.Tensor._make_wrapper_subclass(_Wrapper, (0,), dtype=dtype, device=DEVICE)


def _get_geometry(tensor):
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def _make_device_storage(host_storage):
    storage = torch._C._construct_storage_from_data_pointer(
        host_storage.data_ptr(), DEVICE, host_storage.nbytes()
    )
    # The reference also keeps the memory alive, which the new storage does not own.
    storage.host_storage = host_storage
    return storage


def _set_storage(tensor, host_tensor):
    storage = _make_device_storage(host_tensor.untyped_storage())
    operator = aten.set_.source_Storage_storage_offset
    run_metadata_operator(operator, tensor, storage, *_get_geometry(host_tensor))
