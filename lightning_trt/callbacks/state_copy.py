"""Copy a LightningModule and the user's callbacks, for a loop whose state must not persist."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from lightning_trt.callbacks.internals import get_classes
from lightning_trt.capture.code_names import is_user_code
from lightning_trt.capture.copying import GraphCopier, create_tensor_like
from lightning_trt.capture.object_graph import CALL_METHODS, ObjectGraph
from lightning_trt.internals import is_dense_tensor, is_sharded

# The hooks of an evaluation loop. A dataset that only a data loader reads is not copied.
_LOOP_METHODS = [
    name
    for cls in get_classes("LightningModule", "Callback")
    for name in dir(cls)
    if not name.endswith("_dataloader") and not name.startswith(("training_", "on_train_", "_"))
]


def copy_state(model: nn.Module, callbacks: list[Any], share_parameters: bool = False) -> Any:
    """Return copies of `model` and `callbacks`, as a pair, that refer to one another.

    Datasets, sharded modules, queues, files, globals and the frameworks' objects stay shared.
    """

    def copy_tensor(tensor: Tensor) -> Tensor:
        is_shared = share_parameters and isinstance(tensor, nn.Parameter)
        if is_shared or nn.parameter.is_lazy(tensor) or not is_dense_tensor(tensor):
            return tensor
        return create_tensor_like(tensor, tensor.detach().clone(), tensor.requires_grad)

    sharded_classes = tuple({type(module) for module in model.modules() if is_sharded(module)})
    graph = ObjectGraph(model.modules(), ignored_classes=sharded_classes)
    graph.add_root((model, *callbacks), (*CALL_METHODS, *_LOOP_METHODS))
    copier = GraphCopier(graph, copy_tensor, is_isolated=False)
    for original in (model, *callbacks):
        if (copied := copier.get_copy(original)) is not original:
            _copy_class_collections(copied)
    return copier.get_copy(model), [copier.get_copy(callback) for callback in callbacks]


def _copy_class_collections(instance: Any) -> None:
    """Give `instance` its own copy of each class-level list and dict, which a step may modify."""
    for cls in filter(is_user_code, type(instance).__mro__):
        for name, value in vars(cls).items():
            is_collection = type(value) in (list, dict) and not name.startswith("__")
            if is_collection and getattr(instance, name) is value:
                vars(instance)[name] = value.copy()
