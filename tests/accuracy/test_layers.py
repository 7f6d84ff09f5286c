"""`compare` with `per_layer`."""

import math
import tracemalloc

import numpy as np
import onnx
import pytest

import bnfold
from bnfold.accuracy.job import compare
from bnfold.accuracy.metrics import compute_sqnr_db, measure_error
from bnfold.options import CheckConfig, CompareOptions
from tests.accuracy.models import (
    IMAGES,
    STATIC_FORMATS,
    build_classifier,
    build_unary_model,
    convert_classifier,
    convert_model,
    edit_initializer,
    get_node,
)
from tests.builder import GraphBuilder

INT8_FORMATS = [*STATIC_FORMATS, "dynamic"]
NODES_BY_TENSOR = {
    "x": ("conv1",),
    "stem": ("conv1", "relu1", "pool"),
    "pooled": ("pool", "conv2", "add"),
    "hidden": ("conv2", "clip2", "conv3"),
    "branch": ("conv3", "add"),
    "sum": ("add", "flatten"),
    "features": ("flatten", "fc"),
    "logits": ("fc",),
}


def build_classifier_with_outlier():
    """One huge filter of "conv2", whose output Clip removes, leaves few quantization levels for the other filters."""
    factors = np.float32([-300, 1, 1, 1]).reshape(4, 1, 1, 1)
    weight_name = get_node(build_classifier(), "conv2").input[1]
    return edit_initializer(build_classifier(), weight_name, lambda w: np.where(factors < 0, abs(w), w) * factors)


def rank_layers(reference, candidate, data=IMAGES):
    return bnfold.compare(reference, candidate, data=data, per_layer=True).layers


@pytest.mark.parametrize("format_name", [*INT8_FORMATS, "float16", "float16-inside"])
def test_intact_conversion_has_every_layer_and_no_large_error(format_name):
    report = bnfold.compare(build_classifier(), convert_classifier(format_name), data=IMAGES, per_layer=True)
    in_order = sorted(report.layers, key=lambda layer: layer.position)
    assert [(layer.tensor, layer.nodes) for layer in in_order] == list(NODES_BY_TENSOR.items())
    local_sqnrs = [layer.local_sqnr_db for layer in report.layers]
    assert local_sqnrs == sorted(local_sqnrs)
    assert local_sqnrs[0] > (60 if "float16" in format_name else 30)
    assert in_order[-1].sqnr_db == pytest.approx(report.outputs[0].sqnr_db, abs=5 if "float16" in format_name else 0.5)


@pytest.mark.parametrize("format_name", INT8_FORMATS)
@pytest.mark.parametrize(("node_name", "tensor"), [("conv1", "stem"), ("conv2", "hidden"), ("conv3", "branch")])
def test_damaged_weight_scale_affects_only_its_layer(format_name, node_name, tensor):
    scale_name = f"{get_node(build_classifier(), node_name).input[1]}_scale"
    damaged = edit_initializer(convert_classifier(format_name), scale_name, lambda scale: scale * np.float32(0.7))
    first, second, *_ = rank_layers(build_classifier(), damaged)
    assert first.tensor == tensor
    assert first.local_sqnr_db < 20 < 30 < second.local_sqnr_db


@pytest.mark.parametrize("factor", [20, 0.1])
@pytest.mark.parametrize("format_name", ["qdq", "qoperator"])
@pytest.mark.parametrize("tensor", ["x", "stem", "hidden", "branch"])
def test_damaged_activation_scale_is_not_attributed_to_consumers(format_name, tensor, factor):
    """MaxPool shares the scale of "stem", and QOperator nodes can only be fed quantized inputs."""
    name = tensor
    if format_name == "qoperator" and tensor in ("stem", "hidden"):
        name = get_node(build_classifier(), NODES_BY_TENSOR[tensor][0]).output[0]
    damaged = edit_initializer(
        convert_classifier(format_name), f"{name}_scale", lambda scale: scale * np.float32(factor)
    )
    first, second, *_ = rank_layers(build_classifier(), damaged)
    assert first.tensor == tensor
    assert second.local_sqnr_db > first.local_sqnr_db + 3


@pytest.mark.parametrize("format_name", INT8_FORMATS)
def test_excluding_nodes_of_worst_layer_restores_accuracy(format_name):
    reference = build_classifier_with_outlier()
    before = bnfold.compare(reference, convert_model(reference, format_name), data=IMAGES, per_layer=True)
    worst = before.layers[0]
    after = bnfold.compare(reference, convert_model(reference, format_name, worst.nodes), data=IMAGES)
    assert (worst.tensor, before.notes) == ("hidden", ())
    assert after.outputs[0].sqnr_db > before.outputs[0].sqnr_db + 10


