"""The `leftovers` option lowers each BatchNormalization that cannot be folded to a Conv, or to Mul and Add."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import bnfold
from tests import oracle
from tests.builder import CHANNEL_COUNT, DEFAULT_SHAPE, GraphBuilder, add_conv_batch_norm, build_model, get_weights
from tests.rewrite.helpers import add_forward_batch_norm, generate_channel_scale, list_op_types


@pytest.mark.parametrize(
    ("leftovers", "rank", "remaining_ops"),
    [("conv", 4, "Conv"), ("conv", 3, "Conv"), ("conv", 2, "Mul Add"), ("mul-add", 4, "Mul Add")],
)
def test_lowered_batch_norm_is_not_reported_as_folded(leftovers, rank, remaining_ops):
    model = build_model(lambda g: add_forward_batch_norm(g, (CHANNEL_COUNT,) * rank))
    result = oracle.assert_remaining_ops(model, remaining_ops, leftovers=leftovers, require_all=True)
    assert len(result.respelled) == 1
    assert not result.folded
    assert not result.kept


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_lowering_supports_parameters_from_graph_input(dtype):
    model = build_model(lambda g: add_forward_batch_norm(g, gamma=g.input([CHANNEL_COUNT])), dtype=dtype)
    lowered_model, feed = bnfold.fold(model, leftovers="conv").model, oracle.generate_inputs(model)
    assert "BatchNormalization" not in list_op_types(lowered_model)
    oracle.assert_close(oracle.run_model(model, feed), oracle.run_model(lowered_model, feed))


def test_lowering_supports_unknown_rank():
    g = GraphBuilder()
    model = g.model(g.info(g.bn(g.input(None, name="x"))))
    result = bnfold.fold(model, leftovers="mul-add", shapes={"x": [CHANNEL_COUNT] * 3})
    assert result.check.ok
    assert "BatchNormalization" not in list_op_types(result.model)


def test_lowering_skips_training_mode():
    model = build_model(lambda g: add_conv_batch_norm(g, training_mode=1, outputs=3)[0])
    result = bnfold.inspect(model, leftovers="conv")
    assert len(result.kept) == 1
    assert not result.respelled


def test_lowering_uses_mul_add_for_per_element_parameters():
    g = GraphBuilder(opset=8)
    model = g.model(g.BatchNormalization(g.conv(), *[g.positive(*DEFAULT_SHAPE[1:])] * 4, spatial=0))
    assert oracle.fold_and_assert_invariants(model, leftovers="conv").respelled[0].spelling == "mul-add"


@pytest.mark.parametrize(("opset", "expected_form"), [(21, "mul-add"), (22, "conv")])
def test_lowering_uses_bfloat16_conv_from_opset_22(opset, expected_form):
    model = build_model(lambda g: g.bn(g.input()), dtype=ml_dtypes.bfloat16, opset=opset)
    result = bnfold.inspect(model, leftovers="conv")
    onnx.checker.check_model(result.model, full_check=True)
    assert result.respelled[0].spelling == expected_form


def test_lowering_is_idempotent_with_dynamic_channels():
    model = build_model(lambda g: g.Tanh(g.Div(g.bn(g.input((2, "c", 4, 4))), generate_channel_scale(g))))
    lowered_model = bnfold.fold(model, verify=False, leftovers="conv").model
    assert bnfold.fold(lowered_model, verify=False, leftovers="conv").model == lowered_model


def add_quantized_batch_norm(g, gamma=(90, -50, 20, 127)):
    integers = gamma, [9] * CHANNEL_COUNT, [-20] * CHANNEL_COUNT, [70] * CHANNEL_COUNT
    parameters = [g.DequantizeLinear(np.int8(values), np.float32(0.01)) for values in integers]
    return g.BatchNormalization(g.add_qdq(g.input()), *parameters)


def test_lowering_dequantizes_parameters():
    result = oracle.assert_remaining_ops(build_model(add_quantized_batch_norm), "Conv", leftovers="conv")
    assert result.respelled[0].spelling == "conv"


def test_lowering_between_quantizers_writes_exact_int8_weights():
    output_step = 0.03
    model = build_model(lambda g: g.add_qdq(add_quantized_batch_norm(g), output_step))
    lowered_model = bnfold.fold(model, leftovers="conv").model
    onnx.checker.check_model(lowered_model, full_check=True)
    assert oracle.count_arithmetic_ops(lowered_model) == {"Conv": 1}
    assert [127, -127, 127, 127] in [values.ravel().tolist() for values in get_weights(lowered_model).values()]
    oracle.assert_quantized_outputs_close(model, lowered_model, oracle.generate_inputs(model), output_step)


@pytest.mark.parametrize(("opset", "gamma"), [(12, (1, 1, 1, 1)), (13, (0, 1, 1, 1))], ids=["opset 12", "zero scale"])
def test_lowering_between_quantizers_falls_back_to_mul_add(opset, gamma):
    model = build_model(lambda g: g.add_qdq(add_quantized_batch_norm(g, gamma)), opset=opset)
    assert bnfold.inspect(model, leftovers="conv").respelled[0].spelling == "mul-add"
