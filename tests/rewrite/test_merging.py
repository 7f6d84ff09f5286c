"""Merging parallel branches into one layer, and the reason code of each sum that is not merged."""

import numpy as np
import pytest

import bnfold
from tests import oracle
from tests.builder import CHANNEL_COUNT, DEFAULT_SHAPE, GraphBuilder, build_model
from tests.rewrite.helpers import (
    KERNEL_1X1,
    MATRIX,
    PER_CHANNEL,
    TO_CHANNELS_FIRST,
    TO_CHANNELS_LAST,
    add_channels_last_batch_norm,
    add_dense,
    add_gemm,
    add_matmul,
    generate_channel_scale,
)

DILATED = {"dilations": [2, 2], "pads": [2] * 4}


def build_branch_model(add_branches):
    """Return the model for `add_branches(g, x)`, where `x` blocks backward folds."""
    return build_model(lambda g: add_branches(g, g.add_opaque_input()))


def add_conv_branches(g, x, *kernels, has_identity=False, **attributes):
    """Add the sum of one Conv and BatchNorm for each of `kernels`, and with `has_identity` a BatchNorm of `x`."""
    branches = [g.bn(g.conv(x, kernel, bias=False, **attributes)) for kernel in kernels]
    return g.Sum(*branches, g.bn(x)) if has_identity else g.Sum(*branches)


def add_channels_last_branch(g, x, kernel, output_perm=TO_CHANNELS_LAST):
    y = g.conv(g.Transpose(x, perm=TO_CHANNELS_FIRST), kernel, bias=False)
    return add_channels_last_batch_norm(g, g.Transpose(y, perm=output_perm))


# Each case is a function for `build_branch_model`, and the arithmetic operators that remain after the fold.
CONV_CASES = {
    "RepVGG": (lambda g, x: add_conv_branches(g, x, 3, 1, has_identity=True), "Conv"),
    "strided": (lambda g, x: add_conv_branches(g, x, 1, 3, strides=[2, 2]), "Conv"),
    "strided SAME_UPPER": (lambda g, x: add_conv_branches(g, x, 3, 1, strides=[2, 2], auto_pad="SAME_UPPER"), "Conv"),
    "MobileOne": (lambda g, x: add_conv_branches(g, x, 3, 3, 1, has_identity=True, group=CHANNEL_COUNT), "Conv"),
    "asymmetric kernels": (lambda g, x: add_conv_branches(g, x, [1, 3], [3, 1], 3, group=2), "Conv"),
    "different groups": (lambda g, x: g.Add(g.conv(x, 3, group=CHANNEL_COUNT), g.conv(x, 3, group=2)), "Conv"),
    "dilated": (lambda g, x: g.Add(g.conv(x, 5), g.conv(x, 3, **DILATED)), "Conv"),
    "subtracted target branch": (lambda g, x: g.Sub(g.bn(x), g.conv(x, 3)), "Conv"),
    "token mixer": (lambda g, x: g.Add(x, g.Mul(g.Sub(g.conv(x, 3), g.bn(x)), generate_channel_scale(g))), "Conv"),
    "unrelated term": (lambda g, x: g.Add(g.Add(g.add_opaque_input(), g.conv(x, 3)), g.conv(x)), "Conv Add"),
    "no covering kernel": (lambda g, x: g.Add(g.conv(x, [1, 3]), g.conv(x, [3, 1])), "Conv Conv Add"),
    "misaligned padding": (lambda g, x: g.Add(g.conv(x, 3, pads=[2, 2, 0, 0]), g.conv(x, 3)), "Conv Conv Add"),
    "branch with second consumer": (lambda g, x: [y := g.conv(x), g.Add(y, x)], "Conv Add"),
}


@pytest.mark.parametrize("name", CONV_CASES)
def test_merge_of_conv_branches_leaves_expected_ops(name):
    add_branches, remaining_ops = CONV_CASES[name]
    assert not oracle.assert_remaining_ops(build_branch_model(add_branches), remaining_ops).kept


def test_adjacent_only_disables_merging():
    result = oracle.fold_and_assert_invariants(build_branch_model(CONV_CASES["RepVGG"][0]), adjacent_only=True)
    assert len(result.kept) == 1
    assert not result.merged


def add_channels_last_block(g, x):
    return g.Sum(
        add_channels_last_branch(g, x, 3), add_channels_last_branch(g, x, 1), add_channels_last_batch_norm(g, x)
    )


def add_gemm_difference(g, x):
    return g.Sub(add_gemm(g, x, g.signed(CHANNEL_COUNT), alpha=2.0, beta=3.0), add_gemm(g, x, transB=1))


def add_averaged_heads(g, x):
    return g.Div(g.Add(add_gemm(g, g.bn(x)), add_gemm(g, g.bn(x))), 2.0)


def add_large_branches(g, x):
    return g.Sum(g.conv(x, 3, 160, 160), g.conv(x, 1, 160, 160, group=8), x)


