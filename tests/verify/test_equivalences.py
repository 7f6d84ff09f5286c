"""Pairs that compute the same function in different ways, and the method by which each passes."""

import numpy as np
import onnx
import pytest

import bnfold
from bnfold.verify.tolerances import MAX_SAMPLED_NODES
from tests import oracle
from tests.builder import GraphBuilder, build_model, build_wide_model
from tests.error_injection import inject_weight_error
from tests.verify.mutants import randomize_names
from tests.verify.text_models import HIDE, IMAGE, VECTORS, Choice, ModelPair, draw

MATRIX, KERNEL, GATES, BIASES = draw(8, 8), draw(4, 4, 3, 3), draw(1, 16, 4), draw(1, 32)
SCALED = "[[s = Mul(x, k) out = Add(s, s)|out = Mul(x, k2)]]"
FACTORS = {"k": 3.0, "k2": 6.0}

IDENTICAL = {
    "explicit default": ModelPair(VECTORS, "y = LeakyRelu[[|<alpha = 0.01>]](x)"),
    "default in prose": ModelPair(
        IMAGE, "y = MaxPool<kernel_shape = [2, 2] [[|, pads = [0, 0, 0, 0], strides = [1, 1] ]]>(x)"),
    "operator version": ModelPair(VECTORS, "s = Equal(x, k) y = Where(s, k, x)", Choice(13, 21), k=1e9),
    "commuted operands": ModelPair(VECTORS, "a = Tanh(x) b = Sigmoid(x) y = Mul([[a, b|b, a]])"),
    "commuted factors": ModelPair(VECTORS, "a = Neg(x) b = MatMul(x, w) y = Mul([[a, b|b, a]])", w=MATRIX),
    "Identity": ModelPair(VECTORS, "[[|j = Identity(k)]] y = Greater(x, [[k|j]])", k=0.5),
    "NaN attribute": ModelPair(
        VECTORS, "y = ai.onnx.ml.Imputer<imputed_value_floats = [0.0], replaced_value_float = nan>(x)"),
    "duplicate node": ModelPair(VECTORS, "a = Pow(x, k) b = [[Pow(x, j)|Identity(a)]] y = Mul(a, b)", k=2.0, j=2.0),
    "branch that cannot execute": ModelPair(
        VECTORS, """n = Size(x) c = Cast<to = 9>(n) y = If(c) <then_branch = a () => (float[4, 8] p) { p = Tanh(x) },
        else_branch = b () => (float[4, 8] q) { q = [[Relu|Neg]](x) }>"""),
}  # fmt: skip
AFFINE = {
    "mask value": ModelPair(
        VECTORS, "s = Add(x, m) y = Softmax(s)", m=Choice(*([v] + [0.0] * 7 for v in (-np.inf, -3e38)))),
    "complete cancellation": ModelPair(
        VECTORS, "[[a = Add(x, k) y = Sub(a, x)|a = Sub(x, x) y = Add(a, k)]]", k=3.0),
    "integer arithmetic": ModelPair("int64[8] x", SCALED.replace("out", "y"), k=3, k2=6),
    "summed LSTM biases": ModelPair(
        "float[3, 2, 4] x", "y = LSTM<hidden_size = 4>(x, w, w, b)", w=GATES,
        b=Choice(BIASES, np.pad(BIASES[:, :16] + BIASES[:, 16:], ((0, 0), (0, 16))))),
    "activation across a transposition": ModelPair(
        IMAGE,
        """c = Conv(x, w) [[t = Transpose<perm = [0, 2, 3, 1]>(c) a = Tanh(t) b = Transpose<perm = [0, 3, 1, 2]>(a)|
        b = Tanh(c)]] y = Conv(b, w)""", w=KERNEL),
    "Cast that one consumer bypasses": ModelPair(
        VECTORS, """[[c = MatMul(x, w)|m = MatMul(x, w) c = Cast<to = 1>(m)]] d = MatMul([[c|m]], w) r = Tanh(d)
        y = Concat<axis = 1>(c, r)""", w=MATRIX),
    "Scan body": ModelPair(
        VECTORS, f"""y = Scan(rows) <num_scan_inputs = 1, [[|scan_input_axes = [0],]]
        body = step (float[8] x) => (float[8] out) {{ {SCALED} }}>""".replace("(rows)", "(x)"), **FACTORS),
    "Loop that carries a sequence": ModelPair(
        VECTORS,
        f"""empty = SequenceEmpty() all = Loop(count, yes, empty) <body = step (int64 i, bool go, seq(float[4, 8]) q)
        => (bool next, seq(float[4, 8]) r) {{ next = Identity(go) {SCALED} r = SequenceInsert(q, out) }}>
        y = ConcatFromSequence<axis = 0>(all)""", 13, count=2, yes=True, **FACTORS),
    "Loop with a rank-1 counter": ModelPair(
        VECTORS, """y = Loop(count, yes) <body = step (int64[1] i, bool go) => (bool next, float[1, 8] out) {
        next = Identity(go) row = Gather(x, i) [[s = Gemm(row, w) out = Neg(s)|out = Gemm<alpha = -1.0>(row, w)]] }>""",
        count=2, yes=True, w=MATRIX),
    "SequenceMap body": ModelPair(
        "float[4, 8] u", f"""parts = SplitToSequence(u) all = SequenceMap(parts) <body = step (float[1, 8] x)
        => (float[1, 8] out) {{ {SCALED} }}> y = ConcatFromSequence<axis = 0>(all)""", **FACTORS),
    "float8 input": ModelPair(
        "float[4, 8] u", "n = Cast<to = 19>(u) x = Cast<to = 1>(n) " + SCALED.replace("out", "y"), 21, **FACTORS),
    "LSTM that onnxruntime cannot construct": ModelPair(
        "float[3, 2, 4] x", SCALED + " y = LSTM<hidden_size = 4, layout = 1>(out, w, w)", w=GATES, **FACTORS),
}  # fmt: skip
SAMPLED = {
    "fused GELU": ModelPair(
        IMAGE, "c = Conv(x, w) [[d = Div(c, r) e = Erf(d) f = Add(e, one) h = Mul(c, half) y = Mul(h, f)|y = Gelu(c)]]",
        20, w=KERNEL, r=2**0.5, one=1.0, half=0.5),
    "fused LayerNormalization": ModelPair(
        VECTORS, """[[m = ReduceMean(x, last) d = Sub(x, m) s = Mul(d, d) v = ReduceMean(s, last) t = Add(v, e)
        r = Sqrt(t) n = Div(d, r) y = Mul(n, g)|y = LayerNormalization(x, g)]]""", last=[-1], e=1e-5, g=MATRIX[0]),
    "negative axis": ModelPair(IMAGE, "y = Softmax<axis = [[3|-1]]>(x)"),
    "reordered axes": ModelPair(IMAGE, "y = ReduceMax(x, a)", a=Choice([2, 3], [-1, 2])),
    "bounds as attributes": ModelPair(
        VECTORS, "y = Clip[[<min = 0.0, max = 6.0>(x)|(x, low, high)]]", Choice(10, 13), low=0.0, high=6.0),
    "flattened Softmax": ModelPair(
        "float[2, 3, 4] x", "[[y = Softmax(x)|f = Flatten(x) s = Softmax(f) y = Reshape(s, shape)]]", Choice(11, 13),
        shape=[2, 3, 4]),
    "Relu fused into Clip": ModelPair(
        VECTORS, "[[r = Relu(x) y = Clip(r, low, high)|y = Clip(x, zero, high)]]", low=-1.0, zero=0.0, high=6.0),
    "swapped pool and Relu": ModelPair(IMAGE, "[[r = Relu(x) y = GlobalMaxPool(r)|p = GlobalMaxPool(x) y = Relu(p)]]"),
    "Pad fused into a pool": ModelPair(
        IMAGE,
        "r = Relu(x) [[p = Pad(r, pads) y = MaxPool<kernel_shape = [3, 3]>(p)|"
        "y = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(r)]]",
        pads=[0, 0, 1, 1] * 2),
    "Where for Relu": ModelPair(
        VECTORS, "m = MatMul(x, w) [[y = Relu(m)|n = Less(m, zero) y = Where(n, zero, m)]]", w=MATRIX, zero=0.0),
    "redundant Relu": ModelPair(IMAGE, "r = Relu(x) p = GlobalMaxPool(r) y = [[Relu|Identity]](p)"),
    "index dtype": ModelPair("int32[8] x", "[[i = Cast<to = 7>(x) y = Gather(t, i)|y = Gather(t, x)]]", t=MATRIX),
}  # fmt: skip
PAIRS = IDENTICAL | AFFINE | SAMPLED


