"""The guards of the propagation rules that ordinary models do not reach.

Many guards share a reason code, so each case is a pair of graphs that differ in one value: one folds, and the other
is rejected. Some of these graphs cannot run, so they are only inspected.
"""

import numpy as np
import pytest
from onnx import TensorProto, helper

import bnfold
from bnfold import limits
from tests.builder import CHANNEL_COUNT, DEFAULT_SHAPE, GraphBuilder, to_int64
from tests.rewrite.helpers import (
    KERNEL_1X1,
    MATRIX,
    PER_CHANNEL,
    TO_CHANNELS_FIRST,
    add_forward_batch_norm,
    add_matmul,
    add_repeated,
    add_slice,
    add_square_conv,
    generate_channel_scale,
    list_kept_codes,
)

SHAPE_OPERAND = to_int64(*DEFAULT_SHAPE)


def build_unvalidated_model(add_graph, *arguments):
    """Return the model for `add_graph(g, *arguments)` without running shape inference on it."""
    g = GraphBuilder(opset=19)
    outputs = add_graph(g, *arguments)
    graph = g.graph(outputs) if isinstance(outputs, str) else g.graph(*outputs)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", g.opset)], ir_version=10)


def add_operand(g, values, is_constant):
    return values if is_constant else g.input(values.shape, values.dtype)


def add_average_pool(g, size, kernel=3, stride=2, **attributes):
    x = add_square_conv(g, size)
    return g.bn(g.AveragePool(x, kernel_shape=[kernel] * 2, strides=[stride] * 2, count_include_pad=1, **attributes))


def add_dilated_max_pool(g, size):
    return g.bn(g.MaxPool(add_square_conv(g, size), kernel_shape=[2, 2], dilations=[2, 2], pads=[1] * 4))


def add_end_padded_pool(g, kernel):
    return g.bn(g.AveragePool(g.conv(), kernel_shape=[kernel] * 2, pads=[0, 0, 1, 1]))


def add_max_pool_indices(g, output_count):
    outputs = g.MaxPool(g.conv(), kernel_shape=[1, 1], outputs=output_count)
    return g.bn(outputs) if output_count == 1 else [g.bn(outputs[0]), outputs[1]]


def add_resize(g, channel_count=CHANNEL_COUNT, roi="", **attributes):
    return g.bn(g.Resize(g.conv(m=channel_count), roi, "", SHAPE_OPERAND, **attributes))


def add_resize_with_roi(g, mode):
    return add_resize(g, roi=np.float32([0] * 4 + [2] * 4), coordinate_transformation_mode=mode)


def add_tf_resize(g, **attributes):
    return add_resize(g, coordinate_transformation_mode="tf_half_pixel_for_nn", **attributes)


def add_resize_to_runtime_sizes(g, channel_count):
    """Only the consumer's `channel_count` can establish that the Resize preserves the channels."""
    resized = g.Resize(add_forward_batch_norm(g), "", "", g.input((4,), np.int64))
    return g.conv(resized, c=channel_count, m=channel_count, group=channel_count)


def add_resize_and_pool(g, is_constant):
    resized = g.Resize(add_forward_batch_norm(g), "", "", add_operand(g, SHAPE_OPERAND, is_constant))
    return add_matmul(g, g.Flatten(g.GlobalAveragePool(resized)))


def add_reduce_sum(g, shift):
    parameters = {"beta": np.float32([shift] * CHANNEL_COUNT), "mean": np.zeros(CHANNEL_COUNT, np.float32)}
    return g.bn(g.ReduceSum(g.conv(), to_int64(2)), **parameters)


def add_reduce_mean(g, axis):
    return g.conv(g.ReduceMean(add_forward_batch_norm(g), to_int64(axis)), c=1 if axis == 1 else CHANNEL_COUNT)


