"""Initializers that are also graph inputs."""

import pytest
from onnx import helper

import bnfold
from tests import oracle
from tests.builder import CHANNEL_COUNT, GraphBuilder, add_conv_batch_norm, build_model, get_weights, to_int64


def add_initializer_inputs(model, names=None):
    tensors = [tensor for tensor in model.graph.initializer if names is None or tensor.name in names]
    model.graph.input.extend(helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in tensors)
    return model


def get_initializer_inputs(model):
    return [info.name for info in model.graph.input if info.name in get_weights(model)]


def test_fold_removes_only_required_initializers_from_inputs():
    g = GraphBuilder()
    shared = g.weight(g.signed(CHANNEL_COUNT, CHANNEL_COUNT, 1, 1))
    shape = g.weight(to_int64(*[CHANNEL_COUNT] * 4))
    unrelated = g.weight(g.signed(CHANNEL_COUNT, CHANNEL_COUNT, 1, 1))
    y = g.Tanh(g.Conv(g.bn(g.Tanh(g.Reshape(g.input((CHANNEL_COUNT, CHANNEL_COUNT**3)), shape))), g.Identity(shared)))
    model = add_initializer_inputs(g.model(g.Conv(g.Tanh(g.Conv(y, shared)), unrelated)))
    result = oracle.fold_and_assert_invariants(model)
    assert len(result.folded) == 1
    assert get_initializer_inputs(result.model) == [unrelated]
    assert "--no-freeze-inputs" in result.remarks[0]


def test_inputs_are_restored_if_nothing_folds():
    model = add_initializer_inputs(build_model(lambda g: g.conv(g.bn(g.add_opaque_input()), 3)))
    result = bnfold.inspect(model)
    assert (result.model, result.kept[0].code, result.remarks) == (model, "padding", [])


@pytest.mark.parametrize(("names", "freeze"), [(None, False), (["w1"], None), (["w1"], False)])
def test_overridable_initializer_is_not_folded(names, freeze):
    model = add_initializer_inputs(build_model(lambda g: g.bn(g.conv(g.input(), 3))), names)
    result = bnfold.inspect(model, freeze_inputs=freeze)
    assert (result.model, result.kept[0].code) == (model, "overridable")


def test_freeze_inputs_removes_all_initializers_from_inputs():
    model = add_initializer_inputs(build_model(lambda g: g.conv(g.Tanh(add_conv_batch_norm(g)))))
    assert not get_initializer_inputs(bnfold.inspect(model, freeze_inputs=True).model)
