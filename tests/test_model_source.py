"""onnx_ir.Model and ONNXProgram are accepted wherever a model is."""

import pickle

import numpy as np
import onnx
import pytest

import bnfold
from tests.builder import build_wide_model

ir = pytest.importorskip("onnx_ir")
DATA = np.ones((1, 32, 6, 6), np.float32)


@pytest.fixture
def external_model(tmp_path):
    onnx.save(build_wide_model(), tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    return ir.load(tmp_path / "model.onnx")


def assert_accepted_everywhere(model, data):
    result = pickle.loads(pickle.dumps(bnfold.fold(model)))
    assert result.folded
    assert bnfold.inspect(model).folded == result.folded
    assert bnfold.check(model, result.model).runs[0].sites  # as a model: a function has no sites
    assert bnfold.assert_equivalent(result.model, model)
    assert bnfold.compare(model, model, data=data, min_cosine_similarity=1)
    assert bnfold.bench(model, model, seconds=0.01).timings


def test_ir_model_with_external_weights_is_read_and_not_modified(external_model):
    serialized = ir.to_proto(external_model).SerializeToString()
    assert_accepted_everywhere(external_model, DATA)
    assert (
        bnfold.fold(external_model).model.graph.initializer == bnfold.fold(build_wide_model()).model.graph.initializer
    )
    assert ir.to_proto(external_model).SerializeToString() == serialized


def test_ir_model_with_lazy_weights_is_read():
    model = ir.from_proto(build_wide_model())
    for value in model.graph.initializers.values():
        tensor = value.const_value
        value.const_value = ir.LazyTensor(lambda tensor=tensor: tensor, tensor.dtype, tensor.shape, name=tensor.name)
    assert bnfold.compare(build_wide_model(), model, data=DATA).outputs[0].max_absolute_error == 0


def test_missing_data_file_is_model_error(external_model, tmp_path):
    (tmp_path / "weights").unlink()
    with pytest.raises(bnfold.ModelError):
        bnfold.inspect(external_model)


def test_onnx_program_is_model_and_not_function():
    torch = pytest.importorskip("torch")
    module = torch.nn.Sequential(torch.nn.Conv2d(32, 4, 1), torch.nn.BatchNorm2d(4)).eval()
    program = torch.onnx.export(module, (torch.from_numpy(DATA),), optimize=False, verbose=False)
    serialized = program.model_proto.SerializeToString()
    assert_accepted_everywhere(program, DATA)
    assert bnfold.check(module, program)
    assert program.model_proto.SerializeToString() == serialized
