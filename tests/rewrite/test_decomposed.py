"""BatchNorms that are decomposed into Mul and Add, and similar patterns that are not BatchNorms."""

import numpy as np
import pytest
from onnx import TensorProto

import bnfold
from tests import oracle
from tests.builder import CHANNEL_COUNT, GraphBuilder, build_model, to_int64
from tests.rewrite.helpers import (
    KERNEL_1X1,
    MATRIX,
    PER_CHANNEL,
    TO_CHANNELS_FIRST,
    add_channel_shift,
    add_channels_last_batch_norm,
    add_decomposed_batch_norm,
    add_dense,
    add_repeated,
    generate_channel_scale,
    get_only_kept,
    list_op_types,
)


def test_decomposed_batch_norm_is_not_partially_folded():
    model = build_model(lambda g: g.conv(add_decomposed_batch_norm(g, g.Tanh(g.conv())), 3))
    result = bnfold.inspect(model)
    assert result.model == model
    assert [(kept.op, kept.code) for kept in result.kept] == [("Mul+Add", "padding")]
    with pytest.raises(bnfold.UnfoldedError):
        bnfold.inspect(model, require_all=True)


@pytest.mark.parametrize("cause", ["keep", "overridable"])
def test_decomposed_batch_norm_keeps_mul_when_add_cannot_fold(cause):
    g = GraphBuilder()
    beta = g.weight(g.signed(*PER_CHANNEL))
    if cause == "overridable":
        g.inputs.append(g.info(beta, PER_CHANNEL))
    model = g.model(g.Tanh(g.Add(g.Mul(g.conv(), generate_channel_scale(g)), beta, name="add")))
    result = oracle.fold_and_assert_invariants(model, keep=["add"] if cause == "keep" else [])
    assert result.kept
    assert oracle.count_arithmetic_ops(result.model)["Mul"] == 1


def test_decomposed_batch_norm_without_layer_is_reported():
    assert (
        get_only_kept(build_model(lambda g: g.Tanh(add_decomposed_batch_norm(g, g.add_opaque_input())))).op == "Mul+Add"
    )


def test_decomposed_batch_norm_is_reported_as_lowered_with_leftovers():
    model = build_model(lambda g: add_decomposed_batch_norm(g, g.add_opaque_input()))
    result = bnfold.inspect(model, leftovers="mul-add", require_all=True)
    assert [record.spelling for record in result.respelled] == ["mul-add"]
    assert not result.kept


def test_decomposed_batch_norm_after_silu_is_folded():
    g = GraphBuilder()
    x = g.input()
    model = g.model(g.conv(add_decomposed_batch_norm(g, g.Mul(x, g.Sigmoid(x)))))
    assert [folded.op for folded in oracle.assert_remaining_ops(model, "Mul Conv").folded] == ["Mul+Add"]


def test_decomposed_batch_norm_before_lstm_with_omitted_output_is_folded():
    g = GraphBuilder()
    x = g.Relu(add_decomposed_batch_norm(g, g.conv(g.input((4, 4, 4)), spatial=1), (4, 1)))
    _, last_state = g.LSTM(x, g.signed(1, 12, 4), g.signed(1, 12, 3), hidden_size=3, outputs=2)
    g.nodes[-1].output[0] = ""
    assert oracle.fold_and_assert_invariants(g.model(last_state)).folded


# MNN computes Conv, Relu or Clip, Add, Conv incorrectly. Each of these graphs would fold to that sequence.
BARE_SHIFT_CASES = {
    "scalar Mul": lambda g: add_channel_shift(g, g.Mul(g.Relu(g.conv()), 2.0)),
    "per-channel Mul": lambda g: add_channel_shift(g, g.Identity(g.Mul(g.Relu(g.conv()), generate_channel_scale(g)))),
    "BatchNorm before Clip": lambda g: add_channel_shift(g, g.Clip(add_decomposed_batch_norm(g, g.conv()), 0.0, 6.0)),
    "Mul after Add": lambda g: g.Mul(add_channel_shift(g, g.Relu(g.conv())), 2.0),
    "branches": lambda g: add_channel_shift(g, g.Relu(g.Add(g.conv(x := g.add_opaque_input(), 3), g.conv(x)))),
}


@pytest.mark.parametrize("name", BARE_SHIFT_CASES)
@pytest.mark.parametrize("leftovers", ["keep", "mul-add"])
def test_fold_creates_no_bare_shift_after_conv_and_relu(name, leftovers):
    model = build_model(lambda g: g.conv(BARE_SHIFT_CASES[name](g), 3))
    op_types = list_op_types(oracle.fold_and_assert_invariants(model, leftovers=leftovers).model)
    sequence = " ".join(op_type for op_type in op_types if op_type != "Identity")
    assert "Conv Relu Add Conv" not in sequence
    assert "Conv Clip Add Conv" not in sequence


def add_decomposed_conv_block(g):
    return add_decomposed_batch_norm(g, g.conv())


OTHER_ADD_CASES = {
    "after BatchNormalization": (lambda g: add_channel_shift(g, g.Relu(g.bn(g.conv()))), "Conv Relu Add Conv"),
    "after Tanh": (lambda g: add_channel_shift(g, g.Tanh(add_decomposed_conv_block(g))), "Conv Tanh Add Conv"),
    "before Div": (
        lambda g: g.Div(add_channel_shift(g, g.Relu(add_decomposed_conv_block(g))), generate_channel_scale(g)),
        "Conv Relu Add Div Conv",
    ),
    "residual": (lambda g: g.Add(g.Relu(add_decomposed_conv_block(g)), g.input()), "Conv Relu Add Conv"),
}


