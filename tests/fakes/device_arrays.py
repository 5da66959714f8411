"""Arrays of another library, which have `__cuda_array_interface__` but no `shape` or `dtype`."""

import numpy as np

from tests.fakes.cuda_driver import PRIMARY_CONTEXT, DeviceAllocation, gpu


class ForeignArray:
    """Exports `storage`: a torch CUDA tensor, or a NumPy view of the fake GPU's memory.

    `entries` override those of the interface.
    """

    def __init__(self, storage, allocation=None, **entries):
        self.storage = storage
        self.allocation = allocation
        self._entries = entries

    @property
    def __cuda_array_interface__(self):
        if not isinstance(self.storage, np.ndarray):
            return self.storage.__cuda_array_interface__ | self._entries
        return {
            "version": 3,
            "shape": self.storage.shape,
            "strides": self.storage.strides,
            "typestr": self.storage.dtype.str,
            "data": (self.storage.ctypes.data if self.storage.size else 0, False),
            "stream": None,
        } | self._entries

    def __getitem__(self, key):
        return ForeignArray(self.storage[key], self.allocation, **self._entries)

    def __iadd__(self, value):
        self.storage += value
        return self

    @property
    def T(self):
        return ForeignArray(self.storage.T, self.allocation, **self._entries)


def to_fake_device(array, context=PRIMARY_CONTEXT, **entries):
    """Return a copy of `array` in memory of the fake GPU that `context` owns."""
    array = np.asarray(array)
    gpu.context_depth += 1
    allocation = DeviceAllocation(max(array.nbytes, 1))
    gpu.context_depth -= 1
    allocation.context = context
    storage = allocation.get_bytes()[: array.nbytes].view(array.dtype).reshape(array.shape)
    storage[...] = array
    return ForeignArray(storage, allocation, **entries)
