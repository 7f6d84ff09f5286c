"""Each BatchNorm that is kept has the correct reason code."""

import typing

import numpy as np
import pytest
from onnx import helper, numpy_helper

import bnfold
from bnfold.rewrite.rejection import ReasonCode
from tests import oracle
from tests.builder import CHANNEL_COUNT, SAMPLE_DIRECTORY, GraphBuilder, add_conv_batch_norm, build_model, to_int64
from tests.rewrite.helpers import (
    KERNEL_1X1,
    KERNEL_3X3,
    MATRIX,
    add_forward_batch_norm,
    add_matmul,
    add_repeated,
    get_only_kept,
    list_codes,
    list_kept_codes,
)

ONE_NEGATIVE, ONE_ZERO = np.float32([1, -1, 1, 1]), np.float32([1, 0, 1, 1])
PADDED_WINDOW = {"kernel_shape": [3, 3], "pads": [1] * 4}


def add_overridable_gamma(g):
    gamma = g.weight(g.positive(CHANNEL_COUNT))
    g.inputs.append(g.info(gamma, [CHANNEL_COUNT]))
    return add_conv_batch_norm(g, gamma=gamma)


def add_fan_out(g, **overrides):
    """The BatchNorm's inverse must be folded into the second consumer of its input."""
    y = g.conv()
    return [g.Tanh(g.bn(y, **overrides)), g.conv(y)]


def add_concat_along_batch(g):
    shape = ("n", CHANNEL_COUNT, 2, 2)
    return g.conv(g.Concat(add_forward_batch_norm(g, shape), g.add_opaque_input(shape), axis=0))


def add_mean_of_matmul(g):
    """The fold would add a bias to 9 times as many elements as the BatchNorm has."""
    return g.bn(g.ReduceMean(add_matmul(g, g.input((CHANNEL_COUNT, 9, CHANNEL_COUNT))), to_int64(1), keepdims=0))


def add_sum_chain(g):
    return g.conv(g.Tanh(add_repeated(lambda x: g.Sum(x, x), add_forward_batch_norm(g), 70)))


