"""Valid but rare uses of the ONNX schemas fold correctly, or are kept."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import bnfold
from tests import oracle
from tests.builder import CHANNEL_COUNT, GraphBuilder, build_model, get_weights, to_int64
from tests.rewrite.helpers import KERNEL_1X1, KERNEL_3X3, generate_channel_scale, list_codes, list_kept_codes


def assert_unverified_fold_preserves_output(model):
    result, inputs = bnfold.fold(model, verify=False), oracle.generate_inputs(model)
    (expected,), (actual,) = oracle.run_model(model, inputs), oracle.run_model(result.model, inputs)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-6 * np.abs(expected).max())
    return result


@pytest.mark.parametrize("is_split_constant", [True, False])
def test_fold_keeps_batch_norm_after_scalar_split_without_keepdims(is_split_constant):
    g = GraphBuilder()
    x = g.input()
    split = np.int64(1) if is_split_constant else g.Cast(g.ReduceMax(g.Sign(x), keepdims=0), to=TensorProto.INT64)
    item = g.SequenceAt(g.SplitToSequence(g.conv(x), split, keepdims=0), np.int64(1))
    assert assert_unverified_fold_preserves_output(g.model(g.info(g.bn(item)))).kept


@pytest.mark.parametrize("end", [2**31 - 1, 2**63 - 1])
def test_fold_keeps_batch_norm_after_reverse_slice_with_unbounded_end(end):
    g = GraphBuilder()
    reversed_channels = g.Slice(g.conv(), to_int64(-1), g.Identity(to_int64(end)), to_int64(1), to_int64(-1))
    result = assert_unverified_fold_preserves_output(g.model(g.info(g.bn(reversed_channels))))
    assert list_codes(result.kept) == ["runtime-shape"]


def add_mixed_precision_batch_norm(g, x, float16_parameters):
    parameters = g.statistics()
    return g.bn(x, **parameters | {name: parameters[name].astype(np.float16) for name in float16_parameters})


@pytest.mark.parametrize("float16_parameters", [("gamma", "beta"), ("mean", "var"), ("gamma", "beta", "mean", "var")])
@pytest.mark.parametrize("op_type", ["Mul", "Add"])
@pytest.mark.parametrize("direction", ["backward", "forward"])
def test_batch_norm_widens_float16_parameters_when_it_absorbs(direction, op_type, float16_parameters):
    g = GraphBuilder()
    apply_operator, constant = getattr(g, op_type), generate_channel_scale(g)
    if direction == "backward":
        y = apply_operator(add_mixed_precision_batch_norm(g, g.add_opaque_input(), float16_parameters), constant)
    else:
        y = add_mixed_precision_batch_norm(g, apply_operator(g.add_opaque_input(), constant), float16_parameters)
    model = g.model(y)
    folded_model = assert_unverified_fold_preserves_output(model).model
    assert {weight.dtype.name for weight in get_weights(folded_model).values()} == {"float32"}
    oracle.assert_remaining_ops(model, "BN")


def add_quantized_pair(g, quantize_attributes, dequantize_attributes):
    scale = np.full(CHANNEL_COUNT, 0.02, np.float32)
    weight = g.signed(*KERNEL_3X3)
    integers = g.QuantizeLinear(weight, scale, axis=0, output_dtype=TensorProto.INT8, **quantize_attributes)
    return g.bn(g.Conv(g.input(), g.DequantizeLinear(integers, scale, axis=0, **dequantize_attributes)))


@pytest.mark.parametrize(
    ("quantize_attributes", "dequantize_attributes"),
    [
        ({"block_size": 0}, {"block_size": 0}),
        ({"precision": TensorProto.FLOAT}, {}),
        ({}, {"output_dtype": TensorProto.FLOAT}),
    ],
)
def test_fold_accepts_explicit_quantization_attributes(quantize_attributes, dequantize_attributes):
    model = build_model(lambda g: add_quantized_pair(g, quantize_attributes, dequantize_attributes), opset=23)
    oracle.assert_remaining_ops(model, "Conv")


@pytest.mark.parametrize("scale_shape", [(), (CHANNEL_COUNT,)])
@pytest.mark.parametrize("is_fake_quantized", [False, True])
def test_fold_keeps_microsoft_domain_of_quantized_weight(is_fake_quantized, scale_shape):
    g = GraphBuilder(opset=11)  # The standard DequantizeLinear has no axis before opset 13.
    parameters = g.weight(np.full(scale_shape, 0.02, np.float32)), g.weight(np.zeros(scale_shape, np.int8))
    integers = (40 * g.signed(*KERNEL_3X3)).astype(np.int8)
    if is_fake_quantized:
        integers = g.QuantizeLinear(g.signed(*KERNEL_3X3), *parameters, axis=0, domain="com.microsoft")
    weight = g.DequantizeLinear(integers, *parameters, axis=0, domain="com.microsoft")
    y = g.bn(g.Conv(g.input(), weight), gamma=np.float32([1, -1, 2, 1]))
    result = oracle.assert_remaining_ops(g.model(g.info(y, [None] * 4), domains=["com.microsoft"]), "Conv")
    assert {node.domain for node in result.model.graph.node[:-1]} == {"com.microsoft"}


def test_fold_keeps_batch_norm_after_quantization_in_lower_precision():
    model = build_model(lambda g: add_quantized_pair(g, {"precision": TensorProto.FLOAT16}, {}), opset=23)
    assert list_kept_codes(model) == ["quantised"]


def test_fold_keeps_batch_norm_after_dequantization_to_another_type():
    g = GraphBuilder(opset=23)
    weight = g.DequantizeLinear(np.ones(KERNEL_1X1, np.int8), np.float16(0.1), output_dtype=TensorProto.FLOAT)
    assert list_kept_codes(g.model(g.bn(g.Conv(g.input(), weight)))) == ["quantised"]


def add_sharding_specs(nodes):
    """One spec for each tensor of each node, whose device is the tensor's index in that node."""
    for node in nodes:
        configuration = node.device_configurations.add(configuration_id="devices")
        for index, name in enumerate([*node.input, *node.output]):
            configuration.sharding_spec.add(tensor_name=name, device=[index])


