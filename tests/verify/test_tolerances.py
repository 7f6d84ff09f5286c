"""Each tolerance and each bound, from both sides."""

import ml_dtypes
import numpy as np
import pytest

import bnfold
from bnfold.errors import UnverifiedError
from bnfold.runtime.providers import ExecutionProvider
from bnfold.verify import output_check, tolerances
from bnfold.verify.site import deployed, evaluation
from tests import oracle
from tests.builder import GraphBuilder, add_conv_batch_norm, build_model, build_wide_model, edit_weight, get_weights
from tests.error_injection import inject_weight_error
from tests.verify.text_models import HIDE, IMAGE, VECTORS, Choice, ModelPair, draw

BFLOAT16_OPSET = 22


def build_scaled(factor, dtype):
    """The output does not show the factor."""
    g = GraphBuilder(dtype, BFLOAT16_OPSET)
    return g.model(g.Greater(g.Tanh(g.Mul(g.input((1, 64), name="x"), factor)), 1e4, out="y"))


@pytest.mark.parametrize(
    ("dtype", "errors"),
    [
        (np.float64, (7e-11, 2e-10)),
        (np.float32, (7e-6, 2e-5)),
        (np.float16, (2e-3, 8e-3)),
        (ml_dtypes.bfloat16, (2e-2, 6e-2)),
    ],
)
def test_site_tolerance(dtype, errors):
    verdicts = [bnfold.check(build_scaled(1.0, dtype), build_scaled(1 + error, dtype)).verdict for error in errors]
    assert verdicts == ["same", "different"]


@pytest.mark.parametrize(
    ("dtype", "errors"), [(np.float64, (7e-10, 2e-9)), (np.float32, (7e-5, 2e-4)), (np.float16, (7e-3, 2e-2))]
)
def test_output_tolerance(dtype, errors):
    model = build_model(lambda g: g.Neg(g.input()), dtype=dtype)
    verdicts = [bnfold.check(lambda x, e=error: -x.astype(float) * (1 + e), model).verdict for error in errors]
    assert verdicts == ["same", "different"]


def test_accelerator_tolerance(check_in_process, monkeypatch):
    get_precision = tolerances.get_precision
    monkeypatch.setattr(tolerances, "get_precision", lambda dtypes, is_cpu: get_precision(dtypes, False))
    original = build_scaled(1.0, np.float32)
    verdicts = [check_in_process(original, build_scaled(1 + error, np.float32)).verdict for error in (7e-5, 2e-4)]
    assert verdicts == ["same", "different"]


def check_cancellation(offset, error, dtype=np.float32):
    """Compare x + offset - offset, which rounds as `offset` does, with x + error."""
    models = []
    for is_original in True, False:
        g = GraphBuilder(dtype, BFLOAT16_OPSET)
        x = g.Tanh(g.input((1, 4, 16, 16), name="x"))
        y = g.Sub(g.Add(x, offset), offset) if is_original else g.Add(x, error)
        models.append(g.model(g.Greater(g.Tanh(y), 1e4, out="y")))
    return bnfold.check(*models)


@pytest.mark.parametrize(
    ("dtype", "bound"), [(np.float64, 1e-6), (np.float32, 1e-2), (np.float16, 5e-2), (ml_dtypes.bfloat16, 2e-1)]
)
def test_allowance_is_bounded(dtype, bound):
    offset = 8 * bound / tolerances.get_precision([np.dtype(dtype)], is_cpu=True).site
    assert [check_cancellation(offset, factor * bound, dtype).verdict for factor in (0.5, 2.5)] == [
        "same",
        "unverified",
    ]


def test_allowance_is_limited_to_rounding_error():
    within, beyond = (check_cancellation(100.0, error) for error in (2e-4, 4e-3))
    assert (within.verdict, beyond.verdict) == ("same", "different")
    assert within.runs[0].sites[0].allowance == evaluation.CANCELLATION


