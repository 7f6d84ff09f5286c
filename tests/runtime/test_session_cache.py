"""A subgraph that runs in a cached session must compute what it does in a session of its own."""

import numpy as np
import onnx
import pytest

from bnfold.ir.constant_evaluator import ConstantEvaluator
from bnfold.ir.graph import Graph
from bnfold.ir.tensors import BFLOAT16
from bnfold.runtime import session_cache
from bnfold.runtime.providers import ExecutionProvider
from bnfold.runtime.sessions import SessionFactory
from bnfold.runtime.subgraph_runner import NodeError, SubgraphRunner
from bnfold.storage.reader import read_model
from tests.builder import CHANNEL_COUNT, DEFAULT_SHAPE, GraphBuilder, to_int64

INPUT = np.random.default_rng(0).normal(size=DEFAULT_SHAPE).astype(np.float32)


class Subgraphs:
    """For each output that `function(g, x)` returns, a runner from the cache and a runner with its own session."""

    def __init__(self, function, directory):
        g = GraphBuilder()
        names = function(g, g.input())
        onnx.save(g.model(*names), directory / "model.onnx")
        self.graph = graph = Graph(read_model(directory / "model.onnx"))
        self.cache = session_cache.SessionCache(SessionFactory(ExecutionProvider("cpu", (), 60, exact=True)))
        self.feed = {value: INPUT.astype("f2" if value.name == "half" else "f4") for value in graph.list_inputs()}
        self.outputs, evaluator = [graph.main.values[name] for name in names], ConstantEvaluator(graph)
        self.cached = [self.cache.create_runner(graph, evaluator, [value], self.feed) for value in self.outputs]

    def assert_results_are_equal(self):
        for value, runner in zip(self.outputs, self.cached, strict=True):
            (expected,) = SubgraphRunner(self.cache.factory, self.graph, [value], self.feed).run(self.feed)
            np.testing.assert_array_equal(runner.run(self.feed)[0], expected, strict=True)


def add_constant_node(g, values):
    return g.Constant(value=onnx.numpy_helper.from_array(values))


def build_branch(g, x):
    body = GraphBuilder(parent=g)
    return body.graph(body.Add(x, body.signed(CHANNEL_COUNT)))


SAME_STRUCTURE = {
    "weights": lambda g, x: [g.bn(g.conv(x, 3)), g.bn(g.conv(x, 3))],
    "weight shapes": lambda g, x: [g.conv(x, m=2), g.conv(x, m=7)],
    "Constant node": lambda g, x: [g.Mul(x, g.signed(4)), g.Mul(x, add_constant_node(g, g.signed(4)))],
    "integers": lambda g, x: [g.Reshape(x, to_int64(2, -1)), g.Reshape(x, to_int64(-1, 2, 2))],
}
DIFFERENT_STRUCTURE = {
    "attribute": lambda g, x: [g.LeakyRelu(x, alpha=0.1), g.LeakyRelu(x, alpha=0.2)],
    "operator": lambda g, x: [g.Add(x, 2.0), g.Mul(x, 2.0)],
    "edges": lambda g, x: [g.Sub(g.Exp(x), x), g.Sub(x, g.Exp(x))],
    "omitted input": lambda g, x: [g.Clip(x, "", 0.5), g.Clip(x, 0.5, "")],
    "output slot": lambda g, x: g.Split(x, axis=1, num_outputs=2, outputs=2),
    "dtype": lambda g, x: [g.Neg(x), g.Neg(g.input(dtype=np.float16, name="half"))],
}
NOT_SHAREABLE = {
    "seeded noise": lambda g, x: [g.RandomNormalLike(x, seed=1.0)],
    "seeded dropout": lambda g, x: [g.Dropout(x, 0.5, np.array(True), seed=1)],
    "body graph": lambda g, x: [g.If(np.array(True), then_branch=build_branch(g, x), else_branch=build_branch(g, x))],
    "large weights": lambda g, x: [g.conv(x, 3)],
    "bfloat16": lambda g, x: [g.Add(x, g.Cast(add_constant_node(g, np.ones(CHANNEL_COUNT, BFLOAT16)), to=1))],
}


@pytest.mark.parametrize("case", [*SAME_STRUCTURE, *DIFFERENT_STRUCTURE])
def test_cache_shares_session_only_for_equal_structure(case, tmp_path):
    subgraphs = Subgraphs((SAME_STRUCTURE | DIFFERENT_STRUCTURE)[case], tmp_path)
    first, second = subgraphs.cached
    assert (first.entry is second.entry) == (case in SAME_STRUCTURE)
    subgraphs.assert_results_are_equal()


@pytest.mark.parametrize("case", NOT_SHAREABLE)
def test_cache_skips_unshareable_subgraph(case, tmp_path, monkeypatch):
    monkeypatch.setattr(session_cache, "_MAX_CONSTANT_BYTES", 100)
    subgraphs = Subgraphs(NOT_SHAREABLE[case], tmp_path)
    assert isinstance(subgraphs.cached[0], SubgraphRunner)
    subgraphs.assert_results_are_equal()


def test_cache_limits_session_count(tmp_path, monkeypatch):
    monkeypatch.setattr(session_cache, "_MAX_SESSIONS", 3)
    subgraphs = Subgraphs(lambda g, x: [g.LeakyRelu(x, alpha=slope / 10) for slope in range(8)], tmp_path)
    assert len(subgraphs.cache._entries) <= 3
    subgraphs.assert_results_are_equal()


def test_shared_runner_error_identifies_its_own_node(tmp_path):
    subgraphs = Subgraphs(lambda g, x: [g.Gather(x, to_int64(index)) for index in (1, 99)], tmp_path)
    with pytest.raises(NodeError) as caught:
        subgraphs.cached[1].run(subgraphs.feed)
    assert caught.value.node is subgraphs.outputs[1].producer


def test_shared_runner_feed_overrides_constant(tmp_path):
    subgraphs = Subgraphs(lambda g, x: [g.Mul(x, 2.0)], tmp_path)
    factor = subgraphs.outputs[0].producer.inputs[1]
    (result,) = subgraphs.cached[0].run(subgraphs.feed | {factor: np.array(3, np.float32)})
    np.testing.assert_array_equal(result, 3 * INPUT)


def test_runner_returns_shape_for_shape_only_output(tmp_path):
    subgraphs = Subgraphs(lambda g, x: [g.Flatten(x), g.Neg(x)], tmp_path)
    outputs, feed = subgraphs.outputs, subgraphs.feed
    shape, negated = SubgraphRunner(
        subgraphs.cache.factory, subgraphs.graph, outputs, feed, shape_only=outputs[:1]
    ).run(feed)
    assert shape.tolist() == [4, 64]
    np.testing.assert_array_equal(negated, -INPUT)
