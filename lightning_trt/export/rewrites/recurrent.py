"""Recurrent layers as ONNX operators for any length, and packed sequences as padded tensors.

Packed data is traced as a masked selection from the padded tensor, which `expand_masked_rows`
recovers. The packed form remains in the graph only if the model's own code reads it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true

from lightning_trt import internals
from lightning_trt.capture.patching import Patches
from lightning_trt.export.fallback import NotExportableError
from lightning_trt.export.rewrites import primitives
from lightning_trt.export.rewrites.masks import expand_masked_rows
from lightning_trt.export.rewrites.primitives import Rewrites, append_axes, multiply_along
from lightning_trt.export.rewrites.provenance import fold_if_constant, get_origin

# The attribute in which a traced `batch_sizes` stores its `[steps, batch]` validity mask.
_MASK_ATTRIBUTE = "lightning_trt_mask"


@dataclass(frozen=True)
class _Cell:
    op_type: str
    # For each gate in ONNX's order, its index in torch's order.
    gate_order: tuple[int, ...] = (0,)
    activation: str | None = None


def skip_state_checks(target: nn.Module, patches: Patches) -> None:
    """Skip each recurrent layer's check of its states, which calls `int` on the batch size."""
    for module in target.modules():
        if isinstance(module, nn.RNNBase):
            patches.add(module, lambda *_: None, "check_forward_args")


def _run_rnn(cell: _Cell, x: Tensor, *args: Any) -> Any:
    """Compute either overload of `torch.lstm`, `torch.gru` or `torch.rnn_*`: padded or packed."""
    if isinstance(args[2], bool):
        states, weights, has_bias, layer_count, _, _, is_bidirectional, batch_first = args
        mask = None
    else:
        batch_sizes, states, weights, has_bias, layer_count, _, _, is_bidirectional = args
        batch_first = False
        if (mask := getattr(batch_sizes, _MASK_ATTRIBUTE, None)) is None:
            return NotImplemented
    states = [states] if isinstance(states, Tensor) else list(states)
    direction_count = 2 if is_bidirectional else 1
    group_size = len(weights) // (layer_count * direction_count)
    weight_groups = [weights[i : i + group_size] for i in range(0, len(weights), group_size)]
    has_projection = group_size > (4 if has_bias else 2)
    if has_projection and get_origin(states[0]).function is not torch.zeros:
        raise NotExportableError("an LSTM with `proj_size` has an initial state, which ONNX lacks")
    lengths = None if mask is None else mask.sum(0).int()
    x = x.transpose(0, 1) if batch_first else x if mask is None else expand_masked_rows(x, mask, 1)
    run_layer = _run_projected_layer if has_projection else _run_layer
    final_states = []
    for index in range(layer_count):
        rows = slice(index * direction_count, (index + 1) * direction_count)
        x, *final = run_layer(cell, x, weight_groups[rows], lengths, [h[rows] for h in states])
        final_states.append(final)
    x = x.transpose(0, 1) if batch_first else x if mask is None else x[mask]
    return x, *(torch.cat(layer_states) for layer_states in zip(*final_states, strict=True))


def _run_layer(
    cell: _Cell, x: Tensor, weights: list[Any], lengths: Tensor | None, states: list[Tensor]
) -> tuple[Tensor, ...]:
    """Emit the ONNX node of one layer. `weights` has one group of tensors per direction."""
    hidden_size = weights[0][1].shape[1]
    stacked_weights = fold_if_constant(_stack_weights, cell.gate_order, weights)
    attributes: dict[str, Any] = {"hidden_size": hidden_size}
    attributes["direction"] = "bidirectional" if len(weights) == 2 else "forward"
    if cell.op_type == "GRU":
        attributes["linear_before_reset"] = 1
    if cell.activation is not None:
        attributes["activations"] = [cell.activation] * len(weights)
    state_shape = len(weights), x.shape[1], hidden_size
    results = torch.onnx.ops.symbolic_multi_out(
        cell.op_type,
        [x, *stacked_weights, lengths, *states],
        attributes,
        dtypes=[x.dtype] * (1 + len(states)),
        shapes=[(x.shape[0], *state_shape), *[state_shape] * len(states)],
    )
    y, *final_states = (result.to(x.device) for result in results)
    return torch.cat([y[:, direction] for direction in range(len(weights))], 2), *final_states


