"""Seeded random graphs with many fan-outs and sums, zero and negative scales, and equal dimensions.

The graph of a seed depends on the order of the calls to `choose`, and regression tests refer to graphs by seed. So
the seeds from `FIRST_EXTENDED_SEED` on have the blocks that require opset 21 or another domain.
"""

import functools

import numpy as np
import onnx
from onnx import numpy_helper

from tests import oracle
from tests.builder import CHANNEL_COUNT, DEFAULT_SHAPE, GraphBuilder, to_int64

FIRST_EXTENDED_SEED = 100_000
OUTPUT_STEP = 0.05  # The scale of the output quantizer in `build_quantized_graph`.
MATRIX_SHAPE = (CHANNEL_COUNT, CHANNEL_COUNT)
ONES = [1] * CHANNEL_COUNT
TO_CHANNELS_LAST, TO_CHANNELS_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]


def _add_nothing(x):
    return x


class _Generator:
    """A graph builder, and a separate random stream for the structural choices."""

    def __init__(self, seed, **builder_options):
        self.g = GraphBuilder(seed=seed, **builder_options)
        self.rng = np.random.default_rng(seed)

    def choose(self, *choices):
        """Return one of `choices`. A choice that is repeated is more probable."""
        return choices[self.rng.integers(len(choices))]


