"""Constant evaluation matches onnxruntime, and stays within the element limit."""

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

from bnfold import limits
from bnfold.ir import constant_ops
from bnfold.ir.constant_evaluator import ConstantEvaluator
from bnfold.ir.graph import Graph
from bnfold.ir.tensors import to_numpy_dtype
from bnfold.storage.reader import read_model
from tests import oracle
from tests.builder import GraphBuilder, to_int64


def evaluate_expression(build_expression):
    """Return a model that outputs the expression that `build_expression` builds, and its evaluated tensor or None."""
    g = GraphBuilder(opset=21)
    name = build_expression(g)
    model = g.model(g.Relu(g.input()))
    graph = Graph(read_model(model))
    return oracle.add_outputs(model, [name]), ConstantEvaluator(graph)(graph.main.values[name])


NUMPY_EXPRESSIONS = {
    "concat-scales": lambda g: g.Concat(np.float32([1, 1]), np.float32([2, 2]), axis=0),
    "concat-large": lambda g: g.Concat(g.signed(90, 70), g.signed(90, 1), g.signed(90, 60), axis=-1),
    "concat-empty-input": lambda g: g.Concat(g.signed(2, 0, 3), g.signed(2, 1, 3), axis=1),
    "concat-large-int64": lambda g: g.Concat(np.arange(300), np.arange(200), axis=0),
    "max-three-inputs": lambda g: g.Max(g.signed(3, 1), g.signed(4), g.signed(1)),
    "max-one-input": lambda g: g.Max(to_int64(3, -1)),
    "min": lambda g: g.Min(to_int64(3, -1, 7), to_int64(2)),
    "mod": lambda g: g.Mod(to_int64(7, -7, 7, -7), to_int64(3, 3, -3, -3)),
    "fmod-int": lambda g: g.Mod(to_int64(7, -7, 7, -7), to_int64(3, 3, -3, -3), fmod=1),
    "quantize-explicit-attributes": lambda g: g.QuantizeLinear(g.signed(9), 0.01, block_size=0, output_dtype=3),
    "fmod-float": lambda g: g.Mod(g.signed(9), np.float32(0.25), fmod=1),
}


@pytest.mark.parametrize("name", NUMPY_EXPRESSIONS)
def test_evaluator_computes_common_ops_without_reference_evaluator(name, monkeypatch):
    monkeypatch.delattr(constant_ops, "run_reference_evaluator")
    model, tensor = evaluate_expression(NUMPY_EXPRESSIONS[name])
    (expected,) = oracle.run_model(model, oracle.generate_inputs(model))
    assert (tensor.shape, tensor.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(tensor.to_numpy(), expected)


@pytest.mark.parametrize("element_count", [1, 2, 3, 4, 4000])
@pytest.mark.parametrize("type_name", ["FLOAT6E2M3", "FLOAT6E3M2", "FLOAT4E2M1", "INT4", "INT2"])
def test_evaluator_unpacks_sub_byte_types(type_name, element_count):
    expected = np.resize([-2, 1, -1], element_count).astype(to_numpy_dtype(getattr(TensorProto, type_name)))
    assert len(numpy_helper.from_array(expected).raw_data) <= element_count
    tensor = evaluate_expression(lambda g: g.weight(expected))[1]
    assert tensor.to_numpy().tolist() == expected.tolist()


@pytest.mark.parametrize("end", [2**31 - 1, 2**63 - 1])
def test_evaluator_skips_slice_on_which_runtimes_disagree(end):
    assert evaluate_expression(lambda g: g.Slice(g.signed(4), to_int64(2), to_int64(end), "", to_int64(-1)))[1] is None


@pytest.mark.parametrize(("other_shape", "axis"), [((91, 70), 1), ((90, 70, 1), 0), ((90,), 1), ((90, 70), 2)])
def test_evaluator_skips_concat_of_incompatible_shapes(other_shape, axis):
    assert evaluate_expression(lambda g: g.Concat(g.signed(90, 70), g.signed(*other_shape), axis=axis))[1] is None


@pytest.mark.parametrize(("limit", "is_within_limit"), [(200, True), (199, False)])
def test_element_limit_accumulates_reference_evaluator_results(limit, is_within_limit, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CONSTANT_ELEMENTS", limit)
    assert (evaluate_expression(lambda g: g.Abs(g.Floor(g.signed(100))))[1] is not None) == is_within_limit


@pytest.mark.parametrize(("steps", "is_within_limit"), [(40, True), (60, False)])
@pytest.mark.parametrize(("op", "attributes"), [("Neg", {}), ("Concat", {"axis": 0}), ("Cast", {"to": 1})])
def test_element_limit_accumulates_materialized_results(op, attributes, steps, is_within_limit, monkeypatch):
    """Every 17th result is materialized, so that a read executes at most 16 deferred operations."""
    monkeypatch.setattr(limits, "MAX_CONSTANT_ELEMENTS", 20_000)

    def build_expression(g):
        x = g.signed(10_000)
        for _ in range(steps):
            x = getattr(g, op)(x, **attributes)
        return x

    assert (evaluate_expression(build_expression)[1] is not None) == is_within_limit
