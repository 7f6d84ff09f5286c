"""Pairs that compute different functions, although their outputs agree on most random inputs."""

import numpy as np
import pytest

import bnfold
from tests.verify.text_models import DYNAMIC_IMAGE, HIDE, IMAGE, VECTORS, Choice, ModelPair, draw, replace_elements

MATRIX, KERNEL, TABLE, GATES = draw(8, 8), draw(4, 4, 3, 3), draw(600, 4), draw(1, 12, 4)
SEQUENCE, STEPS, INTEGERS = "float[1, t, 4] x", "float[3, 2, 4] x", "int64[8] x"
BRANCHES = """peak0 = ReduceMax<keepdims = 0>(x) is_large = Greater(peak0, huge)
    y = If(is_large) <then_branch = a () => (float[4, 8] scaled) { scaled = Mul(x, k) },
                      else_branch = b () => (float[4, 8] squashed) { squashed = Tanh(x) }>"""
LOOP = """y, unused = Loop(count, yes, x, x) <body = step (int64 i, bool go, float[4, 8] s, float[4, 8] t)
    => (bool next, float[4, 8] s1, float[4, 8] t1) { next = Identity(go) t1 = Neg(t) BODY }>"""


def build_mask_pair(mask_value):
    body = "s = MatMul(x, w) off = Sub(one, mask) m = Mul(off, large) z = Add(s, m)" + HIDE
    return ModelPair(f"{VECTORS}, float[4, 8] mask", body, w=Choice(MATRIX, 1.01 * MATRIX), one=1.0, large=mask_value)


def build_gru_pair(weight=GATES, recurrence=GATES, bias=(0.0,) * 24, attributes=""):
    body = f"z = GRU<hidden_size = 4 {attributes}>(x, w, r, b)" + HIDE
    return ModelPair(STEPS, body, w=Choice(GATES, weight), r=Choice(GATES, recurrence), b=Choice([[0.0] * 24], [bias]))