class _BlockGenerator(_Generator):
    """Each `add_*` method takes tensors of `DEFAULT_SHAPE`, adds a random block, and returns a tensor of that shape."""

    def generate_scale(self):
        factors = self.choose(*[ONES] * 4, [1, -1, 1, -1], [1, 1, 0, 1], [1, 1e-6, 1, 1])
        return self.g.positive(CHANNEL_COUNT) * np.array(factors, self.g.dtype)

    def reshape_for_broadcast(self, vector):
        """Return `vector` so that it broadcasts along the channel axis, along the last axis, or as a scalar."""
        per_channel = vector.reshape(CHANNEL_COUNT, 1, 1)
        return self.choose(per_channel, per_channel[None], per_channel, vector, vector[0])

    def add_conv(self, x):
        kernel = self.choose(1, 1, 3, [1, 3])
        return self.g.conv(x, kernel, bias=self.choose(True, False), group=self.choose(1, 1, 2, CHANNEL_COUNT))

    def add_batch_norm(self, x):
        return self.g.bn(x, gamma=self.generate_scale())

    def add_split_and_concat(self, x, y):
        g, choose = self.g, self.choose
        axis = choose(1, 1, -3, 2)
        if choose(True, False):
            head, tail = g.Split(x, to_int64(1, CHANNEL_COUNT - 1), axis=axis, outputs=2)
            rejoined = choose(self.add_batch_norm, g.Neg)(g.Concat(head, tail, axis=axis))
            return g.Concat(*choose((tail, head), (rejoined,)), axis=axis)
        head = g.Slice(x, to_int64(0), to_int64(1), to_int64(axis))
        tail = g.Slice(y, to_int64(1), to_int64(99), to_int64(axis))
        return g.Concat(*choose((head, tail), (tail, head)), axis=axis)

    def add_pool(self, x):
        window = {"kernel_shape": [3, 3], "pads": [1] * 4}
        if self.choose(True, False):
            return self.g.MaxPool(x, **window)
        return self.g.AveragePool(x, count_include_pad=self.choose(0, 1), **window)

    def add_gemm(self, x):
        g, choose = self.g, self.choose
        attributes = {"transB": choose(0, 1), "alpha": choose(1.0, 0.5), "beta": choose(1.0, 2.0)}
        y = g.Gemm(g.Flatten(x, axis=3), g.signed(*MATRIX_SHAPE), g.signed(CHANNEL_COUNT), **attributes)
        return g.Reshape(choose(_add_nothing, self.add_batch_norm)(y), to_int64(*DEFAULT_SHAPE))

    def add_matmul(self, x):
        return self.g.MatMul(x, self.g.signed(*MATRIX_SHAPE))

    def add_bias(self, x):
        return self.g.Add(x, self.g.signed(CHANNEL_COUNT))

    def add_pad_and_conv(self, x):
        padded = self.g.Pad(x, to_int64(0, 0, 1, 1, 0, 0, 1, 1), mode=self.choose("constant", "edge"))
        return self.g.conv(self.choose(_add_nothing, self.add_batch_norm)(padded), 3, pads=[0] * 4)

    def add_branches(self, x):
        g, choose = self.g, self.choose
        branches = [
            choose(_add_nothing, self.add_batch_norm)(choose(self.add_conv, self.add_conv, _add_nothing)(x))
            for _ in range(choose(2, 3))
        ]
        return functools.reduce(lambda total, branch: choose(g.Add, g.Add, g.Sub)(total, branch), branches)

    def add_channels_last_branches(self, x):
        g, choose = self.g, self.choose

        def add_branch(add_layer):
            y = add_layer(g.Transpose(x, perm=TO_CHANNELS_FIRST))
            y = g.Transpose(y, perm=choose(TO_CHANNELS_LAST, TO_CHANNELS_LAST, [0, 3, 2, 1]))
            return self.add_bias(g.Mul(y, self.generate_scale()))

        return g.Add(add_branch(self.add_conv), add_branch(choose(self.add_conv, self.add_batch_norm)))

    def add_matmul_branches(self, x):
        branches = [self.choose(self.g.Identity, self.add_bias)(self.add_matmul(x)) for _ in range(2)]
        return self.g.Sum(*branches, *self.choose([], [x]))

    def add_gather(self, x):
        g, choose = self.g, self.choose
        axis = choose(1, 1, 2, 0, -1)
        indices = choose(to_int64(3, 0, 2, 1), to_int64(0, 0, -1, 2), to_int64([3, 0], [2, 1]))
        y = g.Gather(x, indices, axis=axis)
        if indices.ndim == 1:
            y = choose(g.Identity, self.add_batch_norm)(y)
        return g.Reshape(y, to_int64(*DEFAULT_SHAPE))

    def add_tile_and_expand(self, x):
        g, axis = self.g, self.choose(1, 2)
        first_two, first = (g.Slice(x, to_int64(0), to_int64(end), to_int64(axis)) for end in (2, 1))
        repeats = [2 if index == axis else 1 for index in range(4)]
        return g.Add(g.Tile(first_two, to_int64(*repeats)), g.Expand(first, to_int64(*DEFAULT_SHAPE)))

    def add_sequence(self, x):
        g, axis = self.g, self.choose(1, 1, 2)
        sequence = g.SplitToSequence(x, self.choose(to_int64(1, 3), np.int64(3)), axis=axis)
        return g.Concat(*(g.SequenceAt(sequence, np.int64(index)) for index in (-1, 0)), axis=axis)

    def add_recurrent_layer(self, x):
        g = self.g
        add_layer, gate_count = self.choose((g.LSTM, 4), (g.GRU, 3), (g.RNN, 1))
        row_count = gate_count * CHANNEL_COUNT
        steps = g.Reshape(
            g.Transpose(x, perm=TO_CHANNELS_LAST), to_int64(CHANNEL_COUNT, CHANNEL_COUNT**2, CHANNEL_COUNT)
        )
        weight, recurrence = (g.signed(1, row_count, CHANNEL_COUNT) for _ in range(2))
        bias = self.choose([], [g.signed(1, 2 * row_count)])
        y = add_layer(steps, weight, recurrence, *bias, hidden_size=CHANNEL_COUNT)
        return g.Reshape(y, to_int64(*DEFAULT_SHAPE))

    def add_channel_shuffle(self, x):
        groups = self.g.Reshape(x, to_int64(CHANNEL_COUNT, 2, 2, CHANNEL_COUNT, CHANNEL_COUNT))
        return self.g.Reshape(self.g.Transpose(groups, perm=[0, 2, 1, 3, 4]), to_int64(*DEFAULT_SHAPE))

    def list_unary_blocks(self):
        g, choose, broadcast = self.g, self.choose, self.reshape_for_broadcast
        return [
            self.add_channels_last_branches,
            self.add_matmul_branches,
            self.add_gather,
            choose(self.add_tile_and_expand, self.add_sequence),
            self.add_recurrent_layer,
            *[self.add_batch_norm] * 2,
            self.add_conv,
            *[self.add_batch_norm] * 7,
            *[self.add_conv] * 7,
            self.add_pool,
            self.add_gemm,
            self.add_pad_and_conv,
            self.add_branches,
            g.Relu,
            g.Relu,
            g.Identity,
            g.Tanh,
            g.Neg,
            lambda x: g.Mul(x, broadcast(self.generate_scale())),
            lambda x: g.Div(x, broadcast(g.positive(CHANNEL_COUNT))),
            lambda x: g.Add(broadcast(g.signed(CHANNEL_COUNT)), x),
            lambda x: g.Sub(*choose(list, reversed)([x, broadcast(g.signed(CHANNEL_COUNT))])),
            lambda x: g.PRelu(x, g.signed(CHANNEL_COUNT).reshape(CHANNEL_COUNT, 1, 1)),
            lambda x: g.Transpose(x, perm=choose(TO_CHANNELS_LAST, TO_CHANNELS_FIRST, [0, 1, 3, 2], [1, 0, 2, 3])),
            self.add_channel_shuffle,
            self.add_matmul,
            lambda x: self.add_bias(self.add_matmul(x)),
            lambda x: g.ConvTranspose(x, g.signed(CHANNEL_COUNT, 2, 3, 3), group=2, pads=[1] * 4),
            lambda x: g.Resize(
                g.AveragePool(x, kernel_shape=[2, 2], strides=[2, 2]), "", np.float32(oracle.RESIZE_SCALES)
            ),
            lambda x: g.DepthToSpace(g.SpaceToDepth(x, blocksize=2), blocksize=2, mode=choose("DCR", "CRD")),
            lambda x: g.Slice(x, to_int64(-1), to_int64(-99), to_int64(choose(1, 3)), to_int64(-1)),
        ]

    def list_binary_blocks(self):
        g = self.g
        return [
            *[g.Add] * 3,
            g.Sub,
            self.add_split_and_concat,
            lambda x, y: g.Sum(x, y, x),
            lambda x, y: g.Add(x, g.ReduceMean(y, to_int64(*self.choose((2, 3), (1,))))),
        ]


