"""Lowerings: ONNX passes that a backend applies to a copy of the exported file before a build.

A lowering changes outputs by at most the rounding error, and does not import torch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from lightning_trt.artifact import nodes
from lightning_trt.lowering import attention, baseline, scales, scatter, squeeze_excite
from lightning_trt.lowering.float_layers import (
    dequantize_convolutions,
    dequantize_stems_if_faster,
    is_depthwise,
    is_stem,
)


def dequantize_depthwise_layers(graph: ir.Graph) -> bool:
    is_modified = dequantize_convolutions(graph, is_depthwise)
    return squeeze_excite.enable_activation_fusion(graph) or is_modified


# In execution order. Each returns whether it modified the graph. `name:auto` applies `name` only to
# a graph that it is known to speed up, and is recorded as `name`.
LOWERINGS: dict[str, Callable[[ir.Graph], bool]] = {
    "float_all": baseline.remove_quantization,
    "float_depthwise": dequantize_depthwise_layers,
    "float_stem": partial(dequantize_convolutions, is_selected=is_stem),
    "float_stem:auto": dequantize_stems_if_faster,
    "float_attention": attention.dequantize_attention,
    "split_scales": scales.split_all_scales,
    "dense_scatter": scatter.densify_scatters,
}
RTX_LOWERINGS = ("float_depthwise", "float_stem:auto", "split_scales", "dense_scatter")


def apply_lowerings(model: ir.Model, names: Iterable[str]) -> tuple[str, ...]:
    """Apply the lowerings in `names` to `model`, and return those that changed it."""
    applied = []
    for name in sorted(names, key=list(LOWERINGS).index):
        if LOWERINGS[name](model.graph):
            RemoveUnusedNodesPass()(model)
            applied.append(name.removesuffix(":auto"))
    return tuple(applied)


@contextmanager
def lower_file(onnx_path: Path, names: Iterable[str]) -> Iterator[tuple[Path, tuple[str, ...]]]:
    """Yield a temporary lowered copy of `onnx_path`, and the `names` that changed the graph.

    If none did, the path is `onnx_path` itself.
    """
    with TemporaryDirectory() as directory:
        path = Path(directory, onnx_path.name)
        applied = _write_lowered_model(onnx_path, path, tuple(names))
        yield path if applied else onnx_path, applied


def _write_lowered_model(source: Path, target: Path, names: tuple[str, ...]) -> tuple[str, ...]:
    """Write `target` if a lowering applies. Returning frees the model before the build."""
    if not names:
        return ()
    model = nodes.load_model(source)
    if applied := apply_lowerings(model, names):
        nodes.save_model(model, target)
    return applied
