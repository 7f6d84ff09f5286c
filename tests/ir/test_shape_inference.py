"""Inferred dimensions match those that onnxruntime computes, and declared dimensions are ignored."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import bnfold
from bnfold.ir.graph import Graph
from bnfold.ir.shape_inference import ShapeInference
from bnfold.ir.types import SymbolicDim, broadcast_shapes
from bnfold.storage.reader import read_model
from tests import oracle
from tests.builder import CHANNEL_COUNT, GraphBuilder, build_model, to_int64
from tests.random_graphs import build_random_graph, build_resized_graph


def infer_shapes_by_name(model):
    graph = Graph(read_model(model))
    shapes = ShapeInference(graph)
    return {name: shapes(value) for name, value in graph.main.values.items() if value.producer}


def assert_shapes_match_runtime(model):
    """Assert that every inferred dimension matches onnxruntime. Return the number of static dimensions."""
    shapes, symbols, static_count = infer_shapes_by_name(model), {}, 0
    arrays = oracle.run_model(oracle.add_outputs(model, shapes), oracle.generate_inputs(model))
    for name, array in zip(shapes, arrays, strict=True):
        if isinstance(array, np.ndarray):
            for dim, actual in zip(shapes[name], array.shape, strict=True):
                assert actual == (dim if isinstance(dim, int) else symbols.setdefault(dim, actual)), name
                static_count += isinstance(dim, int)
    return static_count


def test_inference_matches_runtime_on_random_graphs():
    assert all(assert_shapes_match_runtime(build_random_graph(seed)) for seed in range(100))


def test_inference_matches_runtime_on_sliding_windows():
    tested_count = 0
    for seed in range(200):
        try:
            oracle.run_model(model := build_resized_graph(seed), oracle.generate_inputs(model))
        except Exception:  # onnxruntime's exceptions share no narrower base
            continue
        del model.graph.value_info[:]
        tested_count += bool(assert_shapes_match_runtime(model))
    assert tested_count > 100


def add_reshape_to_tokens(g, x):
    batch = g.Unsqueeze(g.Gather(g.Shape(x), np.int64(0)), to_int64(0))
    return g.Reshape(g.Flatten(x, axis=2), g.Concat(batch, to_int64(CHANNEL_COUNT, 3, -1), axis=0))


def add_if(g, x):
    then, otherwise = GraphBuilder(parent=g), GraphBuilder(parent=g)
    return g.If(
        g.input((), bool),
        then_branch=then.graph(then.conv(x)),
        else_branch=otherwise.graph(otherwise.conv(x, 3, pads=[0] * 4)),
    )


N = "batch"


@pytest.mark.parametrize(
    ("build_output", "expected"),
    [
        (add_reshape_to_tokens, (N, CHANNEL_COUNT, 3, 12)),
        (lambda g, x: g.Reshape(x, to_int64(0, -1)), (N, 144)),
        (
            lambda g, x: g.Reshape(
                x, g.Concat(g.Div(g.Mul(g.Shape(x, end=1), to_int64(4)), to_int64(4)), to_int64(-1), axis=0)
            ),
            (N, 144),
        ),
        (lambda g, x: g.Expand(g.signed(1, 1, 1, 6), g.Cast(g.Cast(g.Shape(x), to=6), to=7)), (N, CHANNEL_COUNT, 6, 6)),
        (lambda g, x: g.Slice(x, to_int64(0, 1), to_int64(2**62, -1), to_int64(0, 2)), (N, CHANNEL_COUNT, 4, 6)),
        (lambda g, x: g.Slice(x, to_int64(1), to_int64(2**62), to_int64(0)), (None, CHANNEL_COUNT, 6, 6)),
        (lambda g, x: g.Resize(x, "", np.float32([1, 1, 0.5, 3])), (N, CHANNEL_COUNT, 3, 18)),
        (lambda g, x: g.Resize(x, "", np.float32([1, 1, 1.5, 1])), (N, CHANNEL_COUNT, None, 6)),
        (
            lambda g, x: g.Resize(x, "", "", g.Concat(g.Shape(x, end=2), to_int64(5, 7), axis=0)),
            (N, CHANNEL_COUNT, 5, 7),
        ),
        (lambda g, x: g.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1), (N, CHANNEL_COUNT, 3, 3)),
        (
            lambda g, x: g.MaxPool(x, kernel_shape=[1, 1], strides=[3, 3], ceil_mode=1, outputs=2)[0],
            (N, CHANNEL_COUNT, None, None),
        ),
        (lambda g, x: g.ConvTranspose(x, g.signed(CHANNEL_COUNT, 2, 2, 2), strides=[2, 2]), (N, 2, 12, 12)),
        (lambda g, x: g.ConvTranspose(x, g.signed(CHANNEL_COUNT, 2, 2, 2), auto_pad="SAME_UPPER"), (N, 2, None, None)),
        (lambda g, x: g.ReduceMean(x, to_int64(2), keepdims=0), (N, CHANNEL_COUNT, 6)),
        (lambda g, x: g.ReduceSum(x, to_int64(), noop_with_empty_axes=1), (N, CHANNEL_COUNT, 6, 6)),
        (lambda g, x: g.ReduceSum(x, to_int64(), keepdims=0), ()),
        (lambda g, x: g.MeanVarianceNormalization(x), (N, CHANNEL_COUNT, 6, 6)),
        (lambda g, x: g.Slice(x, to_int64(3), to_int64(-(2**63)), to_int64(2), to_int64(-1)), (N, CHANNEL_COUNT, 4, 6)),
        (
            lambda g, x: g.Slice(x, to_int64(3), to_int64(2**31 - 1), to_int64(2), to_int64(-1)),
            (N, CHANNEL_COUNT, None, 6),
        ),
        (
            lambda g, x: g.Slice(x, to_int64(3), to_int64(2**63 - 1), to_int64(2), to_int64(-1)),
            (N, CHANNEL_COUNT, None, 6),
        ),
        (lambda g, x: g.MaxPool(x, kernel_shape=[3, 3], auto_pad="SAME_UPPER"), (N, CHANNEL_COUNT, 6, 6)),
        (
            lambda g, x: g.MaxPool(x, kernel_shape=[3, 3], dilations=[2, 2], auto_pad="SAME_UPPER"),
            (N, CHANNEL_COUNT, None, None),
        ),
        (
            lambda g, x: g.LpPool(x, kernel_shape=[3, 3], dilations=[2, 1], auto_pad="SAME_LOWER"),
            (N, CHANNEL_COUNT, None, None),
        ),
        (add_if, (N, CHANNEL_COUNT, None, None)),
    ],
)
def test_inference_tracks_static_and_symbolic_dims(build_output, expected):
    g = GraphBuilder()
    identity_output = g.Identity(x := g.input(("n", CHANNEL_COUNT, 6, 6)))
    model = g.model(g.info(y := build_output(g, x)), identity_output)
    shapes = infer_shapes_by_name(model)
    names = {shapes[identity_output][0]: N}
    assert tuple(dim if isinstance(dim, int) else names.get(dim) for dim in shapes[y]) == expected
    assert_shapes_match_runtime(model)


@pytest.mark.parametrize("op_type", ["GreaterOrEqual", "LessOrEqual"])
def test_inference_covers_comparison_without_onnx_inference_function(op_type):
    g = GraphBuilder(opset=13)
    x = g.input((2, CHANNEL_COUNT, 1))
    y = g.Where(getattr(g, op_type)(x, g.signed(5)), x, 0.0)
    assert infer_shapes_by_name(g.model(g.info(y)))[y] == (2, CHANNEL_COUNT, 5)


@pytest.mark.parametrize(
    ("split", "keepdims", "expected"),
    [
        (np.int64(1), 0, None),
        (np.int64(1), 1, (1, CHANNEL_COUNT, CHANNEL_COUNT, CHANNEL_COUNT)),
        (to_int64(1, 1, 1, 1), 0, (1, CHANNEL_COUNT, CHANNEL_COUNT, CHANNEL_COUNT)),
        ("", 0, (CHANNEL_COUNT, CHANNEL_COUNT, CHANNEL_COUNT)),
    ],
)
def test_sequence_item_shape_is_unknown_where_runtimes_disagree(split, keepdims, expected):
    g = GraphBuilder()
    y = g.SequenceAt(g.SplitToSequence(g.input(), split, keepdims=keepdims), np.int64(1))
    assert infer_shapes_by_name(g.model(g.info(y)))[y] == expected


def test_custom_op_output_takes_rank_from_declaration_and_channels_from_consumer():
    g = GraphBuilder()
    conv_input = g.Plugin(g.input(), domain="vendor")
    tanh_input = g.Plugin(g.input(), domain="vendor")
    model = g.model(g.info(g.conv(conv_input)), g.info(g.Tanh(tanh_input)), domains=["vendor"])
    model.graph.value_info.extend(g.info(name, (9, 9, 9, 9)) for name in (conv_input, tanh_input))
    shapes = infer_shapes_by_name(model)
    assert [dim if isinstance(dim, int) else None for dim in shapes[conv_input]] == [None, CHANNEL_COUNT, None, None]
    assert [type(dim) for dim in shapes[tanh_input]] == [SymbolicDim] * 4


def test_merge_ignores_stale_dims_in_value_info():
    def build_output(g):
        x = g.Relu(g.input(("n", CHANNEL_COUNT, 16, 16)))
        return g.model(g.info(g.Add(*(g.conv(x, k, strides=[2, 2], auto_pad="SAME_UPPER") for k in (3, 1))), "ncxy"))

    model = onnx.shape_inference.infer_shapes(build_model(build_output))
    for dim in model.graph.input[0].type.tensor_type.shape.dim[2:]:
        dim.dim_value = 15
    result, arrays = bnfold.inspect(model), oracle.generate_inputs(model)
    assert result.merged
    oracle.assert_close(*(oracle.run_model(m, arrays)[0] for m in (model, result.model)))


def test_fold_accepts_initializer_in_value_info():
    g = GraphBuilder()
    weight = g.weight(g.signed(6, CHANNEL_COUNT))
    model = g.model(g.bn(g.Reshape(g.MatMul(g.input((1, 5, CHANNEL_COUNT)), g.Transpose(weight)), to_int64(5, 6)), 6))
    model.graph.value_info.append(g.info(weight, (6, CHANNEL_COUNT)))
    oracle.assert_remaining_ops(model, "MatMul Add")


def test_symbolic_dim_tracks_products_and_exact_quotients():
    n, m = SymbolicDim(), SymbolicDim()
    assert (n * 196 * m) // (m * n) == 196
    assert (6 * n) // 2 == n * 3 + 0
    assert len({n, m, n + 1, n + 1, n // 2, n // m, 4 // n, 1 - n, n * -1, n * 0}) == 10
    assert broadcast_shapes((n, 1, m, n), (n, m, 3, m))[:3] == (n, m, 3)
    assert broadcast_shapes((n,), (m,))[0] not in (n, m)


@pytest.mark.parametrize(
    "build_gamma",
    [
        lambda g, v: g.Slice(np.tile(v, 2)[::-1], to_int64(-1), to_int64(3), "", to_int64(-1)),
        lambda g, v: g.Gather(v[::-1], to_int64(3, 2, 1, 0)),
        lambda g, v: g.Where(g.Equal(to_int64(1), to_int64(1, 1, 1, 1)), v, v * 0),
        lambda g, v: g.Mul(v, g.Cast(g.Div(to_int64(-7), to_int64(-4)), to=TensorProto.FLOAT)),
        lambda g, v: g.Mul(v, g.Cast(g.Add(g.Div(to_int64(-7), to_int64(4)), to_int64(2)), to=TensorProto.FLOAT)),
        lambda g, v: g.Mul(v, g.Cast(g.Sub(g.Size(g.input()), np.int64(CHANNEL_COUNT**4 - 1)), to=TensorProto.FLOAT)),
    ],
)
def test_fold_evaluates_constant_expression(build_gamma):
    model = build_model(lambda g: g.bn(g.conv(), gamma=build_gamma(g, g.positive(CHANNEL_COUNT))))
    oracle.assert_remaining_ops(model, "Conv")


def test_fold_ignores_stale_rank_in_value_info():
    g = GraphBuilder()
    y = g.bn(g.Squeeze(g.input(("n", 4, 4, 4)), out="s"))
    model = g.model(g.info(g.Reshape(y, to_int64(-1)), [None]))
    model.graph.value_info.append(g.info("s", [None] * 3))
    oracle.fold_and_assert_invariants(model, leftovers="mul-add")
