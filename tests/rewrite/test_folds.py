"""Graphs whose BatchNorms must fold, and the invariants of the folded model."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import bnfold
from tests import oracle
from tests.builder import CHANNEL_COUNT, GraphBuilder, add_conv_batch_norm, build_model, get_weights, to_int64
from tests.long_graphs import GRAPHS
from tests.rewrite.helpers import (
    DYNAMIC_SHAPE,
    FLATTENED_SIZE,
    KERNEL_1X1,
    KERNEL_3X3,
    MATRIX,
    PER_CHANNEL,
    TO_CHANNELS_LAST,
    add_channels_last_batch_norm,
    add_forward_batch_norm,
    add_gemm,
    add_matmul,
    add_slice,
    generate_channel_scale,
    list_op_types,
)

PADDED_WINDOW = {"kernel_shape": [3, 3], "pads": [1] * 4}


def add_gemm_batch_norm(g, *bias, **attributes):
    return g.bn(add_gemm(g, g.input(MATRIX), *bias, **attributes))


def add_computed_parameters(g, add_expression):
    """Add a Conv and a BatchNormalization whose parameters are the outputs of `add_expression(values)`."""
    return add_conv_batch_norm(g, **{name: add_expression(values) for name, values in g.statistics().items()})


def add_weight_norm(g):
    direction = g.weight(g.signed(*KERNEL_1X1))
    weight = g.Mul(g.Div(direction, g.ReduceL2(direction, to_int64(1, 2, 3))), g.positive(CHANNEL_COUNT, 1, 1, 1))
    return g.bn(g.Conv(g.input(), weight))


def add_computed_zero_bias(g):
    """PyTorch's dynamo exporter writes a missing bias this way."""
    x, weight = g.input(), g.weight(g.signed(*KERNEL_1X1))
    return g.bn(g.Conv(x, weight, g.Expand(g.CastLike(np.float32(0), x), g.Shape(weight, end=1))))


def add_shared_weight(g):
    x, weight = g.input(), g.weight(g.signed(*KERNEL_1X1))
    return [g.bn(g.Conv(x, weight)), g.Conv(x, weight)]


def add_frozen_batch_norm(g):
    y = g.Mul(g.conv(), g.Reciprocal(g.Sqrt(generate_channel_scale(g))))
    return g.Add(y, generate_channel_scale(g))


def build_flattened_tokens(g):
    shape = ("batch", *MATRIX)
    y = add_matmul(g, g.input(shape))
    return g.model(g.info(g.Reshape(g.bn(g.Flatten(y, axis=2)), g.Shape(y)), shape))


def add_class_token(g):
    return g.bn(g.Gather(add_matmul(g, g.input((CHANNEL_COUNT, 1, CHANNEL_COUNT))), np.int64(0), axis=1))


def add_sliced_halves(g):
    y = g.conv()
    return [g.bn(add_slice(g, y, start, start + 2), 2) for start in (0, 2)]


def add_pooled_head(g):
    pooled = g.GlobalAveragePool(add_forward_batch_norm(g, DYNAMIC_SHAPE))
    return g.MatMul(g.Flatten(pooled), g.signed(CHANNEL_COUNT, 3))


def add_arcface_stage(g):
    x = g.conv()
    for _ in range(3):
        x = g.Add(x, g.bn(g.conv(g.PRelu(g.conv(g.bn(x), 3), generate_channel_scale(g)), 3)))
    return g.Gemm(g.Flatten(g.bn(x)), g.signed(FLATTENED_SIZE, CHANNEL_COUNT))


def add_input_normalization(g):
    return g.Div(g.Sub(g.Div(g.input(), 255.0), generate_channel_scale(g) / 100), generate_channel_scale(g) / 100)