def get_sharding_specs(node):
    return {spec.device[0]: spec.tensor_name for spec in node.device_configurations[0].sharding_spec}


@pytest.mark.parametrize("is_in_function", [False, True])
def test_fold_renames_tensors_in_sharding_specs(is_in_function):
    g = GraphBuilder()
    model = g.model(g.bn(g.Transpose(g.conv(), perm=[0, 1, 3, 2])))
    add_sharding_specs(model.graph.node)
    if is_in_function:
        graph = model.graph
        inputs, outputs = [entry.name for entry in (*graph.input, *graph.initializer)], [graph.output[0].name]
        model.functions.append(helper.make_function("local", "Block", inputs, outputs, graph.node, model.opset_import))
        model.opset_import.add(domain="local", version=1)
        del graph.node[:]
        graph.node.append(helper.make_node("Block", inputs, outputs, domain="local"))
    nodes = bnfold.inspect(model).model.graph.node
    assert [node.op_type for node in nodes] == ["Conv", "Transpose"]
    for node in nodes:
        assert get_sharding_specs(node) == dict(enumerate([*node.input, *node.output]))


def test_fold_removes_sharding_specs_of_removed_operands():
    g = GraphBuilder()
    x = g.input()
    model = g.model(g.Sum(g.conv(x, 3), g.conv(x), g.add_opaque_input()))
    add_sharding_specs(model.graph.node)
    result = bnfold.inspect(model)
    assert result.merged
    for node in result.model.graph.node:
        assert sorted(get_sharding_specs(node).values()) == sorted([*node.input, *node.output])
    onnx.checker.check_model(result.model)
