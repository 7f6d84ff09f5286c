"""The command as a process: what it imports, and failing streams and unusual paths."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.builder import SAMPLE_DIRECTORY
from tests.outputs import parse_strict_json

pytestmark = pytest.mark.usefixtures("work_directory")


def run_shell(line, **streams):
    """Run a shell line in which `bnfold` is this tree's."""
    script = f'bnfold() {{ "$0" -m bnfold "$@"; }}; {line}'
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    environment = os.environ | {"PYTHONPATH": str(SAMPLE_DIRECTORY.parent), "PYTHONUNBUFFERED": ""}
    return subprocess.run(["sh", "-c", script, sys.executable], env=environment, text=True, **streams)


@pytest.mark.parametrize(
    ("arguments", "forbidden"),
    [
        ("--help", {"onnx", "onnxruntime", "numpy"}),
        ("fold yolo.onnx", {"onnxruntime", "onnx.reference"}),
    ],
)
def test_command_imports_only_required_modules(arguments, forbidden, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(SAMPLE_DIRECTORY.parent))
    command = [sys.executable, "-X", "importtime", "-m", "bnfold", *arguments.split()]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "click" in imported
    assert not forbidden & imported


@pytest.mark.parametrize("closed", [">&-", "2>&-", "<&- >&- 2>&-"])
def test_closed_stream_is_ignored(closed):
    process = run_shell(f"bnfold fold yolo.onnx -o out.onnx {closed}")
    assert (process.returncode, process.stderr, Path("out.onnx").exists()) == (0, "", True)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize(
    ("line", "lines"),
    [("inspect yolo.onnx >/dev/full", 1), ("inspect missing.onnx 2>/dev/full", 0), ("mistyped 2>/dev/full", 0)],
)
def test_full_stream_exits_2(line, lines):
    process = run_shell(f"bnfold {line}")
    assert (process.returncode, process.stderr.count("\n")) == (2, lines)


@pytest.mark.parametrize("arguments", ["--help", "inspect yolo.onnx --json"])
def test_broken_pipe_exits_2(arguments):
    reader, writer = os.pipe()
    os.close(reader)
    process = run_shell(f"bnfold {arguments}", stdout=writer)
    os.close(writer)
    assert (process.returncode, process.stderr.count("\n")) == (2, 1)


def test_exit_flushes_output_and_reaps_worker():
    script = "import os; from bnfold.cli import process; os._exit = lambda code: os.waitpid(-1, os.WNOHANG)"
    script += "; process.run_process()"
    process = run_shell(f'bnfold fold yolo.onnx -v && "$0" -c "{script}" fold yolo.onnx -q')
    assert process.stdout.endswith("yolo.folded.onnx\n")
    assert "No child processes" in process.stderr


def test_deleted_working_directory(work_directory):
    enter = "mkdir deleted && cd deleted && rmdir ../deleted &&"
    assert (
        run_shell(f"{enter} bnfold fold '{work_directory}/yolo.onnx' --html '{work_directory}/r.html'").returncode == 0
    )
    for arguments in "yolo.onnx", f"'{work_directory}' -o out", f"'{work_directory}/yolo.onnx' --junit r.xml":
        process = run_shell(f"{enter} bnfold fold {arguments}")
        assert (process.returncode, process.stderr.count("\n")) == (2, 1)


def test_non_utf8_paths(work_directory):
    (work_directory / "\udcfe").mkdir()
    shutil.copy("yolo.onnx", "\udcfe/\udcff.onnx")
    process = run_shell("bnfold fold \udcfe/\udcff.onnx --html r.html --junit r.xml")
    assert (process.returncode, process.stderr) == (0, "")
    assert ElementTree.parse("r.xml").find("testsuite").get("errors") == "0"
    document = parse_strict_json(run_shell("bnfold fold \udcfe --json").stdout)
    assert Path(document["models"][0]["output"]).exists()
