"""The check as a whole: what it reports, which shapes it runs, and models that run only in part."""

import logging

import numpy as np
import onnx
import pytest
from onnx import helper

import bnfold
from bnfold.reports.check_summary import RowKind, iter_typed_rows
from bnfold.verify import output_check
from tests import oracle
from tests.builder import (
    CHANNEL_COUNT,
    DEFAULT_SHAPE,
    GraphBuilder,
    add_conv_batch_norm,
    build_model,
    build_wide_model,
    to_int64,
)
from tests.error_injection import inject_weight_error
from tests.verify.text_models import HIDE, IMAGE, VECTORS, Choice, ModelPair, draw

DYNAMIC_SHAPE = "n", CHANNEL_COUNT, "h", "w"
HIDING_TAILS = {
    "none": lambda g, y: y,
    "saturation": lambda g, y: g.Sigmoid(g.Sub(g.Tanh(y), 20.0)),
    "ArgMax": lambda g, y: g.ArgMax(g.ReduceMean(g.Tanh(y), to_int64(2, 3)), axis=1),
    "TopK": lambda g, y: g.TopK(y, to_int64(1), outputs=2)[1],
    "quantizer": lambda g, y: g.QuantizeLinear(y, 100.0),
    "random": lambda g, y: g.Mul(y, g.RandomNormalLike(y)),
    "no finite value": lambda g, y: g.Sqrt(g.Neg(g.Exp(y))),
}


def list_failures(check):
    return [comparison for comparison in check.runs[0].sites if not comparison.ok]


def get_row_kinds(check):
    return {row.kind for row in iter_typed_rows(check, verbose=False)}


@pytest.mark.parametrize("tail", HIDING_TAILS)
def test_failure_names_tensor_and_channel(tail):
    model = build_model(lambda g: HIDING_TAILS[tail](g, add_conv_batch_norm(g, out="feature")))
    check = bnfold.check(model, inject_weight_error(model))
    assert (check.verdict, check.ok, bool(check)) == ("different", False, False)
    assert [(failure.tensor, failure.channel) for failure in list_failures(check)] == [("feature", 2)]
    assert bnfold.fold(model).check.ok


def test_failure_lists_nodes_and_attributes():
    pair = ModelPair(
        IMAGE,
        "c = Conv<dilations = [ [[1, 1|2, 2]] ], pads = [ [[1, 1, 1, 1|2, 2, 2, 2]] ]>(x, w) y = Neg(c)",
        w=draw(4, 4, 3, 3),
    )
    check = pair.check()
    (failure,) = list_failures(check)
    assert failure.original_nodes == failure.candidate_nodes == ("Conv 'c'", "Neg 'y'")
    assert len(failure.attribute_differences) == 2
    assert get_row_kinds(check) >= {RowKind.ORIGINAL, RowKind.CANDIDATE, RowKind.ATTRIBUTE}


def test_check_stops_at_first_failure_unless_reporting(tmp_path):
    models = build_wide_model(), inject_weight_error(build_wide_model(), layer=1)
    (stopped,), (complete,) = bnfold.check(*models).runs, bnfold.check(*models, junit=tmp_path / "report.xml").runs
    assert ([site.ok for site in stopped.sites], stopped.skipped) == ([True, False], 2)
    assert ([site.ok for site in complete.sites], complete.skipped) == ([True, False, True], 0)


def test_debug_log_has_one_record_for_each_site(caplog):
    with caplog.at_level(logging.DEBUG, "bnfold.verify"):
        (run,) = bnfold.fold(build_wide_model()).check.runs
    assert sum(record.name == "bnfold.verify" for record in caplog.records) == len(run.sites) + run.identical == 4


def test_check_reports_input_source():
    model = build_model(add_conv_batch_norm)
    assert bnfold.check(model, model).input_source == "random"
    assert bnfold.check(model, model, data=oracle.generate_inputs(model)).input_source == "supplied"


