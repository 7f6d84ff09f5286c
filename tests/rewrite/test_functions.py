"""Folding in local functions, whose calls are inlined only if something in them changes."""

import pytest
from onnx import AttributeProto, helper

import bnfold
from bnfold import limits
from tests import oracle
from tests.builder import DEFAULT_SHAPE, GraphBuilder, build_model
from tests.rewrite.helpers import KERNEL_1X1, add_repeated, list_op_types

DOMAIN = "local"
OPSETS = [helper.make_opsetid("", 18), helper.make_opsetid(DOMAIN, 1)]


def define_function(g, name, input_names, add_body, **fields):
    """Return a FunctionProto whose output is `add_body(body)`. Its weights become Constant nodes."""
    body = GraphBuilder(parent=g)
    output_name = add_body(body)
    constants = [helper.make_node("Constant", [], [tensor.name], value=tensor) for tensor in body.weights]
    return helper.make_function(DOMAIN, name, input_names, [output_name], constants + body.nodes, OPSETS, **fields)


def add_call(g, function, *operands, **attributes):
    return getattr(g, function.name)(*operands, domain=DOMAIN, **attributes)


def build_with_functions(g, output_name, *functions, shape=DEFAULT_SHAPE):
    return g.model(g.info(output_name, shape), functions=functions, domains=[DOMAIN])


def test_fold_inlines_only_calls_that_change():
    g = GraphBuilder()
    layer = define_function(g, "Layer", ["x", "w"], lambda body: body.Conv("x", "w"))
    norm = define_function(g, "Norm", ["x"], lambda body: body.bn("x"))
    activation = define_function(g, "Activation", ["x"], lambda body: body.Tanh(body.Neg(body.Tanh("x"))))

    def add_block(body):
        return add_call(body, activation, add_call(body, norm, add_call(body, layer, "x", "w")))

    block = define_function(g, "Block", ["x", "w"], add_block)
    x = add_call(g, layer, g.input(), g.signed(*KERNEL_1X1))
    for _ in range(2):
        x = add_call(g, block, x, g.signed(*KERNEL_1X1))
    folded_model = oracle.fold_and_assert_invariants(build_with_functions(g, x, layer, norm, activation, block)).model
    assert list_op_types(folded_model) == ["Layer", "Conv", "Activation", "Conv", "Activation"]
    assert [function.name for function in folded_model.functions] == ["Layer", "Activation"]


def test_keep_matches_call_name():
    g = GraphBuilder()
    block = define_function(g, "Block", ["x"], lambda body: body.bn(body.conv("x")))
    model = build_with_functions(g, add_call(g, block, g.input(), name="block"), block)
    assert bnfold.inspect(model, keep="block").model == model


def test_fold_reports_kept_batch_norm_without_inlining_call():
    g = GraphBuilder()
    norm = define_function(g, "Norm", ["x"], lambda body: body.bn("x", name="bn"))
    model = build_with_functions(g, add_call(g, norm, g.add_opaque_input(), name="call"), norm)
    result = bnfold.fold(model)
    assert result.model == model
    assert [kept.node for kept in result.kept] == ["call/bn"]


@pytest.mark.parametrize("call_attributes", [{}, {"eps": 0.5}], ids=["default", "explicit"])
def test_inlining_resolves_attribute_reference(call_attributes):
    g = GraphBuilder()
    defaults = [helper.make_attribute("eps", 2.0)]
    block = define_function(g, "Block", ["x"], lambda body: body.bn(body.conv("x")), attribute_protos=defaults)
    block.node[-1].attribute.add(name="epsilon", ref_attr_name="eps", type=AttributeProto.FLOAT)
    oracle.assert_remaining_ops(
        build_with_functions(g, add_call(g, block, g.input(), **call_attributes), block), "Conv"
    )


def test_inlining_allows_same_local_name_in_nested_functions():
    def define_with_last_node(name, op_type, domain):
        nodes = [helper.make_node("Tanh", ["x"], ["t"]), helper.make_node("Tanh", ["t"], ["u"])]
        nodes.append(helper.make_node(op_type, ["u"], ["y"], domain=domain))
        return helper.make_function(DOMAIN, name, ["x"], ["y"], nodes, OPSETS)

    g = GraphBuilder()
    inner, outer = define_with_last_node("Inner", "Neg", ""), define_with_last_node("Outer", "Inner", DOMAIN)
    model = build_with_functions(g, g.conv(g.bn(add_call(g, outer, g.input()))), inner, outer)
    assert len(oracle.fold_and_assert_invariants(model).folded) == 1


def test_inlining_shares_weight_among_calls():
    g = GraphBuilder()
    shape = (1, 32, 2, 2)
    block = define_function(g, "Block", ["x"], lambda body: body.Tanh(body.bn(body.conv("x", 3, 32, 32), 32)))
    y = add_repeated(lambda x: add_call(g, block, x), g.input(shape), 9)
    result = oracle.fold_and_assert_invariants(build_with_functions(g, y, block, shape=shape))
    assert len(result.folded) == 9
    assert result.size_after < 1.1 * result.size_before


@pytest.mark.parametrize(
    ("depth", "call_count", "limit"), [(25, 2, limits.MAX_INLINED_NODES), (40, 1, limits.MAX_NESTING_DEPTH)]
)
def test_inlining_rejects_functions_beyond_limit(depth, call_count, limit):
    model = build_model(lambda g: g.add_opaque_input())
    model.graph.node.append(helper.make_node("F0", [], ["z"], domain=DOMAIN))
    for level in range(depth):
        nodes = [helper.make_node(f"F{level + 1}", [], [f"y{index}"], domain=DOMAIN) for index in range(call_count)]
        model.functions.append(helper.make_function(DOMAIN, f"F{level}", [], ["y0"], nodes, []))
    with pytest.raises(bnfold.ModelError, match=f"{limit:,}"):
        bnfold.inspect(model)


@pytest.mark.parametrize(
    ("limit_name", "sufficient", "insufficient"), [("MAX_INLINED_NODES", 4, 3), ("MAX_INLINED_BYTES", 3000, 2000)]
)
def test_inlining_limit_counts_nested_calls_and_names(limit_name, sufficient, insufficient, monkeypatch):
    g = GraphBuilder()
    leaf = define_function(g, "Leaf", ["x"], lambda body: body.Tanh("x", name="n" * 1000))
    outer = define_function(g, "Outer", ["x"], lambda body: add_call(body, leaf, add_call(body, leaf, "x")))
    model = build_with_functions(g, add_call(g, outer, g.input()), leaf, outer)
    monkeypatch.setattr(limits, limit_name, sufficient)
    assert bnfold.inspect(model).model == model
    monkeypatch.setattr(limits, limit_name, insufficient)
    with pytest.raises(bnfold.ModelError, match=f"{insufficient:,}"):
        bnfold.inspect(model)
