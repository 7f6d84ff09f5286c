"""The reference model of the storage tests, and helpers to save and compare it."""

import onnx
from onnx import numpy_helper

import bnfold
from tests.builder import build_wide_model

MODEL = build_wide_model()
ENCODED = MODEL.SerializeToString()


def save_model(directory, **external):
    directory.mkdir(exist_ok=True)
    options = {"save_as_external_data": True, **external} if external else {}
    onnx.save(onnx.ModelProto.FromString(ENCODED), directory / "model.onnx", **options)
    return directory / "model.onnx"


def get_nodes_and_weights(model):
    weights = {tensor.name: numpy_helper.to_array(tensor).tobytes() for tensor in model.graph.initializer}
    return list(model.graph.node), weights


def assert_fold_matches_reference(path, output):
    """Fold the file at `path`, and assert that the result equals that of folding MODEL in memory."""
    result = bnfold.fold(path, output)
    onnx.checker.check_model(output, full_check=True)
    assert (
        get_nodes_and_weights(onnx.load(output))
        == get_nodes_and_weights(result.model)
        == get_nodes_and_weights(bnfold.inspect(MODEL).model)
    )