DIFFERENT = {
    # Small terms beside large ones
    "weights beside a mask": build_mask_pair(-1e9),
    "weights beside the lowest mask": build_mask_pair(float(np.finfo(np.float32).min)),
    "bias beside a mask": ModelPair(
        f"{VECTORS}, float[4, 8] mask", "s = Add(x, b) off = Sub(one, mask) m = Mul(off, large) z = Add(s, m)" + HIDE,
        b=Choice(0.5, 0.6), one=1.0, large=-1e9),
    "bias of a layer beside a mask": ModelPair(
        f"{VECTORS}, float[4, 8] mask",
        "s = Gemm(x, w, b) off = Sub(one, mask) m = Mul(off, large) z = Add(s, m)" + HIDE,
        w=MATRIX, b=Choice(MATRIX[0], -MATRIX[0]), one=1.0, large=-1e9),
    "epsilon": ModelPair(VECTORS, "s = Mul(x, x) t = Add(s, e) y = Sqrt(t)", e=Choice(1e-12, 1e-11)),
    "float16 epsilon": ModelPair(
        "float16[8] x", "t = Add(x, e) y = Sqrt(t)", e=Choice(np.float16(1e-7), np.float16(0))),
    "weights beside a large bias": ModelPair(VECTORS, "s = Mul(x, k) y = Add(s, huge)", k=Choice(1e-3, 2e-3)),
    "small input beside a large one": ModelPair(
        f"{VECTORS}, float[4, 8] u", "s = Mul(u, k) y = Add(x, s)", k=Choice(1e-8, 2e-8)),
    "small output channel": ModelPair(
        "float[1, 50, 3] x", "y = Mul(x, k)", k=Choice([1e6, 1e6, 1e-3], [1e6, 1e6, 2e-3])),
    "small weight column": ModelPair(
        VECTORS, "y = MatMul(x, w)", w=Choice(*(replace_elements(MATRIX, 3, value) for value in (1e-8, -1e-8)))),
    "small input scale": ModelPair(
        IMAGE, "s = Mul(x, k) y = Conv(s, w)", w=KERNEL,
        k=Choice(*(replace_elements(np.ones((4, 1, 1)), 1, value) for value in (1e-8, 2e-8)))),
    "gain that overflows large probes": ModelPair(VECTORS, "z = Mul(x, k)" + HIDE, k=Choice(1e25, 2e25)),
    "inserted cancellation": ModelPair(VECTORS, "[[z = Identity(x)|s = Add(x, huge) z = Sub(s, huge)]]" + HIDE),
    "NaN for infinity": ModelPair(
        VECTORS, "z = Add(x, m)" + HIDE, m=Choice(*([v] + [0.0] * 7 for v in (-np.inf, np.nan)))),
    "mask value in a fully masked row": ModelPair(
        VECTORS, "s = Add(x, m) z = Softmax(s)" + HIDE,
        m=Choice(*(replace_elements(np.zeros((4, 8)), 0, value) for value in (-1e30, -np.inf)))),
    # Dtypes
    "integer divisor": ModelPair(INTEGERS, "y = Div(x, k)", k=Choice(86400, 3600)),
    "integer mean": ModelPair(INTEGERS, "[[s = ReduceMean(x) y = Mul(s, k)|s = Mul(x, k) y = ReduceMean(s)]]", k=8),
    "last bit of a large integer": ModelPair(INTEGERS, "y = Add(x, k)", k=Choice(2**60, 2**60 + 1)),
    "boolean routing": ModelPair("bool[3] x", "y = Gather(x, i)", i=Choice([0], [1])),
    "string routing": ModelPair("string[3] x", "y = Gather(x, i)", i=Choice([0], [1])),
    "integer width": ModelPair(INTEGERS, "s = Cast<to = [[7|6]]>(x) y = Cast<to = 7>(s)"),
    "float16 round trip": ModelPair(VECTORS, "s = Cast<to = [[1|10]]>(x) z = Cast<to = 1>(s)" + HIDE),
    "bfloat16 round trip": ModelPair(VECTORS, "s = Cast<to = [[1|16]]>(x) z = Cast<to = 1>(s)" + HIDE),
    "float16 round trip in a mixed model": ModelPair(
        f"{VECTORS}, float16[1] u",
        "v = Cast<to = 1>(u) s = Cast<to = [[1|10]]>(x) t = Cast<to = 1>(s) z = Add(t, v)" + HIDE),
    "removed upcast": ModelPair(
        "float16[8] x", "f = Cast<to = [[1|10]]>(x) s = Exp(f) y = Cast<to = 10>(s)"),
    "float32 round trip": ModelPair(
        "double[8] x", "s = Cast<to = [[11|1]]>(x) t = Cast<to = 11>(s) y = IsNaN(t)"),
    # Constants and attributes of nonlinear nodes
    "bound": ModelPair(VECTORS, "y = Clip(x, low, high)", low=0.0, high=Choice(6e4, 7e4)),
    "threshold": ModelPair(VECTORS, "s = Sigmoid(x) y = Greater(s, k)", k=Choice(2.0, 2.001)),
    "large identifier": ModelPair(VECTORS, "y = Equal(x, k)", k=Choice(200000.0, 200001.0)),
    "phase offset": ModelPair(VECTORS, "s = Add(x, k) z = Sin(s)" + HIDE, k=Choice(1e5, 1e5 + 0.5)),
    "table row": ModelPair(INTEGERS, "y = Gather(t, x)", t=Choice(TABLE, replace_elements(TABLE, (599, 1), 0))),
    "table row with another axis attribute": ModelPair(
        INTEGERS, "y = Gather<axis = [[0|-2]]>(t, x)", t=Choice(TABLE, replace_elements(TABLE, 599, 0))),
    "float attribute": ModelPair(VECTORS, "s = Abs(x) y = LeakyRelu<alpha = [[0.1|0.1001]]>(s)"),
    "integer attribute": ModelPair(VECTORS, "y = ArgMin<select_last_index = [[0|1]]>(x)"),
    "string attribute": ModelPair(VECTORS, 'z = Gelu<approximate = "[[none|tanh]]">(x)' + HIDE, 20),
    "axis": ModelPair(IMAGE, "z = Softmax<axis = [[1|2]]>(x)" + HIDE),
    "operator version": ModelPair(IMAGE, "s = Softmax<axis = 1>(x) y = Greater(s, huge)", Choice(12, 13)),
    # Other nonlinear nodes
    "dropped bound": ModelPair(VECTORS, "y = Clip(x, low [[, high|]])", low=0.0, high=1e7),
    "dropped tiny bound": ModelPair(VECTORS, "s = Sigmoid(x) t = Sub(s, k) y = [[Relu|Identity]](t)", k=1e-6),
    "bound after a mean": ModelPair(
        "float16[1, 4096] x", "s = ReduceMean(x) y = [[Identity(s)|Min(s, k)]]", k=np.float16(2e4)),
    "one element of a reduction": ModelPair(
        "float[20000] x", "s = [[Identity(x)|Slice(x, start, end)]] y = ReduceMax(s)", start=[0], end=[-1]),
    "bound beside a mask": ModelPair(
        VECTORS, "c = [[Identity(x)|Min(x, k)]] y = Add(c, m)", k=100.0, m=[-1e30] + [0.0] * 7),
    "one of two conditions": ModelPair(
        VECTORS, "[[a = Greater(x, j) b = Less(x, k) y = And(a, b)|a = Greater(x, k) b = Less(x, j) y = And(a, b)]]",
        j=1000.0, k=1001.0),
    "integer clamp": ModelPair(INTEGERS, "y = [[Identity(x)|Max(x, k)]]", k=-(10**12)),
    "ties": ModelPair(VECTORS, "s = Mul(x, three) y = [[Less|LessOrEqual]](s, k)", three=3.0, k=7.0),
    "NaN guard": ModelPair(VECTORS, "[[n = IsNaN(x) y = Where(n, k, x)|y = Identity(x)]]", k=0.0),
    "epsilon of a fused norm": ModelPair(
        VECTORS, "[[n = ReduceL2(x)|s = ReduceSumSquare(x) t = Add(s, e) n = Sqrt(t)]] y = Reciprocal(n)", e=1e-10),
    # Relations
    "sign before Relu": ModelPair(VECTORS, "s = Mul(x, k) t = Relu(s) z = Mul(t, k)" + HIDE, k=Choice(1.0, -1.0)),
    "shift before Relu": ModelPair(VECTORS, "s = Add(x, k) t = Relu(s) y = Sub(t, k)", k=Choice(50.0, 51.0)),
    "scale before Tanh": ModelPair(VECTORS, "s = Mul(x, k) t = Tanh(s) y = Div(t, k)", k=Choice(1e-4, 2e-4)),
    "scale that is not undone": ModelPair(VECTORS, "s = Mul(x, k) z = Relu(s)" + HIDE, k=Choice(1.0, 1.001)),
    "scale within a pool's window": ModelPair(
        "float[2, 3, 4] x", "s = Mul(x, k) z = GlobalMaxPool(s)" + HIDE, k=Choice([1.0] * 4, [1, 1, 1, 0.5])),
    "scale along a gathered axis": ModelPair(
        f"{VECTORS}, int64[8] i",
        "[[s = Mul(x, k) z = Gather<axis = 1>(s, i)|s = Gather<axis = 1>(x, i) z = Mul(s, k)]]" + HIDE,
        k=np.arange(1.0, 9)),
    "transposition": ModelPair(IMAGE, "s = Transpose<perm = [0, 1, [[2, 3|3, 2]] ]>(x) z = Tanh(s)" + HIDE),
    "operands in different layouts": ModelPair(
        "float[4, 4, 4] x", """a = Abs(x) [[z = Mul(x, a)|s = Transpose<perm = [0, 2, 1]>(x)
        t = Transpose<perm = [1, 0, 2]>(a) p = Mul(s, t) z = Transpose<perm = [0, 2, 1]>(p)]]""" + HIDE),
    # Control flow and recurrent layers
    "branch that is not taken": ModelPair(VECTORS, BRANCHES, k=Choice(2.0, 2.01)),
    "later iteration": ModelPair(
        VECTORS, LOOP.replace("BODY", "n = Cast<to = 1>(i) d = Mul(n, k) s1 = Add(s, d)"), count=1, yes=True,
        k=Choice(1.0, -1.0)),
    "loop state that grows": ModelPair(
        "float[1] x", """y = Loop(count, yes, x) <body = step (int64 i, bool go, float[] s) => (bool next, float[] t) {
        next = Identity(go) m = [[ReduceMean|ReduceSum]](s) t = Concat<axis = 0>(s, m) }>""", count=1, yes=True),
    "loop state": ModelPair(VECTORS, LOOP.replace("BODY", "s1 = Tanh([[s|t]])"), count=1, yes=True),
    "input weights of a GRU": build_gru_pair(weight=1.01 * GATES),
    "recurrent weights of a GRU": build_gru_pair(recurrence=1.01 * GATES),
    "bias of a GRU": build_gru_pair(bias=[0.0] * 23 + [1.0]),
    "reset bias of a GRU": build_gru_pair(
        bias=[0.0] * 11 + [1.0] + [0.0] * 11 + [-1.0], attributes=", linear_before_reset = 1"),
    # Sizes and crops
    "static batch size": ModelPair("float[n, 6] x", "y = Reshape(x, s)", s=Choice([0, -1], [3, -1])),
    "batch size in a constant": ModelPair("float[n, 8] x", "y = Mul(x, k)", k=Choice(np.ones(8), np.ones((3, 8)))),
    "batch size on axis 1": ModelPair(
        "float[n, 5] x", "t = Transpose(x) s = Tanh(t) y = Slice(s, start, end, axis)", start=[0],
        end=Choice([1], [-2]), axis=[1]),
    "mean over the batch": ModelPair(
        "float[n, 4, 200, 200] x", "m = ReduceMean(x, a) z = Sub(x, m)" + HIDE, a=Choice([2, 3], [0, 2, 3])),
    "mean for a sum": ModelPair(IMAGE, "z = [[ReduceMean|ReduceSum]](x, a)" + HIDE, a=[2]),
    "padding of odd sizes": ModelPair(
        DYNAMIC_IMAGE, 'z = Conv<strides = [2, 2], [[auto_pad = "SAME_UPPER"|pads = [0, 0, 1, 1] ]]>(x, w)' + HIDE,
        w=KERNEL),
    "padding of every residue": ModelPair(
        DYNAMIC_IMAGE, 'z = Conv<strides = [3, 3], auto_pad = "SAME_[[UPPER|LOWER]]">(x, w)' + HIDE, w=KERNEL),
    "height for width": ModelPair(
        "float[1, 4, 20, 30] x",
        "c = Conv(x, w) s = Shape<[[start = 2, end = 3|start = 3]]>(x) f = Cast<to = 1>(s) z = Div(c, f)" + HIDE,
        w=KERNEL),
    "far border": ModelPair(
        "float[1, 4, 41, 41] x", "z = Conv<strides = [3, 3], pads = [0, 0, [[0, 0|1, 1]] ]>(x, w)" + HIDE, w=KERNEL),
    "one pixel": ModelPair(
        IMAGE, "c = Conv<pads = [1, 1, 1, 1]>(x, w) z = Add(c, p)" + HIDE, w=KERNEL,
        p=Choice(np.zeros((40, 40)), replace_elements(np.zeros((40, 40)), (30, 35), 1))),
    "tap that mostly reads padding": ModelPair(
        IMAGE, "z = Conv<dilations = [8, 8], pads = [8, 8, 8, 8], strides = [2, 2]>(x, w)" + HIDE,
        w=Choice(KERNEL, replace_elements(KERNEL, (0, 0, 0, 0), 0))),
    "tap that reads only padding at the tested sizes": ModelPair(
        SEQUENCE, "t = Transpose<perm = [0, 2, 1]>(x) y = Conv<dilations = [256], pads = [256, 256]>(t, w)",
        w=Choice(KERNEL[..., 0], replace_elements(KERNEL[..., 0], (..., 0), 0))),
    "axis of size 1 at the tested sizes": ModelPair(
        DYNAMIC_IMAGE, "p = MaxPool<kernel_shape = [1, 1], strides = [64, 64]>(x) y = Global[[Average|Max]]Pool(p)"),
    "change beyond an unchanged bound": ModelPair(
        SEQUENCE, "s = Slice(x, start, end, axis) y = Mul(s, k)", start=[512], end=[2**62], axis=[1],
        k=Choice(2.0, 3.0)),
    "bound below the tested sizes": ModelPair(
        "float[t] x", "s = Shape(x) m = Max(s, k) y = ConstantOfShape(m)", k=Choice(16, 8)),
    "slice bound": ModelPair(
        SEQUENCE, "y = Slice(x, start, end, axis)", start=[0], end=Choice([2**62], [512]), axis=[1]),
    "bound on a data-dependent size": ModelPair(
        VECTORS, "m = Greater(x, huge) i = NonZero(m) y = Slice(i, start, end, axis)", start=[0],
        end=Choice([20], [10]), axis=[1]),
    "bound in shape arithmetic": ModelPair(
        SEQUENCE, "s = Shape(x) m = Min(s, k) y = ConstantOfShape(m)", k=Choice(300, 200)),
    "diagonal": ModelPair("float[n, n] x", "y = Trilu(x, k)", k=Choice(-256, -128)),
    "squeezed size of 1": ModelPair("float[2, 1, t] x", "y = Squeeze(x [[, a|]])", a=[1]),
    "table sliced by a size": ModelPair(
        SEQUENCE, "n = Shape<start = 1, end = 2>(x) p = Slice(t, start, n) y = Add(x, p)", start=[0],
        t=Choice(TABLE, replace_elements(TABLE, 500, 0))),
}  # fmt: skip