# Each case is a function for `build_model`, and the arithmetic operators that remain after the fold.
ADJACENT_CASES = {
    "Conv": (add_conv_batch_norm, "Conv"),
    "Conv without bias": (lambda g: g.bn(g.conv(bias=False)), "Conv"),
    "Conv with empty bias name": (lambda g: g.bn(g.Conv(g.input(), g.signed(*KERNEL_1X1), "")), "Conv"),
    "Conv 1-D": (lambda g: g.bn(g.conv(g.input((1, CHANNEL_COUNT, 5)), 3, spatial=1)), "Conv"),
    "Conv 3-D": (lambda g: g.bn(g.conv(g.input((1, CHANNEL_COUNT, 3, 3, 3)), 3, spatial=3)), "Conv"),
    "grouped Conv": (lambda g: g.bn(g.conv(k=3, m=6, group=2), 6), "Conv"),
    "dynamic dimensions": (lambda g: g.bn(g.conv(g.input(("?", CHANNEL_COUNT, "?", -1)))), "Conv"),
    "grouped ConvTranspose": (
        lambda g: g.bn(g.ConvTranspose(g.input(), g.signed(CHANNEL_COUNT, 3, 2, 2), group=2), 6),
        "ConvTranspose",
    ),
    "Gemm": (lambda g: add_gemm_batch_norm(g, g.signed(CHANNEL_COUNT), alpha=0.5, beta=3.0, transA=1), "Gemm"),
    "Gemm with transB": (lambda g: add_gemm_batch_norm(g, transB=1), "Gemm"),
    "Gemm with per-row bias": (lambda g: add_gemm_batch_norm(g, g.signed(CHANNEL_COUNT, 1)), "Gemm"),
    "Gemm with beta 0": (lambda g: add_gemm_batch_norm(g, np.float32([np.nan] * CHANNEL_COUNT), beta=0.0), "Gemm"),
    "MatMul": (lambda g: g.bn(add_matmul(g, g.input(MATRIX))), "MatMul Add"),
    "MatMul with bias": (lambda g: g.bn(g.Add(g.signed(CHANNEL_COUNT), add_matmul(g, g.input(MATRIX)))), "MatMul Add"),
    "zero and negative gamma": (lambda g: add_conv_batch_norm(g, gamma=np.float32([0, -1, 2, 1e-8])), "Conv"),
    "epsilon": (lambda g: add_conv_batch_norm(g, var=np.float32([0, 1e-5, 1e-3, 1]), epsilon=1e-3), "Conv"),
    "three consecutive BatchNorms": (lambda g: g.bn(g.Identity(g.bn(add_conv_batch_norm(g)))), "Conv"),
    "parameters from Identity": (lambda g: add_computed_parameters(g, g.Identity), "Conv"),
    "parameters from Cast": (
        lambda g: add_computed_parameters(g, lambda values: g.Cast(np.float16(values), to=TensorProto.FLOAT)),
        "Conv",
    ),
    "parameters from value_floats": (
        lambda g: add_computed_parameters(g, lambda values: g.Constant(value_floats=values.tolist())),
        "Conv",
    ),
    "parameters from Concat": (
        lambda g: add_computed_parameters(g, lambda values: g.Concat(values[:1], values[1:], axis=0)),
        "Conv",
    ),
    "weight normalization": (add_weight_norm, "Conv"),
    "computed zero bias": (add_computed_zero_bias, "Conv"),
    "shared weight": (add_shared_weight, "Conv Conv"),
    "FrozenBatchNorm": (add_frozen_batch_norm, "Conv"),
    "constant as first operand": (
        lambda g: g.Sub(generate_channel_scale(g), g.Mul(generate_channel_scale(g), g.conv())),
        "Conv",
    ),
}

