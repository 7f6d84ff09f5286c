"""Graph fragments and result accessors that several test modules of the rewriter use."""

import bnfold
from tests.builder import CHANNEL_COUNT, DEFAULT_SHAPE, to_int64

# Weight shapes for `CHANNEL_COUNT` input and output channels.
MATRIX = (CHANNEL_COUNT, CHANNEL_COUNT)
KERNEL_1X1 = (*MATRIX, 1, 1)
KERNEL_3X3 = (*MATRIX, 3, 3)

PER_CHANNEL = (CHANNEL_COUNT, 1, 1)  # Broadcasts along axis 1 of an NCHW tensor.
DYNAMIC_SHAPE = ("n", CHANNEL_COUNT, "h", "w")
FLATTENED_SIZE = CHANNEL_COUNT**3  # The feature count after Flatten of `DEFAULT_SHAPE`.
TO_CHANNELS_LAST, TO_CHANNELS_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]


def generate_channel_scale(g):
    return g.positive(*PER_CHANNEL)


def add_channel_shift(g, x):
    return g.Add(x, g.signed(*PER_CHANNEL))


def add_decomposed_batch_norm(g, x, shape=PER_CHANNEL):
    """Add a Mul and an Add whose constants have `shape`."""
    return g.Add(g.Mul(x, g.positive(*shape)), g.signed(*shape))


def add_channels_last_batch_norm(g, x):
    """Add a Mul and an Add along the last axis, as Keras exports a BatchNorm."""
    return add_decomposed_batch_norm(g, x, (CHANNEL_COUNT,))


def add_forward_batch_norm(g, shape=DEFAULT_SHAPE, **overrides):
    """Add a BatchNormalization that can only be folded forward, on a new input of `shape`."""
    return g.bn(g.add_opaque_input(shape), shape[1], **overrides)


def add_square_conv(g, size):
    """Add a Conv on a new input whose height and width are `size`."""
    return g.conv(g.input((1, CHANNEL_COUNT, size, size)))


def add_matmul(g, x):
    return g.MatMul(x, g.signed(*MATRIX))


def add_dense(g, x):
    """Add a MatMul and its bias."""
    return g.Add(add_matmul(g, x), g.signed(CHANNEL_COUNT))


def add_gemm(g, x, *bias, **attributes):
    return g.Gemm(x, g.signed(*MATRIX), *bias, **attributes)


def add_slice(g, x, start, end, axis=1):
    return g.Slice(x, to_int64(start), to_int64(end), to_int64(axis))


def add_repeated(add_node, x, count):
    """Apply `add_node` to `x` `count` times."""
    for _ in range(count):
        x = add_node(x)
    return x


def list_op_types(model):
    return [node.op_type for node in model.graph.node]


def list_codes(records):
    return [record.code for record in records]


def list_kept_codes(model, **options):
    """Return the reason code of each BatchNorm that `bnfold.inspect` would keep."""
    return list_codes(bnfold.inspect(model, **options).kept)


def get_only_kept(model, **options):
    (kept,) = bnfold.inspect(model, **options).kept
    return kept
