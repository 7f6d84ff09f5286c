"""Normalizations, DeformConv and embedding tables absorb a BatchNorm on their output."""

import numpy as np
import onnx
import pytest

import bnfold
from bnfold import limits
from tests import oracle
from tests.builder import CHANNEL_COUNT, DEFAULT_SHAPE, GraphBuilder, build_model, edit_weight, get_weights, to_int64
from tests.rewrite.helpers import KERNEL_3X3, MATRIX, PER_CHANNEL, list_kept_codes, list_op_types

SIGNED_GAMMA = np.float32([1.5, -2, 0, 1])
ROWS = (6, CHANNEL_COUNT)


def add_layer_norm(g, shape=ROWS, has_bias=True, **attributes):
    bias = [g.signed(CHANNEL_COUNT)] * has_bias
    return g.LayerNormalization(g.input(shape), g.positive(CHANNEL_COUNT), *bias, name="layer", **attributes)


def add_channel_norm(g, op_type, scale=None, **attributes):
    scale = g.positive(CHANNEL_COUNT) if scale is None else scale
    return getattr(g, op_type)(g.input(), scale, g.signed(CHANNEL_COUNT), name="layer", **attributes)


def add_deform_conv(g, bias="", weight=None):
    x = g.input()
    weight = g.signed(*KERNEL_3X3) if weight is None else weight
    return g.DeformConv(x, weight, g.conv(x, m=18), bias, g.Sigmoid(g.conv(x, m=9)), pads=[1] * 4, name="layer")


def add_embedding(g, table=None, shape=(6, 10), name=None):
    indices = g.ArgMax(g.input(shape), axis=-1, keepdims=0)
    return g.Gather(g.signed(10, CHANNEL_COUNT) if table is None else table, indices, name=name)


LAYERS = {
    "LayerNormalization": add_layer_norm,
    "LayerNormalization without bias": lambda g: add_layer_norm(g, has_bias=False),
    "InstanceNormalization": lambda g: add_channel_norm(g, "InstanceNormalization"),
    "GroupNormalization": lambda g: add_channel_norm(g, "GroupNormalization", num_groups=2),
    "DeformConv": lambda g: add_deform_conv(g, g.signed(CHANNEL_COUNT)),
    "DeformConv without bias": add_deform_conv,
    "embedding": lambda g: add_embedding(g, name="layer"),
}


def build_layer_model(name, dtype=np.float32, gamma=SIGNED_GAMMA):
    return build_model(lambda g: g.Tanh(g.bn(LAYERS[name](g), gamma=gamma.astype(dtype))), opset=21, dtype=dtype)


