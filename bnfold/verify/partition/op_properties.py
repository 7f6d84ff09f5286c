"""The operator tables of the check. An operator that is not listed is nonlinear and commutes with no relation.

The rewriter shares none of these tables. tests/verify/test_op_properties.py tests each against onnxruntime.
"""

import enum
from collections.abc import Callable, Container

from bnfold.ir import tensors
from bnfold.ir.graph import BATCH_NORM, Node, Value
from bnfold.ir.tensors import DType, to_numpy_dtype

# A set, since `None in` a tuple of dtypes is true: numpy takes None for float64.
FLOAT_DTYPES: frozenset[DType] = frozenset(tensors.FLOAT_DTYPES)

# These only select, repeat or move the elements of their first input.
DATA_MOVEMENT_OPS = frozenset(
    "CenterCropPad Compress ConcatFromSequence DepthToSpace Dropout Expand Flatten Gather GatherElements GatherND "
    "Identity Reshape ReverseSequence SequenceAt Slice SpaceToDepth Split SplitToSequence Squeeze Tile Transpose "
    "Trilu Unsqueeze".split()
)
CAST_OPS = frozenset({"Cast", "CastLike"})
# Affine in the first input, in all inputs, or in either factor of a product. On integers they are so modulo 2^n.
AFFINE_IN_FIRST_OPS = DATA_MOVEMENT_OPS.union(
    "AveragePool BatchNormalization Col2Im CumSum Div GlobalAveragePool Neg Pad ReduceMean ReduceSum Resize "
    "Upsample".split()
)
AFFINE_IN_ALL_OPS = frozenset("Add Concat Mean SequenceConstruct Sub Sum".split())
PRODUCT_OPS = frozenset("Conv ConvTranspose Gemm MatMul Mul".split())
FLOAT_ONLY_AFFINE_OPS = frozenset("Div Mean ReduceMean Resize Upsample".split())  # these truncate on integers

COMPARISON_OPS = frozenset("Equal Greater GreaterOrEqual Less LessOrEqual".split())
# Each output element depends only on the input elements at the same index, after broadcasting.
ELEMENTWISE_OPS = COMPARISON_OPS.union(
    "Abs Add And Cast Celu Clip Div Elu Erf Exp Gelu HardSigmoid HardSwish Identity LeakyRelu Log Max Mean Min Mish "
    "Mul Neg Not Or Pow PRelu Reciprocal Relu Selu Sigmoid Softplus Softsign Sqrt Sub Sum Swish Tanh Where "
    "com.microsoft.Gelu com.microsoft.QuickGelu".split()
)
CLAMPING_OPS = frozenset("Clip DequantizeLinear GlobalMaxPool MaxPool QuantizeLinear Relu".split())
COMMUTATIVE_OPS = frozenset("And Equal Max Min Mul Or Xor".split())
NON_NEGATIVE_OPS = frozenset("Abs Exp HardSigmoid Relu Sigmoid Softmax Softplus Sqrt".split())
SINGULAR_OPS = frozenset("Div Log Pow Reciprocal Sqrt".split())  # they amplify any absolute error near 0
# These can give equal results on unequal operands: a scale or an operand may move, and a normalization drops a shift.
INVARIANT_OPS = frozenset(
    "Div Einsum GroupNormalization InstanceNormalization LayerNormalization MatMul Max Min Mul".split()
)
RECURRENT_OPS = frozenset({"GRU", "LSTM", "RNN"})
LOOKUP_OPS = frozenset(
    "Compress Gather GatherElements GatherND Pad Resize Slice Split".split()
)  # read part of their first input
SEQUENCE_OPS = frozenset(
    "SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceMap SplitToSequence".split()
)
# For each operator, the first input slot whose values determine the shape of the output.
SIZE_INPUT_SLOTS = dict.fromkeys("ConstantOfShape NonMaxSuppression NonZero Range Unique".split(), 0) | dict.fromkeys(
    "Compress Expand OneHot Pad Reshape Resize Slice Split Tile TopK Upsample".split(), 1
)

