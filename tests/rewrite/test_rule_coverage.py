"""Every fold that a propagation rule allows must pass the equivalence check.

A new rule needs an entry in `CASES`: a function that applies the operator to `x`, of shape (4, 4, 4, 4), and returns a
rank-4 tensor with 4 channels. It wraps each non-data operand in `operand(...)`, and the tests then make each of those
operands in turn depend on a model input.
"""

import numpy as np
import pytest
from onnx import TensorProto, helper

import bnfold
from bnfold.rewrite.propagation.rules.registry import RULES
from tests.builder import CHANNEL_COUNT, DEFAULT_SHAPE, GraphBuilder, to_int64
from tests.rewrite.helpers import (
    FLATTENED_SIZE,
    KERNEL_1X1,
    MATRIX,
    TO_CHANNELS_FIRST,
    TO_CHANNELS_LAST,
    generate_channel_scale,
)

OPSETS = {"DeformConv": 19, "GroupNormalization": 21, "Resize:tf": 11, "Upsample": 9}
PADS = to_int64(0, 0, 1, 0, 0, 0, 0, 1)
SCALES = np.float32([1, 1, 2, 2])


def build_recurrent_case(op_type, gate_count):
    def apply(g, x, operand):
        steps = g.Reshape(g.Transpose(x, perm=TO_CHANNELS_LAST), to_int64(16, 4, CHANNEL_COUNT))
        weight, recurrence = (g.signed(1, gate_count * CHANNEL_COUNT, CHANNEL_COUNT) for _ in range(2))
        parameters = operand(weight), operand(recurrence), operand(g.signed(1, 2 * gate_count * CHANNEL_COUNT))
        return g.Reshape(getattr(g, op_type)(steps, *parameters, hidden_size=CHANNEL_COUNT), to_int64(*DEFAULT_SHAPE))

    return apply


def build_reduction_case(op_type):
    return lambda g, x, operand: getattr(g, op_type)(x, operand(to_int64(2)))


def build_arithmetic_case(op_type):
    return lambda g, x, operand: getattr(g, op_type)(x, operand(generate_channel_scale(g)))


def build_unary_case(op_type, **attributes):
    return lambda g, x, operand: getattr(g, op_type)(x, **attributes)


def apply_gemm(g, x, operand):
    rows = g.Gemm(
        g.Flatten(x), operand(g.signed(CHANNEL_COUNT, FLATTENED_SIZE)), operand(g.signed(CHANNEL_COUNT)), transB=1
    )
    return g.Unsqueeze(rows, to_int64(2, 3))


def apply_matmul(g, x, operand):
    product = g.MatMul(g.Transpose(x, perm=TO_CHANNELS_LAST), operand(g.signed(*MATRIX)))
    return g.Transpose(product, perm=TO_CHANNELS_FIRST)


def build_normalization_case(op_type, shape=(CHANNEL_COUNT,), **attributes):
    return lambda g, x, operand: getattr(g, op_type)(
        x, operand(g.positive(*shape)), operand(g.signed(*shape)), **attributes
    )


def apply_deform_conv(g, x, operand):
    offsets, mask = operand(g.signed(4, 8, 3, 3)), operand(g.positive(4, 4, 3, 3))
    return g.DeformConv(
        x, operand(g.signed(CHANNEL_COUNT, 2, 2, 2)), offsets, operand(g.signed(CHANNEL_COUNT)), mask, group=2
    )


def apply_embedding(g, x, operand):
    rows = g.Gather(operand(g.signed(*MATRIX)), g.ArgMax(x, axis=1, keepdims=0))
    return g.Transpose(rows, perm=TO_CHANNELS_FIRST)


def apply_sequence_at(g, x, operand):
    return g.SequenceAt(g.SplitToSequence(x, operand(to_int64(2, 2)), axis=2), operand(np.int64(1)))


def apply_infinite_padding(g, x, operand):
    return g.MaxPool(g.Pad(x, operand(PADS), operand(np.float32(-np.inf))), kernel_shape=[2, 2])


