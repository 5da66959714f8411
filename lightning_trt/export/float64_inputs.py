"""Find the FP64 inputs whose precision a model needs, as for differences of Unix times."""

from __future__ import annotations

import torch
from torch import Tensor

from lightning_trt.artifact import fixed_point
from lightning_trt.capture.calls import Call
from lightning_trt.capture.modules import Modules
from lightning_trt.capture.replica import Precision, open_replica
from lightning_trt.capture.structure import flatten_value

# Of an output's standard deviation: about the rounding error of FP16, and far above FP32's.
_MAX_RELATIVE_ERROR = 1e-3
_FP32_ROUNDING_ERROR = 2.0**-24


def choose_fixed_point_units(modules: Modules, call: Call) -> dict[str, float]:
    """Return a unit for each input of `call` that FP32 is too coarse for. All units are equal."""
    tensors = {name: x for name, x in call.named_tensors.items() if _is_finite_float64(x)}
    if not tensors:
        return {}
    expected = _compute_outputs(modules, call, "simulation")
    if _are_close(_compute_outputs(modules, call, "export"), expected):
        return {}
    names = [
        name
        for name, x in tensors.items()
        if not _are_close(
            _compute_outputs(modules, _perturb_input(call, x), "simulation"), expected
        )
    ]
    abs_max = max((float(tensors[name].detach().abs().max()) for name in names), default=0)
    return dict.fromkeys(names, fixed_point.choose_unit(abs_max))


def _is_finite_float64(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float64 and tensor.numel() > 0 and bool(tensor.isfinite().all())


def _perturb_input(call: Call, tensor: Tensor) -> Call:
    """Add FP32's rounding error to `tensor`. Rounding itself would not change a round number."""
    signs = torch.randint(2, tensor.shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
    # Away from zero, so that a cast to an integer gives the same value.
    perturbed = tensor * (1 + (2 + signs.to(tensor)) * _FP32_ROUNDING_ERROR)
    return call.replace_tensors([perturbed if x is tensor else x for x in call.tensors])


def _compute_outputs(modules: Modules, call: Call, precision: Precision) -> list[Tensor]:
    with open_replica(modules, call, precision=precision) as replica:
        outputs = flatten_value(replica.run_call(call))[0]
    return [x.cpu().double().nan_to_num(0.0, 0.0, 0.0) for x in outputs if not x.is_complex()]


def _are_close(actual: list[Tensor], expected: list[Tensor]) -> bool:
    def is_close(x: Tensor, y: Tensor) -> bool:
        variation = y - y.mean() if y.numel() > 1 else y
        return x.shape == y.shape and bool((x - y).norm() <= _MAX_RELATIVE_ERROR * variation.norm())

    return len(actual) == len(expected) and all(map(is_close, actual, expected))
