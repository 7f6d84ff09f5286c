"""Writing and publishing a model. No failure may corrupt the input or a previous output."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import bnfold
from bnfold.storage import atomic_write, writer
from bnfold.storage.reader import read_model
from tests.builder import SAMPLE_DIRECTORY, build_wide_model
from tests.storage.models import MODEL, assert_fold_matches_reference, get_nodes_and_weights, save_model


def read_directory(directory):
    return {path.name: path.is_file() and path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize("external", [{}, {"location": "w.bin"}, {"location": "model.onnx.data"}])
def test_fold_in_place_keeps_permissions(tmp_path, external):
    path = save_model(tmp_path, **external)
    path.chmod(0o640)
    assert_fold_matches_reference(path, path)
    assert path.stat().st_mode & 0o777 == 0o640


def test_fold_overwrites_previous_output_reproducibly(tmp_path):
    path = save_model(tmp_path, location="w.bin")
    bnfold.fold(path, tmp_path / "out.onnx")
    first = read_directory(tmp_path)
    bnfold.fold(path, tmp_path / "out.onnx", keep="*")
    bnfold.fold(path, tmp_path / "out.onnx")
    bnfold.fold(path, tmp_path / "out.onnx")
    assert read_directory(tmp_path) == first


@pytest.mark.parametrize(
    "options",
    [{"output": "out.onnx"}, {"output": "out.onnx.data"}, {"output": "."}, {"output": "model.onnx/x"},
     {"html": "model.onnx"}, {"junit": "out.onnx.data"}, {"output": "a", "html": "a"}],
)  # fmt: skip
def test_fold_rejects_output_that_overwrites_input(tmp_path, monkeypatch, options):
    monkeypatch.chdir(tmp_path)
    path = save_model(tmp_path, location="out.onnx.data")
    before = read_directory(tmp_path)
    with pytest.raises(bnfold.OutputError):
        bnfold.fold(path, **options)
    assert read_directory(tmp_path) == before


def test_publish_leaves_loadable_model_after_every_rename(tmp_path, monkeypatch):
    """The state after each rename is the one that a SIGKILL at that point would leave."""
    onnx.save(build_wide_model(seed=1), tmp_path / "old.onnx", save_as_external_data=True, location="old.bin")
    output, states, replace = tmp_path / "out" / "folded.onnx", [], Path.replace
    old = get_nodes_and_weights(bnfold.fold(tmp_path / "old.onnx", output).model)

    def replace_and_record(source, target):
        replace(source, target)
        states.append(get_nodes_and_weights(onnx.load(output)))

    monkeypatch.setattr(Path, "replace", replace_and_record)
    new = get_nodes_and_weights(bnfold.fold(save_model(tmp_path, location="w.bin"), output).model)
    assert states == [old, new, new, new]
    assert sorted(read_directory(output.parent)) == ["folded.onnx", "folded.onnx.data"]


def test_publish_completes_after_keyboard_interrupt(tmp_path, monkeypatch):
    output, replace = tmp_path / "out" / "folded.onnx", Path.replace
    bnfold.fold(save_model(tmp_path, location="w.bin"), output, keep="*")

    def replace_and_interrupt(source, target):
        replace(source, target)
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", replace_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        bnfold.fold(tmp_path / "model.onnx", output)
    assert sorted(read_directory(output.parent)) == ["folded.onnx", "folded.onnx.data"]
    assert get_nodes_and_weights(onnx.load(output)) == get_nodes_and_weights(bnfold.inspect(MODEL).model)


def test_output_above_protobuf_limit_uses_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "MAXIMUM_PROTOBUF", 50_000)
    assert_fold_matches_reference(save_model(tmp_path), tmp_path / "out.onnx")
    assert (tmp_path / "out.onnx").stat().st_size < 50_000 < (tmp_path / "out.onnx.data").stat().st_size


def test_output_is_independent_of_batch_and_chunk_size(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_BATCH_BYTES", 1000)
    monkeypatch.setattr(bnfold.ir.tensors.LazyTensor, "count_rows_per_chunk", lambda *_: 3)
    written = bnfold.fold(MODEL, tmp_path / "out.onnx").output.read_bytes()
    monkeypatch.undo()
    assert written == bnfold.inspect(MODEL).model.SerializeToString()


def test_fold_writes_and_replaces_longest_file_names(tmp_path):
    max_length = os.pathconf(tmp_path, "PC_NAME_MAX")
    assert bnfold.fold(MODEL, tmp_path / ("a" * max_length), verify=False).output.exists()
    path, output = save_model(tmp_path, location="w.bin"), tmp_path / ("b" * (max_length - len(".data")))
    bnfold.fold(path, output, keep="*", verify=False)
    assert_fold_matches_reference(path, output)


@pytest.mark.parametrize("name", ["m" * 300, "m" * 300 + "/m", "loop/m", "\udcff"])
def test_fold_rejects_invalid_output_path(tmp_path, name):
    path = save_model(tmp_path, location="w.bin")
    (tmp_path / "loop").symlink_to("loop")
    before = read_directory(tmp_path)
    with pytest.raises(bnfold.OutputError, match=name):
        bnfold.fold(path, tmp_path / name, verify=False)
    assert read_directory(tmp_path) == before


def test_fold_accepts_paths_that_are_not_utf8(tmp_path):
    path = save_model(tmp_path / "in", location="w.bin")
    path = path.parent.rename(tmp_path / "\udcfe") / path.name
    for source, name in (path, "\udcff/out.onnx"), (MODEL, "\udcff.onnx"):
        output = bnfold.fold(source, tmp_path / name, verify=False).output
        assert get_nodes_and_weights(read_model(output).to_model_proto()) == get_nodes_and_weights(
            bnfold.inspect(MODEL).model
        )


def test_staging_directory_is_private(tmp_path):
    """Mode 0o700 would do that too, but on Windows it leaves the published file with an owner-only ACL."""
    with atomic_write.create_staging_directory(tmp_path / "out.onnx") as directory:
        assert directory.stat().st_mode & 0o033 == 0


def test_full_disk_keeps_previous_output(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (tmp_path / "out.onnx").write_bytes(b"previous")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(bnfold.OutputError, match=os.strerror(errno.ENOSPC)):
        bnfold.fold(MODEL, tmp_path / "out.onnx")
    assert read_directory(tmp_path) == {"out.onnx": b"previous"}


def test_failed_check_writes_no_output(tmp_path, monkeypatch):
    monkeypatch.setattr("bnfold.rewrite.propagation.rules.batch_norm.DEFAULT_EPSILON", 0.01)
    with pytest.raises(bnfold.MismatchError):
        bnfold.fold(MODEL, tmp_path / "out.onnx")
    assert not read_directory(tmp_path)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_signal_leaves_no_temporary_file(tmp_path, signal_number):
    script = (
        "import os, signal; from bnfold import pipeline; from bnfold.cli.process import run_process\n"
        f"signal.signal({int(signal_number)}, signal.SIG_DFL)\n"  # the parent process may ignore the signal
        f"pipeline.Pipeline._run_check = lambda *_: os.kill(os.getpid(), {int(signal_number)})\n"
        "run_process()"
    )
    command = [sys.executable, "-c", script, "fold", SAMPLE_DIRECTORY / "yolo.onnx", "-o", tmp_path / "out.onnx"]
    process = subprocess.run(command, capture_output=True, cwd=SAMPLE_DIRECTORY.parent)
    assert (process.returncode, process.stderr, read_directory(tmp_path)) == (128 + signal_number, b"", {})