@pytest.mark.parametrize("name", OTHER_ADD_CASES)
def test_bare_shift_guard_allows_other_adds(name):
    add_graph, expected_op_types = OTHER_ADD_CASES[name]
    result = oracle.fold_and_assert_invariants(build_model(lambda g: g.conv(add_graph(g), 3)))
    assert list_op_types(result.model) == expected_op_types.split()


def add_rescaled_integer_matmul(g, add_rescale):
    product = g.MatMulInteger(g.input((2, CHANNEL_COUNT), np.uint8), np.ones(MATRIX, np.uint8))
    return add_channels_last_batch_norm(g, add_rescale(g.Cast(product, to=TensorProto.FLOAT)))


def add_uint8_image(g):
    return g.Transpose(g.Cast(g.input(dtype=np.uint8), to=TensorProto.FLOAT), perm=TO_CHANNELS_FIRST)


UNCOUNTED_CASES = {
    "input normalization before padding": lambda g: g.conv(add_decomposed_batch_norm(g, g.input()), 3),
    "uint8 input normalization": lambda g: g.conv(add_decomposed_batch_norm(g, add_uint8_image(g)), 3),
    "input normalization": lambda g: g.conv(add_decomposed_batch_norm(g, g.input())),
    "static dequantization": lambda g: add_rescaled_integer_matmul(g, g.Identity),
    "dynamic dequantization": lambda g: add_rescaled_integer_matmul(g, lambda x: g.Mul(x, g.input(()))),
    "scalar scale": lambda g: g.Add(g.Mul(g.add_opaque_input(), 2.0), g.signed(CHANNEL_COUNT)),
    "LayerScale": lambda g: g.Mul(g.conv(), generate_channel_scale(g)),
}


@pytest.mark.parametrize("name", UNCOUNTED_CASES)
def test_other_affine_is_not_counted_as_batch_norm(name):
    result = bnfold.inspect(build_model(UNCOUNTED_CASES[name]), require_all=True)
    assert not result.folded
    assert not result.kept


def test_other_affine_is_reported_as_absorbed():
    result = bnfold.inspect(build_model(UNCOUNTED_CASES["input normalization"]))
    assert [record.op for record in result.absorbed] == ["Mul+Add"]


@pytest.mark.parametrize(("identity_count", "is_kept"), [(0, True), (5, True), (6, False)])
def test_attention_scale_is_kept_within_search_depth(identity_count, is_kept):
    g = GraphBuilder()
    query = add_repeated(g.Identity, g.Mul(add_dense(g, g.input((2, *MATRIX))), 0.5), identity_count)
    heads = g.Transpose(g.Reshape(query, to_int64(2, CHANNEL_COUNT, 2, 2)), perm=[0, 2, 1, 3])
    model = g.model(g.MatMul(heads, g.input((2, 2, 2, CHANNEL_COUNT))))
    assert list_op_types(bnfold.inspect(model).model).count("Mul") == is_kept


def add_gelu(g, x):
    return g.Mul(g.Mul(x, g.Add(g.Erf(g.Div(x, 2**0.5)), 1.0)), 0.5)


def add_hard_swish(g, x):
    return g.Div(g.Mul(x, g.Clip(g.Add(x, 3.0), 0.0, 6.0)), 6.0)


def add_layer_norm(g, x):
    centered = g.Sub(x, g.ReduceMean(x, to_int64(-1)))
    deviation = g.Sqrt(g.Add(g.ReduceMean(g.Pow(centered, 2.0), to_int64(-1)), 1e-5))
    return add_channels_last_batch_norm(g, g.Div(centered, deviation))


def add_instance_norm(g, x):
    return g.InstanceNormalization(x, g.positive(CHANNEL_COUNT), g.signed(CHANNEL_COUNT))


UNCHANGED_CASES = {
    "GELU": lambda g: g.conv(add_gelu(g, g.conv())),
    "HardSwish": lambda g: g.conv(add_hard_swish(g, g.conv())),
    "LayerNorm": lambda g: add_dense(g, add_layer_norm(g, add_dense(g, g.input()))),
    "scaled InstanceNorm": lambda g: g.conv(g.Mul(add_instance_norm(g, g.conv()), generate_channel_scale(g))),
    "GroupNorm": lambda g: g.conv(add_decomposed_batch_norm(g, add_instance_norm(g, g.conv()))),
    "attention scale": lambda g: g.MatMul(g.Mul(add_dense(g, g.input()), 0.125), g.input()),
    "MatMul bias": lambda g: add_dense(g, add_dense(g, g.input())),
    "Mul that broadcasts channels": lambda g: g.Mul(g.conv(m=1), generate_channel_scale(g)),
    "Mul that increases rank": lambda g: g.Mul(g.conv(), g.positive(1, 1, *PER_CHANNEL)),
    "Mul along spatial axis": lambda g: g.Mul(g.conv(), g.positive(CHANNEL_COUNT)),
    "constant dividend": lambda g: g.Div(
        generate_channel_scale(g), g.Conv(g.Sigmoid(g.input()), g.positive(*KERNEL_1X1))
    ),
}


@pytest.mark.parametrize("name", UNCHANGED_CASES)
def test_fold_leaves_other_patterns_byte_identical(name):
    model = build_model(UNCHANGED_CASES[name])
    result = bnfold.fold(model)
    assert result.model.SerializeToString() == model.SerializeToString()
    assert result.check.ok
    assert not result.check.runs
