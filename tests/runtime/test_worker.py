"""The worker process: crashes, exceptions, environment variables, working directories and paths."""

import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import bnfold
from bnfold.runtime import worker_client
from tests.builder import SAMPLE_DIRECTORY, build_wide_model

YOLO = SAMPLE_DIRECTORY / "yolo.onnx"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="requires Linux signals and file systems")


@pytest.fixture
def inject_statement(tmp_path_factory, monkeypatch):
    """Return a function that makes the next worker execute a statement instead of creating a session."""

    def install_statement(statement):
        directory = tmp_path_factory.mktemp("site")
        (directory / "sitecustomize.py").write_text(
            "import os\nfrom bnfold.runtime import providers\n"
            f"def injected(*arguments): {statement}\nproviders.ExecutionProvider.create_session = injected\n"
        )
        monkeypatch.syspath_prepend(directory)

    worker_client.stop_idle_worker()
    yield install_statement
    worker_client.stop_idle_worker()


@linux_only
def test_worker_crash_is_unverified_and_writes_no_output(tmp_path, inject_statement):
    inject_statement("os.kill(os.getpid(), 11)")
    with pytest.raises(bnfold.UnverifiedError):
        bnfold.fold(build_wide_model(), tmp_path / "out" / "folded.onnx")
    assert not (tmp_path / "out").exists()


def test_worker_memory_error_is_unverified(inject_statement):
    inject_statement("raise MemoryError")
    assert bnfold.check(YOLO, YOLO).verdict == "unverified"


def test_worker_exception_is_internal_error_with_traceback(inject_statement, cli):
    inject_statement("len(7)")
    with pytest.raises(bnfold.InternalError) as raised:
        bnfold.check(YOLO, YOLO)
    assert "in injected" in pickle.loads(pickle.dumps(raised.value)).traceback
    plain, verbose = cli("check", YOLO, YOLO), cli("check", YOLO, YOLO, "-v")
    assert plain.exit_code == verbose.exit_code == 4
    assert len(plain.stderr.splitlines()) == 1
    assert "in injected" in verbose.stderr


def test_client_exception_is_internal_error(monkeypatch):
    monkeypatch.setattr("bnfold.reports.report_files.prepare_reports", lambda *arguments: len(7))
    with pytest.raises(bnfold.InternalError) as raised:
        bnfold.inspect(YOLO)
    assert isinstance(raised.value.__cause__, TypeError)


def test_progress_callback_exception_propagates():
    with pytest.raises(ZeroDivisionError):
        bnfold.check(YOLO, YOLO, progress=lambda phase, fraction: 1 / 0)
    assert bnfold.check(YOLO, YOLO)


def test_worker_broken_pipe_with_einval_is_unverified(monkeypatch):
    def fail_to_write(message, pipe):
        worker.process.kill()
        raise OSError(22, "Invalid argument")

    monkeypatch.setattr(pickle, "dump", fail_to_write)
    with (
        worker_client.acquire_worker("os", reusable=False) as worker,
        pytest.raises(bnfold.UnverifiedError),
    ):
        worker.call("getcwd", (), print)


@linux_only
def test_idle_worker_references_no_client_directory_or_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bnfold.fold(build_wide_model(), "out.onnx")
    with worker_client.acquire_worker("", reusable=True) as worker:
        process_directory = Path(f"/proc/{worker.process.pid}")
        assert not (process_directory / "cwd").readlink().is_relative_to(tmp_path)
        assert str(tmp_path) not in (process_directory / "maps").read_text()


def test_worker_does_not_import_from_working_directory(tmp_path, monkeypatch):
    (tmp_path / "onnxruntime.py").write_text("raise SystemExit")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if Path(entry).is_absolute()])
    worker_client.stop_idle_worker()
    assert bnfold.check(YOLO, YOLO)


@linux_only
def test_worker_starts_in_deleted_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", ["", *sys.path])
    shutil.rmtree(tmp_path)
    worker_client.stop_idle_worker()
    assert bnfold.check(YOLO, YOLO)
    with pytest.raises(bnfold.UsageError):
        bnfold.check(YOLO, "folded.onnx")


@linux_only
def test_non_utf8_path_is_accepted_by_fold_and_rejected_by_bench(tmp_path):
    directory = tmp_path / os.fsdecode(b"caf\xe9")
    directory.mkdir()
    (directory / "m.onnx").write_bytes(build_wide_model().SerializeToString())
    assert bnfold.fold(directory / "m.onnx", directory / "out.onnx").check
    with pytest.raises(bnfold.UsageError):
        bnfold.bench(directory / "m.onnx", directory / "out.onnx")


@pytest.mark.parametrize(("variables", "expected"), [({}, "1"), ({"ORT_DISABLE_TELEMETRY": "true"}, "true")])
def test_worker_disables_telemetry_unless_variable_is_set(variables, expected, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        "if 'bnfold.worker_jobs' in sys.orig_argv:\n"
        f"    open({str(tmp_path / 'value')!r}, 'w').write(os.getenv('ORT_DISABLE_TELEMETRY', ''))\n"
        "    os.environ['ORT_DISABLE_TELEMETRY'] = '1'\n"  # the test itself must never send telemetry
    )
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"} | variables
    environment["PYTHONPATH"] = os.pathsep.join([str(tmp_path), str(SAMPLE_DIRECTORY.parent)])
    subprocess.run([sys.executable, "-m", "bnfold", "check", YOLO, YOLO], env=environment, check=True)
    assert (tmp_path / "value").read_text() == expected


def test_worker_ignores_stdout_of_interpreter_startup(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('banner', flush=True)\n")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(SAMPLE_DIRECTORY.parent)])}
    subprocess.run([sys.executable, "-m", "bnfold", "check", YOLO, YOLO], env=environment, check=True, timeout=60)


@linux_only
def test_worker_responds_when_standard_streams_are_closed():
    script = "import os, sys, bnfold; os.closerange(0, 3); os._exit(not bnfold.check(sys.argv[1], sys.argv[1]))"
    subprocess.run([sys.executable, "-c", script, YOLO], cwd=SAMPLE_DIRECTORY.parent, check=True, timeout=60)


def test_worker_error_keeps_its_fields(tmp_path):
    missing_path = tmp_path / "missing.onnx"
    with pytest.raises(bnfold.ModelError) as in_client:
        bnfold.inspect(missing_path)
    with pytest.raises(bnfold.ModelError) as in_worker:
        bnfold.bench(YOLO, missing_path)
    assert in_worker.value.code == in_client.value.code != bnfold.ModelError("").code
