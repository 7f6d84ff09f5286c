"""Folding in the bodies of If, Loop and Scan."""

import numpy as np
import onnx
import pytest
from onnx import AttributeProto, numpy_helper

import bnfold
from tests import oracle
from tests.builder import CHANNEL_COUNT, DEFAULT_SHAPE, GraphBuilder, to_int64
from tests.rewrite.helpers import KERNEL_1X1, MATRIX, add_decomposed_batch_norm, add_gemm


def add_if(g, add_then, add_else, condition=None):
    """Add an If. `add_then` and `add_else` take the builder of a branch and return its output."""
    then_builder, else_builder = GraphBuilder(parent=g), GraphBuilder(parent=g)
    return g.If(
        g.input((), bool) if condition is None else condition,
        then_branch=then_builder.graph(add_then(then_builder)),
        else_branch=else_builder.graph(add_else(else_builder)),
    )


def add_typed_if(g, add_branch):
    """Add an If whose two branches are built by `add_branch` and declare their output type."""

    def add_typed_branch(body):
        return body.info(add_branch(body), DEFAULT_SHAPE)

    return add_if(g, add_typed_branch, add_typed_branch)


def build_loop_model(g, initial_state, add_step):
    """Return a model of one Loop whose body computes `add_step(body, state)`."""
    body = GraphBuilder(parent=g)
    _, condition, state = body.input((), np.int64), body.input((), bool), body.input()
    graph = body.graph(body.info(body.Identity(condition), (), bool), add_step(body, state))
    return g.model(g.info(g.Loop(np.int64(3), np.array(True), initial_state, body=graph), DEFAULT_SHAPE))


@pytest.mark.parametrize(("is_used_by_sibling", "kept_count"), [(False, 0), (True, 2)])
def test_fold_handles_initializer_that_shadows_outer_one(is_used_by_sibling, kept_count):
    """If the sibling branch uses the outer initializer, onnxruntime passes that one to both branches."""
    g = GraphBuilder()
    x, weight = g.input(), g.weight(g.signed(*KERNEL_1X1))

    def add_shadowing_branch(body):
        body.weights.append(numpy_helper.from_array(body.signed(*KERNEL_1X1), weight))
        return body.bn(body.Conv(x, weight))

    y = add_if(
        g, add_shadowing_branch, lambda body: body.bn(body.Conv(x, weight) if is_used_by_sibling else body.conv(x))
    )
    assert len(oracle.fold_and_assert_invariants(g.model(y, g.Conv(x, weight))).kept) == kept_count


def test_fold_rewrites_loop_body():
    g = GraphBuilder()
    model = build_loop_model(g, g.input(), lambda body, state: body.Tanh(body.bn(body.conv(state))))
    oracle.assert_remaining_ops(model, "Conv")


def test_fold_reports_decomposed_batch_norm_in_loop_body():
    def add_step(body, state):
        return body.info(body.Tanh(add_decomposed_batch_norm(body, body.Tanh(state))), DEFAULT_SHAPE)

    g = GraphBuilder()
    assert oracle.fold_and_assert_invariants(build_loop_model(g, g.conv(), add_step)).kept


def test_fold_rewrites_scan_body():
    g = GraphBuilder()
    body = GraphBuilder(parent=g)
    graph = body.graph(body.bn(add_gemm(body, body.input(MATRIX))))
    y = g.Scan(g.input((CHANNEL_COUNT, 3, CHANNEL_COUNT)), body=graph, num_scan_inputs=1, scan_input_axes=[1])
    oracle.assert_remaining_ops(g.model(g.info(y, (3, *MATRIX))), "Gemm")


def test_fold_does_not_propagate_into_subgraph():
    g = GraphBuilder()
    y = g.conv()
    model = g.model(g.bn(y), add_if(g, lambda body: body.conv(y), lambda body: body.Tanh(y)))
    assert len(oracle.fold_and_assert_invariants(model).kept) == 1