CASES = {
    "training_mode attribute": ("training-mode", lambda g: add_conv_batch_norm(g, training_mode=1, outputs=3)[0]),
    "gamma from graph input": ("runtime-parameters", lambda g: add_conv_batch_norm(g, gamma=g.input([CHANNEL_COUNT]))),
    "gamma listed as input": ("overridable", add_overridable_gamma),
    "weight from graph input": ("runtime-weights", lambda g: g.bn(g.Conv(g.input(), g.input(KERNEL_1X1)))),
    "bias from graph input": (
        "runtime-weights",
        lambda g: g.bn(g.Conv(g.input(), g.signed(*KERNEL_1X1), g.input([CHANNEL_COUNT]))),
    ),
    "Tanh on both sides": ("no-layer", lambda g: g.Tanh(add_forward_batch_norm(g))),
    "input is graph output": ("graph-output", lambda g: [y := g.conv(), g.bn(y)]),
    "shift across Relu": ("activation", lambda g: g.Tanh(g.bn(g.Relu(g.conv())))),
    "second consumer is Tanh": ("other-reader", lambda g: [g.Tanh(y := g.conv()), g.Tanh(g.bn(y))]),
    "Conv with pads": ("padding", lambda g: g.conv(add_forward_batch_norm(g), 3)),
    "Conv with SAME_LOWER": ("padding", lambda g: g.conv(add_forward_batch_norm(g), 3, auto_pad="SAME_LOWER")),
    "ConvTranspose": ("padding", lambda g: g.ConvTranspose(add_forward_batch_norm(g), g.signed(*KERNEL_3X3))),
    "count_include_pad": ("padding", lambda g: g.bn(g.AveragePool(g.conv(), count_include_pad=1, **PADDED_WINDOW))),
    "Pad with zeros": ("padding", lambda g: g.bn(g.Pad(g.conv(), to_int64(0, 0, 1, 1, 0, 0, 1, 1)))),
    "negative gamma": ("scale-sign", lambda g: g.bn(g.MaxPool(g.conv(), **PADDED_WINDOW), gamma=ONE_NEGATIVE)),
    "MatMul rows": ("wrong-axis", lambda g: g.bn(add_matmul(g, g.input((CHANNEL_COUNT, *MATRIX))))),
    "transposed channels": ("wrong-axis", lambda g: g.bn(g.Transpose(g.conv(), perm=[0, 2, 1, 3]))),
    "broadcast operand": ("wrong-axis", lambda g: g.bn(g.Add(g.conv(), g.conv(m=1)))),
    "resized channels": ("wrong-axis", lambda g: g.bn(g.Resize(g.conv(m=2), "", np.float32([1, 2, 1, 1])))),
    "Concat along batch": ("wrong-axis", add_concat_along_batch),
    "one operand scaled": ("unequal-scales", lambda g: g.conv(g.Add(add_forward_batch_norm(g), g.add_opaque_input()))),
    "quantized input": ("quantised", lambda g: g.bn(g.DequantizeLinear(g.QuantizeLinear(g.conv(), 0.1), 0.1))),
    "quantized gamma": (
        "quantised",
        lambda g: add_conv_batch_norm(g, gamma=g.DequantizeLinear(np.int8([1, 2, 3, 4]), 0.5)),
    ),
    "inverse of zero scale": ("ill-conditioned", lambda g: add_fan_out(g, gamma=ONE_ZERO)),
    "inverse of large shift": ("ill-conditioned", lambda g: add_fan_out(g, beta=np.float32([1e4, 0, 0, 0]))),
    "large mean": ("ill-conditioned", lambda g: g.conv(add_forward_batch_norm(g, mean=np.float32([1e5, 0, 0, 0])))),
    "new bias before ReduceMean": ("more-work", add_mean_of_matmul),
    "70 sums": ("too-far", add_sum_chain),
}


@pytest.mark.parametrize("name", CASES)
def test_rejection_has_code_and_leaves_model_unchanged(name):
    code, add_graph = CASES[name]
    model = build_model(add_graph)
    result = oracle.fold_and_assert_invariants(model)
    assert list_codes(result.kept) == [code]
    assert result.model == model


def test_reason_names_blocking_node_in_both_directions():
    kept = get_only_kept(build_model(lambda g: g.conv(g.bn(g.Relu(g.conv(), name="act")), 3, name="head")))
    assert "'act'" in kept.reason
    assert "'head'" in kept.reason


@pytest.mark.parametrize("code", typing.get_args(ReasonCode))
def test_reason_code_is_documented(code):
    assert f"| `{code}` |" in (SAMPLE_DIRECTORY.parent / "docs" / "folding.md").read_text()


def test_fold_rejects_opset_6():
    assert list_kept_codes(build_model(add_conv_batch_norm, opset=6)) == ["old-opset"]


def test_fold_rejects_negative_variance():
    assert list_kept_codes(build_model(lambda g: add_conv_batch_norm(g, var=ONE_NEGATIVE))) == ["invalid-parameters"]


def test_fold_rejects_weight_above_constant_limit():
    g = GraphBuilder()
    weight = g.ConstantOfShape(to_int64(*MATRIX, 10**6, 10**6), value=numpy_helper.from_array(np.float32([1])))
    assert list_kept_codes(g.model(g.bn(g.Conv(g.input(), weight)))) == ["too-large"]


def test_fold_rejects_intermediate_above_constant_limit():
    g = GraphBuilder()
    gamma = g.ReduceMean(g.Tile(g.positive(1, CHANNEL_COUNT), to_int64(10**12, 1)), to_int64(0), keepdims=0)
    assert list_kept_codes(g.model(add_conv_batch_norm(g, gamma=gamma))) == ["too-large"]