POOLING_GUARDS = {
    "window exceeds input": ("padding", add_average_pool, 3, 2),
    "ceil_mode window exceeds input": ("padding", lambda g, size: add_average_pool(g, size, ceil_mode=1), 5, 4),
    "dilated window only in padding": ("padding", add_dilated_max_pool, 2, 1),
    "last window only in padding": ("padding", add_end_padded_pool, 2, 1),
    "SAME_UPPER with stride above kernel": (
        "padding", lambda g, auto_pad: add_average_pool(g, 9, 2, 4, auto_pad=auto_pad), "VALID", "SAME_UPPER"
    ),
    "MaxPool indices are used": ("graph-output", add_max_pool_indices, 1, 2),
    "Resize keeps aspect ratio": (
        "wrong-axis", lambda g, policy: add_resize(g, keep_aspect_ratio_policy=policy), "stretch", "not_larger"
    ),
    "Resize extrapolates": ("graph-output", add_resize_with_roi, "half_pixel", "tf_crop_and_resize"),
    "TF Resize rounds up": ("wrong-axis", lambda g, rule: add_tf_resize(g, nearest_mode=rule), "floor", "ceil"),
    "TF Resize interpolates": ("wrong-axis", lambda g, mode: add_tf_resize(g, mode=mode), "nearest", "linear"),
    "Resize interpolates channels": ("wrong-axis", add_resize, CHANNEL_COUNT, 2),
    "Resize changes consumer's channels": ("wrong-axis", add_resize_to_runtime_sizes, CHANNEL_COUNT, 3),
    "Resize sizes from graph input": ("runtime-shape", add_resize_and_pool, True, False),
    "ReduceSum accumulates shift": ("graph-output", add_reduce_sum, 0, 1),
    "ReduceMean over channels": ("wrong-axis", add_reduce_mean, 2, 1),
}  # fmt: skip


def add_sequence_item(g, is_split_constant, is_index_constant=True):
    sequence = g.SplitToSequence(add_forward_batch_norm(g), add_operand(g, to_int64(2, 2), is_split_constant), axis=1)
    return g.conv(g.SequenceAt(sequence, add_operand(g, np.int64(0), is_index_constant)), c=2)


def add_sequence_consumer(g, op_type):
    sequence = g.SplitToSequence(add_forward_batch_norm(g), axis=1)
    if op_type == "SequenceAt":
        return g.conv(g.SequenceAt(sequence, np.int64(0)), c=1)
    return g.conv(g.ConcatFromSequence(sequence, axis=1))


