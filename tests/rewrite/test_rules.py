"""The propagation rules of the indexing, layout, pooling and recurrent operators."""

import numpy as np
import pytest

import bnfold
from tests import oracle
from tests.builder import CHANNEL_COUNT, DEFAULT_SHAPE, GraphBuilder, build_model, to_int64
from tests.rewrite.helpers import (
    DYNAMIC_SHAPE,
    KERNEL_1X1,
    MATRIX,
    PER_CHANNEL,
    add_channels_last_batch_norm,
    add_forward_batch_norm,
    add_matmul,
    add_repeated,
    add_square_conv,
    generate_channel_scale,
)

STRIDED_WINDOW = {"kernel_shape": [3, 3], "strides": [2, 2]}


def add_chunks_with_computed_bounds(g):
    y = add_forward_batch_norm(g, DYNAMIC_SHAPE)
    end = g.Gather(g.Shape(y), to_int64(1))
    middle = g.Div(g.Add(end, to_int64(1)), to_int64(2))
    return [g.conv(g.Slice(y, *bounds, to_int64(1)), c=2) for bounds in ((to_int64(0), middle), (middle, end))]


def add_non_affine_batch_norm(g):
    """PyTorch exports the gamma and beta of `affine=False` as constants that are expanded to the channel count."""
    y = g.conv(g.input(("n", *DEFAULT_SHAPE[1:])))
    gamma, beta = (g.Expand(g.CastLike(np.float32([value]), y), g.Shape(y, start=1, end=2)) for value in (1, 0))
    return g.bn(y, gamma=gamma, beta=beta)


def add_recurrent_layer(g, op_type, gate_count, has_bias=True, **attributes):
    steps = g.Transpose(add_forward_batch_norm(g, (2, CHANNEL_COUNT, 5)), perm=[2, 0, 1])
    weights = [g.signed(2, gate_count * 3, CHANNEL_COUNT), g.signed(2, gate_count * 3, 3)]
    bias = [g.signed(2, gate_count * 6)] if has_bias else []
    return getattr(g, op_type)(steps, *weights, *bias, hidden_size=3, direction="bidirectional", **attributes)


def add_weight_standardization(g):
    zeros = np.zeros(CHANNEL_COUNT, np.float32)
    operands = g.signed(1, *MATRIX), g.positive(CHANNEL_COUNT), zeros, zeros, zeros + 1
    weight, *_ = g.BatchNormalization(*operands, training_mode=1, outputs=3)
    return g.Conv(g.input(), g.Reshape(weight, to_int64(*KERNEL_1X1)))


def add_batch_to_space(g, x):
    swap = [1, 0, 2, 3]
    return g.Transpose(g.DepthToSpace(g.Transpose(x, perm=swap), blocksize=2), perm=swap)


def add_channel_chunk(g, x, split, index):
    return g.SequenceAt(g.SplitToSequence(x, split, axis=1), np.int64(index))


def add_unbound_item(g, x):
    """Add `x.unbind(0)[1].unsqueeze(0)`."""
    return g.Unsqueeze(g.SequenceAt(g.SplitToSequence(x, axis=0, keepdims=0), np.int64(1)), to_int64(0))


def add_expand(g, x):
    return g.Expand(x, to_int64(*DEFAULT_SHAPE))


