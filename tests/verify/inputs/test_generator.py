"""Generated inputs: their shapes, values and ranges."""

import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import bnfold
from bnfold.options import parse_check_config
from bnfold.verify.inputs.distributions import VARIED_DISTRIBUTIONS
from bnfold.verify.inputs.generator import InputGenerator
from bnfold.verify.inputs.sample import Sample
from bnfold.verify.inputs.signature import merge_input_infos
from bnfold.verify.partition.model import IndexedModel
from tests.builder import CHANNEL_COUNT, GraphBuilder, build_model, edit_weight, to_int64
from tests.error_injection import inject_weight_error
from tests.verify.inputs.models import IMAGES, MASK, ONE_INPUT, TWO_INPUTS


def get_checked_shapes(model, **options):
    return dict(bnfold.fold(model, **options).check.inputs)


def create_generator(proto, **options):
    model = IndexedModel(proto)
    return InputGenerator(model, merge_input_infos(model, model), parse_check_config(options))


def generate_first_sample(generator):
    return next(generator.generate_samples(next(generator.iterate_requests())))


def build_identity(dtype, shape=(2000,)):
    return build_model(lambda g: g.Identity(g.input(shape, dtype, name="x")))


def test_check_reports_selected_dynamic_sizes():
    assert get_checked_shapes(TWO_INPUTS) == {"x": (3, CHANNEL_COUNT, 64, 64), "m": (3, 1, 1, 1)}
    shape = 5, CHANNEL_COUNT, 7, 9
    assert get_checked_shapes(TWO_INPUTS, shapes={"x": shape}) == {"x": shape, "m": (5, 1, 1, 1)}


def test_check_tries_sizes_until_model_runs():
    g = GraphBuilder()
    features = g.Flatten(g.bn(g.conv(g.input(("n", "c", "h", "w"), name="x"))))
    model = g.model(g.Gemm(features, g.signed(CHANNEL_COUNT * 28 * 28, 2)))
    assert get_checked_shapes(model) == {"x": (1, CHANNEL_COUNT, 28, 28)}


def test_check_runs_every_shape_option(cli, tmp_path):
    onnx.save(TWO_INPUTS, tmp_path / "m.onnx")
    options = [word for shape in ("n=5", "h=7", "w=9", "n=2", "n=4") for word in ("--shape", shape)]
    document = json.loads(cli("fold", tmp_path / "m.onnx", "--json", *options).stdout)
    assert document["check"]["shapes"] == [{"x": [n, CHANNEL_COUNT, 7, 9], "m": [n, 1, 1, 1]} for n in (5, 2, 4)]


def test_bench_times_every_shape():
    shapes = [{"n": 1, "h": 2}, {"x": (2, CHANNEL_COUNT, 3, 3)}]
    timings = bnfold.bench(ONE_INPUT, ONE_INPUT, shapes=shapes, seconds=0.01).timings
    assert [dict(timing.inputs)["x"] for timing in timings] == [(1, CHANNEL_COUNT, 2, 64), (2, CHANNEL_COUNT, 3, 3)]


def test_check_treats_zero_dim_as_static():
    g = GraphBuilder()
    cache, x = g.input((1, CHANNEL_COUNT, 0, 3), name="cache"), g.input((1, CHANNEL_COUNT, 2, 3), name="x")
    check = bnfold.fold(g.model(g.bn(g.conv(g.Concat(cache, x, axis=2))))).check
    assert dict(check.inputs)["cache"] == (1, CHANNEL_COUNT, 0, 3)
    assert check.runs[0].outputs


def test_second_shape_has_distinct_sizes():
    selector = create_generator(build_identity(np.float32, "nabcd")).shape_selector
    assert len(set(next(selector.propose_second_shapes({"x": (1, 2, 2, 2, 2)}))["x"])) == 5


def test_check_is_reproducible_by_seed():
    first, repeated, other = (bnfold.fold(ONE_INPUT, seed=seed, samples=3).check for seed in (1, 1, 2))
    assert first == repeated != other
    assert first.samples == 3


