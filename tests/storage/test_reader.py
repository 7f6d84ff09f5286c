"""Reading models from files, bytes and protos, including invalid ones."""

import os
import pickle
import zipfile

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import bnfold
from bnfold.storage.reader import read_model
from tests.builder import build_wide_model
from tests.storage.damage import build_large_tensor_models, check_against_protobuf, generate_mutated_encoding
from tests.storage.models import ENCODED, MODEL, assert_fold_matches_reference, save_model

UNKNOWN_FIELD = b"\xfa\x3f\x03new"


def test_read_does_not_load_large_tensors(tmp_path):
    for model in build_large_tensor_models():
        (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
        for source in tmp_path / "m.onnx", model.SerializeToString():
            stored_model = read_model(source)
            assert stored_model.proto.ByteSize() < model.ByteSize() / 2
            assert stored_model.to_model_proto() == model


def test_fold_without_changes_copies_input_bytes(tmp_path):
    for model in build_large_tensor_models():
        bnfold.fold(model.SerializeToString(), tmp_path / "out.onnx", keep="*")
        assert (tmp_path / "out.onnx").read_bytes() == model.SerializeToString()


def test_fold_writes_same_bytes_for_every_source_type(tmp_path):
    for index, source in enumerate([MODEL, ENCODED, save_model(tmp_path), str(save_model(tmp_path))]):
        result = bnfold.fold(source, tmp_path / f"{index}.onnx")
        assert result.output.read_bytes() == (tmp_path / "0.onnx").read_bytes() == result.model.SerializeToString()
        assert result.size_after == result.output.stat().st_size


@pytest.mark.parametrize(
    "external",
    [
        {"location": "w.bin"},
        {"location": "вес 1.bin", "size_threshold": 0},
        {"all_tensors_to_one_file": False},
    ],
)
def test_fold_writes_external_data_to_other_directory(tmp_path, external):
    output = tmp_path / "新 しい" / "folded model.onnx"
    assert_fold_matches_reference(save_model(tmp_path / "вход 1", **external), output)
    assert sorted(path.name for path in output.parent.iterdir()) == [output.name, f"{output.name}.data"]


def test_read_follows_links_of_download_cache(tmp_path):
    save_model(tmp_path / "blobs", location="model.data").rename(tmp_path / "blobs" / "1a")
    (tmp_path / "blobs" / "model.data").rename(tmp_path / "blobs" / "2b")
    (snapshot := tmp_path / "snapshots" / "main").mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to("../../blobs/1a")
    (snapshot / "model.data").symlink_to("../../blobs/2b")
    assert_fold_matches_reference(snapshot / "model.onnx", snapshot / "folded.onnx")


def test_fold_does_not_write_to_input_directory(tmp_path):
    path = save_model(tmp_path / "in", location="w.bin")
    os.utime(path.parent, (0, 0))
    path.parent.chmod(0o555)
    assert_fold_matches_reference(path, tmp_path / "out.onnx")
    assert path.parent.stat().st_mtime == 0


@pytest.mark.parametrize("to_source", [lambda model: model, onnx.ModelProto.SerializeToString])
def test_fold_preserves_sparse_initializers_and_unknown_fields(to_source):
    model = build_wide_model()
    values, indices = numpy_helper.from_array(np.float32([1, 2]), "s"), numpy_helper.from_array(np.int64([0, 3]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [6]))
    model.graph.node.append(helper.make_node("Mul", ["y", "s"], ["z"]))
    model.graph.output[0].name = "z"
    for message in model, model.graph, model.graph.node[0], model.graph.initializer[-2]:
        message.MergeFromString(UNKNOWN_FIELD)
    after = bnfold.fold(to_source(model)).model
    assert after.graph.sparse_initializer == model.graph.sparse_initializer
    assert after.SerializeToString().count(UNKNOWN_FIELD) == 4


def write_checkpoint(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))


def write_edited_model(path, edit):
    model = build_wide_model()
    edit(model.graph)
    path.write_bytes(model.SerializeToString())


