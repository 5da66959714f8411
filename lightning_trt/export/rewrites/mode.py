"""Apply the rewrites during a trace, and eagerly evaluate what the exporter cannot fold."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_trt.capture.patching import Patches
from lightning_trt.export.rewrites import (
    bits,
    class_losses,
    col2im,
    complex_numbers,
    constants,
    distances,
    elementary,
    fake_quantization,
    fourier,
    masks,
    ordering,
    pooling,
    provenance,
    recurrent,
    resizing,
    sampling,
    scans,
    scatter,
)
from lightning_trt.export.rewrites.primitives import Rewrites
from lightning_trt.internals import run_decomposed_attention, tree_map_only
from lightning_trt.simulation.attention import compute_attention

# Several rewrites of one function are tried in this order.
_TABLES: tuple[Rewrites, ...] = (
    *(constants.REWRITES, recurrent.REWRITES, masks.REWRITES, scatter.REWRITES),
    *(bits.REWRITES, elementary.REWRITES, ordering.REWRITES),
    *(col2im.REWRITES, pooling.REWRITES, resizing.REWRITES, sampling.REWRITES, scans.REWRITES),
    *(class_losses.REWRITES, complex_numbers.REWRITES, fourier.REWRITES, distances.REWRITES),
    fake_quantization.REWRITES,
    {F.scaled_dot_product_attention: compute_attention},
)
_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}


def get_module_tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict([*module.named_parameters(), *module.named_buffers()])


@contextmanager
def apply_rewrites(module: nn.Module, real_tensors: Mapping[str, Tensor]) -> Iterator[None]:
    """Rewrite a traced call of `module`. `real_tensors` are its tensors before the trace."""
    fakes = get_module_tensors(module)
    pairs = ((fakes[name], real) for name, real in real_tensors.items() if name in fakes)
    with Patches() as patches:
        recurrent.skip_state_checks(module, patches)
        resizing.patch_torchvision_resize(module, patches)
        with provenance.record_provenance(pairs), _RewriteMode():
            yield


class _RewriteMode(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        if func is F.multi_head_attention_forward:
            with self:
                return run_decomposed_attention(*args, **kwargs)
        if constants.should_run_eagerly(func) and provenance.is_constant((args, kwargs)):
            # The model may mutate the result, which is not allowed for a constant of the trace.
            result = provenance.evaluate_constant(func, *args, **kwargs)
            return tree_map_only(Tensor, Tensor.clone, result)
        if func in fourier.REWRITES or not complex_numbers.has_complex((args, kwargs)):
            return _call_rewritten(func, *args, **kwargs)
        return complex_numbers.call_with_complex(func, partial(_call_rewritten, func), args, kwargs)


def _call_rewritten(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    # Operators of other packages are keyed by name, since those packages may not be installed.
    key = str(function) if hasattr(function, "overloads") else function
    options = {_NUMPY_KEYWORDS.get(name, name): value for name, value in kwargs.items()}
    for rewrite in (table[key] for table in _TABLES if key in table):
        result = rewrite(*args, **options) if _can_bind(rewrite, args, options) else NotImplemented
        if result is not NotImplemented:
            return result
    return function(*args, **kwargs)


def _can_bind(rewrite: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    try:
        inspect.signature(rewrite).bind(*args, **kwargs)
    except TypeError:
        return False
    return True