PROPAGATION_CASES = {
    "channels last": (lambda g: add_channels_last_batch_norm(g, g.Transpose(g.conv(), perm=TO_CHANNELS_LAST)), "Conv"),
    "flattened tokens": (build_flattened_tokens, "MatMul Add"),
    "class token": (add_class_token, "MatMul Add"),
    "Dropout": (lambda g: g.bn(g.Dropout(g.conv())), "Conv"),
    "AveragePool": (lambda g: g.bn(g.AveragePool(g.conv(), **PADDED_WINDOW)), "Conv"),
    "MaxPool": (lambda g: g.bn(g.MaxPool(g.conv(), **PADDED_WINDOW)), "Conv"),
    "ReduceMean": (lambda g: g.bn(g.ReduceMean(g.conv(), to_int64(2, 3), keepdims=0)), "Conv"),
    "Resize with sizes": (lambda g: g.bn(g.Resize(g.conv(), "", "", to_int64(*MATRIX, 7, 7), mode="cubic")), "Conv"),
    "Pad in reflect mode": (lambda g: g.bn(g.Pad(g.conv(), to_int64(0, 0, 1, 1, 0, 0, 1, 1), mode="reflect")), "Conv"),
    "DepthToSpace": (lambda g: g.bn(g.DepthToSpace(g.conv(m=4 * CHANNEL_COUNT), blocksize=2, mode="CRD")), "Conv"),
    "Concat": (lambda g: g.bn(g.Concat(g.conv(), g.conv(m=2), axis=1), CHANNEL_COUNT + 2), "Conv Conv"),
    "Split": (lambda g: [g.bn(y, 2) for y in g.Split(g.conv(), axis=1, num_outputs=2, outputs=2)], "Conv"),
    "Slice": (add_sliced_halves, "Conv"),
    "Sub": (lambda g: g.bn(g.Sub(g.conv(), g.conv())), "Conv Conv Sub"),
    "second consumer": (lambda g: [g.Relu(g.bn(y := g.conv())), g.conv(y)], "Conv Conv"),
    "forward": (lambda g: g.conv(add_forward_batch_norm(g), 3, pads=[0] * 4, group=2), "Conv"),
    "forward into SAME_UPPER without padding": (
        lambda g: g.conv(add_forward_batch_norm(g), 2, strides=[2, 2], auto_pad="SAME_UPPER"),
        "Conv",
    ),
    "forward across Flatten": (
        lambda g: g.Gemm(g.Flatten(add_forward_batch_norm(g)), g.signed(FLATTENED_SIZE, 3), alpha=2.0),
        "Gemm",
    ),
    "forward with dynamic dimensions": (add_pooled_head, "MatMul Add"),
    "input normalization": (lambda g: g.conv(add_input_normalization(g)), "Conv"),
    "input normalization before padding": (lambda g: g.conv(add_input_normalization(g), 3), "Sub Conv"),
    "ArcFace": (add_arcface_stage, "Conv " * 7 + "Add Add Add Gemm"),
    "pre-activation": (lambda g: g.conv(g.Relu(g.bn(g.Add(g.conv(), g.add_opaque_input()))), 3), "Conv Conv Add"),
    "scale backward and shift forward": (
        lambda g: g.conv(g.Add(g.bn(g.Relu(g.conv())), g.add_opaque_input())),
        "Conv Conv Add",
    ),
    "identity scale": (lambda g: g.Mul(g.add_opaque_input(), 1.0), ""),
}
CASES = ADJACENT_CASES | PROPAGATION_CASES


@pytest.mark.parametrize("name", CASES)
def test_fold_removes_batch_norm(name):
    add_graph, remaining_ops = CASES[name]
    assert not oracle.assert_remaining_ops(build_model(add_graph), remaining_ops).kept


@pytest.mark.parametrize("name", ADJACENT_CASES)
def test_adjacent_only_folds_into_preceding_layer(name):
    add_graph, remaining_ops = ADJACENT_CASES[name]
    oracle.assert_remaining_ops(build_model(add_graph), remaining_ops, adjacent_only=True)


@pytest.mark.parametrize("name", ["AveragePool", "Concat", "second consumer", "forward"])
def test_adjacent_only_disables_propagation(name):
    add_graph, _ = PROPAGATION_CASES[name]
    assert len(oracle.fold_and_assert_invariants(build_model(add_graph), adjacent_only=True).kept) == 1


@pytest.mark.parametrize("opset", [7, 9, 13, 14, 22])
def test_fold_supports_opset(opset):
    oracle.assert_remaining_ops(build_model(add_conv_batch_norm, opset=opset), "Conv")


