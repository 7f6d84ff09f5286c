"""An invalid model raises ModelError, and only a bug in bnfold raises InternalError."""

import numpy as np
import pytest
from onnx import helper

import bnfold
from tests.builder import CHANNEL_COUNT, add_conv_batch_norm, build_model, to_int64
from tests.random_graphs import build_quantized_graph, build_random_graph


@pytest.mark.parametrize(
    "build_output",
    [
        lambda g: g.info(
            g.bn(g.Conv(g.input(), g.signed(CHANNEL_COUNT, CHANNEL_COUNT, 1, 1), group="two", name="bad")), None
        ),
        lambda g: g.info(g.Mul(g.Transpose(g.conv(), perm=[0, 1, 2, 9], name="bad"), g.positive(CHANNEL_COUNT)), None),
        lambda g: g.info(g.conv(g.Transpose(g.bn(g.add_opaque_input()), perm=[1, 0], name="bad")), None),
        lambda g: g.info(g.bn(g.conv(), epsilon="small", name="bad"), None),
    ],
)
def test_invalid_node_error_is_one_line_with_node_name(build_output):
    with pytest.raises(bnfold.ModelError, match=r"^[^\n]*'bad'[^\n]*$"):
        bnfold.inspect(build_model(lambda g: g.model(build_output(g))))


def test_exception_on_valid_model_raises_internal_error(monkeypatch):
    monkeypatch.setattr("bnfold.ir.editor.GraphEditor.connect", lambda *_: 1 + "")
    with pytest.raises(bnfold.InternalError, match="TypeError"):
        bnfold.inspect(build_model(add_conv_batch_norm))


def build_invalid_graph(seed):
    """Return a random graph in which one attribute, input or integer constant has an invalid value."""
    model, rng = (build_random_graph if seed % 4 else build_quantized_graph)(seed), np.random.default_rng(seed)
    node = model.graph.node[rng.integers(len(model.graph.node))]
    invalid_values = [0, -1, 9, -9, 1.5, "text", [0], [9, 9], [0, 0, 0, 0], [-1, 7, 2, 2], [1.5]]
    integers = [tensor for tensor in model.graph.initializer if tensor.name in node.input and tensor.data_type == 7]
    if integers and rng.random() < 0.7:
        values = to_int64(*rng.integers(-9, 9, rng.integers(6)))
        integers[0].CopyFrom(helper.make_tensor(integers[0].name, 7, values.shape, values))
    elif node.attribute and rng.random() < 0.7:
        attribute = node.attribute[rng.integers(len(node.attribute))]
        attribute.CopyFrom(helper.make_attribute(attribute.name, invalid_values[rng.integers(len(invalid_values))]))
    else:
        names = ["", *(tensor.name for tensor in model.graph.initializer), model.graph.input[0].name]
        node.input[rng.integers(len(node.input))] = names[rng.integers(len(names))]
    return model


def test_invalid_node_never_raises_internal_error():
    rejected_count = 0
    for seed in range(600):
        try:
            bnfold.inspect(build_invalid_graph(seed), leftovers="conv")
        except bnfold.ModelError:
            rejected_count += 1
    assert rejected_count