# The input shape, a function that adds the branches, and the arithmetic operators that remain.
LAYOUT_CASES = {
    "channels last": (DEFAULT_SHAPE, add_channels_last_block, "Conv"),
    "Gemm": ((3, CHANNEL_COUNT), add_gemm_difference, "Gemm"),
    "Gemm after BatchNorm": ((3, CHANNEL_COUNT), add_averaged_heads, "Gemm"),
    "MatMul": (DEFAULT_SHAPE, lambda g, x: g.Add(add_matmul(g, x), add_matmul(g, x)), "MatMul"),
    "MatMul with bias": (DEFAULT_SHAPE, lambda g, x: g.Add(add_dense(g, x), add_dense(g, x)), "MatMul Add"),
    "MatMul and identity": (
        DEFAULT_SHAPE,
        lambda g, x: g.Add(x, add_channels_last_batch_norm(g, add_matmul(g, x))),
        "MatMul Add",
    ),
    "large weights": ((1, 160, 3, 3), add_large_branches, "Conv"),
}


@pytest.mark.parametrize("name", LAYOUT_CASES)
def test_merge_supports_layout(name):
    shape, add_branches, remaining_ops = LAYOUT_CASES[name]
    model = build_model(lambda g: add_branches(g, g.add_opaque_input(shape)))
    result = oracle.assert_remaining_ops(model, remaining_ops)
    assert len(result.merged) == 1
    assert not result.unmerged
    assert not result.kept


def add_gemm_branches(g, transpose_input):
    x = g.add_opaque_input(MATRIX)
    return [add_gemm(g, x, transA=transpose_input), add_gemm(g, x)]


def add_weight(g, is_quantized):
    return g.DequantizeLinear(np.ones(KERNEL_1X1, np.int8), 0.1) if is_quantized else g.signed(*KERNEL_1X1)


# The reason code, a function of `(g, x, value)` that returns two branches, a value that merges, and one that does not.
REJECTIONS = {
    "no covering kernel": ("out-of-line", lambda g, x, kernel: [g.conv(x, [1, 3]), g.conv(x, kernel)], 3, [3, 1]),
    "kernel between dilated positions": (
        "out-of-line", lambda g, x, kernel: [g.conv(x, 3, **DILATED), g.conv(x, kernel)], 1, 3
    ),
    "wider groups": (
        "out-of-line", lambda g, x, group: [g.conv(x, 5, group=CHANNEL_COUNT), g.conv(x, group=group)], CHANNEL_COUNT, 2
    ),
    "different output size": ("out-of-line", lambda g, x, pads: [g.conv(x, 4, pads=pads), x], [1, 1, 2, 2], [0] * 4),
    "different channel count": (
        "wrong-axis", lambda g, x, count: [g.conv(x, 3), g.conv(x, m=count)], CHANNEL_COUNT, 1
    ),
    "different axis order": (
        "wrong-axis",
        lambda g, x, perm: [add_channels_last_branch(g, x, 3), add_channels_last_branch(g, x, 1, perm)],
        TO_CHANNELS_LAST, [0, 3, 2, 1],
    ),
    "scale along spatial axis": (
        "wrong-axis",
        lambda g, x, shape: [g.conv(x, 3), g.Mul(g.conv(x), g.positive(*shape))],
        PER_CHANNEL, (CHANNEL_COUNT,),
    ),
    "transposed input": ("wrong-axis", lambda g, _, transpose_input: add_gemm_branches(g, transpose_input), 0, 1),
    "quantized weight": (
        "quantised", lambda g, x, is_quantized: [g.Conv(x, add_weight(g, is_quantized)), g.conv(x)], False, True
    ),
    "weight from graph input": (
        "runtime-weights",
        lambda g, x, is_input: [g.Conv(x, g.input(KERNEL_1X1) if is_input else g.signed(*KERNEL_1X1)), g.conv(x)],
        False, True,
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", REJECTIONS)
def test_merge_rejection_has_reason_code(name):
    code, add_branches, accepted_value, rejected_value = REJECTIONS[name]

    def fold_sum(value):
        model = build_branch_model(lambda g, x: g.Add(*add_branches(g, x, value), name="sum"))
        return oracle.fold_and_assert_invariants(model)

    assert fold_sum(accepted_value).merged
    result = fold_sum(rejected_value)
    assert not result.merged
    assert [(record.node, record.op, record.code) for record in result.unmerged] == [("sum", "Add", code)]


def test_merge_rejects_same_padding_with_stride_larger_than_kernel():
    g = GraphBuilder()
    x = g.add_opaque_input((1, CHANNEL_COUNT, 8, 8))
    model = g.model(g.Add(*(g.conv(x, kernel, strides=[4, 4], auto_pad="SAME_UPPER") for kernel in (3, 1))))
    oracle.assert_remaining_ops(model, "Conv Conv Add")


def test_merge_does_not_report_residual_block():
    model = build_branch_model(lambda g, x: g.Add(x, g.conv(g.Relu(g.conv(x)))))
    assert not bnfold.inspect(model).unmerged
