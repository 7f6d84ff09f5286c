"""Seeded random networks for mutation testing, each with a generator of valid inputs.

There are four families: CNNs with control flow, transformers with masks, tabular models with integer and
boolean paths, and detectors with data-dependent sizes.
"""

import numpy as np
import onnx
from onnx import TensorProto
from onnx.helper import make_tensor_type_proto, np_dtype_to_tensor_dtype

from tests.builder import GraphBuilder, to_int64

WIDTH = 8
AMPLITUDES = (1, 1, 1e-3, 0.05, 8, 60)


class Network:
    """The base of the families, which define `build_outputs` and `generate_feeds`."""

    precisions = ("float32", "float32", "float16")

    def __init__(self, seed, precision, is_dynamic):
        self.g = GraphBuilder(np.float16 if precision == "float16" else np.float32, seed=seed)
        self.rng, self.precision, self.is_dynamic = np.random.default_rng(seed), precision, is_dynamic
        self.float_type = np_dtype_to_tensor_dtype(self.g.dtype)

    def build_model(self):
        """Declare only the rank of each output, so that a wrong size is found only by a run."""
        g = self.g
        model = g.model(*(g.Identity(y, out=f"y{index}") for index, y in enumerate(self.build_outputs(g))))
        for output in model.graph.output:
            tensor_type = output.type.tensor_type
            rank = len(tensor_type.shape.dim) or 4  # no rank is inferred after a Loop
            output.type.CopyFrom(make_tensor_type_proto(tensor_type.elem_type, [None] * rank))
        return model

    def choose(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def add_dense(self, g, x, input_count=WIDTH, output_count=WIDTH):
        return g.Gemm(x, g.signed(output_count, input_count), g.signed(output_count), transB=1)


class ConvolutionalNetwork(Network):
    """An image model whose tensors all have WIDTH channels. In int8 its convolutions are in QDQ form."""

    precisions = ("float32", "float16", "int8")
    static_shape = (1, 3, 12, 12)
    dynamic_shapes = ((1, 3, 16, 16), (2, 3, 11, 14), (3, 3, 13, 9))

    def generate_feeds(self, rng):
        for shape in self.dynamic_shapes if self.is_dynamic else [self.static_shape]:
            for amplitude in AMPLITUDES:
                yield {"x": (amplitude * rng.normal(size=shape)).astype(self.g.dtype)}

    def build_outputs(self, g):
        x = g.input(("n", 3, "h", "w") if self.is_dynamic else self.static_shape, name="x")
        x = self.add_conv_block(g, x, input_count=3)
        blocks = [
            self.add_conv_block, self.add_residual, self.add_squeeze_excitation, self.add_concat, self.add_pool,
            self.add_parallel_branches, self.add_if, self.add_loop, self.add_resize, self.add_preactivation,
        ]  # fmt: skip
        for _ in range(self.rng.integers(2, 6)):
            x = self.choose(*blocks)(g, x)
        heads = self.add_classifier, self.add_heatmap, self.add_attention, self.add_gru, self.add_conv_batch_norm
        return [self.choose(self.add_classifier, *heads)(g, x)]

    def add_conv_batch_norm(self, g, x, input_count=WIDTH, k=None, **attributes):
        k, group = k or self.choose(1, 3), self.choose(1, 1, 1, WIDTH) if input_count == WIDTH else 1
        if self.precision != "int8":
            return g.bn(g.conv(x, k, input_count, WIDTH, self.choose(True, False), group=group, **attributes), WIDTH)
        weight = g.signed(WIDTH, input_count // group, k, k)
        scale = np.abs(weight).max((1, 2, 3)) / 127
        integers = np.rint(weight / scale[:, None, None, None]).astype(np.int8)
        weight = g.DequantizeLinear(integers, scale, np.zeros(WIDTH, np.int8), axis=0)
        bias = g.DequantizeLinear(self.rng.integers(-999, 999, WIDTH, np.int32), scale * np.float32(0.05), axis=0)
        if "auto_pad" not in attributes:
            attributes["pads"] = [k // 2] * 4
        return g.bn(g.Conv(g.add_qdq(x, 0.05), weight, bias, group=group, **attributes), WIDTH)

    def add_activation(self, g, x):
        inactive_channel_offset = np.array([30] + [0] * (WIDTH - 1), g.dtype).reshape(-1, 1, 1)
        return self.choose(
            g.Relu, g.Relu, g.Relu, g.Tanh, g.HardSwish,
            lambda x: g.Clip(x, 0.0, 6.0),
            lambda x: g.LeakyRelu(x, alpha=0.1),
            lambda x: g.Elu(x, alpha=1.0),
            lambda x: g.PRelu(x, g.positive(WIDTH, 1, 1) / 8),
            lambda x: g.Mul(x, g.Sigmoid(x)),
            lambda x: g.Relu(g.Sub(x, inactive_channel_offset)),
        )(x)  # fmt: skip

    def add_conv_block(self, g, x, **options):
        return self.add_activation(g, self.add_conv_batch_norm(g, x, **options))

    def add_residual(self, g, x):
        return g.Relu(g.Add(x, self.add_conv_batch_norm(g, self.add_conv_block(g, x))))

    def add_preactivation(self, g, x):
        for _ in range(2):
            x = g.Add(x, self.add_conv_batch_norm(g, g.Relu(g.bn(x, WIDTH))))
        return x

    def add_squeeze_excitation(self, g, x):
        squeezed = g.Relu(g.conv(g.GlobalAveragePool(x), 1, WIDTH, 4))
        return g.Mul(x, g.HardSigmoid(g.conv(squeezed, 1, 4, WIDTH), alpha=0.2, beta=0.5))

    def add_concat(self, g, x):
        concatenated = g.Concat(self.add_conv_block(g, x), self.add_conv_block(g, x), axis=1)
        return self.add_conv_block(g, concatenated, input_count=2 * WIDTH)

    def add_parallel_branches(self, g, x):
        total = g.Add(self.add_conv_batch_norm(g, x, k=3), self.add_conv_batch_norm(g, x, k=1))
        return g.Relu(g.Add(total, g.bn(x, WIDTH)))

    def add_pool(self, g, x):
        window = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": self.choose(0, 0, 1)}
        return self.choose(
            lambda: g.bn(g.MaxPool(self.add_conv_batch_norm(g, x), **window), WIDTH),
            lambda: g.AveragePool(x, count_include_pad=0, **window),
            lambda: self.add_conv_block(g, x, k=3, strides=[2, 2], auto_pad="SAME_UPPER"),
        )()

    def add_resize(self, g, x):
        return g.Resize(self.add_pool(g, x), "", np.float32([1, 1, 2, 2]), mode=self.choose("nearest", "linear"))

    def add_if(self, g, x):
        """Standard normal inputs take the else branch, and high-amplitude inputs the then branch."""
        bodies = {name: GraphBuilder(parent=g) for name in ("then_branch", "else_branch")}
        graphs = {name: body.graph(self.add_conv_block(body, x)) for name, body in bodies.items()}
        return g.If(g.Greater(g.ReduceMax(g.Abs("x"), keepdims=0), 20.0), **graphs)

    def add_loop(self, g, x):
        body = GraphBuilder(parent=g)
        iteration, condition, state = body.input((), np.int64), body.input((), bool), body.input(None)
        offset = body.Mul(body.Cast(iteration, to=self.float_type), 0.25)
        state = body.Tanh(body.Add(self.add_conv_batch_norm(body, state), offset))
        graph = body.graph(body.info(body.Identity(condition), (), bool), state)
        return g.Loop(np.int64(3), np.array(True), x, body=graph)

    def add_classifier(self, g, x):
        features = g.Relu(g.bn(self.add_dense(g, g.Reshape(g.GlobalAveragePool(x), to_int64(-1, WIDTH))), WIDTH))
        logits = self.add_dense(g, features, output_count=5)
        return self.choose(g.Identity, lambda y: g.Softmax(y, axis=1), lambda y: g.ArgMax(y, axis=1))(logits)

    def add_heatmap(self, g, x):
        score = g.Sigmoid(g.Sub(self.add_conv_batch_norm(g, x), 8.0))
        return self.choose(g.Identity, lambda y: g.Greater(y, 0.3))(score)

    def add_attention(self, g, x):
        tokens = g.Transpose(g.Reshape(g.ReduceMean(x, to_int64(2)), to_int64(0, WIDTH, -1)), perm=[0, 2, 1])
        normalized = g.LayerNormalization(tokens, g.positive(WIDTH), g.signed(WIDTH), epsilon=1e-3)
        query, key, value = (g.MatMul(normalized, g.signed(WIDTH, WIDTH)) for _ in range(3))
        scores = g.Mul(g.MatMul(query, g.Transpose(key, perm=[0, 2, 1])), WIDTH**-0.5)
        return g.MatMul(g.Softmax(scores, axis=-1), value)

    def add_gru(self, g, x):
        steps = g.Transpose(g.ReduceMean(g.bn(x, WIDTH), to_int64(2), keepdims=0), perm=[2, 0, 1])
        return g.GRU(steps, g.signed(1, 12, WIDTH) * 3, g.signed(1, 12, 4) * 3, g.signed(1, 24), hidden_size=4)


class DetectionNetwork(ConvolutionalNetwork):
    """Scores and boxes at each pixel, of which a data-dependent number is selected. Noise selects few or none."""

    precisions = ("float32",)
    static_shape = (1, 3, 16, 16)
    dynamic_shapes = ((1, 3, 16, 16), (1, 3, 21, 30))

    def build_outputs(self, g):
        x = g.input((1, 3, "h", "w") if self.is_dynamic else self.static_shape, name="x")
        features = g.Relu(self.add_conv_batch_norm(g, x, input_count=3))
        features = self.choose(self.add_residual, self.add_parallel_branches)(g, features)
        logits = g.Reshape(g.bn(g.conv(features, 1, WIDTH, 1), 1), to_int64(-1))
        scores = g.Sigmoid(g.Sub(logits, self.choose(0.0, 3.0, 6.0)))
        regression = g.Transpose(g.Reshape(g.conv(features, 3, WIDTH, 4), to_int64(4, -1)), perm=[1, 0])
        centers = g.Mul(g.Slice(regression, to_int64(0), to_int64(2), to_int64(1)), 16.0)
        sizes = g.Exp(g.Min(g.Slice(regression, to_int64(2), to_int64(4), to_int64(1)), 4.135))
        boxes = g.Concat(g.Sub(centers, sizes), g.Add(centers, sizes), axis=1)
        select = self.choose(self.select_by_threshold, self.select_by_suppression, self.select_top_k)
        indices = g.Slice(select(g, boxes, scores), to_int64(0), to_int64(self.choose(20, 100)))
        return [g.Gather(g.Clip(boxes, -512.0, 512.0), indices), g.Gather(scores, indices)]

    def select_by_threshold(self, g, _boxes, scores):
        return g.Reshape(g.NonZero(g.Greater(scores, self.choose(0.3, 0.9))), to_int64(-1))

    def select_by_suppression(self, g, boxes, scores):
        operands = g.Unsqueeze(boxes, to_int64(0)), g.Unsqueeze(scores, to_int64(0, 1))
        selected = g.NonMaxSuppression(*operands, to_int64(200), [0.5], [self.choose(0.05, 0.6)], center_point_box=0)
        return g.Gather(selected, np.int64(2), axis=1)

    def select_top_k(self, g, boxes, scores):
        indices = self.select_by_threshold(g, boxes, scores)
        count = g.Min(g.Shape(indices), to_int64(self.choose(10, 50)))
        return g.Gather(indices, g.TopK(g.Gather(scores, indices), count, outputs=2, largest=1)[1])


class TransformerNetwork(Network):
    """An encoder of token ids or float features with a padding mask, as exporters write it."""

    vocabulary_size, max_length, static_length = 300, 160, 12

    def __init__(self, seed, precision, is_dynamic):
        super().__init__(seed, precision, is_dynamic)
        self.has_token_ids, self.mask_dtype = self.choose(True, False), self.choose(np.int64, bool, self.g.dtype)

    def generate_feeds(self, rng):
        shapes = [(1, 7), (3, 20), (2, self.max_length)] if self.is_dynamic else [(2, self.static_length)] * 2
        for batch_size, length in shapes:
            for amplitude in (*AMPLITUDES, 0):
                lengths = rng.integers(1, length + 1, (batch_size, 1)) if amplitude != 1 else [[length]] * batch_size
                ids = rng.integers(self.vocabulary_size, size=(batch_size, length))
                features = (amplitude * rng.normal(size=(batch_size, length, WIDTH))).astype(self.g.dtype)
                mask = (np.arange(length) < lengths).astype(self.mask_dtype)
                yield {"x": ids if self.has_token_ids else features, "mask": mask}

    def build_outputs(self, g):
        shape = ("n", "length") if self.is_dynamic else (2, self.static_length)
        if self.has_token_ids:
            table = g.signed(self.vocabulary_size, WIDTH) * self.choose(0.05, 1)
            x = g.Gather(table, g.input(shape, np.int64, name="x"))
        else:
            x = g.input((*shape, WIDTH), name="x")
        mask = g.input(shape, self.mask_dtype, name="mask")
        x = self.choose(self.add_sliced_positions, self.add_gathered_positions, lambda _, x: x)(g, x)
        for _ in range(self.rng.integers(1, 3)):
            x = g.Add(x, self.add_attention(g, self.add_normalization(g, x), mask))
            x = g.Add(x, self.add_feed_forward(g, self.add_normalization(g, x)))
        return [self.choose(self.add_mean_pooling, self.add_token_pooling, self.add_token_classifier)(g, x, mask)]

    def add_sliced_positions(self, g, x):
        return g.Add(x, g.Slice(g.signed(self.max_length, WIDTH), to_int64(0), g.Shape(x, start=1, end=2)))

    def add_gathered_positions(self, g, x):
        positions = g.Range(np.int64(0), g.Gather(g.Shape(x), np.int64(1)), np.int64(1))
        return g.Add(x, g.Gather(g.signed(self.max_length + 4, WIDTH), g.Add(positions, np.int64(2))))

    def add_normalization(self, g, x):
        epsilon = 1e-3 if self.precision == "float16" else self.choose(1e-5, 1e-6, 1e-12)
        form = self.choose("fused", "decomposed", "rms")
        if form == "fused":
            return g.LayerNormalization(x, g.positive(WIDTH), g.signed(WIDTH), epsilon=epsilon)
        centered = g.Sub(x, g.ReduceMean(x, to_int64(-1))) if form == "decomposed" else x
        variance = g.ReduceMean(self.choose(lambda y: g.Pow(y, 2.0), lambda y: g.Mul(y, y))(centered), to_int64(-1))
        return g.Mul(g.Div(centered, g.Sqrt(g.Add(variance, epsilon))), g.positive(WIDTH))

    def add_attention(self, g, x, mask):
        query, key, value = (
            g.Transpose(g.Reshape(self.add_projection(g, x), to_int64(0, 0, 2, -1)), perm=permutation)
            for permutation in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        scores = self.add_mask(g, g.Div(g.MatMul(query, key), 2.0), g.Unsqueeze(mask, to_int64(1, 2)))
        if self.choose(True, False, False):
            length = g.Shape(x, start=1, end=2)
            ones = g.ConstantOfShape(g.Concat(length, length, axis=0), value=onnx.numpy_helper.from_array(to_int64(1)))
            scores = self.add_mask(g, scores, g.Trilu(ones, np.int64(0), upper=0))
        context = g.Transpose(g.MatMul(g.Softmax(scores, axis=-1), value), perm=[0, 2, 1, 3])
        return self.add_projection(g, g.Reshape(context, to_int64(0, 0, WIDTH)))

    def add_mask(self, g, scores, mask):
        fill_value = -1e4 if self.precision == "float16" else self.choose(-1e4, -1e9, -1e30)
        if self.choose(True, False):
            return g.Where(g.Cast(mask, to=TensorProto.BOOL), scores, fill_value)
        return g.Add(scores, g.Mul(g.Sub(1.0, g.Cast(mask, to=self.float_type)), fill_value))

    def add_projection(self, g, x):
        return g.Add(g.MatMul(x, g.signed(WIDTH, WIDTH)), g.signed(WIDTH) * self.choose(0, 0.1, 1))

    def add_feed_forward(self, g, x):
        """A Conformer's convolution module, so that there is a BatchNorm to fold."""
        channels_first = g.bn(g.conv(g.Transpose(x, perm=[0, 2, 1]), 3, WIDTH, WIDTH, spatial=1), WIDTH)
        activation = self.choose(
            g.Relu,
            lambda y: g.Mul(y, g.Sigmoid(y)),
            lambda y: g.Mul(g.Mul(y, 0.5), g.Add(g.Erf(g.Div(y, 2**0.5)), 1.0)),
        )
        return self.add_projection(g, activation(g.Transpose(channels_first, perm=[0, 2, 1])))

    def add_mean_pooling(self, g, x, mask):
        weights = g.Unsqueeze(g.Cast(mask, to=self.float_type), to_int64(2))
        total, count = (g.ReduceSum(y, to_int64(1), keepdims=0) for y in (g.Mul(x, weights), weights))
        mean = g.Div(total, g.Clip(count, 1e-4))
        return g.Div(mean, g.Max(g.ReduceL2(mean, to_int64(1)), 1e-4))

    def add_token_pooling(self, g, x, _mask):
        return g.Tanh(self.add_dense(g, g.Gather(x, np.int64(self.choose(0, -1)), axis=1)))

    def add_token_classifier(self, g, x, mask):
        logits = g.MatMul(g.Mul(g.Tanh(g.Div(x, 30.0)), 30.0), g.signed(WIDTH))
        return g.Softmax(self.add_mask(g, logits, mask), axis=1)


class TabularNetwork(Network):
    """A click-through model whose features are computed in the graph from timestamps, ids, flags and floats."""

    precisions = ("float32",)

    def generate_feeds(self, rng):
        for batch_size in (1, 5, 64) if self.is_dynamic else (16, 16):
            for amplitude in (*AMPLITUDES, 1e4, 0):
                x = (amplitude * rng.normal(size=(batch_size, 4))).astype(np.float32)
                if self.has_missing_values:
                    x[rng.random(x.shape) < 0.1] = np.nan
                timestamps, ids = (10 ** rng.uniform(-1, 9, (2, batch_size))).astype(np.int64)
                yield {"x": x, "timestamp": timestamps, "id": ids, "flag": rng.random(batch_size) < 0.5}

    def build_outputs(self, g):
        batch_size = "n" if self.is_dynamic else 16
        x = g.input((batch_size, 4), name="x")
        timestamp, ids = (g.input((batch_size,), np.int64, name=name) for name in ("timestamp", "id"))
        flag = g.input((batch_size,), bool, name="flag")
        self.has_missing_values = self.choose(True, False)
        if self.has_missing_values:
            x = g.Where(g.IsNaN(x), g.signed(4), x)
        features = self.add_float_features(g, x), self.add_time_features(g, timestamp), self.add_embedding(g, ids)
        hidden = g.Relu(g.bn(self.add_dense(g, g.Concat(*features, axis=1), input_count=12), WIDTH))
        condition = self.add_condition(g, x, ids, flag)
        hidden = g.Where(g.Unsqueeze(condition, to_int64(1)), hidden, g.Relu(g.bn(self.add_dense(g, hidden), WIDTH)))
        scores = g.Sigmoid(self.add_dense(g, hidden, output_count=3))
        labels = self.choose(
            lambda: g.ArgMax(g.Round(g.Mul(scores, 4.0)), axis=1, select_last_index=0),
            lambda: g.Cast(g.Mul(scores, 10.0), to=TensorProto.INT64),
            lambda: g.Add(g.Mul(g.Cast(condition, to=TensorProto.INT64), np.int64(1000)), g.Div(ids, np.int64(4096))),
        )
        return self.choose(lambda: [scores], lambda: [labels()], lambda: [scores, labels()])()

    def add_float_features(self, g, x):
        return self.choose(
            lambda: g.Log(g.Add(g.Abs(x), self.choose(1.0, 1e-6))),
            lambda: g.bn(g.Div(g.Clip(x, 0.0, 4095.0), 4095.0), 4),
            lambda: g.Div(x, g.Add(g.ReduceL2(x, to_int64(1)), 1e-6)),
            lambda: g.Tanh(g.Cast(g.Cast(g.Div(x, 20.0), to=TensorProto.INT32), to=TensorProto.FLOAT)),
        )()

    def add_time_features(self, g, timestamp):
        seconds, period = self.choose((3600, 24), (86400, 7), (60, 60))
        index = g.Mod(g.Div(g.Add(timestamp, np.int64(self.choose(0, 19800))), np.int64(seconds)), np.int64(period))
        if self.choose(True, False):
            return g.Gather(g.signed(period + 1, 4), index)
        return g.Sin(g.Mul(g.Unsqueeze(g.Cast(index, to=TensorProto.FLOAT), to_int64(1)), g.positive(4)))

    def add_embedding(self, g, ids):
        index = self.choose(
            lambda: g.Mod(g.Add(ids, np.int64(0x0234567812345678)), np.int64(97)),
            lambda: g.Min(g.Abs(ids), np.int64(90)),
            lambda: g.BitwiseAnd(g.Mul(ids, np.int64(31)), np.int64(63)),
            lambda: g.Where(g.Less(ids, np.int64(95)), g.Max(ids, np.int64(0)), np.int64(99)),
        )()
        return g.Gather(g.signed(100, 4), index)

    def add_condition(self, g, x, ids, flag):
        comparison = self.choose(
            lambda: g.Greater(g.Gather(x, np.int64(1), axis=1), self.choose(0.0, 100.0)),
            lambda: g.Equal(g.Mod(ids, np.int64(3)), np.int64(0)),
            lambda: g.Less(ids, np.int64(50_000)),
        )()
        return self.choose(g.And, g.Or, g.Xor)(comparison, self.choose(g.Identity, g.Not)(flag))


FAMILIES = {
    "cnn": ConvolutionalNetwork,
    "transformer": TransformerNetwork,
    "tabular": TabularNetwork,
    "detector": DetectionNetwork,
}
