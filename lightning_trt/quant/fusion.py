"""Fuse elementwise operators into one GPU kernel, to reduce memory traffic.

On a CPU, allocation dominates the time, so compilation gains little.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from lightning_trt import internals
from lightning_trt.messages import describe_exception

FUSING_DEVICES = {"cuda"}
# A kernel whose tensors have a static multiple of this many elements loads 16 bytes at a time.
VECTOR_WIDTH = 16
_BASE_TENSOR_TYPES = (Tensor, nn.Parameter)
# Triton's default division is approximate, which would change quantized values at ties.
_INDUCTOR_OPTIONS = {"eager_numerics.division_rounding": True, "size_asserts": False}
_MAX_CACHED_KERNELS = 4096

Kernel = Callable[..., Any]
# Compiled kernels whose guards have passed, by function and by operand shapes, dtypes and devices.
_kernel_cache: dict[tuple[Any, ...], Kernel] = {}
# `last_call` holds the kernel that this thread ran last, with its arguments and results.
_thread_state = threading.local()


def get_memory_order(x: Tensor) -> list[int]:
    return sorted(range(x.ndim), key=x.stride, reverse=True)


def can_fuse(*tensors: Tensor) -> bool:
    # Inside the user's compiled region, the compiler fuses the operators with their neighbours.
    if not FUSING_DEVICES or torch.compiler.is_compiling():
        return False
    for x in tensors:
        device_type = "cuda" if x.is_cuda else "cpu" if x.is_cpu else ""  # `x.device.type` is slow.
        if device_type not in FUSING_DEVICES or not internals.is_dense_tensor(x) or x.numel() < 2:
            return False
    return True


def run_elementwise(
    function: Callable[..., Tensor], tensors: Sequence[Tensor], scalar: Tensor, *constants: object
) -> Tensor:
    """Return `function(*tensors, scalar, *constants)`, for one or two `tensors` of one shape."""
    first = tensors[0]
    size = first.numel()
    # After flattening, all shapes and memory formats share one compiled kernel.
    is_vectorized = size % VECTOR_WIDTH == 0 and size != VECTOR_WIDTH
    shape = (size // VECTOR_WIDTH, VECTOR_WIDTH) if is_vectorized else (size,)
    is_base_type = type(first) is type(tensors[-1]) is Tensor
    is_dense = first.is_contiguous() or first.is_contiguous(memory_format=torch.channels_last)
    if is_base_type and is_dense and first.stride() == tensors[-1].stride():
        flat = [x.as_strided(shape, (VECTOR_WIDTH, 1)[-len(shape) :]) for x in tensors]
        result = run_compiled(function, *flat, scalar, *constants)
        return result.as_strided(first.shape, first.stride()).detach()
    order = get_memory_order(first)
    flat = [_strip_subclass(x).permute(order).reshape(-1).view(shape).contiguous() for x in tensors]
    return _restore_layout(run_compiled(function, *flat, scalar, *constants), first, order)


def run_rowwise(function: Callable[..., Tensor], weight: Tensor, format: object) -> Tensor:
    """Return `function(weight, 0, format)`, for a `function` that treats rows independently."""
    order = [0, *(dim for dim in get_memory_order(weight) if dim)]
    rows = _strip_subclass(weight).permute(order).reshape(len(weight), -1).contiguous()
    return _restore_layout(run_compiled(function, rows, 0, format), weight, order)


def _strip_subclass(x: Tensor) -> Tensor:
    """Detach `x` and remove its subclass, whose Python code the compiler would try to trace."""
    return (x if type(x) in _BASE_TENSOR_TYPES else x.as_subclass(Tensor)).detach()


def _restore_layout(result: Tensor, operand: Tensor, order: list[int]) -> Tensor:
    """Give a kernel's `result` the shape and class that an operator on `operand` would return."""
    permuted = result.view([operand.shape[dim] for dim in order])
    # Autograd forbids writing to a view that a custom function returns; a detached tensor is none.
    restored = permuted.permute(sorted(range(operand.ndim), key=order.__getitem__)).detach()
    if type(operand) in _BASE_TENSOR_TYPES:
        return restored
    # The subclass defines what a result inherits, such as an image's metadata.
    subclass_result = torch.empty_like(operand, dtype=restored.dtype)
    subclass_result.data = restored
    return subclass_result


def run_compiled(function: Kernel, *operands: Any) -> Any:
    """Call the compiled `function` on `operands`: distinct contiguous tensors, and constants.

    torch.compile's guards take longer than the kernel, so they are evaluated once per signature.
    """
    signature = [(x.shape, x.dtype, x.device) if isinstance(x, Tensor) else x for x in operands]
    if (kernel := _kernel_cache.get(key := (function, *signature))) is not None:
        return kernel(operands)
    operands = tuple(x.detach() if isinstance(x, Tensor) else x for x in operands)
    for x in operands:
        if isinstance(x, Tensor) and x.ndim == 2 and x.shape[1] == VECTOR_WIDTH:
            internals.mark_static(x, 1)
    try:
        with torch.no_grad():
            result = _compile_function(function)(*operands)
    except internals.CompileError as error:
        # Triton needs a C compiler, and does not exist for every platform.
        FUSING_DEVICES.clear()
        cause = describe_exception(error)
        warnings.warn(f"The fake quantizers run unfused, and slower: {cause}", stacklevel=2)
        return function(*operands)
    compiled, arguments, results = vars(_thread_state).pop("last_call", (None, (), ()))
    is_tuple = isinstance(result, tuple)
    if list(map(id, results)) == list(map(id, result if is_tuple else [result])):
        if len(_kernel_cache) >= _MAX_CACHED_KERNELS:
            _kernel_cache.clear()
        _kernel_cache[key] = _bind_sizes(compiled, arguments, operands, is_tuple)
    return result


def _bind_sizes(kernel: Kernel, arguments: Any, operands: Any, is_tuple: bool) -> Kernel:
    """Return `kernel` as a function of new operands. Its other `arguments` are their sizes."""
    indices = {id(x): index for index, x in enumerate(operands) if isinstance(x, Tensor)}
    sources = [(indices[id(x)], None) if id(x) in indices else (-1, x) for x in arguments]
    selection = slice(None) if is_tuple else 0
    return lambda inputs: kernel(*[x if i < 0 else inputs[i] for i, x in sources])[selection]


@cache
def _compile_function(function: Kernel) -> Kernel:
    return torch.compile(function, dynamic=True, backend=_compile_graph)


def _compile_graph(graph: Any, inputs: list[Any]) -> Kernel:
    kernel = internals.compile_with_inductor(graph, inputs, _INDUCTOR_OPTIONS)

    def run_and_record(*arguments: Any) -> Any:
        results = kernel(*arguments)
        _thread_state.last_call = kernel, arguments, results
        return results

    return run_and_record