UNVERIFIED = {
    "table of another size": ModelPair(INTEGERS, "y = Gather(t, x)", t=Choice(TABLE, np.pad(TABLE, ((0, 8), (0, 0))))),
    "threshold for a computed value": ModelPair(
        INTEGERS, "b = Equal(x, zero) [[s = Mul(x, j) a = Equal(s, k) y = Or(a, b)|y = Identity(b)]]", zero=0, j=7,
        k=8638),
    "bound beyond any probe": ModelPair(
        SEQUENCE, "y = Slice(x, start, end, axis)", start=[0], end=Choice([2**62], [10**9]), axis=[1]),
    "result that no probe changes": ModelPair(VECTORS, "s = [[Tanh|Softsign]](x) y = Mul(s, zero)", zero=0.0),
    "result that is always empty": ModelPair(VECTORS, "s = [[Tanh|Softsign]](x) y = Slice(s, zero, zero)", zero=[0]),
    "branch without a counterpart": ModelPair(VECTORS, f"[[{BRANCHES}|y = Tanh(x)]]", k=2.0),
    "table in attributes": ModelPair(
        INTEGERS, "[[s = ai.onnx.ml.LabelEncoder<keys_int64s = [70123], values_int64s = [2]>(x)|"
        "s = Identity(k)]] y = Add(x, s)", k=-1),
    "random operator": ModelPair(VECTORS, "z = Dropout(x, ratio, mode)" + HIDE, ratio=0.5, mode=Choice(True, False)),
    "no finite value": ModelPair(VECTORS, "s = Mul(x, k) y = Add(s, nan)", k=Choice(1.0, 2.0), nan=np.nan),
    "branch that no tested shape takes": ModelPair(
        "float[n, 8] x",
        BRANCHES.replace("peak0 = ReduceMax<keepdims = 0>(x)", "n = Size(x) peak0 = Cast<to = 1>(n)").replace("[4, 8]",
        "[]"),
        k=Choice(2.0, 3.0)),
}  # fmt: skip


