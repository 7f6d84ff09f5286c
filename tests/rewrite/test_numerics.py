"""Each numerical limit in docs/folding.md, with a graph just within it and a graph just beyond it."""

import numpy as np
import pytest

import bnfold
from tests import oracle
from tests.builder import CHANNEL_COUNT, GraphBuilder, build_model, get_weights, to_int64
from tests.rewrite.helpers import (
    KERNEL_1X1,
    PER_CHANNEL,
    add_channel_shift,
    add_dense,
    generate_channel_scale,
    list_codes,
    list_kept_codes,
    list_op_types,
)

WINDOW = {"kernel_shape": [2, 2], "strides": [2, 2]}
SWAP_SPATIAL_AXES = [0, 1, 3, 2]


def add_batch_norm(g, x, channel_count=CHANNEL_COUNT, gamma=1, beta=0, mean=0, var=1, epsilon=0.0):
    """Add a BatchNormalization. Each parameter is a scalar for all channels, or a list."""
    parameters = (np.full(channel_count, values, g.dtype) for values in (gamma, beta, mean, var))
    return g.BatchNormalization(x, *parameters, epsilon=epsilon)


def list_codes_in_dtype(add_graph, dtype):
    return list_kept_codes(build_model(add_graph, dtype=dtype))


def count_remaining_ops(add_graph, dtype, op_type):
    return list_op_types(bnfold.inspect(build_model(add_graph, dtype=dtype)).model).count(op_type)


def make_fan_out_case(**parameters):
    """The BatchNorm's inverse must be folded into the second consumer of its input."""
    return lambda g: [g.Tanh(add_batch_norm(g, y := g.conv(), **parameters)), g.conv(y)]


def make_forward_case(**parameters):
    return lambda g: g.conv(add_batch_norm(g, g.add_opaque_input(), **parameters))


def make_pool_case(**parameters):
    """The statistics do not bound the tensor before the AveragePool."""
    return lambda g: g.Tanh(add_batch_norm(g, g.AveragePool(g.conv(), **WINDOW), **parameters))


def make_backward_case(weight_value, channel_count=CHANNEL_COUNT, **parameters):
    def add_graph(g):
        weight = np.full((channel_count, channel_count, 1, 1), weight_value, g.dtype)
        return g.Tanh(add_batch_norm(g, g.Conv(g.input((1, channel_count, 2, 2)), weight), channel_count, **parameters))

    return add_graph


def make_small_input_case(gamma):
    def add_graph(g):
        x = add_batch_norm(g, g.add_opaque_input(), gamma=[gamma, 1, 1, 1], epsilon=1e-5)
        return g.Conv(x, np.full(KERNEL_1X1, 0.01, g.dtype))

    return add_graph


def make_grouped_case(group):
    """Channel 0 has variance 0. That implies a constant input only if every channel of its group has it."""
    parameters = {"mean": [0.5, 0, 0, 0], "var": [0, 1, 1, 1], "epsilon": 1e-5}
    return lambda g: g.Tanh(add_batch_norm(g, g.conv(group=group), **parameters))


def make_matmul_bias_case(mean):
    return lambda g: g.Tanh(add_batch_norm(g, add_dense(g, g.input((2, CHANNEL_COUNT))), gamma=2, mean=mean))