def test_fold_does_not_propagate_out_of_subgraph():
    g = GraphBuilder()
    y = g.conv()
    model = g.model(add_if(g, lambda body: body.bn(y), lambda body: body.Tanh(y)))
    assert len(oracle.fold_and_assert_invariants(model).kept) == 1


@pytest.mark.parametrize("condition", [True, False])
@pytest.mark.parametrize(("is_constant", "verdict"), [(False, "different"), (True, "same")])
def test_check_ignores_error_in_unexecuted_branch_only_if_unreachable(condition, is_constant, verdict):
    g = GraphBuilder()
    x = g.input()
    operand = np.array(condition) if is_constant else g.input((), bool, name="condition")
    model = g.model(add_if(g, lambda body: body.bn(body.conv(x)), lambda body: body.bn(body.conv(x)), operand))
    candidate = bnfold.fold(model).model
    branches = {attribute.name: attribute.g for attribute in candidate.graph.node[0].attribute}
    weight = branches["else_branch" if condition else "then_branch"].initializer[0]
    weight.raw_data = (numpy_helper.to_array(weight) * np.float32(1.01)).tobytes()
    data = None if is_constant else {"condition": np.array(condition)}
    assert bnfold.check(model, candidate, data=data).verdict == verdict


def test_check_compares_branch_that_cannot_run_on_sample():
    g = GraphBuilder()
    x, required_shape = g.input(("n", *DEFAULT_SHAPE[1:])), (7, *DEFAULT_SHAPE[1:])

    condition = g.input((), bool)

    def add_static_branch(body):
        return body.bn(body.conv(body.Reshape(x, to_int64(*required_shape))))

    model = g.model(g.info(add_if(g, add_static_branch, lambda body: body.Tanh(x), condition)))
    assert bnfold.fold(model, data={condition: np.array(False)}).check.runs[0].sites
    assert bnfold.fold(model, shapes={x: required_shape}).check.ok


def test_merge_and_balance_apply_to_both_branches():
    g = GraphBuilder()
    x = g.input()
    y = add_typed_if(g, lambda body: body.conv(body.Relu(body.Add(body.bn(body.conv(x, 3)), body.bn(x)))))
    assert len(oracle.fold_and_assert_invariants(g.model(y)).merged) == 2


@pytest.mark.parametrize("is_merge", [False, True])
def test_fold_avoids_name_collision_with_earlier_subgraph(is_merge):
    """The Conv would take the name "y", which the If between the Conv and the removed node also defines."""
    g = GraphBuilder()
    x = g.input()
    convolved = g.conv(x, 3)
    selected = add_typed_if(g, lambda body: body.Tanh(body.Sigmoid(x, out="y")))
    y = g.Add(convolved, x, out="y") if is_merge else g.bn(convolved, out="y")
    oracle.fold_and_assert_invariants(g.model(g.Mul(g.Tanh(y), selected)))


def build_nested_ifs(depth):
    """Build in place, because protobuf cannot copy a message that is nested this deeply."""
    g = GraphBuilder()
    x, condition = g.input(), g.input((), bool)
    model = g.model(g.Tanh(x))
    graph = model.graph
    for level in range(depth):
        del graph.node[:]
        node = graph.node.add(op_type="If", input=[condition], output=[graph.output[0].name])
        for branch_name in "else_branch", "then_branch":
            graph = node.attribute.add(name=branch_name, type=AttributeProto.GRAPH).g
            graph.name = branch_name
            graph.node.add(op_type="Tanh", input=[x], output=[f"{branch_name}{level}"])
            graph.output.add(name=f"{branch_name}{level}")
    return model


@pytest.mark.parametrize("to_source", [lambda model: model, onnx.ModelProto.SerializeToString], ids=["proto", "bytes"])
def test_inspect_rejects_nesting_beyond_limit(to_source):
    assert bnfold.inspect(to_source(build_nested_ifs(30))).model == build_nested_ifs(30)
    for depth in 31, 60:
        with pytest.raises(bnfold.ModelError, match="30"):
            bnfold.inspect(to_source(build_nested_ifs(depth)))
