"""Balancing equalizes the channel ranges of weights exactly, and skips the layers where that is unsafe."""

import numpy as np
import pytest

import bnfold
from bnfold.rewrite import numerics
from bnfold.rewrite.passes.balance import equalization
from bnfold.rewrite.rejection import RewriteRejection
from tests import oracle
from tests.builder import CHANNEL_COUNT, GraphBuilder, build_model, get_weights, to_int64
from tests.random_graphs import build_random_graph
from tests.rewrite.helpers import FLATTENED_SIZE, KERNEL_1X1, KERNEL_3X3, add_repeated

FILTER_SCALES = np.float32([30, 1, 1, 0.05])


def add_unbalanced_conv(g, x=None, **attributes):
    weight = (g.signed(*KERNEL_3X3) * FILTER_SCALES[:, None, None, None]).astype(g.dtype)
    bias = (g.signed(CHANNEL_COUNT) * FILTER_SCALES).astype(g.dtype)
    return g.Conv(x or g.input(), weight, bias, pads=[1] * 4, **attributes)


def add_unbalanced_relu(g, x=None, **attributes):
    return g.Relu(add_unbalanced_conv(g, x, **attributes))


def compute_range_ratio(model):
    """Return the ratio of the largest to the smallest filter range of the first Conv."""
    conv = next(node for node in model.graph.node if node.op_type == "Conv")
    weight = get_weights(model)[conv.input[1]]
    ranges = abs(weight).reshape(len(weight), -1).max(1)
    return ranges.max() / ranges.min()


def add_pooled_head(g):
    pooled = g.GlobalAveragePool(g.MaxPool(add_unbalanced_conv(g), kernel_shape=[2, 2]))
    return g.Gemm(g.Flatten(pooled), g.signed(CHANNEL_COUNT, 3))


def add_dense_head(g):
    hidden = g.MatMul(g.Flatten(add_unbalanced_conv(g)), g.signed(FLATTENED_SIZE, CHANNEL_COUNT))
    return g.MatMul(g.Relu(g.Add(hidden, g.signed(CHANNEL_COUNT))), g.signed(CHANNEL_COUNT, 2))


BALANCED_CASES = {
    "Relu": lambda g: g.conv(add_unbalanced_relu(g)),
    "pooling": add_pooled_head,
    "residual": lambda g: g.conv(g.Relu(g.Add(x := add_unbalanced_conv(g), add_unbalanced_conv(g, g.Relu(g.conv(x)))))),
    "Concat": lambda g: g.conv(g.Concat(g.add_opaque_input(), g.LeakyRelu(add_unbalanced_conv(g)), axis=1), c=8),
    "depthwise Conv": lambda g: g.conv(g.Relu(g.conv(add_unbalanced_relu(g), 3, group=CHANNEL_COUNT))),
    "grouped ConvTranspose": lambda g: g.ConvTranspose(add_unbalanced_relu(g), g.signed(4, 3, 2, 2), group=2),
    "MatMul": add_dense_head,
}


@pytest.mark.parametrize("name", BALANCED_CASES)
def test_balancing_equalizes_filter_ranges(name):
    model = build_model(BALANCED_CASES[name])
    result = oracle.fold_and_assert_invariants(model, balance="all")
    assert compute_range_ratio(result.model) < compute_range_ratio(model) / 8
    assert result.balanced[0].after < result.balanced[0].before / 3


def add_shared_weight_consumers(g):
    x, weight = add_unbalanced_relu(g), g.weight(g.signed(*KERNEL_1X1))
    return g.Conv(g.Tanh(g.Conv(x, weight)), weight)


