"""Merging of branches that have a Pad or an AveragePool, and the reasons for sums that no pass matches."""

import numpy as np
import pytest
from onnx import TensorProto

import bnfold
from tests import oracle
from tests.builder import CHANNEL_COUNT, build_model, to_int64
from tests.rewrite.helpers import KERNEL_3X3, TO_CHANNELS_FIRST, TO_CHANNELS_LAST, add_slice, list_codes, list_op_types


def build_sum(add_branches, shape=(2, CHANNEL_COUNT, 8, 8)):
    def add_graph(g):
        return g.Sum(*add_branches(g, g.add_opaque_input(shape)), name="sum")

    return build_model(add_graph, opset=19)


def add_pad(g, x, height=1, width=1, fill=0.0, **attributes):
    mode, value = (fill, "") if isinstance(fill, str) else ("constant", fill)
    return g.Pad(x, to_int64(0, 0, height, width, 0, 0, height, width), value, mode=mode, **attributes)


def add_unpadded_conv(g, x, kernel=3, **attributes):
    return g.conv(x, kernel, pads=[0] * 4, **attributes)


def add_asymmetric_block(g, x, fill, other_fill):
    square, row = add_pad(g, x, fill=fill), add_pad(g, x, 0, fill=other_fill)
    return [g.bn(add_unpadded_conv(g, square)), g.bn(add_unpadded_conv(g, row, [1, 3])), g.bn(x)]


def add_channels_last_block(g, x):
    """Keras pads before it transposes."""

    def add_branch(x, kernel):
        y = add_unpadded_conv(g, g.Transpose(x, perm=TO_CHANNELS_FIRST), kernel, strides=[2, 2])
        return g.Transpose(y, perm=TO_CHANNELS_LAST)

    x = g.Transpose(x, perm=TO_CHANNELS_LAST)
    padded, row = g.Pad(x, to_int64(0, 1, 1, 0, 0, 1, 1, 0)), g.Pad(x, to_int64(1, 1), "", to_int64(2))
    return [add_branch(padded, 3), add_branch(row, [1, 3]), add_branch(x, 1)]


def add_pool(g, x, kernel=3, pads=(1,) * 4, count_include_pad=1, **attributes):
    return g.AveragePool(x, kernel_shape=[kernel] * 2, pads=pads, count_include_pad=count_include_pad, **attributes)


MERGED_CASES = {
    **{
        f"ACNet with {fill}": lambda g, x, fill=fill: add_asymmetric_block(g, x, fill, fill)
        for fill in (0.0, 0.5, "reflect", "edge", "wrap")
    },
    "Keras": add_channels_last_block,
    "Pad on the smaller kernel": lambda g, x: [g.conv(x, 5), add_unpadded_conv(g, add_pad(g, x))],
    "pads cast from constants": lambda g, x: [
        add_unpadded_conv(g, g.Pad(x, g.Cast(to_int64(0, 0, *pads, 0, 0, *pads), to=TensorProto.INT64)), kernel)
        for pads, kernel in [((1, 1), 3), ((0, 1), [1, 3])]
    ],
    "Pad and pads": lambda g, x: [g.conv(add_pad(g, x), 5, pads=[1] * 4), g.conv(x, 3)],
    "shared reflection and pads": lambda g, x: [g.conv(y := add_pad(g, x, fill="reflect"), 3), g.conv(y, 3), y],
    "QARepVGG": lambda g, x: [g.bn(g.conv(x, 3)), g.conv(x), x, add_pool(g, x)],
    "strided pool": lambda g, x: [g.conv(x, 3, strides=[2, 2], group=2), g.bn(add_pool(g, x, strides=[2, 2]))],
    "pool after Pad": lambda g, x: [g.conv(x, 3), add_pool(g, add_pad(g, x), pads=[0] * 4, count_include_pad=0)],
}


@pytest.mark.parametrize("name", MERGED_CASES)
def test_merge_leaves_one_conv(name):
    result = oracle.assert_remaining_ops(build_sum(MERGED_CASES[name]), "Conv")
    assert not result.unmerged
    assert list_op_types(result.model).count("Pad") <= 1
    assert "AveragePool" not in list_op_types(result.model)


def add_ceil_mode_branches(g, x, pad_end):
    pads = [0, 0, pad_end, pad_end]
    pooled = add_pool(g, x, pads=pads, strides=[2, 2], ceil_mode=1)
    return [g.conv(x, 3, pads=[0, 0, 1, 1], strides=[2, 2]), pooled]


def add_channel_pad_branches(g, x, count):
    padded = g.Pad(x, to_int64(0, count, 1, 1, 0, 0, 1, 1))
    return [add_unpadded_conv(g, padded, c=CHANNEL_COUNT + count), g.conv(x)]


def add_runtime_pad_branches(g, x, is_constant):
    pads = to_int64(0, 0, 1, 1, 0, 0, 1, 1) if is_constant else g.input((8,), np.int64)
    return [add_unpadded_conv(g, g.Pad(x, pads)), g.conv(x)]


def add_circular_pad(g, x):
    for axis in 2, 3:
        x = g.Concat(add_slice(g, x, -1, 99, axis), x, add_slice(g, x, 0, 1, axis), axis=axis)
    return x