def test_fold_of_cancelling_parameters_is_same():
    g = GraphBuilder()
    y = g.Conv(g.input(), g.signed(4, 4, 1, 1), np.full(4, 3e4, np.float32))
    (site,) = bnfold.fold(g.model(g.bn(y, mean=np.full(4, 3e4, np.float32) + g.signed(4)))).check.runs[0].sites
    assert site.error <= site.tolerance


def test_complete_cancellation_is_relative_to_inputs():
    body = "[[a = Mul(x, three) b = Div(a, three) c = Mul(x, k) y = Sub(b, c)|y = Mul(x, rest)]]"
    verdicts = [ModelPair(VECTORS, body, three=3.0, k=1.0, rest=rest).check().verdict for rest in (0.0, 1e-4)]
    assert verdicts == ["same", "different"]


@pytest.mark.parametrize(("offset", "verdict"), [(512.0, "same"), (65536.0, "different")])
def test_shift_at_cut_point_has_bounded_allowance(offset, verdict):
    body = "s = Add(x, k) p = MaxPool<kernel_shape = [2, 2]>(s) z = Sub(p, k)" + HIDE
    assert ModelPair(IMAGE, body, k=Choice(0.0, offset)).check().verdict == verdict


def test_candidate_gets_no_allowance():
    body, offsets = "s = Add(x, j) y = Sub(s, k)", (Choice(1e4, 0.0), Choice(0.0, 1e4))
    verdicts = [ModelPair(VECTORS, body, j=offset, k=offset).check().verdict for offset in offsets]
    assert verdicts == ["same", "different"]


def test_output_allowance_follows_amplification():
    g = GraphBuilder()
    (output,) = bnfold.fold(g.model(g.Sin(g.Mul(g.Tanh(add_conv_batch_norm(g)), 1e4)))).check.runs[0].outputs
    assert 1e-4 < output.error < output.tolerance
    assert output.allowance == output_check.AMPLIFIED


def test_subnormal_float16_weights_may_round():
    def check(weight):
        factors = Choice(*(np.float16([1, 1, 1, value]).reshape(4, 1, 1) for value in (1e-6, weight)))
        return ModelPair(IMAGE.replace("float", "float16"), "y = Mul(x, k)", k=factors).check()

    assert [check(weight).verdict for weight in (1.1e-6, 3e-5)] == ["same", "different"]


def test_user_tolerances_are_those_of_numpy():
    model = build_wide_model()
    folded, sample = bnfold.fold(model).model, oracle.generate_inputs(model)
    assert bnfold.check(model, model, rtol=0, atol=0).ok
    assert bnfold.check(model, inject_weight_error(model), atol=1).ok
    difference = abs(oracle.run_model(model, sample)[0] - oracle.run_model(folded, sample)[0]).max()
    checks = [bnfold.check(model, folded, data=sample, rtol=0, atol=difference * factor) for factor in (0.9, 1.1)]
    assert [check.verdict for check in checks] == ["different", "same"]


def test_user_tolerances_do_not_apply_to_second_shape():
    model = build_model(lambda g: g.bn(g.conv(g.input(("n", 4, "h", "w")))))
    check = bnfold.fold(model, data=np.zeros((1, 4, 1, 1), np.float32), rtol=0, atol=5e-7).check
    assert len(check.shapes) == 2


@pytest.mark.parametrize(
    "pair",
    [
        ModelPair(VECTORS, "y = LeakyRelu<alpha = [[0.1|0.1001]]>(x)"),
        ModelPair(VECTORS, "s = Add(x, k) y = Tanh(s)", k=Choice(0.0, 1e-4)),
        ModelPair(VECTORS, "s = Cast<to = [[1|10]]>(x) y = Cast<to = 1>(s)"),
    ],
    ids=["attribute", "constant term", "float16"],
)
def test_user_tolerances_widen_sites(pair):
    assert [pair.check(rtol=0, atol=atol).verdict for atol in (1e-5, 1e-2)] == ["different", "same"]


def test_large_atol_is_no_relative_tolerance():
    assert ModelPair(VECTORS, "y = Mul(x, k)", k=Choice(1.0, 1.1)).check(atol=0.5).verdict == "different"


