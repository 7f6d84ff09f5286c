"""Each operator table of the check, tested against onnxruntime for every dtype that it has a kernel for."""

import functools

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from bnfold.verify.partition import op_properties
from bnfold.verify.partition.axis_maps import get_axis_map
from bnfold.verify.partition.model import IndexedModel
from bnfold.verify.partition.op_properties import Equivariance
from bnfold.verify.site import cropping
from tests.builder import GraphBuilder, to_int64

SHAPE = 3, 4, 6, 6
DTYPES = np.float32, np.float64, np.int8, np.uint8, np.int32, np.int64


def create_constant(g, *shape):
    return g.rng.integers(2, 6, shape).astype(g.dtype)


# A function of the builder and `x` for each operator that takes more than `x`. Constants are in the dtype of `x`.
CASES = {
    **{op: lambda g, x, op=op: getattr(g, op)(x, create_constant(g, 4, 1, 1))
       for op in (*op_properties.COMPARISON_OPS, *"Add Div Max Mean Min Mul Pow PRelu Sub Sum".split())},
    **{op: lambda g, x,
        op=op: getattr(g, op)(x, to_int64(2)) for op in "ReduceMax ReduceMean ReduceMin ReduceSum".split()},
    **{op: lambda g, x, op=op: getattr(g, op)(g.Cast(x, to=9), np.eye(6, dtype=bool)) for op in ("And", "Or")},
    "AveragePool": lambda g, x: g.AveragePool(x, kernel_shape=[2, 2], pads=[1] * 4),
    "BatchNormalization": lambda g, x: g.bn(x),
    "Cast": lambda g, x: g.Cast(x, to=onnx.TensorProto.DOUBLE),
    "Cast:integer": lambda g, x: g.Cast(x, to=onnx.TensorProto.INT32),
    "CastLike": lambda g, x: g.CastLike(x, np.int64(0)),
    "CenterCropPad": lambda g, x: g.CenterCropPad(x, to_int64(8, 4), axes=[2, 3]),
    "Clip": lambda g, x: g.Clip(x, create_constant(g)),
    "Col2Im": lambda g, x: g.Col2Im(g.Reshape(x, to_int64(0, 4, 36)), to_int64(7, 7), to_int64(2, 2)),
    "Compress": lambda g, x: g.Compress(x, np.array([True, False, True]), axis=1),
    "Concat": lambda g, x: g.Concat(x, x, axis=1),
    "ConcatFromSequence": lambda g, x: g.ConcatFromSequence(g.SequenceConstruct(x, x), axis=1),
    "Conv": lambda g, x: g.conv(x, 3),
    "ConvTranspose": lambda g, x: g.ConvTranspose(x, g.signed(4, 4, 2, 2), strides=[2, 2]),
    "CumSum": lambda g, x: g.CumSum(x, np.int64(2)),
    "DepthToSpace": lambda g, x: g.DepthToSpace(x, blocksize=2),
    "Einsum": lambda g, x: g.Einsum(x, create_constant(g, 4, 4), equation="nchw,cd->ndhw"),
    "Expand": lambda g, x: g.Expand(x, to_int64(1, 1, 1, 1)),
    "Gather": lambda g, x: g.Gather(x, to_int64([0, 2], [5, 5]), axis=2),
    "GatherElements": lambda g, x: g.GatherElements(x, np.ones((1, 2, 2, 2), np.int64), axis=1),
    "GatherND": lambda g, x: g.GatherND(x, to_int64([0, 1], [1, 3])),
    "Gemm": lambda g, x: g.Gemm(g.Flatten(x), create_constant(g, 144, 2), create_constant(g, 2)),
    "MatMul": lambda g, x: g.MatMul(x, create_constant(g, 6, 2)),
    "MaxPool": lambda g, x: g.MaxPool(x, kernel_shape=[2, 2], pads=[1] * 4),
    "Not": lambda g, x: g.Not(g.Cast(x, to=9)),
    "Pad": lambda g, x: g.Pad(x, to_int64(0, 0, 1, 0, 0, 0, 0, 1)),
    "Pad:edge": lambda g, x: g.Pad(x, to_int64(0, 0, 1, 0, 0, 0, 0, 1), mode="edge"),
    "Reshape": lambda g, x: g.Reshape(x, to_int64(0, -1)),
    "Resize": lambda g, x: g.Resize(x, "", np.float32([1.5, 1.5]), mode="linear", axes=[2, 3]),
    "ReverseSequence": lambda g, x: g.ReverseSequence(x, to_int64(1, 2, 3, 3)),
    "SequenceAt": lambda g, x: g.SequenceAt(g.SplitToSequence(x, axis=2), np.int64(1)),
    "Slice": lambda g, x: g.Slice(x, to_int64(1), to_int64(5), to_int64(2)),
    "SpaceToDepth": lambda g, x: g.SpaceToDepth(x, blocksize=2),
    "Split": lambda g, x: g.Split(x, axis=2, num_outputs=2, outputs=2)[0],
    "Squeeze": lambda g, x: g.Squeeze(g.Unsqueeze(x, to_int64(1)), to_int64(1)),
    "Tile": lambda g, x: g.Tile(x, to_int64(1, 1, 2, 1)),
    "Transpose": lambda g, x: g.Transpose(x, perm=[0, 3, 1, 2]),
    "Unsqueeze": lambda g, x: g.Unsqueeze(x, to_int64(1)),
    "Upsample": lambda g, x: g.Upsample(x, np.float32([1, 1, 2, 2]), mode="linear"),
    "Where": lambda g, x: g.Where(np.eye(6, dtype=bool), x, create_constant(g)),
}  # fmt: skip
CASES |= {"SequenceConstruct": CASES["ConcatFromSequence"], "SplitToSequence": CASES["SequenceAt"]}
OPSETS = {"Upsample": 9, "Swish": 24}
TABLES = (
    op_properties.AFFINE_IN_FIRST_OPS, op_properties.AFFINE_IN_ALL_OPS, op_properties.PRODUCT_OPS,
    op_properties.ELEMENTWISE_OPS, op_properties.EXTREMUM_OPS, op_properties.AVERAGING_OPS,
    op_properties.NON_NEGATIVE_OPS,
)  # fmt: skip
NAMES = sorted(set(CASES).union(*TABLES))