class _ExtendedBlockGenerator(_BlockGenerator):
    def __init__(self, seed, **builder_options):
        super().__init__(seed, opset=21, **builder_options)

    def add_normalization(self, x):
        g, choose, epsilon = self.g, self.choose, 0.25  # A small epsilon would amplify a constant input's rounding.
        parameters = self.generate_scale(), g.signed(CHANNEL_COUNT)
        match choose("instance", "group", "layer", "layer of channels", "decomposed"):
            case "instance":
                return g.InstanceNormalization(x, *parameters, epsilon=epsilon)
            case "group":
                return g.GroupNormalization(x, *parameters, num_groups=2, epsilon=epsilon)
            case "layer":
                axis = choose(1, -1)
                scale, bias = g.positive(*DEFAULT_SHAPE[axis:]), g.signed(*DEFAULT_SHAPE[axis:])
                return g.LayerNormalization(x, scale, *choose([], [bias]), axis=axis, epsilon=epsilon)
            case "layer of channels":
                y = g.LayerNormalization(
                    g.Transpose(x, perm=TO_CHANNELS_LAST), *parameters[: choose(1, 2)], epsilon=epsilon
                )
                return g.Transpose(y, perm=TO_CHANNELS_FIRST)
        groups = g.Reshape(x, to_int64(CHANNEL_COUNT, 2, -1))
        y = g.Reshape(g.InstanceNormalization(groups, [1, 1], [0, 0], epsilon=epsilon), to_int64(*DEFAULT_SHAPE))
        return g.Add(g.Mul(y, parameters[0][:, None, None]), parameters[1][:, None, None])

    def add_deform_conv(self, x):
        g, choose = self.g, self.choose
        groups, offsets = choose(1, 2, CHANNEL_COUNT), g.Tanh(g.conv(x, m=18))
        operands = g.signed(CHANNEL_COUNT, CHANNEL_COUNT // groups, 3, 3), offsets, choose("", g.signed(CHANNEL_COUNT))
        mask = [g.Sigmoid(g.conv(x, m=9))] if choose(True, False) else []
        return g.DeformConv(x, *operands, *mask, group=groups, pads=[1] * 4)

    def add_embedding(self, _):
        g, choose = self.g, self.choose
        indices, table = g.ArgMax(g.inputs[0].name, axis=-1, keepdims=0), g.weight(g.signed(*MATRIX_SHAPE))
        y = g.Gather(table, indices, axis=choose(0, 0, 0, 1))
        y = choose(_add_nothing, _add_nothing, lambda y: g.MatMul(y, table))(y)
        return g.Transpose(y, perm=choose(TO_CHANNELS_FIRST, TO_CHANNELS_FIRST, TO_CHANNELS_LAST))

    def add_padded_branch(self, x, fill, stride):
        """Add a Conv or an AveragePool whose padding is split at random between a Pad and its own `pads`."""
        g, choose = self.g, self.choose
        kernel, dilations = choose([3, 3], [3, 3], [1, 3], [3, 1], [1, 1], [2, 2]), choose([1, 1], [1, 1], [2, 1])
        totals = (np.array(kernel) - 1) * dilations
        begins = choose(*[totals // 2] * 5, totals)
        pads = np.concatenate([begins, totals - begins]).clip(max=CHANNEL_COUNT - 1)
        pads[2:] = totals - pads[:2]
        explicit = np.minimum(pads, choose(3, 3, 3, 0, 1)) if fill else pads * self.rng.integers(2, size=4)
        if explicit.any():
            fill = choose(*[fill] * 5, 0.0, "edge")
            mode, value = (fill, "") if isinstance(fill, str) else ("constant", fill)
            if choose(True, False):
                x = g.Pad(x, explicit, value, to_int64(2, -1), mode=mode)
            else:
                widths = to_int64(0, *explicit[:2], 0, 0, *explicit[2:], 0)
                x = g.Pad(g.Transpose(x, perm=TO_CHANNELS_LAST), widths, value, mode=mode)
                x = g.Transpose(x, perm=TO_CHANNELS_FIRST)
        window = {"pads": (pads - explicit).tolist(), "strides": [stride] * 2, "dilations": dilations}
        if choose(True, True, False) or (pads - explicit >= kernel * 2).any():
            return g.conv(x, kernel, group=choose(1, 1, CHANNEL_COUNT), **window)
        return g.AveragePool(x, kernel_shape=kernel, count_include_pad=choose(0, 1, 1), **window)

    def add_padded_branches(self, x):
        g, choose = self.g, self.choose
        fill, stride = choose(0.0, 0.0, 0.5, "reflect", "edge", "wrap"), choose(1, 1, 2)
        branches = [self.add_padded_branch(x, fill, stride) for _ in range(choose(2, 3))] + [x] * (stride == 1)
        total = g.Sum(*(choose(_add_nothing, self.add_batch_norm)(branch) for branch in branches))
        return total if stride == 1 else self.add_tf_resize(total)

    def add_tf_resize(self, x):
        mode, nearest_mode = self.choose("nearest", "nearest", "linear"), self.choose("floor", "ceil")
        attributes = {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "nearest_mode": nearest_mode}
        return self.g.Resize(x, "", np.float32(oracle.RESIZE_SCALES), mode=mode, **attributes)

    def list_unary_blocks(self):
        blocks = [self.add_normalization, self.add_deform_conv, self.add_embedding, self.add_padded_branches]
        return [*super().list_unary_blocks(), *blocks * 3, *[self.add_batch_norm] * 4]


def build_random_graph(seed, dtype=np.float32, input_scale=1):
    """Return a model of 3 to 13 random blocks. With an `input_scale` other than 1, they consume `abs(x * scale)`."""
    generator = (_BlockGenerator if seed < FIRST_EXTENDED_SEED else _ExtendedBlockGenerator)(seed, dtype=dtype)
    g, rng, choose, add_conv = generator.g, generator.rng, generator.choose, generator.add_conv
    unary_blocks, binary_blocks = generator.list_unary_blocks(), generator.list_binary_blocks()
    x = g.input()
    tensors = [choose(add_conv, add_conv, g.Tanh)(x) if input_scale == 1 else g.Abs(g.Mul(x, float(input_scale)))]

    def choose_recent_tensor():
        return tensors[-min(len(tensors), rng.geometric(0.7))]

    for _ in range(rng.integers(3, 14)):
        if rng.random() < 0.2:
            tensors.append(choose(*binary_blocks)(choose_recent_tensor(), choose_recent_tensor()))
        else:
            tensors.append(choose(*unary_blocks)(choose_recent_tensor()))
    used_names = {name for node in g.nodes for name in node.input}
    return g.model(*(choose(add_conv, add_conv, g.Identity)(name) for name in tensors if name not in used_names))


def build_calibrated_graph(seed, dtype=np.float32):
    """Return a random graph whose BatchNorms have the mean and variance of their inputs, 0 for a dead channel."""
    model = build_random_graph(seed, dtype, input_scale=(1, 1, 1, 0.01, 30, 2000)[seed % 6])
    initializers = {tensor.name: tensor for tensor in model.graph.initializer}

    def calibrate_node(node, values):
        if node.op_type == "BatchNormalization":
            rows = np.nan_to_num(values[node.input[0]]).astype(np.float64).swapaxes(0, 1).reshape(CHANNEL_COUNT, -1)
            for name, statistic in zip(node.input[3:], (rows.mean(1), rows.var(1)), strict=True):
                values[name] = statistic.clip(-6e4, 6e4).astype(dtype)
                initializers[name].CopyFrom(numpy_helper.from_array(values[name], name))

    oracle.run_node_by_node(model, oracle.generate_inputs(model), calibrate_node)
    return model


def _add_random_pool(g, rng, x):
    kernel_size, stride, dilation = rng.integers(1, 4, 3).tolist()
    window = {"kernel_shape": [kernel_size] * 2, "strides": [stride] * 2, "dilations": [dilation] * 2}
    window |= {"pads": rng.integers(kernel_size, size=4).tolist(), "ceil_mode": int(rng.integers(2))}
    if rng.random() < 0.4:
        return g.Clip(g.MaxPool(x, **window), -9.0, 9.0)
    return g.AveragePool(x, count_include_pad=int(rng.integers(2)), **window)


def build_resized_graph(seed):
    """Return a pool followed by strided branches, whose input was resized after its value_info was inferred."""
    g, rng = GraphBuilder(seed=seed, opset=19), np.random.default_rng(seed)
    x = g.bn(_add_random_pool(g, rng, g.conv(g.input(("n", CHANNEL_COUNT, 12, 12)), 3)))
    padding = {"auto_pad": "SAME_UPPER"} if rng.random() < 0.7 else {"pads": [0, 0, 1, 1]}
    y = g.Add(g.bn(g.conv(x, 3, strides=[2, 2], **padding)), g.conv(x, 1, strides=[2, 2]))
    output_info = g.info(g.Relu(y), ("n", CHANNEL_COUNT, "h", "w"))
    model = onnx.shape_inference.infer_shapes(g.model(output_info))
    model.graph.output[0].CopyFrom(output_info)
    for dim in model.graph.input[0].type.tensor_type.shape.dim[2:]:
        dim.dim_value = int(rng.integers(1, 12))
    return model


class _QuantizedLayerGenerator(_Generator):
    def add_weight(self, values, axis):
        """Return the weight operand, the scale, and whether the operand is quantized."""
        g, choose = self.g, self.choose
        max_abs = np.moveaxis(abs(values), axis, 0).reshape(CHANNEL_COUNT, -1).max(1)
        scale = choose(np.where(max_abs > 0, max_abs / choose(127, 127.5), 1), max_abs.max() / 127).astype(np.float32)
        zero_point = np.full(scale.shape, *choose(*[(0, np.int8)] * 3, (128, np.uint8), (-9, np.int8)))
        parameters = g.weight(scale), g.weight(zero_point)
        encoding = choose(*["integers"] * 3, *["fake_quantized"] * 2, "float")
        if encoding == "float":
            return values, scale, False
        if encoding == "fake_quantized":
            integers = g.QuantizeLinear(values, *parameters, axis=axis)
        else:
            limits = np.iinfo(zero_point.dtype)
            unclipped = np.rint(values / _align(scale, axis, values.ndim)) + _align(zero_point, axis, values.ndim)
            integers = unclipped.clip(limits.min, limits.max).astype(zero_point.dtype)
        return g.DequantizeLinear(integers, *parameters, axis=axis), scale, True

    def add_layer(self):
        """Return the layer's output, and the factor of each filter: 1, 0.02 or 0."""
        g, choose = self.g, self.choose
        op_type = choose(*["Conv"] * 3, "ConvTranspose", "Gemm", "MatMul")
        attributes = {"Conv": {"group": choose(1, CHANNEL_COUNT)}, "Gemm": {"transB": choose(0, 1)}}.get(op_type, {})
        is_convolution = "Conv" in op_type
        axis = 0 if op_type == "Conv" or attributes.get("transB") else 1
        shape = (CHANNEL_COUNT, CHANNEL_COUNT // attributes.get("group", 1), 3, 3) if is_convolution else MATRIX_SHAPE
        filter_factors = np.float32(choose(ONES, ONES, [1, 0, 1, 1], [1, 1, 0.02, 1]))
        weight, scale, is_quantized = self.add_weight(g.signed(*shape) * _align(filter_factors, axis, len(shape)), axis)

        x = g.input((2, CHANNEL_COUNT, 6, 6) if is_convolution else (32, CHANNEL_COUNT))
        x = choose(*[g.add_qdq] * 3, lambda x: g.Identity(g.add_qdq(x)), g.Tanh)(x)
        bias = choose(None, g.signed(CHANNEL_COUNT), "int32" if is_quantized and op_type != "MatMul" else None)
        if isinstance(bias, str):
            step = np.float32(0.03) * scale
            bias = g.DequantizeLinear(np.rint(g.signed(CHANNEL_COUNT) / step).astype(np.int32), step, axis=0)
        if op_type == "MatMul":
            y = g.MatMul(x, weight) if bias is None else g.Add(g.MatMul(x, weight), bias)
        else:
            y = getattr(g, op_type)(x, weight, *([] if bias is None else [bias]), **attributes)
        return y, filter_factors


def _align(vector, axis, rank):
    """Reshape `vector` to broadcast along `axis` of a tensor of `rank`."""
    return vector.reshape([-1 if index == axis else 1 for index in range(rank)])


def build_quantized_graph(seed):
    """Return one layer in a random QDQ form, with zero or small filters, and a BatchNorm with a gamma of any sign."""
    generator = _QuantizedLayerGenerator(seed)
    g, choose = generator.g, generator.choose
    y, filter_factors = generator.add_layer()

    gamma_factors = choose(ONES, ONES, [1, -1, 1, -1], [-1] * 4, [0, 1, 1, 1], [1, 1, 1, 1e-7], [1, 1, 1, 1e-3])
    gamma = choose(g.positive(CHANNEL_COUNT), g.positive(CHANNEL_COUNT), np.float32(ONES)) * np.float32(gamma_factors)
    mean = g.signed(CHANNEL_COUNT) * filter_factors
    variance = choose(1, g.positive(CHANNEL_COUNT)) * filter_factors**2
    y = choose(g.Relu, g.Identity)(g.bn(y, gamma=gamma, mean=mean, var=variance))
    model = g.model(g.add_qdq(y, OUTPUT_STEP) if generator.rng.random() < 0.7 else y)

    if seed >= FIRST_EXTENDED_SEED:
        model.opset_import.add(domain="com.microsoft", version=1)
        for node in model.graph.node:
            node.domain = "com.microsoft" if node.op_type.endswith("uantizeLinear") else ""

    unused_names = oracle.get_unused_names(model)
    used_tensors = [tensor for tensor in model.graph.initializer if tensor.name not in unused_names]
    del model.graph.initializer[:]
    model.graph.initializer.extend(used_tensors)
    return model
