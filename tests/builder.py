"""Build test graphs from short expressions, such as `g.Relu(g.bn(g.conv(g.input())))`."""

import itertools
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

SAMPLE_DIRECTORY = Path(__file__).parent.parent / "sample_models"
CHANNEL_COUNT = 4
DEFAULT_SHAPE = (CHANNEL_COUNT,) * 4  # All dimensions are equal, so that a fold along the wrong axis still broadcasts.
UINT8_ZERO_POINT = np.uint8(128)


def to_int64(*values):
    return np.array(values, np.int64)


class GraphBuilder:
    """Accumulates the nodes, inputs and initializers of one graph. `parent` is the outer graph's builder.

    A capitalized attribute, such as `g.Relu`, adds a node of that operator and returns its output name. A string
    operand is a tensor name, and any other operand becomes an initializer. `outputs` is the number of outputs, `name`
    the node's name and `out` the output's name. Other keywords are attributes.
    """

    def __init__(self, dtype=np.float32, opset=18, seed=0, parent=None):
        self.dtype, self.opset = (parent.dtype, parent.opset) if parent else (np.dtype(dtype), opset)
        self.rng = parent.rng if parent else np.random.default_rng(seed)
        self._name_counter = parent._name_counter if parent else itertools.count()
        self.nodes, self.inputs, self.weights = [], [], []

    def __getattr__(self, op_type):
        if not op_type[0].isupper():
            raise AttributeError(op_type)

        def add_node(*operands, outputs=1, name=None, out=None, **attributes):
            input_names = [operand if isinstance(operand, str) else self.weight(operand) for operand in operands]
            output_names = [out or f"t{next(self._name_counter)}" for _ in range(outputs)]
            node_name = name or f"{op_type}_{output_names[0]}"
            self.nodes.append(helper.make_node(op_type, input_names, output_names, node_name, **attributes))
            return output_names if outputs > 1 else output_names[0]

        return add_node

    def info(self, name, shape=None, dtype=None):
        """Return a ValueInfoProto. A `shape` of None leaves the rank unknown."""
        element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype or self.dtype))
        return helper.make_tensor_value_info(name, element_type, shape)

    def input(self, shape=DEFAULT_SHAPE, dtype=None, name=None):
        """Add a graph input and return its name."""
        self.inputs.append(self.info(name or f"x{next(self._name_counter)}", shape, dtype))
        return self.inputs[-1].name

    def add_opaque_input(self, shape=DEFAULT_SHAPE):
        """Add a graph input followed by Tanh, which blocks every backward fold."""
        return self.Tanh(self.input(shape))

    def weight(self, values):
        """Add an initializer and return its name. A float or a list is converted to the builder's dtype."""
        values = np.asarray(values, self.dtype if isinstance(values, float | list) else None)
        self.weights.append(numpy_helper.from_array(values, f"w{next(self._name_counter)}"))
        return self.weights[-1].name

    def signed(self, *shape):
        """Return normally distributed values with variance 1 / fan-in."""
        return np.asarray(self.rng.normal(size=shape) / np.prod(shape[1:]) ** 0.5, self.dtype)

    def positive(self, *shape):
        """Return values that are uniformly distributed in [0.5, 2)."""
        return np.asarray(self.rng.uniform(0.5, 2, shape), self.dtype)

    def conv(self, x=None, k=1, c=CHANNEL_COUNT, m=CHANNEL_COUNT, bias=True, spatial=2, **attributes):
        """Add a Conv with kernel size `k`, `c` input and `m` output channels, and `spatial` spatial axes.

        `x` defaults to a new graph input, and `pads` to the padding that preserves the spatial size.
        """
        kernel = [k] * spatial if isinstance(k, int) else k
        if "auto_pad" not in attributes:
            attributes.setdefault("pads", [size // 2 for size in kernel] * 2)
        weight = self.signed(m, c // attributes.get("group", 1), *kernel)
        return self.Conv(x or self.input(), weight, *[self.signed(m)] * bias, **attributes)

    def statistics(self, c=CHANNEL_COUNT):
        """Return random BatchNormalization parameters for `c` channels, in operand order."""
        return {
            "gamma": self.positive(c),
            "beta": self.signed(c),
            "mean": self.signed(c),
            "var": self.positive(c),
        }

    def bn(self, x, c=CHANNEL_COUNT, **overrides):
        """Add a BatchNormalization of `c` channels. `overrides` holds attributes, or gamma, beta, mean and var."""
        parameters = [overrides.pop(name, default) for name, default in self.statistics(c).items()]
        return self.BatchNormalization(x, *parameters, **overrides)

    def add_qdq(self, x, step=0.03, zero=UINT8_ZERO_POINT):
        """Add a QuantizeLinear and DequantizeLinear pair with scale `step` and zero point `zero`."""
        parameters = self.weight(np.asarray(step, self.dtype)), self.weight(zero)
        return self.DequantizeLinear(self.QuantizeLinear(x, *parameters), *parameters)

    def graph(self, *outputs):
        """Return a GraphProto. Each output is a tensor name or a ValueInfoProto."""
        infos = [self.info(output) if isinstance(output, str) else output for output in outputs]
        return helper.make_graph(self.nodes, f"g{next(self._name_counter)}", self.inputs, infos, self.weights)

    def model(self, *outputs, domains=(), **fields):
        """Return a ModelProto. The type of an output that is passed by name is inferred."""
        opsets = [
            helper.make_opsetid("", self.opset),
            *(helper.make_opsetid(domain, 1) for domain in domains),
        ]
        model = helper.make_model(self.graph(*outputs), opset_imports=opsets, ir_version=10, **fields)
        for output, argument in zip(model.graph.output, outputs, strict=True):
            if isinstance(argument, str):
                output.ClearField("type")
        inferred = onnx.shape_inference.infer_shapes(model, data_prop=True)
        for output, inferred_output in zip(model.graph.output, inferred.graph.output, strict=True):
            output.CopyFrom(inferred_output)
        return model


def build_model(function, **options):
    """Return the model for `function(g)`, which returns an output name, a list of outputs or a ModelProto."""
    g = GraphBuilder(**options)
    outputs = function(g)
    if isinstance(outputs, onnx.ModelProto):
        return outputs
    return g.model(outputs) if isinstance(outputs, str) else g.model(*outputs)


def add_conv_batch_norm(g, **overrides):
    return g.bn(g.conv(k=3), **overrides)


def build_wide_model(seed=0, layers=3):
    """Return a model whose weights are large enough to be streamed from disk."""
    g = GraphBuilder(seed=seed)
    x = g.input((1, 32, 6, 6), name="x")
    for _ in range(layers):
        x = g.Relu(g.bn(g.conv(x, 3, 32, 32), 32))
    return g.model(g.conv(x, 1, 32, 32, out="y"))


def copy_model(model):
    return onnx.ModelProto.FromString(model.SerializeToString())


def get_weights(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def edit_weight(model, name, change):
    """Return a copy of `model` in which `change(values)` has modified the initializer `name` in place."""
    copy = copy_model(model)
    tensor = next(tensor for tensor in copy.graph.initializer if tensor.name == name)
    values = numpy_helper.to_array(tensor).copy()
    change(values)
    tensor.CopyFrom(numpy_helper.from_array(values, name))
    return copy
