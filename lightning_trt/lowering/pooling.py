"""Replace a pool's `ceil_mode` by extra padding at the end, on which all runtimes agree.

torch drops a last window that would start in the padding, and its average never counts positions
beyond the padding.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from lightning_trt.artifact import editing, nodes


def can_drop_window(pool: ir.Node) -> bool:
    """Return whether, at some input size, rounding up adds a window that torch drops."""
    return _has_ceil_mode(pool) and any(stride - 1 > limit for stride, limit in _get_limits(pool))


def remove_ceil_mode(pool: ir.Node) -> bool:
    """Rewrite a MaxPool or an AveragePool, and return whether it had `ceil_mode`."""
    if not _has_ceil_mode(pool):
        return False
    extra_pads = [min(stride - 1, limit) for stride, limit in _get_limits(pool)]
    rank = len(extra_pads)
    pads = list(pool.attributes.get_ints("pads", [0] * 2 * rank))
    if pool.attributes.get_int("count_include_pad"):
        pool.attributes["count_include_pad"] = ir.AttrInt64("count_include_pad", 0)
        if any(pads):
            assert pool.graph is not None
            widths = np.array([0, 0, *pads[:rank], 0, 0, *pads[rank:]], np.int64)
            inputs = [pool.inputs[0], editing.add_constant(pool.graph, widths)]
            dtype = nodes.get_dtype(pool.inputs[0]) or ir.DataType.FLOAT
            padded = editing.add_node(pool, "Pad", inputs, dtype)
            padded.shape = None
            pool.replace_input_with(0, padded)
            pads = [0] * 2 * rank
    pads[rank:] = [pad + extra for pad, extra in zip(pads[rank:], extra_pads, strict=True)]
    pool.attributes["pads"] = ir.AttrInt64s("pads", pads)
    pool.attributes["ceil_mode"] = ir.AttrInt64("ceil_mode", 0)
    return True


def _has_ceil_mode(pool: ir.Node) -> bool:
    is_explicit = pool.attributes.get_string("auto_pad", "NOTSET") == "NOTSET"
    is_undilated = set(pool.attributes.get_ints("dilations", ())) <= {1}
    return bool(pool.attributes.get_int("ceil_mode")) and is_explicit and is_undilated


def _get_limits(pool: ir.Node) -> list[tuple[int, int]]:
    """Return each axis's stride, and how far a window may reach beyond the padding at its end."""
    kernel = pool.attributes.get_ints("kernel_shape", ())
    strides = pool.attributes.get_ints("strides", [1] * len(kernel))
    end_pads = pool.attributes.get_ints("pads", [0] * 2 * len(kernel))[len(kernel) :]
    return [(s, size - pad - 1) for size, s, pad in zip(kernel, strides, end_pads, strict=True)]
