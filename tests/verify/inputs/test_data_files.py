"""Which files of a data directory are read, and for which input."""

import io

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from bnfold.errors import UsageError
from bnfold.input_options import DataFile
from bnfold.verify.inputs import loader


def load_samples(directory, values_by_file_name, input_names):
    for file_name, value in values_by_file_name.items():
        array, path = np.float32([value]), directory / file_name
        np.save(buffer := io.BytesIO(), array)
        path.parent.mkdir(exist_ok=True)
        is_tensor_proto = file_name.lower().endswith(".pb")
        path.write_bytes(numpy_helper.from_array(array).SerializeToString() if is_tensor_proto else buffer.getvalue())
    infos = {name: helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in input_names}
    samples = loader.load_samples([DataFile(directory, None)], infos, [])
    return [{name: array.item() for name, array in sample.inputs.items()} for sample in samples]


@pytest.mark.parametrize(
    ("values_by_file_name", "expected"),
    [
        ({"a.npy": 1, "._a.npy": 2, "b.NPY": 3}, [{"x": 1}, {"x": 3}]),
        ({"X.NPY": 1, "mask.npy": 2}, [{"x": 1, "Mask": 2}]),
        ({"Test_Data_Set_0/INPUT_0.PB": 1, "Test_Data_Set_0/Input_1.pb": 2}, [{"x": 1, "y": 2}]),
    ],
)
def test_load_skips_hidden_files_and_ignores_case(tmp_path, values_by_file_name, expected):
    assert load_samples(tmp_path, values_by_file_name, expected[0]) == expected


def test_load_uses_case_only_to_resolve_ambiguity(tmp_path):
    (tmp_path / "x.npy").touch()
    if (tmp_path / "X.npy").exists():
        pytest.skip("the file system ignores case")
    assert load_samples(tmp_path, {"x.npy": 1, "X.npy": 2}, ["x", "X"]) == [{"x": 1, "X": 2}]
    with pytest.raises(UsageError):
        load_samples(tmp_path, {}, ["x"])