@pytest.mark.parametrize(
    "pair",
    [
        ModelPair("float[4, 8] [[x|u]]", "y = Tanh([[x|u]])"),
        ModelPair("float[ [[4|n]], 8] x", "y = Tanh(x)"),
        ModelPair(VECTORS, "y = Cast<to = [[1|11]]>(x)"),
        ModelPair(VECTORS, "y = Reshape(x, shape)", shape=Choice([32], [7])),
        ModelPair(VECTORS, "y = [[Tanh|Log]](x)"),
    ],
    ids=["input name", "input shape", "output dtype", "run error", "NaN"],
)
def test_check_rejects_plain_difference(pair):
    assert pair.check().verdict == "different"


def test_constant_is_not_same_as_random_output():
    body = "y = [[Dropout(x, ratio, yes)|Identity(zeros)]]"
    assert not ModelPair(VECTORS, body, ratio=0.5, yes=True, zeros=np.zeros((4, 8))).check().ok


def test_by_position_ignores_names_and_static_sizes():
    original = build_model(lambda g: g.bn(g.conv(g.input(DYNAMIC_SHAPE, name="x")), out="y"))
    other = build_model(lambda g: g.bn(g.conv(g.input((2, CHANNEL_COUNT, 5, 7), name="input")), out="output"))
    assert bnfold.check(original, other).verdict == "different"
    assert bnfold.check(original, other, by_position=True).inputs == (("x", (2, CHANNEL_COUNT, 5, 7)),)
    assert bnfold.check(original, bnfold.inspect(other).model, by_position=True).verdict == "same"
    assert bnfold.check(original, inject_weight_error(other), by_position=True).verdict == "different"


def test_lossy_conversion_is_named():
    original = build_model(lambda g: g.conv(g.Relu(g.conv(g.input(name="x"))), out="y"))
    quantized = build_model(lambda g: g.conv(g.add_qdq(g.conv(g.input(name="x"))), out="y"))
    half = build_model(lambda g: g.conv(g.Relu(g.conv(g.input(name="x"))), out="y"), dtype=np.float16)
    for candidate in quantized, half:
        check = bnfold.check(original, candidate)
        assert (check.verdict, bool(check.conversion)) == ("different", True)
    assert not bnfold.check(original, inject_weight_error(original)).conversion
    assert bnfold.check(original, half, rtol=1e-2, atol=1e-2).verdict == "same"
    assert bnfold.check(original, inject_weight_error(half), rtol=1e-3, atol=1e-3).verdict == "different"


def test_ties_that_flip_are_left_to_sites():
    def build(g):
        y = g.Div(g.Tanh(g.bn(g.conv(g.input((1, CHANNEL_COUNT, 32, 32))))), 2.0)
        return g.ArgMax(g.Concat(y, g.Tanh(g.Atanh(y)), axis=0), axis=0)

    (output,) = bnfold.fold(build_model(build)).check.runs[0].outputs
    assert (output.error, output.allowance) == (1, output_check.DISCONTINUOUS)


def test_check_compares_strings_maps_and_sequences():
    g = GraphBuilder()
    scores = g.bn(g.Gemm(g.input((2, CHANNEL_COUNT)), g.signed(CHANNEL_COUNT, CHANNEL_COUNT)))
    named = g.ZipMap(scores, domain="ai.onnx.ml", classlabels_strings=list("abcd"))
    labels = g.Gather(np.array(list("abcd"), object), g.TopK(scores, to_int64(3), outputs=2)[1])
    ragged = g.SplitToSequence(labels, to_int64(1, 2), axis=1)
    model = g.model(helper.make_empty_tensor_value_info(named), labels, ragged, domains=["ai.onnx.ml"])
    outputs = bnfold.check(model, bnfold.inspect(model).model).runs[0].outputs
    assert [(output.ok, output.tolerance < 1) for output in outputs] == [(True, True)] * 3


def list_input_shapes(function, shape):
    check = bnfold.fold(build_model(lambda g: function(g, g.input(shape, name="x")))).check
    return [dict(shapes)["x"] for shapes in check.shapes]