class Operator:
    """A model that applies one operator to an input with a dynamic batch size."""

    def __init__(self, name, dtype):
        g, self.dtype = GraphBuilder(dtype, OPSETS.get(name, 20)), np.dtype(dtype)
        domain, _, op_type = name.rpartition(".")
        apply = CASES.get(name, lambda g, x: getattr(g, op_type)(x, **({"domain": domain} if domain else {})))
        proto = g.model(apply(g, g.input(("n", *SHAPE[1:]), name="x")), domains=["com.microsoft"])
        proto.graph.output[0].CopyFrom(onnx.ValueInfoProto(name=proto.graph.output[0].name))
        options = ort.SessionOptions()
        options.log_severity_level = 4
        self.session, self.model = ort.InferenceSession(proto.SerializeToString(), options), IndexedModel(proto)
        self.rng = np.random.default_rng(0)
        self.run(self.draw())

    def run(self, x):
        return self.session.run(None, {"x": x.astype(self.dtype)})[0]

    def draw(self):
        return self.rng.normal(0, 20, SHAPE).astype(np.float32).astype(np.int64 if self.dtype.kind != "f" else "f8")


@functools.cache
def list_operators(name):
    operators = []
    for dtype in DTYPES:
        try:
            operators.append(Operator(name, dtype))
        except Exception:  # no kernel for this dtype; onnxruntime's exceptions share no narrower base class
            assert dtype is not np.float32
    return operators


def assert_close(actual, expected):
    if actual.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-2)
    else:
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("name", NAMES)
def test_affine_operator_is_additive(name):
    affine_operators = [operator for operator in list_operators(name) if not operator.model.nonlinear_nodes]
    assert bool(affine_operators) >= (name in TABLES[0] | TABLES[1] | TABLES[2])
    for operator in affine_operators:
        a, b = operator.draw(), operator.draw()
        assert_close(operator.run(a) + operator.run(b), operator.run(a + b) + operator.run(0 * a))


@pytest.mark.parametrize("name", NAMES)
def test_equivariant_operator_commutes_with_relation(name):
    operator = list_operators(name)[0]
    node = operator.model.outputs[0].producer
    equivariance = op_properties.get_equivariance(node, operator.model.data_dependent)
    x = operator.draw()
    result = operator.run(x)
    if equivariance is Equivariance.NONE:
        assert name not in op_properties.AVERAGING_OPS | op_properties.EXTREMUM_OPS | op_properties.RECTIFIER_OPS
        return
    has_stack_axis = node.op == "SequenceAt"
    axis_map = [axis and axis - has_stack_axis for axis in get_axis_map(operator.model, node, x.ndim + has_stack_axis)]
    shape = [size if axis in axis_map else 1 for axis, size in enumerate(SHAPE)]
    scale, shift = operator.rng.uniform(0.5, 2, (2, *shape))
    scale *= -1 if equivariance in (Equivariance.SCALE, Equivariance.AFFINE) else 1
    shift *= equivariance in (Equivariance.POSITIVE_AFFINE, Equivariance.AFFINE)
    output_shape = [1 if axis is None else shape[axis] for axis in axis_map]
    assert_close(operator.run(scale * x + shift), scale.reshape(output_shape) * result + shift.reshape(output_shape))


@pytest.mark.parametrize("name", NAMES)
def test_pointwise_batch_axis_is_independent(name):
    for operator in list_operators(name):
        model, tracer, x = operator.model, cropping._AxisTracer(), operator.draw()
        labels = tracer.trace(model, model.nodes, {model.inputs[0]: (-4, -3, -2, -1)}, model.outputs[0])
        is_pointwise = labels is not None and -4 in labels and -4 not in tracer.fixed
        assert is_pointwise >= (name in op_properties.ELEMENTWISE_OPS)
        if is_pointwise:
            assert_close(operator.run(x[1:2]), operator.run(x).take([1], labels.index(-4)))


@pytest.mark.parametrize("name", sorted(op_properties.NON_NEGATIVE_OPS))
def test_non_negative_operator_has_no_negative_output(name):
    for operator in list_operators(name):
        assert not (operator.run(operator.draw()) < 0).any()


@pytest.mark.parametrize("name", ["Div", "ReduceMean", "Resize", "Cast", "CastLike"])
def test_truncating_operator_is_nonlinear_on_integers(name):
    (operator,) = (operator for operator in list_operators(name) if operator.dtype == np.int32)
    assert operator.model.nonlinear_nodes