def write_with_location(path, location):
    """Write a model whose external data is at `location`, and move the actual data file out of its directory."""
    model = onnx.load(save_model(path.parent, location="w.bin"), load_external_data=False)
    (path.parent / "w.bin").rename(path.parent.parent / "w.bin")
    (path.parent / "link").symlink_to("../w.bin")
    (path.parent / "loop").symlink_to("loop")
    for entry in (e for t in model.graph.initializer for e in t.external_data if e.key == "location"):
        entry.value = location
    path.write_bytes(model.SerializeToString())


def write_with_offset(path, offset):
    model = onnx.load(save_model(path.parent, location="w.bin"), load_external_data=False)
    model.graph.initializer[0].external_data.add(key="offset", value=offset)
    path.write_bytes(model.SerializeToString())


def write_truncated_data(path):
    os.truncate(save_model(path.parent, location="w.bin").with_name("w.bin"), 5000)


def add_tensor_with_missing_value(graph):
    graph.initializer.add(name="t", data_type=onnx.TensorProto.FLOAT, dims=[3], float_data=[1, 2])


def set_first_input(graph, name):
    graph.node[0].input[0] = name


# The error code, the file, tensor, value or format that the message must name, and a function that writes the file.
INVALID_FILES = [
    ("unreadable", "model.onnx", lambda path: None),
    ("unreadable", "model.onnx", lambda path: path.mkdir()),
    ("unreadable", "model.onnx", os.mkfifo),
    ("unreadable", "model.onnx", lambda path: path.symlink_to(path.name)),
    ("truncated", "model.onnx", lambda path: path.touch()),
    ("truncated", "model.onnx", lambda path: path.write_bytes(ENCODED[:5000])),
    ("truncated", "ir_version", lambda path: path.write_bytes(ENCODED[:2])),
    ("truncated", "opset_import", lambda path: path.write_bytes(ENCODED[:-6])),
    ("truncated", "'w.bin'", write_truncated_data),
    ("wrong-format", "model.onnx", lambda path: path.write_text("hello, world")),
    ("wrong-format", "model.onnx", lambda path: path.write_bytes(bytes(4096))),
    ("wrong-format", "Git LFS", lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\noid 0\n")),
    ("wrong-format", "PyTorch", write_checkpoint),
    ("wrong-format", "PyTorch", lambda path: path.write_bytes(pickle.dumps({}, 2))),
    ("external-data", "'w.bin'", lambda path: write_with_location(path, "w.bin")),
    ("external-data", "w" * 300, lambda path: write_with_location(path, "w" * 300)),
    ("external-data", "'loop'", lambda path: write_with_location(path, "loop")),
    ("external-data", r"'w\x00'", lambda path: write_with_location(path, "w\0")),
    ("external-data", "'../w.bin'", lambda path: write_with_location(path, "../w.bin")),
    ("external-data", "'link'", lambda path: write_with_location(path, "link")),
    ("external-data", "/w.bin'", lambda path: write_with_location(path, str(path.parent.parent / "w.bin"))),
    ("external-data", "'-1'", lambda path: write_with_offset(path, "-1")),
    ("external-data", "'999", lambda path: write_with_offset(path, "9" * 5000)),
    ("invalid", "model.onnx", lambda path: path.write_bytes(ENCODED + b"\x0f")),
    ("invalid", ", 2]", lambda path: write_edited_model(path, lambda g: g.initializer[0].dims.append(2))),
    ("invalid", ", 2]", lambda path: write_edited_model(path, lambda g: g.initializer[1].dims.append(2))),
    ("invalid", "-1]", lambda path: write_edited_model(path, lambda g: g.initializer[0].dims.extend([-1, -1]))),
    ("invalid", "'t'", lambda path: write_edited_model(path, add_tensor_with_missing_value)),
    ("invalid", "Conv '", lambda path: write_edited_model(path, lambda g: set_first_input(g, "y"))),
    ("invalid", "'nowhere'", lambda path: write_edited_model(path, lambda g: set_first_input(g, "nowhere"))),
    ("invalid", "'y'", lambda path: write_edited_model(path, lambda g: g.node.append(g.node[-1]))),
]


@pytest.fixture(params=INVALID_FILES, ids=lambda case: case[0])
def invalid_file(request, tmp_path):
    code, subject, write = request.param
    (tmp_path / "in").mkdir()
    write(path := tmp_path / "in" / "model.onnx")
    return path, code, subject


def test_inspect_classifies_invalid_file(invalid_file):
    path, code, subject = invalid_file
    with pytest.raises(bnfold.ModelError) as caught:
        bnfold.inspect(path)
    assert caught.value.code == code
    assert subject in str(caught.value)


@pytest.mark.parametrize("command", ["fold", "inspect", "check"])
def test_cli_rejects_invalid_file_in_one_line_without_output(cli, tmp_path, command, invalid_file):
    path, _, subject = invalid_file
    before = sorted(tmp_path.rglob("*"))
    process = cli(command, *[path] * (2 if command == "check" else 1))
    assert (process.exit_code, process.stdout, process.stderr.count("\n")) == (2, "", 1)
    assert subject in process.stderr
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(("name", "error_type"), [("m" * 300, bnfold.ModelError), ("a\0b", bnfold.UsageError)])
def test_read_rejects_invalid_path(tmp_path, name, error_type):
    with pytest.raises(error_type):
        read_model(tmp_path / name)


def test_read_requires_working_directory_only_for_relative_path(tmp_path, monkeypatch):
    path = save_model(tmp_path, location="w.bin")
    (tmp_path / "deleted").mkdir()
    monkeypatch.chdir(tmp_path / "deleted")
    (tmp_path / "deleted").rmdir()
    assert bnfold.fold(path, tmp_path / "out.onnx", verify=False).folded
    with pytest.raises(bnfold.UsageError, match=r"model\.onnx"):
        read_model("model.onnx")


def test_proto_payload_of_wrong_size_is_rejected_when_read():
    model = build_wide_model()
    model.graph.initializer[0].raw_data += b"more"
    with pytest.raises(bnfold.ModelError, match=f"'{model.graph.initializer[0].name}'"):
        read_model(model).to_model_proto()


def test_fold_rejects_proto_with_unloaded_external_data(tmp_path):
    with pytest.raises(bnfold.ModelError) as caught:
        bnfold.fold(onnx.load(save_model(tmp_path, location="w.bin"), load_external_data=False))
    assert caught.value.code == "external-data"


def test_fold_result_is_independent_of_input_proto(tmp_path):
    for output in None, tmp_path / "out.onnx":
        model = build_wide_model()
        result = bnfold.fold(model, output)
        for tensor in model.graph.initializer:
            tensor.raw_data = bytes(len(tensor.raw_data))
        assert result.model == bnfold.inspect(MODEL).model


def test_inspect_result_reads_input_proto_lazily():
    result = bnfold.inspect(model := build_wide_model())
    model.CopyFrom(build_wide_model(seed=1))
    assert result.model == bnfold.fold(build_wide_model(seed=1)).model


def test_inspect_result_rejects_modified_input_file(tmp_path):
    result = bnfold.inspect(save_model(tmp_path))
    onnx.save(build_wide_model(seed=1, layers=4), tmp_path / "model.onnx")
    with pytest.raises(bnfold.ModelError) as caught:
        result.model  # noqa: B018
    assert caught.value.code == "unreadable"


def test_read_matches_protobuf_or_rejects_mutated_encoding():
    assert {check_against_protobuf(generate_mutated_encoding(seed)) for seed in range(2000)} == {True, False}


def test_read_ignores_declared_attribute_type():
    model = onnx.ModelProto.FromString(build_large_tensor_models()[2].SerializeToString())
    model.graph.node[0].attribute[0].type = onnx.AttributeProto.INTS
    assert check_against_protobuf(model.SerializeToString())


def test_inspect_raises_only_model_error_on_mutated_encoding():
    outcomes = set()
    for seed in range(1500):
        try:
            outcomes.add(bool(bnfold.inspect(generate_mutated_encoding(seed), leftovers="conv").folded))
        except bnfold.ModelError:
            outcomes.add("rejected")
    assert outcomes == {True, False, "rejected"}
