"""A fold into quantized weights is exact, and writes only the QDQ forms that all runtimes support."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import bnfold
from tests import oracle
from tests.builder import CHANNEL_COUNT, GraphBuilder, build_model, get_weights
from tests.rewrite.helpers import (
    FLATTENED_SIZE,
    KERNEL_1X1,
    KERNEL_3X3,
    MATRIX,
    add_forward_batch_norm,
    list_kept_codes,
    list_op_types,
)

INPUT_SCALE, WEIGHT_SCALE = np.float32(0.03), np.float32(0.01)
BIAS_SCALE = INPUT_SCALE * WEIGHT_SCALE
NEGATIVE_GAMMA = (-1, 2, 3, -4)
ZEROS = (0, 0, 0, 0)


def generate_integers(g, first_filter=None):
    integers = g.rng.integers(-100, 100, KERNEL_3X3).astype(np.int8)
    if first_filter is not None:
        integers[0] = first_filter
    return integers


def make_single_element_filter(value):
    values = np.zeros(KERNEL_3X3[1:])
    values[0, 0, 0] = value
    return values


def add_weight(g, first_filter=None, zero_point=0, is_per_channel=True, dtype=np.int8, axis=0):
    """Add a DequantizeLinear of random integers, with `first_filter` as the integers of output channel 0."""
    shape = (CHANNEL_COUNT,) if is_per_channel else ()
    integers = generate_integers(g, first_filter).view(dtype)
    return g.DequantizeLinear(integers, np.full(shape, WEIGHT_SCALE), np.full(shape, zero_point, dtype), axis=axis)


def add_uint8_weight(g):
    return add_weight(g, zero_point=128, is_per_channel=False, dtype=np.uint8)


def add_fake_quantized_weight(g, first_value=0.5, dtype=np.int8):
    values = g.signed(*KERNEL_3X3)
    values[0, 0, 0, 0] = first_value
    parameters = g.weight(np.full(CHANNEL_COUNT, WEIGHT_SCALE, g.dtype)), g.weight(np.zeros(CHANNEL_COUNT, dtype))
    return g.DequantizeLinear(g.QuantizeLinear(values, *parameters, axis=0), *parameters, axis=0)


def add_clipped_weight(g):
    integers = g.Clip(generate_integers(g), np.int8(-8), np.int8(7))
    return g.DequantizeLinear(integers, np.full(CHANNEL_COUNT, WEIGHT_SCALE), np.int8(ZEROS), axis=0)


def add_int32_bias(g):
    return g.DequantizeLinear(np.int32(ZEROS), np.full(CHANNEL_COUNT, BIAS_SCALE), np.int32(ZEROS), axis=0)


def add_layer(g, weight, *bias, gamma=(1, 2, 3, 4), beta=(0.9, 0, 0, 0)):
    """Add a Conv on a quantized input, and a BatchNormalization whose scale is `gamma` and whose shift is `beta`."""
    y = g.Conv(g.add_qdq(g.input((1, CHANNEL_COUNT, 8, 8)), INPUT_SCALE), weight, *bias)
    return g.BatchNormalization(y, *np.float32([gamma, beta, ZEROS, [1] * CHANNEL_COUNT]), epsilon=0.0)


CASES = {
    "negative gamma": lambda g: add_layer(g, add_weight(g, -127), add_int32_bias(g), gamma=NEGATIVE_GAMMA),
    "negative gamma with zero point": lambda g: add_layer(g, add_weight(g, zero_point=9), gamma=NEGATIVE_GAMMA),
    "QuantizeLinear": lambda g: add_layer(g, add_fake_quantized_weight(g), gamma=NEGATIVE_GAMMA),
    "saturating QuantizeLinear": lambda g: add_layer(g, add_fake_quantized_weight(g, 9), gamma=NEGATIVE_GAMMA),
    "Clip": lambda g: add_layer(g, add_clipped_weight(g)),
    "zero gamma": lambda g: add_layer(g, add_weight(g), add_int32_bias(g), gamma=(0, 1, 1, 1)),
    "zero filter": lambda g: add_layer(g, add_weight(g, 0), add_int32_bias(g), gamma=(9999, 1, 1, 1)),
    "zero filter with float bias": lambda g: add_layer(g, add_weight(g, 0), gamma=(9999, 1, 1, 1)),
    "small filter": lambda g: add_layer(
        g, add_weight(g, make_single_element_filter(2), is_per_channel=False), gamma=(50, 1, 1, 1)
    ),
    "per-tensor scale": lambda g: add_layer(g, add_weight(g, is_per_channel=False)),
    "uint8 with uniform gamma": lambda g: add_layer(g, add_uint8_weight(g), gamma=(3, 3, 3, 3)),
}


@pytest.mark.parametrize("name", CASES)
def test_fold_writes_portable_quantized_weights(name):
    model = build_model(CASES[name])
    folded_model = oracle.fold_and_assert_invariants(model).model
    assert "BatchNormalization" not in list_op_types(folded_model)
    oracle.assert_quantized_outputs_close(model, folded_model, oracle.generate_inputs(model), output_step=0)


def test_fold_gives_quantizer_and_dequantizer_same_parameters():
    quantizer, dequantizer = bnfold.fold(build_model(CASES["QuantizeLinear"])).model.graph.node[:2]
    assert quantizer.op_type == "QuantizeLinear"
    assert quantizer.input[1:] == dequantizer.input[1:]


def test_fold_chooses_scale_of_zero_filter_from_bias():
    def get_first_scale(**parameters):
        model = bnfold.fold(build_model(lambda g: add_layer(g, add_weight(g, 0), **parameters))).model
        return get_weights(model)[model.graph.node[0].input[1]][0]

    assert get_first_scale(gamma=(999, 1, 1, 1), beta=ZEROS) == WEIGHT_SCALE
    assert 0.9 / (get_first_scale() * INPUT_SCALE) == pytest.approx(2**16)


def make_bias_case(bias_steps, filter_norm):
    """Channel 0 has a shift of `bias_steps` bias steps. A nonzero zero point prevents rescaling of its integers."""

    def add_graph(g):
        weight = add_weight(g, make_single_element_filter(filter_norm) + 1, zero_point=1)
        return add_layer(g, weight, beta=(bias_steps * BIAS_SCALE, 0, 0, 0))

    return add_graph


def make_small_gamma_case(gamma):
    return lambda g: add_layer(g, add_weight(g), gamma=(gamma, 1, 1, 1), beta=ZEROS)


def add_weight_with_scale_shape(g, scale_shape, **attributes):
    return g.DequantizeLinear(generate_integers(g), np.full(scale_shape, WEIGHT_SCALE), **attributes)


# The reason code, a graph that folds, and a similar graph that is rejected.
GUARDS = {
    "bias overflows int32": ("overflow", make_bias_case(2**30 * 0.99, 99), make_bias_case(2**30 * 1.01, 99)),
    "bias step is large relative to bias": ("quantised", make_bias_case(2100, 1), make_bias_case(2000, 1)),
    "bias step is large relative to filter": ("quantised", make_bias_case(9.5, 32), make_bias_case(9.5, 31)),
    "new bias": ("quantised", make_bias_case(0, 1), make_bias_case(1.5, 1)),
    "scale underflows": ("quantised", make_small_gamma_case(2e-36), make_small_gamma_case(1e-36)),
    "negation of -128": (
        "quantised",
        CASES["negative gamma"],
        lambda g: add_layer(g, add_weight(g, -128), gamma=NEGATIVE_GAMMA),
    ),
    "negation of -128 from QuantizeLinear": (
        "quantised",
        CASES["QuantizeLinear"],
        lambda g: add_layer(g, add_fake_quantized_weight(g, -9), gamma=NEGATIVE_GAMMA),
    ),
    "negation across Clip": (
        "quantised",
        CASES["Clip"],
        lambda g: add_layer(g, add_clipped_weight(g), gamma=NEGATIVE_GAMMA),
    ),
    "per-channel uint8": ("quantised", CASES["uint8 with uniform gamma"], lambda g: add_layer(g, add_uint8_weight(g))),
    "per-channel with zero point": (
        "quantised",
        CASES["per-tensor scale"],
        lambda g: add_layer(g, add_weight(g, zero_point=3, is_per_channel=False)),
    ),
    "scales along input channels": (
        "quantised",
        lambda g: add_layer(g, add_weight(g, axis=0)),
        lambda g: add_layer(g, add_weight(g, axis=1)),
    ),
    "int8 bias": (
        "quantised",
        lambda g: add_layer(g, add_weight(g), add_int32_bias(g)),
        lambda g: add_layer(g, add_weight(g), g.DequantizeLinear(np.int8([1, 2, 3, 4]), WEIGHT_SCALE)),
    ),
    "node after DequantizeLinear": (
        "quantised",
        lambda g: add_layer(g, add_weight(g)),
        lambda g: add_layer(g, g.Neg(add_weight(g))),
    ),
    "wrong scale count": (
        "quantised",
        lambda g: add_layer(g, add_weight_with_scale_shape(g, CHANNEL_COUNT, axis=0)),
        lambda g: add_layer(g, add_weight_with_scale_shape(g, 3, axis=0)),
    ),
    "blocked quantization": (
        "quantised",
        lambda g: add_layer(g, add_weight_with_scale_shape(g, CHANNEL_COUNT, axis=0, block_size=0)),
        lambda g: add_layer(g, add_weight_with_scale_shape(g, (CHANNEL_COUNT, 2, 3, 3), axis=1, block_size=2)),
    ),
    "scale on input channels": (
        "quantised",
        lambda g: g.Conv(add_forward_batch_norm(g), g.signed(*KERNEL_3X3)),
        lambda g: g.Conv(add_forward_batch_norm(g), add_weight(g)),
    ),
}


@pytest.mark.parametrize("name", GUARDS)
def test_quantization_guard_rejects_only_unsupported_graph(name):
    code, add_accepted_graph, add_rejected_graph = GUARDS[name]
    assert list_kept_codes(build_model(add_accepted_graph, opset=21)) == []
    assert list_kept_codes(build_model(add_rejected_graph, opset=21)) == [code]


@pytest.mark.parametrize(("opset", "codes"), [(12, ["quantised"]), (13, [])])
def test_per_channel_scales_require_opset_13(opset, codes):
    g = GraphBuilder(opset=opset)
    weight = g.DequantizeLinear(generate_integers(g), WEIGHT_SCALE, np.int8(0))
    assert list_kept_codes(g.model(add_layer(g, weight))) == codes


@pytest.mark.parametrize(("dtype", "kept_count"), [(np.int8, 0), (np.int16, 1)])
def test_float16_fold_requires_8_bit_integers(dtype, kept_count):
    g = GraphBuilder(np.float16, opset=21)
    model = g.model(g.bn(g.Conv(g.input(), add_fake_quantized_weight(g, dtype=dtype))))
    assert len(bnfold.inspect(model).kept) == kept_count


@pytest.mark.parametrize(("gamma", "kept_count"), [(1, 0), (1e-8, 1)])
def test_bias_guard_applies_to_add_after_matmul(gamma, kept_count):
    g = GraphBuilder()
    weight = g.DequantizeLinear(np.full(MATRIX, 99, np.int8), WEIGHT_SCALE, np.int8(0))
    y = g.Add(g.MatMul(g.add_qdq(g.input((2, CHANNEL_COUNT)), INPUT_SCALE), weight), g.signed(CHANNEL_COUNT))
    model = g.model(g.bn(y, gamma=np.full(CHANNEL_COUNT, gamma, np.float32)))
    assert len(bnfold.inspect(model).kept) == kept_count


def add_float_head(g, x):
    return g.bn(g.Gemm(g.Flatten(x), g.signed(FLATTENED_SIZE, CHANNEL_COUNT)))


@pytest.mark.parametrize(
    ("add_graph", "kept_count"),
    [
        pytest.param(lambda g, x: g.add_qdq(g.Relu(add_float_head(g, x))), 1, id="Gemm before quantizer"),
        pytest.param(lambda g, x: g.add_qdq(g.conv(g.bn(x))), 1, id="forward into Conv"),
        pytest.param(lambda g, x: g.Tanh(add_float_head(g, x)), 0, id="Gemm before Tanh"),
        pytest.param(lambda g, x: g.add_qdq(g.bn(g.conv(x))), 0, id="backward into Conv"),
    ],
)
def test_fold_does_not_expose_float_weights_to_runtime_quantization(add_graph, kept_count):
    """onnxruntime rounds the float weights of a layer between two quantizers to int8."""
    model = build_model(lambda g: add_graph(g, g.add_qdq(g.input())))
    result = bnfold.fold(model)
    assert len(result.kept) == kept_count
    oracle.assert_quantized_outputs_close(model, result.model, oracle.generate_inputs(model), INPUT_SCALE)


def test_fold_preserves_quantizer_zero_point_when_dequantizer_omits_it():
    g = GraphBuilder()
    scale = g.weight(WEIGHT_SCALE)
    weight = g.DequantizeLinear(g.QuantizeLinear(g.signed(*KERNEL_1X1), scale, np.int8(0)), scale)
    oracle.fold_and_assert_invariants(g.model(g.bn(g.Conv(g.input(), weight))))


def test_keep_preserves_weight_operand_of_quantized_matmul():
    g = GraphBuilder()
    integers = g.rng.integers(-99, 99, MATRIX).astype(np.int8)
    weight = g.DequantizeLinear(integers, g.positive(CHANNEL_COUNT), np.int8(ZEROS), axis=1)
    product = g.MatMul(g.input((3, CHANNEL_COUNT)), weight, name="matmul")
    model = g.model(g.Tanh(g.Add(g.Add(product, g.signed(CHANNEL_COUNT)), g.signed(CHANNEL_COUNT))))
    folded_model = oracle.fold_and_assert_invariants(model, keep=["matmul"]).model
    assert [node.input[1] for node in folded_model.graph.node if node.name == "matmul"] == [weight]


@pytest.mark.parametrize("channel_count", [CHANNEL_COUNT, 96])
def test_fold_supports_int4_weights(channel_count):
    g = GraphBuilder(opset=21)
    integers = g.rng.integers(-7, 7, (channel_count, channel_count, 3, 3)).astype(ml_dtypes.int4)
    weight = g.DequantizeLinear(integers, g.positive(channel_count), np.zeros(channel_count, ml_dtypes.int4), axis=0)
    result = bnfold.fold(g.model(g.bn(g.Conv(g.input((1, channel_count, 3, 3)), weight), channel_count)))
    onnx.checker.check_model(result.model, full_check=True)
    assert result.folded