def test_generator_draws_indices_booleans_and_pixels():
    g = GraphBuilder()
    embedded = g.Gather(g.signed(5, 1), g.input((2000,), np.int64))
    casts = [g.Cast(g.input((2000, 1), dtype), to=TensorProto.FLOAT) for dtype in (np.uint8, bool, np.int32)]
    arrays = generate_first_sample(create_generator(g.model(g.Sum(embedded, *casts)))).inputs.values()
    assert [(array.min(), array.max()) for array in arrays] == [(0, 4), (0, 255), (False, True), (0, 1)]


def test_generator_gives_sequences_their_full_length():
    g = GraphBuilder()
    x, lengths = g.input(("time", 2, 4), name="x"), g.input((2,), np.int32, name="lengths")
    model = g.model(g.RNN(x, g.signed(1, 4, 4), g.signed(1, 4, 4), "", lengths, hidden_size=4))
    inputs = generate_first_sample(create_generator(model)).inputs
    assert inputs["lengths"].tolist() == [len(inputs["x"])] * 2


def test_generator_follows_batch_norm_statistics():
    g = GraphBuilder()
    normalized = g.bn(g.input((500, 4), name="x"), mean=np.float32([0, 0, 1e5, 0]), var=np.float32([1, 1, 1e6, 1]))
    model = g.model(g.Gemm(normalized, g.signed(4, 4)))
    x = generate_first_sample(create_generator(model)).inputs["x"]
    np.testing.assert_allclose([x[:, 2].mean(), *x.std(0)], [1e5, 1, 1, 1e3, 1], rtol=0.2)
    folded = bnfold.fold(model).model
    damaged = edit_weight(folded, folded.graph.node[0].input[1], lambda weight: np.multiply.at(weight, 2, 1.01))
    assert bnfold.check(model, damaged).verdict == "different"


@pytest.mark.parametrize(
    ("dtype", "bounds", "expected"),
    [
        (np.float32, (0, 255), (0, 255)),
        (np.float16, (-1e9, 0), (-65504, 0)),
        (np.int64, (2.5, 9.5), (3, 9)),
        (np.uint8, (-5, 16), (0, 16)),
        (bool, (1, 255), (1, 1)),
    ],
)
def test_generator_spans_input_range(dtype, bounds, expected):
    x = generate_first_sample(create_generator(build_identity(dtype), input_ranges={"x": bounds})).inputs["x"]
    assert x.dtype == dtype
    low, high = float(x.min()), float(x.max())
    assert expected[0] <= low <= high <= expected[1]
    assert high - low >= 0.99 * (expected[1] - expected[0])


@pytest.mark.parametrize("shape", [(), (0, 2), (50,), (2, 3, 9, 9)])
@pytest.mark.parametrize("dtype", [np.float16, np.uint8])
def test_varied_distributions_respect_shape_dtype_and_range(shape, dtype):
    generator = create_generator(build_identity(dtype, shape), input_ranges={"x": (0, 255)})
    for distribution in VARIED_DISTRIBUTIONS:
        x = generator.complete_sample(Sample({}), {"x": shape}, 0, distribution).inputs["x"]
        assert (type(x), x.shape, x.dtype) == (np.ndarray, shape, dtype)
        assert np.all((x >= 0) & (x <= 255))


def test_input_range_option_makes_outputs_comparable(cli, tmp_path):
    onnx.save(build_model(lambda g: g.bn(g.conv(g.Acosh(g.Sub(g.input(), 50.0))))), path := tmp_path / "m.onnx")
    for options, output_count in ([], 0), (["--input-range", "60,70"], 1):
        document = json.loads(cli("fold", path, "--json", "-o", tmp_path / "out.onnx", *options).stdout)
        assert len(document["check"]["runs"][0]["outputs"]) == output_count
    assert cli("fold", path, "--input-range", "x=1").exit_code == 2


@pytest.mark.parametrize(
    ("data", "source", "generated"),
    [(None, "random", ("x", "m")), ({"x": IMAGES}, "mixed", ("m",)), ((IMAGES, MASK), "supplied", ())],
)
def test_generator_reports_input_source(data, source, generated):
    generator = create_generator(TWO_INPUTS, data=data)
    assert generate_first_sample(generator).generated == generated
    assert generator.input_source == source


