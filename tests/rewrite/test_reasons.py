"""The reason names the true cause: per-example statistics, an integer layer, or an operator without a rule."""

import numpy as np
import pytest
from onnx import TensorProto

import bnfold
from bnfold.rewrite.rejection import Hint
from tests import oracle
from tests.builder import CHANNEL_COUNT, DEFAULT_SHAPE, GraphBuilder, build_model, to_int64
from tests.rewrite.helpers import (
    KERNEL_1X1,
    MATRIX,
    add_decomposed_batch_norm,
    get_only_kept,
    list_codes,
    list_kept_codes,
)

ONES, ZEROS = np.ones(CHANNEL_COUNT, np.float32), np.zeros(CHANNEL_COUNT, np.float32)


def build_reshaped_batch_norm(statistics="computed", batch_size=1, gamma=ONES, add_consumer=None):
    """Return a LayerNorm of four rows, written as a BatchNormalization whose channels are the rows."""
    g = GraphBuilder()
    rows = g.Reshape(g.input((CHANNEL_COUNT, 6)), to_int64(batch_size, CHANNEL_COUNT, -1))
    if statistics == "training":
        y = g.bn(rows, gamma=gamma, training_mode=1, outputs=3)[0]
    else:
        mean = g.ReduceMean(rows, to_int64(0, 2))
        variance = g.ReduceMean(g.Pow(g.Sub(rows, mean), 2.0), to_int64(0, 2), keepdims=0)
        mean = g.Squeeze(mean) if statistics == "computed" else g.input([CHANNEL_COUNT])
        y = g.bn(rows, gamma=gamma, beta=ZEROS, mean=mean, var=variance)
    if add_consumer:
        return g.model(add_consumer(g, y))
    return g.model(add_decomposed_batch_norm(g, g.Reshape(y, to_int64(CHANNEL_COUNT, 6)), (6,)))


@pytest.mark.parametrize("statistics", ["computed", "training"])
def test_layer_norm_as_batch_normalization_is_per_example(statistics):
    result = oracle.fold_and_assert_invariants(build_reshaped_batch_norm(statistics), require_all=True)
    assert not result.kept
    assert [(record.op, record.code) for record in result.per_example] == [("BatchNormalization", "per-example")]


def test_leftovers_lowers_layer_norm_as_batch_normalization():
    result = bnfold.fold(build_reshaped_batch_norm(), leftovers="mul-add")
    assert list_codes(result.respelled) == ["per-example"]
    assert not result.per_example


@pytest.mark.parametrize(
    ("code", "arguments"),
    [
        ("runtime-parameters", {"statistics": "input"}),
        ("runtime-parameters", {"batch_size": 2}),
        ("training-mode", {"statistics": "training", "gamma": 2 * ONES}),
        ("training-mode", {"statistics": "training", "add_consumer": lambda g, y: g.Relu(y)}),
    ],
)
def test_other_batch_norm_with_runtime_statistics_is_kept(code, arguments):
    assert list_kept_codes(build_reshaped_batch_norm(**arguments))[:1] == [code]


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize(
    ("op_type", "input_shape", "weight_shape"),
    [("ConvInteger", DEFAULT_SHAPE, KERNEL_1X1), ("MatMulInteger", MATRIX, MATRIX)],
)
def test_integer_layer_has_quantization_hint(op_type, input_shape, weight_shape, is_dynamic):
    g = GraphBuilder()
    integers, step, zero_point = g.DynamicQuantizeLinear(g.input(input_shape), outputs=3)
    accumulator = getattr(g, op_type)(integers, np.ones(weight_shape, np.uint8), zero_point)
    y = g.Mul(g.Cast(accumulator, to=TensorProto.FLOAT), g.Mul(step, 0.1) if is_dynamic else 0.1)
    kept = get_only_kept(g.model(g.Relu(g.bn(y))))
    assert kept.code == "quantised"
    assert Hint.FOLD_BEFORE_QUANTIZING.value in kept.reason


def build_custom_operator_model(add_tail):
    g = GraphBuilder()
    return g.model(g.info(add_tail(g, g.Custom(g.conv(), domain="example"))), domains=["example"])


def test_operator_without_rule_is_not_reported_as_activation():
    assert list_kept_codes(build_model(lambda g: g.Relu(g.bn(g.LRN(g.conv(), size=3))))) == ["no-layer"]


@pytest.mark.parametrize(
    "add_tail",
    [lambda g, x: g.Relu(g.bn(x)), lambda g, x: g.Gemm(g.Flatten(g.bn(g.Tanh(g.conv(x)))), g.signed(64, 2))],
    ids=["rank", "sizes"],
)
def test_custom_operator_is_not_reported_as_runtime_shape(add_tail):
    assert list_kept_codes(build_custom_operator_model(add_tail)) == ["no-layer"]