_DISCONTINUOUS_OPS = COMPARISON_OPS.union(
    "ArgMax ArgMin Ceil DynamicQuantizeLinear Floor Hardmax IsInf IsNaN Mod NonMaxSuppression NonZero QuantizeLinear "
    "Round Shrink Sign ThresholdedRelu TopK Unique".split()
)
RECTIFIER_OPS = frozenset({"LeakyRelu", "PRelu", "Relu"})
EXTREMUM_OPS = frozenset({"GlobalMaxPool", "MaxPool", "ReduceMax", "ReduceMin"})
# onnxruntime computes these without approximating any function.
ALGEBRAIC_OPS = COMPARISON_OPS.union(
    RECTIFIER_OPS,
    EXTREMUM_OPS,
    "Abs Clip Div Max Min Mul Reciprocal ReduceL2 ReduceSumSquare Shrink Sign Sqrt ThresholdedRelu Where".split(),
)
# Whatever the other inputs are, each output element is a weighted mean of elements of the first input.
AVERAGING_OPS = frozenset(
    "Dropout Expand Gather ReduceMean Reshape Resize SequenceAt Slice Split SplitToSequence Squeeze Tile Unsqueeze "
    "Upsample".split()
)


class Equivariance(enum.Enum):
    """The relations x -> k x + t on a node's first input that pass through to its output."""

    NONE = enum.auto()
    POSITIVE_SCALE = enum.auto()  # k >= 0, t = 0
    POSITIVE_AFFINE = enum.auto()  # k >= 0
    SCALE = enum.auto()  # t = 0
    AFFINE = enum.auto()


def is_affine(node: Node, data_dependent: Container[Value], get_dtype: Callable[[Value], DType | None]) -> bool:
    """Whether `node` is an affine function of its data-dependent inputs, up to floating-point rounding."""
    slots = {slot for slot, value in enumerate(node.inputs) if value in data_dependent}
    if node.op in PRODUCT_OPS:
        return not slots >= {0, 1}
    if node.op in CAST_OPS:
        source, target = get_dtype(node.get_input(0)), get_dtype(node.output)
        return None not in {source, target} and (source == target or {source, target} <= FLOAT_DTYPES)
    if node.op in FLOAT_ONLY_AFFINE_OPS and get_dtype(node.get_input(1 if node.op == "Div" else 0)) not in FLOAT_DTYPES:
        return False
    if node.op == BATCH_NORM and (len(node.outputs) > 1 or node.get_attribute("training_mode")):
        return False
    if node.op == "Einsum":
        return len(slots) == 1
    if node.op == "Where":
        return 0 not in slots
    return node.op in AFFINE_IN_ALL_OPS or (node.op in AFFINE_IN_FIRST_OPS and slots == {0})


def is_discontinuous(node: Node) -> bool:
    """Whether a rounding error in an input can change an output by any amount."""
    if node.op == "Cast":
        return to_numpy_dtype(node.get_attribute("to")) not in FLOAT_DTYPES
    if node.op == "MaxPool":
        return len(node.get_outputs()) > 1
    if node.op.rpartition(".")[2] in _DISCONTINUOUS_OPS:
        return True
    return any(is_discontinuous(inner) for body in node.bodies for inner in body.nodes)


def get_equivariance(node: Node, data_dependent: Container[Value]) -> Equivariance:
    if node.get_optional_input(0) not in data_dependent and node.op != "Gather":  # which may read a scaled table
        return Equivariance.NONE
    if node.op in RECTIFIER_OPS:
        return Equivariance.POSITIVE_SCALE
    if node.op in EXTREMUM_OPS and not any(value.is_used for value in node.get_outputs()[1:]):
        return Equivariance.POSITIVE_AFFINE
    if node.op in AVERAGING_OPS and node.get_attribute("coordinate_transformation_mode") != "tf_crop_and_resize":
        return Equivariance.AFFINE
    if node.op == "Pad" and node.get_attribute("mode", "constant") != "constant":
        return Equivariance.AFFINE
    if node.op == "ReduceSum" or (node.op == "Pad" and node.get_optional_input(2) is None):
        return Equivariance.SCALE
    return Equivariance.NONE
