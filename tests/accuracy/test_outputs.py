"""The metrics and thresholds of `compare`, and how it reads data and labels."""

import math

import numpy as np
import pytest
from onnx import TensorProto

import bnfold
from tests.accuracy.models import (
    CLASS_COUNT,
    IMAGES,
    build_classifier,
    build_offset_model,
    build_unary_model,
    compute_logits,
    convert_classifier,
)
from tests.builder import GraphBuilder

LABELS = np.random.default_rng(0).integers(CLASS_COUNT, size=len(IMAGES))
IDENTITY = build_offset_model(0.0)
ROWS = np.eye(3, dtype=np.float32)
LENIENT_THRESHOLDS = {"min_sqnr_db": -1e9, "min_cosine_similarity": -1, "min_top1_agreement": 0, "max_top1_drop": 1}


@pytest.mark.parametrize("format_name", ["qdq", "qoperator", "dynamic", "float16-inside"])
def test_metrics_match_numpy(format_name):
    reference, candidate = build_classifier(), convert_classifier(format_name)
    expected, actual = compute_logits(reference), compute_logits(candidate)
    report = bnfold.compare(reference, candidate, data=IMAGES, labels=LABELS)
    accuracies = [np.mean(logits.argmax(1) == LABELS) for logits in (expected, actual)]
    assert (report.ok, report.sample_count, report.layers) == (True, len(IMAGES), ())
    assert report.outputs[0]._asdict() == pytest.approx(
        {
            "name": "logits",
            "sqnr_db": 20 * np.log10(np.linalg.norm(expected) / np.linalg.norm(actual - expected)),
            "cosine_similarity": np.vdot(expected, actual) / np.linalg.norm(expected) / np.linalg.norm(actual),
            "max_absolute_error": np.abs(actual - expected).max(),
            "non_finite_count": 0,
            "top1_agreement": np.mean(expected.argmax(1) == actual.argmax(1)),
            "reference_top1": accuracies[0],
            "candidate_top1": accuracies[1],
            "top1_drop": accuracies[0] - accuracies[1],
        }
    )


def test_float16_inputs_and_outputs_are_cast():
    report = bnfold.compare(build_classifier(), convert_classifier("float16"), data=IMAGES)
    assert 55 < report.outputs[0].sqnr_db < 85
    assert len(report.notes) == 1


def test_static_batch_size_is_padded_without_changing_metrics():
    candidate = convert_classifier("qdq")
    expected = bnfold.compare(build_classifier(), candidate, data=IMAGES, labels=LABELS, per_layer=True)
    actual = bnfold.compare(build_classifier(7), candidate, data=IMAGES, labels=LABELS, per_layer=True)
    assert actual.sample_count == len(IMAGES)
    assert actual.outputs[0][1:] == pytest.approx(expected.outputs[0][1:], rel=1e-4)
    assert actual.layers[0].local_sqnr_db == pytest.approx(expected.layers[0].local_sqnr_db, rel=1e-4)


def test_iterator_is_read_to_its_end_with_its_labels():
    batches = ((ROWS[[index % 3]], np.array([0])) for index in range(90))
    report = bnfold.compare(IDENTITY, build_offset_model([2.0, 0, 0]), data=batches)
    assert report.sample_count == 90
    assert report.outputs[0][-4:] == pytest.approx((1 / 3, 1 / 3, 1, -2 / 3))


@pytest.mark.parametrize("labels", [[0, 1, 1], [[0], [1], [1]], [0.0, 1.0, 1.0], ROWS[[0, 1, 1]]])
def test_labels_may_be_indices_or_one_hot(labels):
    assert bnfold.compare(IDENTITY, IDENTITY, data=ROWS, labels=labels).outputs[0].reference_top1 == 2 / 3


def test_identical_outputs_meet_strictest_thresholds():
    for data in ROWS + 0.1, ROWS * 0:
        report = bnfold.compare(IDENTITY, IDENTITY, data=data, min_sqnr_db=1e9, min_cosine_similarity=1)
        assert (report.ok, report.outputs[0].sqnr_db) == (True, math.inf)


@pytest.mark.parametrize(
    ("name", "met", "missed"),
    [
        ("min_sqnr_db", 5.5, 5.6),
        ("min_cosine_similarity", 0.88, 0.89),
        ("min_top1_agreement", 0.99, 0.991),
        ("max_top1_drop", 0.01, 0.009),  # 0.99 - 0.98 > 0.01 in floating point
    ],
)
def test_threshold_decides_ok(name, met, missed):
    data, labels = np.tile(np.float32([1, 0, 0]), (100, 1)), np.zeros(100, int)
    data[0], labels[1] = [0.1, 0, 0], 2
    candidate = build_offset_model([0, 0.525, 0])
    for limit, is_ok in (met, True), (missed, False):
        report = bnfold.compare(IDENTITY, candidate, data=data, labels=labels, **{name: limit})
        assert report.ok is bool(report) is is_ok
        assert [(result.name, result.limit, result.ok) for result in report.thresholds] == [(name, limit, is_ok)]


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("sides", [(0,), (1,), (0, 1)])
def test_non_finite_output_misses_every_threshold(value, sides):
    models = [build_offset_model([value, 0, 0]) if side in sides else IDENTITY for side in (0, 1)]
    report = bnfold.compare(*models, data=ROWS, labels=[0, 1, 2], **LENIENT_THRESHOLDS)
    assert [result.ok for result in report.thresholds] == [False] * 4
    assert (report.outputs[0].non_finite_count, report.outputs[0].sqnr_db) == (3, -math.inf)