def _run_projected_layer(
    cell: _Cell, x: Tensor, weights: list[Any], lengths: Tensor | None, states: list[Tensor]
) -> tuple[Tensor, ...]:
    """Run an LSTM whose hidden state is the one before the projection, and project its outputs."""
    fused = [(w, fold_if_constant(torch.mm, r, p), *biases) for w, r, *biases, p in weights]
    y, h, c = _run_layer(cell, x, fused, lengths, [torch.zeros_like(states[1]), states[1]])
    projections = [group[-1].T for group in weights]
    chunks = y.chunk(len(weights), 2)
    ys = [multiply_along(chunk, 2, p) for chunk, p in zip(chunks, projections, strict=True)]
    hs = [multiply_along(state, 1, p) for state, p in zip(h, projections, strict=True)]
    return torch.cat(ys, 2), torch.stack(hs), c


def _stack_weights(gate_order: Sequence[int], weight_groups: list[Any]) -> tuple[Tensor, ...]:
    """Return ONNX's W, R and B from torch's weights, which have one group per direction."""

    def reorder_gates(tensor: Tensor) -> Tensor:
        chunks = tensor.chunk(len(gate_order))
        return torch.cat([chunks[gate] for gate in gate_order])

    by_kind = zip(*weight_groups, strict=True)
    w, r, *biases = (torch.stack([*map(reorder_gates, tensors)]) for tensors in by_kind)
    return w, r, torch.cat(biases or [w.new_zeros(w.shape[:2])] * 2, 1)


def _pack_sequence(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    x = x.transpose(0, 1) if batch_first else x
    internals.assume_true(lengths.shape[0] == x.shape[1])
    mask = primitives.create_positions(x.shape[0], x, 1) < lengths.to(x.device)
    max_length = lengths.max().item()
    internals.assume_true(max_length >= 1)
    internals.assume_true(max_length <= x.shape[0])
    batch_sizes = mask.sum(1).narrow(0, 0, max_length).cpu()  # type: ignore[arg-type]
    setattr(batch_sizes, _MASK_ATTRIBUTE, mask)
    return x[mask], batch_sizes


def _pad_packed(data: Tensor, batch_sizes: Tensor, batch_first: bool, fill: Any, steps: Any) -> Any:
    if (mask := getattr(batch_sizes, _MASK_ATTRIBUTE, None)) is None:
        return NotImplemented
    fill = fill if data.is_floating_point() else int(fill)
    x = expand_masked_rows(data, mask, data.ndim - 1).where(append_axes(mask, data.ndim - 1), fill)
    if not statically_known_true(steps == x.shape[0]):
        if not statically_known_true(steps <= x.shape[0]):
            x = F.pad(x, (0, 0) * (x.ndim - 1) + (0, steps), value=fill)
        x = x.narrow(0, 0, steps)
    return x.transpose(0, 1) if batch_first else x, mask.sum(0).cpu()


def _get_first_batch_size(x: Tensor, index: Any) -> Any:
    """Return the symbolic batch size for `batch_sizes[0]`, by which layers size their states."""
    mask = getattr(x, _MASK_ATTRIBUTE, None)
    return NotImplemented if mask is None or type(index) is not int or index else mask.shape[1]


REWRITES: Rewrites = {
    torch.lstm: partial(_run_rnn, _Cell("LSTM", (0, 3, 1, 2))),
    torch.gru: partial(_run_rnn, _Cell("GRU", (1, 0, 2))),
    torch.rnn_tanh: partial(_run_rnn, _Cell("RNN", activation="Tanh")),
    torch.rnn_relu: partial(_run_rnn, _Cell("RNN", activation="Relu")),
    internals.pack_padded: _pack_sequence,
    internals.pad_packed: _pad_packed,
    Tensor.__getitem__: _get_first_batch_size,
}