def add_tile_backward(g, repeat_count):
    return g.bn(g.Tile(g.conv(m=CHANNEL_COUNT // repeat_count), to_int64(1, repeat_count, 1, 1)))


def add_tile_forward(g, is_constant):
    return g.conv(g.Tile(add_forward_batch_norm(g), add_operand(g, to_int64(1, 1, 1, 1), is_constant)))


def add_slice_forward(g, start):
    return g.conv(add_slice(g, add_forward_batch_norm(g), start, 1), c=1)


def add_reshaped_conv(g, is_constant):
    return g.Reshape(g.conv(), add_operand(g, SHAPE_OPERAND, is_constant))


def add_reshape_and_gather(g, is_constant):
    return g.bn(g.Gather(add_reshaped_conv(g, is_constant), to_int64(0, 1, 2, 3), axis=1))


def add_reshape_and_concat(g, is_constant):
    return g.bn(g.Concat(*(add_reshaped_conv(g, is_constant) for _ in range(2)), axis=1), 2 * CHANNEL_COUNT)


def add_depth_to_space(g, is_uniform):
    parameters = {name: np.full_like(values, values[0]) for name, values in g.statistics().items() if is_uniform}
    return g.conv(
        g.DepthToSpace(add_forward_batch_norm(g, (1, CHANNEL_COUNT, "h", "w"), **parameters), blocksize=2), c=1
    )


def add_concat_with_input(g, axis):
    shape = list(DEFAULT_SHAPE)
    shape[axis] = 2**21
    x = g.Concat(add_forward_batch_norm(g), g.input(shape), axis=axis)
    return g.Conv(x, g.ConstantOfShape(to_int64(1, CHANNEL_COUNT + (2**21 if axis == 1 else 0), 1, 1)))


LAYOUT_GUARDS = {
    "split from graph input": ("runtime-shape", add_sequence_item, True, False),
    "index from graph input": ("runtime-shape", lambda g, flag: add_sequence_item(g, True, flag), True, False),
    "sequence consumer without rule": ("no-layer", add_sequence_consumer, "SequenceAt", "ConcatFromSequence"),
    "Tile duplicates channels": ("wrong-axis", add_tile_backward, 1, 2),
    "Tile repeats from graph input": ("runtime-shape", add_tile_forward, True, False),
    "Expand duplicates channels": (
        "wrong-axis", lambda g, count: g.bn(g.Expand(g.conv(m=count), SHAPE_OPERAND)), CHANNEL_COUNT, 1
    ),
    "empty Slice": ("wrong-axis", add_slice_forward, 0, 3),
    "Slice with wrong channel count": ("wrong-axis", lambda g, count: g.bn(add_slice(g, g.conv(), 0, 3), count), 3, 4),
    "Gather of unknown shape": ("runtime-shape", add_reshape_and_gather, True, False),
    "Concat of unknown shapes": ("runtime-shape", add_reshape_and_concat, True, False),
    "Concat with wrong channel count": (
        "wrong-axis", lambda g, count: g.bn(g.Concat(g.conv(), g.conv(), axis=1), count), 8, 4
    ),
    "Concat along spatial axis": ("wrong-axis", add_concat_with_input, 1, 2),
    "DepthToSpace merges channels": ("wrong-axis", add_depth_to_space, True, False),
}  # fmt: skip


def add_lstm(g, x, *operands):
    return g.LSTM(x, g.signed(1, 12, CHANNEL_COUNT), g.signed(1, 12, 3), *operands, hidden_size=3)


def add_features_last(g, feature_count=CHANNEL_COUNT):
    return g.Transpose(add_forward_batch_norm(g, (1, feature_count, 1)), perm=[0, 2, 1])


def add_batch_norm_after(g, op_type):
    if op_type == "LSTM":
        y = add_lstm(g, g.input((1, 1, CHANNEL_COUNT)))
    else:
        y = g.MatMul(g.input((1, 1, 1, CHANNEL_COUNT)), g.signed(CHANNEL_COUNT, 3))
    return g.bn(g.Transpose(y, perm=TO_CHANNELS_FIRST), 3)


def add_lstm_operand(g, operand_name):
    if operand_name == "X":
        return add_lstm(g, add_features_last(g))
    return add_lstm(g, g.input((1, 1, CHANNEL_COUNT)), "", "", add_features_last(g, 3))


def add_transposed_lstm_input(g, perm):
    return add_lstm(g, g.Transpose(add_forward_batch_norm(g, (1, *MATRIX)), perm=perm))


def add_conv_with_bias(g, bias_size):
    return g.bn(g.Conv(g.input(), g.signed(*KERNEL_1X1), g.signed(bias_size)))


def add_matmul_with_weight(g, shape):
    return g.bn(g.Transpose(g.MatMul(g.input((CHANNEL_COUNT, *MATRIX)), g.signed(*shape)), perm=[0, 2, 1]))


def add_conv_operand(g, operand_name):
    y = add_forward_batch_norm(g)
    return g.conv(y) if operand_name == "X" else g.Conv(g.input(), y)


def add_transposed_mul(g, perm):
    """With a scale only, the BatchNorm needs no Add."""
    zeros = np.zeros(CHANNEL_COUNT, np.float32)
    return g.bn(g.Transpose(g.Mul(g.add_opaque_input(), generate_channel_scale(g)), perm=perm), beta=zeros, mean=zeros)


def add_mul_before_relu(g, shape):
    """The constant is negative, so the Mul cannot cross the Relu and fold into the BatchNorm instead."""
    zeros = np.zeros(CHANNEL_COUNT, np.float32)
    y = g.Relu(g.Mul(g.add_opaque_input(), -g.positive(*shape)))
    return g.Tanh(g.bn(y, beta=zeros, mean=zeros))


LAYER_GUARDS = {
    "Dropout in training mode": (
        "training-mode", lambda g, is_training: g.bn(g.Dropout(g.conv(), 0.5, np.array(is_training))), False, True
    ),
    "Cast to integer": (
        "graph-output", lambda g, to: g.bn(g.Cast(g.Cast(g.conv(), to=to), to=TensorProto.FLOAT)),
        TensorProto.FLOAT, TensorProto.INT32,
    ),
    "LSTM output": ("graph-output", add_batch_norm_after, "MatMul", "LSTM"),
    "LSTM initial state": ("no-layer", add_lstm_operand, "X", "initial_h"),
    "LSTM batch axis": ("wrong-axis", add_transposed_lstm_input, [0, 2, 1], [0, 1, 2]),
    "LSTM bias size": ("wrong-axis", lambda g, size: add_lstm(g, add_features_last(g), g.signed(1, size)), 24, 5),
    "Conv bias size": ("wrong-axis", add_conv_with_bias, CHANNEL_COUNT, 3),
    "Conv weight operand": ("runtime-weights", add_conv_operand, "X", "W"),
    "batched MatMul weight": ("wrong-axis", add_matmul_with_weight, MATRIX, (CHANNEL_COUNT, *MATRIX)),
    "Mul along other axis": ("wrong-axis", add_transposed_mul, [0, 1, 3, 2], [0, 2, 1, 3]),
    "Mul by scalar": ("no-layer", add_mul_before_relu, PER_CHANNEL, ()),
    "gamma size": ("invalid-parameters", lambda g, size: g.bn(g.conv(), gamma=g.positive(size)), CHANNEL_COUNT, 3),
}  # fmt: skip


def add_zeros(g, *shape):
    return g.ConstantOfShape(to_int64(*shape))


def add_tiled_channels(g, channel_count):
    tiled = g.Tile(add_forward_batch_norm(g), to_int64(1, channel_count // CHANNEL_COUNT, 1, 1))
    return g.Conv(tiled, add_zeros(g, 1, channel_count, 1, 1))


def add_flattened_channels(g, feature_count):
    flattened = g.Flatten(add_forward_batch_norm(g, (1, CHANNEL_COUNT, feature_count // CHANNEL_COUNT)))
    return g.MatMul(flattened, add_zeros(g, feature_count, 1))


def add_wide_batch_norm(g, channel_count):
    y = g.Conv(g.input((1, 1, 1, 1)), add_zeros(g, channel_count, 1, 1, 1))
    return g.BatchNormalization(y, *[add_zeros(g, channel_count)] * 4)


def add_consumers(g, consumer_count):
    y = g.conv()
    return [g.Tanh(g.bn(y)), *(g.conv(y) for _ in range(consumer_count - 1))]


LIMIT_GUARDS = {
    "channels after Tile": ("too-large", add_tiled_channels, limits.MAX_CHANNELS, limits.MAX_CHANNELS + 4),
    "channels after Flatten": ("too-large", add_flattened_channels, limits.MAX_CHANNELS, limits.MAX_CHANNELS + 4),
    "BatchNorm channels": ("too-large", add_wide_batch_norm, limits.MAX_CHANNELS, limits.MAX_CHANNELS + 1),
    "consumer count": ("too-far", add_consumers, 64, 65),
    "sum count": ("too-far", lambda g, count: g.conv(add_repeated(g.Sum, add_forward_batch_norm(g), count)), 64, 65),
}

# The reason code, a function of `(g, value)` that adds the graph, a value that folds, and one that is rejected.
GUARDS = POOLING_GUARDS | LAYOUT_GUARDS | LAYER_GUARDS | LIMIT_GUARDS


@pytest.mark.parametrize("name", GUARDS)
def test_guard_rejects_fold(name):
    code, add_graph, _, rejected_value = GUARDS[name]
    assert list_kept_codes(build_unvalidated_model(add_graph, rejected_value)) == [code]


@pytest.mark.parametrize("name", GUARDS)
def test_guard_accepts_control_graph(name):
    _, add_graph, accepted_value, _ = GUARDS[name]
    result = bnfold.inspect(build_unvalidated_model(add_graph, accepted_value))
    assert not result.kept
    assert result.folded


def test_bias_size_guard_accepts_zeros_of_any_shape():
    zeros = np.zeros((CHANNEL_COUNT, 2), np.float32)
    model = build_unvalidated_model(lambda g: g.bn(g.Conv(g.input(), g.signed(*KERNEL_1X1), zeros)))
    assert bnfold.inspect(model).model.graph.initializer[1].dims == [CHANNEL_COUNT]