SKIPPED_CASES = {
    "Tanh": lambda g: g.conv(g.Tanh(add_unbalanced_conv(g))),
    "graph output": lambda g: [y := add_unbalanced_relu(g), g.conv(y)],
    "sum with graph input": lambda g: g.conv(g.Add(add_unbalanced_conv(g), g.input())),
    "kept BatchNorm": lambda g: g.conv(g.bn(add_unbalanced_relu(g), gamma=-g.positive(CHANNEL_COUNT)), 3),
    "ReduceMean over channels": lambda g: g.conv(g.ReduceMean(add_unbalanced_conv(g), to_int64(1)), c=1),
    "quantized output": lambda g: g.conv(g.add_qdq(add_unbalanced_conv(g))),
    "quantized input": lambda g: g.conv(add_unbalanced_relu(g, g.add_qdq(g.input()))),
    "quantized weight": lambda g: g.Conv(add_unbalanced_relu(g), g.DequantizeLinear(np.ones(KERNEL_1X1, np.int8), 0.1)),
    "shared weight": add_shared_weight_consumers,
    "per-row bias": lambda g: g.Gemm(
        g.Flatten(add_unbalanced_conv(g)), g.signed(FLATTENED_SIZE, CHANNEL_COUNT), g.signed(CHANNEL_COUNT, 1)
    ),
    "keep pattern": lambda g: g.conv(add_unbalanced_relu(g, name="kept")),
}


@pytest.mark.parametrize("name", SKIPPED_CASES)
def test_balancing_skips_unsupported_layer(name):
    model = build_model(SKIPPED_CASES[name])
    result = bnfold.inspect(model, balance="all", keep="kept")
    assert result.model == model
    assert not result.balanced


def test_balancing_skips_float16_layers():
    assert not bnfold.inspect(build_model(BALANCED_CASES["Relu"], dtype=np.float16), balance="all").balanced


def test_default_balancing_rescales_only_channels_of_merged_layers():
    g = GraphBuilder()
    x = g.Tanh(g.conv(add_unbalanced_relu(g, name="plain")))
    model = g.model(g.conv(g.Relu(g.Add(add_unbalanced_conv(g, x, name="merged"), g.conv(x))), name="consumer"))
    result = oracle.fold_and_assert_invariants(model, balance="merged")
    assert [record.layer for record in result.balanced] == ["merged", "consumer"]
    assert bnfold.inspect(model).model == result.model
    assert not oracle.fold_and_assert_invariants(model, balance="off").balanced


def balance_two_channels(producer_weight, consumer_weight=1, bias=0):
    """Balance Conv, Relu, Conv. Channel 0 has weights of 1 and no bias, and channel 1 has the arguments."""
    g = GraphBuilder()
    y = g.Conv(g.input((1, 1, 1, 1)), np.float32([1, producer_weight]).reshape(2, 1, 1, 1), np.float32([0, bias]))
    model = g.model(g.Conv(g.Relu(y), np.float32([1, consumer_weight]).reshape(1, 2, 1, 1)))
    return bnfold.inspect(model, balance="all")


def get_relative_weights(result):
    """Return the producer's and the consumer's weight of channel 1, each divided by that of channel 0."""
    producer, consumer = (get_weights(result.model)[node.input[1]].ravel() for node in result.model.graph.node[::2])
    return producer[1] / producer[0], consumer[1] / consumer[0]


def test_balancing_starts_above_imbalance_threshold():
    """The threshold of 1.13 corresponds to a producer weight of 1.13 ** (-1 / 0.47) = 0.771."""
    assert not balance_two_channels(0.78).balanced
    assert balance_two_channels(0.76).balanced


def test_balancing_stops_within_imbalance_tolerance():
    producer_weight, consumer_weight = get_relative_weights(balance_two_channels(0.01))
    assert producer_weight * consumer_weight == pytest.approx(0.01)
    assert 1.02 < consumer_weight**0.53 / producer_weight**0.47 < 1.1


@pytest.mark.parametrize(("bias", "min_scale", "max_scale"), [(1, 2.5, 3.2), (0, 500, 2000)])
def test_balancing_bounds_scale_of_zero_filter(bias, min_scale, max_scale):
    _, consumer_weight = get_relative_weights(balance_two_channels(0, bias=bias))
    assert min_scale < 1 / consumer_weight < max_scale