# Each case is a function for `build_model`, and the arithmetic operators that remain after the fold.
CASES = {
    "Slice bounds from Shape": (add_chunks_with_computed_bounds, "Conv Conv Add Div"),
    "parameters from Shape": (add_non_affine_batch_norm, "Conv"),
    "sequence forward": (
        lambda g: g.conv(add_channel_chunk(g, add_forward_batch_norm(g), np.int64(3), 0), c=3),
        "Conv",
    ),
    "sequence backward": (lambda g: g.bn(add_channel_chunk(g, g.conv(), to_int64(1, 3), -1), 3), "Conv"),
    "unbind forward": (lambda g: g.conv(add_unbound_item(g, add_forward_batch_norm(g))), "Conv"),
    "unbind backward": (lambda g: g.bn(add_unbound_item(g, g.conv())), "Conv"),
    "LSTM": (lambda g: add_recurrent_layer(g, "LSTM", 4), ""),
    "LSTM without bias": (lambda g: add_recurrent_layer(g, "LSTM", 4, has_bias=False), ""),
    "GRU": (lambda g: add_recurrent_layer(g, "GRU", 3, linear_before_reset=1), ""),
    "RNN": (lambda g: add_recurrent_layer(g, "RNN", 1), ""),
    "Tile forward": (lambda g: g.conv(g.Tile(add_forward_batch_norm(g), to_int64(1, 2, 1, 3)), c=8), "Conv"),
    "Tile backward": (lambda g: g.bn(g.Tile(g.conv(), to_int64(1, 1, 2, 3))), "Conv"),
    "Expand forward": (lambda g: g.conv(add_expand(g, add_forward_batch_norm(g, (*MATRIX, 1, 1)))), "Conv"),
    "Expand backward": (lambda g: g.bn(add_expand(g, add_square_conv(g, 1))), "Conv"),
    "Gather rows forward": (lambda g: g.conv(g.Gather(add_forward_batch_norm(g), to_int64(0, 3, 1), axis=2)), "Conv"),
    "Gather scalar index backward": (lambda g: g.bn(g.Gather(g.conv(), np.int64(1), axis=3)), "Conv"),
    "Gather channels forward": (
        lambda g: g.conv(g.Gather(add_forward_batch_norm(g), to_int64(3, 3, 0), axis=1), c=3),
        "Conv",
    ),
    "Gather channels backward": (lambda g: g.bn(g.Gather(g.conv(), to_int64(3, 0), axis=1), 2), "Conv"),
    "batch to space": (lambda g: g.bn(add_batch_to_space(g, g.conv())), "Conv"),
    "SpaceToDepth": (lambda g: g.conv(g.SpaceToDepth(add_forward_batch_norm(g), blocksize=2), c=16), "Conv"),
    "weight standardization": (add_weight_standardization, "Conv"),
    "BatchNorm of constant": (lambda g: g.Add(g.add_opaque_input(), g.bn(g.signed(*DEFAULT_SHAPE))), "Add"),
    "shift into second operand": (
        lambda g: g.bn(g.Add(g.ReduceSum(g.conv(), to_int64(2, 3)), g.Identity(g.Identity(g.conv())))),
        "Conv Conv Add",
    ),
    "window within input": (lambda g: g.bn(g.AveragePool(g.conv(), count_include_pad=1, **STRIDED_WINDOW)), "Conv"),
    "ceil_mode window within input": (
        lambda g: g.bn(g.AveragePool(add_square_conv(g, 5), count_include_pad=1, ceil_mode=1, **STRIDED_WINDOW)),
        "Conv",
    ),
    "dilated window overlaps input": (
        lambda g: g.bn(g.MaxPool(add_square_conv(g, 2), kernel_shape=[2, 2], dilations=[2, 2], pads=[1] * 4)),
        "Conv",
    ),
    "SAME_UPPER with dynamic size": (
        lambda g: g.bn(g.MaxPool(g.conv(g.input(DYNAMIC_SHAPE)), auto_pad="SAME_UPPER", **STRIDED_WINDOW)),
        "Conv",
    ),
    "ReduceMax without keepdims": (
        lambda g: g.conv(g.Unsqueeze(g.ReduceMax(add_forward_batch_norm(g), to_int64(3), keepdims=0), to_int64(3))),
        "Conv",
    ),
    "ReduceMean without axes": (lambda g: g.bn(g.ReduceMean(g.conv(), noop_with_empty_axes=1)), "Conv"),
}


@pytest.mark.parametrize("name", CASES)
def test_rule_propagates_batch_norm(name):
    add_graph, remaining_ops = CASES[name]
    result = oracle.assert_remaining_ops(build_model(add_graph), remaining_ops)
    assert len(result.folded) == 1
    assert not result.kept


@pytest.mark.parametrize(("depth", "kept_count"), [(7, 0), (8, 1)])
def test_sum_rule_searches_for_bias_up_to_depth_limit(depth, kept_count):
    """Only the second operand can absorb the shift. The first has its Relu beyond the search depth."""
    g = GraphBuilder()
    blocked = add_repeated(g.Dropout, g.Relu(g.conv()), 8)
    absorbing = add_repeated(g.Dropout, g.conv(), depth)
    assert len(bnfold.inspect(g.model(g.Tanh(g.bn(g.Add(blocked, absorbing))))).kept) == kept_count


def test_matmul_rule_absorbs_batch_norm_before_matrix_add():
    g = GraphBuilder()
    model = g.model(g.Add(add_matmul(g, add_forward_batch_norm(g, (3, CHANNEL_COUNT))), g.signed(3, CHANNEL_COUNT)))
    assert not oracle.fold_and_assert_invariants(model).kept


def test_batch_norm_rule_absorbs_nothing_into_parameter_operand():
    g = GraphBuilder()
    gamma = add_channels_last_batch_norm(g, g.add_opaque_input((CHANNEL_COUNT,)))
    model = g.model(add_forward_batch_norm(g, gamma=gamma))
    result = bnfold.inspect(model)
    assert {kept.op for kept in result.kept} == {"Mul+Add", "BatchNormalization"}
    assert result.model == model


def test_fold_keeps_batch_norm_of_constant_that_is_graph_output():
    assert len(oracle.fold_and_assert_invariants(build_model(lambda g: g.bn(g.signed(*DEFAULT_SHAPE)))).kept) == 1


def test_fold_accepts_vector_parameters_with_spatial_0():
    non_spatial, spatial = (build_model(lambda g, flag=flag: g.bn(g.conv(), spatial=flag), opset=8) for flag in (0, 1))
    assert bnfold.inspect(non_spatial).model == bnfold.inspect(spatial).model


def test_fold_is_idempotent_after_evaluating_constant_sized_by_shape():
    g = GraphBuilder()
    constant = g.bn(g.Expand(generate_channel_scale(g), g.Shape(g.input((1, *PER_CHANNEL)))))
    folded_model = oracle.fold_and_assert_invariants(g.model(g.Tanh(g.Mul(g.conv(), g.Sqrt(g.Abs(constant)))))).model
    assert bnfold.fold(folded_model, verify=False).model == folded_model


def test_fold_logs_each_rewrite_and_rejection(caplog):
    caplog.set_level("DEBUG", "bnfold.rewrite")
    bnfold.inspect(build_model(lambda g: g.bn(g.Tanh(g.bn(g.conv(name="layer"), name="first")), name="second")))
    assert any("first" in message and "layer" in message for message in caplog.messages)
    assert any("second" in message and "graph-output" in message for message in caplog.messages)