# The reason code, a function from a value to a graph, a value within the limit, and a value beyond it.
FLOAT32_LIMITS = {
    "maximum inverted scale": ("ill-conditioned", lambda gamma: make_fan_out_case(gamma=gamma), 250, 260),
    "minimum inverted scale": ("ill-conditioned", lambda gamma: make_fan_out_case(gamma=gamma), 1 / 250, 1 / 260),
    "inverted beta": ("ill-conditioned", lambda beta: make_fan_out_case(beta=beta), 31, 33),
    "inverted mean": ("ill-conditioned", lambda mean: make_fan_out_case(mean=mean), 126, 130),
    "cancellation": ("ill-conditioned", lambda mean: make_forward_case(mean=mean), 1000, 1050),
    "maximum weight": ("overflow", lambda gamma: make_backward_case(1e37, 128, gamma=gamma), 30, 40),
    "maximum streamed weight": ("overflow", lambda weight: make_backward_case(weight, 200, gamma=5e9), 6e28, 8e28),
}
FLOAT16_LIMITS = {
    "maximum inverted scale": ("ill-conditioned", lambda gamma: make_fan_out_case(gamma=gamma), 15, 17),
    "inverted beta": ("ill-conditioned", lambda beta: make_fan_out_case(beta=beta), 1.9, 2.1),
    "cancellation": ("ill-conditioned", lambda mean: make_forward_case(mean=mean), 31, 33),
    "cancellation relative to median channel": (
        "ill-conditioned",
        lambda gamma: make_forward_case(gamma=[0.1, gamma, gamma, gamma], mean=[300, 0, 0, 0], epsilon=1e-5),
        1, 0.1,
    ),
    "cancellation in bias": ("ill-conditioned", lambda mean: make_backward_case(1, gamma=2, mean=mean), 31, 33),
    "cancellation in MatMul bias": ("ill-conditioned", make_matmul_bias_case, 20, 40),
    "cancellation in constant group": ("ill-conditioned", make_grouped_case, 1, CHANNEL_COUNT),
    "gain of unbounded tensor": ("overflow", lambda gain: make_pool_case(var=1 / gain**2), 15, 17),
    "output range after unbounded tensor": ("overflow", lambda beta: make_pool_case(gamma=2, beta=beta), 55, 57),
    "unit gain with large range": ("overflow", lambda gamma: make_pool_case(gamma=gamma, var=1e4), 100, 101),
    "shift with large range": ("overflow", lambda beta: make_pool_case(gamma=99, var=1e4, beta=beta), 15, 17),
    "maximum weight": ("overflow", lambda gamma: make_backward_case(1000, gamma=gamma), 65, 66),
    "minimum weight": ("underflow", lambda gamma: make_backward_case(0.01, gamma=gamma), 0.1, 0.09),
    "minimum input channel weight": ("underflow", make_small_input_case, 3.2e-3, 2.9e-3),
}  # fmt: skip
LIMITS = {
    "float32": FLOAT32_LIMITS,
    "float16": FLOAT16_LIMITS,
    "bfloat16": {"cancellation": FLOAT16_LIMITS["cancellation"]},
}


@pytest.mark.parametrize(("dtype", "name"), [(dtype, name) for dtype, cases in LIMITS.items() for name in cases])
def test_limit_rejects_only_value_beyond_it(dtype, name):
    code, make_case, accepted_value, rejected_value = LIMITS[dtype][name]
    assert list_codes_in_dtype(make_case(accepted_value), dtype) == []
    assert list_codes_in_dtype(make_case(rejected_value), dtype) == [code]


def test_planning_does_not_read_streamed_weight_for_moderate_scale():
    """The overflow is detected when the weight is written."""
    assert list_codes_in_dtype(make_backward_case(1e37, 129, gamma=4e9), np.float32) == []


@pytest.mark.parametrize(("gamma", "direction"), [(6.5e-5, "backward"), (5.5e-5, "forward")])
def test_batch_norm_absorbs_scale_unless_gamma_becomes_subnormal(gamma, direction):
    g = GraphBuilder(np.float16)
    x = g.Transpose(add_batch_norm(g, g.add_opaque_input(), beta=0.5), perm=SWAP_SPATIAL_AXES)
    model = g.model(g.Tanh(add_batch_norm(g, x, gamma=gamma)))
    assert [folded.how for folded in bnfold.inspect(model).folded] == [direction]


@pytest.mark.parametrize(("mean", "absorbed_count"), [(30, 1), (34, 0)])
def test_batch_norm_absorbs_shift_within_cancellation_limit(mean, absorbed_count):
    g = GraphBuilder(np.float16)
    x = g.Transpose(g.Add(g.add_opaque_input(), g.signed(*PER_CHANNEL) / 9), perm=SWAP_SPATIAL_AXES)
    model = g.model(g.Tanh(add_batch_norm(g, x, gamma=2, mean=mean)))
    assert len(bnfold.inspect(model).absorbed) == absorbed_count


def test_float16_shift_of_shared_tensor_requires_statistics():
    def add_graph(g):
        return [g.Tanh(add_channel_shift(g, y := g.conv())), g.conv(y)]

    assert count_remaining_ops(add_graph, np.float32, "Add") == 0
    assert count_remaining_ops(add_graph, np.float16, "Add") == 1