def test_fold_lists_new_initializers_as_inputs_in_ir_version_3():
    model = build_model(lambda g: g.bn(g.conv(bias=False)), opset=8)
    model.ir_version = 3
    for tensor in model.graph.initializer:
        model.graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    graph = oracle.assert_remaining_ops(model, "Conv").model.graph
    assert [info.name for info in graph.input][1:] == [tensor.name for tensor in graph.initializer]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_fold_rounds_weights_once(dtype):
    model = build_model(lambda g: g.bn(g.bn(g.conv(g.input((1, 64, 3, 3)), 3, 64, 64), 64), 64), dtype=dtype, opset=22)
    weight, bias, *parameters = (values.astype(np.float64) for values in get_weights(model).values())
    for gamma, beta, mean, variance in parameters[:4], parameters[4:]:
        scale = gamma / np.sqrt(variance + float(np.float32(1e-5)))
        weight, bias = weight * scale[:, None, None, None], (bias - mean) * scale + beta

    result = bnfold.fold(model)
    assert result.check.ok
    assert bool(result.check.notes) == (dtype in (np.float64, ml_dtypes.bfloat16))  # These are checked in float32.
    finfo = ml_dtypes.finfo(dtype)
    for expected, actual in zip((weight, bias), get_weights(result.model).values(), strict=True):
        half_ulp = 2.0 ** (np.floor(np.log2(np.maximum(abs(expected), float(finfo.tiny)))) - finfo.nmant - 1)
        assert actual.dtype == dtype
        assert (abs(actual.astype(np.float64) - expected) <= half_ulp + 1e-14).all()


def test_fold_keeps_float16_weights_when_batch_norm_runs_in_float32():
    g = GraphBuilder(np.float16)
    parameters = {name: values.astype(np.float32) for name, values in g.statistics().items()}
    model = g.model(g.Cast(g.bn(g.Cast(g.conv(), to=TensorProto.FLOAT), **parameters), to=TensorProto.FLOAT16))
    initializers = bnfold.fold(model).model.graph.initializer
    assert [tensor.data_type for tensor in initializers] == [TensorProto.FLOAT16] * 2


def test_fold_flushes_subnormals_to_zero():
    g = GraphBuilder()
    model = g.model(add_conv_batch_norm(g, gamma=np.float32([1e-37, 1e-38, 1, 1]), beta=np.float32([0, 0, 0, 0])))
    for values in get_weights(oracle.fold_and_assert_invariants(model).model).values():
        assert (abs(values[values != 0]) >= np.finfo(np.float32).tiny).all()
        assert (values == 0).any()


@pytest.mark.parametrize("opset", [11, 13, 18])
def test_fold_infers_shape_computed_by_graph(opset):
    g = GraphBuilder(opset=opset)
    x = g.input(("batch", 3, CHANNEL_COUNT))
    y = add_matmul(g, g.Reshape(x, g.Shape(x)))
    model = g.model(g.info(g.bn(g.Flatten(y, axis=2)), ("rows", CHANNEL_COUNT)))
    oracle.assert_remaining_ops(model, "MatMul Add")


def test_fold_evaluates_constants_at_model_opset():
    """Clip has attributes below opset 11, and Softmax flattens its input below opset 13."""
    g = GraphBuilder(opset=9)
    clipped = g.model(g.bn(g.Conv(g.input(), g.Clip(g.signed(*KERNEL_1X1), min=-0.1, max=0.1))))
    oracle.assert_remaining_ops(clipped, "Conv")
    g = GraphBuilder(opset=11)
    normalized = g.model(g.bn(g.Conv(g.input(), g.Softmax(g.signed(*KERNEL_3X3)))))
    oracle.fold_and_assert_invariants(normalized, verify=False)


