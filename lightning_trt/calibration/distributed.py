"""Let every rank calibrate the model that will be exported: unsharded, with rank 0's statistics."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch

from lightning_trt.calibration.ranks import Ranks
from lightning_trt.capture.modules import Modules, get_module_device
from lightning_trt.capture.sharding import gather_shards, is_sharded
from lightning_trt.internals import BatchNorm
from lightning_trt.simulation.replay import WeightOverrides
from lightning_trt.simulation.state import QuantizationState

Method = TypeVar("Method", bound=Callable[..., Any])


def run_unsharded(method: Method) -> Method:
    """Gather the shards of `self.modules` for the duration of `method`, which all ranks must call.

    Quantization states among the arguments move to the host with the model. They and any returned
    states are moved to the model's original device afterwards.
    """

    @wraps(method)
    def run_method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_sharded(self.modules):
            return method(self, *args, **kwargs)
        device = get_module_device(self.modules.model)
        arguments = [*args, *kwargs.values()]
        result = None
        try:
            with gather_shards(self.modules):
                _move_states(arguments, get_module_device(self.modules.model))
                return (result := method(self, *args, **kwargs))
        finally:
            _move_states([*arguments, *(result if isinstance(result, tuple) else [result])], device)

    return cast(Method, run_method)


def broadcast_norm_statistics(
    modules: Modules, ranks: Ranks, weights: WeightOverrides
) -> WeightOverrides:
    """Return `weights` plus rank 0's BatchNorm statistics."""
    norms = (x for x in modules.get_all_modules().values() if isinstance(x, BatchNorm))
    buffers = [buffer for norm in norms for buffer in norm.buffers()]
    if ranks.world_size == 1 or not buffers:
        return weights
    overrides = dict(weights or {})
    values = [] if ranks.rank else [overrides.get(id(x), x).cpu() for x in buffers]
    return overrides | dict(zip(map(id, buffers), ranks.gather_objects(values)[0], strict=True))


def _move_states(values: list[Any], device: torch.device) -> None:
    """Move the states among `values` in place, since a simulation may refer to their quantizers."""
    for state in (x for x in values if isinstance(x, QuantizationState) and x.device != device):
        moved = state.to(device)
        state.device = device
        for name, quantizer in state.activation_quantizers.items():
            vars(quantizer).update(vars(moved.activation_quantizers[name]))
        for name, weight_quantizer in state.weight_quantizers.items():
            vars(weight_quantizer).update(vars(moved.weight_quantizers[name]))
