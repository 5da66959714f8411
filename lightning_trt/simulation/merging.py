"""Merge a base layer with its adapters while a module runs.

The module's operators run in float, and each result is labelled with the affine branches that
compute it. A result that depends on a base layer is *pending*. When a nonlinear operator reads it,
or the module returns it, it is *resolved*: computed again as one quantized layer, whose weight is
the sum of the branches. So the weight follows whichever adapters and scales that call has used, and
what is not affine stays as the model computed it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_trt.capture import affine_steps, operators
from lightning_trt.capture.affine_steps import IDENTITY_KINDS, AffineStep
from lightning_trt.capture.patching import Args, Function, Kwargs
from lightning_trt.capture.structure import flatten_value, map_tensors
from lightning_trt.internals import BUFFERS, PARAMETERS, tree_leaves, tree_map_only
from lightning_trt.simulation.branches import (
    CONVOLUTIONS,
    Operands,
    merge_branches,
    propagate_dropout,
)

# Runs an operator that has quantization points, given its arguments.
PlannedRunner = Callable[[Args, Kwargs], Any]
# Takes a function that computes a merged weight and bias, and returns those.
OperandProvider = Callable[[Callable[[], Operands]], Operands]

# If one of these returns no tensor, it has read no data.
_METADATA_NAMES = (
    *("get", "size", "dim", "ndimension", "numel", "len", "stride"),
    *("is_floating_point", "is_complex", "is_contiguous"),
)


@dataclass(frozen=True, eq=False)
class _BaseCall:
    """A call of a base layer, whose input is the result of the steps in `prefix`."""

    step: AffineStep
    prefix: tuple[AffineStep, ...]
    kind: str
    args: Args
    kwargs: Kwargs
    run: PlannedRunner
    # None without autocast.
    autocast_dtype: torch.dtype | None


@dataclass(frozen=True, eq=False)
class _Branch:
    source: Tensor
    steps: tuple[AffineStep, ...] = ()
    base: _BaseCall | None = None

    @property
    def has_layer(self) -> bool:
        return any(step.kind == "layer" for step in self.steps)

    def append_step(self, step: AffineStep) -> _Branch:
        return _Branch(self.source, (*self.steps, step), self.base)


@dataclass(eq=False)
class _PendingSum:
    """The float result of a base layer, or of a sum that includes one."""

    tensor: Tensor
    branches: list[_Branch]
    # The unary steps applied to it since: the result, the function and its arguments.
    derived: list[tuple[Tensor, Function, Args, Kwargs]] = field(default_factory=list)
    # Whether a later sum includes this one.
    is_superseded: bool = False


class AdapterMerger:
    """Runs the operators of one module call, and of the calls inside it."""

    def __init__(self, provide_operands: OperandProvider) -> None:
        self._provide_operands = provide_operands
        self._constants: dict[Tensor, None] = {}
        self._branches: dict[Tensor, list[_Branch]] = {}
        self._pending: dict[Tensor, _PendingSum] = {}
        self._resolved: dict[Tensor, Tensor] = {}

    def add_constants(self, values: Iterable[Any]) -> None:
        """Declare that the tensors among `values` are independent of the input."""
        for value in values:
            if isinstance(value, Tensor):
                self._constants[value] = None

    def resolve_tensors(self, value: Any) -> Any:
        """Return `value` with each pending tensor in it replaced by its quantized counterpart."""
        if isinstance(value, Tensor):
            return self._resolve_tensor(value)
        is_compiling = torch.compiler.is_compiling()
        tensors = _list_tensors(value) if is_compiling else flatten_value(value)[0]
        if not any(x in self._pending or x in self._resolved for x in tensors):
            return value
        if is_compiling:
            return tree_map_only(Tensor, self._resolve_tensor, value)
        return map_tensors(self._resolve_tensor, value)

    def run_operator(
        self,
        function: Function,
        args: Args,
        kwargs: Kwargs,
        run_planned: PlannedRunner | None = None,
        is_base: bool = False,
    ) -> Any:
        """Return the result of a torch call. With `run_planned`, it is in no adapter."""
        name = affine_steps.get_operator_name(function)
        if name in _METADATA_NAMES and not isinstance(result := function(*args, **kwargs), Tensor):
            return result
        tensors = _list_tensors((args, kwargs))
        if run_planned is None and all(self._is_constant(x) for x in tensors):
            result = function(*args, **kwargs)
            if operators.RANDOM_OPERATORS.fullmatch(name) is None:
                self.add_constants(_list_tensors(result))
            return result
        if any(x in self._resolved for x in tensors):
            args, kwargs = tree_map_only(Tensor, self._get_current, (args, kwargs))
        written = operators.list_written_arguments(getattr(function, "__name__", ""), args, kwargs)
        if run_planned is None or is_base:
            step = affine_steps.parse_step(function, args, kwargs, self._is_constant)
            if step is not None:
                result = self._run_step(step, function, args, kwargs, run_planned, bool(written))
                if result is not None:
                    return result
        if any(x in self._pending for x in tensors):
            args, kwargs = tree_map_only(Tensor, self._resolve_tensor, (args, kwargs))
        if written:
            self._prepare_write(written)
        return function(*args, **kwargs) if run_planned is None else run_planned(args, kwargs)

    def run_standard_layer(
        self, layer: Any, operands: Args, run_planned: PlannedRunner, is_base: bool
    ) -> Any:
        """Return the result of an `nn.Linear` or a convolution, from its input, weight and bias."""
        self.add_constants(operands[1:])
        if isinstance(layer, nn.Linear):
            return self.run_operator(F.linear, operands, {}, run_planned, is_base)
        function = CONVOLUTIONS[len(layer.kernel_size)]
        args = (*operands, layer.stride, layer.padding, layer.dilation, layer.groups)
        return self.run_operator(function, args, {}, lambda x, _: run_planned(x[:3], {}), is_base)

    def _is_constant(self, tensor: Tensor) -> bool:
        return isinstance(tensor, nn.Parameter) or tensor in self._constants

    def _get_current(self, tensor: Tensor) -> Tensor:
        return self._resolved.get(tensor, tensor)

    def _get_branches(self, tensor: Tensor) -> list[_Branch]:
        return self._branches.get(tensor) or [_Branch(tensor)]

    def _run_step(
        self,
        step: AffineStep,
        function: Function,
        args: Args,
        kwargs: Kwargs,
        run_base: PlannedRunner | None,
        is_in_place: bool,
    ) -> Tensor | None:
        """Run `step` in float and label its result. Return None if it is not part of a branch."""
        if step.kind in ("layer", "dropout"):
            return None if is_in_place else self._run_layer(step, function, args, kwargs, run_base)
        x = args[step.data_index]
        if step.kind == "sum":
            branches = self._add_branches(x, args[1], step.factor)
        else:
            branches = [branch.append_step(step) for branch in self._get_branches(x)]
        if not branches or (is_in_place and (step.data_index or not branches[0].has_layer)):
            return None
        has_views = x in self._pending and bool(self._pending[x].derived)
        if is_in_place and has_views and step.kind != "sum" and len(branches) > 1:
            return None  # The views of a resolved sum see the write too.
        result = function(*args, **kwargs)
        if result is x and not is_in_place:
            return result
        if not affine_steps.has_valid_result(step, x, result):
            return None if x in self._pending or not isinstance(result, Tensor) else result
        sums = [self._pending[y] for y in _list_tensors(args[:2]) if y in self._pending]
        if is_in_place:
            self._forget_aliases(x)
        self._branches[result] = branches
        if step.kind == "sum" or is_in_place:
            for pending in sums:
                pending.is_superseded = True
                self._pending[result] = _PendingSum(result, branches)
        elif x in self._pending:
            self._pending[result] = self._pending[x]
            self._pending[x].derived.append((result, function, args, kwargs))
        return result

    def _run_layer(
        self,
        step: AffineStep,
        function: Function,
        args: Args,
        kwargs: Kwargs,
        run_base: PlannedRunner | None,
    ) -> Tensor:
        """Run a layer or a dropout. Neither continues a base layer's branch, or a sum."""
        index = step.data_index
        x = self._resolve_tensor(args[index])
        args = (*args[:index], x, *args[index + 1 :])
        branches = self._get_branches(x)
        branch = branches[0] if len(branches) == 1 else _Branch(x)
        result = function(*args, **kwargs)
        if result is x:
            return result
        if step.kind == "dropout":
            step = replace(step, offset=result - x)
        elif not torch.is_grad_enabled() and step.factor.requires_grad:
            bias = None if step.offset is None else step.offset.detach()
            step = replace(step, factor=step.factor.detach(), offset=bias)
        base = None
        if run_base is not None:
            prefix = branch.steps
            while prefix and prefix[-1].kind in IDENTITY_KINDS:
                prefix = prefix[:-1]
            kind = operators.classify_operator(function, args) or ""
            base = _BaseCall(step, prefix, kind, args, kwargs, run_base, _get_autocast_dtype(x))
        self._branches[result] = [_Branch(branch.source, (*branch.steps, step), base)]
        if base is not None:
            self._pending[result] = _PendingSum(result, self._branches[result])
        return result

    def _add_branches(self, left: Tensor, right: Tensor, factor: Any) -> list[_Branch]:
        """Return the branches of `left + factor * right`, or none if that is not one layer."""
        summands = self._get_branches(right)
        if factor != 1:
            summands = [x.append_step(AffineStep("scale", factor=factor)) for x in summands]
        branches = [*self._get_branches(left), *summands]
        if not all(x.source is branches[0].source and x.has_layer for x in branches):
            return []
        if (base := _find_base(branches)) is not None:
            for branch in branches:
                start = len(base.prefix)
                if branch.base is not None and branch.base is not base:
                    return []
                if not all(a is b for a, b in zip(base.prefix, branch.steps, strict=False)):
                    return []
                if not affine_steps.can_merge_branch(base.step, branch.steps[start:]):
                    return []
        # Without a reshape, the operands cannot broadcast, and an export needs no guard for that.
        is_reshaped = any(step.kind == "reshape" for x in branches for step in x.steps)
        return [] if is_reshaped and left.shape != right.shape else branches

    def _forget_aliases(self, target: Tensor) -> None:
        """Unlabel what may share the storage of `target`. Those tensors keep their float values."""
        steps = [step for x in self._get_branches(target) for step in x.steps]
        layers = [step for step in steps if step.kind == "layer"]
        for tensor, branches in list(self._branches.items()):
            is_shared = any(a is b for x in branches for a in x.steps for b in layers)
            if is_shared or any(x.source is target for x in branches):
                self._branches.pop(tensor)
                self._pending.pop(tensor, None)

    def _prepare_write(self, written: list[Any]) -> None:
        """Resolve the pending tensors and unlabel all, since the write may change their inputs."""
        for tensor, pending in list(self._pending.items()):
            if not pending.is_superseded:
                self._resolve_tensor(tensor)
        self._pending.clear()
        self._branches.clear()
        if any(x in self._constants for x in _list_tensors(written)):
            self._constants.clear()

    def _resolve_tensor(self, tensor: Tensor) -> Tensor:
        if (pending := self._pending.get(tensor)) is not None:
            # The first reader may be under `no_grad`, and a later one not.
            is_suspended = pending.tensor.requires_grad and not torch.is_grad_enabled()
            with torch.enable_grad() if is_suspended else nullcontext():
                self._store_result(pending, pending.tensor, self._run_merged_layer(pending))
                for result, function, args, kwargs in pending.derived:
                    args, kwargs = tree_map_only(Tensor, self._get_current, (args, kwargs))
                    self._store_result(pending, result, function(*args, **kwargs))
        return self._get_current(tensor)

    def _store_result(self, pending: _PendingSum, tensor: Tensor, result: Tensor) -> None:
        if self._pending.get(tensor) is pending:
            self._pending.pop(tensor)
            self._branches.pop(tensor)
            self._resolved[tensor] = result

    def _run_merged_layer(self, pending: _PendingSum) -> Tensor:
        base = _find_base(pending.branches)
        assert base is not None
        branches = [branch.steps[len(base.prefix) :] for branch in pending.branches]
        expected = pending.tensor
        dtype = base.autocast_dtype
        is_changed = dtype != _get_autocast_dtype(expected)
        device_type = expected.device.type
        with torch.autocast(device_type, dtype, dtype is not None) if is_changed else nullcontext():
            if len(branches) == 1 and branches[0][-1] is base.step:
                return base.run(base.args, base.kwargs)
            weight, bias = self._provide_operands(partial(merge_branches, base.step, branches))
            if base.kind == "addmm":
                output = base.run((bias, base.args[1], weight), {})
            elif base.kind == "matmul":
                output = base.run((base.args[0], weight), {})
                output = output if bias is None else output + bias
            else:
                output = base.run((base.args[0], weight, bias, *base.args[3:]), base.kwargs)
            if any(step.kind == "reshape" for steps in branches for step in steps):
                output = output.reshape(expected.shape)
            for steps in branches:
                if (change := propagate_dropout(steps)) is not None:
                    output = output + change.reshape(expected.shape)
        return output if output.dtype == expected.dtype else output.to(expected.dtype)


def list_tensor_attributes(modules: Iterable[nn.Module]) -> list[tuple[nn.Module, str]]:
    """Return the owner and the name of each parameter, buffer and tensor attribute."""
    return [
        (module, name)
        for module in modules
        for table in (vars(module), vars(module)[PARAMETERS], vars(module)[BUFFERS])
        for name, value in table.items()
        if isinstance(value, Tensor)
    ]


def _find_base(branches: list[_Branch]) -> _BaseCall | None:
    bases = [branch.base for branch in branches if branch.base is not None]
    return bases[0] if bases else None


def _get_autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    device_type = tensor.device.type
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


def _list_tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]