LARGE_KERNEL = (64, 32, 3, 3)  # Large enough to be evaluated lazily, after its producers have been removed.
LARGE_WEIGHTS = {
    "Slice": lambda g: g.Slice(g.signed(80, 32, 3, 3), to_int64(8), to_int64(72)),
    "Slice with steps": lambda g: g.Slice(g.signed(128, 32, 3, 3), to_int64(0), to_int64(128), "", to_int64(2)),
    "Reshape": lambda g: g.Reshape(g.signed(64, 288), to_int64(0, 32, 3, 3)),
    "Transpose": lambda g: g.Transpose(g.signed(32, 64, 3, 3), perm=[1, 0, 2, 3]),
    "Squeeze": lambda g: g.Squeeze(g.signed(*LARGE_KERNEL, 1), to_int64(4)),
    "Unsqueeze": lambda g: g.Unsqueeze(g.signed(64, 32, 3), to_int64(3)),
    "Expand": lambda g: g.Expand(g.signed(64, 32, 3, 1), to_int64(*LARGE_KERNEL)),
    "Gather": lambda g: g.Gather(g.signed(*LARGE_KERNEL), np.arange(64)[::-1].copy()),
    "BatchNormalization in training mode": lambda g: g.bn(g.weight(g.signed(*LARGE_KERNEL)), 32, outputs=5)[0],
}


@pytest.mark.parametrize("name", LARGE_WEIGHTS)
def test_fold_evaluates_large_computed_weight(name):
    model = build_model(lambda g: g.bn(g.Conv(g.input((1, 32, 4, 4)), LARGE_WEIGHTS[name](g)), 64), opset=13)
    oracle.assert_remaining_ops(model, "Conv")


def test_fold_keeps_batch_norm_of_constant_with_second_consumer():
    g = GraphBuilder()
    constant = add_gemm(g, g.signed(1, CHANNEL_COUNT))
    model = g.model(g.bn(constant), g.Add(g.input(MATRIX), constant))
    assert len(oracle.fold_and_assert_invariants(model).kept) == 1


def test_fold_ignores_stale_value_info():
    """With the 9 channels that value_info declares, nothing would fold."""
    g = GraphBuilder()
    y = g.conv(g.input(("batch", *PER_CHANNEL)))
    flattened = g.Reshape(y, to_int64(-1, CHANNEL_COUNT))
    model = g.model(g.info(g.Mul(flattened, g.positive(CHANNEL_COUNT)), ("batch", CHANNEL_COUNT)))
    model.graph.value_info.extend([g.info(y, (1, 9, 1, 1)), g.info(flattened, (1, 9))])
    assert oracle.count_arithmetic_ops(bnfold.fold(model, verify=False).model) == {"Conv": 1}


def test_fold_removes_value_info_of_removed_tensors():
    model = onnx.shape_inference.infer_shapes(build_model(lambda g: g.Relu(g.bn(g.Identity(g.conv())))))
    graph = oracle.fold_and_assert_invariants(model).model.graph
    assert [info.name for info in graph.value_info] == [graph.node[1].output[0]]


def test_fold_preserves_order_of_unsorted_nodes():
    model = build_model(lambda g: g.conv(g.bn(g.Transpose(g.Transpose(g.Tanh(add_conv_batch_norm(g)))))))
    reversed_nodes = list(model.graph.node)[::-1]
    del model.graph.node[:]
    model.graph.node.extend(reversed_nodes)
    folded_model, feed = bnfold.fold(model).model, oracle.generate_inputs(model)
    assert list_op_types(folded_model) == ["Conv", "Transpose", "Transpose", "Tanh", "Conv"]
    oracle.assert_close(oracle.run_model(model, feed), oracle.run_model(folded_model, feed))


@pytest.mark.parametrize("name", GRAPHS)
def test_fold_handles_graph_longer_than_recursion_limit(name):
    batch_norm_count = 1100
    max_kept_count = batch_norm_count / 64 + 1 if name == "blocked_sum" else 0  # A shift crosses at most 64 sums.
    assert len(bnfold.fold(GRAPHS[name](batch_norm_count), verify=False).kept) <= max_kept_count


@pytest.mark.parametrize("name", GRAPHS)
def test_fold_preserves_invariants_of_long_graph_topology(name):
    assert oracle.fold_and_assert_invariants(GRAPHS[name](12)).folded