@pytest.mark.parametrize("name", PAIRS)
def test_check_accepts_equivalent_pair(name):
    check = PAIRS[name].check()
    assert (check.verdict, check.reason) == ("same", "")
    methods = {site.method for site in check.runs[0].sites}
    assert ("sampled" in methods, bool(methods)) == (name in SAMPLED, name not in IDENTICAL)
    assert check.notes or name not in SAMPLED


@pytest.mark.parametrize(("count", "verdict"), [(MAX_SAMPLED_NODES, "same"), (MAX_SAMPLED_NODES + 1, "unverified")])
def test_sampling_is_limited_to_small_regions(count, verdict):
    chain = " ".join(f"t{index + 1} = Min(t{index}, k)" for index in range(count))
    pair = ModelPair(VECTORS, f"[[t0 = Identity(x) {chain} y = Identity(t{count})|y = Clip(x, , k)]]", k=0.5)
    assert pair.check().verdict == verdict


def test_many_rewritten_activations_are_sampled_separately():
    def build(g, uses_where):
        y = g.input(name="x")
        for _ in range(2 * MAX_SAMPLED_NODES):
            y = g.conv(y)
            y = g.Where(g.Less(y, 0.0), g.Mul(y, 0.0), y) if uses_where else g.Relu(y)
        return g.conv(y, out="y")

    original, candidate = build_model(lambda g: build(g, False)), build_model(lambda g: build(g, True))
    check = bnfold.check(original, randomize_names(candidate, np.random.default_rng(0)))
    assert check.verdict == "same"
    assert [site.method for site in check.runs[0].sites].count("sampled") == 2 * MAX_SAMPLED_NODES