@pytest.mark.parametrize(
    ("code", "dtype", "weight", "gamma"),
    [("overflow", np.float16, 1e3, 1e3), ("overflow", np.float32, 1e37, 1e3), ("underflow", np.float16, 1e-2, 1e-4)],
)
def test_fold_rejects_weight_outside_dtype_range(code, dtype, weight, gamma):
    g = GraphBuilder(dtype)
    y = g.Conv(g.input(), np.full(KERNEL_1X1, weight, dtype))
    assert list_kept_codes(g.model(g.bn(y, gamma=np.full(CHANNEL_COUNT, gamma, dtype)))) == [code]


def test_fold_writes_nothing_when_streamed_weight_overflows(tmp_path):
    def build_with_weight(value):
        g = GraphBuilder()
        y = g.Conv(g.input((1, 200, 1, 1)), np.full((200, 200, 1, 1), value, np.float32))
        return g.model(g.bn(y, 200, gamma=np.full(200, 1e3, np.float32)))

    with pytest.raises(bnfold.ModelError):
        bnfold.fold(build_with_weight(1e37), tmp_path / "out.onnx", verify=False)
    assert not list(tmp_path.iterdir())
    assert bnfold.fold(build_with_weight(1e34), tmp_path / "out.onnx", verify=False).folded


@pytest.mark.parametrize(
    ("source_dtype", "target_dtype", "codes"),
    [(np.float32, np.float32, []), (np.float32, np.float16, ["graph-output"]), (np.float16, np.float32, ["overflow"])],
)
def test_fold_rejects_backward_propagation_across_precision_change(source_dtype, target_dtype, codes):
    g = GraphBuilder(source_dtype)
    parameters = {name: values.astype(target_dtype) for name, values in g.statistics().items()}
    y = g.Cast(g.conv(), to=helper.np_dtype_to_tensor_dtype(np.dtype(target_dtype)))
    assert list_kept_codes(g.model(g.bn(y, **parameters))) == codes


def test_fold_leaves_model_with_training_info_unchanged():
    model = build_model(lambda g: g.bn(g.Add(g.conv(x := g.add_opaque_input(), 3), g.conv(x))))
    model.training_info.add()
    assert bnfold.inspect(model).model == model


@pytest.mark.parametrize("pattern", ["norm*", "layer[0]"])
def test_keep_matches_batch_norm_or_layer(pattern):
    model = build_model(lambda g: g.bn(g.conv(name="layer[0]"), name="norm1"))
    assert list_kept_codes(model, keep=pattern) == ["kept"]


def test_adjacent_only_reports_not_adjacent():
    assert list_kept_codes(build_model(lambda g: g.bn(g.Dropout(g.conv()))), adjacent_only=True) == ["not-adjacent"]


def test_freeze_inputs_removes_folded_parameter_from_inputs():
    model = build_model(add_overridable_gamma)
    assert oracle.assert_remaining_ops(model, "Conv", freeze_inputs=True).model.graph.input == model.graph.input[1:]


def test_remarks_are_empty_for_ordinary_model():
    assert not bnfold.inspect(build_model(add_conv_batch_norm)).remarks


def test_remarks_report_untrained_statistics():
    zeros = np.zeros(CHANNEL_COUNT, np.float32)
    assert len(bnfold.inspect(build_model(lambda g: add_conv_batch_norm(g, mean=zeros, var=zeros + 1))).remarks) == 1


def test_remarks_report_keep_pattern_without_match():
    (remark,) = bnfold.inspect(build_model(add_conv_batch_norm), keep="typo").remarks
    assert "typo" in remark


def test_require_all_ignores_per_example_normalization():
    model = build_model(lambda g: g.LayerNormalization(g.conv(), g.positive(CHANNEL_COUNT)))
    assert list_codes(bnfold.inspect(model, require_all=True).per_example) == ["per-example"]
