"""Temporarily unshard an FSDP2 model, for the calls that are made outside its steps."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed
from torch import Tensor, nn

from lightning_trt import internals
from lightning_trt.capture.modules import FRAMEWORK_ATTRIBUTES, Modules
from lightning_trt.internals import BUFFERS, PARAMETERS, BatchNorm

_CPU = torch.device("cpu")


def is_sharded(modules: Modules) -> bool:
    return any(map(internals.is_sharded, _list_modules(modules)))


@contextmanager
def gather_shards(modules: Modules, device: torch.device = _CPU) -> Iterator[None]:
    """Make a sharded model a local one on `device`, which a single rank may call in this context.

    All ranks must enter together. Weights are gathered one at a time, and changes to them are
    discarded. A model that is not sharded is neither changed nor moved.
    """
    with ExitStack() as stack:
        if is_sharded(modules):
            with torch.inference_mode(False), torch.no_grad():
                _swap_in_full_tensors(_list_modules(modules), device, stack)
        yield


def _list_modules(modules: Modules) -> list[nn.Module]:
    """Return every module, including the wrappers of `torch.compile`, which may be sharded."""
    roots = (modules.model, *modules.get_all_modules().values())
    unique = dict.fromkeys(module for root in roots for module in root.modules())
    return [module for module in unique if not isinstance(module, torch.jit.ScriptModule)]


def _swap_in_full_tensors(modules: list[nn.Module], device: torch.device, stack: ExitStack) -> None:
    shards = {key: x for m in modules for key, x in internals.get_parameter_shards(m).items()}
    full_tensors: dict[int, Tensor] = {}

    def swap_tensor(table: dict[str, Any], name: str, should_broadcast: bool = False) -> None:
        local = table[name]
        if not isinstance(local, Tensor) or nn.parameter.is_lazy(local):
            return
        if id(local) not in full_tensors:
            full = local
            if id(local) in shards:
                full = shards[id(local)].full_tensor()
            elif should_broadcast:
                full = local.clone()
                torch.distributed.broadcast(full, 0)
            full = full.to(device)
            if isinstance(local, nn.Parameter) and full is not local:
                full = nn.Parameter(full, local.requires_grad)
            full_tensors[id(local)] = full
        if full_tensors[id(local)] is not local:
            stack.callback(table.__setitem__, name, local)
            table[name] = full_tensors[id(local)]

    for module in modules:
        stack.enter_context(internals.remove_sharding_hooks(module))
        attributes = vars(module)
        for name in attributes[PARAMETERS]:
            swap_tensor(attributes[PARAMETERS], name)
        for name in attributes[BUFFERS]:
            # Under FSDP each rank has its own running statistics, and the export uses rank 0's.
            swap_tensor(attributes[BUFFERS], name, should_broadcast=isinstance(module, BatchNorm))
        for name in attributes.keys() - FRAMEWORK_ATTRIBUTES:
            swap_tensor(attributes, name)