def test_non_finite_output_without_classes_misses_top1_threshold():
    def build_two_outputs(offset):
        g = GraphBuilder()
        x = g.input(("batch", 3), name="x")
        return g.model(g.Relu(x, out="scores"), g.Add(g.ReduceMax(x), offset, out="peak"))

    assert bnfold.compare(build_two_outputs(0.0), build_two_outputs(1.0), data=ROWS, min_top1_agreement=1)
    assert not bnfold.compare(build_two_outputs(0.0), build_two_outputs(math.nan), data=ROWS, min_top1_agreement=1)


def test_output_of_another_shape_misses_thresholds():
    models = [build_unary_model(lambda g, x, bound=bound: g.NonZero(g.Greater(x, bound))) for bound in (0.5, -1.0)]
    report = bnfold.compare(*models, data=ROWS, min_sqnr_db=-1e9, min_cosine_similarity=-1)
    assert [result.ok for result in report.thresholds] == [False, False]


def test_string_output_is_skipped_or_rejected():
    g = GraphBuilder()
    x = g.input(("batch", 3), name="x")
    text, scores = g.Cast(x, to=TensorProto.STRING, out="text"), g.Relu(x, out="scores")
    report = bnfold.compare(g.model(text, scores), g.model(text, scores), data=ROWS)
    assert ([output.name for output in report.outputs], len(report.notes)) == (["scores"], 1)
    with pytest.raises(bnfold.UsageError):
        bnfold.compare(g.model(text), g.model(text), data=ROWS)


def test_float64_model_without_kernel_runs_as_float32():
    g = GraphBuilder(np.float64)
    model = g.model(g.conv(g.conv(g.input((1, 4, 8, 8)))))
    report = bnfold.compare(model, model, data=IMAGES.astype(np.float64), per_layer=True)
    assert (report.outputs[0].sqnr_db, len(report.layers), len(report.notes)) == (math.inf, 3, 2)


@pytest.mark.parametrize(
    "keywords",
    [
        {"data": None},
        {"data": []},
        {"data": iter([])},
        {"data": ROWS[:0]},
        {"labels": [0, 1]},
        {"labels": [0, 1, 2, 0]},
        {"labels": [1, 2, 3]},
        {"labels": [-1, 0, 1]},
        {"labels": [0.5, 1, 2]},
        {"labels": ["cat", "dog", "cat"]},
        {"labels": np.ones((3, 3))},
        {"max_top1_drop": 0.01},
        {"data": [(ROWS, np.array([0, 1]))], "max_top1_drop": 0.01},
        {"min_sqnr_db": math.nan},
        {"min_sqnr_db": "20"},
        {"min_top1_agreement": 99},
        {"providers": ["cpu", "cuda"]},
    ],
    ids=str,
)
def test_invalid_argument_is_usage_error(keywords):
    with pytest.raises(bnfold.UsageError):
        bnfold.compare(IDENTITY, IDENTITY, **{"data": ROWS, **keywords})


def test_missing_input_is_usage_error():
    g = GraphBuilder()
    model = g.model(g.Add(g.input((3, 3), name="x"), g.input((3, 3), name="z")))
    with pytest.raises(bnfold.UsageError, match="'z'"):
        bnfold.compare(model, model, data={"x": ROWS})


@pytest.mark.parametrize("keywords", [{"labels": [0, 1, 2]}, {"min_top1_agreement": 0.5}])
@pytest.mark.parametrize("shape", [(3,), (3, 1), (3, 3, 3)])
def test_top1_needs_output_with_classes(shape, keywords):
    model, data = build_offset_model(0.0, shape), np.ones(shape, np.float32)
    with pytest.raises(bnfold.UsageError):
        bnfold.compare(model, model, data=data, **keywords)
    report = bnfold.compare(model, model, data=[(data, np.arange(3))])  # such as the targets of a regression
    assert (report.outputs[0].top1_agreement, len(report.notes)) == (None, 1)


def test_different_signatures_need_by_position():
    g = GraphBuilder()
    renamed = g.model(g.Add(g.input(("batch", 3), name="input"), 0.25, out="output"))
    with pytest.raises(bnfold.ModelError):
        bnfold.compare(IDENTITY, renamed, data=ROWS)
    report = bnfold.compare(IDENTITY, renamed, data=ROWS, by_position=True, per_layer=True)
    assert (report.outputs[0].max_absolute_error, report.layers[0].tensor) == (0.25, "y")


def test_candidate_that_does_not_run_is_unverified():
    candidate = build_unary_model(lambda g, x: g.Gather(x, np.int64([0, 1, 7])))
    candidate.graph.output[0].CopyFrom(IDENTITY.graph.output[0])
    with pytest.raises(bnfold.UnverifiedError):
        bnfold.compare(IDENTITY, candidate, data=ROWS)