def test_float64_falls_back_to_float32():
    def build(g, is_stored):
        slope = g.positive(4, 1, 1)
        return g.PRelu(g.conv(g.input(name="x")), slope if is_stored else g.Exp(np.log(slope)), out="y")

    check = bnfold.check(*(build_model(lambda g, s=stored: build(g, s), dtype=np.float64) for stored in (True, False)))
    assert (check.verdict, len(check.notes)) == ("same", 1)


def add_quantized_conv(g, input_step, has_bias=True):
    scale = np.full(4, 0.004, np.float32)
    weight = g.DequantizeLinear(g.rng.integers(-127, 128, (4, 4, 3, 3), np.int8), scale, np.zeros(4, np.int8), axis=0)
    bias = [g.DequantizeLinear(np.zeros(4, np.int32), scale * np.float32(input_step), axis=0)] if has_bias else []
    return g.Conv(g.add_qdq(g.input(name="x"), input_step), weight, *bias, pads=[1] * 4)


def build_quantized(gamma=1.0, has_bias=True):
    g = GraphBuilder()
    y = g.bn(add_quantized_conv(g, 0.03, has_bias), gamma=np.float32([1, 1, 1, gamma]), beta=np.float32([0, 0, 0, 0.9]))
    return g.model(g.add_qdq(g.Relu(y), zero=np.uint8(0)))


def test_int32_bias_is_allowed_one_step():
    model = build_quantized()
    result = bnfold.fold(model)
    assert result.check.runs[0].sites[0].allowance == evaluation.BIAS_STEP
    (bias,) = (name for name, array in get_weights(result.model).items() if array.dtype == np.int32)
    wrong = edit_weight(result.model, bias, lambda values: np.add.at(values, 1, 3))
    assert bnfold.check(model, wrong).verdict == "different"


def test_bias_step_in_estimated_shift_is_allowed_downstream():
    g = GraphBuilder()
    model = g.model(g.bn(g.MaxPool(add_quantized_conv(g, 0.2), kernel_shape=[2, 2])))
    pooled, last = bnfold.fold(model).check.runs[0].sites
    assert pooled.error < 1e-5 < last.error < last.tolerance


def test_deployed_run_finds_bias_overflow():
    """The integer kernels round a float bias to int32 at the product of the scales."""
    result = bnfold.fold(build_quantized(has_bias=False))
    assert [site.method for site in result.check.runs[0].sites] == ["affine", "deployed"]
    conv = next(node for node in result.model.graph.node if node.op_type == "Conv")
    scale = next(node.input[1] for node in result.model.graph.node if node.output[0] == conv.input[1])
    wrong = edit_weight(result.model, scale, lambda values: np.multiply.at(values, 3, 1e-7))
    wrong = edit_weight(wrong, conv.input[2], lambda values: values.put(3, 0.9 + 1e-7 * (values[3] - 0.9)))
    check = bnfold.check(build_quantized(1e-7, has_bias=False), wrong)
    assert (check.verdict, [site.method for site in check.runs[0].sites if not site.ok]) == ("different", ["deployed"])


@pytest.mark.parametrize(
    ("candidate_steps", "original_steps", "verdict"),
    [(1, 0, "same"), (2, 0, "different"), (3, 2, "same"), (5, 99, "same"), (6, 99, "different")],
)
def test_deployed_tolerance(candidate_steps, original_steps, verdict, check_in_process, monkeypatch):
    def measure(context, model, output, feed):
        return original_steps if model is context.original else candidate_steps

    monkeypatch.setattr(deployed, "_measure_fusion_error", measure)
    assert check_in_process(build_quantized(), bnfold.inspect(build_quantized()).model).verdict == verdict


def test_environment_error_is_no_difference(check_in_process, monkeypatch):
    def run(provider, session, feed):
        raise UnverifiedError("out of memory")

    monkeypatch.setattr(ExecutionProvider, "run", run)
    pair = ModelPair(IMAGE, "y = Conv(x, w)", w=Choice(draw(4, 4, 1, 1), draw(4, 4, 1, 1, seed=1)))
    assert check_in_process(pair.build(0), pair.build(1)).verdict == "unverified"
