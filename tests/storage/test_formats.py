"""Text formats, the .ort format, and valid but uncommon binary encodings."""

import os
import sys

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import bnfold
from bnfold.storage import wire
from bnfold.storage.reader import read_model
from tests.builder import build_wide_model
from tests.storage.damage import check_against_protobuf
from tests.storage.models import ENCODED, MODEL, assert_fold_matches_reference, get_nodes_and_weights, save_model

pytestmark = pytest.mark.filterwarnings("ignore:The onnxtxt format is experimental")
text_suffixes = pytest.mark.parametrize("suffix", [".textproto", ".json", ".onnxtxt"])


def get_weights(model):
    return get_nodes_and_weights(model)[1]


@text_suffixes
def test_fold_reads_and_writes_text_format(tmp_path, suffix):
    input_path, output_path = tmp_path / f"model{suffix}", tmp_path / f"folded{suffix}"
    onnx.save(MODEL, input_path)
    result = bnfold.fold(input_path, output_path)
    assert result.check.ok
    assert result.check.runs
    assert (result.size_before, result.size_after) == (input_path.stat().st_size, output_path.stat().st_size)
    assert get_weights(onnx.load(output_path)) == get_weights(result.model) == get_weights(bnfold.inspect(MODEL).model)


@text_suffixes
def test_fold_replaces_text_model_with_external_data_in_place(tmp_path, suffix):
    path = tmp_path / f"model{suffix}"
    onnx.save(build_wide_model(), path, save_as_external_data=True, location=f"{path.name}.data")
    assert bnfold.fold(path, path).check.ok
    assert get_weights(onnx.load(path)) == get_weights(bnfold.inspect(MODEL).model)
    assert sorted(entry.name for entry in tmp_path.iterdir()) == [path.name, f"{path.name}.data"]


@text_suffixes
@pytest.mark.filterwarnings("error")
def test_read_accepts_byte_order_mark_and_crlf(tmp_path, suffix):
    onnx.save(MODEL, path := tmp_path / f"model{suffix}")
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert get_weights(read_model(path).to_model_proto()) == get_weights(MODEL)


@text_suffixes
@pytest.mark.parametrize("content", [b"", b"{}", b"x" * 9999, ENCODED], ids=["empty", "object", "long", "binary"])
def test_cli_rejects_invalid_text_in_one_line(cli, tmp_path, suffix, content):
    (path := tmp_path / f"model{suffix}").write_bytes(content)
    result = cli("inspect", path)
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
    assert len(result.stderr) < 999


def test_fold_rejects_sparse_initializers_in_onnxtxt(tmp_path):
    model = build_wide_model()
    values, indices = numpy_helper.from_array(np.float32([1]), "s"), numpy_helper.from_array(np.int64([0]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [6]))
    model.graph.output.append(helper.make_tensor_value_info("s", onnx.TensorProto.FLOAT, [6]))
    with pytest.raises(bnfold.OutputError):
        bnfold.fold(model, tmp_path / "folded.onnxtxt", verify=False)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["model.ort", "model.ORT"])
def test_fold_rejects_ort_format(tmp_path, name):
    with pytest.raises(bnfold.OutputError):
        bnfold.fold(MODEL, tmp_path / name)
    assert not list(tmp_path.iterdir())
    (tmp_path / name).write_bytes(ENCODED)
    for source in tmp_path / name, b"\x14\0\0\0ORTM" + bytes(64):
        with pytest.raises(bnfold.ModelError, match=r"\.ort\b") as caught:
            bnfold.fold(source)
        assert caught.value.code == "wrong-format"


def test_read_preserves_strings_that_are_not_utf8():
    model = build_wide_model()
    function = model.functions.add(name="f")
    for message in model, model.graph, model.graph.initializer[0]:
        message.MergeFromString(wire.encode_header(message.DOC_STRING_FIELD_NUMBER, 4) + b"caf\xe9")
    function.MergeFromString(wire.encode_header(function.ATTRIBUTE_FIELD_NUMBER, 4) + b"caf\xe9")
    stored_model = read_model(model)
    assert stored_model.payloads
    assert stored_model.to_model_proto().SerializeToString() == model.SerializeToString()


def test_read_takes_external_length_0_as_tensor_size(tmp_path):
    path = save_model(tmp_path, location="w.bin")
    model = onnx.load(path, load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        if entry.key == "length":
            entry.value = "0"
    path.write_bytes(model.SerializeToString())
    assert_fold_matches_reference(path, tmp_path / "folded.onnx")


@pytest.mark.skipif(sys.platform != "linux", reason="needs file names that are not UTF-8")
def test_read_accepts_external_location_that_is_not_utf8(tmp_path):
    path = save_model(tmp_path, location="cafe.bin")
    path.write_bytes(path.read_bytes().replace(b"cafe.bin", b"caf\xe9.bin"))
    (tmp_path / "cafe.bin").rename(tmp_path / os.fsdecode(b"caf\xe9.bin"))
    assert_fold_matches_reference(path, tmp_path / "folded.onnx")


def test_read_preserves_unknown_groups():
    """The group is field 1000. It contains a nested group, and a field with the number of raw_data."""
    group = b"\xc3\x3e" + b"\x0b\x08\x01\x0c" + wire.encode_header(9, 20_000) + bytes(20_000) + b"\xc4\x3e"
    model = build_wide_model()
    for message in model, model.graph, model.graph.node[0], model.graph.initializer[0]:
        message.MergeFromString(group)
    encoded = model.SerializeToString()
    assert check_against_protobuf(encoded)
    assert len(read_model(encoded).payloads) == len(read_model(ENCODED).payloads)
    for unbalanced in group[:-2], group[-2:]:
        with pytest.raises(bnfold.ModelError):
            read_model(ENCODED + unbalanced)
