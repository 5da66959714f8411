"""A tensor subclass of the kind that medical imaging libraries put in their batches."""

import copy

import torch
from torch.utils._pytree import tree_leaves


class Scan(torch.Tensor):
    """A tensor with a `meta` dictionary that every result inherits, like MONAI's `MetaTensor`.

    As in MONAI, the dictionary holds tensors and copying it causes a Dynamo graph break, so
    compiled code fails on such an input.
    """

    @classmethod
    def from_tensor(cls, tensor):
        scan = tensor.as_subclass(cls)
        scan.meta = {"spacing": torch.tensor([0.5, 0.5, 2.0])}
        return scan

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs or {})
        if isinstance(result, cls):
            sources = [x for x in tree_leaves((args, kwargs)) if hasattr(x, "meta")]
            result.meta = copy.deepcopy(sources[0].meta) if sources else {}
        return result