@pytest.mark.parametrize("options", [{}, {"adjacent_only": True}], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_layer_absorbs_batch_norm(name, options):
    model = build_layer_model(name)
    result = oracle.fold_and_assert_invariants(model, **options)
    assert [record.into for record in result.folded] == [("layer",)]
    assert list_op_types(result.model) == [op for op in list_op_types(model) if op != "BatchNormalization"]


@pytest.mark.parametrize("name", LAYERS)
def test_layer_matching_keep_is_unchanged(name):
    assert list_kept_codes(build_layer_model(name), keep="layer") == ["kept"]


@pytest.mark.parametrize("name", LAYERS)
def test_float16_layer_rejects_underflow(name):
    def build_with_gamma(gamma):
        def add_graph(g):
            zeros = np.zeros(CHANNEL_COUNT, np.float16)
            return g.Tanh(g.bn(LAYERS[name](g), gamma=zeros + gamma, beta=zeros, mean=zeros))

        return build_model(add_graph, opset=21, dtype=np.float16)

    assert list_kept_codes(build_with_gamma(1)) == []
    assert list_kept_codes(build_with_gamma(1e-5)) == ["underflow"]


def add_float16_instance_norm(g, gamma=1, beta=0, mean=0, bias=0):
    zeros = np.zeros(CHANNEL_COUNT, np.float16)
    y = g.InstanceNormalization(g.input(), zeros + 100, zeros + bias)
    return g.bn(y, gamma=zeros + gamma, beta=zeros + beta, mean=zeros + mean, var=zeros + 1)


def add_float16_embedding(g, beta):
    zeros = np.zeros(CHANNEL_COUNT, np.float16)
    y = add_embedding(g, np.full((10, CHANNEL_COUNT), 4e4, np.float16))
    return g.bn(y, gamma=zeros + 1, beta=zeros + beta, mean=zeros, var=zeros + 1)


# The reason code, a function of `(g, value)` that adds the graph, a value that folds, and one that is rejected.
FLOAT16_GUARDS = {
    "scale overflows": ("overflow", lambda g, gamma: add_float16_instance_norm(g, gamma), 100, 1000),
    "bias overflows": ("overflow", lambda g, beta: add_float16_instance_norm(g, beta=beta, bias=4e4), 2e4, 4e4),
    "bias must cancel": ("ill-conditioned", lambda g, mean: add_float16_instance_norm(g, 2, mean=mean), 1, 100),
    "table overflows": ("overflow", add_float16_embedding, 1e4, 4e4),
}


@pytest.mark.parametrize("name", FLOAT16_GUARDS)
def test_float16_guard_rejects_fold(name):
    code, add_graph, accepted_value, rejected_value = FLOAT16_GUARDS[name]
    models = [
        build_model(lambda g, v=value: add_graph(g, v), dtype=np.float16) for value in (accepted_value, rejected_value)
    ]
    assert list(map(list_kept_codes, models)) == [[], [code]]


def add_tied_embedding(g, add_alias):
    table = g.weight(g.signed(10, CHANNEL_COUNT))
    return [g.bn(add_embedding(g, add_alias(table))), g.Gemm(g.input(ROWS), table, transB=1)]


def add_overridable_table(g):
    table = g.weight(g.signed(10, CHANNEL_COUNT))
    g.inputs.append(g.info(table, [10, CHANNEL_COUNT]))
    return g.bn(add_embedding(g, table))


def add_used_mean(g):
    y, mean = add_layer_norm(g, outputs=2)
    return [g.Tanh(y), g.Tanh(g.bn(mean, 1))]


REJECTIONS = {
    "LayerNormalization along another axis": ("wrong-axis", lambda g: g.bn(add_layer_norm(g, DEFAULT_SHAPE))),
    "mean of LayerNormalization": ("no-layer", add_used_mean),
    "transposed InstanceNormalization": (
        "wrong-axis", lambda g: g.bn(g.Transpose(add_channel_norm(g, "InstanceNormalization"), perm=[0, 2, 1, 3]))
    ),
    "scale from graph input": (
        "runtime-weights", lambda g: g.bn(add_channel_norm(g, "InstanceNormalization", g.input([CHANNEL_COUNT])))
    ),
    "weight from graph input": ("runtime-weights", lambda g: g.bn(add_deform_conv(g, weight=g.input(KERNEL_3X3)))),
    "bias from graph input": ("runtime-weights", lambda g: g.bn(add_deform_conv(g, g.input([CHANNEL_COUNT])))),
    "embedding along the indices": ("wrong-axis", lambda g: g.bn(add_embedding(g, shape=(*MATRIX, 10)))),
    "columns of a table": (
        "wrong-axis", lambda g: g.bn(g.Gather(g.signed(*MATRIX), g.input([CHANNEL_COUNT], np.int64), axis=1))
    ),
    "tied table": ("other-reader", lambda g: add_tied_embedding(g, str)),
    "tied table behind Identity": ("other-reader", lambda g: add_tied_embedding(g, g.Identity)),
    "table is graph output": (
        "other-reader", lambda g: [table := g.Identity(g.signed(10, CHANNEL_COUNT)), g.bn(add_embedding(g, table))]
    ),
    "table listed as input": ("overridable", add_overridable_table),
    "quantized table": (
        "quantised", lambda g: g.bn(add_embedding(g, g.DequantizeLinear(np.ones((10, CHANNEL_COUNT), np.int8), 0.1)))
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", REJECTIONS)
def test_rejection_has_code_and_leaves_model_unchanged(name):
    code, add_graph = REJECTIONS[name]
    model = build_model(add_graph, opset=21)
    assert list_kept_codes(model) == [code]
    assert bnfold.inspect(model).model == model


def test_group_normalization_with_parameters_per_group_is_unchanged():
    def add_graph(g):
        y = g.GroupNormalization(g.input(), g.positive(2), g.signed(2), num_groups=2)
        return g.model(g.info(g.Mul(y, 2.0), DEFAULT_SHAPE))

    assert not bnfold.inspect(build_model(add_graph, opset=18)).absorbed


def test_table_above_limit_is_unchanged(monkeypatch):
    monkeypatch.setattr(limits, "MAX_TABLE_ELEMENTS", 10 * CHANNEL_COUNT - 1)
    assert list_kept_codes(build_layer_model("embedding")) == ["too-large"]


def test_table_with_infinite_entry_is_unchanged():
    table = np.ones((30_000, CHANNEL_COUNT), np.float32)
    table[-1] = -np.inf
    assert list_kept_codes(build_model(lambda g: g.bn(add_embedding(g, table)))) == ["overflow"]


def test_table_does_not_absorb_scalar_factor():
    assert not bnfold.inspect(build_model(lambda g: g.Mul(add_embedding(g), 8.0))).absorbed


def test_shared_normalization_parameters_are_copied():
    def add_graph(g):
        parameters = g.weight(g.positive(CHANNEL_COUNT)), g.weight(g.signed(CHANNEL_COUNT))
        return [add(g.InstanceNormalization(g.input(), *parameters)) for add in (g.bn, g.Tanh)]

    oracle.assert_remaining_ops(build_model(add_graph), "")


@pytest.mark.parametrize("row_count", [1, 2, 65, 1000])
def test_summed_embeddings_absorb_batch_norm(row_count):
    """The check cannot estimate a scale precisely from few rows, a constant column or a tiny gamma."""
    g = GraphBuilder()
    tables = [g.signed(count, 256) * (np.arange(256) > 0) for count in (row_count, 100)]
    rows = [add_embedding(g, table, (6, len(table))) for table in tables]
    gamma = g.signed(256) * np.float32([1, 1e-6, 1e-3, 0] * 64)
    oracle.assert_remaining_ops(g.model(g.Tanh(g.bn(g.Add(*rows), 256, gamma=gamma))), "Add")


@pytest.mark.parametrize("name", [*LAYERS, "long embedding"])
def test_check_detects_error_in_each_changed_parameter(name):
    add_layer = LAYERS.get(name, lambda g: add_embedding(g, g.signed(100, CHANNEL_COUNT)))
    model = build_model(lambda g: g.Tanh(g.bn(add_layer(g))), opset=21)
    folded_model = bnfold.fold(model).model
    changed_names = get_weights(folded_model).keys() - get_weights(model).keys()
    assert changed_names
    for weight_name in changed_names:
        wrong_model = edit_weight(folded_model, weight_name, lambda values: np.add.at(values.ravel(), -1, 1e-3))
        assert bnfold.check(model, wrong_model).verdict == "different"


@pytest.mark.parametrize("outlier", [-1e9, -np.inf])
def test_check_detects_wrong_bias_after_table_with_outlier(outlier):
    def build_with_factors(table_factor, factor, bias):
        g = GraphBuilder()
        table = g.signed(300, CHANNEL_COUNT)
        table[-1] = outlier
        return g.model(g.Relu(g.Add(g.Mul(add_embedding(g, table * table_factor), factor), bias - 100)))

    assert bnfold.check(build_with_factors(1, 2.0, 0.0), build_with_factors(2, 1.0, 9.0)).verdict == "different"


def test_concatenated_embeddings_absorb_batch_norm():
    def add_graph(g):
        tables = g.signed(10, 3), g.signed(30_000, 5)  # The second is streamed.
        return g.bn(g.Concat(*(add_embedding(g, table) for table in tables), axis=1), 8)

    oracle.assert_remaining_ops(build_model(add_graph), "")


def add_decomposed_layer_norm(g, x):
    centered = g.Sub(x, g.ReduceMean(x, axes=[-1]))
    deviation = g.Sqrt(g.Add(g.ReduceMean(g.Pow(centered, 2.0), axes=[-1]), 1e-5))
    return g.Add(g.Mul(g.Div(centered, deviation), g.positive(CHANNEL_COUNT)), g.signed(CHANNEL_COUNT))


@pytest.mark.parametrize("has_scale_layer", [False, True])
def test_decomposed_layer_norm_absorbs_batch_norm_and_is_still_fused(has_scale_layer, tmp_path):
    g = GraphBuilder(opset=14)
    y = g.bn(add_decomposed_layer_norm(g, g.input(ROWS)), gamma=SIGNED_GAMMA)
    model = g.model(g.Tanh(g.Mul(y, g.positive(1, CHANNEL_COUNT)) if has_scale_layer else y))
    folded_model = oracle.fold_and_assert_invariants(model).model
    oracle.run_model(folded_model, oracle.generate_inputs(model), tmp_path / "optimized.onnx")
    assert list_op_types(onnx.load(tmp_path / "optimized.onnx")) == ["LayerNormalization", "Tanh"]


def test_decomposed_group_norm_absorbs_batch_norm():
    g = GraphBuilder()
    groups = g.InstanceNormalization(g.Reshape(g.input(), to_int64(0, 2, -1)), [1, 1], [0, 0])
    y = g.Add(g.Mul(g.Reshape(groups, to_int64(*DEFAULT_SHAPE)), g.positive(*PER_CHANNEL)), g.signed(*PER_CHANNEL))
    oracle.assert_remaining_ops(g.model(g.bn(y, gamma=SIGNED_GAMMA)), "Mul Add")
