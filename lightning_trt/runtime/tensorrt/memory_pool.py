"""Reuse the device memory of dropped arrays, since `cuMemFree` may synchronize the device."""

from __future__ import annotations

from collections import defaultdict, deque
from contextlib import suppress
from ctypes import c_size_t, c_uint64, pointer
from dataclasses import dataclass
from weakref import finalize

from lightning_trt.runtime.tensorrt import cuda

# A larger cache is freed before the pool requests more memory from the driver.
_MAX_CACHED_BYTES = 128 << 20
# A size is rounded up to this many significant bits, so that a growing shape reuses its block.
_SIZE_BITS = 3

_FreeLists = defaultdict[int, deque[int]]


@dataclass(frozen=True, eq=False)
class Block:
    """Device memory that returns to its pool when the last reference is dropped."""

    address: int


class MemoryPool:
    """Allocates in the primary context of `device`. It lives as long as any of its blocks.

    It has no lock, because the garbage collector may release a block inside any method.
    """

    def __init__(self, device: int) -> None:
        self.device = device
        self._free_lists: _FreeLists = defaultdict(deque)  # Addresses by size in bytes.
        finalize(self, _free_blocks, device, self._free_lists)

    def allocate_block(self, size: int) -> Block:
        size = max(size, cuda.ALIGNMENT_BYTES)
        size += -size % (1 << (size.bit_length() - _SIZE_BITS))
        try:
            address = self._free_lists[size].pop()
        except IndexError:
            address = self._allocate_from_driver(size)
        block = Block(address)
        finalize(block, self._release_block, address, size).atexit = False
        return block

    def free_cached_blocks(self) -> None:
        _free_blocks(self.device, self._free_lists)

    def _allocate_from_driver(self, size: int) -> int:
        free_lists = self._free_lists.copy().items()
        if sum(key * len(addresses) for key, addresses in free_lists) > _MAX_CACHED_BYTES:
            self.free_cached_blocks()
        address = c_uint64()
        with cuda.enter_device_context(self.device):
            cuda.call_driver("cuMemAlloc_v2", pointer(address), c_size_t(size))
        return address.value

    def _release_block(self, address: int, size: int) -> None:
        self._free_lists[size].append(address)


def _free_blocks(device: int, free_lists: _FreeLists) -> None:
    for addresses in free_lists.copy().values():
        with suppress(IndexError):  # Another thread took the last block.
            while addresses:
                with cuda.enter_device_context(device):
                    cuda.call_driver("cuMemFree_v2", c_uint64(addresses.pop()))