RESTRICTED_INPUTS = {
    "logarithm": lambda g: g.Log(g.Add(g.input(), 1e-6)),
    "mask": lambda g: g.Softmax(g.Where(g.Cast(g.input((4, 4, 4, 64)), to=9), -np.inf, g.input((4, 4, 4, 64)))),
    "resized mask": lambda g: g.Softmax(
        g.Where(g.Cast(g.Resize(g.input((64,)), "", np.float32([2])), to=9), -np.inf, g.input((4, 4, 4, 128)))
    ),
    "channels after Sub": lambda g: g.Sub(g.input(("n", "c", "h", "w")), 0.5),
    "channels last": lambda g: g.Transpose(g.Pad(g.input(("n", 5, 5, "c")), to_int64(*[0] * 7, 1)), perm=[0, 3, 1, 2]),
    "sum of dims": lambda g: g.Mul(
        g.Concat(g.input((1, 4, 2, "past")), g.input((1, 4, 2, "new")), axis=3), g.input((1, 1, 1, "total"))
    ),
    "no rank": lambda g: g.input(None),
}


@pytest.mark.parametrize("case", RESTRICTED_INPUTS)
def test_generated_inputs_reach_outputs(case):
    assert bnfold.fold(build_model(lambda g: g.bn(g.conv(RESTRICTED_INPUTS[case](g))))).check.runs[0].outputs


def add_empty_selection(g):
    rows = g.Squeeze(g.NonZero(g.Greater(g.input((5,)), 99.0)), to_int64(0))
    return g.Gather(g.input((5, CHANNEL_COUNT, 3, 3)), rows)


@pytest.mark.parametrize(
    "add_prefix",
    [
        add_empty_selection,
        lambda g: g.Tanh(g.Unsqueeze(g.Gather(add_empty_selection(g), np.int64(0)), to_int64(0))),
        lambda g: g.Tanh(g.Cast(g.input((2, CHANNEL_COUNT, 3, 3), object), to=TensorProto.FLOAT)),
    ],
    ids=["empty tensor", "failing node", "string input"],
)
def test_check_compares_regions_that_random_inputs_do_not_reach(add_prefix):
    model = build_model(lambda g: g.bn(g.conv(add_prefix(g))))
    check = bnfold.fold(model).check
    assert check.notes
    assert not check.runs[0].outputs
    assert bnfold.check(model, inject_weight_error(model)).verdict == "different"


def test_check_compares_regions_if_no_proposed_shape_runs():
    g = GraphBuilder()
    model = g.model(g.Reshape(g.bn(g.conv(g.input((1, 4, "h", "w"), name="x"))), to_int64(4, 13, 17)))
    check = bnfold.fold(model).check
    assert check.notes
    assert not check.runs[0].outputs
    assert bnfold.check(model, inject_weight_error(model)).verdict != "same"
    assert bnfold.fold(model, shapes={"x": (1, 4, 13, 17)}).check.runs[0].outputs
    with pytest.raises(bnfold.UnverifiedError):
        bnfold.fold(model, shapes={"x": (1, 4, 13, 18)})


@pytest.mark.parametrize(
    "options",
    [
        {"shapes": {"y": [1]}},
        {"shapes": {"x": [1, 3, 5, 5]}},
        {"shapes": {"x": [1, CHANNEL_COUNT, 10**6, 10**6]}},
        {"shapes": (1, CHANNEL_COUNT, 5, 5)},
        {"shapes": {"n": [1, 2]}},
        {"shapes": {"n": 0}},
        {"input_ranges": {"y": (0, 1)}},
        {"input_ranges": {"x": (1, 0)}},
        {"input_ranges": {"x": (0, np.inf)}},
        {"input_ranges": {"x": (1e40, 1e41)}},
        {"input_ranges": {"x": 255}},
        {"input_ranges": (0, 255)},
        {"providers": [("cpu", {})]},
        {"provider": "cpu"},
        {"timeout": 0},
        {"samples": 0},
        {"rtol": np.nan},
    ],
    ids=str,
)
def test_fold_rejects_invalid_run_options(options):
    with pytest.raises(bnfold.UsageError):
        bnfold.fold(ONE_INPUT, **options)
