"""A reason includes a hint only if following the hint makes the BatchNorm fold."""

import numpy as np
import onnx
import pytest

import bnfold
from bnfold.rewrite.rejection import Hint
from tests import oracle
from tests.builder import CHANNEL_COUNT, GraphBuilder, add_conv_batch_norm, build_model, to_int64
from tests.rewrite.helpers import (
    DYNAMIC_SHAPE,
    add_forward_batch_norm,
    add_matmul,
    get_only_kept,
    list_codes,
    list_kept_codes,
)

STATIC_SHAPE = (2, CHANNEL_COUNT, 6, 6)
FEATURE_COUNT = CHANNEL_COUNT * 6 * 6
AVERAGE_WINDOW = {"kernel_shape": [2, 2], "strides": [2, 2], "count_include_pad": 1}


def build_with_input_shape(add_graph, shape):
    return build_model(lambda g: g.model(g.info(add_graph(g, g.input(shape)))))


def add_head(g, x):
    return g.Gemm(x, g.signed(FEATURE_COUNT, 2))


STATIC_SHAPE_CASES = {
    "Flatten": lambda g, x: add_head(g, g.Flatten(g.bn(g.Tanh(x)))),
    "Reshape": lambda g, x: add_head(g, g.Reshape(g.bn(g.Tanh(x)), to_int64(-1, FEATURE_COUNT))),
    "AveragePool": lambda g, x: g.bn(g.AveragePool(g.conv(x), **AVERAGE_WINDOW)),
    "dilated MaxPool": lambda g, x: g.bn(g.MaxPool(g.conv(x), kernel_shape=[2, 2], dilations=[2, 2], pads=[1] * 4)),
}


@pytest.mark.parametrize("name", STATIC_SHAPE_CASES)
def test_static_shape_hint_enables_fold(name):
    kept = get_only_kept(build_with_input_shape(STATIC_SHAPE_CASES[name], DYNAMIC_SHAPE))
    assert kept.code == "unknown-shape"
    assert Hint.FIX_INPUT_SHAPES.value in kept.reason
    assert list_kept_codes(build_with_input_shape(STATIC_SHAPE_CASES[name], STATIC_SHAPE)) == []


@pytest.mark.parametrize(
    "paddings",
    [[{"auto_pad": "SAME_UPPER"}] * 2, [{"pads": [1, 1, 0, 0]}, {}]],
    ids=["SAME_UPPER", "asymmetric pads"],
)
def test_static_shape_hint_enables_merge(paddings):
    def add_branches(g, x):
        return g.Add(g.conv(x, 3, strides=[2, 2], **paddings[0]), g.conv(x, 1, strides=[2, 2], **paddings[1]))

    assert list_codes(bnfold.inspect(build_with_input_shape(add_branches, DYNAMIC_SHAPE)).unmerged) == ["unknown-shape"]
    assert bnfold.inspect(build_with_input_shape(add_branches, STATIC_SHAPE)).merged


def test_static_shape_hint_applies_to_unknown_rank():
    def add_graph(g, x):
        return add_matmul(g, g.bn(g.Tanh(x)))

    assert list_kept_codes(build_with_input_shape(add_graph, None)) == ["unknown-shape"]
    assert list_kept_codes(build_with_input_shape(add_graph, (2, CHANNEL_COUNT))) == []


def test_static_shape_hint_applies_when_assumed_sizes_do_not_fit_model():
    g = GraphBuilder()
    first, second = g.Split(g.add_opaque_input((2, "features")), outputs=2, axis=1, num_outputs=2)
    assert list_kept_codes(g.model(g.Tanh(first), g.Tanh(g.bn(g.Identity(second))))) == ["unknown-shape"]


SHAPE_INDEPENDENT_CASES = {
    "no layer": ("no-layer", lambda g, x: g.Tanh(g.Flatten(g.bn(g.Tanh(x))))),
    "padding": ("padding", lambda g, x: g.conv(g.AveragePool(g.bn(g.Tanh(x)), **AVERAGE_WINDOW), 3)),
    "Slice start from graph input": (
        "runtime-shape",
        lambda g, x: g.conv(g.Slice(g.bn(g.Tanh(x)), g.input((1,), np.int64), to_int64(9), to_int64(1))),
    ),
    "shape from graph input": ("runtime-shape", lambda g, x: g.bn(g.Reshape(g.conv(x), g.input((4,), np.int64)))),
}


@pytest.mark.parametrize("shape", [DYNAMIC_SHAPE, STATIC_SHAPE], ids=["dynamic", "static"])
@pytest.mark.parametrize("name", SHAPE_INDEPENDENT_CASES)
def test_unknown_shape_is_not_reported_when_static_shape_would_not_help(name, shape):
    code, add_graph = SHAPE_INDEPENDENT_CASES[name]
    kept = get_only_kept(build_with_input_shape(add_graph, shape))
    assert kept.code == code
    assert Hint.FIX_INPUT_SHAPES.value not in kept.reason


def build_large_mean_model(dtype, kernel):
    g = GraphBuilder(dtype)
    return g.model(g.conv(add_forward_batch_norm(g, mean=np.full(CHANNEL_COUNT, 99, dtype)), kernel))


def test_float32_hint_enables_fold():
    kept = get_only_kept(build_large_mean_model(np.float16, kernel=1))
    assert kept.code == "ill-conditioned"
    assert Hint.FOLD_BEFORE_CONVERTING.value in kept.reason
    assert list_kept_codes(build_large_mean_model(np.float32, kernel=1)) == []


def test_float32_hint_is_omitted_when_padding_also_blocks_fold():
    kept = get_only_kept(build_large_mean_model(np.float16, kernel=3))
    assert kept.code == "padding"
    assert Hint.FOLD_BEFORE_CONVERTING.value not in kept.reason


def test_version_converter_hint_enables_fold():
    model = build_model(lambda g: add_conv_batch_norm(g, is_test=1), opset=6)
    assert Hint.UPGRADE_OPSET.value in get_only_kept(model).reason
    oracle.assert_remaining_ops(onnx.version_converter.convert_version(model, 7), "Conv")


def test_freeze_inputs_hint_enables_fold():
    g = GraphBuilder()
    gamma = g.weight(g.positive(CHANNEL_COUNT))
    g.inputs.append(g.info(gamma, [CHANNEL_COUNT]))
    model = g.model(add_conv_batch_norm(g, gamma=g.Identity(gamma)))
    assert Hint.FREEZE_INPUTS.value in get_only_kept(model).reason
    oracle.assert_remaining_ops(model, "Conv", freeze_inputs=True)


def test_eval_hint_is_given_for_five_outputs():
    kept = get_only_kept(build_model(lambda g: add_conv_batch_norm(g, outputs=5)[0], opset=9))
    assert kept.code == "training-mode"
    assert Hint.EXPORT_IN_EVAL_MODE.value in kept.reason