def test_check_accepts_fold_by_onnxruntime(tmp_path):
    model = build_wide_model()
    oracle.run_model(model, oracle.generate_inputs(model), tmp_path / "optimized.onnx")
    assert bnfold.check(model, tmp_path / "optimized.onnx").verdict == "same"


def build_parallel_branches(g):
    x = g.input(name="x")
    return g.Add(g.conv(g.Relu(g.bn(g.conv(x)))), g.conv(g.Relu(g.bn(g.conv(x)))), out="y")


@pytest.mark.parametrize("seed", range(4))
def test_matching_ignores_names_and_node_order(seed):
    model, rng = build_model(build_parallel_branches), np.random.default_rng(seed)
    check = bnfold.check(model, randomize_names(bnfold.inspect(model).model, rng))
    assert [site.method for site in check.runs[0].sites if site.ok] == ["affine"] * 2
    check = bnfold.check(model, randomize_names(inject_weight_error(model), rng))
    assert (check.verdict, [site.channel for site in check.runs[0].sites if not site.ok]) == ("different", [2])


def rename_values(model, names):
    for node in model.graph.node:
        node.name = ""
        node.input[:], node.output[:] = ([names.get(name, name) for name in side] for side in (node.input, node.output))
    return model


@pytest.mark.parametrize("misleading", ["names", "order"])
def test_matching_recovers_from_misleading_first_guess(misleading):
    model = build_model(build_parallel_branches)
    folded = bnfold.inspect(model).model
    first, second = (node.output[0] for node in folded.graph.node if node.op_type == "Relu")
    names = {first: second, second: first} if misleading == "names" else {first: "a", second: "b"}
    if misleading == "order":
        folded.graph.node[-1].input.reverse()
    assert bnfold.check(model, rename_values(folded, names)).verdict == "same"


def test_wrong_matching_is_no_counterexample():
    body = "[[a = Sin(p) b = Sin(q) c = Sin(r) y = Sum(a, b, c)|e = Sin(q) f = Sin(r) d = Sin(p) y = Sum(e, f, d)]]"
    pair = ModelPair(VECTORS, f"p = Mul(x, i) q = Mul(x, j) r = Mul(x, k) {body}", i=1.0, j=2.0, k=3.0)
    assert pair.check().verdict == "unverified"


def test_name_may_pass_to_tensor_of_another_shape():
    body = "[[r = Relu(x) y = MatMul(r, w)|f = Flatten<axis = 2>(x) r = Relu(f) g = Gemm(r, w) y = Reshape(g, shape)]]"
    assert ModelPair("float[2, 3, 8] x", body, w=MATRIX, shape=[2, 3, 8]).check().verdict == "same"


def test_correlated_cut_points_are_removed():
    body = "a = Mul(x, k) b = Tanh(a) c = Sin(a) [[d = Add(a, x)|d = Mul(x, j)]] z = Sum(b, c, d)" + HIDE
    assert ModelPair(VECTORS, body, k=2.0, j=3.0).check().verdict == "same"


@pytest.mark.parametrize("element_type", [onnx.TensorProto.FLOAT8E4M3FN, onnx.TensorProto.INT4])
def test_check_handles_activations_without_numpy_dtype(element_type):
    g = GraphBuilder(opset=21)
    g.weights.append(onnx.helper.make_tensor("zero", element_type, [], [0]))
    model = g.model(g.bn(g.conv(g.DequantizeLinear(g.QuantizeLinear(g.input(), 0.5, "zero"), 0.5, "zero"))))
    assert bnfold.fold(model).check.runs[0].outputs
    assert bnfold.check(model, inject_weight_error(model)).verdict == "different"