CASES = {
    "Add": build_arithmetic_case("Add"),
    "AveragePool": build_unary_case("AveragePool", kernel_shape=[2, 2]),
    "BatchNormalization": lambda g, x, operand: g.BatchNormalization(x, *map(operand, g.statistics().values())),
    "Cast": build_unary_case("Cast", to=TensorProto.FLOAT),
    "Concat": lambda g, x, operand: g.Concat(x, x, axis=2),
    "Conv": lambda g, x, operand: g.Conv(x, operand(g.signed(*KERNEL_1X1)), operand(g.signed(CHANNEL_COUNT))),
    "ConvTranspose": lambda g, x, operand: g.ConvTranspose(
        x, operand(g.signed(*MATRIX, 2, 2)), operand(g.signed(CHANNEL_COUNT))
    ),
    "DeformConv": apply_deform_conv,
    "DepthToSpace": lambda g, x, operand: g.DepthToSpace(g.Concat(x, x, x, x, axis=1), blocksize=2),
    "Div": build_arithmetic_case("Div"),
    "Dropout": lambda g, x, operand: g.Dropout(x, operand(np.float32(0.5)), operand(np.False_)),
    "Expand": lambda g, x, operand: g.Expand(g.GlobalAveragePool(x), operand(to_int64(1, 1, 2, 2))),
    "Flatten": lambda g, x, operand: g.Reshape(g.Flatten(x), to_int64(*DEFAULT_SHAPE)),
    "Gather": lambda g, x, operand: g.Gather(x, operand(to_int64(3, 0, 0)), axis=2),
    "Gather:batch": lambda g, x, operand: g.ReduceMean(
        g.Gather(x, operand(to_int64([1], [2]))), to_int64(1), keepdims=0
    ),
    "Gather:channels": lambda g, x, operand: g.Gather(x, operand(to_int64(3, 0, 1, 2)), axis=1),
    "Gather:embedding": apply_embedding,
    "Gather:scalar": lambda g, x, operand: g.Unsqueeze(g.Gather(x, operand(np.int64(1)), axis=-1), to_int64(3)),
    "Gemm": apply_gemm,
    "GlobalAveragePool": build_unary_case("GlobalAveragePool"),
    "GlobalMaxPool": build_unary_case("GlobalMaxPool"),
    "GroupNormalization": build_normalization_case("GroupNormalization", num_groups=2),
    "GRU": build_recurrent_case("GRU", 3),
    "Identity": build_unary_case("Identity"),
    "InstanceNormalization": build_normalization_case("InstanceNormalization"),
    "LayerNormalization": build_normalization_case("LayerNormalization", DEFAULT_SHAPE[1:], axis=1),
    "LeakyRelu": build_unary_case("LeakyRelu"),
    "LSTM": build_recurrent_case("LSTM", 4),
    "MatMul": apply_matmul,
    "MaxPool": build_unary_case("MaxPool", kernel_shape=[2, 2]),
    "MaxPool:indices": lambda g, x, operand: g.MaxPool(x, kernel_shape=[2, 2], outputs=2)[0],
    "Mul": build_arithmetic_case("Mul"),
    "Neg": build_unary_case("Neg"),
    "Pad": lambda g, x, operand: g.Pad(x, operand(PADS), operand(np.float32(0))),
    "Pad:infinite": apply_infinite_padding,
    "Pad:reflect": lambda g, x, operand: g.Pad(x, operand(PADS), operand(np.float32(1)), mode="reflect"),
    "Pad:axes": lambda g, x, operand: g.Pad(x, operand(to_int64(1, 1)), "", operand(to_int64(2)), mode="edge"),
    "PRelu": build_arithmetic_case("PRelu"),
    "ReduceMax": build_reduction_case("ReduceMax"),
    "ReduceMean": build_reduction_case("ReduceMean"),
    "ReduceMin": build_reduction_case("ReduceMin"),
    "ReduceSum": build_reduction_case("ReduceSum"),
    "Relu": build_unary_case("Relu"),
    "Reshape": lambda g, x, operand: g.Reshape(x, operand(to_int64(4, CHANNEL_COUNT, 2, 8))),
    "Resize": lambda g, x, operand: g.Resize(x, "", operand(SCALES), mode="linear"),
    "Resize:sizes": lambda g, x, operand: g.Resize(x, "", "", operand(to_int64(7, 5)), axes=[2, 3], mode="cubic"),
    "Resize:tf": lambda g, x, operand: g.Resize(
        x, np.float32([]), operand(SCALES), coordinate_transformation_mode="tf_half_pixel_for_nn"
    ),
    "RNN": build_recurrent_case("RNN", 1),
    "SequenceAt": apply_sequence_at,
    "Slice": lambda g, x, operand: g.Slice(x, *(operand(to_int64(value)) for value in (1, 4, 2, 2))),
    "SpaceToDepth": lambda g, x, operand: g.Split(g.SpaceToDepth(x, blocksize=2), axis=1, outputs=4, num_outputs=4)[0],
    "Split": lambda g, x, operand: g.Concat(*g.Split(x, operand(to_int64(1, 3)), axis=2, outputs=2)[::-1], axis=2),
    "SplitToSequence": apply_sequence_at,
    "Squeeze": lambda g, x, operand: g.Squeeze(g.Unsqueeze(x, to_int64(0)), operand(to_int64(0))),
    "Sub": build_arithmetic_case("Sub"),
    "Tile": lambda g, x, operand: g.Tile(x, operand(to_int64(1, 1, 2, 1))),
    "Transpose": build_unary_case("Transpose", perm=[0, 1, 3, 2]),
    "Unsqueeze": lambda g, x, operand: g.Squeeze(g.Unsqueeze(x, operand(to_int64(0))), to_int64(0)),
    "Upsample": lambda g, x, operand: g.Upsample(x, operand(SCALES)),
}


