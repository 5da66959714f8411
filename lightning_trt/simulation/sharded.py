"""The simulation for the training steps of a sharded model."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_trt.capture.modules import Modules
from lightning_trt.capture.sharding import is_sharded
from lightning_trt.internals import get_view_base, has_default_tensor_saving
from lightning_trt.simulation.simulation import Args, BoundPoint, Function, Points, Simulation
from lightning_trt.simulation.state import QuantizationState

TensorFactory = Callable[[], Tensor]


def create_training_simulation(modules: Modules, state: QuantizationState) -> Simulation:
    return _RecomputingSimulation(state) if is_sharded(modules) else Simulation(state)


class _RecomputingSimulation(Simulation):
    """Recomputes each rounded weight in the backward pass, once FSDP has gathered it again.

    Autograd would otherwise save every rounded weight, which is the whole model on each rank.
    """

    batches_weights = False
    _current_weight: tuple[Tensor, TensorFactory] | None = None

    def quantize_weight(self, bound: BoundPoint, weight: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return super().quantize_weight(bound, weight)
        # Cast explicitly, since autograd would save the copy that autocast makes.
        is_cast = torch.is_autocast_enabled(weight.device.type) and weight.dtype != torch.float64
        dtype = torch.get_autocast_dtype(weight.device.type) if is_cast else weight.dtype
        factory = partial(self._quantize_and_cast, bound, weight, dtype)
        self._current_weight = factory(), factory
        return self._current_weight[0]

    def run_operator(self, points: Points, function: Function, args: Args, kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return super().run_operator(points, function, args, kwargs)
        try:
            if points[0].layout is None or not has_default_tensor_saving():
                return super().run_operator(points, function, args, kwargs)
            with torch.autograd.graph.saved_tensors_hooks(
                self._pack_tensor, lambda unpack: unpack()
            ):
                return super().run_operator(points, function, args, kwargs)
        finally:
            self._current_weight = None

    def _quantize_and_cast(self, bound: BoundPoint, weight: Tensor, dtype: torch.dtype) -> Tensor:
        return super().quantize_weight(bound, weight).to(dtype)

    def _pack_tensor(self, saved: Tensor) -> TensorFactory:
        if self._current_weight is not None:
            rounded, factory = self._current_weight
            if _get_base_tensor(saved) is _get_base_tensor(rounded):
                layout = saved.shape, saved.stride(), saved.storage_offset()
                return partial(_rebuild_view, factory, *layout)
        return saved.detach().detach


def _get_base_tensor(tensor: Tensor) -> Tensor:
    return tensor if (base := get_view_base(tensor)) is None else base


@torch.no_grad()
def _rebuild_view(factory: TensorFactory, *layout: Any) -> Tensor:
    return factory().as_strided(*layout)