@pytest.mark.parametrize("format_name", ["float16", "float16-inside"])
def test_float16_overflow_is_counted_although_cpu_hides_it(format_name):
    g = GraphBuilder()
    x = g.Conv(g.input(("batch", 1, 1, 2), name="x"), np.float32([[[[4]]]]), name="up", out="large")
    x = g.Conv(x, np.float32([[[[0.25]]]]), name="down", out="restored")
    reference, data = g.model(g.Neg(x, out="y")), np.float32([[[[60000, 1]]]] * 3)
    candidate = convert_model(reference, format_name)
    report = bnfold.compare(reference, candidate, data=data, per_layer=True, min_sqnr_db=0)
    layers = {layer.tensor: layer for layer in report.layers}
    assert (report.outputs[0].non_finite_count, report.ok) == (0, False)
    assert report.layers[0][:5] == ("large", ("up", "down"), -math.inf, -math.inf, 3)
    assert (layers["y"].non_finite_count, layers["y"].sqnr_db) == (0, -math.inf)
    blocked = convert_model(reference, format_name, report.layers[0].nodes)
    assert {tensor.data_type for tensor in blocked.graph.initializer} == {onnx.TensorProto.FLOAT}


@pytest.mark.parametrize("is_output", [True, False])
def test_float16_overflow_before_cast_to_float32_is_counted(is_output):
    g = GraphBuilder()
    x = g.Conv(g.input((1, 1, 1, 2), name="x"), np.float32([[[[4]]]]), out="large")
    reference = g.model(x if is_output else g.Neg(x, name="blocked"))
    candidate = convert_model(reference, "float16-inside", ["blocked"])
    first, *_ = rank_layers(reference, candidate, np.float32([[[[60000, 1]]]]))
    assert (first.tensor, first.non_finite_count) == ("large", 1)


def test_loss_from_graph_optimizations_gets_note():
    """With its consumer "conv3" quantized, onnxruntime quantizes the weights of "conv2" when it loads the model."""
    reference = build_classifier_with_outlier()
    report = bnfold.compare(reference, convert_model(reference, "qdq", ["conv2", "clip2"]), data=IMAGES, per_layer=True)
    assert report.outputs[0].sqnr_db < 15 < 30 < report.layers[0].local_sqnr_db
    assert len(report.notes) == 1


def test_unnamed_nodes_are_not_listed():
    """An empty name in `nodes_to_exclude` would exclude every unnamed node."""
    model = build_unary_model(lambda g, x: g.Neg(x))
    for node in model.graph.node:
        node.name = ""
    assert [layer.nodes for layer in rank_layers(model, model, np.ones((1, 3), np.float32))] == [(), (), ()]


def test_integer_tensors_sequences_and_subgraphs_connect_layers():
    def build_graph(g, x):
        rows = g.SplitToSequence(g.Gather(g.signed(3, 3), g.ArgMax(x, axis=1, keepdims=0), out="embedded"))
        joined, branch = g.ConcatFromSequence(rows, axis=0, out="joined"), GraphBuilder(parent=g)
        body = branch.graph(branch.Neg(joined))
        return g.If(
            g.Greater(g.ReduceMax(x, keepdims=0, out="peak"), 0.0), then_branch=body, else_branch=body, out="if"
        )

    model = build_unary_model(build_graph)
    layers = rank_layers(model, model, np.eye(3, dtype=np.float32))
    assert {layer.tensor: layer.sqnr_db for layer in layers} == dict.fromkeys(
        ["x", "embedded", "joined", "peak", "if", "y"], math.inf
    )


def test_unrelated_tensors_of_equal_name_are_unverified():
    def build_model(width):
        g = GraphBuilder()
        x = g.MatMul(g.input((1, 3), name="x"), g.signed(3, width), out="hidden")
        return g.model(g.MatMul(x, g.signed(width, 3), out="y"))

    with pytest.raises(bnfold.UnverifiedError):
        rank_layers(build_model(4), build_model(5), np.ones((1, 3), np.float32))


def test_memory_depends_on_neither_sample_count_nor_depth(tmp_path):
    g, shape = GraphBuilder(), (1, 50_000)
    x = g.input(shape, name="x")
    for _ in range(60):
        x = g.Neg(x)
    onnx.save(g.model(x), path := str(tmp_path / "model.onnx"))
    items = ([np.ones(shape, np.float32)] if index < 100 else [] for index in range(101))
    tracemalloc.start()
    report = compare(path, path, CheckConfig(), CompareOptions(None, True, {}), items.__next__, lambda fraction: None)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (report.sample_count, len(report.layers)) == (100, 61)
    assert peak_bytes < 100 * 4 * math.prod(shape)


@pytest.mark.parametrize("magnitude", [1e-30, 1, 1e30])
def test_measure_error_is_scale_invariant_and_ignores_masks(magnitude):
    for mask in [], [-math.inf]:
        expected, actual = np.float32([[magnitude, *mask], [1.1 * magnitude, *mask]])
        with np.errstate(all="ignore"):
            signal, noise, non_finite_count = measure_error(expected, actual)
        assert (compute_sqnr_db(signal, noise), non_finite_count) == (pytest.approx(20, abs=1e-4), 0)