AMPLIFYING_OPS = {
    "Add": lambda g, x, y: g.Add(x, y),
    "ReduceSum": lambda g, x, y: g.ReduceSum(g.Concat(x, y, axis=2), to_int64(2, 3)),
    "PRelu": lambda g, x, y: g.PRelu(g.Concat(x, y, axis=2), generate_channel_scale(g)),
}


@pytest.mark.parametrize("op_type", AMPLIFYING_OPS)
def test_float16_division_is_not_moved_across_amplifying_op(op_type):
    def add_graph(g):
        x = g.Div(g.input(), 255.0)
        return g.conv(AMPLIFYING_OPS[op_type](g, x, g.Neg(g.Neg(x))))

    assert count_remaining_ops(add_graph, np.float32, "Div") == 0
    assert count_remaining_ops(add_graph, np.float16, "Div") == 1


def test_float16_statistics_do_not_bound_reduce_sum():
    def add_graph(g):
        return g.conv(g.ReduceSum(add_batch_norm(g, g.add_opaque_input(), var=4), to_int64(2, 3)))

    assert list_codes_in_dtype(add_graph, np.float32) == []
    assert list_codes_in_dtype(add_graph, np.float16) == ["overflow"]


@pytest.mark.parametrize(("mean", "branch_count", "codes"), [(31, 2, []), (33, 1, ["ill-conditioned"])])
def test_merge_applies_cancellation_limit(mean, branch_count, codes):
    g = GraphBuilder(np.float16)
    x = g.add_opaque_input()
    result = bnfold.inspect(g.model(g.Sum(g.bn(g.conv(x, 3)), g.bn(g.conv(x)), add_batch_norm(g, x, mean=mean))))
    assert [len(merged.branches) for merged in result.merged] == [branch_count]
    assert list_codes(result.kept) == codes
    assert list_codes(result.unmerged) == codes


def test_merge_rejects_branch_with_constant_channel():
    g = GraphBuilder(np.float16)
    x = g.add_opaque_input()
    model = g.model(g.Add(g.conv(x, 3), add_batch_norm(g, g.conv(x, group=CHANNEL_COUNT), mean=0.5, var=1e-5)))
    assert list_codes(bnfold.inspect(model).unmerged) == ["ill-conditioned"]


def test_merge_rejects_weight_overflow():
    g = GraphBuilder(np.float16)
    x, weight = g.add_opaque_input(), np.full(KERNEL_1X1, 4e4, np.float16)
    assert list_codes(bnfold.inspect(g.model(g.Add(g.Conv(x, weight), g.Conv(x, weight)))).unmerged) == ["overflow"]


def test_limits_allow_ordinary_float16_model():
    g = GraphBuilder(np.float16)
    x = g.Relu(g.bn(g.MaxPool(g.conv(k=3), **WINDOW)))
    x = g.Relu(g.Sum(g.bn(g.conv(x, 3)), g.bn(g.conv(x)), g.bn(x)))
    model = g.model(g.conv(g.bn(g.Tanh(g.bn(g.Add(g.conv(x), g.conv(g.Tanh(x))))))))
    result = oracle.assert_remaining_ops(model, "Conv Conv Conv Conv Add Conv")
    assert oracle.assert_float16_accuracy(model, result.model, oracle.generate_inputs(model))


@pytest.mark.parametrize(("mean", "expected_op_type"), [(31, "Conv"), (33, "Sqrt")])
def test_lowering_applies_cancellation_limit(mean, expected_op_type):
    model = build_model(lambda g: add_batch_norm(g, g.add_opaque_input(), mean=mean), dtype=np.float16)
    assert expected_op_type in list_op_types(oracle.fold_and_assert_invariants(model, leftovers="conv").model)


@pytest.mark.parametrize(("relative_difference", "weight_count"), [(0, 0), (1e-13, 1)])
def test_inverse_scales_are_removed_only_if_they_cancel_exactly(relative_difference, weight_count):
    g = GraphBuilder(np.float64)
    scale = 3 * generate_channel_scale(g)
    model = g.model(g.Tanh(g.Mul(g.Div(g.add_opaque_input(), scale), scale * (1 + relative_difference))))
    assert len(get_weights(bnfold.inspect(model).model)) == weight_count
