"""Replace torch's CUDA kernels with its CPU kernels, which run on host aliases of the operands."""

import warnings
from functools import partial

import torch
from torch._decomp import decomposition_table

from tests.cuda.fake_device import memory, rules

aten = torch.ops.aten
# These have one kernel for all devices, which checks the device and calls CUDA's libraries.
_DEVICE_AWARE_OPERATORS = {"aten::copy_", "aten::convolution", "aten::convolution_backward"}
# Kernels stay registered only while this object is alive.
_LIBRARY = torch.library.Library("aten", "IMPL")


def install_kernels():
    kernels = {operator: _make_kernel(operator) for operator in _iterate_primitive_operators()}
    # The CPU has no counterpart of these.
    kernels |= {
        aten._thnn_fused_lstm_cell.default: _compute_lstm_cell,
        aten._thnn_fused_lstm_cell_backward_impl.default: _compute_lstm_cell_backward,
        aten._thnn_fused_gru_cell.default: _compute_gru_cell,
        aten._thnn_fused_gru_cell_backward.default: _compute_gru_cell_backward,
    }
    for operator in (aten._fused_rms_norm.default, aten._fused_rms_norm_backward.default):
        kernels[operator] = decomposition_table[operator]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for operator, kernel in kernels.items():
            _LIBRARY.impl(operator, kernel, "CUDA", allow_override=True)


def _iterate_primitive_operators():
    """Yield the operators that need a CUDA kernel. All others decompose into these."""
    for name in torch._C._dispatch_get_all_op_names():
        if not name.startswith("aten::"):
            continue
        has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, name)
        has_generic_kernel = has_kernel("CUDA") and has_kernel("CompositeExplicitAutograd")
        if has_kernel("CPU") or has_generic_kernel or name in _DEVICE_AWARE_OPERATORS:
            packet_name, _, overload = name.removeprefix("aten::").partition(".")
            yield getattr(getattr(aten, packet_name), overload or "default")


def _make_kernel(operator):
    is_storage_operator = operator.overloadpacket in (aten.set_, aten.is_set_to)
    is_metadata_only = operator.is_view or (
        is_storage_operator and operator is not aten.set_.default
    )
    return partial(memory.run_metadata_operator if is_metadata_only else _run_on_host, operator)


def _run_on_host(operator, /, *args, **kwargs):
    # Pairs of an argument and the host tensor that replaces it, by the id of the host tensor.
    operands = {}

    def to_host(value):
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not isinstance(value, torch.Tensor):
            return value
        host = value if value.is_cpu else memory.make_host_alias(value)
        operands[id(host)] = value, host
        return host

    def to_device(value):
        if not isinstance(value, torch.Tensor):
            return value
        return operands[id(value)][0] if id(value) in operands else memory.make_device_alias(value)

    # Subclasses, autocast and autograd have all seen this call already.
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        rules.check_call(operator, args, kwargs)
        result = _select_overload(operator, args)(
            *_map_leaves(to_host, args), **_map_leaves(to_host, kwargs)
        )
        if operator._schema.is_mutable:
            for argument, host in operands.values():
                if argument is not host:
                    memory.update_device_alias(argument, host)
        return _map_leaves(to_device, result)


def _select_overload(operator, args):
    """Return `operator`, or its overload packet if a tensor parameter received a Python scalar."""
    for value, parameter in zip(args, operator._schema.arguments, strict=False):
        if isinstance(value, int | float) and isinstance(parameter.type, torch.TensorType):
            return operator.overloadpacket
    return operator


def _map_leaves(function, value):
    if isinstance(value, dict):
        return {key: _map_leaves(function, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map_leaves(function, item) for item in value)
    return function(value)


def _add_bias(gates, bias):
    return gates if bias is None else gates + bias


def _compute_lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    """Return the new hidden and cell states, and a workspace for the backward pass."""
    gates = _add_bias(input_gates, input_bias) + _add_bias(hidden_gates, hidden_bias)
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, dim=1)
    cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell, gates


def _compute_lstm_cell_backward(grad_hidden, grad_cell, old_cell, new_cell, gates, has_bias):
    grad_gates, _, grad_old_cell, *_ = aten._thnn_differentiable_lstm_cell_backward(
        grad_hidden, grad_cell, gates, torch.zeros_like(gates), None, None, old_cell, new_cell
    )
    return grad_gates, grad_old_cell, grad_gates.sum(0)


def _compute_gru_cell(input_gates, hidden_gates, hidden, input_bias=None, hidden_bias=None):
    """Return the new hidden state, and a workspace for the backward pass."""
    input_gates = _add_bias(input_gates, input_bias)
    hidden_gates = _add_bias(hidden_gates, hidden_bias)
    reset_gate, update_gate, _ = (input_gates + hidden_gates).sigmoid().chunk(3, dim=1)
    candidate = (
        input_gates.chunk(3, dim=1)[2] + reset_gate * hidden_gates.chunk(3, dim=1)[2]
    ).tanh()
    workspace = torch.cat([input_gates, hidden_gates, hidden], dim=1)
    return candidate.lerp(hidden, update_gate), workspace


def _compute_gru_cell_backward(grad_hidden, workspace, has_bias):
    saved = workspace.split(3 * grad_hidden.shape[1], dim=1)
    gradients = aten._thnn_differentiable_gru_cell_backward(grad_hidden, *saved, None, None)
    grad_input_gates, grad_hidden_gates, grad_old_hidden, *_ = gradients
    grad_biases = grad_input_gates.sum(0), grad_hidden_gates.sum(0)
    return grad_input_gates, grad_hidden_gates, grad_old_hidden, *grad_biases