def add_two_fill_branch(g, x, fill):
    return g.conv(add_pad(g, x, 1, 0, fill), 3, pads=[0, 1, 0, 1])


# The reason code, a function of `(g, x, value)` that returns the branches, a value that merges, and one that does not.
REJECTIONS = {
    "different modes": ("padding", lambda g, x, fill: add_asymmetric_block(g, x, "edge", fill)[:2], "edge", "reflect"),
    "different values": ("padding", lambda g, x, fill: add_asymmetric_block(g, x, 0.0, fill)[:2], 0.0, 1.0),
    "target pads with two values": (
        "padding", lambda g, x, fill: [add_two_fill_branch(g, x, fill), g.conv(x, [3, 1])], 0.0, "edge"
    ),
    "branch pads with two values": (
        "padding",
        lambda g, x, fill: [add_unpadded_conv(g, add_pad(g, x, 2, 2, fill), 5), add_two_fill_branch(g, x, fill)],
        0.0, "edge",
    ),
    "padded channels": ("wrong-axis", add_channel_pad_branches, 0, 1),
    "pads from graph input": ("unsupported-branch", add_runtime_pad_branches, True, False),
    "count_include_pad": ("padding", lambda g, x, count: [g.conv(x, 3), add_pool(g, x, count_include_pad=count)], 1, 0),
    "ceil_mode": ("padding", add_ceil_mode_branches, 1, 0),
    "pool wider than kernel": ("out-of-line", lambda g, x, kernel: [g.conv(x, kernel), add_pool(g, x)], 3, 1),
    "second consumer": ("other-reader", lambda g, x, index: [y := g.conv(x), x, g.Tanh([x, y][index])], 0, 1),
}  # fmt: skip


@pytest.mark.parametrize("name", REJECTIONS)
def test_unmerged_sum_has_reason_code(name):
    code, add_branches, accepted_value, rejected_value = REJECTIONS[name]
    assert oracle.fold_and_assert_invariants(build_sum(lambda g, x: add_branches(g, x, accepted_value))).merged
    result = bnfold.inspect(build_sum(lambda g, x: add_branches(g, x, rejected_value)))
    assert not result.merged
    assert [(record.node, record.code) for record in result.unmerged] == [("sum", code)]


# The reason code, and a function of `(g, x)` that adds a branch which is summed with a Conv.
UNMATCHED_BRANCHES = {
    "cropping Pad": ("unsupported-branch", lambda g, x: g.conv(add_pad(g, x, -1, -1), pads=[1] * 4)),
    "circular padding": ("unsupported-branch", lambda g, x: add_unpadded_conv(g, add_circular_pad(g, x))),
    "two layers": ("unsupported-branch", lambda g, x: g.conv(g.conv(x))),
    "ConvTranspose": ("unsupported-branch", lambda g, x: g.ConvTranspose(x, g.signed(*KERNEL_3X3), pads=[1] * 4)),
    "quantizer": ("quantised", lambda g, x: g.add_qdq(g.conv(x))),
    "gamma from graph input": ("runtime-parameters", lambda g, x: g.bn(x, gamma=g.input([CHANNEL_COUNT]))),
}


@pytest.mark.parametrize("name", UNMATCHED_BRANCHES)
def test_unmatched_branch_has_reason_code(name):
    code, add_branch = UNMATCHED_BRANCHES[name]
    result = bnfold.inspect(build_sum(lambda g, x: [g.conv(x, 3), add_branch(g, x)]))
    assert list_codes(result.unmerged) == [code]


@pytest.mark.parametrize(
    ("code", "options"),
    [("not-adjacent", {"adjacent_only": True}), *(("kept", {"keep": name}) for name in ("sum", "pad", "pool", "conv"))],
    ids=str,
)
def test_sum_that_options_leave_unmerged_has_reason_code(code, options):
    model = build_sum(
        lambda g, x: [g.conv(x, 3, name="conv"), add_pool(g, add_pad(g, x, name="pad"), pads=[0] * 4, name="pool")]
    )
    result = bnfold.inspect(model, **options)
    assert result.model == model
    assert list_codes(result.unmerged) == [code]


def test_branch_that_is_graph_output_has_reason_code():
    model = build_model(lambda g: [y := g.conv(x := g.input()), g.Add(y, x)])
    assert list_codes(bnfold.inspect(model).unmerged) == ["graph-output"]


def test_ceil_mode_pool_requires_static_size():
    model = build_sum(lambda g, x: add_ceil_mode_branches(g, x, 1), (2, CHANNEL_COUNT, "h", "w"))
    assert list_codes(bnfold.inspect(model).unmerged) == ["unknown-shape"]


@pytest.mark.parametrize(
    "add_branch",
    [lambda g, x: add_pool(g, x), lambda g, x: g.conv(g.add_qdq(g.conv(x)))],
    ids=["no weights", "quantized residual block"],
)
def test_other_sum_is_not_reported(add_branch):
    assert not bnfold.inspect(build_sum(lambda g, x: [x, add_branch(g, x)])).unmerged