class OperandFactory:
    """Returns constants, except that operand number `computed_index` gets the same value from a model input."""

    def __init__(self, g, computed_index):
        self.g, self.computed_index, self.count = g, computed_index, 0

    def __call__(self, values):
        g, self.count = self.g, self.count + 1
        if self.count - 1 != self.computed_index:
            return values
        is_nan = g.IsNaN(g.input(()))
        if values.dtype == bool:
            return g.Or(values, is_nan)
        return g.Add(values, g.Cast(is_nan, to=helper.np_dtype_to_tensor_dtype(values.dtype)))


def build_rule_model(name, direction, is_uniform, computed_index):
    """Return the model and its operand count. A uniform BatchNorm has the same parameters in every channel."""
    g = GraphBuilder(opset=OPSETS.get(name, 18))
    operand = OperandFactory(g, computed_index)
    parameters = {key: np.full_like(values, values[0]) for key, values in g.statistics().items() if is_uniform}
    if direction == "backward":
        output = g.bn(CASES[name](g, g.conv(), operand), **parameters)
    elif direction == "forward":
        output = g.conv(CASES[name](g, g.bn(g.add_opaque_input(), **parameters), operand))
    else:
        weight = g.signed(*KERNEL_1X1) * np.float32([1, 8, 1 / 8, 2]).reshape(-1, 1, 1, 1)
        output = g.conv(CASES[name](g, g.Relu(g.Conv(g.input(), weight)), operand))
    return g.model(g.info(output, [None] * 4)), operand.count


def test_every_rule_has_case():
    assert {name.partition(":")[0] for name in CASES} >= RULES.keys()


@pytest.mark.parametrize("name", CASES)
def test_rule_result_passes_check(name):
    changed_count, failures = 0, []
    variants = [("backward", False), ("backward", True), ("forward", False), ("forward", True), ("balance", False)]
    for direction, is_uniform in variants:
        _, operand_count = build_rule_model(name, direction, is_uniform, None)
        for computed_index in None, *range(operand_count):
            model, _ = build_rule_model(name, direction, is_uniform, computed_index)
            result = bnfold.fold(model, verify=False, balance="all" if direction == "balance" else "off")
            changed_count += result.model.graph != model.graph
            check = bnfold.check(model, result.model)
            if not check.ok:
                failures.append((direction, is_uniform, computed_index, check.reason[:80]))
    assert not failures
    assert changed_count, "the case must allow at least one fold"
