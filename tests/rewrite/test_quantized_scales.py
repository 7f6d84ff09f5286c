"""A fold into a QDQ Conv changes only scales and the bias, and the check detects an error in those scales."""

import numpy as np
import onnx
import pytest

import bnfold
from tests import oracle
from tests.builder import CHANNEL_COUNT, GraphBuilder, build_model, edit_weight, get_weights
from tests.error_injection import make_one_percent_error
from tests.rewrite.helpers import KERNEL_3X3, list_op_types

INPUT_SCALE = np.float32(0.02)


def add_quantized_conv(g, x, is_per_channel=True):
    scale = g.positive(CHANNEL_COUNT) / 400 if is_per_channel else np.float32(0.004)
    integers = g.rng.integers(-127, 128, KERNEL_3X3, np.int8)
    weight = g.DequantizeLinear(integers, scale, np.zeros(scale.shape, np.int8), axis=0)
    bias = g.DequantizeLinear(g.rng.integers(-9000, 9000, CHANNEL_COUNT, np.int32), scale * INPUT_SCALE, axis=0)
    return g.Conv(g.add_qdq(x, INPUT_SCALE), weight, bias, pads=[1] * 4)


def get_quantized_names(model):
    """Return the initializer names of the last Conv: weight integers, weight scale, bias integers and bias scale."""
    producers = {node.output[0]: node for node in model.graph.node}
    conv = [node for node in model.graph.node if node.op_type == "Conv"][-1]
    return [name for operand in conv.input[1:] for name in producers[operand].input[:2]]


def get_quantized_operands(model):
    weights = get_weights(model)
    return [weights[name] for name in get_quantized_names(model)]


def check_with_scale_error(model):
    """Fold `model`, multiply the weight scale of channel 2 by 1.01, and check the result against `model`."""
    folded_model = bnfold.fold(model).model
    _, scale_name, *_ = get_quantized_names(folded_model)
    return bnfold.check(model, edit_weight(folded_model, scale_name, make_one_percent_error(2)))


@pytest.mark.parametrize("is_per_channel", [True, False])
def test_fold_updates_scales_and_preserves_weight_integers(is_per_channel):
    g = GraphBuilder()
    model = g.model(g.bn(add_quantized_conv(g, g.input(), is_per_channel), gamma=np.float32([1, 2, 0.5, 3])))
    integers, scale, bias, bias_scale = get_quantized_operands(oracle.assert_remaining_ops(model, "Conv").model)
    np.testing.assert_array_equal(integers, get_quantized_operands(model)[0])
    assert bias.dtype == np.int32
    np.testing.assert_allclose(bias_scale, INPUT_SCALE * scale, rtol=3e-7)


def test_fold_enables_qlinearconv_fusion(tmp_path):
    def count_fused_layers(model):
        oracle.run_model(model, oracle.generate_inputs(model), tmp_path / "optimized.onnx")
        return list_op_types(onnx.load(tmp_path / "optimized.onnx")).count("QLinearConv")

    model = build_model(lambda g: g.add_qdq(g.bn(add_quantized_conv(g, add_quantized_conv(g, g.input()))), 0.05))
    assert count_fused_layers(model) == 1
    assert count_fused_layers(bnfold.fold(model).model) == 2


def test_check_detects_scale_error_below_bias_step_of_other_channel():
    g = GraphBuilder()
    gamma, beta = np.float32([10, 1, 1e-3, 1]), np.zeros(CHANNEL_COUNT, np.float32)
    model = g.model(g.bn(add_quantized_conv(g, g.input()), gamma=gamma, beta=beta))
    assert check_with_scale_error(model).verdict == "different"


def test_check_detects_scale_error_below_output_step():
    model = build_model(lambda g: g.add_qdq(g.bn(add_quantized_conv(g, g.input())), 5))
    assert check_with_scale_error(model).verdict == "different"