@pytest.mark.parametrize("name", DIFFERENT)
def test_check_finds_difference(name):
    pair = DIFFERENT[name]
    assert pair.check().verdict == "different"
    assert bnfold.check(pair.build(0), pair.build(0)).verdict == "same"


@pytest.mark.parametrize("name", DIFFERENT)
def test_stricter_tolerances_accept_no_difference(name):
    assert DIFFERENT[name].check(rtol=1e-11, atol=1e-11).verdict == "different"


@pytest.mark.parametrize("name", UNVERIFIED)
def test_check_does_not_decide_unreached_change(name):
    assert UNVERIFIED[name].check().verdict == "unverified"


@pytest.mark.parametrize("name", ["epsilon", "float attribute", "bound", "integer divisor"])
def test_loose_atol_disables_no_comparison(name):
    assert DIFFERENT[name].check(rtol=0, atol=5e-4).verdict == "different"


@pytest.mark.parametrize(
    ("name", "mismatch", "probe"),
    [
        ("epsilon", "values", "constant term"),
        ("weights beside a large bias", "values", "linear part"),
        ("NaN for infinity", "non-finite", ""),
        ("static batch size", "shape", ""),
        ("bfloat16 round trip", "dtype", ""),
        ("integer attribute", "attribute", ""),
    ],
)
def test_failure_has_mismatch_kind(name, mismatch, probe):
    (failure,) = (site for site in DIFFERENT[name].check().runs[0].sites if not site.ok)
    assert (failure.mismatch, failure.probe) == (mismatch, probe)
