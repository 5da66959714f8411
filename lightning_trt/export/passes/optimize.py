"""Fold constants and apply those rewrite rules of onnxscript that preserve every result.

These default rules of onnxscript are excluded:

1. `x + 0`, `x - 0`, `x * 1` and `x / 1`, which also match `x + 1e-8` and `x * 1.000001`. Exact
   rules replace them.
2. The fusions of Clip, Relu, Min and Max, which miscompute disjoint intervals, and give two fusions
   of one tensor the same bounds.
3. The removal of Reshapes around a MatMul, which ignores the shapes that are multiplied.
4. Split for two Slices, which searches the whole graph at each node.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript import optimizer, rewriter
from onnxscript.rewriter import pattern
from onnxscript.rewriter.rules import common as rules

# As in onnxscript's own optimizer.
_ITERATION_COUNT = 2
_EXACT_RULES = (
    rules.cast_constant_of_shape_rule,
    rules.cast_constant_of_shape_without_value_rule,
    rules.collapse_slice_rule,
    rules.collapse_slice2_rule,
    rules.materialize_reshape_shape_rule,
    rules.successive_relu_rule,
    rules.cast_cast_rule,
    rules.no_op_cast_rule,
    rules.no_op_expand_rule,
    rules.flatten_to_reshape_rule,
    rules.reshape_reshape_rule,
    rules.no_op_transpose_rule,
    rules.transpose_transpose_rule,
    rules.unsqueeze_unsqueeze_rule,
    rules.squeeze_reshape_1d_rule,
    rules.no_op_static_scatter_nd_rule,
    rules.no_op_dynamic_scatter_nd_rule,
    rules.normalize_pad_format_conv_rule,
    rules.fuse_pad_into_conv_rule,
    rules.fuse_batchnorm_into_conv_rule,
    rules.fuse_batchnorm_into_conv_transpose_rule,
    rules.fuse_batchnorm_into_gemm_rule,
    rules.remove_optional_bias_from_conv_rule,
    rules.remove_optional_bias_from_conv_transpose_rule,
    rules.remove_optional_bias_from_gemm_rule,
)


def optimize_model(model: ir.Model) -> None:
    common.InlinePass()(model)
    rule_set = rewriter.RewriteRuleSet([*_create_identity_rules(), *_EXACT_RULES])
    for _ in range(_ITERATION_COUNT):
        optimizer.fold_constants_ir(model, onnx_shape_inference=True)
        rewriter.rewrite(model, rule_set)
    ir.passes.Sequential(
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        common.LiftSubgraphInitializersToMainGraphPass(),
        common.DeduplicateInitializersPass(),
        common.CommonSubexpressionEliminationPass(),
        common.OutputFixPass(),
        common.NameFixPass(),
    )(model)


def _create_identity_rules() -> Iterator[rewriter.RewriteRule]:
    """Yield the rules that remove arithmetic with a scalar that is exactly 0 or exactly 1."""

    def match_constant(value: int) -> Any:
        return pattern.Constant(value, rel_tol=0.0, abs_tol=0.0)

    patterns = (
        lambda op, x: op.Add(x, match_constant(0)),
        lambda op, x: op.Add(match_constant(0), x),
        lambda op, x: op.Sub(x, match_constant(0)),
        lambda op, x: op.Mul(x, match_constant(1)),
        lambda op, x: op.Mul(match_constant(1), x),
        lambda op, x: op.Div(x, match_constant(1)),
    )
    for source_pattern in patterns:
        yield rewriter.RewriteRule(source_pattern, lambda op, x: op.Identity(x))