def test_second_shape_runs_only_where_it_can_matter():
    def convolve(g, x):
        return g.Reshape(g.Tanh(g.bn(g.conv(x))), to_int64(0, -1))

    assert list_input_shapes(convolve, ("n", 4, 8, 8)) == [(3, 4, 8, 8)]
    assert list_input_shapes(convolve, DYNAMIC_SHAPE) == [(3, 4, 64, 64), (1, 4, 33, 63)]
    assert list_input_shapes(lambda g, x: g.bn(g.Gemm(x, g.signed(4, 4))), ("n", 4)) == [(3, 4)]
    assert len(list_input_shapes(lambda g, x: g.bn(g.Reshape(g.conv(x), to_int64(0, 4, -1))), ("n", 4, 2, 2))) == 2


def test_second_shape_falls_back_to_even_sizes():
    def build(g, x):
        return g.SpaceToDepth(g.Tanh(g.bn(g.conv(x))), blocksize=2)

    assert list_input_shapes(build, DYNAMIC_SHAPE) == [(3, 4, 64, 64), (1, 4, 96, 32)]


def test_missing_second_shape_gets_note():
    model = build_model(lambda g: g.Reshape(g.Tanh(g.bn(g.conv(g.input(DYNAMIC_SHAPE)))), to_int64(3, 4, 64 * 64)))
    check = bnfold.fold(model).check
    assert (len(check.shapes), len(check.notes)) == (1, 1)


def build_plugin_model(has_pair_after, is_declared=False, domain="vendor"):
    g = GraphBuilder()
    middle = g.Plugin(add_conv_batch_norm(g), domain=domain)
    model = g.model(g.info(g.bn(g.conv(middle)) if has_pair_after else middle, DEFAULT_SHAPE), domains=["vendor"])
    model.graph.value_info.extend([g.info(middle, DEFAULT_SHAPE)] * is_declared)
    return model


@pytest.mark.parametrize("arguments", [(False,), (False, False, ""), (True,), (True, True)])
def test_unknown_operator_does_not_stop_sites(arguments):
    model = build_plugin_model(*arguments)
    check = bnfold.fold(model).check
    assert (check.runs[0].outputs, len(check.notes)) == ((), 1)
    assert bnfold.check(model, inject_weight_error(model, layer=-1)).verdict == "different"


def test_change_of_unknown_shape_is_unverified():
    def build(factor):
        g = GraphBuilder()
        return g.model(g.info(g.Mul(g.Plugin(g.input(), domain="vendor"), factor), DEFAULT_SHAPE), domains=["vendor"])

    assert bnfold.check(build(2.0), build(3.0)).verdict == "unverified"


def test_region_that_does_not_run_is_unverified():
    check = ModelPair(IMAGE, "z = Conv(x, w)" + HIDE, w=Choice(draw(4, 5, 1, 1), draw(4, 5, 1, 1, seed=1))).check()
    assert (check.verdict, check.runs[0].sites) == ("unverified", ())


def test_unsupported_opset_is_unverified(tmp_path):
    model = build_model(add_conv_batch_norm)
    model.opset_import[0].version = 99
    assert bnfold.fold(model, verify=False).folded
    with pytest.raises(bnfold.UnverifiedError) as caught:
        bnfold.fold(model, tmp_path / "out.onnx")
    assert caught.value.result.check.verdict == "unverified"
    assert not list(tmp_path.iterdir())


def test_missing_custom_op_library_is_usage_error(tmp_path):
    with pytest.raises(bnfold.UsageError):
        bnfold.fold(build_model(add_conv_batch_norm), custom_ops=tmp_path / "missing.so")


def test_endless_loop_is_unverified(cli, tmp_path):
    g = GraphBuilder()
    body = GraphBuilder(parent=g)
    _, condition, state = body.input((), np.int64), body.input((), bool), body.input()
    graph = body.graph(body.info(body.Identity(condition), (), bool), body.Neg(state))
    output = g.info(g.Loop("", np.array(True), add_conv_batch_norm(g), body=graph), DEFAULT_SHAPE)
    onnx.save(g.model(output), tmp_path / "model.onnx")
    assert cli("fold", tmp_path / "model.onnx", "--timeout", 0.2).exit_code == 3
    assert bnfold.fold(build_model(add_conv_batch_norm)).check.ok
