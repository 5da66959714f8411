"""A recorded module call, which can be transformed and replayed."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn

from lightning_trt.arguments import Shape
from lightning_trt.artifact.shape_profile import replace_size
from lightning_trt.artifact.trees import KeyPath, Structure, Tree
from lightning_trt.capture.modules import get_module_device
from lightning_trt.capture.patching import Kwargs
from lightning_trt.capture.sentinels import Sentinel
from lightning_trt.capture.structure import flatten_value, map_tensors
from lightning_trt.capture.tensor_statistics import generate_tensor

TensorSignature = tuple[Any, ...]
# The batch axis by tensor name, or None for a tensor that has none. An omitted name has axis 0.
BatchAxes = Mapping[str, int | None]
CallT = TypeVar("CallT", bound="Call")


@dataclass(frozen=True, eq=False)
class Call:
    """One call of the module at `path`, with all arguments by parameter name."""

    path: str
    arguments: dict[str, Any]
    # The number of leading arguments that were passed by position.
    positional_count: int
    # The tensors that stay on the host while the module is on a GPU, such as sequence lengths.
    host_indices: tuple[int, ...] = ()
    # Only "step" is certain to be real data: a user's example may be noise, and "synthetic" is.
    source: Literal["step", "example", "synthetic"] = "step"
    # Set by `BatchAxisFinder`. If None, axis 0 is assumed, and its samples may not be independent.
    batch_axes: BatchAxes | None = None
    # The key paths of the scalar tensors that the module receives as Python numbers.
    number_paths: tuple[KeyPath, ...] = ()

    @classmethod
    def from_arguments(
        cls, path: str, module: nn.Module, args: Sequence[Any], kwargs: Kwargs
    ) -> Call:
        parameters = inspect.signature(module.forward).parameters
        names = [p.name for p in parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        names += [f"input_{index}" for index in range(len(names), len(args))]
        order = {name: index for index, name in enumerate(parameters)}
        keywords = sorted(kwargs, key=lambda name: (order.get(name, len(order)), name))
        arguments = dict(zip(names, args, strict=False))
        return cls(path, arguments | {name: kwargs[name] for name in keywords}, len(args))

    @classmethod
    def from_step(cls, path: str, module: nn.Module, args: Sequence[Any], kwargs: Kwargs) -> Call:
        """Bind the arguments of a call that a step made, and record its `host_indices`."""
        call = cls.from_arguments(path, module, args, kwargs)
        if call.cpu_tensor_indices and get_module_device(module).type != "cpu":
            return replace(call, host_indices=call.cpu_tensor_indices)
        return call

    @cached_property
    def _flattened(self) -> tuple[list[Tensor], Structure]:
        return flatten_value(self.arguments)

    @property
    def tensors(self) -> list[Tensor]:
        return self._flattened[0]

    @property
    def structure(self) -> Structure:
        return self._flattened[1]

    @property
    def shapes(self) -> tuple[Shape, ...]:
        return tuple(tuple(tensor.shape) for tensor in self.tensors)

    @property
    def named_shapes(self) -> dict[str, Shape]:
        return dict(zip(self.tensor_names, self.shapes, strict=True))

    @cached_property
    def tensor_names(self) -> list[str]:
        """A name for each tensor, such as `batch_image`. A repeated tensor has its first name."""
        names = make_unique_names(self.structure.iterate_tensor_paths())
        return [names[index] for index in self.first_indices]

    @property
    def named_tensors(self) -> dict[str, Tensor]:
        return dict(zip(self.tensor_names, self.tensors, strict=True))

    @property
    def number_paths_by_name(self) -> dict[str, KeyPath]:
        if not self.number_paths:
            return {}
        paths = zip(self.tensor_names, self.structure.iterate_tensor_paths(), strict=True)
        return {name: path for name, path in paths if path in self.number_paths}

    @property
    def graph_key(self) -> tuple[Structure, tuple[tuple[torch.dtype, int], ...], tuple[int, ...]]:
        """The constants, dtypes, ranks and aliasing that calls must share to run on one graph."""
        types = tuple((_get_export_dtype(tensor), tensor.ndim) for tensor in self.tensors)
        return self.structure, types, self.first_indices

    @property
    def tensor_signature(self) -> TensorSignature:
        """The module path, then the name, dtype and rank of each tensor. It has no constants."""
        items = self.named_tensors.items()
        return self.path, *((name, _get_export_dtype(t), t.ndim) for name, t in items)

    @property
    def first_indices(self) -> tuple[int, ...]:
        """The index of each tensor's first occurrence. Attention tests whether `query is key`."""
        indices: dict[int, int] = {}
        return tuple(indices.setdefault(id(t), index) for index, t in enumerate(self.tensors))

    def get_batch_axis(self, name: str) -> int | None:
        """Return the axis on which the tensor `name` has the batch, if its size is the batch's."""
        return self.batch_axes.get(name, 0) if self.batch_axes else 0

    @cached_property
    def _batch_axis_sizes(self) -> list[tuple[str, int, int]]:
        """The name, the batch axis and its size, for each tensor that has that axis."""
        return [
            (name, axis, tensor.shape[axis])
            for name, tensor in zip(self.tensor_names, self.tensors, strict=True)
            if (axis := self.get_batch_axis(name)) is not None and axis < tensor.ndim
        ]

    @property
    def batch_size(self) -> int:
        """The most common size of the batch axes."""
        sizes = [size for _, _, size in self._batch_axis_sizes]
        return max(sizes, key=sizes.count, default=1)

    @property
    def batched_axes(self) -> dict[str, int]:
        """The batch axis of each tensor that has `batch_size` samples."""
        batch_size = self.batch_size
        return {name: axis for name, axis, size in self._batch_axis_sizes if size == batch_size}

    def get_batch_shapes(self, batch_size: int) -> dict[str, Shape]:
        """Return the shapes that the tensors in `batched_axes` have at `batch_size`."""
        shapes = self.named_shapes
        axes = self.batched_axes.items()
        return {name: replace_size(shapes[name], axis, batch_size) for name, axis in axes}

    def has_tensors_of(self, other: Call) -> bool:
        """Whether this call has every tensor of `other`, and so has not lost its labels."""
        paths = set(self.structure.iterate_tensor_paths())
        return paths.issuperset(other.structure.iterate_tensor_paths())

    @property
    def spans_devices(self) -> bool:
        return len({tensor.device for tensor in self.tensors}) > 1

    @property
    def cpu_tensor_indices(self) -> tuple[int, ...]:
        return tuple(index for index, tensor in enumerate(self.tensors) if tensor.is_cpu)

    def to_trees(self, include_classes: bool = False) -> dict[str, Tree]:
        """Describe each argument in JSON, without tensor data."""
        return dict(self.structure.to_tree(iter(self.tensor_names), include_classes)["dict"])

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> Call:
        return replace(self, arguments=map_tensors(function, self.arguments))

    def replace_tensors(self, tensors: Sequence[Tensor]) -> Call:
        return replace(self, arguments=self.structure.rebuild_value(tensors))

    def replace_constants(self, values: Mapping[KeyPath, Any]) -> Call:
        subtrees = {path: flatten_value(value)[1] for path, value in values.items()}
        structure = self.structure.replace_subtrees(subtrees)
        return replace(self, arguments=structure.rebuild_value(self.tensors))

    def restore_numbers(self: CallT, convert: Callable[[Tensor], Any] = Tensor.item) -> CallT:
        """Return the call as the module takes it, with `convert` applied at `number_paths`."""
        if not self.number_paths:
            return self
        items = list(zip(self.structure.iterate_tensor_paths(), self.tensors, strict=True))
        values = [convert(x) if path in self.number_paths else x for path, x in items]
        indices = [index for index, (path, _) in enumerate(items) if path not in self.number_paths]
        host_indices = tuple(new for new, old in enumerate(indices) if old in self.host_indices)
        arguments = self.structure.rebuild_value(values)
        return replace(self, arguments=arguments, number_paths=(), host_indices=host_indices)

    def replace_with_sentinels(self, paths: Iterable[KeyPath]) -> Call:
        return self.replace_constants({path: Sentinel(path) for path in paths})

    def resize_batch(self, batch_size: int, start: int = 0) -> Call:
        """Select `batch_size` samples cyclically from index `start`. An empty batch stays empty."""
        if not (old_size := self.batch_size):
            return self
        return self.select_samples([index % old_size for index in range(start, start + batch_size)])

    def select_samples(self, indices: Sequence[int]) -> Call:
        """Return a call whose batch has the samples at `indices`."""
        index_tensor = torch.tensor(indices, dtype=torch.int64)
        tensors = self.named_tensors
        for name, axis in self.batched_axes.items():
            index: tuple[Any, ...] = (*[slice(None)] * axis, index_tensor)
            tensors[name] = tensors[name][index]
        return self.replace_tensors([tensors[name] for name in self.tensor_names])

    def split_batch(self, batch_size: int) -> list[Call]:
        """Split the call into batches of `batch_size`, distributing any remainder among them."""
        if (count := self.batch_size // batch_size) <= 1:
            return [self]
        offsets = [self.batch_size * index // count for index in range(count + 1)]
        return [self.resize_batch(end - start, start) for start, end in pairwise(offsets)]

    def resize_inputs(self, shapes: Mapping[str, Shape]) -> Call:
        """Truncate or tile the named tensors to `shapes`. An empty one gets generated values."""
        tensors = self.named_tensors
        source = self.source
        size_changes = set()
        for name, shape in shapes.items():
            tensor = tensors[name]
            if not tensor.numel() and tensor.shape != shape:
                tensor = generate_tensor(tensor.new_empty(shape)).to(tensor)
                source = "synthetic" if tensor.numel() else source
            for axis, (old, new) in enumerate(zip(tensor.shape, shape, strict=True)):
                if old != new:
                    indices = torch.arange(new, device=tensor.device) % old
                    tensor = tensor.index_select(axis, indices)
                    size_changes.add((old, new))
            tensors[name] = tensor
        for name, tensor in tensors.items():
            # Integers may index a truncated dimension, and an invalid index aborts a GPU kernel.
            is_integer = tensor.dtype in (torch.int32, torch.int64)
            if is_integer and tensor.numel() and (max_index := int(tensor.max())) > 1:
                limits = [new for old, new in size_changes if new <= max_index <= old]
                tensors[name] = tensor.clamp(max=max(min(limits) - 1, 0)) if limits else tensor
        return replace(self.replace_tensors([tensors[n] for n in self.tensor_names]), source=source)

    def copy_to_host(self) -> Call:
        """Return a copy of the call as an ONNX file takes it: on the host, with floats in FP32."""
        return self.map_tensors(lambda t: t.detach().to("cpu", _get_export_dtype(t), copy=True))

    def run_module(self, module: nn.Module, run_hooks: bool = False) -> Any:
        items = list(self.restore_numbers().arguments.items())
        args = [value for _, value in items[: self.positional_count]]
        kwargs = dict(items[self.positional_count :])
        return (module if run_hooks else module.forward)(*args, **kwargs)


def make_unique_names(paths: Iterable[KeyPath], reserved_names: Iterable[str] = ()) -> list[str]:
    """Convert the key paths of tensors into distinct names that ONNX and TensorRT accept."""
    names = []
    used_names = set(reserved_names)
    for path in paths:
        name = re.sub(r"\W|^(?=\d)", "_", "_".join(map(str, path)), flags=re.ASCII)
        while name in used_names:
            name += "_"
        used_names.add(name)
        names.append(name)
    return names


def _get_export_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float32 if tensor.dtype.is_floating_point else tensor.dtype