@pytest.mark.parametrize("bias", [-2, -0.1, -0.01, 0.001])
def test_balancing_keeps_bias_within_preactivation_range(bias):
    """The nonzero filter is 1, so the largest range is 10. Each step is damped, and stops within 10% of that bound."""
    model = balance_two_channels(0, bias=bias).model
    weight, new_bias = (get_weights(model)[name].ravel() for name in model.graph.node[0].input[1:])
    assert abs(bias) < abs(new_bias[1] / weight[0]) <= 10
    assert bias > 0 or abs(new_bias[1] / weight[0]) > 10 / 1.1


def test_balancing_does_not_scale_bias_that_exceeds_preactivation_range():
    assert not balance_two_channels(0, bias=-11).balanced


def test_balancing_range_bound_ignores_scale_of_layer_input():
    """The second layer's nonzero filter shrinks as its input is scaled up, while its output range is unchanged."""
    g = GraphBuilder()
    hidden = g.Relu(g.Conv(g.input((1, 1, 1, 1)), np.float32([1, 0.01]).reshape(2, 1, 1, 1)))
    active = g.Relu(g.Conv(hidden, np.float32([[0, 1], [0, 0]]).reshape(2, 2, 1, 1), np.float32([0, -1])))
    model = g.model(g.Conv(g.Concat(active, hidden, axis=1), np.ones((1, 4, 1, 1), np.float32)))
    balanced_model = oracle.fold_and_assert_invariants(model, balance="all").model
    live_weight, dead_weight = get_weights(balanced_model)[balanced_model.graph.node[-1].input[1]].ravel()[:2]
    assert live_weight / dead_weight == pytest.approx(10, rel=0.1)


def test_balancing_skips_channel_with_zero_weights_on_both_sides():
    assert not balance_two_channels(0, consumer_weight=0).balanced


def test_balancing_result_is_independent_of_weight_cache(monkeypatch):
    g = GraphBuilder()
    y = g.Mul(g.conv(g.input((1, 200, 2, 2)), 3, 200, 200), g.positive(200, 1, 1) ** 4)
    model = g.model(g.conv(g.Relu(y), c=200))
    cached_weights = get_weights(bnfold.inspect(model, balance="all").model)
    monkeypatch.setattr(equalization, "MAX_CACHE_BYTES", 0)
    for name, streamed in get_weights(bnfold.inspect(model, balance="all").model).items():
        np.testing.assert_allclose(streamed, cached_weights[name], rtol=1e-4)


def test_rejected_balancing_leaves_model_unchanged_and_adds_remark(monkeypatch):
    def reject_weight(weight, node):
        raise RewriteRejection("overflow", "injected rejection")

    monkeypatch.setattr(numerics, "require_weight", reject_weight)
    model = build_model(BALANCED_CASES["Relu"])
    result = bnfold.inspect(model, balance="all")
    assert result.model == model
    (remark,) = result.remarks
    assert "injected rejection" in remark


def test_balancing_preserves_invariants_of_random_graphs():
    results = [oracle.fold_and_assert_invariants(build_random_graph(seed), balance="all") for seed in range(3000, 3060)]
    assert sum(bool(result.balanced) for result in results) > 10


def test_balancing_does_not_duplicate_shared_weight():
    g = GraphBuilder()
    x, weight = g.input(), g.weight(g.signed(*KERNEL_3X3) * np.float32([1, 5, 0.2, 1]).reshape(4, 1, 1, 1))
    model = g.model(add_repeated(lambda x: g.Relu(g.Add(g.Conv(x, weight, pads=[1] * 4), x)), x, 6))
    balanced, unbalanced = (oracle.fold_and_assert_invariants(model, balance=mode) for mode in ("merged", "off"))
    assert len(get_weights(balanced.model)) == len(get_weights(unbalanced.model))
